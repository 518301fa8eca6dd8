//! An allocator's segments, and the driver calls that put pages into them and take them out.

mod exit;
mod host;
mod ledger;
mod replace;

use std::ops::Range;
use std::sync::Arc;

use pageloom_hal::{Error, ErrorKind, PeerGroup, PhysicalMemory, Result, VirtualMemoryBackend};

use crate::base::Tier;
use crate::plan::Zone;
use crate::segment::{Borrowed, ExpandableSegment, PageSource, default_capacity};
use host::HostPages;
pub(crate) use ledger::Ledger;
pub(crate) use replace::Staged;

const SMALL_SEGMENT_BYTES: usize = 1 << 30;

/// It takes absolute addresses, and finds their segments. The shelf knows which are vacant.
pub(crate) struct Mapper<B: VirtualMemoryBackend> {
    /// In order of zone, and then of age.
    segments: Vec<(Zone, ExpandableSegment<B>)>,
    peers: PeerGroup<B>,
    ledger: Arc<Ledger<B>>,
    granule: usize,
    /// A live page, with its home, that a failed replacement has left unmapped.
    displaced: Option<(usize, PhysicalMemory<B>)>,
    /// A slot in a live block's view that a replacement has unmapped, and the home of its page.
    vacated: Option<(usize, usize)>,
    /// The driver has run out of memory before the cap did, so it is worth asking what it has.
    pub device_is_tight: bool,
}

fn base<B: VirtualMemoryBackend>(segment: &ExpandableSegment<B>) -> usize {
    segment.address().0 as usize
}

impl<B: VirtualMemoryBackend> Mapper<B> {
    pub(crate) fn new(ledger: &Arc<Ledger<B>>, peers: &PeerGroup<B>, granule: usize) -> Self {
        let (ledger, peers) = (Arc::clone(ledger), peers.clone());
        Self {
            segments: Vec::new(),
            peers,
            ledger,
            granule,
            displaced: None,
            vacated: None,
            device_is_tight: false,
        }
    }

    /// How many more bytes of pages the cap, the headroom and the device allow.
    pub(crate) fn room(&self) -> usize {
        let (room, headroom) = (self.ledger.room_under_cap(), self.ledger.headroom_bytes);
        if headroom == 0 && !self.device_is_tight {
            return room;
        }
        room.min(self.ledger.free_bytes().saturating_sub(headroom))
    }

    /// The capacity that a new segment of `zone` asks for.
    pub(crate) fn usual_capacity(&self, zone: Zone) -> usize {
        let large = self.segments.iter().filter(|(of, _)| *of == Zone::Large);
        let granted = large.map(|(_, segment)| segment.capacity_bytes()).max();
        match (zone, default_capacity(&self.ledger.device)) {
            (Zone::Views, default) => granted.unwrap_or(default),
            (Zone::Small, default) => default.min(SMALL_SEGMENT_BYTES),
            (Zone::Large, default) => default,
        }
    }

    /// Reserves a segment with room for `size` bytes, and returns its usable addresses. Its last
    /// granule is not among them, so that no block spans two reservations that are neighbours.
    pub(crate) fn reserve(&mut self, zone: Zone, size: usize) -> Result<Range<usize>> {
        let source: Arc<dyn PageSource<B>> =
            if zone == Zone::Views { Arc::new(Borrowed) } else { self.ledger.clone() };
        let least = size + self.granule;
        let mut capacity = self.usual_capacity(zone).max(least);
        let segment = loop {
            let builder = ExpandableSegment::builder(&self.ledger.device);
            let builder = builder.source(&self.ledger.device, Arc::clone(&source));
            match builder.page_bytes(self.granule).capacity_bytes(capacity).build() {
                // Pages need homes, so they settle for less than the usual capacity. Views do not.
                Err(error)
                    if error.kind() == ErrorKind::OutOfAddressSpace
                        && zone != Zone::Views
                        && capacity > least =>
                {
                    capacity = least.max(capacity / 2);
                }
                result => break result?.with_peers(&self.peers),
            }
        };
        let usable = base(&segment)..base(&segment) + segment.capacity_bytes() - self.granule;
        self.segments.insert(self.segments.partition_point(|(of, _)| *of <= zone), (zone, segment));
        Ok(usable)
    }

    /// Whether nothing is mapped in the segment at `start`.
    pub(crate) fn is_unused(&mut self, start: usize) -> bool {
        self.locate(start).is_ok_and(|(segment, _)| segment.is_unused())
    }

    pub(crate) fn free_segment(&mut self, start: usize) {
        self.segments.retain(|(_, segment)| base(segment) != start);
    }

    /// The addresses that a rollback could not unmap.
    pub(crate) fn stuck(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().flat_map(|(_, segment)| segment.stuck_addresses())
    }

    pub(crate) fn retry_stuck(&mut self) {
        self.segments.iter_mut().for_each(|(_, segment)| segment.retry_stuck());
        // What the driver does not release stays counted.
        let _ = self.ledger.release_held_elsewhere();
    }

    /// The segment that has `address`, and the offset in it.
    fn locate(&mut self, address: usize) -> Result<(&mut ExpandableSegment<B>, usize)> {
        let segments = self.segments.iter_mut().map(|(_, segment)| segment);
        let mut offsets = segments.map(|segment| (address.wrapping_sub(base(segment)), segment));
        let found = offsets.find(|(offset, segment)| *offset < segment.capacity_bytes());
        found.map(|(offset, segment)| (segment, offset)).ok_or_else(|| not_ours(address))
    }

    pub(crate) fn page_at(&mut self, address: usize) -> Result<PhysicalMemory<B>> {
        let (segment, offset) = self.locate(address)?;
        segment.page_at(offset).cloned().ok_or_else(|| not_ours(address))
    }

    pub(crate) fn page_around(&mut self, address: usize) -> Result<(usize, PhysicalMemory<B>)> {
        let (segment, offset) = self.locate(address)?;
        let page = segment.page_around(offset).ok_or_else(|| not_ours(address))?;
        Ok((page.address().0 as usize, page.memory().clone()))
    }

    pub(crate) fn segment_around(&mut self, address: usize) -> Result<Range<usize>> {
        self.locate(address).map(|(it, _)| base(it)..base(it) + it.capacity_bytes())
    }

    /// Creates a page of `tier` at each of `homes`, or at none.
    pub(crate) fn create(&mut self, homes: &[Range<usize>], tier: Tier) -> Result<()> {
        self.attach_all(homes.iter().map(|home| (home.start, home)), |mapper, home| {
            mapper.ledger.take_in(tier, home.len())
        })
    }

    /// Maps the pages at `homes` side by side from `address` on, all or none.
    pub(crate) fn map_view(&mut self, mut address: usize, homes: &[Range<usize>]) -> Result<()> {
        let slots = homes.iter().map(|home| {
            address += home.len();
            (address - home.len(), home)
        });
        self.attach_all(slots, |mapper, home| mapper.page_at(home.start))
    }

    fn attach_all<'a>(
        &mut self,
        slots: impl Iterator<Item = (usize, &'a Range<usize>)>,
        page_of: impl Fn(&mut Self, &Range<usize>) -> Result<PhysicalMemory<B>>,
    ) -> Result<()> {
        let mut done = Vec::new();
        for (address, home) in slots {
            let attached = page_of(self, home).and_then(|page| self.attach(address, page));
            attached.inspect_err(|_| self.roll_back(done.drain(..).rev()))?;
            done.push(address);
        }
        Ok(())
    }

    /// Takes out the pages at `addresses`, which were never used there.
    pub(crate) fn roll_back(&mut self, addresses: impl Iterator<Item = usize>) {
        for address in addresses {
            let _ = self.locate(address).map(|(segment, offset)| segment.roll_back(offset));
        }
    }

    /// Maps `page` at `address`. If that fails at a home, the page is released.
    pub(crate) fn attach(&mut self, address: usize, page: PhysicalMemory<B>) -> Result<()> {
        self.locate(address).and_then(|(segment, offset)| segment.attach(offset, page))
    }

    /// Unmaps the page at `address`, and returns it. If that fails, it stays.
    pub(crate) fn detach(&mut self, address: usize) -> Result<PhysicalMemory<B>> {
        self.locate(address).and_then(|(segment, offset)| segment.detach(offset))
    }

    /// The addresses of each mapping, with its zone.
    #[cfg(feature = "audit")]
    pub(crate) fn mappings(&self) -> impl Iterator<Item = (Zone, Range<usize>)> {
        self.segments.iter().flat_map(|(zone, segment)| {
            segment
                .pages()
                .map(|page| (*zone, base(segment) + page.start..base(segment) + page.end))
        })
    }
}

fn not_ours(address: usize) -> Error {
    Error::new(ErrorKind::Other, format!("the allocator has no page at {address:#x}"))
}

//! The pool's segments, seen as one space of absolute addresses.

pub(crate) mod ledger;

use std::ops::Range;
use std::sync::Arc;

use pageloom_hal::{Device, Error, ErrorKind, PhysicalMemory, Result, VirtualMemoryBackend};

use crate::ExpandableSegment;
use crate::segment::{Borrowed, PageSource, check_peer, default_capacity};
use ledger::Ledger;

/// What a segment is for. They are dropped in this order, so a page's own mapping goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Zone {
    /// Second addresses of pages.
    Views,
    /// The homes of pages that were created for small requests.
    Small,
    /// The homes of all other pages.
    Large,
}

const SMALL_SEGMENT_BYTES: usize = 1 << 30;

pub(crate) struct Addresses<B: VirtualMemoryBackend> {
    /// In order of zone, and then of age.
    segments: Vec<(Zone, ExpandableSegment<B>)>,
    peers: Vec<Device<B>>,
    ledger: Arc<Ledger<B>>,
    granule: usize,
    /// The driver has too few addresses to spend any on views.
    pub are_scarce: bool,
}

fn base<B: VirtualMemoryBackend>(segment: &ExpandableSegment<B>) -> usize {
    segment.address().0 as usize
}

impl<B: VirtualMemoryBackend> Addresses<B> {
    pub(crate) fn new(ledger: &Arc<Ledger<B>>, granule: usize) -> Self {
        let ledger = Arc::clone(ledger);
        Self { segments: Vec::new(), peers: Vec::new(), ledger, granule, are_scarce: false }
    }

    fn in_zone(&self, zone: Zone) -> impl Iterator<Item = &ExpandableSegment<B>> {
        self.segments.iter().filter(move |(of, _)| *of == zone).map(|(_, segment)| segment)
    }

    pub(crate) fn mapping_count(&self, zone: Zone) -> usize {
        self.in_zone(zone).map(|segment| segment.pages().len()).sum()
    }

    pub(crate) fn mapped_bytes(&self, zone: Zone) -> usize {
        self.in_zone(zone).map(ExpandableSegment::mapped_bytes).sum()
    }

    pub(crate) fn reserved_bytes(&self) -> usize {
        self.segments.iter().map(|(_, segment)| segment.capacity_bytes()).sum()
    }

    /// The vacant runs of `zone`. A segment's last granule is never used, so that no block spans
    /// two reservations that happen to be neighbours.
    pub(crate) fn holes(&self, zone: Zone) -> impl Iterator<Item = Range<usize>> {
        self.in_zone(zone).flat_map(|segment| {
            let holes = segment.holes(segment.capacity_bytes() - self.granule);
            holes.into_iter().map(|hole| base(segment) + hole.start..base(segment) + hole.end)
        })
    }

    /// The first vacant run of `zone` with room for `size` bytes, in a new segment if need be.
    pub(crate) fn find_hole(&mut self, zone: Zone, size: usize) -> Result<Range<usize>> {
        let found = self.holes(zone).find(|hole| hole.len() >= size);
        found.map_or_else(|| self.add_segment(zone, size), Ok)
    }

    /// Reserves a segment with room for `size` bytes. Where the driver refuses the usual
    /// capacity, it asks for less.
    fn add_segment(&mut self, zone: Zone, size: usize) -> Result<Range<usize>> {
        let device = &self.ledger.device;
        let granted = self.in_zone(Zone::Large).map(ExpandableSegment::capacity_bytes).max();
        let (usual, source): (_, Arc<dyn PageSource<B>>) = match zone {
            Zone::Views => (granted.unwrap_or(default_capacity(device)), Arc::new(Borrowed)),
            Zone::Small => (SMALL_SEGMENT_BYTES.min(default_capacity(device)), self.ledger.clone()),
            Zone::Large => (default_capacity(device), self.ledger.clone()),
        };
        let least = size + self.granule;
        let mut capacity = usual.max(least);
        let mut segment = loop {
            let builder = ExpandableSegment::builder(device).source(Arc::clone(&source));
            match builder.page_bytes(self.granule).capacity_bytes(capacity).build() {
                // That much was granted before, so the limit is on the sum. Homes need what is left.
                Err(error)
                    if error.kind() == ErrorKind::OutOfAddressSpace && zone == Zone::Views =>
                {
                    self.are_scarce = capacity == usual && self.in_zone(zone).next().is_none();
                    return Err(error);
                }
                Err(error) if error.kind() == ErrorKind::OutOfAddressSpace && capacity > least => {
                    capacity = least.max(capacity / 2);
                }
                result => break result?,
            }
        };
        self.peers.iter().try_for_each(|peer| segment.add_peer(peer))?;
        let hole = base(&segment)..base(&segment) + segment.capacity_bytes() - self.granule;
        self.segments.insert(self.segments.partition_point(|(of, _)| *of <= zone), (zone, segment));
        Ok(hole)
    }

    pub(crate) fn retry_stuck(&mut self) {
        self.segments.iter_mut().for_each(|(_, segment)| segment.retry_stuck());
        // What the driver does not release stays counted.
        let _ = self.ledger.release_held_elsewhere();
    }

    pub(crate) fn free_empty_segments(&mut self) {
        self.segments.retain(|(_, segment)| !segment.is_unused());
    }

    /// The segment that has `address`, and the offset in it.
    fn locate(&mut self, address: usize) -> Result<(&mut ExpandableSegment<B>, usize)> {
        let mut offsets = self
            .segments
            .iter_mut()
            .map(|(_, segment)| (address.wrapping_sub(base(segment)), segment));
        let found = offsets.find(|(offset, segment)| *offset < segment.capacity_bytes());
        found.map(|(offset, segment)| (segment, offset)).ok_or_else(|| not_ours(address))
    }

    /// Creates a page at each of `slots`, which lie in one hole, or at none.
    pub(crate) fn fill(&mut self, slots: &[Range<usize>]) -> Result<()> {
        let Some(first) = slots.first() else { return Ok(()) };
        let (segment, _) = self.locate(first.start)?;
        let base = base(segment);
        segment
            .fill(&slots.iter().map(|slot| slot.start - base..slot.end - base).collect::<Vec<_>>())
    }

    pub(crate) fn page_at(&mut self, address: usize) -> Result<PhysicalMemory<B>> {
        let (segment, offset) = self.locate(address)?;
        segment.page_at(offset).cloned().ok_or_else(|| not_ours(address))
    }

    /// Maps `page` at `address`. If that fails at a home, the page is released.
    pub(crate) fn attach(&mut self, address: usize, page: PhysicalMemory<B>) -> Result<()> {
        self.locate(address).and_then(|(segment, offset)| segment.attach(offset, page))
    }

    /// Unmaps the page at `address`, and returns it. If that fails, it stays.
    pub(crate) fn detach(&mut self, address: usize) -> Result<PhysicalMemory<B>> {
        self.locate(address).and_then(|(segment, offset)| segment.detach(offset))
    }

    /// Takes out a page that was never used at `slot`.
    pub(crate) fn roll_back(&mut self, slot: Range<usize>) {
        if let Ok((segment, offset)) = self.locate(slot.start) {
            segment.roll_back(offset);
        }
    }

    pub(crate) fn has_page_at(&mut self, address: usize) -> bool {
        self.locate(address).is_ok_and(|(segment, offset)| segment.page_at(offset).is_some())
    }

    /// Keeps `slot` for a page that sleeps, or stops doing so.
    pub(crate) fn set_aside(&mut self, slot: Range<usize>, is_aside: bool) {
        if let Ok((segment, offset)) = self.locate(slot.start) {
            segment.set_aside(offset..offset + slot.len(), is_aside);
        }
    }

    pub(crate) fn peers(&self) -> &[Device<B>] {
        &self.peers
    }

    pub(crate) fn add_peer(&mut self, peer: &Device<B>) -> Result<()> {
        if *peer == self.ledger.device || self.peers.contains(peer) {
            return Ok(());
        }
        check_peer(&self.ledger.device, peer)?;
        for done in 0..self.segments.len() {
            if let Err(error) = self.segments[done].1.add_peer(peer) {
                self.segments[..done].iter_mut().for_each(|(_, segment)| segment.remove_peer(peer));
                return Err(error);
            }
        }
        self.peers.push(peer.clone());
        Ok(())
    }

    /// The addresses of each page's home, in order.
    #[cfg(feature = "audit")]
    pub(crate) fn homes(&self) -> Vec<Range<usize>> {
        let segments = self.in_zone(Zone::Small).chain(self.in_zone(Zone::Large));
        let mut homes: Vec<_> = segments
            .flat_map(|s| s.pages().map(|page| base(s) + page.start..base(s) + page.end))
            .collect();
        homes.sort_by_key(|home| home.start);
        homes
    }
}

fn not_ours(address: usize) -> Error {
    Error::new(ErrorKind::Other, format!("the allocator has no page at {address:#x}"))
}

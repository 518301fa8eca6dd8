//! An allocator's segments, and the driver calls that put pages into them and take them out.

use std::ops::Range;
use std::sync::Arc;

use pageloom_hal::{Error, ErrorKind, PeerGroup, PhysicalMemory, Result, VirtualMemoryBackend};

use super::{Backing, Ledger};
use crate::segment::{ExpandableSegment, PageSource, default_capacity};

/// A page's addresses, and the memory that it needs.
pub(crate) type Page = (Range<usize>, Backing);

/// Why pages could not be filled.
pub(crate) struct FillFailure {
    pub error: Error,
    /// If the page was the device's: the bytes that would have been held with it.
    pub device_bytes: Option<usize>,
}

/// It takes absolute addresses, and finds their segments.
pub(crate) struct Mapper<B: VirtualMemoryBackend> {
    segments: Vec<ExpandableSegment<B>>,
    peers: PeerGroup<B>,
    pub(super) ledger: Arc<Ledger<B>>,
    pub(super) granule: usize,
    /// A live page that a failed replacement has left unmapped: at its home, in its alias, or both.
    pub(super) displaced: Vec<(usize, PhysicalMemory<B>)>,
}

fn addresses_of<B: VirtualMemoryBackend>(segment: &ExpandableSegment<B>) -> Range<usize> {
    let start = segment.address().0 as usize;
    start..start + segment.capacity_bytes()
}

impl<B: VirtualMemoryBackend> Mapper<B> {
    pub(crate) fn new(ledger: &Arc<Ledger<B>>, peers: &PeerGroup<B>, granule: usize) -> Self {
        let (ledger, peers) = (Arc::clone(ledger), peers.clone());
        Self { segments: Vec::new(), peers, ledger, granule, displaced: Vec::new() }
    }

    /// Reserves a segment of at least `size` usable bytes, and returns those addresses. Its last granule
    /// is not among them, so that no block spans two reservations that are neighbours.
    pub(crate) fn reserve(&mut self, size: usize) -> Result<Range<usize>> {
        let (device, least) = (&self.ledger.device, size + self.granule);
        let mut capacity = default_capacity(device).max(least);
        let segment = loop {
            let builder = ExpandableSegment::builder(device).source(device, self.ledger.clone());
            match builder.page_bytes(self.granule).capacity_bytes(capacity).build() {
                Err(error) if error.kind() == ErrorKind::OutOfAddressSpace && capacity > least => {
                    capacity = least.max(capacity / 2);
                }
                result => break result?.with_peers(&self.peers),
            }
        };
        let Range { start, end } = addresses_of(&segment);
        self.segments.push(segment);
        Ok(start..end - self.granule)
    }

    pub(crate) fn free_segment(&mut self, start: usize) {
        self.segments.retain(|segment| addresses_of(segment).start != start);
    }

    /// The addresses that the driver has refused to unmap.
    pub(crate) fn stuck(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().flat_map(ExpandableSegment::stuck_addresses)
    }

    /// Tries again to unmap and release what the driver has refused.
    pub(crate) fn retry_stuck(&mut self) {
        for segment in &mut self.segments {
            segment.retry_stuck();
        }
        // What the driver does not release stays counted.
        let _ = self.ledger.release_held_elsewhere();
    }

    /// The segment that has `address`, and the offset in it.
    fn locate(&mut self, address: usize) -> Result<(&mut ExpandableSegment<B>, usize)> {
        let segment = self.segments.iter_mut().find(|it| addresses_of(it).contains(&address));
        let segment = segment.ok_or_else(|| not_ours(address))?;
        let offset = address - addresses_of(segment).start;
        Ok((segment, offset))
    }

    /// The page that is mapped around `address`, and where it starts.
    pub(crate) fn page_around(&mut self, address: usize) -> Result<(usize, PhysicalMemory<B>)> {
        let (segment, offset) = self.locate(address)?;
        let page = segment.page_around(offset).ok_or_else(|| not_ours(address))?;
        Ok((page.address().0 as usize, page.memory().clone()))
    }

    pub(crate) fn segment_around(&mut self, address: usize) -> Result<Range<usize>> {
        self.locate(address).map(|(segment, _)| addresses_of(segment))
    }

    /// The memory behind the page at `address`, if it has any.
    pub(crate) fn backing_at(&mut self, address: usize) -> Option<Backing> {
        self.page_around(address).ok().map(|(_, memory)| self.ledger.backing_of(&memory))
    }

    /// The pages in `range`, each with its backing. Where nothing is mapped, as in a tag that is asleep,
    /// each `page_bytes` count as a page with no backing.
    pub(crate) fn pages_in(
        &mut self,
        range: Range<usize>,
        page_bytes: usize,
    ) -> Vec<(Range<usize>, Option<Backing>)> {
        let (mut pages, mut address) = (Vec::new(), range.start);
        while address < range.end {
            let memory = self.page_around(address).ok().map(|(_, memory)| memory);
            let size = memory.as_ref().map_or(page_bytes, PhysicalMemory::size);
            pages.push((
                address..address + size,
                memory.map(|memory| self.ledger.backing_of(&memory)),
            ));
            address += size;
        }
        pages
    }

    /// Puts memory behind each of `pages`, or behind none. A page gets the memory of one of `released` if
    /// that suits it, and the rest of `released` goes to the driver first. Returns how many it has reused.
    pub(crate) fn fill(
        &mut self,
        pages: &[Page],
        mut released: Vec<PhysicalMemory<B>>,
    ) -> Result<usize, FillFailure> {
        let (mut reused, mut on_host) = (Vec::new(), (0, Backing::Host));
        for (range, backing) in pages {
            let suits = |memory: &PhysicalMemory<B>| {
                memory.size() == range.len() && self.ledger.backing_of(memory) == *backing
            };
            let memory = released.iter().rposition(suits).map(|index| released.swap_remove(index));
            if memory.is_none() && *backing != Backing::Device {
                on_host = (on_host.0 + range.len(), *backing);
            }
            reused.push(memory);
        }
        let reused_count = reused.iter().flatten().count();
        let ready =
            self.release(released).and_then(|()| self.ledger.host.check_free(on_host.0, on_host.1));
        let mut result = ready.map_err(|error| FillFailure { error, device_bytes: None });
        for (index, (range, backing)) in pages.iter().enumerate() {
            if result.is_err() {
                break;
            }
            let memory = reused[index]
                .take()
                .map_or_else(|| self.ledger.take_for(*backing, range.len()), Ok);
            if let Err(error) = memory.and_then(|memory| self.attach(range.start, memory)) {
                let device_bytes =
                    (*backing == Backing::Device).then(|| self.ledger.held_bytes() + range.len());
                self.roll_back(pages[..index].iter().map(|(range, _)| range.start));
                result = Err(FillFailure { error, device_bytes });
            }
        }
        // The caller has the first error to report. A page that is not released stays counted.
        let _ = self.release(reused.into_iter().flatten().collect());
        result.map(|()| reused_count)
    }

    /// Gives the memory of `pages` to the driver. A page that the driver refuses to unmap stays as it is,
    /// and does not keep the others.
    pub(crate) fn empty(&mut self, pages: &[Range<usize>]) -> Result<()> {
        let mut result = Ok(());
        for page in pages {
            result =
                result.and(self.detach(page.start).and_then(|memory| self.release(vec![memory])));
        }
        result
    }

    /// Leaves every page mapped for the rest of the process.
    pub(crate) fn leak_the_segments(&mut self) {
        std::mem::forget(std::mem::take(&mut self.segments));
    }

    /// Maps the pages at `homes` side by side from `address` on, all or none.
    pub(crate) fn map_alias(&mut self, address: usize, homes: &[Range<usize>]) -> Result<()> {
        let mut end = address;
        for home in homes {
            let mapped = self.page_around(home.start).and_then(|(_, page)| self.attach(end, page));
            if let Err(error) = mapped {
                let _ = self.unmap(address..end, &mut Vec::new());
                return Err(error);
            }
            end += home.len();
        }
        Ok(())
    }

    /// Unmaps all pages in `range`, which no work uses, and adds them to `unmapped`. A page that the
    /// driver refuses to unmap becomes stuck, and does not keep the others.
    pub(crate) fn unmap(
        &mut self,
        range: Range<usize>,
        unmapped: &mut Vec<PhysicalMemory<B>>,
    ) -> Result<()> {
        let (segment, offset) = self.locate(range.start)?;
        let mut result = Ok(());
        for page in segment.pages_within(offset..offset + range.len()) {
            match segment.detach(page.start) {
                Ok(memory) => unmapped.push(memory),
                Err(error) => {
                    segment.set_stuck(page.start);
                    result = result.and(Err(error));
                }
            }
        }
        result
    }

    /// Gives `pages` to the driver. A page that the driver refuses is lost, so after the first refusal the
    /// others are left to `retry_stuck`.
    pub(crate) fn release(&self, mut pages: Vec<PhysicalMemory<B>>) -> Result<()> {
        while let Some(page) = pages.pop() {
            if let Err(error) = self.ledger.give_back(page) {
                self.ledger.give_back_later(pages)?;
                return Err(error.context("a page was leaked"));
            }
        }
        Ok(())
    }

    /// Unmaps and releases the pages at `addresses`, which were never used.
    pub(crate) fn roll_back(&mut self, addresses: impl Iterator<Item = usize>) {
        for address in addresses {
            if let Ok((segment, offset)) = self.locate(address) {
                segment.roll_back(offset);
            }
        }
    }

    /// Maps `page` at `address`. If that fails, a page with no other mapping is released.
    pub(super) fn attach(&mut self, address: usize, page: PhysicalMemory<B>) -> Result<()> {
        self.locate(address).and_then(|(segment, offset)| segment.attach(offset, page))
    }

    /// Unmaps the page at `address`, and returns it. If that fails, the page stays.
    pub(super) fn detach(&mut self, address: usize) -> Result<PhysicalMemory<B>> {
        self.locate(address).and_then(|(segment, offset)| segment.detach(offset))
    }

    /// The addresses of each mapping.
    #[cfg(feature = "audit")]
    pub(crate) fn mappings(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().flat_map(|segment| {
            let base = addresses_of(segment).start;
            segment.pages().map(move |page| base + page.start..base + page.end)
        })
    }
}

fn not_ours(address: usize) -> Error {
    Error::new(ErrorKind::Other, format!("the allocator has no page at {address:#x}"))
}

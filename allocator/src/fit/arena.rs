//! A heap, and the pages that stand behind it.

use std::ops::Range;

use super::heap::Heap;
use super::{Block, Tenant};

/// A page, known by its home address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Page {
    pub start: usize,
    pub end: usize,
    /// While the page is idle: the epoch of its lane that covers its last use.
    pub epoch: u64,
    /// It was created for small requests.
    pub small: bool,
    /// No block spans pages of two groups.
    pub group: u32,
}

impl Page {
    /// A page that no work has used.
    pub(crate) fn new(Range { start, end }: Range<usize>) -> Self {
        Self { start, end, epoch: 0, small: false, group: 0 }
    }

    pub(crate) fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    /// Whether a block can lie in both this page and `next`.
    pub(crate) fn adjoins(&self, next: &Self) -> bool {
        (self.end, self.group) == (next.start, next.group)
    }
    pub(crate) fn size(&self) -> usize {
        self.end - self.start
    }
}

/// The pages that one stream has for one size of request. A page is *idle* while it lies wholly
/// within a free block. Nothing records that, so a hit does no work for each page.
pub(crate) struct Arena {
    heap: Heap,
    /// In order of address. They cover exactly the heap's addresses.
    pages: Vec<Page>,
    /// No page is smaller.
    granule: usize,
    page_bytes: usize,
}

impl Arena {
    pub(crate) fn new(granule: usize) -> Self {
        Self { heap: Heap::new(), pages: Vec::new(), granule, page_bytes: 0 }
    }

    #[inline(always)]
    pub(crate) fn allocate(&mut self, size: usize) -> Option<(Block, usize)> {
        self.heap.allocate(size)
    }

    pub(crate) fn allocate_aligned(
        &mut self,
        size: usize,
        alignment: usize,
        padded: usize,
    ) -> Option<(Block, usize)> {
        self.heap.allocate_aligned(size, alignment, padded)
    }

    /// Lets `tenant` find a block, of which `len` bytes were asked for.
    #[inline(always)]
    pub(crate) fn enter(&mut self, block: Block, len: usize, raw: bool) {
        self.heap.enter(block, len, raw);
    }

    #[inline(always)]
    pub(crate) fn leave(&mut self, block: Block) {
        self.heap.leave(block);
    }

    /// The live block around `address`.
    pub(crate) fn tenant(&self, address: usize) -> Option<(Block, Tenant)> {
        self.heap.tenant(address)
    }

    /// The same, if the block starts there and has `size` bytes, and else perhaps.
    #[inline(always)]
    pub(crate) fn guess_tenant(&self, address: usize, size: usize) -> Option<(Block, Tenant)> {
        self.heap.guess_tenant(address, size)
    }

    pub(crate) fn range(&self, block: Block) -> Range<usize> {
        self.heap.range_of(block)
    }

    pub(crate) fn tenants(&self) -> impl Iterator<Item = Tenant> {
        self.heap.tenants()
    }

    /// Frees `block`. Given an epoch, it stamps the pages that this leaves idle, and says whether
    /// there were any.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: Block, epoch: Option<u64>) -> bool {
        let (freed, merged) = self.heap.free(block);
        epoch.is_some_and(|epoch| merged.len() >= self.granule && self.stamp(freed, merged, epoch))
    }

    #[inline(never)]
    fn stamp(&mut self, freed: Range<usize>, merged: Range<usize>, epoch: u64) -> bool {
        let first = self.pages.partition_point(|page| page.end <= freed.start);
        let mut any = false;
        for page in self.pages[first..].iter_mut().take_while(|page| page.start < freed.end) {
            if merged.start <= page.start && page.end <= merged.end {
                (page.epoch, any) = (epoch, true);
            }
        }
        any
    }

    pub(crate) fn stamp_all(&mut self, epoch: u64) {
        self.pages.iter_mut().for_each(|page| page.epoch = epoch);
    }

    /// Marks the addresses `range` as used, if they are free.
    pub(crate) fn claim(&mut self, range: Range<usize>) -> Option<Block> {
        self.heap.claim(range)
    }

    /// Adds a run of idle pages.
    pub(crate) fn give(&mut self, run: &[Page]) {
        let (Some(first), Some(last)) = (run.first(), run.last()) else { return };
        self.heap.give(first.start..last.end, first.group);
        self.page_bytes += last.end - first.start;
        let at = self.index_of(first.start);
        self.pages.splice(at..at, run.iter().copied());
    }

    /// Removes a run of idle pages.
    pub(crate) fn take(&mut self, range: Range<usize>) {
        self.pages.drain(self.index_of(range.start)..self.index_of(range.end));
        self.page_bytes -= range.len();
        self.heap.take(range);
    }

    /// Joins neighbours that both `can_join` into pages of up to `most` bytes.
    pub(crate) fn join_pages(&mut self, most: usize, mut can_join: impl FnMut(&Page) -> bool) {
        self.pages.dedup_by(|high, low| {
            let fits = low.adjoins(high) && low.small == high.small && high.end - low.start <= most;
            let joins = fits && can_join(low) && can_join(high);
            if joins {
                (low.end, low.epoch) = (high.end, low.epoch.max(high.epoch));
            }
            joins
        });
    }

    /// Each free block that is large enough to hold a page, with the idle pages in it.
    pub(crate) fn free_blocks(&self) -> impl Iterator<Item = (Page, &[Page])> {
        self.heap.free_ranges(self.granule).map(|(range, group)| {
            let rest = &self.pages[self.index_of(range.start)..];
            let idle = &rest[..rest.partition_point(|page| page.end <= range.end)];
            (Page { group, ..Page::new(range) }, idle)
        })
    }

    pub(crate) fn pages(&self) -> &[Page] {
        &self.pages
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    fn index_of(&self, address: usize) -> usize {
        self.pages.partition_point(|page| page.start < address)
    }

    /// Asserts the type's invariants.
    #[cfg(feature = "audit")]
    pub(crate) fn audit(&self) {
        let runs = self.pages.chunk_by(|low, high| low.end == high.start);
        assert_eq!(self.page_bytes, self.pages.iter().map(Page::size).sum::<usize>());
        let covered: Vec<_> = runs.map(|run| run[0].start..run[run.len() - 1].end).collect();
        assert_eq!(covered, self.heap.audit());
    }
}

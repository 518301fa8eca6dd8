//! Which of a lane's pages are the host's, and how many live bytes lie in them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rangemap::RangeSet;

use super::Locked;
use crate::base::AllocatorBackend;

#[derive(Default)]
pub(super) struct OnHost {
    pub pages: RangeSet<usize>,
    pub live_bytes: usize,
    /// The lane's part of the allocator's spilled bytes.
    spilled_bytes: usize,
    /// The lane is of a host tag, so its host pages are no spill.
    is_chosen: bool,
}

impl OnHost {
    /// The part of `len` bytes, from the home `address` on, that lies in host pages.
    fn bytes_of(&self, address: usize, len: usize) -> usize {
        let block = address..address + len;
        let parts = self.pages.overlapping(&block);
        parts.map(|run| run.end.min(block.end) - run.start.max(block.start)).sum()
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.pages.iter().map(Range::len).sum()
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    pub(crate) fn is_of_a_host_tag(&self) -> bool {
        self.on_host.is_chosen
    }

    pub(crate) fn set_of_a_host_tag(&mut self, is_chosen: bool) {
        self.on_host.is_chosen = is_chosen && !self.lane.pool.is_fixed();
        self.set_live_host_bytes(self.on_host.live_bytes);
    }

    /// The part of the block at `address` that lies in host pages.
    pub(crate) fn bytes_on_host(&self, address: usize, len: usize) -> usize {
        let runs = self.blocks.runs_in_view(address).filter(|_| !self.on_host.pages.is_empty());
        let Some(runs) = runs else { return self.on_host.bytes_of(address, len) };
        let used = |at, home: &Range<usize>| home.len().min((address + len).saturating_sub(at));
        runs.map(|(at, home)| self.on_host.bytes_of(home.start, used(at, &home))).sum()
    }

    /// Notes where the lane's pages at `homes` lie, now that others have taken their place.
    pub(crate) fn note_replaced(
        &mut self,
        homes: impl Iterator<Item = Range<usize>>,
        on_host: bool,
    ) {
        let pages = &mut self.on_host.pages;
        homes.for_each(|home| if on_host { pages.insert(home) } else { pages.remove(home) });
        let live = self.blocks.live().map(|block| self.bytes_on_host(block.start, block.len)).sum();
        self.set_live_host_bytes(live);
        let pending = self.pending.iter().map(|entry| entry.item);
        self.pending_bytes =
            pending.map(|(it, len)| len - self.bytes_on_host(it.address, len)).sum();
    }

    /// Asserts that the counts are right, and returns the runs of host pages.
    #[cfg(feature = "audit")]
    pub(crate) fn audit_host_pages(&mut self) -> RangeSet<usize> {
        let before = (self.on_host.live_bytes, self.pending_bytes);
        self.note_replaced(std::iter::empty(), false);
        assert_eq!(before, (self.on_host.live_bytes, self.pending_bytes));
        assert!(self.on_host.pages.is_empty() || self.lane.pool.spills || self.on_host.is_chosen);
        self.on_host.pages.clone()
    }

    #[cold]
    pub(super) fn count_on_host(&mut self, address: usize, len: usize, is_live: bool) {
        let (before, bytes) = (self.on_host.live_bytes, self.bytes_on_host(address, len));
        self.set_live_host_bytes(if is_live { before + bytes } else { before - bytes });
    }

    fn set_live_host_bytes(&mut self, bytes: usize) {
        let spilled = if self.on_host.is_chosen { 0 } else { bytes };
        let change = spilled.wrapping_sub(self.on_host.spilled_bytes);
        self.lane.shared.spilled_bytes.fetch_add(change, Relaxed);
        (self.on_host.live_bytes, self.on_host.spilled_bytes) = (bytes, spilled);
    }
}

//! When a lane's idle pages were last used, and when its frees get fences.

use std::ops::Range;

use pageloom_hal::{Stream, StreamBackend};

use crate::order::{Gate, Timeline};

/// A fence costs several hits' time. If no other lane has missed during so many, they are put off.
const FENCES_AFTER_A_MISS: u64 = 1024;

/// With more stamps than this between two misses, the older half is folded into the floor.
const MOST_STAMPS: usize = 4096;

pub(super) struct Epochs<B: StreamBackend> {
    pub timeline: Timeline<B>,
    /// The epoch that covers every free so far.
    pub last_free: u64,
    /// So many more frees that leave a page idle get a fence at once. With none left, `last_free`
    /// stands for every page's epoch, and its fence is recorded when a miss needs it.
    fences_left: u64,
    /// No page counts as last used before this epoch.
    floor: u64,
    /// The freed addresses that the shelf has yet to learn the epoch of, and the latest such epoch.
    pub stamps: Vec<(Range<usize>, u64)>,
    last_stamp: u64,
    /// No page is smaller than the granule, and each begins and ends at a multiple of the grid.
    granule: usize,
    grid: usize,
}

impl<B: StreamBackend> Epochs<B> {
    pub(super) fn new(granule: usize, fences_for_good: bool, gate: Gate) -> Self {
        Self {
            timeline: Timeline::new(gate),
            last_free: 0,
            fences_left: if fences_for_good { u64::MAX } else { 0 },
            floor: 0,
            stamps: Vec::new(),
            last_stamp: 0,
            granule,
            grid: 1 << granule.trailing_zeros(),
        }
    }

    #[inline]
    pub(super) fn fences_each_free(&self) -> bool {
        self.fences_left > 0 && !self.timeline.has_device_order()
    }

    pub(super) fn floor(&self) -> u64 {
        if self.fences_each_free() { self.floor } else { self.last_free }
    }

    /// The latest epoch that an idle page can have.
    pub(super) fn last_idle(&self) -> u64 {
        self.floor().max(self.last_stamp)
    }

    /// Makes the grid fine enough for a new `run` of pages. Each page is a multiple of the granule,
    /// so the run's ends decide that.
    pub(super) fn note_pages(&mut self, run: &Range<usize>) {
        self.grid = 1 << (self.grid | run.start | run.end).trailing_zeros();
    }

    /// Notes that `freed` has become part of the free block `merged`. Says whether that may have left
    /// a page idle, which then needs a fence.
    #[inline(always)]
    pub(super) fn note_free(&mut self, (freed, merged): (Range<usize>, Range<usize>)) -> bool {
        self.fences_each_free() && merged.len() >= self.granule && self.stamp(freed, merged)
    }

    #[inline(never)]
    fn stamp(&mut self, freed: Range<usize>, merged: Range<usize>) -> bool {
        let start = freed.start.max((merged.start + self.grid - 1) & !(self.grid - 1));
        let end = freed.end.min(merged.end & !(self.grid - 1));
        if start >= end {
            return false;
        }
        if self.stamps.len() >= self.stamps.capacity() {
            self.stamps.retain(|&(_, epoch)| epoch > self.timeline.passed());
        }
        if self.stamps.len() >= MOST_STAMPS {
            let older = self.stamps.drain(..MOST_STAMPS / 2);
            self.floor = older.fold(self.floor, |floor, (_, epoch)| floor.max(epoch));
        }
        self.last_stamp = self.last_free;
        self.stamps.push((start..end, self.last_free));
        true
    }

    /// Ends the epoch of a free, with a fence if the stream is `usable`.
    #[inline(never)]
    pub(super) fn end_after_a_free(&mut self, stream: &Stream<B>, usable: bool) {
        self.timeline.end_epoch(stream, usable);
        self.fences_left = self.fences_left.saturating_sub(1);
    }

    /// Ends the epoch in which the stream was made to wait for others, and returns it.
    pub(super) fn end_after_a_wait(&mut self, stream: &Stream<B>) -> u64 {
        self.last_free = self.timeline.end_epoch(stream, !self.timeline.has_device_order());
        self.last_stamp = self.last_free;
        self.last_free
    }

    /// Another lane looks for pages, so for a while each idle page gets a fence at once.
    pub(super) fn expect_misses(&mut self) {
        self.floor = self.floor();
        self.fences_left = self.fences_left.max(FENCES_AFTER_A_MISS);
    }

    /// A fixed pool has ended. Its graphs may have used any page until now, and may use a live block
    /// until its free.
    pub(super) fn end_graphs(&mut self, stream: &Stream<B>) {
        self.last_free = self.timeline.end_epoch(stream, false);
        (self.floor, self.fences_left) = (self.last_free, u64::MAX);
    }
}

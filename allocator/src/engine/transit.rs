//! Memory in transit: it counts against the cap, but no request can use it and no lock covers it.
//!
//! That is the case for claimed pages, for those of a tag that is falling asleep, for a chunk that an upstream
//! is giving or taking back, and for plain memory that the driver is freeing. A request that finds no room
//! waits for such a transit to end.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard};

use crate::base::{ResourceId, lock_anyway, wait_until};

thread_local! {
    /// The lowest rank among the transits that this thread has begun and not ended.
    static LOWEST_RANK: Cell<u64> = const { Cell::new(u64::MAX) };
}

pub(super) struct Transit {
    /// Above that of every pool upstream, since those were made first. An upstream may call back into
    /// any pool. So a thread with a transit of its own waits only for lower ranks, and no cycle can form.
    rank: u64,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    under_way: usize,
    ended: u64,
}

/// The transit ends when this is dropped.
pub(super) struct InTransit<'a> {
    transit: &'a Transit,
    lowest_rank_before: u64,
}

impl Transit {
    pub(super) fn new() -> Self {
        Self { rank: ResourceId::unique().number(), counts: Mutex::default() }
    }

    /// Call this under the driver lock, or before the memory is taken, so that no request misses both.
    pub(super) fn begin(&self) -> InTransit<'_> {
        self.counts().under_way += 1;
        let lowest_rank_before = LOWEST_RANK.replace(LOWEST_RANK.get().min(self.rank));
        InTransit { transit: self, lowest_rank_before }
    }

    /// How many transits have ended, if any is under way.
    pub(super) fn ended_count_if_busy(&self) -> Option<u64> {
        let counts = self.counts();
        (counts.under_way > 0).then_some(counts.ended)
    }

    /// Waits until more than `seen` transits have ended, unless that could deadlock. Says whether it did.
    pub(super) fn wait_past(&self, seen: u64) -> bool {
        let can_wait = self.rank < LOWEST_RANK.get();
        if can_wait {
            wait_until(|| self.counts().ended > seen);
        }
        can_wait
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        lock_anyway(&self.counts)
    }
}

impl Drop for InTransit<'_> {
    fn drop(&mut self) {
        LOWEST_RANK.set(self.lowest_rank_before);
        let mut counts = self.transit.counts();
        counts.under_way -= 1;
        counts.ended += 1;
    }
}

//! The calls to an upstream that are under way.
//!
//! A chunk on its way in or out counts against the cap, yet no request can use it. So a request that
//! finds no room waits for such a trip to end, and looks again.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::resource::ResourceId;

thread_local! {
    /// The lowest rank among the trips that this thread is on.
    static LOWEST: Cell<u64> = const { Cell::new(u64::MAX) };
}

pub(crate) struct Trips {
    /// Above that of every pool upstream, since those were made first. An upstream may call back
    /// into any pool, so a thread on a trip waits only for lower ranks: waits then form no cycle.
    rank: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    under_way: usize,
    ended: Ended,
}

/// How many trips have ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ended {
    pub growths: u64,
    pub releases: u64,
}

/// It ends when it is dropped.
pub(crate) struct Trip<'a> {
    trips: &'a Trips,
    is_a_release: bool,
    lowest_before: u64,
}

impl Trips {
    pub(crate) fn new() -> Self {
        let rank = ResourceId::unique().number();
        Self { rank, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Call these two under the pool's lock, so that no request sees the bytes without the trip.
    pub(crate) fn begin_growth(&self) -> Trip<'_> {
        self.begin(false)
    }

    pub(crate) fn begin_release(&self) -> Trip<'_> {
        self.begin(true)
    }

    pub(crate) fn ended(&self) -> Ended {
        self.state().ended
    }

    /// Says whether a trip has ended since `seen`. If none has, it waits for one that is under way.
    pub(crate) fn wait_past(&self, seen: Ended) -> bool {
        let may_wait = self.rank < LOWEST.get();
        let must_wait = |state: &mut State| may_wait && state.under_way > 0 && state.ended == seen;
        let state = self.changed.wait_while(self.state(), must_wait);
        state.unwrap_or_else(PoisonError::into_inner).ended != seen
    }

    fn begin(&self, is_a_release: bool) -> Trip<'_> {
        self.state().under_way += 1;
        let lowest_before = LOWEST.replace(LOWEST.get().min(self.rank));
        Trip { trips: self, is_a_release, lowest_before }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Trip<'_> {
    fn drop(&mut self) {
        LOWEST.set(self.lowest_before);
        let State { under_way, ended } = &mut *self.trips.state();
        *under_way -= 1;
        *(if self.is_a_release { &mut ended.releases } else { &mut ended.growths }) += 1;
        self.trips.changed.notify_all();
    }
}

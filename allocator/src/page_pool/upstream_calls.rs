//! The calls under way that get memory or give it back with no lock held: those to an upstream,
//! which may be a user's code, and the driver's free of plain memory, which may wait for the device.
//!
//! Such memory counts against the cap, yet no request can use it. So a request that finds no room
//! waits for such a call to end, and looks again.

use std::cell::Cell;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::base::ResourceId;

thread_local! {
    /// The lowest rank among the calls that this thread is in.
    static LOWEST: Cell<u64> = const { Cell::new(u64::MAX) };
}

pub(super) struct UpstreamCalls {
    /// Above that of every pool upstream, since those were made first. An upstream may call back
    /// into any pool, so a thread in a call waits only for lower ranks: waits then form no cycle.
    rank: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    under_way: usize,
    ended: Ended,
}

/// How many calls have ended.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Ended {
    pub growths: u64,
    pub releases: u64,
}

/// The call counts as under way until this is dropped.
pub(super) struct UpstreamCall<'a> {
    calls: &'a UpstreamCalls,
    is_a_release: bool,
    lowest_before: u64,
}

impl UpstreamCalls {
    pub(super) fn new() -> Self {
        let rank = ResourceId::unique().number();
        Self { rank, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Call these two under the mapper lock, so that no request sees the bytes without the call.
    pub(super) fn begin_growth(&self) -> UpstreamCall<'_> {
        self.begin(false)
    }

    pub(super) fn begin_release(&self) -> UpstreamCall<'_> {
        self.begin(true)
    }

    pub(super) fn ended(&self) -> Ended {
        self.state().ended
    }

    /// Says whether a call has ended since `seen`. If none has, it waits for one that is under way.
    pub(super) fn wait_past(&self, seen: Ended) -> bool {
        let may_wait = self.rank < LOWEST.get();
        let must_wait = |state: &mut State| may_wait && state.under_way > 0 && state.ended == seen;
        let state = self.changed.wait_while(self.state(), must_wait);
        state.unwrap_or_else(PoisonError::into_inner).ended != seen
    }

    fn begin(&self, is_a_release: bool) -> UpstreamCall<'_> {
        self.state().under_way += 1;
        let lowest_before = LOWEST.replace(LOWEST.get().min(self.rank));
        UpstreamCall { calls: self, is_a_release, lowest_before }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for UpstreamCall<'_> {
    fn drop(&mut self) {
        LOWEST.set(self.lowest_before);
        let State { under_way, ended } = &mut *self.calls.state();
        *under_way -= 1;
        *(if self.is_a_release { &mut ended.releases } else { &mut ended.growths }) += 1;
        self.calls.changed.notify_all();
    }
}

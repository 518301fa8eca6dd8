//! The one check before a wait, or before a call on another thread's stream.
//!
//! Either can break the capture of a graph, and a wait can deadlock kernels that wait for each
//! other. Both dangers are the device's, so all pools of a device share one gate.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use pageloom_hal::{BackendId, Device, Result, Stream, StreamBackend};

use crate::base::{PerProcess, wait_until};

/// What is known of a stream's capture, from harmless to certain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Capturing {
    No,
    /// The stream was capturing when last seen, and may have been destroyed since.
    Perhaps,
    Yes,
}

/// Knows a stream, and so can tell the gate of a capture that nobody has announced.
pub(crate) trait Witness: Send + Sync {
    fn capturing(&self) -> Capturing;
}

impl<B: StreamBackend> Witness for Stream<B> {
    fn capturing(&self) -> Capturing {
        if self.is_capturing().unwrap_or(false) { Capturing::Yes } else { Capturing::No }
    }
}

/// What the host is about to wait for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Fence,
    /// All work on the device, as a driver's free of plain memory does too.
    Device,
}

/// A pool's way to its device's gate. It carries the pool's `waits` setting.
#[derive(Clone)]
pub(crate) struct Gate {
    state: Arc<State>,
    waits: Waits,
}

#[derive(Clone)]
enum Waits {
    Allowed,
    /// Never read: the clone of `State::forbidders` is what counts.
    Forbidden(#[expect(dead_code)] Arc<()>),
    /// Allowed unless some allocator of the device forbids them.
    AsOthers,
}

#[derive(Default)]
struct State {
    announced_captures: AtomicUsize,
    ended_captures: AtomicU64,
    passes: AtomicUsize,
    /// The device's synchronisations are numbered from 1 as they begin.
    last_begun: AtomicU64,
    last_finished: AtomicU64,
    witnesses: Mutex<Vec<Weak<dyn Witness>>>,
    forbidders: Arc<()>,
    has_device_order: AtomicBool,
}

/// While this lives, no announcement returns. Never hold one across a user's callback.
pub(crate) struct Pass<'a>(&'a State);

/// While this lives, the gate gives no pass.
pub(crate) struct Announcement(Arc<State>);

type Gates = HashMap<(BackendId, u32), Weak<State>>;
static GATES: PerProcess<Mutex<Gates>> = PerProcess::new();

impl Gate {
    /// The gate for waits that the user has asked for.
    pub(crate) fn of<B: StreamBackend>(device: &Device<B>) -> Self {
        let mut gates = GATES.get().lock().unwrap_or_else(PoisonError::into_inner);
        let key = (device.backend().id(), device.index());
        let state = gates.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let state = Arc::default();
            gates.retain(|_, state| state.strong_count() > 0);
            gates.insert(key, Arc::downgrade(&state));
            state
        });
        Self { state, waits: Waits::Allowed }
    }

    /// The same gate under a `waits` setting. A pool with none follows the device's allocators.
    pub(crate) fn with_waits(&self, waits: Option<bool>) -> Self {
        let waits = match waits {
            Some(true) => Waits::Allowed,
            Some(false) => Waits::Forbidden(Arc::clone(&self.state.forbidders)),
            None => Waits::AsOthers,
        };
        Self { state: Arc::clone(&self.state), waits }
    }

    /// From now on, all pools of the device keep [device order](crate::AllocatorBuilder::device_order).
    pub(crate) fn require_device_order(&self) {
        self.state.has_device_order.store(true, SeqCst);
    }

    #[inline]
    pub(crate) fn has_device_order(&self) -> bool {
        self.state.has_device_order.load(SeqCst)
    }

    /// A pass for a fence on the whole device. Witnesses lock their lanes, so the caller holds none.
    pub(crate) fn enter_to_fence_the_device(&self) -> Option<Pass<'_>> {
        self.enter().filter(|_| self.capturing() == Capturing::No)
    }

    pub(crate) fn allows_waits(&self) -> bool {
        match self.waits {
            Waits::Allowed => true,
            Waits::Forbidden(_) => false,
            Waits::AsOthers => Arc::strong_count(&self.state.forbidders) == 1,
        }
    }

    /// Closes the gate, and returns when the calls that have passed it are over.
    pub(crate) fn announce(&self) -> Announcement {
        self.state.announced_captures.fetch_add(1, SeqCst);
        wait_until(|| (self.state.passes.load(SeqCst) == 0).then_some(()));
        Announcement(Arc::clone(&self.state))
    }

    /// A pass for a fence or a wait on another thread's stream. It never blocks.
    pub(crate) fn enter(&self) -> Option<Pass<'_>> {
        // Each side writes its own count before it reads the other's, so one sees the other.
        self.state.passes.fetch_add(1, SeqCst);
        Some(Pass(&self.state)).filter(|_| self.state.announced_captures.load(SeqCst) == 0)
    }

    /// A pass for a wait on the host. Witnesses lock their lanes, so the caller holds no lock.
    pub(crate) fn enter_to_wait(&self, wait: Wait) -> Option<Pass<'_>> {
        let most = if wait == Wait::Fence { Capturing::Perhaps } else { Capturing::No };
        self.enter().filter(|_| self.allows_waits() && self.capturing() <= most)
    }

    /// A pass for a call that the application makes only outside its captures, so that one which
    /// may have ended does not count.
    pub(crate) fn enter_outside_captures(&self) -> Option<Pass<'_>> {
        self.enter().filter(|_| self.capturing() < Capturing::Yes)
    }

    fn capturing(&self) -> Capturing {
        let witnesses = self.state.witnesses.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let answers = witnesses.iter().filter_map(|witness| Some(witness.upgrade()?.capturing()));
        answers.max().unwrap_or(Capturing::No)
    }

    pub(crate) fn add_witness(&self, witness: Weak<dyn Witness>) {
        let mut witnesses = self.state.witnesses.lock().unwrap_or_else(PoisonError::into_inner);
        if witnesses.len() == witnesses.capacity() {
            witnesses.retain(|witness| witness.strong_count() > 0);
        }
        witnesses.push(witness);
    }

    /// How often the last announced capture has ended.
    pub(super) fn ended_captures(&self) -> u64 {
        self.state.ended_captures.load(SeqCst)
    }

    /// The number of the first synchronisation that will cover the work that is queued now.
    pub(super) fn next_synchronization(&self) -> u64 {
        self.state.last_begun.load(SeqCst) + 1
    }

    pub(super) fn has_finished(&self, synchronization: u64) -> bool {
        self.state.last_finished.load(SeqCst) >= synchronization
    }
}

impl Pass<'_> {
    /// Waits for all work on the gate's `device`, which passes every earlier point without a fence.
    pub(crate) fn synchronize<B: StreamBackend>(&self, device: &Device<B>) -> Result<()> {
        let number = self.0.last_begun.fetch_add(1, SeqCst) + 1;
        device.synchronize().map(|()| _ = self.0.last_finished.fetch_max(number, SeqCst))
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.passes.fetch_sub(1, SeqCst);
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        if self.0.announced_captures.fetch_sub(1, SeqCst) == 1 {
            self.0.ended_captures.fetch_add(1, SeqCst);
        }
    }
}

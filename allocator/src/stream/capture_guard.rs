//! What all pools of one device share: the check for graph captures, and the device's own epochs.
//!
//! A wait on the host, a fence on another thread's stream and a fence for the whole device can each
//! break a capture. So each of them needs a permit from here. A wait can also deadlock kernels that
//! wait for each other, which is why the setting `waits` is checked here too.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pageloom_hal::{BackendId, Device, Fence, Result, Stream, StreamBackend};

use crate::base::{PerProcess, wait_until};

/// The most fences that are kept for a device or a stream. A later fence stands in for one that is dropped.
pub(super) const MOST_FENCES: usize = 64;

/// What is known of a stream's capture, from harmless to certain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Capturing {
    No,
    /// The stream was capturing when last seen, and may have been destroyed since.
    Perhaps,
    Yes,
}

/// Knows some streams, and so can tell of a capture that nobody has announced.
pub(crate) trait CaptureSource: Send + Sync {
    fn capturing(&self) -> Capturing;
}

impl<B: StreamBackend> CaptureSource for Stream<B> {
    fn capturing(&self) -> Capturing {
        if self.is_capturing().unwrap_or(false) { Capturing::Yes } else { Capturing::No }
    }
}

/// What the host is about to wait for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Fence,
    /// All work on the device. A driver's free of plain memory may wait for that too.
    WholeDevice,
}

/// One pool's handle of its device's shared state. It carries the pool's `waits` setting.
#[derive(Clone)]
pub(crate) struct CaptureGuard {
    shared: Arc<Shared>,
    waits: Waits,
}

#[derive(Clone)]
enum Waits {
    Allowed,
    /// The clone of `Shared::forbidders` is never read. Only its existence counts.
    Forbidden(#[expect(dead_code)] Arc<()>),
    /// Allowed unless some allocator of the device forbids them.
    AsOthers,
}

#[derive(Default)]
struct Shared {
    announced_captures: AtomicUsize,
    ended_captures: AtomicU64,
    permits: AtomicUsize,
    sources: Mutex<Vec<Weak<dyn CaptureSource>>>,
    /// The streams that sync points name. A point can be dropped under an allocator's lock, and the drop of
    /// a stream can run a user's code. So the last reference is this one.
    streams_of_points: Mutex<Vec<Arc<dyn CaptureSource>>>,
    forbidders: Arc<()>,
    has_device_order: AtomicBool,
    /// A fence for the whole device ends one of the device's epochs, and so does a synchronisation.
    ended_epoch: AtomicU64,
    completed_epoch: AtomicU64,
    /// The latest epoch that some sync point waits for.
    awaited_epoch: AtomicU64,
    /// In order, each with the epoch that it ends.
    fences: Mutex<VecDeque<(u64, Arc<dyn AnyFence>)>>,
}

/// Pools of one device can have different backend types.
trait AnyFence: Any + Send + Sync {
    fn is_complete(&self) -> Result<bool>;
}

impl<B: StreamBackend> AnyFence for Fence<B> {
    fn is_complete(&self) -> Result<bool> {
        self.has_passed()
    }
}

/// While this lives, no announcement of a capture returns. Never hold one across a user's callback.
pub(crate) struct Permit(Arc<Shared>);

/// While this lives, nobody gets a permit.
pub(crate) struct Announcement(Arc<Shared>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CaptureGuard {
    /// The guard for waits that the user has asked for, which no setting forbids.
    pub(crate) fn of<B: StreamBackend>(device: &Device<B>) -> Self {
        type ByDevice = HashMap<(BackendId, u32), Weak<Shared>>;
        static ALL: PerProcess<Mutex<ByDevice>> = PerProcess::new();
        let (mut all, key) = (lock(ALL.get()), (device.backend().id(), device.index()));
        let shared = all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let shared = Arc::default();
            all.retain(|_, shared| shared.strong_count() > 0);
            all.insert(key, Arc::downgrade(&shared));
            shared
        });
        Self { shared, waits: Waits::Allowed }
    }

    /// The same guard under a `waits` setting. A pool with none follows the device's allocators.
    pub(crate) fn with_waits(&self, waits: Option<bool>) -> Self {
        let waits = match waits {
            Some(true) => Waits::Allowed,
            Some(false) => Waits::Forbidden(Arc::clone(&self.shared.forbidders)),
            None => Waits::AsOthers,
        };
        Self { shared: Arc::clone(&self.shared), waits }
    }

    /// The same guard for one call that must not wait. It does not forbid the waits of other pools.
    pub(crate) fn without_waits(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), waits: Waits::Forbidden(Arc::default()) }
    }

    pub(crate) fn allows_waits(&self) -> bool {
        match self.waits {
            Waits::Allowed => true,
            Waits::Forbidden(_) => false,
            Waits::AsOthers => Arc::strong_count(&self.shared.forbidders) == 1,
        }
    }

    /// From now on, all pools of the device keep [device order](crate::AllocatorBuilder::device_order).
    pub(crate) fn require_device_order(&self) {
        self.shared.has_device_order.store(true, SeqCst);
    }

    #[inline]
    pub(crate) fn has_device_order(&self) -> bool {
        self.shared.has_device_order.load(SeqCst)
    }

    /// Refuses new permits, and returns when all earlier ones are dropped.
    pub(crate) fn announce(&self) -> Announcement {
        self.shared.announced_captures.fetch_add(1, SeqCst);
        wait_until(|| self.shared.permits.load(SeqCst) == 0);
        Announcement(Arc::clone(&self.shared))
    }

    /// A permit for a fence on another thread's stream, unless a capture is announced. It never blocks.
    pub(crate) fn enter(&self) -> Option<Permit> {
        // Each side writes its own count before it reads the other's, so one sees the other.
        self.shared.permits.fetch_add(1, SeqCst);
        Some(Permit(Arc::clone(&self.shared)))
            .filter(|_| self.shared.announced_captures.load(SeqCst) == 0)
    }

    /// A permit for a wait on the host. The caller holds no allocator's state, which the sources lock.
    pub(crate) fn enter_to_wait(&self, wait: Wait) -> Option<Permit> {
        let most = if wait == Wait::Fence { Capturing::Perhaps } else { Capturing::No };
        self.enter().filter(|_| self.allows_waits() && self.capturing() <= most)
    }

    /// A permit for a call of the user's. It is refused only if a capture is certainly in progress.
    pub(crate) fn enter_outside_captures(&self) -> Option<Permit> {
        self.enter().filter(|_| self.capturing() < Capturing::Yes)
    }

    fn capturing(&self) -> Capturing {
        let sources = lock(&self.shared.sources).clone();
        let answers = sources.iter().filter_map(|source| Some(source.upgrade()?.capturing()));
        answers.max().unwrap_or(Capturing::No)
    }

    pub(crate) fn add_source(&self, source: Weak<dyn CaptureSource>) {
        let mut sources = lock(&self.shared.sources);
        if sources.len() == sources.capacity() {
            sources.retain(|source| source.strong_count() > 0);
        }
        sources.push(source);
    }

    pub(super) fn keep_for_a_point(&self, stream: Arc<dyn CaptureSource>) {
        lock(&self.shared.streams_of_points).push(stream);
    }

    /// Drops the streams that no sync point names any more. The caller holds no lock.
    pub(crate) fn drop_unused_streams(&self) {
        let mut streams = lock(&self.shared.streams_of_points);
        let unused: Vec<_> =
            streams.extract_if(.., |stream| Arc::strong_count(stream) == 1).collect();
        drop(streams);
        drop(unused);
    }

    /// How often the last announced capture has ended.
    pub(super) fn ended_captures(&self) -> u64 {
        self.shared.ended_captures.load(SeqCst)
    }

    /// The device's epoch of the work that is queued now, for a sync point that will wait for it.
    pub(super) fn await_current_epoch(&self) -> u64 {
        let epoch = self.shared.ended_epoch.load(SeqCst) + 1;
        self.shared.awaited_epoch.fetch_max(epoch, SeqCst);
        epoch
    }

    /// Whether `epoch` was complete at the last [`poll`](Self::poll) or synchronisation.
    pub(super) fn is_complete(&self, epoch: u64) -> bool {
        self.shared.completed_epoch.load(SeqCst) >= epoch
    }

    /// The first fence behind `epoch`, if there is one.
    pub(super) fn fence_behind<B: StreamBackend>(&self, epoch: u64) -> Option<Arc<Fence<B>>> {
        let fences = lock(&self.shared.fences);
        let (_, fence) = fences.iter().find(|(ends, _)| *ends >= epoch)?;
        (Arc::clone(fence) as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Records a fence for the whole `device`, if a sync point lacks one and no stream may be capturing.
    /// The caller holds no allocator's state.
    pub(crate) fn fence_device<B: StreamBackend>(&self, device: &Device<B>) {
        let last_fenced = lock(&self.shared.fences).back().map_or(0, |(epoch, _)| *epoch);
        let awaited = self.shared.awaited_epoch.load(SeqCst);
        if awaited <= last_fenced || self.is_complete(awaited) {
            return;
        }
        let Some(_permit) = self.enter().filter(|_| self.capturing() == Capturing::No) else {
            return;
        };
        let Ok(mut fence) = Fence::new(device) else { return };
        let mut fences = lock(&self.shared.fences);
        let epoch = self.shared.ended_epoch.fetch_add(1, SeqCst) + 1;
        // Without this fence, the epoch completes at the device's next synchronisation.
        // SAFETY: no capture is known, and no announcement returns while the permit lives.
        if unsafe { fence.record_device() }.is_ok() {
            fences.truncate(MOST_FENCES - 1);
            fences.push_back((epoch, Arc::new(fence)));
        }
    }

    /// Asks the driver which of the device's fences are complete.
    pub(crate) fn poll(&self) -> Result<()> {
        let mut fences = lock(&self.shared.fences);
        while let Some((epoch, fence)) = fences.front()
            && (self.is_complete(*epoch) || fence.is_complete()?)
        {
            self.shared.completed_epoch.fetch_max(*epoch, SeqCst);
            fences.pop_front();
        }
        Ok(())
    }
}

impl Permit {
    /// Waits for all work on the guard's `device`, which completes its current epoch.
    pub(crate) fn synchronize<B: StreamBackend>(&self, device: &Device<B>) -> Result<()> {
        let epoch = self.0.ended_epoch.fetch_add(1, SeqCst) + 1;
        device.synchronize()?;
        self.0.completed_epoch.fetch_max(epoch, SeqCst);
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.permits.fetch_sub(1, SeqCst);
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        if self.0.announced_captures.fetch_sub(1, SeqCst) == 1 {
            self.0.ended_captures.fetch_add(1, SeqCst);
        }
    }
}

//! A point behind queued work, which can be waited for without holding a lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use pageloom_hal::{Device, ErrorKind, Fence, Result, Stream, StreamBackend};

use super::capture_guard::{CaptureGuard, CaptureSource, Capturing, Wait};

pub(crate) enum SyncPoint<B: StreamBackend> {
    /// Behind the work on one stream.
    Fence(Arc<Fence<B>>),
    /// Behind the work on all streams: the end of one of the device's epochs.
    Device(Arc<DevicePoint<B>>),
}

pub(crate) struct DevicePoint<B: StreamBackend> {
    device: Device<B>,
    guard: CaptureGuard,
    epoch: AtomicU64,
    /// A stream that took no fence because it was capturing, and how many announced captures had ended then.
    capturing: Option<(Arc<Stream<B>>, u64)>,
}

/// The epoch of a point whose work can still be queued.
const OPEN: u64 = u64::MAX;

/// Takes the result of a wait for a fence, and returns false if the driver refused that wait. HIP refuses
/// while the fence's stream is capturing.
pub(crate) fn is_granted(wait: Result<()>) -> Result<bool> {
    match wait {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
        Err(error) => Err(error),
    }
}

impl<B: StreamBackend> SyncPoint<B> {
    /// Marks the end of `stream`, which is alive. A free cannot fail, so a stream that takes no fence
    /// gets a point of the whole device.
    pub(crate) fn record(stream: &Stream<B>) -> Self {
        if let Ok(fence) = stream.record() {
            return Self::Fence(Arc::new(fence));
        }
        let capturing = Some(stream).filter(|stream| stream.is_capturing().unwrap_or(false));
        let point = DevicePoint::new(stream.device(), capturing);
        if capturing.is_some() {
            point.guard.add_source(Arc::downgrade(&point) as _);
        }
        Self::Device(point)
    }

    /// Marks the end of a stream that a block was used on, at that block's free.
    pub(crate) fn at_a_free(stream: &Stream<B>) -> Self {
        if stream.is_transient() { Self::of_device(stream.device()) } else { Self::record(stream) }
    }

    /// Marks the end of all work on `device`.
    pub(crate) fn of_device(device: &Device<B>) -> Self {
        Self::Device(DevicePoint::new(device, None))
    }

    /// A point for work that can be queued until [`close`](Self::close) is called, such as a graph's.
    pub(crate) fn open(device: &Device<B>) -> Self {
        let (device, guard) = (device.clone(), CaptureGuard::of(device));
        Self::Device(Arc::new(DevicePoint { device, guard, epoch: OPEN.into(), capturing: None }))
    }

    pub(crate) fn close(&self) {
        if let Self::Device(point) = self {
            point.epoch.fetch_min(point.guard.await_current_epoch(), SeqCst);
        }
    }

    /// Completes an open point whose work is known to have ended.
    pub(crate) fn complete(&self) {
        if let Self::Device(point) = self {
            point.epoch.store(0, SeqCst);
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        matches!(self, Self::Device(point) if point.epoch.load(SeqCst) == OPEN)
    }

    /// A fence at or behind the point, which a stream can wait for on the device.
    pub(crate) fn fence(&self) -> Option<Arc<Fence<B>>> {
        match self {
            Self::Fence(fence) => Some(Arc::clone(fence)),
            Self::Device(point) => point.guard.fence_behind(point.epoch.load(SeqCst)),
        }
    }

    pub(crate) fn has_a_fence(&self) -> bool {
        matches!(self, Self::Fence(_)) || self.fence().is_some()
    }

    /// For a point of the device, this is as the guard's last poll has found.
    pub(crate) fn is_complete(&self) -> Result<bool> {
        match self {
            Self::Fence(fence) => fence.has_passed(),
            Self::Device(point) => Ok(point.is_complete()),
        }
    }

    /// Blocks until the point is complete, if the caller's `guard` and that of the point's device permit
    /// the wait. Says whether the point is complete. The caller holds no lock.
    pub(crate) fn wait(&self, guard: &CaptureGuard) -> Result<bool> {
        if self.is_complete()? {
            return Ok(true);
        }
        let Some(_permit) = guard.enter_to_wait(Wait::Fence).filter(|_| !self.is_open()) else {
            return Ok(false);
        };
        let device = match self {
            Self::Fence(fence) => fence.device(),
            Self::Device(point) => &point.device,
        };
        let (its_guard, fence) = (CaptureGuard::of(device), self.fence());
        let wait = if fence.is_some() { Wait::Fence } else { Wait::WholeDevice };
        let Some(permit) = its_guard.enter_to_wait(wait) else { return Ok(false) };
        match fence {
            Some(fence) => {
                if !is_granted(fence.wait())? {
                    return Ok(false);
                }
                its_guard.poll()?;
            }
            None => permit.synchronize(device)?,
        }
        Ok(true)
    }

    /// Waits for each of `points` that can be waited for, and says whether all are complete.
    pub(crate) fn wait_for_all(points: &[Self], guard: &CaptureGuard) -> Result<bool> {
        points.iter().try_fold(true, |all, point| Ok(point.wait(guard)? && all))
    }
}

impl<B: StreamBackend> DevicePoint<B> {
    fn new(device: &Device<B>, capturing: Option<&Stream<B>>) -> Arc<Self> {
        let guard = CaptureGuard::of(device);
        let capturing = capturing.map(|stream| (Arc::new(stream.clone()), guard.ended_captures()));
        if let Some((stream, _)) = &capturing {
            guard.keep_for_a_point(Arc::clone(stream) as _);
        }
        let epoch = guard.await_current_epoch().into();
        Arc::new(Self { device: device.clone(), guard, epoch, capturing })
    }

    fn is_complete(&self) -> bool {
        self.guard.is_complete(self.epoch.load(SeqCst))
    }
}

impl<B: StreamBackend> CaptureSource for DevicePoint<B> {
    fn capturing(&self) -> Capturing {
        match self.capturing.as_ref().filter(|_| !self.is_complete()) {
            Some((stream, _)) if stream.is_durable() => stream.capturing(),
            Some((_, ended)) if *ended == self.guard.ended_captures() => Capturing::Perhaps,
            _ => Capturing::No,
        }
    }
}

impl<B: StreamBackend> Clone for SyncPoint<B> {
    fn clone(&self) -> Self {
        match self {
            Self::Fence(fence) => Self::Fence(Arc::clone(fence)),
            Self::Device(point) => Self::Device(Arc::clone(point)),
        }
    }
}

//! A point in a stream that can be waited for without holding a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pageloom_hal::{Device, Fence, Result, Stream, StreamBackend};

use super::gate::{Capturing, Gate, Wait, Witness};

pub(crate) enum StreamPoint<B: StreamBackend> {
    Fence(Arc<Fence<B>>),
    /// No fence covers the work, so only a synchronisation of the device passes the point.
    Device(Arc<DevicePoint<B>>),
}

pub(crate) struct DevicePoint<B: StreamBackend> {
    device: Device<B>,
    gate: Gate,
    /// The number of the first synchronisation that passes the point.
    synchronization: AtomicU64,
    /// The stream that could take no fence, and may take one later.
    stream: Option<Stream<B>>,
    ended_captures: u64,
}

/// The synchronisation of a point that has not been reached.
const OPEN: u64 = u64::MAX;

impl<B: StreamBackend> StreamPoint<B> {
    /// Marks the end of `stream`, which is alive, with the `spare` fence if nobody else holds that.
    /// A free cannot fail, so neither can this.
    pub(crate) fn record(stream: &Stream<B>, mut spare: Option<Arc<Fence<B>>>) -> Self {
        let recorded = match spare.as_mut().and_then(Arc::get_mut) {
            Some(reused) => reused.record(stream).ok().and(spare),
            None => stream.record().ok().map(Arc::new),
        };
        recorded.map(Self::Fence).unwrap_or_else(|| {
            let point = DevicePoint::new(stream.device(), Some(stream));
            if stream.is_capturing().unwrap_or(false) {
                point.gate.add_witness(Arc::downgrade(&point) as _);
            }
            Self::Device(point)
        })
    }

    /// Marks the end of a stream that a block was used on, at that block's free.
    pub(crate) fn at_a_free(stream: &Stream<B>) -> Self {
        match stream.is_transient() {
            true => Self::Device(DevicePoint::new(stream.device(), Some(stream))),
            false => Self::record(stream, None),
        }
    }

    /// Marks the end of all work on `device`.
    pub(crate) fn of_device(device: &Device<B>) -> Self {
        Self::Device(DevicePoint::new(device, None))
    }

    /// As `of_device`, with a fence if the driver has one. The caller holds the gate's pass for that.
    pub(crate) fn record_device(device: &Device<B>, spare: Option<Arc<Fence<B>>>) -> Self {
        let fence = spare.and_then(Arc::into_inner).map_or_else(|| Fence::new(device), Ok);
        // SAFETY: the gate knows of no capture, and no announcement returns while the pass lives.
        match fence.and_then(|mut fence| unsafe { fence.record_device() }.map(|()| fence)) {
            Ok(fence) => Self::Fence(Arc::new(fence)),
            Err(_) => Self::of_device(device),
        }
    }

    /// A point for work that can be queued until [`reach`](Self::reach) is called, such as a graph's.
    pub(crate) fn open(device: &Device<B>) -> Self {
        let point = DevicePoint::new(device, None);
        point.synchronization.store(OPEN, Ordering::SeqCst);
        Self::Device(point)
    }

    pub(crate) fn reach(&self) {
        if let Self::Device(point) = self {
            point.synchronization.fetch_min(point.gate.next_synchronization(), Ordering::SeqCst);
        }
    }

    /// Passes an open point whose work is known to have ended.
    pub(crate) fn pass(&self) {
        if let Self::Device(point) = self {
            point.synchronization.store(0, Ordering::SeqCst);
        }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.synchronization() == Some(OPEN)
    }

    pub(super) fn synchronization(&self) -> Option<u64> {
        let Self::Device(point) = self else { return None };
        Some(point.synchronization.load(Ordering::SeqCst))
    }

    /// Asks a stream that took no fence once more, if it is durable or is the caller's, `in_use`.
    pub(super) fn retry(&mut self, in_use: Option<&Stream<B>>) {
        let Self::Device(point) = self else { return };
        let Some(stream) = point.stream.as_ref().filter(|_| !point.has_passed()) else { return };
        let fence = match in_use.filter(|&in_use| in_use == stream) {
            Some(in_use) => in_use.record().ok(),
            None if stream.is_durable() => {
                point.gate.enter().and_then(|_pass| stream.record().ok())
            }
            None => None,
        };
        if let Some(fence) = fence {
            *self = Self::Fence(Arc::new(fence));
        }
    }

    pub(crate) fn fence(&self) -> Option<&Fence<B>> {
        match self {
            Self::Fence(fence) => Some(fence),
            Self::Device(_) => None,
        }
    }

    pub(crate) fn has_passed(&self) -> Result<bool> {
        match self {
            Self::Fence(fence) => fence.has_passed(),
            Self::Device(point) => Ok(point.has_passed()),
        }
    }

    /// Blocks until the point has passed, if the caller's `gate` and that of the point's device let
    /// it. Says whether the point has passed. The caller holds no lock.
    pub(crate) fn wait(&self, gate: &Gate) -> Result<bool> {
        if self.has_passed()? {
            return Ok(true);
        }
        let Some(_pass) = gate.enter_to_wait(Wait::Fence).filter(|_| !self.is_open()) else {
            return Ok(false);
        };
        let waited = match self {
            Self::Fence(fence) => {
                Gate::of(fence.device()).enter_to_wait(Wait::Fence).map(|_pass| fence.wait())
            }
            Self::Device(point) => {
                point.gate.enter_to_wait(Wait::Device).map(|pass| pass.synchronize(&point.device))
            }
        };
        waited.transpose().map(|waited| waited.is_some())
    }

    /// Waits for each of `points` that can be waited for, and says whether all have passed.
    pub(crate) fn wait_for_all(points: &[Self], gate: &Gate) -> Result<bool> {
        points.iter().try_fold(true, |all, point| Ok(point.wait(gate)? && all))
    }
}

impl<B: StreamBackend> DevicePoint<B> {
    fn new(device: &Device<B>, stream: Option<&Stream<B>>) -> Arc<Self> {
        let gate = Gate::of(device);
        Arc::new(Self {
            device: device.clone(),
            synchronization: gate.next_synchronization().into(),
            stream: stream.cloned(),
            ended_captures: gate.ended_captures(),
            gate,
        })
    }

    fn has_passed(&self) -> bool {
        self.gate.has_finished(self.synchronization.load(Ordering::SeqCst))
    }
}

/// Only a point whose stream was capturing becomes a witness.
impl<B: StreamBackend> Witness for DevicePoint<B> {
    fn capturing(&self) -> Capturing {
        match &self.stream {
            _ if self.has_passed() => Capturing::No,
            Some(stream) if stream.is_durable() => match stream.is_capturing() {
                Ok(true) => Capturing::Yes,
                _ => Capturing::No,
            },
            _ if self.gate.ended_captures() == self.ended_captures => Capturing::Perhaps,
            _ => Capturing::No,
        }
    }
}

impl<B: StreamBackend> Clone for StreamPoint<B> {
    fn clone(&self) -> Self {
        match self {
            Self::Fence(fence) => Self::Fence(Arc::clone(fence)),
            Self::Device(point) => Self::Device(Arc::clone(point)),
        }
    }
}

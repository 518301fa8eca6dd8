//! Streams, and events as fences.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use pageloom_hal::{
    Error, ErrorKind, FenceHandle, Result, StreamBackend, StreamHandle, StreamInfo,
};
use pageloom_hip_sys::*;

use super::error::{has_code, hip, is_ready};
use super::{HipBackend, beside_captures};
use crate::call::made;

/// `hipStreamLegacy` and `hipStreamPerThread`.
const LEGACY: StreamHandle = StreamHandle(1);
const PER_THREAD: StreamHandle = StreamHandle(2);
/// `hipStreamNonBlocking`: not ordered against the legacy default stream.
const NON_BLOCKING: u32 = 1;
/// `hipEventDisableTiming`, which makes an event cheap to record.
const WITHOUT_TIMING: u32 = 2;

/// What a `FenceHandle` points to.
///
/// An event remembers the stream that it was recorded on, and a query of the event or a wait for it reads that stream.
/// That breaks a capture which the stream has begun since. Some runtimes read even a destroyed stream. So the fence
/// remembers the stream too.
struct Event {
    handle: hipEvent_t,
    /// `None` if the event is known to have passed, or was never recorded. The runtime is then not asked about it.
    source: Mutex<Option<Source>>,
}

/// The stream that an event was recorded on.
#[derive(Clone)]
enum Source {
    Own(StreamHandle, IsDestroyed),
    /// The application's, with its id. A later stream can have the same handle, but not the same id.
    Borrowed(StreamHandle, u64),
}

/// A call on an event holds this lock of the event's stream for reading, so the stream is not destroyed during the call.
type IsDestroyed = Arc<RwLock<bool>>;

/// The streams that the backend has created.
#[derive(Default)]
pub(super) struct OwnStreams(Mutex<HashMap<StreamHandle, IsDestroyed>>);

/// What has become of an event's stream.
#[derive(Clone, Copy, PartialEq)]
enum StreamState {
    Running,
    Capturing,
    /// The application has begun to destroy it. Its work may still be running.
    Destroyed,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// `fence` is valid, and stays so while the result is used.
unsafe fn event<'a>(fence: FenceHandle) -> &'a Event {
    // SAFETY: `create_fence` has exposed this box, and the caller's promise keeps it.
    unsafe { &*ptr::with_exposed_provenance(fence.0 as usize) }
}

impl HipBackend {
    /// Calls `ask` unless the event is known to have passed. Both return whether the event has passed.
    fn ask_about(
        &self,
        device: u32,
        event: &Event,
        ask: impl FnOnce(StreamState) -> Result<bool>,
    ) -> Result<bool> {
        self.on_device(device, || {
            let source = lock(&event.source).clone();
            let has_passed = match source {
                None => true,
                Some(Source::Own(stream, is_destroyed)) => {
                    let is_destroyed = is_destroyed.read().unwrap_or_else(PoisonError::into_inner);
                    // SAFETY: the lock keeps the stream. `destroy_stream` has waited for a destroyed stream's work.
                    *is_destroyed || ask(unsafe { state_of(stream) }?)?
                }
                Some(Source::Borrowed(stream, id))
                    if stream > PER_THREAD && !exists(stream, id)? =>
                {
                    ask(StreamState::Destroyed)?
                }
                // SAFETY: the stream is a default one, or existed just now. HIP has no way to keep an application's
                // stream from being destroyed on another thread.
                Some(Source::Borrowed(stream, _)) => ask(unsafe { state_of(stream) }?)?,
            };
            if has_passed {
                *lock(&event.source) = None;
            }
            Ok(has_passed)
        })
    }
}

/// # Safety
///
/// `stream` is valid.
unsafe fn state_of(stream: StreamHandle) -> Result<StreamState> {
    // SAFETY: the caller's promise.
    let is_capturing = stream > LEGACY && unsafe { captures(stream) }?;
    Ok(if is_capturing { StreamState::Capturing } else { StreamState::Running })
}

fn refusal_during_a_capture() -> Error {
    let message = "HIP cannot wait for a fence while the fence's stream is capturing a graph";
    Error::new(ErrorKind::Unsupported, message)
}

fn id_of(stream: StreamHandle) -> Result<u64> {
    let mut id = 0;
    // SAFETY: this call looks the stream up before it reads it, and writes one number.
    unsafe { hip!(hipStreamGetId(raw(stream), &mut id)) }.map(|()| id)
}

fn exists(stream: StreamHandle, id: u64) -> Result<bool> {
    match id_of(stream) {
        Err(error) if has_code(&error, hipErrorInvalidHandle) => Ok(false),
        found => Ok(found? == id),
    }
}

/// # Safety
///
/// `stream` is a valid stream.
unsafe fn captures(stream: StreamHandle) -> Result<bool> {
    let mut status = hipStreamCaptureStatusNone;
    // SAFETY: the caller's promise, and the runtime writes one status.
    match unsafe { hip!(hipStreamIsCapturing(stream.0 as _, &mut status)) } {
        Ok(()) => Ok(status != hipStreamCaptureStatusNone),
        // The legacy stream, while a stream that is ordered against it captures.
        Err(error) if has_code(&error, hipErrorStreamCaptureImplicit) => Ok(true),
        Err(error) => Err(error),
    }
}

/// The runtime's handle. Older runtimes take `hipStreamLegacy` for a pointer in some calls.
pub(super) fn raw(stream: StreamHandle) -> hipStream_t {
    if stream == LEGACY { ptr::null_mut() } else { stream.0 as _ }
}

// SAFETY: an event completes only after the work that was before it when it was recorded, and
// `hipStreamWaitEvent` takes the event's state at the time of the call.
unsafe impl StreamBackend for HipBackend {
    fn create_stream(&self, device: u32) -> Result<StreamHandle> {
        // SAFETY: the runtime writes one handle.
        let create = || made(|out| unsafe { hip!(hipStreamCreateWithFlags(out, NON_BLOCKING)) });
        let stream = StreamHandle(self.on_device(device, create)? as u64);
        lock(&self.0.own_streams.0).insert(stream, Arc::default());
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.on_device(device, || {
            // SAFETY: the caller passes a valid stream. `hipStreamDestroy` would wait too, but under the lock. The
            // stream is destroyed even if its work has failed.
            let _ = unsafe { self.synchronize_stream(device, stream) };
            // A new stream can have the same handle, so this one leaves the list first.
            let own = lock(&self.0.own_streams.0).remove(&stream).unwrap_or_default();
            let mut is_destroyed = own.write().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the caller passes a valid stream.
            unsafe { hip!(hipStreamDestroy(raw(stream))) }?;
            *is_destroyed = true;
            Ok(())
        })
    }

    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        let mut info = StreamInfo::new(self.on_device(device, || id_of(stream))?);
        info.per_thread = stream == PER_THREAD;
        Ok(info)
    }

    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the caller passes a valid stream.
        self.on_device(device, || unsafe { captures(stream) })
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller passes a valid stream.
        let wait = || unsafe { hip!(hipStreamSynchronize(raw(stream))) };
        self.on_device(device, || beside_captures(wait))
    }

    fn synchronize_device(&self, device: u32) -> Result<()> {
        // SAFETY: the call takes no arguments.
        self.on_device(device, || unsafe { hip!(hipDeviceSynchronize()) })
    }

    fn create_fence(&self, device: u32) -> Result<FenceHandle> {
        // SAFETY: the runtime writes one handle.
        let create = || made(|out| unsafe { hip!(hipEventCreateWithFlags(out, WITHOUT_TIMING)) });
        let event =
            Box::new(Event { handle: self.on_device(device, create)?, source: Mutex::default() });
        Ok(FenceHandle(Box::into_raw(event).expose_provenance() as u64))
    }

    unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid fence that no other thread is using, and never passes it again.
        unsafe {
            self.on_device(device, || hip!(hipEventDestroy(event(fence).handle)))?;
            drop(Box::from_raw(ptr::with_exposed_provenance_mut::<Event>(fence.0 as usize)));
        }
        Ok(())
    }

    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        self.on_device(device, || {
            let own = lock(&self.0.own_streams.0).get(&stream).cloned();
            let source = match own {
                Some(is_destroyed) => Source::Own(stream, is_destroyed),
                None => Source::Borrowed(stream, id_of(stream)?),
            };
            // SAFETY: the caller passes a valid stream of this device.
            unsafe { hip!(hipEventRecord(event.handle, raw(stream))) }?;
            *lock(&event.source) = Some(source);
            Ok(())
        })
    }

    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        self.ask_about(device, event, |state| {
            if state == StreamState::Capturing {
                return Ok(false);
            }
            // SAFETY: the event is valid.
            beside_captures(|| unsafe { hip!(hipEventQuery(event.handle), is_ready) })
        })
    }

    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        let wait = |state| {
            if state == StreamState::Capturing {
                return Err(refusal_during_a_capture());
            }
            // SAFETY: the event is valid.
            beside_captures(|| unsafe { hip!(hipEventSynchronize(event.handle)) })?;
            Ok(true)
        };
        self.ask_about(device, event, wait).map(drop)
    }

    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        let wait = |state| {
            if state == StreamState::Capturing {
                return Err(refusal_during_a_capture());
            }
            if state == StreamState::Destroyed {
                // `hipStreamWaitEvent` would skip the wait.
                // SAFETY: the event is valid.
                beside_captures(|| unsafe { hip!(hipEventSynchronize(event.handle)) })?;
                return Ok(true);
            }
            // SAFETY: the caller passes a valid stream. The event may be another device's.
            unsafe { hip!(hipStreamWaitEvent(raw(stream), event.handle, 0)) }?;
            Ok(false)
        };
        self.ask_about(device, event, wait).map(drop)
    }
}

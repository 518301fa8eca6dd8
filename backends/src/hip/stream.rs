//! Streams, and events as fences.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use pageloom_hal::{Error, FenceHandle, Result, StreamBackend, StreamHandle, StreamInfo};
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
/// That breaks a capture which the stream has begun since, and reads freed memory if the stream was destroyed. So the
/// fence remembers the stream too.
struct Event {
    handle: hipEvent_t,
    /// `None` if the event is known to have passed, or was never recorded. The runtime is then not asked about it.
    source: Mutex<Option<Source>>,
}

/// The stream that an event was recorded on. A later stream can have the same handle, but not the same id.
#[derive(Clone, Copy)]
struct Source {
    stream: StreamHandle,
    id: u64,
}

/// A lock for each stream that the backend has created. A call on one of the stream's events holds it for reading, and
/// the stream's destruction holds it for writing.
#[derive(Default)]
pub(super) struct StreamLocks(Mutex<HashMap<StreamHandle, Arc<RwLock<()>>>>);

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
    /// Calls `ask` on the event unless the event has passed, and returns whether it has passed then. `ask` is told
    /// whether the event's stream is capturing, and returns whether the event has passed.
    fn ask_about(
        &self,
        device: u32,
        event: &Event,
        ask: impl FnOnce(bool) -> Result<bool>,
    ) -> Result<bool> {
        self.on_device(device, || {
            let Some(Source { stream, id }) = *lock(&event.source) else { return Ok(true) };
            let stream_lock = lock(&self.0.stream_locks.0).get(&stream).cloned();
            let _not_destroyed = stream_lock.as_deref().map(RwLock::read);
            let has_passed = if stream > PER_THREAD && !still_exists(stream, id)? {
                // `hipStreamDestroy` has waited for the stream's work.
                true
            } else {
                // SAFETY: the stream exists.
                ask(stream > LEGACY && unsafe { captures(stream) }?)?
            };
            if has_passed {
                *lock(&event.source) = None;
            }
            Ok(has_passed)
        })
    }
}

fn refusal_during_a_capture() -> Error {
    Error::invalid("HIP cannot wait for a fence while the fence's stream is capturing a graph")
}

fn id_of(stream: StreamHandle) -> Result<u64> {
    let mut id = 0;
    // SAFETY: this call looks the stream up before it reads it, and writes one number.
    unsafe { hip!(hipStreamGetId(raw(stream), &mut id)) }.map(|()| id)
}

fn still_exists(stream: StreamHandle, id: u64) -> Result<bool> {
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
        lock(&self.0.stream_locks.0).insert(stream, Arc::default());
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.on_device(device, || {
            // The destruction would make this wait too, but under the locks.
            // SAFETY: the caller passes a valid stream. The stream is destroyed even if its work has failed.
            let _ = unsafe { self.synchronize_stream(device, stream) };
            let stream_lock = lock(&self.0.stream_locks.0).get(&stream).cloned();
            let _not_read = stream_lock.as_deref().map(RwLock::write);
            // A new stream with the same handle is listed only after this one's removal.
            let mut all = lock(&self.0.stream_locks.0);
            // SAFETY: as above.
            unsafe { hip!(hipStreamDestroy(raw(stream))) }?;
            all.remove(&stream);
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
            let source = Source { stream, id: id_of(stream)? };
            // SAFETY: the caller passes a valid stream of this device.
            unsafe { hip!(hipEventRecord(event.handle, raw(stream))) }?;
            *lock(&event.source) = Some(source);
            Ok(())
        })
    }

    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        self.ask_about(device, event, |is_capturing| {
            if is_capturing {
                return Ok(false);
            }
            // SAFETY: the event and its stream exist.
            beside_captures(|| unsafe { hip!(hipEventQuery(event.handle), is_ready) })
        })
    }

    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        let wait = |is_capturing| {
            if is_capturing {
                return Err(refusal_during_a_capture());
            }
            // SAFETY: the event and its stream exist.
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
        let wait = |is_capturing| {
            if is_capturing {
                return Err(refusal_during_a_capture());
            }
            // SAFETY: the caller passes a valid stream. The event may be another device's.
            unsafe { hip!(hipStreamWaitEvent(raw(stream), event.handle, 0)) }?;
            Ok(false)
        };
        self.ask_about(device, event, wait).map(drop)
    }
}

//! Streams, and events as fences.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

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
/// An event remembers the stream that it was recorded on. If that stream has begun a capture since, a query
/// of the event or a wait for it breaks the capture. So the fence remembers the stream too.
struct Event {
    handle: hipEvent_t,
    /// The stream's handle, or `PASSED`.
    stream: AtomicU64,
}

/// The event is known to have passed, or was never recorded. The runtime is not asked about it.
const PASSED: u64 = u64::MAX;

/// # Safety
///
/// `fence` is valid, and stays so while the result is used.
unsafe fn event<'a>(fence: FenceHandle) -> &'a Event {
    // SAFETY: `create_fence` has exposed this box, and the caller's promise keeps it.
    unsafe { &*ptr::with_exposed_provenance(fence.0 as usize) }
}

impl Event {
    fn has_passed(&self) -> bool {
        self.stream.load(Acquire) == PASSED
    }

    fn its_stream_is_capturing(&self) -> bool {
        let stream = StreamHandle(self.stream.load(Acquire));
        // SAFETY: the runtime looks a stream up before it reads it, and refuses one that was destroyed.
        stream > LEGACY && stream.0 != PASSED && unsafe { captures(stream) }.unwrap_or(false)
    }

    fn check_that_it_can_be_awaited(&self) -> Result<()> {
        if self.its_stream_is_capturing() {
            return Err(Error::invalid(
                "HIP cannot wait for a fence while the fence's stream is capturing a graph",
            ));
        }
        Ok(())
    }
}

/// # Safety
///
/// `stream` is, or once was, a stream of the current device.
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
        Ok(StreamHandle(self.on_device(device, create)? as u64))
    }

    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller passes a valid stream.
        self.on_device(device, || unsafe { hip!(hipStreamDestroy(raw(stream))) })
    }

    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        let mut info = StreamInfo::new(0);
        // SAFETY: the caller passes a valid stream, and the runtime writes one number.
        self.on_device(device, || unsafe { hip!(hipStreamGetId(raw(stream), &mut info.id)) })?;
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
            Box::new(Event { handle: self.on_device(device, create)?, stream: PASSED.into() });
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
        // SAFETY: the caller passes a valid fence and stream of this device.
        unsafe {
            self.on_device(device, || hip!(hipEventRecord(event(fence).handle, raw(stream))))?;
            event(fence).stream.store(stream.0, Release);
        }
        Ok(())
    }

    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        self.on_device(device, || {
            if !event.has_passed() && !event.its_stream_is_capturing() {
                // SAFETY: as above.
                if beside_captures(|| unsafe { hip!(hipEventQuery(event.handle), is_ready) })? {
                    event.stream.store(PASSED, Release);
                }
            }
            Ok(event.has_passed())
        })
    }

    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        self.on_device(device, || {
            if !event.has_passed() {
                event.check_that_it_can_be_awaited()?;
                // SAFETY: as above.
                beside_captures(|| unsafe { hip!(hipEventSynchronize(event.handle)) })?;
                event.stream.store(PASSED, Release);
            }
            Ok(())
        })
    }

    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        let event = unsafe { event(fence) };
        self.on_device(device, || {
            if event.has_passed() {
                return Ok(());
            }
            event.check_that_it_can_be_awaited()?;
            // SAFETY: the caller passes a valid stream. The event may be another device's.
            unsafe { hip!(hipStreamWaitEvent(raw(stream), event.handle, 0)) }
        })
    }
}

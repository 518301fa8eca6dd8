//! Streams, and events as fences.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{CUevent, CUstream};
use pageloom_hal::{
    Error, ErrorKind, FenceHandle, Result, StreamBackend, StreamHandle, StreamInfo,
};

use super::CudaBackend;
use super::context::{beside_captures, current};
use super::error::{NOT_READY, STREAM_CAPTURE_IMPLICIT, check, cu};
use super::loader::functions;

/// `CU_STREAM_PER_THREAD`, the last handle of a default stream.
pub(super) const PER_THREAD: StreamHandle = StreamHandle(2);
/// `CU_STREAM_NON_BLOCKING`: not ordered against the legacy default stream.
const NON_BLOCKING: u32 = 1;
/// `CU_EVENT_DISABLE_TIMING`, which makes an event cheap to record.
const WITHOUT_TIMING: u32 = 2;

pub(super) fn raw(stream: StreamHandle) -> CUstream {
    stream.0 as CUstream
}

pub(super) fn event(fence: FenceHandle) -> CUevent {
    fence.0 as CUevent
}

/// # Safety
///
/// `stream` is valid in the current context.
unsafe fn captures(stream: StreamHandle) -> Result<bool> {
    let mut status = 0u32;
    // SAFETY: the caller's promise, and the driver writes one 32-bit status.
    match unsafe { cu!(cuStreamIsCapturing(raw(stream), &mut status)) } {
        Ok(()) => Ok(status != 0),
        // The legacy stream, while a stream that is ordered against it captures.
        Err(error) if error.code() == Some(STREAM_CAPTURE_IMPLICIT) => Ok(true),
        Err(error) => Err(error),
    }
}

// SAFETY: an event completes only after the work that was before it when it was recorded, and
// `cuStreamWaitEvent` takes the event's state at the time of the call.
unsafe impl StreamBackend for CudaBackend {
    fn create_stream(&self, device: u32) -> Result<StreamHandle> {
        let mut stream = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        self.in_context(device, || unsafe { cu!(cuStreamCreate(&mut stream, NON_BLOCKING)) })?;
        Ok(StreamHandle(stream as u64))
    }

    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller passes a valid stream.
        self.in_context(device, || unsafe { cu!(cuStreamDestroy_v2(raw(stream))) })
    }

    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        /// The driver counts its own ids up from zero.
        static ANONYMOUS: AtomicU64 = AtomicU64::new(1 << 63);
        let mut info = StreamInfo::new(0);
        // SAFETY: the caller passes a valid stream, and the driver writes one number.
        self.in_context(device, || unsafe {
            // To ask a capturing stream for its id fails, and breaks the capture, in any mode.
            info.anonymous = captures(stream)?;
            if info.anonymous {
                info.id = ANONYMOUS.fetch_add(1, Ordering::Relaxed);
                return Ok(());
            }
            cu!(cuStreamGetId(raw(stream), &mut info.id))
        })?;
        info.per_thread = stream == PER_THREAD;
        Ok(info)
    }

    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the caller passes a valid stream.
        self.in_context(device, || unsafe { captures(stream) })
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        if self.spans_contexts(device, stream)? {
            return self.synchronize_device(device);
        }
        // SAFETY: the caller passes a valid stream.
        let wait = || unsafe { cu!(cuStreamSynchronize(raw(stream))) };
        self.in_context(device, || beside_captures(wait))
    }

    fn synchronize_device(&self, device: u32) -> Result<()> {
        if !self.has_context(device)? {
            return Ok(());
        }
        // SAFETY: the call takes no arguments.
        self.in_both_contexts(device, || unsafe { cu!(cuCtxSynchronize()) })
    }

    fn create_fence(&self, device: u32) -> Result<FenceHandle> {
        let mut event = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        self.in_context(device, || unsafe { cu!(cuEventCreate(&mut event, WITHOUT_TIMING)) })?;
        Ok(FenceHandle(event as u64))
    }

    unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid event.
        self.in_context(device, || unsafe { cu!(cuEventDestroy_v2(event(fence))) })
    }

    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        if self.spans_contexts(device, stream)? {
            let message = "no fence covers the default streams of several contexts";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the caller passes a valid event and stream of this context.
        self.in_context(device, || unsafe { cu!(cuEventRecord(event(fence), raw(stream))) })
    }

    unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        let Some(record) = functions().cuCtxRecordEvent else {
            let message = "a fence for a whole device needs a driver for CUDA 12.5 or later";
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        // An event of a primary context covers its green contexts too.
        // SAFETY: the caller passes a valid event of this context, in which nothing is capturing.
        let record = || check("cuCtxRecordEvent", unsafe { record(current()?, event(fence)) });
        self.in_context(device, record)
    }

    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        // Not through `cu!`: "not ready" is an answer, and must not cost an error's allocation.
        // SAFETY: the caller passes a valid event.
        let query = || match unsafe { (functions().cuEventQuery)(event(fence)) } {
            NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        };
        self.in_context(device, || beside_captures(query))
    }

    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid event.
        let wait = || unsafe { cu!(cuEventSynchronize(event(fence))) };
        self.in_context(device, || beside_captures(wait))
    }

    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        // SAFETY: the caller passes a valid stream and event. The event may be another context's.
        let wait = || unsafe { cu!(cuStreamWaitEvent(raw(stream), event(fence), 0)) };
        match self.spans_contexts(device, stream)? {
            true => self.in_both_contexts(device, wait),
            false => self.in_context(device, wait),
        }
    }
}

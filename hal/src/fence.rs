//! The owner of a fence.

use std::fmt;

use crate::error::log_drop;
use crate::{Device, Error, FenceHandle, Result, Stream, StreamBackend};

/// A point in a stream. It has *passed* when all work before that point has finished.
///
/// Async code awaits it, on any executor:
///
/// ```
/// # use pageloom_hal::{Result, Stream, StreamBackend};
/// async fn finish<B: StreamBackend>(stream: &Stream<B>) -> Result<()> {
///     stream.record()?.await
/// }
/// ```
pub struct Fence<B: StreamBackend> {
    device: Device<B>,
    handle: FenceHandle,
}

impl<B: StreamBackend> Fence<B> {
    /// Creates a fence, which counts as passed until it is recorded.
    pub fn new(device: &Device<B>) -> Result<Self> {
        let handle = device.call(|backend, index| backend.create_fence(index))?;
        Ok(Self { device: device.clone(), handle })
    }

    /// The device whose streams it can be recorded on.
    pub fn device(&self) -> &Device<B> {
        &self.device
    }

    /// Moves it behind the work that is queued on `stream` now. This is cheaper than a new fence.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the stream is capturing, or is
    /// another device's.
    pub fn record(&mut self, stream: &Stream<B>) -> Result<()> {
        if stream.device() != &self.device {
            let (ours, theirs) = (&self.device, stream.device());
            return Err(Error::invalid(format!(
                "a fence of {ours} cannot be recorded on another, {theirs}"
            )));
        }
        stream.check_not_capturing("record a fence on")?;
        // SAFETY: we own the fence and have it to ourselves, and the stream was checked above.
        stream.call(|backend, index, stream| unsafe {
            backend.record_fence(index, self.handle, stream)
        })?;
        // Another thread may have begun a capture meanwhile, and the fence would never pass.
        stream.check_not_capturing("record a fence on")
    }

    /// Moves it behind the work that is queued on all of its device's streams now.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the driver has no such fence, as before
    /// CUDA 12.5. The fence is then as it was.
    ///
    /// # Safety
    ///
    /// No stream of the device is capturing a graph. The call would break that capture.
    pub unsafe fn record_device(&mut self) -> Result<()> {
        // SAFETY: we own the fence and have it to ourselves, and the caller answers for captures.
        self.device.call(|b, index| unsafe { b.record_device_fence(index, self.handle) })
    }

    /// Whether it has passed.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: we own the fence.
        self.device.call(|backend, index| unsafe { backend.query_fence(index, self.handle) })
    }

    /// Blocks until it has passed.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on HIP, while the fence's stream is capturing.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: we own the fence.
        self.device.call(|backend, index| unsafe { backend.wait_on_host(index, self.handle) })
    }

    pub(crate) fn handle(&self) -> FenceHandle {
        self.handle
    }
}

impl<B: StreamBackend> Drop for Fence<B> {
    fn drop(&mut self) {
        // SAFETY: we own the fence, and never use it again.
        log_drop(
            "a fence",
            self.device.call(|b, index| unsafe { b.destroy_fence(index, self.handle) }),
        );
    }
}

impl<B: StreamBackend> fmt::Debug for Fence<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence(on {})", self.device)
    }
}

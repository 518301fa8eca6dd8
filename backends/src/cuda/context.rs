//! The thread's driver state: its current context, and its capture mode.

use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice};
use pageloom_hal::Result;

use super::error::cu;

/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;

/// A retained primary context, or one that the application keeps alive.
pub(super) struct Context(CUcontext);

// SAFETY: a context can be current on any number of threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn retain_primary(device: CUdevice) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(Self(context))
    }

    /// Wraps the application's context, and tells its device.
    ///
    /// # Safety
    ///
    /// `context` is a context, and outlives this value.
    pub(super) unsafe fn borrow(context: CUcontext) -> Result<(Self, CUdevice)> {
        let (context, mut device) = (Self(context), 0);
        // SAFETY: the driver writes one integer.
        context.run(|| unsafe { cu!(cuCtxGetDevice(&mut device)) })?;
        Ok((context, device))
    }

    #[inline]
    pub(super) fn is(&self, context: CUcontext) -> bool {
        self.0 == context
    }

    /// Runs `call` with this context current, and then restores the thread's own.
    pub(super) fn run<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = current()?;
        if self.is(current) {
            return call();
        }
        // SAFETY: the context outlives this value.
        unsafe { cu!(cuCtxPushCurrent_v2(self.0)) }?;
        let result = call();
        // SAFETY: this pops what was pushed above. It can fail only if the driver is gone, and
        // `call` has had its effect either way, so its result stands.
        let _ = unsafe { cu!(cuCtxPopCurrent_v2(&mut current)) };
        result
    }
}

/// The calling thread's context, or null.
#[inline]
pub(super) fn current() -> Result<CUcontext> {
    let mut current = ptr::null_mut();
    // SAFETY: the driver writes one handle.
    unsafe { cu!(cuCtxGetCurrent(&mut current)) }.map(|()| current)
}

/// Runs `call` in relaxed capture mode. Otherwise a query or a wait, on any thread, breaks a
/// capture that was begun in global mode.
pub(super) fn beside_captures<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = RELAXED;
    // SAFETY: the driver swaps `mode` with the thread's.
    unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
    let result = call();
    // SAFETY: as above. The mode came from the driver, so it is accepted.
    let _ = unsafe { cu!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
    result
}

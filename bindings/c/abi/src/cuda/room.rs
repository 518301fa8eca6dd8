//! Idle pages make way for the rest of the program, as those of the driver's own pools do.

use super::contexts::{self, Context};
use super::driver::{Code, OUT_OF_MEMORY, SUCCESS};
use super::{Pass, pools};
use crate::state::cache::StreamLifetime;
use crate::state::device::DeviceState;

fn of_the_current_context() -> Option<&'static DeviceState> {
    // SAFETY: null is a default stream.
    contexts::in_service(unsafe { Context::of(0) }?.device)
}

/// # Safety
///
/// As for `cuMemGetInfo`.
pub(super) unsafe fn count_idle_as_free(pass: Pass, free: *mut usize) -> Code {
    let code = pass();
    if code == SUCCESS
        && !free.is_null()
        && let Some(state) = of_the_current_context()
    {
        // SAFETY: the driver has just written it.
        unsafe { *free += state.allocator.idle_bytes() };
    }
    code
}

/// For a call that takes memory from the driver. The program was told that the idle pages are free.
pub(super) fn retry_after_a_trim(pass: Pass) -> Code {
    let code = pass();
    if code != OUT_OF_MEMORY {
        return code;
    }
    let released: usize = contexts::all_in_service().map(|state| state.trim().unwrap_or(0)).sum();
    if released > 0 { pass() } else { code }
}

/// The device of `stream` and its release threshold, if its allocator holds more than that.
///
/// # Safety
///
/// `stream` is a default stream, or one that is alive.
unsafe fn above_its_threshold(stream: usize) -> Option<(&'static DeviceState, usize)> {
    if !pools::has_thresholds() {
        return None;
    }
    // SAFETY: the caller's promise.
    let device = unsafe { Context::of(stream) }.filter(|context| context.is_primary)?.device;
    let (state, threshold) = (contexts::in_service(device)?, pools::threshold(device)?);
    (state.allocator.held_bytes() > threshold).then_some((state, threshold))
}

/// Waits for a stream or an event, and then releases the idle pages above the release threshold. That waits for
/// no other work, so a page that other work may use goes at a later call.
///
/// # Safety
///
/// `stream` is a default stream, or one that is alive.
pub(super) unsafe fn keep_the_threshold(pass: Pass, stream: Option<usize>) -> Code {
    let code = pass();
    // SAFETY: the caller's promise. The stream is of this device, and is used only during the call.
    unsafe {
        if code == SUCCESS
            && let Some((state, threshold)) = above_its_threshold(stream.unwrap_or(0))
        {
            let idle = stream
                .and_then(|handle| state.streams.get(handle as _, StreamLifetime::Transient).ok());
            // The program's wait has succeeded either way.
            let _ = state.allocator.release_down_to(threshold, idle.as_ref());
        }
    }
    code
}

/// The same after a wait for the whole context, which leaves no work that could use an idle page.
pub(super) fn keep_the_threshold_of_the_context(pass: Pass) -> Code {
    let code = pass();
    if code == SUCCESS
        // SAFETY: null is a default stream.
        && let Some((state, threshold)) = unsafe { above_its_threshold(0) }
    {
        // The program's wait has succeeded either way.
        let _ = state.allocator.trim_to(threshold);
    }
    code
}

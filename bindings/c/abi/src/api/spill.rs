//! Blocks that have spilled to the host, under the setting `spill`.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use pageloom::Error;
use pageloom::hal::Backend;

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status};
use super::tags::PAGELOOM_OTHER_THREADS_IDLE;
use crate::state::device::{DeviceState, SPILL_BANS};
use crate::state::devices::{if_open, setup_for_driver, state_of};
use crate::state::process::say;

/// Turns spilling off for all threads, until the matching `pageloom_end_no_spill`. A request that would
/// spill fails as out of memory instead. Use it around a search for the largest batch size.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_begin_no_spill() -> pageloom_status {
    forward!(pageloom_begin_no_spill());
    guard(|| Ok(_ = SPILL_BANS.fetch_add(1, Relaxed)))
}

/// Ends what `pageloom_begin_no_spill` began.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_end_no_spill() -> pageloom_status {
    forward!(pageloom_end_no_spill());
    guard(|| {
        let ended = SPILL_BANS.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        ended.map(drop).map_err(|_| Error::invalid("pageloom_begin_no_spill was not called"))
    })
}

/// Waits for all work on `device`, and moves its live spilled blocks from the host to the device, as far
/// as there is room. The blocks keep their addresses and contents. `still_spilled`, unless null, receives
/// the bytes that are left on the host. If nothing is spilled, the call returns at once. It never opens a
/// device that the process has not used.
///
/// A write during the move would be lost. So the call moves nothing while another thread that has
/// allocated on the device is running. It reports that once on standard error.
///
/// A driver error loses no data, and the call can be repeated. If the error says that a page has no
/// mapping, the call must be repeated.
///
/// # Safety
///
/// No other thread queues work on the device, or on its peers, during the call. `still_spilled` is null
/// or can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_bring_home(
    device: c_int,
    still_spilled: *mut usize,
) -> pageloom_status {
    forward!(pageloom_bring_home(device, still_spilled));
    // SAFETY: the caller's promise.
    unsafe { pageloom_bring_home_with(device, 0, still_spilled) }
}

/// As `pageloom_bring_home`. With the flag `PAGELOOM_OTHER_THREADS_IDLE`, it moves the blocks even while
/// other threads are running.
///
/// # Safety
///
/// As for `pageloom_bring_home`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_bring_home_with(
    device: c_int,
    flags: u32,
    still_spilled: *mut usize,
) -> pageloom_status {
    forward!(pageloom_bring_home_with(device, flags, still_spilled));
    guard(|| {
        let others_are_idle = known_flags(flags, PAGELOOM_OTHER_THREADS_IDLE)? != 0;
        let left = match if_open(device) {
            None if (0..device_count()?).contains(&device) => 0,
            // SAFETY: the caller's promise.
            _ => unsafe { bring_home(state_of(device)?, others_are_idle) }?,
        };
        // SAFETY: the caller's promise.
        if let Some(still_spilled) = unsafe { still_spilled.as_mut() } {
            *still_spilled = left;
        }
        Ok(())
    })
}

/// # Safety
///
/// No other thread queues work on the device, or on its peers, during the call.
unsafe fn bring_home(state: &DeviceState, others_are_idle: bool) -> pageloom::Result<usize> {
    static SAID: Once = Once::new();
    let spilled = state.allocator.stats().spilled_bytes;
    if spilled > 0 && !others_are_idle && state.threads.have_another() {
        SAID.call_once(|| {
            say(format_args!(
                "spilled blocks stay on the host: another thread has allocated on {}, and may be \
                 using them. Keep that thread idle, and call bring_home(other_threads_idle=True) \
                 (C: PAGELOOM_OTHER_THREADS_IDLE)",
                state.device()
            ));
        });
        return Ok(spilled);
    }
    // SAFETY: the caller's promise.
    unsafe { state.allocator.bring_home() }
}

fn device_count() -> pageloom::Result<c_int> {
    Ok(setup_for_driver()?.choice()?.backend.device_count() as c_int)
}

//! The backend, the settings and the cap.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use pageloom::Error;
use pageloom::hal::Backend;

use super::forward::{VERSION, forward};
use super::status::{guard, pageloom_status, place, text};
use crate::state::device::DeviceState;
use crate::state::devices::{self, open_devices, require, setup, setup_for_driver, state_of};
use crate::state::process::lock;

/// The library's version, such as `0.2.0`.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_version() -> *const c_char {
    VERSION.as_ptr().cast()
}

/// Adds settings such as `cap=20GiB,slack=2%` to those in `PAGELOOM_CONF`, and checks both. It loads no
/// driver. Call it before the first use of a device. After that, it accepts only `""` or a repeat of the
/// latest settings.
///
/// # Safety
///
/// `settings` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_configure(settings: *const c_char) -> pageloom_status {
    forward!(pageloom_configure(settings));
    guard(|| {
        // SAFETY: the caller's promise.
        let settings = unsafe { text(settings, "settings") }?.trim();
        let variable = std::env::var_os("PAGELOOM_CONF").unwrap_or_default();
        pageloom::check_settings(&variable.to_string_lossy())
            .map_err(|error| error.context("PAGELOOM_CONF"))?;
        pageloom::check_settings(settings)?;
        let (mut setup, addition) = (setup()?, format!(",{settings}"));
        if settings.is_empty() || setup.settings.ends_with(&addition) {
            return Ok(());
        }
        if open_devices().next().is_some() {
            return Err(Error::invalid(format!(
                "it is too late for the settings {settings:?}: give them before the first allocation"
            )));
        }
        setup.settings += &addition;
        Ok(())
    })
}

/// Requires the backend `name`, as a framework's adapter must. It loads no driver. It fails if another
/// backend is in use, or if `PAGELOOM_BACKEND` names another.
///
/// # Safety
///
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_require_backend(name: *const c_char) -> pageloom_status {
    forward!(pageloom_require_backend(name));
    // SAFETY: the caller's promise.
    guard(|| require(unsafe { text(name, "name") }?.parse()?))
}

/// Turns the setting `device_order` on, as a framework's adapter must. It loads no driver, and can be
/// called at any time. From then on, a freed block stays mapped until all work that was queued on its
/// device at the free has finished. Until then, only the block's own stream can reuse it.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_require_device_order() -> pageloom_status {
    forward!(pageloom_require_device_order());
    guard(|| {
        let mut setup = setup()?;
        setup.requires_device_order = true;
        for state in open_devices() {
            state.allocator.require_device_order();
        }
        Ok(())
    })
}

/// Loads the backend, and writes its name and its number of devices. The name is a static string.
///
/// # Safety
///
/// `name` and `device_count` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_backend(
    name: *mut *const c_char,
    device_count: *mut c_int,
) -> pageloom_status {
    forward!(pageloom_backend(name, device_count));
    guard(|| {
        static NAME: OnceLock<CString> = OnceLock::new();
        // SAFETY: the caller's promise.
        let (name, device_count) =
            unsafe { (place(name, "name")?, place(device_count, "device_count")?) };
        let mut setup = setup_for_driver()?;
        let choice = setup.choice()?;
        name.write(
            NAME.get_or_init(|| CString::new(choice.kind.name()).unwrap_or_default()).as_ptr(),
        );
        device_count.write(choice.backend.device_count() as c_int);
        Ok(())
    })
}

/// Stands for every device that the process has used. Only functions that mention it accept it.
pub const PAGELOOM_OPEN_DEVICES: c_int = -2;

pub(super) fn devices_named(device: c_int) -> pageloom::Result<Vec<&'static DeviceState>> {
    match device {
        PAGELOOM_OPEN_DEVICES => Ok(devices::open_devices().collect()),
        number => Ok(vec![state_of(number)?]),
    }
}

/// Sets the cap: the most physical memory that may be held on `device`. Live blocks stay valid, even if
/// they exceed the cap.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_set_cap(device: c_int, bytes: usize) -> pageloom_status {
    forward!(pageloom_set_cap(device, bytes));
    guard(|| state_of(device)?.allocator.set_cap_bytes(bytes))
}

/// Sets the soft cap: idle pages are released to hold no more than `fraction` of the cap on `device`.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_set_soft_cap(device: c_int, fraction: f64) -> pageloom_status {
    forward!(pageloom_set_soft_cap(device, fraction));
    guard(|| state_of(device)?.allocator.set_soft_cap(fraction))
}

/// Waits for the work that may still use freed blocks, and releases the idle pages of `device` to the
/// driver. It also releases the empty chunks of destroyed custom pools, and the saved contents of tags that have
/// no block. `device` can be
/// `PAGELOOM_OPEN_DEVICES`.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_trim(device: c_int) -> pageloom_status {
    forward!(pageloom_trim(device));
    guard(|| devices_named(device)?.into_iter().try_for_each(|state| state.trim().map(drop)))
}

/// Lets the device `peer` read and write all existing and future blocks, growable buffers and imports of
/// `device`. Plain allocations are not covered. On CUDA it creates no context on `peer`.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_add_peer(device: c_int, peer: c_int) -> pageloom_status {
    forward!(pageloom_add_peer(device, peer));
    guard(|| {
        state_of(device).and_then(|state| state.allocator.add_peer(&devices::peer(state, peer)?))
    })
}

/// Announces a graph capture on `device`. Until the matching `pageloom_end_capture`, Pageloom makes no
/// driver call that would break the capture.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_begin_capture(device: c_int) -> pageloom_status {
    forward!(pageloom_begin_capture(device));
    guard(|| {
        let state = state_of(device)?;
        let capture = state.allocator.announce_capture()?;
        lock(&state.captures).push(capture);
        Ok(())
    })
}

/// Announces the end of the capture that `pageloom_begin_capture` announced.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_end_capture(device: c_int) -> pageloom_status {
    forward!(pageloom_end_capture(device));
    guard(|| {
        let capture = lock(&state_of(device)?.captures).pop();
        capture
            .map(drop)
            .ok_or_else(|| Error::invalid(format!("no capture was begun on device {device}")))
    })
}

/// Returns 1 if the process has asked Pageloom for any block, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_has_been_used() -> std::ffi::c_int {
    forward!(if_present pageloom_has_been_used());
    crate::state::process::has_been_used().into()
}

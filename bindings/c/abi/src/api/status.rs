//! How a call reports a failure.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pageloom::{Error, ErrorKind, Result};

/// `PAGELOOM_OK`, or what went wrong. Later releases may add codes.
pub type pageloom_status = i32;

/// The call succeeded.
pub const PAGELOOM_OK: pageloom_status = 0;
/// The device, or the cap, has no room.
pub const PAGELOOM_OUT_OF_MEMORY: pageloom_status = 1;
/// The driver has no more addresses to reserve.
pub const PAGELOOM_OUT_OF_ADDRESS_SPACE: pageloom_status = 2;
/// An argument is invalid, or the call is not allowed at this point.
pub const PAGELOOM_INVALID_ARGUMENT: pageloom_status = 3;
/// The device or its driver cannot do this.
pub const PAGELOOM_UNSUPPORTED: pageloom_status = 4;
/// The device can no longer be used: it has failed, or the process was forked or is exiting.
pub const PAGELOOM_DEVICE_LOST: pageloom_status = 5;
/// The driver is not installed, is too old or has no device.
pub const PAGELOOM_DRIVER_MISSING: pageloom_status = 6;
/// Any other failure.
pub const PAGELOOM_FAILED: pageloom_status = 7;
/// A signal interrupted a wait for another process. Nothing has changed, so the call can be repeated.
pub const PAGELOOM_INTERRUPTED: pageloom_status = 8;

thread_local! {
    static LAST: RefCell<(pageloom_status, Option<CString>)> = const { RefCell::new((PAGELOOM_OK, None)) };
}

/// The status of this copy's latest failure on this thread. A copy that forwards its calls fails by
/// itself only for a function that the first copy lacks.
pub(crate) fn own_status() -> pageloom_status {
    LAST.try_with(|last| last.borrow().0).unwrap_or(PAGELOOM_FAILED)
}

/// The message of this copy's latest failure on this thread. It is valid until the next failure.
pub(crate) fn own_error() -> *const c_char {
    let text = LAST.try_with(|last| last.borrow().1.as_deref().map(CStr::as_ptr));
    text.ok().flatten().unwrap_or(c"".as_ptr())
}

#[cold]
pub(crate) fn forget_failure() {
    let _ = LAST.try_with(|last| last.replace((PAGELOOM_OK, None)));
}

/// Runs the body of a C function, and turns an error or a panic into a status.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> pageloom_status {
    let body = || {
        crate::state::devices::notice_context();
        body()
    };
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => PAGELOOM_OK,
        Ok(Err(error)) => fail(&error),
        Err(_) => fail(&Error::new(ErrorKind::Other, "Pageloom panicked; please report this")),
    }
}

#[cold]
pub(crate) fn fail(error: &Error) -> pageloom_status {
    let status = match error.kind() {
        ErrorKind::OutOfMemory => PAGELOOM_OUT_OF_MEMORY,
        ErrorKind::OutOfAddressSpace => PAGELOOM_OUT_OF_ADDRESS_SPACE,
        ErrorKind::InvalidArgument => PAGELOOM_INVALID_ARGUMENT,
        ErrorKind::Unsupported => PAGELOOM_UNSUPPORTED,
        ErrorKind::DeviceLost => PAGELOOM_DEVICE_LOST,
        ErrorKind::DriverMissing => PAGELOOM_DRIVER_MISSING,
        ErrorKind::Interrupted => PAGELOOM_INTERRUPTED,
        _ => PAGELOOM_FAILED,
    };
    let text = CString::new(error.to_string().replace('\0', " ")).ok();
    // An exiting thread has lost its thread-local storage, so it cannot keep the message.
    let _ = LAST.try_with(|last| last.replace((status, text)));
    status
}

/// Returns `flags`, or an error if it has a bit that is not in `known`.
///
/// A flag's low byte is unique only among the flags of one function. Each flag also has one higher bit
/// that no other flag has, so a function can refuse the flags of another.
#[inline]
pub(crate) fn known_flags(flags: u32, known: u32) -> Result<u32> {
    match flags & !known {
        0 => Ok(flags),
        _ => Err(Error::invalid(format!(
            "unknown flags in {flags:#x}: each function takes only the flags that pageloom.h names for it"
        ))),
    }
}

/// Checks that an output pointer is not null. Call it before anything changes.
///
/// # Safety
///
/// `pointer` is null, or can be written for `'a`.
pub(crate) unsafe fn place<'a, T>(
    pointer: *mut T,
    name: &str,
) -> Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    let place = unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() };
    place.ok_or_else(|| Error::invalid(format!("the argument `{name}` is null")))
}

/// Writes `size` bytes: as much of `value` as fits, and then zeros. The caller may have been built with
/// an older or a newer version of the struct.
///
/// # Safety
///
/// `pointer` is null, or `size` bytes can be written there. `T` has no padding.
pub(crate) unsafe fn write_prefix<T>(pointer: *mut T, size: usize, value: &T) -> Result<()> {
    if pointer.is_null() {
        return Err(Error::invalid("the pointer for the result is null"));
    }
    // SAFETY: the caller's promise, and no more is read than `value` has.
    unsafe {
        pointer.cast::<u8>().write_bytes(0, size);
        pointer.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// # Safety
///
/// `pointer` is null, or a C string that lives for `'a`.
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    let invalid = || Error::invalid(format!("the argument `{name}` is null or not UTF-8"));
    if pointer.is_null() {
        return Err(invalid());
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| invalid())
}

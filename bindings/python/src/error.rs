//! Turns the C functions' statuses into Python exceptions.

use std::ffi::CStr;

use pageloom_abi::*;
use pyo3::prelude::*;

mod exceptions {
    pyo3::import_exception!(pageloom._errors, Error);
    pyo3::import_exception!(pageloom._errors, OutOfMemoryError);
    pyo3::import_exception!(pageloom._errors, InvalidArgumentError);
    pyo3::import_exception!(pageloom._errors, UnsupportedError);
    pyo3::import_exception!(pageloom._errors, DriverMissingError);
}

/// Makes a C call without the GIL, and raises its failure.
pub(crate) fn call(py: Python<'_>, call: impl FnOnce() -> pageloom_status + Send) -> PyResult<()> {
    let raise: fn(String) -> PyErr = match py.detach(call) {
        PAGELOOM_OK => return Ok(()),
        PAGELOOM_OUT_OF_MEMORY | PAGELOOM_OUT_OF_ADDRESS_SPACE => {
            exceptions::OutOfMemoryError::new_err
        }
        PAGELOOM_INVALID_ARGUMENT => exceptions::InvalidArgumentError::new_err,
        PAGELOOM_UNSUPPORTED => exceptions::UnsupportedError::new_err,
        PAGELOOM_DRIVER_MISSING => exceptions::DriverMissingError::new_err,
        _ => exceptions::Error::new_err,
    };
    // SAFETY: it is a C string that lasts until this thread's next failure.
    Err(raise(unsafe { CStr::from_ptr(pageloom_last_error()) }.to_string_lossy().into_owned()))
}

/// As `call`, for a C function that writes a result. `T` is plain data, and owns nothing through
/// pointers.
pub(crate) fn call_for<T: Copy>(
    py: Python<'_>,
    write: impl FnOnce(*mut T) -> pageloom_status + Send,
) -> PyResult<T> {
    let mut result = std::mem::MaybeUninit::<T>::uninit();
    let place = result.as_mut_ptr().expose_provenance();
    call(py, move || write(std::ptr::with_exposed_provenance_mut(place)))?;
    // SAFETY: each C function writes its result when it succeeds.
    Ok(unsafe { result.assume_init() })
}

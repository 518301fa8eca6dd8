//! HIP's result codes as Pageloom's errors.

use pageloom_hal::{Error, ErrorKind, Result};
use pageloom_hip_sys::*;

use super::loader::api;
use crate::call::Code;

/// Calls a function of the runtime, and keeps its name in the error.
macro_rules! hip {
    ($($call:tt)*) => { $crate::call::call!($crate::hip::loader::api(), $($call)*) };
}
pub(super) use hip;

impl Code for hipError_t {
    #[inline]
    fn check(self, call: &'static str) -> Result<()> {
        if self == hipSuccess { Ok(()) } else { Err(error(call, self)) }
    }
}

/// For the call that answers "not ready", which must not cost an error's allocation.
pub(super) fn is_ready(code: hipError_t, call: &'static str) -> Result<bool> {
    if code == hipErrorNotReady {
        // The runtime does not keep this code, so the last error is the application's.
        return Ok(false);
    }
    code.check(call).map(|()| true)
}

pub(super) fn has_code(error: &Error, code: hipError_t) -> bool {
    error.code() == Some(code.0.into())
}

/// A failure stays as the thread's last error, and PyTorch's next launch would raise it.
fn clear_the_last_error() {
    if let Ok(take) = api().hipGetLastError {
        // SAFETY: the call takes no arguments.
        unsafe { take() };
    }
}

#[cold]
#[expect(non_upper_case_globals, reason = "the names are the runtime's")]
fn error(call: &'static str, code: hipError_t) -> Error {
    use ErrorKind::*;
    clear_the_last_error();
    let (kind, meaning) = match code {
        hipErrorInvalidValue => (InvalidArgument, "invalid value"),
        hipErrorOutOfMemory => (OutOfMemory, "out of memory"),
        hipErrorNotInitialized => (DeviceLost, "the runtime is not initialised"),
        hipErrorDeinitialized => (DeviceLost, "the runtime is shutting down"),
        hipErrorInsufficientDriver => (DriverMissing, "the kernel's driver is too old"),
        hipErrorNoDevice => (DriverMissing, "the runtime has no device"),
        hipErrorInvalidDevice => (InvalidArgument, "no such device"),
        hipErrorInvalidHandle | hipErrorContextIsDestroyed => (InvalidArgument, "invalid handle"),
        hipErrorECCNotCorrectable => (DeviceLost, "uncorrectable memory error"),
        hipErrorIllegalAddress => (DeviceLost, "earlier work used an illegal address"),
        hipErrorLaunchTimeOut | hipErrorAssert | hipErrorLaunchFailure => {
            (DeviceLost, "an earlier kernel failed")
        }
        hipErrorPeerAccessUnsupported => (Unsupported, "the devices have no peer access"),
        hipErrorNotSupported => (Unsupported, "not supported"),
        hipError_t(900..=908) => (InvalidArgument, "not allowed while a graph is being captured"),
        _ => (Other, "see hipError_t in hip_runtime_api.h"),
    };
    Error::driver(kind, call, code.0.into(), meaning)
}

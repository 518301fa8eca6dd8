//! Level Zero's result codes as Pageloom's errors.

use level_zero_sys::*;
use pageloom_hal::{Error, ErrorKind, Result};

use crate::call::Code;

impl Code for ze_result_t {
    #[inline]
    fn check(self, call: &'static str) -> Result<()> {
        if self == ZE_RESULT_SUCCESS { Ok(()) } else { Err(error(call, self)) }
    }
}

/// For the calls that answer "not ready", which must not cost an error's allocation.
#[cfg(feature = "level-zero")]
pub(crate) fn is_ready(code: ze_result_t, call: &'static str) -> Result<bool> {
    if code == ZE_RESULT_NOT_READY { Ok(false) } else { code.check(call).map(|()| true) }
}

#[cold]
fn error(call: &'static str, code: ze_result_t) -> Error {
    use ErrorKind::*;
    let (kind, meaning) = match code {
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => (OutOfMemory, "out of device memory"),
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY => (OutOfMemory, "out of host memory"),
        ZE_RESULT_ERROR_DEVICE_LOST => (DeviceLost, "the device hung, was reset or was removed"),
        ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET => (DeviceLost, "the device needs a reset"),
        ZE_RESULT_ERROR_UNINITIALIZED => (DriverMissing, "no driver is initialised"),
        ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE => (DriverMissing, "the driver lacks a library"),
        ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS => (Unsupported, "not permitted"),
        ZE_RESULT_ERROR_UNSUPPORTED_VERSION
        | ZE_RESULT_ERROR_UNSUPPORTED_FEATURE
        | ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION => (Unsupported, "not supported"),
        ZE_RESULT_ERROR_INVALID_SIZE | ZE_RESULT_ERROR_UNSUPPORTED_SIZE => {
            (InvalidArgument, "unsupported size")
        }
        ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT => (InvalidArgument, "unsupported alignment"),
        ZE_RESULT_ERROR_INVALID_ARGUMENT
        | ZE_RESULT_ERROR_INVALID_NULL_HANDLE
        | ZE_RESULT_ERROR_INVALID_NULL_POINTER
        | ZE_RESULT_ERROR_INVALID_ENUMERATION => (InvalidArgument, "invalid argument"),
        _ => (Other, "see ze_result_t in ze_api.h"),
    };
    Error::driver(kind, call, code.0.into(), meaning)
}

//! Unified Runtime's result codes as Pageloom's errors.

use pageloom_hal::{Error, ErrorKind, Result};
use unified_runtime_sys::*;

use crate::call::Code;

impl Code for ur_result_t {
    #[inline]
    fn check(self, call: &'static str) -> Result<()> {
        use ErrorKind::*;
        let (kind, meaning) = match self {
            UR_RESULT_SUCCESS => return Ok(()),
            UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => (OutOfMemory, "out of device memory"),
            // The CUDA and HIP adapters call a full device "out of host memory".
            UR_RESULT_ERROR_OUT_OF_HOST_MEMORY | UR_RESULT_ERROR_OUT_OF_RESOURCES => {
                (OutOfMemory, "out of memory or other resources")
            }
            UR_RESULT_ERROR_DEVICE_LOST | UR_RESULT_ERROR_DEVICE_REQUIRES_RESET => {
                (DeviceLost, "the device hung, was reset or was removed")
            }
            UR_RESULT_ERROR_UNINITIALIZED | UR_RESULT_ERROR_DEVICE_NOT_FOUND => {
                (DriverMissing, "no driver with a device is initialised")
            }
            UR_RESULT_ERROR_UNSUPPORTED_VERSION
            | UR_RESULT_ERROR_UNSUPPORTED_FEATURE
            | UR_RESULT_ERROR_UNSUPPORTED_ENUMERATION => (Unsupported, "not supported"),
            UR_RESULT_ERROR_INVALID_SIZE
            | UR_RESULT_ERROR_INVALID_USM_SIZE
            | UR_RESULT_ERROR_UNSUPPORTED_SIZE => (InvalidArgument, "unsupported size"),
            UR_RESULT_ERROR_INVALID_VALUE
            | UR_RESULT_ERROR_INVALID_ARGUMENT
            | UR_RESULT_ERROR_INVALID_NULL_HANDLE
            | UR_RESULT_ERROR_INVALID_NULL_POINTER
            | UR_RESULT_ERROR_UNSUPPORTED_ALIGNMENT => (InvalidArgument, "invalid argument"),
            _ => (Other, "see ur_result_t in ur_api.h"),
        };
        Err(Error::driver(kind, call, self.0.into(), meaning))
    }
}

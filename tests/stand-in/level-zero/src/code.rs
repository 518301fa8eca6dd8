//! Result codes.

use level_zero_sys::*;
use pageloom_hal::{Error, ErrorKind};
use stand_in_core::{Answer, Code};

pub const INVALID: Code = ZE_RESULT_ERROR_INVALID_ARGUMENT.0;

pub fn require(condition: bool, code: ze_result_t) -> Answer {
    if condition { Ok(()) } else { Err(code.0) }
}

/// The code for an error of the host backend.
pub fn of(error: Error) -> Code {
    let code = match error.kind() {
        ErrorKind::OutOfMemory => ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
        ErrorKind::OutOfAddressSpace => ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY,
        ErrorKind::InvalidArgument => ZE_RESULT_ERROR_INVALID_ARGUMENT,
        ErrorKind::DeviceLost => ZE_RESULT_ERROR_DEVICE_LOST,
        _ => ZE_RESULT_ERROR_UNKNOWN,
    };
    code.0
}

//! CUDA's result codes as Pageloom's errors.

use pageloom_hal::{Error, ErrorKind, Result};

/// Calls a function of the driver, and keeps its name in the error.
macro_rules! cu {
    ($call:ident($($argument:expr),*)) => {
        $crate::cuda::error::check(
            stringify!($call),
            ($crate::cuda::loader::functions().$call)($($argument),*),
        )
    };
}
pub(super) use cu;

pub(super) const INVALID_VALUE: i64 = 1;
pub(super) const OUT_OF_MEMORY: i64 = 2;
pub(super) const NOT_READY: u32 = 600;
pub(super) const STREAM_CAPTURE_IMPLICIT: i64 = 906;

#[inline]
pub(super) fn check(call: &'static str, code: u32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error(call, code)) }
}

#[cold]
fn error(call: &'static str, code: u32) -> Error {
    use ErrorKind::*;
    let (kind, meaning) = match code {
        1 => (InvalidArgument, "invalid value"),
        2 => (OutOfMemory, "out of memory"),
        3 => (DeviceLost, "the driver is not initialised"),
        4 => (DeviceLost, "the driver is shutting down"),
        34 => (DriverMissing, "the library is the toolkit's stub, not a driver"),
        46 => (DeviceLost, "the device is busy or unavailable"),
        100 => (DriverMissing, "the driver has no device"),
        101 => (InvalidArgument, "no such device"),
        201 => (InvalidArgument, "invalid context"),
        214 => (DeviceLost, "uncorrectable memory error"),
        217 => (Unsupported, "the devices have no peer access"),
        226 => (DeviceLost, "the GPU has contained an error, and the process must restart"),
        400 => (InvalidArgument, "invalid handle"),
        700 => (DeviceLost, "earlier work used an illegal address"),
        702 | 710 | 714..=719 | 721 => (DeviceLost, "an earlier kernel failed"),
        709 => (DeviceLost, "the context was destroyed"),
        800 => (Unsupported, "not permitted"),
        801 => (Unsupported, "not supported"),
        802..=804 => (DriverMissing, "the driver does not match the system, or is not ready"),
        810 => (DeviceLost, "the MPS server has ended this client"),
        900..=908 => (InvalidArgument, "not allowed while a graph is being captured"),
        911 => (DeviceLost, "a device outside the GPU has failed"),
        _ => (Other, "see CUresult in cuda.h"),
    };
    Error::driver(kind, call, code.into(), meaning)
}

//! The members of `CUresult` that the stand-in returns.

use std::ffi::c_char;

use pageloom_hal::{Error, ErrorKind};
use stand_in_core::{Answer, Code, Out, put};

macro_rules! codes {
    ($($name:ident = $number:literal),* $(,)?) => {
        $(pub const $name: Code = $number;)*

        fn name_of(code: Code) -> Option<&'static str> {
            match code {
                0 => Some("CUDA_SUCCESS\0"),
                $($name => Some(concat!("CUDA_ERROR_", stringify!($name), "\0")),)*
                _ => None,
            }
        }
    };
}

codes![
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    UNKNOWN = 999,
];

pub fn require(condition: bool, code: Code) -> Answer {
    if condition { Ok(()) } else { Err(code) }
}

/// The code for an error of the host backend.
pub fn of(error: Error) -> Code {
    match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::OutOfAddressSpace => OUT_OF_MEMORY,
        ErrorKind::InvalidArgument => INVALID_VALUE,
        ErrorKind::Unsupported => NOT_SUPPORTED,
        ErrorKind::DeviceLost => ILLEGAL_ADDRESS,
        _ => UNKNOWN,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Code, out: Out<*const c_char>) -> Code {
    let name = name_of(code);
    put(out, name.map_or(std::ptr::null(), |name| name.as_ptr().cast()));
    if name.is_some() { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, out: Out<*const c_char>) -> Code {
    cuGetErrorName(code, out)
}

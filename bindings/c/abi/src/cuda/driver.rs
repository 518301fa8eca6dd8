//! The real driver's functions, and its result codes.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use pageloom::backends::CudaBackend;
use pageloom::{Error, ErrorKind};

/// A `CUresult`.
pub(super) type Code = u32;

pub(super) const SUCCESS: Code = 0;
pub(super) const INVALID_VALUE: Code = 1;
pub(super) const OUT_OF_MEMORY: Code = 2;
const DEINITIALIZED: Code = 4;
pub(super) const INVALID_DEVICE: Code = 101;
pub(super) const NOT_FOUND: Code = 500;
const NOT_SUPPORTED: Code = 801;
pub(super) const UNKNOWN: Code = 999;

/// The address of the function `name`, or null. It is never one of Pageloom's own.
pub(super) fn function(found: &OnceLock<usize>, name: &CStr) -> *mut c_void {
    *found.get_or_init(|| CudaBackend::function(name) as usize) as _
}

/// Calls the driver, and gives its code. The arguments' types make the signature, so each must be the driver's own.
macro_rules! cu {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        static FOUND: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
        const NAME: &std::ffi::CStr = $crate::cuda::c_string(concat!(stringify!($name), "\0"));
        let address = $crate::cuda::driver::function(&FOUND, NAME);
        #[allow(clippy::missing_transmute_annotations)]
        let function: Option<unsafe extern "C" fn($($crate::cuda::driver::cu!(@infer $argument)),*) -> u32> =
            std::mem::transmute(address);
        match function {
            Some(function) => function($($argument),*),
            None => $crate::cuda::driver::NOT_FOUND,
        }
    }};
}
pub(super) use cu;

/// The code that the driver would give for `error`.
pub(super) fn code_of(error: &Error) -> Code {
    let of_the_driver = error.code().and_then(|code| Code::try_from(code).ok());
    match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::OutOfAddressSpace => OUT_OF_MEMORY,
        ErrorKind::DeviceLost => of_the_driver.unwrap_or(DEINITIALIZED),
        ErrorKind::InvalidArgument => of_the_driver.unwrap_or(INVALID_VALUE),
        ErrorKind::Unsupported => of_the_driver.unwrap_or(NOT_SUPPORTED),
        _ => of_the_driver.unwrap_or(UNKNOWN),
    }
}

/// Whether the driver is loaded, but the program's own symbols do not reach it.
pub(super) fn was_opened_at_run_time() -> bool {
    // SAFETY: both calls only look a name up.
    unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"cuInit".as_ptr()).is_null()
            && !libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
                .is_null()
    }
}

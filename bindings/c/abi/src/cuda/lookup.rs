//! `cuGetProcAddress`, through which CUDA's runtime finds every function of the driver.

use std::ffi::{CStr, c_char};

use super::driver::{Code, SUCCESS, cu};
use super::{Pass, served_functions};

/// `CU_GET_PROC_ADDRESS_LEGACY_STREAM` and `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;

/// A version of CUDA in which the function's plain name means this function.
fn version_of(name: &str) -> i32 {
    match name.trim_end_matches("_ptsz") {
        "cuGetProcAddress" => 11_030,
        "cuStreamBeginCaptureToGraph" => 12_030,
        "cuCtxSynchronize_v2" => 13_000,
        _ => 12_000,
    }
}

/// Gives the caller Pageloom's function where the driver has answered with one that is served.
///
/// One plain name stands for several functions, by the version and the flags. So this compares addresses. A later
/// function of the same name, whose arguments may differ, stays the driver's.
///
/// # Safety
///
/// As for `cuGetProcAddress`.
pub(super) unsafe fn replace(pass: Pass, name: usize, out: *mut usize) -> Code {
    let code = pass();
    // SAFETY: after a success, the driver has read the name and has written the address.
    if code != SUCCESS || unsafe { out.read() } == 0 {
        return code;
    }
    // SAFETY: as above.
    let (wanted, answer) = unsafe { (CStr::from_ptr(name as *const c_char), out.read()) };
    for (served, ours) in served_functions() {
        if served.trim_end_matches("_ptsz").trim_end_matches("_v2").as_bytes() != wanted.to_bytes()
        {
            continue;
        }
        let (flags, mut theirs) =
            (if served.ends_with("_ptsz") { PER_THREAD } else { LEGACY }, 0usize);
        // SAFETY: the driver reads the name, and writes one address. The caller has a place for one too.
        unsafe {
            cu!(cuGetProcAddress_v2(name, &raw mut theirs, version_of(served), flags, 0usize));
            if theirs == answer {
                out.write(ours);
                break;
            }
        }
    }
    code
}

//! `cuGetProcAddress`. It gives the stand-in's own functions, even where another library hides their names.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use stand_in_core::{Code, Out, put};

/// `CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM`.
const PER_THREAD: u64 = 2;
const NOT_FOUND: Code = 500;

fn own_function(name: &str) -> *mut c_void {
    let Ok(name) = CString::new(name) else { return std::ptr::null_mut() };
    // SAFETY: the loader finds the object that has this code, which is loaded, and looks a name up in it.
    unsafe {
        let mut object = std::mem::zeroed::<libc::Dl_info>();
        libc::dladdr(own_function as *const c_void, &mut object);
        libc::dlsym(
            libc::dlopen(object.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD),
            name.as_ptr(),
        )
    }
}

fn find(name: &CStr, version: c_int, flags: u64) -> Option<*mut c_void> {
    let name = name.to_string_lossy();
    let endings: &[&str] = match (&*name, version, flags) {
        ("cuGetProcAddress", ..12_000, _) => &[""],
        (_, _, PER_THREAD) => &["_v2_ptsz", "_ptsz", "_v2", ""],
        _ => &["_v2", ""],
    };
    endings
        .iter()
        .map(|ending| own_function(&format!("{name}{ending}")))
        .find(|function| !function.is_null())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    out: Out<*mut c_void>,
    version: c_int,
    flags: u64,
) -> Code {
    // SAFETY: the caller passes a C string.
    find(unsafe { CStr::from_ptr(name) }, version, flags)
        .map(|function| put(out, function))
        .map_or(NOT_FOUND, |()| 0)
}

/// This version succeeds for an unknown name too, and gives null.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    out: Out<*mut c_void>,
    version: c_int,
    flags: u64,
    status: Out<u32>,
) -> Code {
    // SAFETY: the caller passes a C string.
    let found = find(unsafe { CStr::from_ptr(name) }, version, flags);
    put(out, found.unwrap_or_default());
    put(status, found.is_none().into());
    0
}

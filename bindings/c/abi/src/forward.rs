//! Finds the first copy of this library in the process.
//!
//! The Python extension and `libpageloom.so` have the same functions and the same `SONAME`. Each
//! would have its own allocators, so all but the first that was loaded only pass calls on.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Its address tells the copies apart.
pub(crate) static VERSION: [u8; TEXT.len()] = *TEXT.as_bytes().first_chunk().unwrap();
const TEXT: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");

/// What a function passes its calls on to. No lock guards it, since a fork could leave one locked.
pub(crate) struct Target(AtomicPtr<c_void>);

const UNKNOWN: *mut c_void = ptr::dangling_mut();

impl Target {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(UNKNOWN))
    }

    /// The function `name` of the first copy, or null if that is this one.
    #[inline]
    pub(crate) fn get(&self, name: &CStr) -> *mut c_void {
        match self.0.load(Ordering::Relaxed) {
            found if found != UNKNOWN => found,
            _ => self.look_up(name),
        }
    }

    #[cold]
    fn look_up(&self, name: &CStr) -> *mut c_void {
        let library = first_copy();
        let found = if library.is_null() {
            library
        } else {
            // SAFETY: the handle is open, and is never closed.
            unsafe { libc::dlsym(library, name.as_ptr()) }
        };
        self.0.store(found, Ordering::Relaxed);
        found
    }
}

/// A handle of the first copy, or null if that is this one. It is decided once, for all functions.
fn first_copy() -> *mut c_void {
    static FIRST: AtomicPtr<c_void> = AtomicPtr::new(UNKNOWN);
    if FIRST.load(Ordering::Acquire) == UNKNOWN {
        // SAFETY: this loads nothing. A library of that name has `pageloom_version`, with this
        // signature, or is not ours.
        let other = unsafe {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            let library = libc::dlopen(c"libpageloom.so".as_ptr(), flags);
            let version = if library.is_null() {
                library
            } else {
                libc::dlsym(library, c"pageloom_version".as_ptr())
            };
            let version = std::mem::transmute::<
                *mut c_void,
                Option<extern "C" fn() -> *const c_char>,
            >(version);
            version
                .filter(|version| version().cast() != VERSION.as_ptr())
                .map_or(ptr::null_mut(), |_| library)
        };
        let _ = FIRST.compare_exchange(UNKNOWN, other, Ordering::AcqRel, Ordering::Acquire);
    }
    FIRST.load(Ordering::Acquire)
}

/// Returns from the function `name` with the answer of the first copy, unless that is this one.
macro_rules! forward {
    ($name:ident($($argument:ident),*)) => {{
        static TARGET: $crate::forward::Target = $crate::forward::Target::new();
        const NAME: &std::ffi::CStr =
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            };
        let target = TARGET.get(NAME);
        if !target.is_null() {
            let own: unsafe extern "C" fn($($crate::forward::forward!(@any $argument)),*) -> _ = $name;
            // SAFETY: it is the same function of another copy, and no release changes a signature.
            let answer = unsafe { $crate::forward::like(own, target)($($argument),*) };
            return answer;
        }
    }};
    (@any $argument:ident) => { _ };
}
pub(crate) use forward;

/// # Safety
///
/// `address` is that of a function of the type `F`.
#[inline]
pub(crate) unsafe fn like<F: Copy>(_own: F, address: *mut c_void) -> F {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

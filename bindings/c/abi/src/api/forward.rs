//! Finds the first copy of this library in the process.
//!
//! The Python extension and `libpageloom.so` have the same functions and the same `SONAME`. Each copy
//! would have its own allocators, so every later copy forwards its calls to the one that was loaded
//! first.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use pageloom::{Error, ErrorKind};

use super::status::{PAGELOOM_OK, fail, forget_failure, pageloom_status};
use crate::state::process::say;

/// The version, as a C string. Its address differs in each copy, which tells the copies apart.
pub(crate) static VERSION: [u8; TEXT.len()] = *TEXT.as_bytes().first_chunk().unwrap();
const TEXT: &str = concat!(env!("CARGO_PKG_VERSION"), "\0");

/// The function that calls are forwarded to. No lock guards it, since a fork could leave a lock held.
pub(crate) struct Target(AtomicPtr<c_void>);

const UNKNOWN: *mut c_void = ptr::without_provenance_mut(1);
/// The first copy is an older one, which lacks the function.
pub(crate) const MISSING: *mut c_void = ptr::without_provenance_mut(2);

impl Target {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(UNKNOWN))
    }

    /// The function `name` of the first copy, or `MISSING`, or null if the first copy is this one.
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
        let found = if library.is_null() { library } else { symbol(library, name) };
        self.0.store(found, Ordering::Relaxed);
        found
    }
}

fn symbol(library: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the handle is open, and is never closed.
    let found = unsafe { libc::dlsym(library, name.as_ptr()) };
    if found.is_null() { MISSING } else { found }
}

/// The version of a loaded library that has this library's name, or `None` if it is not Pageloom.
fn version_of(library: *mut c_void) -> Option<&'static CStr> {
    let version = Some(symbol(library, c"pageloom_version")).filter(|&found| found != MISSING)?;
    // SAFETY: in every release the function has this signature, and returns a static C string.
    Some(unsafe {
        CStr::from_ptr(std::mem::transmute::<*mut c_void, extern "C" fn() -> *const c_char>(
            version,
        )())
    })
}

/// A handle of the first copy, or null if this copy is the first. It is decided once, for all functions.
fn first_copy() -> *mut c_void {
    static FIRST: AtomicPtr<c_void> = AtomicPtr::new(UNKNOWN);
    if FIRST.load(Ordering::Acquire) == UNKNOWN {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: this loads nothing.
        let library = unsafe { libc::dlopen(c"libpageloom.so".as_ptr(), flags) };
        let is_another = !library.is_null()
            && version_of(library).is_some_and(|found| found.as_ptr().cast() != VERSION.as_ptr());
        let other = if is_another { library } else { ptr::null_mut() };
        let _ = FIRST.compare_exchange(UNKNOWN, other, Ordering::AcqRel, Ordering::Acquire);
    }
    FIRST.load(Ordering::Acquire)
}

/// What a C function returns.
pub(crate) trait Answer {
    /// The answer of a call that has failed with `error`.
    fn failure(error: &Error) -> Self;
    fn is_failure(&self) -> bool;
}

impl Answer for pageloom_status {
    fn failure(error: &Error) -> Self {
        fail(error)
    }

    fn is_failure(&self) -> bool {
        *self != PAGELOOM_OK
    }
}

impl Answer for *mut c_void {
    fn failure(error: &Error) -> Self {
        fail(error);
        ptr::null_mut()
    }

    fn is_failure(&self) -> bool {
        self.is_null()
    }
}

impl Answer for () {
    fn failure(error: &Error) -> Self {
        fail(error);
        say(error);
    }

    fn is_failure(&self) -> bool {
        false
    }
}

/// Fails a call of the function `name`, which the first copy lacks. This copy cannot run the call, since
/// all other calls work on the first copy's state.
#[cold]
pub(crate) fn refuse<T: Answer>(name: &CStr) -> T {
    let theirs = version_of(first_copy()).unwrap_or_default().to_string_lossy();
    let (name, ours) = (name.to_string_lossy(), env!("CARGO_PKG_VERSION"));
    let message = format!(
        "{name} of Pageloom {ours} cannot run: the process has loaded libpageloom.so {theirs} \
         first, which lacks it. Install one version of both"
    );
    T::failure(&Error::new(ErrorKind::Unsupported, message))
}

/// Returns the first copy's answer. After a failure the first copy has the latest error, so this copy
/// clears its own.
#[inline]
pub(crate) fn relay<T: Answer>(answer: T) -> T {
    if answer.is_failure() {
        forget_failure();
    }
    answer
}

/// Forwards the call to the first copy and returns its answer, unless this copy is the first. If the
/// first copy lacks the function, the call fails. With `if_present`, this copy runs the function instead.
macro_rules! forward {
    ($name:ident($($argument:ident),*)) => {{
        let (name, target) = $crate::api::forward::forward!(@find $name);
        if !target.is_null() {
            if target == $crate::api::forward::MISSING {
                return $crate::api::forward::refuse(name);
            }
            let answer = $crate::api::forward::forward!(@call target, $name($($argument),*));
            return $crate::api::forward::relay(answer);
        }
    }};
    (if_present $name:ident()) => {{
        let (_, target) = $crate::api::forward::forward!(@find $name);
        if !target.is_null() && target != $crate::api::forward::MISSING {
            return $crate::api::forward::forward!(@call target, $name());
        }
    }};
    (@find $name:ident) => {{
        static TARGET: $crate::api::forward::Target = $crate::api::forward::Target::new();
        const NAME: &std::ffi::CStr =
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            };
        (NAME, TARGET.get(NAME))
    }};
    (@call $target:ident, $name:ident($($argument:ident),*)) => {{
        let own: unsafe extern "C" fn($($crate::api::forward::forward!(@any $argument)),*) -> _ = $name;
        // SAFETY: it is the same function of another copy, and no release changes a signature.
        unsafe { $crate::api::forward::like(own, $target)($($argument),*) }
    }};
    (@any $argument:ident) => { _ };
}
pub(crate) use forward;

/// Casts `address` to the type of the function `_own`.
///
/// # Safety
///
/// `address` is that of a function of the type `F`.
#[inline]
pub(crate) unsafe fn like<F: Copy>(_own: F, address: *mut c_void) -> F {
    // SAFETY: the caller's promise.
    unsafe { std::mem::transmute_copy(&address) }
}

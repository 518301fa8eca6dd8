//! The calling habits that the generated bindings have in common.

use std::ffi::c_char;
use std::ptr;

use pageloom_hal::Result;

/// A runtime's result code.
pub(crate) trait Code {
    /// The outcome of the function `call`, which returned this.
    fn check(self, call: &'static str) -> Result<()>;
}

/// Calls a function of the bindings, and keeps its name in the error. The bindings' own methods
/// panic on a function that the library lacks.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $crate::call::call!($api, $name($($argument),*), $crate::call::Code::check)
    };
    ($api:expr, $name:ident($($argument:expr),* $(,)?), $check:expr) => {
        match &$api.$name {
            Ok(function) => $check(function($($argument),*), stringify!($name)),
            Err(_) => Err(pageloom_hal::Error::new(
                pageloom_hal::ErrorKind::Unsupported,
                concat!("the library is too old to have ", stringify!($name)),
            )),
        }
    };
}
pub(crate) use call;

/// The handle or address that `make` writes.
pub(crate) fn made<T>(make: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<*mut T> {
    let mut handle = ptr::null_mut();
    make(&mut handle).map(|()| handle)
}

/// The text in a buffer, up to its first zero.
pub(crate) fn text(buffer: &[c_char]) -> String {
    let bytes = buffer.iter().map(|letter| letter.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

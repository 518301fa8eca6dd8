//! The edge between C and a stand-in.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A driver's result code. Zero is success.
pub type Code = u32;

/// What a driver's function gives, or the code that it fails with.
pub type Answer<T = ()> = Result<T, Code>;

/// A C pointer to where a result goes, which may be null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Writes a result, if the caller gave it a place.
pub fn put<T>(out: Out<T>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// Runs the body of an exported function. A panic becomes the code `unknown`.
pub fn guard(unknown: Code, body: impl FnOnce() -> Answer) -> Code {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(unknown)).err().unwrap_or(0)
}

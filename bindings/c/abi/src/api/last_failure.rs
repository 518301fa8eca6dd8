//! The functions that report this thread's latest failure.

use std::ffi::c_char;

use super::forward::forward;
use super::status::{PAGELOOM_OK, own_error, own_status, pageloom_status};

/// The message of this thread's latest failure, or an empty string. It is valid until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_last_error() -> *const c_char {
    if own_status() == PAGELOOM_OK {
        forward!(if_present pageloom_last_error());
    }
    own_error()
}

/// The code of this thread's latest failure, or `PAGELOOM_OK` if it has had none.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_last_status() -> pageloom_status {
    if own_status() == PAGELOOM_OK {
        forward!(if_present pageloom_last_status());
    }
    own_status()
}

//! The functions with which a test steers a stand-in. They are no part of any real driver, so
//! their presence also tells a stand-in from one.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Code, Counted, counts};

struct Fault {
    call: String,
    skip: u32,
    code: Code,
    _armed: Counted,
}

static FAULT: Mutex<Option<Fault>> = Mutex::new(None);
static PAUSED: AtomicBool = AtomicBool::new(false);

/// How many there are now of `kind`: `reservations`, `memories`, `mappings`, `allocations`,
/// `contexts`, `streams`, `events`, `misuses`, or `faults` that are armed and have not struck.
///
/// # Safety
///
/// `kind` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_count(kind: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    counts::count(&unsafe { CStr::from_ptr(kind) }.to_string_lossy())
}

/// Makes the driver's function `call` return `code` once, after `skip` calls of it. This replaces
/// an earlier fault, and a code of zero leaves none.
///
/// # Safety
///
/// `call` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_fail(call: *const c_char, skip: u32, code: Code) {
    // SAFETY: the caller's promise.
    arm(&unsafe { CStr::from_ptr(call) }.to_string_lossy(), skip, code);
}

/// While paused, and with any lag, queued work runs only when it is waited for.
#[unsafe(no_mangle)]
pub extern "C" fn stand_in_pause(paused: bool) {
    PAUSED.store(paused, Ordering::Relaxed);
}

/// Whether a test has paused the queued work.
pub fn is_paused() -> bool {
    PAUSED.load(Ordering::Relaxed)
}

fn fault() -> MutexGuard<'static, Option<Fault>> {
    FAULT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn arm(call: &str, skip: u32, code: Code) {
    *fault() = (code != 0).then(|| Fault {
        call: call.into(),
        skip,
        code,
        _armed: Counted::new("faults"),
    });
}

/// The code that this call of `call` must fail with, if any.
pub fn injected(call: &str) -> Option<Code> {
    let is_due = |fault: &mut Fault| {
        fault.call == call && fault.skip.checked_sub(1).map(|left| fault.skip = left).is_none()
    };
    fault().take_if(is_due).map(|fault| fault.code)
}

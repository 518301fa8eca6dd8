//! Which process may use the library.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pageloom::{Error, ErrorKind, Result};

/// The process that has loaded a driver, or is about to.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it before taking any lock: in a forked child, one may be held by a thread that is not there.
pub(crate) fn check_process() -> Result<()> {
    if [0, std::process::id()].contains(&OWNER.load(Ordering::Acquire)) {
        return Ok(());
    }
    let message = "Pageloom was in use before this process was forked, and only the parent can use \
                   it: start the child with exec (in Python, the \"spawn\" method)";
    Err(Error::new(ErrorKind::DeviceLost, message))
}

/// Call it before a driver is loaded.
pub(super) fn claim_for_this_process() {
    let _ = OWNER.compare_exchange(0, std::process::id(), Ordering::AcqRel, Ordering::Acquire);
}

/// Says on standard error what no caller can be told.
pub(crate) fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "pageloom: {text}");
}

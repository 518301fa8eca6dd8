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

/// Fails in a child that was forked after a driver was loaded. Call it before taking any lock: the child
/// may have inherited a lock that is held by one of the parent's threads.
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

/// Prints to standard error, for a message that cannot be returned to a caller.
pub(crate) fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "pageloom: {text}");
}

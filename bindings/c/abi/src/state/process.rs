//! Which process may use the library.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pageloom::hal::ProcessGuard;
use pageloom::{Error, ErrorKind, Result};

/// The process that has loaded a driver, or is about to.
static OWNER: OnceLock<ProcessGuard> = OnceLock::new();
/// Whether the program has asked for any memory.
static IS_USED: AtomicBool = AtomicBool::new(false);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails in a child that was forked after a driver was loaded. Call it before taking any lock: the child
/// may have inherited a lock that is held by one of the parent's threads.
pub(crate) fn check_process() -> Result<()> {
    if !OWNER.get().is_some_and(|owner| owner.is_inherited()) {
        return Ok(());
    }
    let message = "Pageloom was in use before this process was forked, and only the parent can use \
                   it: start the child with exec (in Python, the \"spawn\" method)";
    Err(Error::new(ErrorKind::DeviceLost, message))
}

/// Call it before a driver is loaded.
pub(super) fn claim_for_this_process() {
    OWNER.get_or_init(ProcessGuard::current);
}

/// Notes that the program has asked for memory. `pageloom run` learns that from a file, whose name it has put
/// into the environment.
#[inline]
pub(crate) fn note_use() {
    if !IS_USED.load(Ordering::Relaxed)
        && !IS_USED.swap(true, Ordering::Relaxed)
        && let Some(path) = std::env::var_os("_PAGELOOM_USED")
    {
        // Without the file, `pageloom run` only says wrongly that it had nothing to serve.
        let _ = std::fs::write(path, "");
    }
}

pub(crate) fn has_been_used() -> bool {
    IS_USED.load(Ordering::Relaxed)
}

/// Prints to standard error, for a message that cannot be returned to a caller.
pub(crate) fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "pageloom: {text}");
}

/// As `say`, unless something was said about `subject` before.
pub(crate) fn say_once(subject: &str, text: impl std::fmt::Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = lock(&SAID);
    if !said.contains(subject) {
        said.insert(subject.into());
        say(text);
    }
}

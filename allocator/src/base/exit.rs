//! Delays the process's exit while one of the allocator's threads is in a driver call.
//!
//! A driver unloads itself in an exit handler. Users must end their own threads before that. The shared
//! allocator is never dropped, so only this module stops its threads.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// The exit waits at most this long, since a forked child may have inherited a call that never ends.
const MAX_WAIT: Duration = Duration::from_millis(200);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Registers the exit handler. Call this after the driver is initialised: handlers run last to first.
pub(crate) fn watch() {
    extern "C" fn at_exit() {
        HAS_BEGUN.store(true, SeqCst);
        let start = Instant::now();
        while CALLS.load(SeqCst) > 0 && start.elapsed() < MAX_WAIT {
            std::thread::yield_now();
        }
    }
    // SAFETY: the handler only uses atomics and the clock.
    unsafe { libc::atexit(at_exit) };
}

/// Runs `call`, unless the process has begun to exit.
pub(crate) fn unless_begun<T>(call: impl FnOnce() -> T) -> Option<T> {
    // Each side writes its own flag before it reads the other's, so one sees the other.
    CALLS.fetch_add(1, SeqCst);
    let result = if HAS_BEGUN.load(SeqCst) { None } else { Some(call()) };
    CALLS.fetch_sub(1, SeqCst);
    result
}

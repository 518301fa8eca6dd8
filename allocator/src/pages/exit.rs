//! Keeps the process from exiting while a thread of the allocator's is in a driver call.
//!
//! A driver unloads itself in an exit handler. The user's threads are the user's to end, but the shared
//! allocator is never dropped, and so nothing else stops its own.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

/// A forked child may have inherited a call that never ends.
const PATIENCE: Duration = Duration::from_millis(200);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// Call it after the driver was initialised, since exit handlers run last to first.
pub(super) fn watch() {
    extern "C" fn at_exit() {
        HAS_BEGUN.store(true, SeqCst);
        let start = Instant::now();
        while CALLS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
    }
    // SAFETY: the handler only uses atomics and the clock.
    unsafe { libc::atexit(at_exit) };
}

pub(super) fn unless_begun<T>(call: impl FnOnce() -> T) -> Option<T> {
    // Each side writes its own flag before it reads the other's, so one sees the other.
    CALLS.fetch_add(1, SeqCst);
    let result = (!HAS_BEGUN.load(SeqCst)).then(call);
    CALLS.fetch_sub(1, SeqCst);
    result
}

//! Keeps driver calls out of forked children and out of a process that is exiting.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::{Error, ErrorKind, Result};

/// Rises by two in each forked child. The low bit is set once the process begins to exit.
static STATE: AtomicU64 = AtomicU64::new(0);
const EXITING: u64 = 1;

/// Remembers the process in which a driver was opened.
///
/// A forked child shares its parent's device memory but not the driver's threads, and a driver
/// unloads itself during exit. In both cases the right thing to do with a resource is to leak it.
#[derive(Clone, Copy, Debug)]
pub struct ProcessGuard(u64);

impl ProcessGuard {
    /// Remembers the current process. Call it after the driver was initialised: exit handlers
    /// run last to first, and this one must run before the driver's.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            STATE.fetch_add(2, Ordering::Relaxed);
        }
        extern "C" fn at_exit() {
            STATE.fetch_or(EXITING, Ordering::Relaxed);
        }

        // Not a `Once`, which a fork could leave locked. A second registration would be harmless.
        static WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
        if !WATCHING_FORKS.load(Ordering::Acquire) {
            // SAFETY: the handler only changes an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            WATCHING_FORKS.store(true, Ordering::Release);
        }
        // SAFETY: the handler only changes an atomic.
        unsafe { libc::atexit(at_exit) };
        Self(STATE.load(Ordering::Relaxed) & !EXITING)
    }

    /// Whether this is a forked child of the process that it remembers.
    #[inline]
    pub fn is_inherited(self) -> bool {
        STATE.load(Ordering::Relaxed) & !EXITING != self.0
    }

    /// Checks that the driver may still be called. It costs one load, and takes no lock.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::DeviceLost`] in a forked child, and once the process has begun to exit.
    #[inline]
    pub fn check(self) -> Result<()> {
        match STATE.load(Ordering::Relaxed) {
            state if state == self.0 => Ok(()),
            state => Err(closed(state)),
        }
    }
}

#[cold]
fn closed(state: u64) -> Error {
    let message = if state & EXITING == 0 {
        "the device was opened before this process was forked, and only the parent can use it: \
         start the child with exec (in Python, the \"spawn\" method)"
    } else {
        "the process is exiting, and the driver may be gone"
    };
    Error::new(ErrorKind::DeviceLost, message)
}

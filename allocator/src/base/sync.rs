//! The allocator's locks and threads. Unit tests use `shuttle`'s locks instead, to control how threads interleave.

#[cfg(not(test))]
pub(crate) use std::sync::{Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use pageloom_hal::{Error, ErrorKind, Result};
#[cfg(test)]
pub(crate) use shuttle::sync::{Mutex, MutexGuard};

/// Locks some of the allocator's state. After a panic under the lock, that state cannot be trusted.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.lock().map_err(|_| poisoned())
}

/// Locks state that stays valid after a panic under the lock.
pub(crate) fn lock_anyway<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cold]
fn poisoned() -> Error {
    Error::new(ErrorKind::Other, "the allocator is unusable after an earlier panic")
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let started = std::thread::Builder::new().name(name.into()).spawn(work);
    started.map_err(|error| Error::new(ErrorKind::Other, format!("cannot start a thread: {error}")))
}

/// Polls every 20 µs until another thread has made `holds` true. Use this only for rare waits.
pub(crate) fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        #[cfg(test)]
        shuttle::thread::yield_now();
        std::thread::sleep(Duration::from_micros(20));
    }
}

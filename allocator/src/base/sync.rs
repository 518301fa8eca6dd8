//! The allocator's locks. The crate's own tests get those of `shuttle`, which chooses how their
//! threads interleave.

use std::ops::{Deref, DerefMut};
#[cfg(not(test))]
pub(crate) use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use pageloom_hal::{Error, ErrorKind, Result};
#[cfg(test)]
pub(crate) use shuttle::sync::{Mutex, MutexGuard};
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Locks some of the allocator's state. After a panic within it, its records cannot be trusted.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.lock().map_err(|_| poisoned())
}

#[cold]
fn poisoned() -> Error {
    Error::new(ErrorKind::Other, "the allocator is unusable after an earlier panic")
}

/// The lock of a hit. It takes one atomic exchange where a mutex takes two, which are a third of a
/// hit's time. So nobody wakes a waiter: it spins, and naps if the holder has lost its core.
pub(crate) struct QuickLock<T>(SpinMutex<Guarded<T>>);

struct Guarded<T> {
    is_poisoned: bool,
    value: T,
}

pub(crate) struct QuickGuard<'a, T> {
    guard: SpinMutexGuard<'a, Guarded<T>>,
    was_panicking: bool,
}

const SPINS: u32 = 200;
const YIELDS: u32 = 100;
const NAP: Duration = Duration::from_micros(50);

impl<T> QuickLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(SpinMutex::new(Guarded { is_poisoned: false, value }))
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<QuickGuard<'_, T>> {
        #[cfg(test)]
        shuttle::thread::sleep(Duration::ZERO);
        match self.0.try_lock().unwrap_or_else(|| self.wait()) {
            guard if guard.is_poisoned => Err(poisoned()),
            guard => Ok(QuickGuard { guard, was_panicking: thread::panicking() }),
        }
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, Guarded<T>> {
        wait_until(|| (!self.0.is_locked()).then(|| self.0.try_lock())?)
    }
}

/// Asks until there is an answer: in a spin at first, and between naps if that takes long.
pub(crate) fn wait_until<T>(mut answer: impl FnMut() -> Option<T>) -> T {
    let mut turn = 0;
    loop {
        #[cfg(test)]
        shuttle::thread::yield_now();
        match answer() {
            Some(answer) => return answer,
            None if turn < SPINS => std::hint::spin_loop(),
            None if turn < SPINS + YIELDS => thread::yield_now(),
            None => thread::sleep(NAP),
        }
        turn = turn.saturating_add(1);
    }
}

impl<T> Drop for QuickGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if thread::panicking() && !self.was_panicking {
            self.guard.is_poisoned = true;
        }
    }
}

impl<T> Deref for QuickGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard.value
    }
}

impl<T> DerefMut for QuickGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard.value
    }
}

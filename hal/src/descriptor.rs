//! File descriptors that no other process inherits.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Result;

/// A descriptor that a forked child finds closed. One that keeps memory alive, or that tells a peer
/// by closing that this process has died, must not live on in a child.
#[derive(Debug)]
pub struct Descriptor {
    owned: ManuallyDrop<OwnedFd>,
    fork_count: u64,
}

static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
/// How many forks lie between the first process and this one.
static FORK_COUNT: AtomicU64 = AtomicU64::new(0);
/// How many threads are opening or closing a descriptor, or `FORKING`. They never wait for each
/// other, so they may nest and hold any lock.
static GATE: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = usize::MAX;

impl Descriptor {
    /// Takes over the descriptor that `open` makes, which must be close-on-exec. A fork waits until
    /// `open` has returned.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        watch_forks();
        let _passage = Passage::begin();
        let owned = ManuallyDrop::new(open()?);
        all_open().push(owned.as_raw_fd());
        Ok(Self { owned, fork_count: FORK_COUNT.load(Ordering::Relaxed) })
    }

    fn is_inherited(&self) -> bool {
        self.fork_count != FORK_COUNT.load(Ordering::Relaxed)
    }
}

impl AsFd for Descriptor {
    /// # Panics
    ///
    /// In a forked child, where the number may name another file by now.
    fn as_fd(&self) -> BorrowedFd<'_> {
        assert!(!self.is_inherited(), "the descriptor was closed by a fork");
        self.owned.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let _passage = Passage::begin();
        all_open().retain(|&number| number != self.owned.as_raw_fd());
        // SAFETY: it is still open, and is never used again.
        unsafe { ManuallyDrop::drop(&mut self.owned) };
    }
}

fn all_open() -> MutexGuard<'static, Vec<RawFd>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Passage;

impl Passage {
    fn begin() -> Self {
        change_gate(|count| count.checked_add(1));
        Self
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        GATE.fetch_sub(1, Ordering::Release);
    }
}

fn change_gate(change: fn(usize) -> Option<usize>) {
    while GATE.fetch_update(Ordering::Acquire, Ordering::Relaxed, change).is_err() {
        std::thread::yield_now();
    }
}

fn watch_forks() {
    extern "C" fn before() {
        change_gate(|count| (count == 0).then_some(FORKING));
    }
    extern "C" fn in_parent() {
        GATE.store(0, Ordering::Release);
    }
    extern "C" fn in_child() {
        // The list is locked only within a passage, so it is not locked now.
        for number in all_open().drain(..) {
            // SAFETY: its owner sees the new count, and neither uses nor closes it.
            unsafe { libc::close(number) };
        }
        FORK_COUNT.fetch_add(1, Ordering::Relaxed);
        in_parent();
    }

    // Not a `Once`, which a fork could leave locked.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Ordering::AcqRel) {
        // SAFETY: the handlers allocate nothing, and take no lock that a lost thread can hold.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    }
}

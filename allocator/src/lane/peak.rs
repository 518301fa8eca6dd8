//! The peak of the live bytes of several lanes together.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// One count for all lanes is exact, but would keep threads that allocate at once waiting for each
/// other. After they have met this often, it stops, and the peak is taken only at misses.
const MOST_CLASHES: u32 = 256;

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Tally {
    live_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
    clashes: AtomicU32,
}

impl Tally {
    /// `besides` bytes are live outside the lanes.
    #[inline(never)]
    pub(crate) fn add(&self, len: usize, besides: usize) {
        if !self.is_exact() {
            return;
        }
        let seen = self.live_bytes.load(Relaxed);
        let before = self.live_bytes.compare_exchange(seen, seen + len, Relaxed, Relaxed);
        let before = before.unwrap_or_else(|_| {
            self.clashes.fetch_add(1, Relaxed);
            self.live_bytes.fetch_add(len, Relaxed)
        });
        if before + len + besides > self.peak_bytes.load(Relaxed) {
            self.peak_bytes.fetch_max(before + len + besides, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn remove(&self, len: usize) {
        if self.is_exact() {
            self.live_bytes.fetch_sub(len, Relaxed);
        }
    }

    #[inline]
    fn is_exact(&self) -> bool {
        self.clashes.load(Relaxed) < MOST_CLASHES
    }

    /// Goes on from `live_bytes`, and returns the peak since the last call. Every lane is locked.
    pub(crate) fn restart(&self, live_bytes: usize) -> usize {
        let peak = self.peak_bytes.load(Relaxed);
        self.live_bytes.store(live_bytes, Relaxed);
        self.peak_bytes.store(0, Relaxed);
        peak
    }

    pub(crate) fn forget_clashes(&self) {
        self.clashes.store(0, Relaxed);
    }
}

//! The peak of the live bytes of several lanes together.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// One count for all lanes is exact, but would keep threads that allocate at once waiting for each
/// other. After they have met this often the lanes leave it, and the peak is taken only at misses.
const MOST_CLASHES: u32 = 256;

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct PeakCounter {
    live_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
    clashes: AtomicU32,
}

impl PeakCounter {
    #[inline(never)]
    pub(crate) fn add(&self, len: usize) {
        let seen = self.live_bytes.load(Relaxed);
        let before = self.live_bytes.compare_exchange(seen, seen + len, Relaxed, Relaxed);
        let before = before.unwrap_or_else(|_| {
            self.clashes.fetch_add(1, Relaxed);
            self.live_bytes.fetch_add(len, Relaxed)
        });
        if before + len > self.peak_bytes.load(Relaxed) {
            self.peak_bytes.fetch_max(before + len, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn remove(&self, len: usize) {
        self.live_bytes.fetch_sub(len, Relaxed);
    }

    #[inline]
    pub(crate) fn is_exact(&self) -> bool {
        self.clashes.load(Relaxed) < MOST_CLASHES
    }

    /// The peak since the last call.
    pub(crate) fn take_peak(&self) -> usize {
        self.peak_bytes.swap(0, Relaxed)
    }

    pub(crate) fn forget_clashes(&self) {
        self.clashes.store(0, Relaxed);
    }
}

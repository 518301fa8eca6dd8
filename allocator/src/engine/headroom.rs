//! The device's last bytes, which the allocator leaves to libraries that bypass it.
//!
//! cuBLAS, cuDNN and NCCL get their memory from the driver, and fail to start if idle pages fill the
//! device. Nothing may use the *headroom*. Live blocks may use the *soft headroom*, and idle pages are
//! released to make it free again. The *soft cap* is kept in the same way.

use crate::base::{AllocatorBackend, Settings};
use crate::policy::Budget;
use crate::stream::SyncPoint;

/// While the soft headroom is in use, idle pages are looked for each time that this part of it is freed.
const LOOKS_PER_HEADROOM: usize = 4;

pub(super) struct Headroom<B: AllocatorBackend> {
    hard_bytes: usize,
    soft_bytes: usize,
    /// The soft cap, as a fraction of `cap_bytes`.
    pub soft_cap: Option<f64>,
    pub cap_bytes: usize,
    /// How much could be held in all, when the driver was last asked.
    pub device_limit: usize,
    /// While the soft headroom is in use: how many more bytes are freed before the next look.
    until_the_next_look: Option<usize>,
    /// Idle pages were still in use at the last look, and can go once this is complete.
    pub awaited: Option<SyncPoint<B>>,
    /// Pages were released for the soft headroom since the allocator last grew into it.
    has_released: bool,
}

impl<B: AllocatorBackend> Headroom<B> {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            soft_cap: settings.soft_cap,
            cap_bytes: settings.cap_bytes,
            hard_bytes: settings.headroom_bytes,
            soft_bytes: settings.soft_headroom_bytes,
            device_limit: usize::MAX,
            until_the_next_look: None,
            awaited: None,
            has_released: false,
        }
    }

    /// How many bytes are freed between two looks for idle pages. With only a soft cap, 1/16 of that cap takes the
    /// place of the soft headroom, whose default is 1/16 of the device.
    fn bytes_between_looks(&self) -> usize {
        let scale = if self.soft_bytes > 0 { self.soft_bytes } else { self.soft_limit() / 16 };
        scale / LOOKS_PER_HEADROOM
    }

    /// The most that may be held.
    pub(super) fn hard_limit(&self) -> usize {
        self.device_limit.saturating_sub(self.hard_bytes)
    }

    /// The most that should be held while any page is idle.
    pub(super) fn soft_limit(&self) -> usize {
        let limit = self
            .soft_cap
            .map_or(usize::MAX, |fraction| (fraction * self.cap_bytes as f64) as usize);
        if self.soft_bytes == 0 {
            limit
        } else {
            limit.min(self.device_limit.saturating_sub(self.soft_bytes))
        }
    }

    /// Notes that `held` bytes are held after a request.
    ///
    /// A job whose every step needs the soft headroom would pay for those pages at each step. So the slack
    /// doubles each time that released pages are needed again, and at `max_slack` the job keeps them. A soft cap is
    /// the user's own choice, and holds whatever it costs.
    pub(super) fn note_growth(&mut self, held: usize, budget: &mut Budget) {
        if held <= self.soft_limit() {
            return;
        }
        if std::mem::take(&mut self.has_released) && self.soft_cap.is_none() {
            budget.double_the_slack();
        }
        if budget.is_at_max_slack() && self.soft_cap.is_none() {
            self.reset();
        } else if self.until_the_next_look.is_none() {
            self.until_the_next_look = Some(self.bytes_between_looks());
        }
    }

    /// Counts a free, and says whether it is time to look for idle pages.
    #[inline]
    pub(super) fn note_free(&mut self, len: usize) -> bool {
        let Some(bytes) = &mut self.until_the_next_look else { return false };
        *bytes = bytes.saturating_sub(len);
        *bytes == 0
    }

    /// Notes what a look has come to: the bytes that were held before and after, and what it must wait for.
    pub(super) fn note_look(&mut self, before: usize, held: usize, awaited: Option<SyncPoint<B>>) {
        self.has_released |= held < before;
        self.until_the_next_look = (held > self.soft_limit()).then(|| self.bytes_between_looks());
        self.awaited = awaited;
    }

    /// Stops looking for idle pages, until the allocator next grows.
    pub(super) fn reset(&mut self) {
        (self.until_the_next_look, self.awaited, self.has_released) = (None, None, false);
    }
}

//! How much may be held before pages are remapped.
//!
//! Remapping saves memory and costs driver calls. A job that repeats itself soon stops needing those
//! calls, since its aliases stay mapped. A job whose calls go on gets more memory instead.

use crate::base::Settings;

/// The slack doubles each time that more memory would have spared this many driver calls for each
/// GiB of the peak. Creating that GiB once, in the smallest pages, takes about as many.
const CALLS_PER_GIB: usize = 1000;
/// A slack of zero doubles as if it were this.
const LEAST_SLACK_TO_DOUBLE: f64 = 0.005;
/// By default, the aliases that no block uses keep this many mappings for each page that is held.
pub(crate) const MAPPINGS_PER_PAGE: usize = 8;

pub(crate) struct Budget {
    first_slack: f64,
    max_slack: f64,
    /// The most bytes of pages that were in use at a miss, since the last trim.
    peak: usize,
    /// The same, since `take_recent_peak`.
    recent_peak: usize,
    /// The driver calls since the last trim that more memory would have spared.
    calls: usize,
}

impl Budget {
    pub(crate) fn new(&Settings { slack, max_slack, .. }: &Settings) -> Self {
        Self {
            first_slack: slack,
            max_slack: max_slack.max(slack),
            peak: 0,
            recent_peak: 0,
            calls: 0,
        }
    }

    /// The most that should be held while `in_use` bytes of pages are in use. The slack does not reach
    /// beyond `soft_limit`.
    pub(crate) fn bytes(&self, in_use: usize, soft_limit: usize) -> usize {
        self.bytes_with(self.slack(), in_use, soft_limit)
    }

    /// As `bytes`, once the slack has grown as far as it may.
    pub(crate) fn most_bytes(&self, in_use: usize, soft_limit: usize) -> usize {
        self.bytes_with(self.max_slack, in_use, soft_limit)
    }

    fn bytes_with(&self, slack: f64, in_use: usize, soft_limit: usize) -> usize {
        let peak = self.peak.max(in_use);
        let with_slack = peak.saturating_add((peak as f64 * slack) as usize);
        with_slack.min(soft_limit.max(peak))
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak
    }

    pub(crate) fn note_in_use(&mut self, in_use: usize) {
        (self.peak, self.recent_peak) = (self.peak.max(in_use), self.recent_peak.max(in_use));
    }

    pub(crate) fn take_recent_peak(&mut self) -> usize {
        std::mem::take(&mut self.recent_peak)
    }

    /// Counts driver calls that more memory would have spared.
    pub(crate) fn note_calls(&mut self, count: usize) {
        self.calls += count;
    }

    pub(crate) fn double_the_slack(&mut self) {
        self.calls += self.calls_per_doubling();
    }

    /// Whether only the setting `max_slack` keeps the slack from growing further.
    pub(crate) fn is_at_max_slack(&self) -> bool {
        self.calls >= self.calls_per_doubling() && self.slack() >= self.max_slack
    }

    /// Starts again, after a trim.
    pub(crate) fn reset(&mut self) {
        (self.peak, self.calls) = (0, 0);
    }

    fn slack(&self) -> f64 {
        match self.calls / self.calls_per_doubling() {
            0 => self.first_slack,
            doublings => {
                let doubled =
                    self.first_slack.max(LEAST_SLACK_TO_DOUBLE) * (doublings as f64).exp2();
                doubled.min(self.max_slack)
            }
        }
    }

    fn calls_per_doubling(&self) -> usize {
        CALLS_PER_GIB * self.peak.div_ceil(1 << 30).max(1)
    }
}

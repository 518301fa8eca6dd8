//! When to create pages rather than move them, and how large. It goes by counts, never by clocks,
//! so a replay always gives the same result.

use crate::base::{Class, Settings};

/// A page that a block only begins or ends in is partly wasted, and each page costs driver calls.
/// So pages grow with the job: about 1/512 of it, but up to `STARTING_PAGE` as much as 1/64.
const FOOTPRINT_PER_PAGE: usize = 512;
const FOOTPRINT_PER_STARTING_PAGE: usize = 64;
const STARTING_PAGE: usize = 12 << 20;
pub(crate) const LARGEST_PAGE: usize = 128 << 20;

/// A job may need all of its cap, and then every wasted part counts, so the cap limits the size of
/// pages too. A job that has reached the cap's last quarter gets pages of half that limit.
const CAP_PER_PAGE: usize = 1024;
const SMALLEST_PAGE_FOR_A_CAP: usize = 8 << 20;

/// The pages of small requests grow in the same way, with their own footprint.
const FOOTPRINT_PER_SMALL_PAGE: usize = 64;

/// The slack grows each time that every page was moved this often, on average.
const MOVES_PER_PAGE: usize = 16;

/// Streams that take turns would pass one small page round for ever, at a miss each. So one in this
/// many pages that would change lanes is created instead, up to this many a lane.
const HOPS_PER_SMALL_PAGE: usize = 64;
const SMALL_PAGES_PER_LANE: usize = 4;

pub(crate) struct Policy {
    pub settings: Settings,
    slack: f64,
    /// The most bytes that were in use at a miss since the last trim.
    peak_bytes: usize,
    recent_moves: usize,
    pub small_hops: usize,
    /// The end of the debug mode's latest page.
    pub last_guarded: usize,
}

impl Policy {
    pub(crate) fn new(settings: Settings) -> Self {
        let slack = settings.slack;
        Self { settings, slack, peak_bytes: 0, recent_moves: 0, small_hops: 0, last_guarded: 0 }
    }

    pub(crate) fn restart(&mut self) {
        *self = Self { last_guarded: self.last_guarded, ..Self::new(self.settings.clone()) };
    }

    pub(crate) fn note_in_use(&mut self, bytes: usize) {
        self.peak_bytes = self.peak_bytes.max(bytes);
    }

    pub(crate) fn note_moves(&mut self, count: usize, page_count: usize) {
        self.recent_moves += count;
        if self.recent_moves > MOVES_PER_PAGE * page_count.max(64) {
            self.recent_moves = 0;
            let raised = (self.slack * 1.5).max(0.005).min(self.settings.max_slack);
            self.slack = self.slack.max(raised);
        }
    }

    /// Whether to create a small page rather than take another lane's.
    pub(crate) fn ends_small_hops(&self, lane_count: usize, small_bytes: usize) -> bool {
        (self.small_hops + 1).is_multiple_of(HOPS_PER_SMALL_PAGE)
            && small_bytes < lane_count * SMALL_PAGES_PER_LANE * self.settings.granule
    }

    /// The peak if `in_use` bytes are, and the slack on top of it.
    pub(crate) fn budget(&self, in_use: usize) -> Budget {
        let peak = self.peak_bytes.max(in_use);
        // A job of a few pages has more than that in rounding alone.
        let slack = ((peak as f64 * self.slack) as usize).max(2 * self.settings.granule);
        Budget { total: peak.saturating_add(slack), slack }
    }

    /// The size of new pages for `class`, when all its pages will come to `footprint` bytes.
    pub(crate) fn page_bytes(&self, class: Class, footprint: usize, cap: usize) -> usize {
        let wanted = match (class, self.settings.page_bytes) {
            (Class::Large, Some(fixed)) => return fixed,
            (Class::Large, None) => (footprint / FOOTPRINT_PER_PAGE)
                .max(STARTING_PAGE.min(footprint / FOOTPRINT_PER_STARTING_PAGE))
                .min(largest_page_under(cap, footprint)),
            (Class::Small, _) => 1 << (footprint / FOOTPRINT_PER_SMALL_PAGE).max(1).ilog2(),
        };
        (wanted.min(LARGEST_PAGE) / self.settings.granule).max(1) * self.settings.granule
    }
}

fn largest_page_under(cap: usize, footprint: usize) -> usize {
    let page = SMALLEST_PAGE_FOR_A_CAP.max(cap / CAP_PER_PAGE);
    if footprint > cap - cap / 4 { page / 2 } else { page }
}

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// New pages are preferred while all pages come to no more than this.
    pub total: usize,
    /// The part of it that is slack.
    pub slack: usize,
}

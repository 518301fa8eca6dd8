//! When to create pages rather than move them, and how large. It goes by counts, never by clocks,
//! so a replay always gives the same result.

use crate::allocator::builder::Settings;
use crate::lane::Class;

/// A page that a block only begins or ends in is partly wasted, and each page costs driver calls.
/// So pages grow with the job: about 1/512 of it, but up to `STARTING_PAGE` as much as 1/64.
const FOOTPRINT_PER_PAGE: usize = 512;
const FOOTPRINT_PER_STARTING_PAGE: usize = 64;
const STARTING_PAGE: usize = 12 << 20;
pub(crate) const LARGEST_PAGE: usize = 128 << 20;

/// A job may need all of its cap, and then every wasted part counts. One that has reached the last
/// quarter is likely to, and gets pages of half that size.
const CAP_PER_PAGE: usize = 1024;
const SMALLEST_PAGE_FOR_A_CAP: usize = 8 << 20;

/// The same for the pages of small requests, and their own footprint.
const FOOTPRINT_PER_SMALL_PAGE: usize = 64;

/// The slack grows each time that every page was moved this often, on average.
const MOVES_PER_PAGE: usize = 16;

/// One in so many small pages that would change lanes is created instead, up to so many a lane.
const HOPS_PER_SMALL_PAGE: usize = 64;
const SMALL_PAGES_PER_LANE: usize = 4;

pub(crate) struct Policy {
    pub settings: Settings,
    slack: f64,
    /// The most bytes that were in use at a miss since the last trim.
    peak_bytes: usize,
    recent_moves: usize,
    small_hops: usize,
}

impl Policy {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { slack: settings.slack, settings, peak_bytes: 0, recent_moves: 0, small_hops: 0 }
    }

    pub(crate) fn restart(&mut self) {
        *self = Self::new(self.settings.clone());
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

    /// Says whether to create a small page rather than take another lane's.
    pub(crate) fn note_small_hop(&mut self, lane_count: usize, small_bytes: usize) -> bool {
        self.small_hops += 1;
        self.small_hops.is_multiple_of(HOPS_PER_SMALL_PAGE)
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

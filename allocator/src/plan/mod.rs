//! What a miss does, decided with no driver, lock or clock.
//!
//! [`plan`] reads the [`Shelf`], and returns one [`Step`] as data. The page pool carries it out, and
//! asks again unless that has served the request.

mod apart;
mod facts;
mod idle;
mod on_host;
mod planner;
mod policy;
mod shelf;
mod space;
#[cfg(test)]
mod tests;
mod views;
mod window;

use std::ops::Range;

use crate::base::{Class, Request, Tier};
pub(crate) use apart::{budget_apart, plan_apart};
pub(crate) use facts::{LaneFacts, LaneId};
pub(crate) use idle::{Idle, Piece, Readiness, bytes_of, enough};
pub(crate) use on_host::{device_has_a_page, plan_on_host};
pub(crate) use planner::plan;
pub(crate) use policy::{LARGEST_PAGE, Policy};
pub(crate) use shelf::Shelf;
pub(crate) use space::{Zone, side_by_side};

/// A request that no free block of its lane fits, and all that the shelf does not know.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    pub request: Request,
    pub lane: LaneId,
    pub class: Class,
    pub counts: Counts,
    /// Whether the lane's stream may be made to wait for another's.
    pub may_wait: bool,
    pub cuts: Cuts,
    /// What the driver or the upstream has run out of during this request.
    pub shortage: Option<Shortage>,
    /// The ways before this one were tried, and have failed.
    pub first_way: usize,
}

impl Ask {
    pub(crate) fn can_cut(&self, page: &Piece) -> bool {
        self.cuts
            >= if page.readiness == Readiness::Passed { Cuts::IfPassed } else { Cuts::AfterAWait }
    }
}

/// What becomes of an idle page above one granule in which a block would end. That block, or the
/// one behind it, would pin all of the page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cuts {
    /// It stays whole.
    Never,
    /// It is cut into granules if no work uses it any more.
    IfPassed,
    /// The host also waits for that work.
    AfterAWait,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shortage {
    Memory,
    Addresses,
}

/// The allocator's bytes of physical memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub held: usize,
    /// The part of `held` that is live outside the lanes.
    pub own_memory: usize,
    pub cap: usize,
    /// The cap is below the default.
    pub is_capped: bool,
    /// Beyond this, held bytes lie in the soft headroom. No slack reaches there.
    pub soft_cap: usize,
    /// How much more can be created.
    pub room: usize,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Place(Placement),
    /// Release an idle page, once it has passed, and create granules in its place.
    Cut(Piece),
    /// Reserve a segment with room for `size` bytes.
    Reserve {
        zone: Zone,
        size: usize,
    },
    /// Get a chunk of `most` bytes from the upstream or, failing that, of `least`.
    AskUpstream {
        least: usize,
        most: usize,
    },
    /// Look for a free block in the lane's other heap.
    TryOtherHeap,
    /// Make a stream wait, on the device, for one of its pending blocks.
    WaitOnDevice,
    /// Give the idle pages back, since they stand between the vacant addresses that are left.
    ReleaseIdle,
    /// Nothing is left but a wait on the host.
    Full,
}

/// The pages that a block gets, and where it then lies.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Placement {
    /// Idle pieces that the asking lane takes where they lie.
    pub take: Vec<Piece>,
    /// Idle pages that are unmapped, each with its new home.
    pub moves: Vec<(Piece, usize)>,
    /// The homes of new pages.
    pub create: Vec<Range<usize>>,
    /// The addresses that new host pages fill, a granule each, and their tier.
    pub create_on_host: Option<(Range<usize>, Tier)>,
    pub site: Site,
    /// The best small page was another lane's. The policy counts these.
    pub is_small_hop: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Site {
    /// In the free block that those pages make.
    #[default]
    Heap,
    At(usize),
    /// At the start of a view that is still mapped.
    OldView(usize),
    /// At the start of a view of `take`, `create` and then `create_on_host`, which is yet to be mapped.
    NewView(usize),
}

impl Placement {
    pub(crate) fn takes_idle_pages(&self) -> bool {
        !self.moves.is_empty() || self.take.iter().any(|piece| piece.is_page)
    }

    pub(crate) fn calls_the_driver(&self) -> bool {
        !self.moves.is_empty()
            || !self.create.is_empty()
            || self.create_on_host.is_some()
            || matches!(self.site, Site::NewView(_))
    }
}

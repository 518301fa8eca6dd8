//! The ways to serve a miss, in order of cost.

use std::ops::Range;

use super::idle::{bytes_of, span};
use super::policy::Budget;
use super::space::side_by_side;
use super::{
    Ask, Idle, LaneId, Piece, Placement, Policy, Readiness, Shelf, Shortage, Site, Step, Zone,
};
use crate::base::{Chunking, Class, PoolKind};

/// A search for the best page ends after so many, so that its cost does not grow with what is idle.
const LOOKAHEAD: usize = 64;

/// The small blocks of a lane with fewer live blocks than this would pin a large page, and never fill it.
const FEW_BLOCKS: usize = 64;

/// A pool grows by an eighth, and by at least this, so that it seldom calls its upstream.
const SMALLEST_GROWTH: usize = 2 << 20;

pub(super) type Way<'a> = fn(&Planner<'a>, Idle<'a>) -> Option<Step>;

/// The next step for a request, and the number of the way that it belongs to. If that step fails,
/// ask again from the next way on.
pub(crate) fn plan(ask: &Ask, shelf: &Shelf, policy: &Policy) -> (usize, Step) {
    let budget = policy.budget(shelf.in_use_with(ask.request.size(), &ask.counts));
    let planner = Planner { ask, shelf, policy, budget };
    let mut ways = planner.ways().enumerate().skip(ask.first_way);
    let found = ways.find_map(|(number, (way, idle))| Some((number, way(&planner, idle?)?)));
    found.unwrap_or((usize::MAX, Step::Full))
}

pub(super) struct Planner<'a> {
    pub ask: &'a Ask,
    pub shelf: &'a Shelf,
    pub policy: &'a Policy,
    pub budget: Budget,
}

impl<'a> Planner<'a> {
    /// The ways in order, each with the idle pages that it may use. A way that is closed to this
    /// request has none, and keeps its place so that the numbers do not change.
    fn ways(&self) -> impl Iterator<Item = (Way<'a>, Option<Idle<'a>>)> {
        let Ask { request, lane, class, counts, may_wait, shortage, .. } = *self.ask;
        let (settings, kind) = (&self.policy.settings, self.kind());
        let is_guarded = settings.guard && kind != PoolKind::Fixed;
        let placing: &[Way<'a>] = match class {
            _ if is_guarded => &[Self::place_guarded],
            _ if settings.chunks == Some(Chunking::Growing) => &[Self::take_a_run],
            _ if settings.chunks.is_some() => &[],
            Class::Small => &[Self::grow_small, Self::take_one_page],
            Class::Large => &[
                Self::grow_rather_than_take,
                Self::take_a_run,
                Self::reuse_a_view,
                Self::map_a_view_of_own_pages,
                Self::grow_if_cheap,
                Self::map_a_view_unless_fixed,
                Self::move_pages,
            ],
        };
        let when = |is_open: bool, readiness| {
            is_open.then(|| Idle::new(self.shelf, Some(lane), readiness))
        };
        let place = move |all: Option<Idle<'a>>| {
            let choices = [all.and_then(|all| self.sparing(all)), all].into_iter();
            choices.flat_map(move |idle| placing.iter().map(move |&way| (way, idle)))
        };
        let only = |way: Way<'a>, idle| [(way, idle)];
        let ready = when(!is_guarded, Readiness::Ordered);
        let could_fit = self.shelf.could_fit(request.size(), Some(lane), &counts);
        let fenced = when(!is_guarded && may_wait && could_fit, Readiness::Fenced);
        let cramped = ready.filter(|_| shortage == Some(Shortage::Addresses));
        place(when(true, Readiness::Ordered))
            .chain(only(Self::ask_upstream, ready))
            .chain(only(|_, _| Some(Step::TryOtherHeap), ready))
            .chain([fenced].into_iter().flat_map(place))
            .chain(only(|_, _| Some(Step::WaitOnDevice), fenced))
            .chain(only(|_, _| Some(Step::ReleaseIdle), cramped))
            .chain([cramped].into_iter().flat_map(place))
    }

    pub(super) fn kind(&self) -> PoolKind {
        self.shelf.lanes[&self.ask.lane].kind
    }

    /// A large request first tries to do without two kinds of page: small ones while they are few,
    /// since they will be wanted again, and for a fixed lane those far larger than it needs, since
    /// it would pin them. Returns `all` without those, unless that is the same.
    fn sparing(&self, all: Idle<'a>) -> Option<Idle<'a>> {
        let (Ask { request, lane, class, .. }, mut idle) = (self.ask, all);
        if *class == Class::Small || self.policy.settings.chunks.is_some() {
            return None;
        }
        idle.spares_small_pages = self.shelf.small_page_bytes <= self.budget.slack
            || !come_to_more_than(self.small_pages(all), self.budget.slack);
        if self.kind() == PoolKind::Fixed {
            idle.largest_foreign_page =
                2 * request.size().max(self.shelf.lanes[lane].page_bytes / 8);
        }
        let spares_any = idle.largest_foreign_page < usize::MAX
            || (idle.spares_small_pages && self.small_pages(all).next().is_some());
        spares_any.then_some(idle)
    }

    fn small_pages(&self, idle: Idle<'a>) -> impl Iterator<Item = Piece> {
        let segments = self.shelf.space.segments().filter(|(zone, _)| *zone == Zone::Small);
        segments.flat_map(move |(_, range)| idle.pieces(range)).filter(|piece| piece.is_page)
    }

    pub(super) fn is_within(&self, slack: usize, new_bytes: usize) -> bool {
        let pages = self.shelf.sum(|lane| if lane.is_asleep { 0 } else { lane.page_bytes });
        let most = self.budget.peak.saturating_add(slack).min(self.ask.counts.soft_cap);
        pages + self.ask.counts.own_memory + new_bytes <= most
    }

    /// Another lane would miss its pages in turn. So they are left alone while the slack has room
    /// for several such requests.
    fn grow_rather_than_take(&self, idle: Idle<'a>) -> Option<Step> {
        let size = self.ask.request.size();
        let can_give = |lane: &LaneId| *lane != self.ask.lane && !self.shelf.lanes[lane].is_pinned;
        let is_better = size <= self.budget.slack / 8
            && self.kind() != PoolKind::Fixed
            && self.is_within(self.budget.slack, size)
            && self.shelf.idle_large_bytes.keys().any(can_give);
        is_better.then(|| self.grow_if_cheap(idle.own_only()))?
    }

    /// Takes a run of idle pages that is long enough where it lies.
    pub(super) fn take_a_run(&self, idle: Idle<'a>) -> Option<Step> {
        let size = self.ask.request.padded();
        let take = idle.stretches(size).find_map(|stretch| {
            let mut run: Vec<Piece> = Vec::new();
            let is_enough = |piece: Piece| {
                if run.last().is_some_and(|last| !last.adjoins(&piece)) {
                    run.clear();
                }
                run.push(piece);
                span(&run) >= size
            };
            idle.pieces(stretch).any(is_enough).then_some(run)
        })?;
        Some(Step::Place(Placement { take, ..Placement::default() }))
    }

    /// How much of a view the request needs. A tag can use none, since a sleep unmaps its pages'
    /// views. Nor can a request with a coarser alignment than a page's: its block must start the view.
    pub(super) fn size_in_a_view(&self) -> Option<usize> {
        let is_aligned = self.ask.request.alignment <= self.policy.settings.page_alignment;
        (is_aligned && !self.shelf.lanes[&self.ask.lane].can_sleep).then(|| self.ask.request.size())
    }

    pub(super) fn can_map_a_view(&self) -> bool {
        self.policy.settings.aliasing && !self.shelf.space.is_scarce
    }

    /// Puts the block in a view that is still mapped, if the pages that it needs are idle.
    pub(super) fn reuse_a_view(&self, idle: Idle<'a>) -> Option<Step> {
        let size = self.size_in_a_view()?;
        // A fixed pool would pin the pages of other lanes' views, wherever they lie.
        let is_fixed = self.kind() == PoolKind::Fixed;
        let idle = if is_fixed { idle.own_only() } else { idle };
        let placement = self
            .shelf
            .views
            .iter()
            .find_map(|view| view.placement(size, |home| idle.page_at(home)))?;
        Some(self.cut_last(&placement.take, size).unwrap_or(Step::Place(placement)))
    }

    /// A fixed pool keeps all that it grows by, so it first uses its idle pages where they lie apart.
    /// Its graphs never run at once, and each keeps the addresses that it was captured with.
    fn map_a_view_of_own_pages(&self, idle: Idle<'a>) -> Option<Step> {
        let own = Some(idle.own_only()).filter(|_| self.kind() == PoolKind::Fixed)?;
        // The window at the pool's end may need few new pages, and leave few idle.
        let (size, need) = (self.ask.request.size(), self.window(own, 0).need);
        let spared = size.saturating_sub(need) + (size / 8).max(self.policy.settings.granule);
        come_to_more_than(own.pages(), spared.min(size - 1)).then(|| self.map_a_view(own))?
    }

    /// Fills the best window with new pages, if that is within the budget or leaves too little idle
    /// to be worth moving.
    pub(super) fn grow_if_cheap(&self, idle: Idle<'a>) -> Option<Step> {
        let window = self.window(idle, 0);
        let most_idle = self.budget.slack / 2 + self.ask.request.padded();
        let leaves_little_idle = || {
            most_idle >= window.need && !come_to_more_than(idle.pages(), most_idle - window.need)
        };
        (self.is_within(self.budget.grown_slack, window.need) || leaves_little_idle())
            .then(|| self.fill(window, 0, Vec::new()))?
    }

    /// A fixed pool's views last as long as it does, so it moves other lanes' pages home instead.
    fn map_a_view_unless_fixed(&self, idle: Idle<'a>) -> Option<Step> {
        (self.kind() != PoolKind::Fixed).then(|| self.map_a_view(idle))?
    }

    /// Maps idle pages, and new ones if they are too few, side by side in a new view. They stay
    /// mapped at home too, so queued work on them is not disturbed.
    pub(super) fn map_a_view(&self, idle: Idle<'a>) -> Option<Step> {
        let space = &self.shelf.space;
        let size = self.size_in_a_view().filter(|_| self.can_map_a_view())?;
        let ready = Idle { readiness: Readiness::Ordered, ..idle }.pages();
        let fenced = (idle.readiness > Readiness::Ordered).then(|| idle.pages()).into_iter();
        let fenced = fenced.flatten().filter(|page| page.readiness > Readiness::Ordered);
        let take = Some(choose(ready.chain(fenced), size)).filter(|take| !take.is_empty())?;
        let taken = bytes_of(&take);
        if let Some(cut) = self.cut_last(&take, size) {
            return Some(cut);
        }
        let sizes = self.page_sizes(size.saturating_sub(taken), usize::MAX)?;
        let created = sizes.iter().sum();
        let hole = if created > 0 { space.hole_for(Zone::Large, created) } else { Some(0..0) };
        let Some(hole) = hole else {
            return Some(Step::Reserve { zone: Zone::Large, size: created });
        };
        let Some(view) = space.hole_for(Zone::Views, taken + created) else {
            return Some(Step::Reserve { zone: Zone::Views, size: taken + created });
        };
        let (create, site) = (side_by_side(hole.start, sizes), Site::NewView(view.start));
        Some(Step::Place(Placement { take, create, site, ..Placement::default() }))
    }

    /// Cuts the last of `pages`, if it can be, where a block of `size` bytes would have them to itself
    /// and leave a granule or more unused.
    fn cut_last(&self, pages: &[Piece], size: usize) -> Option<Step> {
        let is_wasteful = bytes_of(pages) >= size + self.policy.settings.granule;
        pages.last().filter(|last| is_wasteful && self.ask.can_cut(last)).copied().map(Step::Cut)
    }

    /// Gives idle pages new homes in the best window, and creates pages if they are too few. That
    /// is an unmap and a map, so only pages whose fence has passed can go.
    pub(super) fn move_pages(&self, idle: Idle<'a>) -> Option<Step> {
        // The highest go first, so that live blocks gather below with few holes between them. Each hole
        // wastes part of a page on both sides.
        let movable = || Idle { readiness: Readiness::Passed, ..idle }.pages().rev();
        let needed = choose(movable(), self.ask.request.padded()).len();
        let largest = movable().take(needed + LOOKAHEAD).map(|page| page.size()).max().unwrap_or(0);
        // The last page that moves may be larger than what is missing.
        let margin = largest.saturating_sub(self.policy.settings.granule);
        let window = self.window(idle, margin);
        let can_go = |page: &Piece| page.size() <= largest && !window.builds_on(page);
        let moving = choose(movable().filter(can_go), window.need);
        self.fill(window, margin, moving)
    }

    /// Any one page holds a small request. A large page is the last choice, since a small block
    /// would pin all of it.
    fn best_page(&self, idle: Idle<'a>) -> Option<Piece> {
        let rank = |page: &Piece| (page.readiness > Readiness::Ordered, page.size());
        let small = self.small_pages(idle).take(LOOKAHEAD).min_by_key(rank);
        small.or_else(|| idle.pages().take(LOOKAHEAD).min_by_key(rank))
    }

    /// Whether streams take turns with `page`. The newest lane's stream may never come again.
    fn is_small_hop(&self, page: Option<Piece>) -> bool {
        let is_newest = self.shelf.lanes.keys().next_back() == Some(&self.ask.lane);
        !is_newest && page.is_some_and(|page| page.small && page.lane != self.ask.lane)
    }

    pub(super) fn grow_small(&self, idle: Idle<'a>) -> Option<Step> {
        let (best, granule) = (self.best_page(idle), self.policy.settings.granule);
        let (is_small_hop, small_bytes) = (self.is_small_hop(best), self.shelf.small_page_bytes);
        let is_affordable =
            || self.is_within(self.budget.slack, granule) || small_bytes < self.budget.slack;
        let would_stay_empty = |page: &Piece| {
            page.size() > granule
                && !self.ask.can_cut(page)
                && self.shelf.lanes[&self.ask.lane].live_block_count < FEW_BLOCKS
        };
        let is_better = best
            .is_none_or(|page| !page.small && (is_affordable() || would_stay_empty(&page)))
            || (is_small_hop
                && self.policy.ends_small_hops(self.shelf.lanes.len(), self.small_pages(idle)));
        let hole = self.shelf.space.hole_for(Zone::Small, granule);
        let sizes = self.page_sizes(granule, hole.as_ref().map_or(granule, Range::len));
        let (sizes, Some(hole)) = (sizes.filter(|_| is_better)?, hole) else {
            return Some(Step::Reserve { zone: Zone::Small, size: granule });
        };
        let create = side_by_side(hole.start, sizes);
        Some(Step::Place(Placement { create, is_small_hop, ..Placement::default() }))
    }

    pub(super) fn take_one_page(&self, idle: Idle<'a>) -> Option<Step> {
        let best = self.best_page(idle);
        let (page, is_small_hop) = (best?, self.is_small_hop(best));
        let place =
            || Step::Place(Placement { take: vec![page], is_small_hop, ..Placement::default() });
        Some(self.cut_last(&[page], self.policy.settings.granule).unwrap_or_else(place))
    }

    /// Puts the block at the end of a new page, between unmapped ones. Pages go up through the
    /// addresses, so that those of a freed block stay unmapped for as long as possible.
    fn place_guarded(&self, _: Idle<'a>) -> Option<Step> {
        let (request, gap) = (self.ask.request, self.policy.settings.granule);
        let size = Some(request.padded().next_multiple_of(gap))
            .filter(|&size| size <= self.ask.counts.room)?;
        let start_above = |lowest: usize| {
            self.shelf.space.holes(Zone::Large).find_map(|hole| {
                Some(lowest.max(hole.start + gap)).filter(|start| start + size + gap <= hole.end)
            })
        };
        let Some(start) = start_above(self.policy.last_guarded).or_else(|| start_above(0)) else {
            return Some(Step::Reserve { zone: Zone::Large, size: size + 2 * gap });
        };
        let site = Site::At((start + size - request.size()) & !(request.alignment - 1));
        Some(Step::Place(Placement {
            create: side_by_side(start, [size]),
            site,
            ..Placement::default()
        }))
    }

    /// Asks for a chunk, unless the upstream has just refused one or the cap has no room.
    fn ask_upstream(&self, _: Idle<'a>) -> Option<Step> {
        let (Ask { request, counts, shortage, .. }, settings) = (self.ask, &self.policy.settings);
        let room = counts.room / settings.granule * settings.granule;
        let (least, most) = match settings.chunks? {
            Chunking::Growing => {
                let least = request.padded().next_multiple_of(settings.granule);
                (least, least.max(counts.held / 8).next_multiple_of(SMALLEST_GROWTH).min(room))
            }
            _ => (chunk_for(request.padded()), chunk_for(request.padded())),
        };
        (shortage.is_none() && least <= room).then_some(Step::AskUpstream { least, most })
    }
}

/// The size of the segment that PyTorch's own allocator gets for a request.
fn chunk_for(size: usize) -> usize {
    const MIB: usize = 1 << 20;
    if (MIB + 1..10 * MIB).contains(&size) { 20 * MIB } else { size.next_multiple_of(2 * MIB) }
}

/// The first of `pages` that come to `size` bytes, or all. The last is the smallest in sight that
/// is enough and needs no longer wait, since the rest of it is wasted.
fn choose(mut pages: impl Iterator<Item = Piece>, size: usize) -> Vec<Piece> {
    let (mut chosen, mut missing) = (Vec::new(), size);
    while let Some(page) = pages.next() {
        if page.size() >= missing {
            let readiness = page.readiness.max(Readiness::Ordered);
            let others = pages.take(LOOKAHEAD);
            let enough =
                others.filter(|other| other.readiness <= readiness && other.size() >= missing);
            chosen.extend([page].into_iter().chain(enough).min_by_key(Piece::size));
            break;
        }
        missing -= page.size();
        chosen.push(page);
    }
    chosen
}

fn come_to_more_than(mut pages: impl Iterator<Item = Piece>, bytes: usize) -> bool {
    pages.try_fold(bytes, |left, page| left.checked_sub(page.size())).is_none()
}

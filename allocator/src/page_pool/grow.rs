//! The steps of a miss that create pages.

use std::ops::Range;

use pageloom_hal::Result;

use super::miss::{Miss, Step};
use super::survey::{Piece, page_bytes, runs, span};
use crate::AllocatorBackend;
use crate::fit::Page;
use crate::lane::Class;
use crate::mapper::Zone;

/// Vacant addresses, and the free runs next to them that a block can also lie in.
pub(super) struct Window<'p> {
    hole: Range<usize>,
    pub below: &'p [Piece],
    pub above: &'p [Piece],
    /// How much of the hole must be filled, in whole granules.
    pub need: usize,
}

impl Window<'_> {
    /// Where a filling of `size` bytes starts, so that it touches the runs.
    pub(super) fn start_for(&self, size: usize) -> usize {
        if self.above.is_empty() { self.hole.start } else { self.hole.end - size }
    }

    pub(super) fn anchors(&self) -> Vec<Piece> {
        [self.below, self.above].concat()
    }

    pub(super) fn hole_bytes(&self) -> usize {
        self.hole.len()
    }
}

impl<B: AllocatorBackend> Miss<'_, '_, B> {
    /// The window that needs the least filling. With a `margin`, its hole is that much larger than
    /// its need; with none, a hole between two runs may have to be filled exactly.
    pub(super) fn window<'p>(&mut self, pieces: &'p [Piece], margin: usize) -> Result<Window<'p>> {
        let (size, granule) = (self.request.padded(), self.world.store.policy.settings.granule);
        let runs: Vec<_> = runs(pieces).collect();
        let run_with = |edge: fn(&[Piece]) -> usize, address| {
            runs.binary_search_by_key(&address, |run| edge(run))
                .map_or(&[][..], |index| runs[index])
        };
        let mut best: Option<Window<'p>> = None;
        for hole in self.world.store.addresses.holes(Zone::Large) {
            let below = run_with(|run| run[run.len() - 1].page.end, hole.start);
            let above = run_with(|run| run[0].page.start, hole.end);
            let beside = |run| size.saturating_sub(span(run)).max(1).next_multiple_of(granule);
            let bridges = span(below) + hole.len() + span(above) >= size;
            let ways = [
                (below, &[][..], beside(below)),
                (&[], above, beside(above)),
                (below, above, hole.len()),
            ];
            for (below, above, need) in ways.into_iter().take(if bridges { 3 } else { 0 }) {
                if need + margin <= hole.len() && best.as_ref().is_none_or(|best| need < best.need)
                {
                    best = Some(Window { hole: hole.clone(), below, above, need });
                }
            }
        }
        let need = size.next_multiple_of(granule);
        let fresh = || self.world.store.addresses.find_hole(Zone::Large, need + margin);
        best.map_or_else(
            || { fresh }().map(|hole| Window { hole, below: &[], above: &[], need }),
            Ok,
        )
    }

    /// Fills the best window with new pages, if that is within the budget or leaves too little
    /// idle to be worth moving.
    pub(super) fn grow_if_cheap(&mut self, pieces: &[Piece]) -> Step {
        let window = self.window(pieces, 0)?;
        let idle_afterwards =
            (page_bytes(pieces) + window.need).saturating_sub(self.request.padded());
        if idle_afterwards > self.budget.slack / 2 && !self.is_within_budget(window.need) {
            return Ok(None);
        }
        let Some(sizes) = self.plan_pages(Class::Large, window.need, window.hole_bytes()) else {
            return Ok(None);
        };
        self.create_pages(Class::Large, window.start_for(sizes.iter().sum()), &sizes)?;
        self.take_over(&window.anchors())
    }

    /// Another lane would miss its pages in turn, and a miss stops every lane. So they are left alone
    /// while the slack has room for several such requests.
    pub(super) fn grow_rather_than_take(&mut self, pieces: &[Piece]) -> Step {
        let is_anothers = |piece: &Piece| piece.lane != self.own && piece.class == Class::Large;
        let size = self.request.size();
        let is_affordable = size <= self.budget.slack / 8 && self.is_within_budget(size);
        if !is_affordable || self.is_fixed() || !pieces.iter().any(is_anothers) {
            return Ok(None);
        }
        let own: Vec<_> = pieces.iter().filter(|piece| piece.lane == self.own).copied().collect();
        self.grow_if_cheap(&own)
    }

    pub(super) fn grow_small(&mut self) -> Step {
        let granule = self.world.store.policy.settings.granule;
        let hole = self.world.store.addresses.find_hole(Zone::Small, granule)?;
        let Some(sizes) = self.plan_pages(Class::Small, granule, hole.len()) else {
            return Ok(None);
        };
        self.create_pages(Class::Small, hole.start, &sizes)?;
        Ok(self.search())
    }

    /// The sizes of new pages that come to at least `need` bytes and at most `most`, if there is
    /// room for them. The last is cut short only where it must be.
    pub(super) fn plan_pages(&self, class: Class, need: usize, most: usize) -> Option<Vec<usize>> {
        let store = &self.world.store;
        let need = need.next_multiple_of(store.policy.settings.granule);
        let most = most.min(self.world.room());
        if need > most {
            return None;
        }
        let footprint = match class {
            _ if self.is_fixed() => self.world.lanes[self.own].page_bytes(),
            Class::Small => store.addresses.mapped_bytes(Zone::Small),
            Class::Large => store.ledger.held_bytes(),
        };
        let page = store.policy.page_bytes(class, footprint + need, store.ledger.cap_bytes());
        let mut sizes = vec![page; need / page];
        if !need.is_multiple_of(page) {
            let whole = need.next_multiple_of(page) <= most && self.refusal.is_none();
            sizes.push(if whole { page } else { need % page });
        }
        Some(sizes)
    }

    /// Creates pages of `sizes` from `start` on, all or none, for the asking lane's arena `class`.
    pub(super) fn create_pages(
        &mut self,
        class: Class,
        mut start: usize,
        sizes: &[usize],
    ) -> Result<Vec<Page>> {
        let mut next = |size: &usize| {
            start += size;
            Page { small: class == Class::Small, ..Page::new(start - size..start) }
        };
        let pages: Vec<_> = sizes.iter().map(&mut next).collect();
        self.world.store.addresses.fill(&pages.iter().map(Page::range).collect::<Vec<_>>())?;
        self.world.give(self.own, class, &pages);
        Ok(pages)
    }

    /// Releases large pages that were just created, after a later part of their step has failed.
    pub(super) fn undo_pages(&mut self, pages: &[Page]) {
        for page in pages {
            self.world.lanes[self.own].arena(Class::Large).take(page.start..page.end);
            self.world.store.addresses.roll_back(page.start..page.end);
        }
    }
}

//! Where new and moved pages get their homes, and how large the new ones are.

use std::ops::Range;

use super::idle::{bytes_of, span};
use super::planner::Planner;
use super::space::side_by_side;
use super::{Ask, Cuts, Idle, Piece, Placement, Step, Zone};
use crate::base::{Class, PoolKind};

/// Vacant addresses, and the free runs next to them that a block can also lie in.
pub(super) struct Window {
    /// None if a segment must be reserved for it.
    pub hole: Option<Range<usize>>,
    pub below: Vec<Piece>,
    pub above: Vec<Piece>,
    /// How much of the hole must be filled, in whole granules.
    pub need: usize,
}

impl Window {
    /// Whether `page` is in one of its runs, and so stays where it is.
    pub(super) fn builds_on(&self, page: &Piece) -> bool {
        let has = |run: &[Piece]| {
            run.first().is_some_and(|it| (it.start..it.start + span(run)).contains(&page.start))
        };
        has(&self.below) || has(&self.above)
    }

    /// Leaves out the far ends of two runs, where a block of `size` bytes does not need them. Their
    /// pages may be the only ones that can fill the hole.
    fn shorten(&mut self, size: usize) {
        if self.below.is_empty() || self.above.is_empty() {
            return;
        }
        let mut surplus = span(&self.below) + self.need + span(&self.above) - size;
        let mut is_spare =
            |piece: &&Piece| surplus.checked_sub(piece.size()).map(|rest| surplus = rest).is_some();
        let spare_above = self.above[1..].iter().rev().take_while(&mut is_spare).count();
        let spare_below = self.below[..self.below.len() - 1].iter().take_while(is_spare).count();
        self.above.truncate(self.above.len() - spare_above);
        self.below.drain(..spare_below);
    }
}

impl<'a> Planner<'a> {
    /// The window that needs the least filling. With a `margin`, its hole is that much larger than
    /// its need; with none, a hole between two runs may have to be filled exactly.
    pub(super) fn window(&self, idle: Idle<'a>, margin: usize) -> Window {
        let (size, granule) = (self.ask.request.padded(), self.policy.settings.granule);
        let beside =
            |run: &[Piece]| size.saturating_sub(span(run)).max(1).next_multiple_of(granule);
        let mut best =
            Window { hole: None, below: Vec::new(), above: Vec::new(), need: beside(&[]) };
        for hole in self.shelf.space.holes(Zone::Large).filter(|hole| hole.len() > margin) {
            let (below, above) = (idle.run_to(hole.start, size), idle.run_from(hole.end, size));
            let ways = [
                (&below[..], &[][..], beside(&below)),
                (&[], &above, beside(&above)),
                (&below, &above, hole.len()),
            ];
            for (below, above, need) in ways {
                let fits = need + margin <= hole.len() && span(below) + need + span(above) >= size;
                if fits && (best.hole.is_none() || need < best.need) {
                    let (below, above) = (below.to_vec(), above.to_vec());
                    best = Window { hole: Some(hole.clone()), below, above, need };
                }
            }
        }
        best.shorten(size);
        best
    }

    /// Fills `window` with the pages `moving`, and with new ones for the rest.
    pub(super) fn fill(&self, window: Window, margin: usize, moving: Vec<Piece>) -> Option<Step> {
        let moved = bytes_of(&moving);
        let most = window.hole.as_ref().map_or(usize::MAX, |hole| hole.len() - moved);
        let sizes = self.page_sizes(window.need.saturating_sub(moved), most)?;
        let Some(hole) = window.hole else {
            return Some(Step::Reserve { zone: Zone::Large, size: window.need + margin });
        };
        let total = moved + sizes.iter().sum::<usize>();
        let start = if window.above.is_empty() { hole.start } else { hole.end - total };
        let homes = side_by_side(start, moving.iter().map(Piece::size));
        Some(Step::Place(Placement {
            take: [window.below, window.above].concat(),
            moves: moving.into_iter().zip(homes).map(|(page, home)| (page, home.start)).collect(),
            create: side_by_side(start + moved, sizes),
            ..Placement::default()
        }))
    }

    /// The sizes of new pages that come to at least `need` bytes and at most `most`, if there is
    /// room for them. The last is cut short only where it must be.
    pub(super) fn page_sizes(&self, need: usize, most: usize) -> Option<Vec<usize>> {
        let Ask { request, lane, class, counts, shortage, .. } = self.ask;
        let (need, most) =
            (need.next_multiple_of(self.policy.settings.granule), most.min(counts.room));
        let is_fixed = self.kind() == PoolKind::Fixed;
        let footprint = if is_fixed { self.shelf.lanes[lane].page_bytes } else { counts.held };
        let page = match class {
            _ if need > most => return None,
            Class::Small => self.policy.settings.granule,
            Class::Large => self.policy.page_bytes(request.size(), footprint + need, counts.cap),
        };
        if self.ask.cuts > Cuts::Never {
            // The block ends in the last granule, so a large page there would have to be cut at once.
            let granule = self.policy.settings.granule;
            let large = need.saturating_sub(granule) / page;
            return Some(
                [vec![page; large], vec![granule; (need - large * page) / granule]].concat(),
            );
        }
        let mut sizes = vec![page; need / page];
        if !need.is_multiple_of(page) {
            let is_whole = need.next_multiple_of(page) <= most && shortage.is_none();
            sizes.push(if is_whole { page } else { need % page });
        }
        Some(sizes)
    }
}

//! What is idle, at one moment.

use super::world::World;
use crate::AllocatorBackend;
use crate::fit::Page;
use crate::lane::Class;

/// What stands between a stream and an idle page, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Readiness {
    /// No work uses it. Only such a page may be unmapped.
    Passed,
    /// Only the asking stream's own earlier work may use it.
    Ordered,
    /// Another stream's work may use it, and the asking stream can wait for that on the device.
    Fenced,
    /// Another stream's work may use it, and only a wait for the whole device can tell.
    Unfenced,
}

/// An idle page, or the free part of a page that the asking stream has a block in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub page: Page,
    pub is_page: bool,
    pub lane: usize,
    pub class: Class,
    pub readiness: Readiness,
}

impl Piece {
    pub(super) fn size(&self) -> usize {
        self.page.size()
    }
}

/// Splits pieces, which are in order, into runs of adjacent ones.
pub(super) fn runs(pieces: &[Piece]) -> impl Iterator<Item = &[Piece]> {
    pieces.chunk_by(|low, high| low.page.adjoins(&high.page))
}

/// The size of a run.
pub(super) fn span(run: &[Piece]) -> usize {
    run.last().map_or(0, |last| last.page.end - run[0].page.start)
}

/// The bytes of the whole pages among `pieces`.
pub(super) fn page_bytes(pieces: &[Piece]) -> usize {
    pieces.iter().filter(|piece| piece.is_page).map(Piece::size).sum()
}

impl<B: AllocatorBackend> World<'_, B> {
    /// Every idle page that is not pinned, in order of address. For an asking lane `own`, also its
    /// pinned pages, and the rest of the free blocks of its large arena.
    pub(super) fn survey(&self, own: Option<usize>) -> Vec<Piece> {
        let mut blocks = Vec::new();
        let lanes = self.lanes.iter().enumerate();
        for (index, lane) in lanes.filter(|&(index, lane)| own == Some(index) || !lane.is_pinned())
        {
            for (class, arena) in lane.arenas() {
                blocks.extend(arena.free_blocks().map(|(range, idle)| (range, idle, index, class)));
            }
        }
        blocks.sort_unstable_by_key(|(range, ..)| range.start);

        let mut pieces =
            Vec::with_capacity(blocks.iter().map(|(_, idle, ..)| idle.len() + 2).sum());
        for (range, idle, lane, class) in blocks {
            let ragged = |start, end| {
                let (page, readiness) = (Page { start, end, ..range }, Readiness::Ordered);
                let wanted = start < end && own == Some(lane) && class == Class::Large;
                wanted.then_some(Piece { page, is_page: false, lane, class, readiness })
            };
            pieces.extend(ragged(range.start, idle.first().map_or(range.end, |page| page.start)));
            pieces.extend(idle.iter().map(|page| self.piece(page, lane, class, own)));
            pieces.extend(idle.last().and_then(|page| ragged(page.end, range.end)));
        }
        pieces
    }

    fn piece(&self, page: &Page, lane: usize, class: Class, own: Option<usize>) -> Piece {
        let (epoch, timeline) = (self.lanes[lane].epoch_of(page), &self.lanes[lane].timeline);
        let readiness = if timeline.has_passed(epoch) && !self.lanes[lane].is_pinned() {
            Readiness::Passed
        } else if own == Some(lane) {
            Readiness::Ordered
        } else if timeline.marker(epoch).is_some_and(|marker| marker.fence().is_some()) {
            Readiness::Fenced
        } else {
            Readiness::Unfenced
        };
        Piece { page: Page { epoch, ..*page }, is_page: true, lane, class, readiness }
    }
}

//! The steps of a miss that bring scattered idle pages together.

use pageloom_hal::{ErrorKind, Result};

use super::miss::{Miss, Step};
use super::survey::{Piece, Readiness, page_bytes, runs, span};
use crate::AllocatorBackend;
use crate::fit::Page;
use crate::lane::{Class, DomainKind, Place, Placed};
use crate::mapper::Zone;
use crate::plan::views::View;

/// The first of `candidates` that come to `size` bytes, or all. The last is the smallest that is
/// enough and needs no longer wait, since the rest of it is wasted.
fn choose(candidates: &[Piece], size: usize) -> Vec<Piece> {
    let (mut chosen, mut missing) = (Vec::new(), size);
    for (index, &piece) in candidates.iter().enumerate() {
        if piece.size() >= missing {
            let as_ready =
                |other: &&Piece| other.readiness <= piece.readiness.max(Readiness::Ordered);
            let enough =
                candidates[index..].iter().filter(as_ready).filter(|other| other.size() >= missing);
            chosen.extend(enough.min_by_key(|other| other.size()));
            break;
        }
        missing -= piece.size();
        chosen.push(piece);
    }
    chosen
}

/// The idle pages that the first `size` bytes of `view` show, if all of them are idle.
fn idle_prefix(view: &View, size: usize, pieces: &[Piece]) -> Option<Vec<Piece>> {
    let (mut prefix, mut covered) = (Vec::new(), 0);
    for home in &view.homes {
        if covered >= size {
            break;
        }
        let index = pieces.binary_search_by_key(&home.start, |piece| piece.page.start).ok()?;
        prefix.push(Some(pieces[index]).filter(|piece| piece.is_page)?);
        covered += home.len();
    }
    Some(prefix)
}

impl<B: AllocatorBackend> Miss<'_, '_, B> {
    /// How much of a view the request needs. Its block must start in the first page, so a request
    /// with a coarser alignment than a page's can use none. Nor can a graph or a tag: views
    /// come and go.
    fn size_in_a_view(&self) -> Option<usize> {
        let granularity = self.world.store.ledger.device.granularity().recommended;
        let is_ordinary = self.world.lanes[self.own].lane.domain.kind == DomainKind::Ordinary;
        (self.request.alignment <= granularity && is_ordinary).then(|| self.request.size())
    }

    /// Puts the block in a view that is still mapped, with no driver call.
    pub(super) fn reuse_view(&mut self, pieces: &[Piece]) -> Step {
        let Some(size) = self.size_in_a_view() else { return Ok(None) };
        let large_enough = self.world.store.views.iter().filter(|view| view.size >= size);
        let found = { large_enough }
            .find_map(|view| Some((view.address, idle_prefix(view, size, pieces)?)));
        found.map_or(Ok(None), |(view, pages)| self.enter_view(view, pages))
    }

    /// Maps idle pages, and new ones if they are too few, side by side in a new view. They stay
    /// mapped at home too, so queued work on them is not disturbed.
    pub(super) fn stitch(&mut self, pieces: &[Piece]) -> Step {
        let mut candidates: Vec<_> = pieces.iter().filter(|piece| piece.is_page).copied().collect();
        let Some(size) = self.size_in_a_view().filter(|_| !candidates.is_empty()) else {
            return Ok(None);
        };
        candidates.sort_by_key(|piece| piece.readiness > Readiness::Ordered);
        let mut chosen = choose(&candidates, size);
        let most_spares = self.world.store.policy.settings.max_spare_mappings;
        self.world.evict_views(most_spares.saturating_sub(chosen.len()))?;

        let mut created = Vec::new();
        if let missing @ 1.. = size.saturating_sub(page_bytes(&chosen)) {
            let Some(sizes) = self.plan_pages(Class::Large, missing, usize::MAX) else {
                return Ok(None);
            };
            let start =
                self.world.store.addresses.find_hole(Zone::Large, sizes.iter().sum())?.start;
            created = self.create_pages(Class::Large, start, &sizes)?;
        }
        let (lane, class, readiness) = (self.own, Class::Large, Readiness::Passed);
        chosen.extend(created.iter().map(|&page| Piece {
            page,
            is_page: true,
            lane,
            class,
            readiness,
        }));

        let view = self.create_view(&chosen).inspect_err(|_| self.undo_pages(&created))?;
        self.note_moves(chosen.len());
        self.enter_view(view, chosen)
    }

    fn create_view(&mut self, pages: &[Piece]) -> Result<usize> {
        let create = |miss: &mut Self| {
            let homes = pages.iter().map(|piece| piece.page.start..piece.page.end).collect();
            miss.world.store.views.create(homes, &mut miss.world.store.addresses)
        };
        match create(self) {
            Err(error) if error.kind() == ErrorKind::OutOfAddressSpace => {
                self.world.evict_views(0).and_then(|()| create(self))
            }
            result => result,
        }
    }

    /// Marks the pages' homes as used, so that each page is in use through one address only.
    fn enter_view(&mut self, view: usize, mut pages: Vec<Piece>) -> Step {
        pages.sort_unstable_by_key(|piece| piece.page.start);
        self.world.hand_over(&pages, self.own, Class::Large)?;
        let lane = &mut self.world.lanes[self.own];
        let claim = |run: &[Piece]| {
            lane.arena(Class::Large).claim(run[0].page.start..run[0].page.start + span(run))
        };
        let homes = runs(&pages).map(claim).collect::<Option<_>>().expect("the pages are idle");
        lane.enter_view(view, homes);
        self.world.store.views.mark_used(view);
        self.world.assign(self.own, view..view + page_bytes(&pages));
        Ok(Some(Placed { place: Place::View, address: view }))
    }

    /// Gives idle pages new homes in the best window, and creates pages if they are too few. That
    /// is an unmap and a map, so only pages whose fence has passed can go.
    pub(super) fn move_pages(&mut self, pieces: &[Piece]) -> Step {
        let can_move = |piece: &&Piece| piece.is_page && piece.readiness == Readiness::Passed;
        let margin = pieces.iter().filter(can_move).map(Piece::size).max().unwrap_or(0);
        let window = self.window(pieces, margin)?;

        // Short runs go first: they are of the least use where they are.
        let is_anchor =
            |run: &[Piece]| std::ptr::eq(run, window.below) || std::ptr::eq(run, window.above);
        let mut others: Vec<_> = runs(pieces).filter(|run| !is_anchor(run)).collect();
        others.sort_by_key(|run| span(run));
        let candidates: Vec<_> = others.into_iter().flatten().filter(can_move).copied().collect();
        let chosen = choose(&candidates, window.need);

        let moved_bytes = page_bytes(&chosen);
        let missing = window.need.saturating_sub(moved_bytes);
        let Some(sizes) = self.plan_pages(Class::Large, missing, window.hole_bytes() - moved_bytes)
        else {
            return Ok(None);
        };
        let start = window.start_for(moved_bytes + sizes.iter().sum::<usize>());
        let created = self.create_pages(Class::Large, start + moved_bytes, &sizes)?;
        self.move_to(start, &chosen).inspect_err(|_| self.undo_pages(&created))?;
        self.note_moves(chosen.len());
        self.take_over(&window.anchors())
    }

    /// After a failure, the pages that have moved are idle at their new homes, and the one that
    /// had none is released.
    fn move_to(&mut self, mut start: usize, pages: &[Piece]) -> Result<()> {
        for piece in pages {
            let memory = self.world.evict_page(piece)?;
            self.world.store.addresses.attach(start, memory)?;
            let page = Page::new(start..start + piece.size());
            self.world.give(self.own, Class::Large, &[page]);
            start = page.end;
        }
        Ok(())
    }

    fn note_moves(&mut self, count: usize) {
        let store = &mut *self.world.store;
        store.stats.moved_page_count += count as u64;
        store.policy.note_moves(count, store.ledger.page_count());
    }
}

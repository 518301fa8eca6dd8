//! A request that no free block of its stream fits. The steps are in order of cost.

use pageloom_hal::{Error, ErrorKind, Result};

use super::survey::{Piece, Readiness, runs, span};
use super::world::World;
use super::{Attempt, Errand, Tries};
use crate::AllocatorBackend;
use crate::lane::{Class, Placed, Request};
use crate::mapper::Zone;
use crate::plan::policy::Budget;

/// A step either serves the request, or leaves it to the next.
pub(super) type Step = Result<Option<Placed>>;

pub(super) struct Miss<'w, 'a, B: AllocatorBackend> {
    pub world: &'w mut World<'a, B>,
    /// The asking stream's lane.
    pub own: usize,
    pub request: Request,
    class: Class,
    tries: &'w Tries,
    pub budget: Budget,
    /// The driver's last word that it is out of memory or of addresses.
    pub refusal: Option<Error>,
}

/// Returns from the function if the step has served the request.
macro_rules! done_if {
    ($step:expr) => {
        if let Some(placed) = $step {
            return Ok(Some(placed));
        }
    };
}

impl<'w, 'a, B: AllocatorBackend> Miss<'w, 'a, B> {
    pub(super) fn new(
        world: &'w mut World<'a, B>,
        own: usize,
        request: Request,
        tries: &'w Tries,
    ) -> Self {
        let (class, budget) =
            (world.lanes[own].class_of(request.padded()), Budget { total: 0, slack: 0 });
        Self { world, own, request, class, tries, budget, refusal: tries.refusal.clone() }
    }

    pub(super) fn serve(mut self) -> Result<Attempt<Placed, B>> {
        let len = self.request.len;
        if self.request.padded() > self.world.store.ledger.cap_bytes() {
            return Err(self.world.out_of_memory(len, None));
        }
        let is_guarded = self.world.lanes[self.own].lane.is_guarded;
        let mut placed = match is_guarded {
            true => self.unless_refused(Self::place_guarded)?,
            false => self.place_at_once()?,
        };
        if placed.is_none() && !is_guarded {
            if let Some(errand) = self.ask_upstream() {
                return Ok(Attempt::Needs(errand));
            }
            placed = self.place_when_full()?;
        }
        if let Some(placed) = placed {
            self.world.count_live(self.own, placed, self.request);
            return Ok(Attempt::Done(placed));
        }
        let errand = self.could_fit().then(|| self.make_room()).flatten();
        errand.map(Attempt::Needs).ok_or_else(|| self.world.out_of_memory(len, self.refusal))
    }

    fn place_at_once(&mut self) -> Step {
        self.world.adopt_fresh_chunks(self.own);
        done_if!(self.search());
        self.world.refresh(Some(self.own))?;
        self.adopt_abandoned_pages()?;
        done_if!(self.search());

        self.world.store.stats.miss_count += 1;
        let others = self.world.lanes.iter_mut().enumerate().filter(|(lane, _)| *lane != self.own);
        others.for_each(|(_, lane)| lane.expect_takers());
        let in_use = self.world.bytes_in_use() + self.request.size();
        self.budget = self.world.store.policy.budget(in_use);
        self.place_on(Readiness::Ordered)
    }

    /// The cap, or the device, is full.
    fn place_when_full(&mut self) -> Step {
        done_if!(self.world.lanes[self.own].search(self.class.other(), self.request));
        if self.could_fit() && self.world.may_wait_on_device(self.own, self.own) {
            done_if!(self.place_on(Readiness::Fenced)?);
            while self.wait_for_a_deferred_block()? {
                done_if!(self.search());
                done_if!(self.place_on(Readiness::Fenced)?);
            }
        }
        if self.refusal.as_ref().is_some_and(|error| error.kind() == ErrorKind::OutOfAddressSpace) {
            // Idle pages stand between the vacant addresses that are left.
            self.world.release_idle_pages()?;
            return self.place_on(Readiness::Ordered);
        }
        Ok(None)
    }

    fn make_room(&mut self) -> Option<Errand<B>> {
        self.world.release_chunks().or_else(|| self.world.wait_on_host(Some(self.own), self.tries))
    }

    /// Tries every way to serve the request with new pages and those that are at most `readiness`.
    fn place_on(&mut self, readiness: Readiness) -> Step {
        let survey = |miss: &Self| {
            let mut pieces = miss.world.survey(Some(miss.own));
            pieces.retain(|piece| piece.readiness <= readiness);
            pieces
        };
        let mut pieces = survey(self);
        if self.world.store.policy.settings.chunked {
            return self.join(&pieces);
        }
        if self.class == Class::Small {
            return self.place_small(&pieces);
        }
        // A few idle small pages are left alone if possible: they will be wanted again. And a fixed
        // lane would pin all of a page that is far larger than it needs.
        let small_bytes: usize =
            pieces.iter().filter(|piece| piece.page.small).map(Piece::size).sum();
        let largest = match self.is_fixed() {
            true => 2 * self.request.size().max(self.world.lanes[self.own].page_bytes() / 8),
            false => usize::MAX,
        };
        let is_spared = |piece: &Piece| {
            (piece.page.small && small_bytes <= self.budget.slack)
                || (piece.lane != self.own && piece.size() > largest)
        };
        if pieces.iter().any(is_spared) {
            pieces.retain(|piece| !is_spared(piece));
            done_if!(self.place_large(&pieces)?);
            // A step that the driver refused may have moved pages.
            pieces = survey(self);
        }
        self.place_large(&pieces)
    }

    pub(super) fn is_fixed(&self) -> bool {
        self.world.lanes[self.own].lane.domain.is_fixed()
    }

    fn place_large(&mut self, pieces: &[Piece]) -> Step {
        done_if!(self.unless_refused(|miss| miss.grow_rather_than_take(pieces))?);
        done_if!(self.join(pieces)?);
        done_if!(self.reuse_view(pieces)?);
        done_if!(self.unless_refused(|miss| miss.grow_if_cheap(pieces))?);
        if self.world.store.policy.settings.aliasing && !self.world.store.addresses.are_scarce {
            done_if!(self.unless_refused(|miss| miss.stitch(pieces))?);
        }
        self.unless_refused(|miss| miss.move_pages(pieces))
    }

    /// Any one page holds a small request. A large one is taken only if small ones are not few,
    /// since a small block would pin all of it.
    fn place_small(&mut self, pieces: &[Piece]) -> Step {
        let pages = pieces.iter().filter(|piece| piece.is_page);
        let best = pages.min_by_key(|piece| {
            (!piece.page.small, piece.readiness > Readiness::Ordered, piece.size())
        });
        let store = &self.world.store;
        let affordable = || {
            self.is_within_budget(store.policy.settings.granule)
                || store.addresses.mapped_bytes(Zone::Small) < self.budget.slack
        };
        let is_another_lanes = best.is_some_and(|piece| piece.page.small && piece.lane != self.own);
        if best.is_none_or(|piece| !piece.page.small && affordable())
            || (is_another_lanes && self.small_pages_keep_hopping())
        {
            done_if!(self.unless_refused(Self::grow_small)?);
        }
        best.map_or(Ok(None), |piece| self.take_over(std::slice::from_ref(piece)))
    }

    /// Notes that a small page is about to change lanes. Streams that take turns would pass one round
    /// for ever, at a miss each, so now and then a lane gets one of its own instead.
    fn small_pages_keep_hopping(&mut self) -> bool {
        let (lane_count, store) = (self.world.lanes.len(), &mut *self.world.store);
        store.policy.note_small_hop(lane_count, store.addresses.mapped_bytes(Zone::Small))
    }

    /// Takes over a run of idle pages that is long enough where it lies.
    fn join(&mut self, pieces: &[Piece]) -> Step {
        let size = self.request.padded();
        let Some(run) = runs(pieces).filter(|run| span(run) >= size).min_by_key(|run| span(run))
        else {
            return Ok(None);
        };
        let end = run[0].page.start + size;
        self.take_over(&run[..run.partition_point(|piece| piece.page.start < end)])
    }

    /// Moves `pieces` to the request's arena, where they make a free block that fits.
    pub(super) fn take_over(&mut self, pieces: &[Piece]) -> Step {
        self.world.hand_over(pieces, self.own, self.class)?;
        Ok(self.search())
    }

    pub(super) fn search(&mut self) -> Option<Placed> {
        self.world.lanes[self.own].search(self.class, self.request)
    }

    /// Empties the lanes of streams that are gone, so that they can be forgotten.
    fn adopt_abandoned_pages(&mut self) -> Result<()> {
        let abandoned = |lane| lane != self.own && self.world.is_abandoned(lane);
        let abandoned: Vec<_> =
            (0..self.world.lanes.len()).filter(|&lane| abandoned(lane)).collect();
        if abandoned.is_empty() || self.is_fixed() {
            return Ok(());
        }
        let mut pieces = self.world.survey(None);
        pieces.retain(|piece| {
            abandoned.contains(&piece.lane) && piece.readiness == Readiness::Passed
        });
        let (small, large): (Vec<_>, Vec<_>) =
            pieces.into_iter().partition(|piece| piece.page.small);

        self.world.hand_over(&small, self.own, Class::Small)?;
        self.world.hand_over(&large, self.own, Class::Large)
    }

    fn wait_for_a_deferred_block(&mut self) -> Result<bool> {
        for lane in 0..self.world.lanes.len() {
            let has_any = self.world.lanes[lane].deferred_markers().next().is_some();
            if has_any
                && self.world.may_wait_on_device(lane, self.own)
                && self.world.lanes[lane].wait_for_a_deferred_block()?
            {
                self.world.store.stats.device_wait_count += 1;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the request would fit if all that is not live were free. If not, no wait helps.
    fn could_fit(&self) -> bool {
        let own = &self.world.lanes[self.own];
        let own_idle = if own.is_pinned() { own.page_bytes() - own.live_bytes } else { 0 };
        self.world.could_fit(self.request.size().saturating_sub(own_idle))
    }

    pub(super) fn is_within_budget(&self, new_bytes: usize) -> bool {
        let pages: usize = self.world.lanes.iter().map(|lane| lane.awake_page_bytes()).sum();
        pages + self.world.store.ledger.lent_bytes() + new_bytes <= self.budget.total
    }

    /// Runs a step. If the driver runs out of something, a later step may need less of it.
    fn unless_refused(&mut self, step: impl FnOnce(&mut Self) -> Step) -> Step {
        match step(self) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::OutOfMemory | ErrorKind::OutOfAddressSpace
                ) =>
            {
                self.world.store.device_is_tight |= error.kind() == ErrorKind::OutOfMemory;
                self.refusal = Some(error);
                Ok(None)
            }
            result => result,
        }
    }
}

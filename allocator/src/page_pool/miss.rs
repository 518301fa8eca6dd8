//! Carries out the plans for a request that no free block of its lane fits.

use std::mem;
use std::ops::ControlFlow::{self, Break, Continue};

use pageloom_hal::{Error, ErrorKind, Result, Stream};

use super::lanes::{Lanes, Taken};
use super::mover::Mover;
use super::{Attempt, Look, PagePool, Tries};
use crate::base::{AllocatorBackend, Class, Request};
use crate::lane::{Found, Lane, Pause, Placed};
use crate::owners;
use crate::plan::{
    Ask, Cuts, Idle, Placement, Readiness, Shortage, Site, Step, budget_apart, plan, plan_apart,
};

pub(super) struct Miss<'a, B: AllocatorBackend> {
    pub pool: &'a PagePool<B>,
    pub lane: &'a Lane<B>,
    /// The caller's own handle of the lane's stream, which is therefore alive.
    pub stream: &'a Stream<B>,
    pub request: Request,
    pub class: Class,
    /// Whether another thread had the shelf lock when the request came.
    pub has_met: bool,
    /// Whether the statistics have counted this miss.
    pub is_counted: bool,
}

/// A block of the lane's own, or the step that must come before it, if any fits.
type Searched = Option<ControlFlow<Placed, Step>>;

impl<'a, B: AllocatorBackend> Miss<'a, B> {
    /// Takes steps until the request is served, or needs something that no lock may be held for.
    pub(super) fn attempt(&mut self, tries: &Tries) -> Result<Attempt<'a, Placed, B>> {
        let Self { pool, lane, request, class, .. } = *self;
        if lane.is_guarded || self.is_over_cap() {
            pool.release_idle(Some(self.stream), tries.gate)?;
        }
        let may_wait = tries.gate.allows_waits() && !lane.pool.is_fixed();
        let mut mover = tries.is_last_look.then(|| pool.mover()).transpose()?;
        let (mut refusal, mut first_way) = (tries.refusal.clone(), 0);
        let mut cuts = match tries.waits_to_cut {
            _ if lane.pool.is_fixed() => Cuts::Never,
            1.. if may_wait => Cuts::AfterAWait,
            _ => Cuts::IfPassed,
        };
        loop {
            let room = mover.as_ref().map(|mover| mover.mapper.room());
            let mut look = pool.look(tries.is_last_look)?;
            let (counts, shortage) =
                (pool.ledger.counts(room), refusal.as_ref().and_then(shortage_of));
            let ask =
                Ask { request, lane: lane.id, class, counts, may_wait, cuts, shortage, first_way };
            let (way, step) = match self.next_step(&mut look.1, ask)? {
                Break(placed) => return Ok(Attempt::Done(placed)),
                Continue(next) => next,
            };
            let mut next_way = way.saturating_add(1);
            // Each arm that does not return gives the way that the next plan starts from.
            let result = match (step, &mut mover) {
                (Step::Full, _) => {
                    return Attempt::full(&look.1, request.size(), Some(lane.id), &counts, refusal);
                }
                (Step::Place(it), mover) if mover.is_some() || !it.calls_the_driver() => {
                    if it.takes_idle_pages() {
                        let Lanes { shelf, policy, .. } = &mut *look.1;
                        policy.note_miss(self.has_met, budget_apart(&ask, shelf, policy).is_some());
                    }
                    match self.place(&it, look, mover.as_mut()) {
                        Ok(None) => return Ok(Attempt::Overtaken),
                        Ok(Some(Found::Block(placed))) => return Ok(Attempt::Done(placed)),
                        // Whoever takes the pages away before the cut must then wait for this lock.
                        Ok(Some(Found::PageToCut(_))) if mover.is_none() => {
                            pool.mover().map(|it| *mover = Some(it)).map(|()| 0)
                        }
                        Ok(Some(Found::PageToCut(_))) => Ok(0),
                        Err(error) => Err(error),
                    }
                }
                (Step::TryOtherHeap | Step::WaitOnDevice, _) => Ok(0),
                (Step::Cut(page), _) if page.readiness != Readiness::Passed => {
                    // With a fence for each idle page, the next page to cut may need no wait.
                    let point = look.1.with(page.lane, |lane| {
                        lane.expect_misses();
                        lane.point(page.epoch)
                    })?;
                    return Ok(Attempt::WaitToCut(point.filter(|it| it.fence().is_some())));
                }
                (Step::Cut(page), Some(mover)) => {
                    let Some(page) = look.1.take(&[page], None)? else {
                        return Ok(Attempt::Overtaken);
                    };
                    drop(look);
                    // After a failure, the same way is tried with no cut.
                    let give_up = |_: &_| (cuts, next_way) = (Cuts::Never, way);
                    mover.cut(page, lane.id).map(|()| 0).inspect_err(give_up)
                }
                (Step::AskUpstream { least, most }, Some(_)) => {
                    pool.ledger.charge(most)?;
                    return Ok(Attempt::Grow(class, least, most, pool.calls.begin_growth()));
                }
                (step, mover) => {
                    drop(look);
                    match (step, mover) {
                        (Step::Reserve { zone, size }, Some(it)) => {
                            it.reserve(zone, size).map(|()| first_way)
                        }
                        (Step::ReleaseIdle, Some(it)) => it.release_idle().map(|_| next_way),
                        // The mapper lock comes before the shelf lock, so the plan is made again.
                        (_, none) => pool.mover().map(|it| *none = Some(it)).map(|()| 0),
                    }
                }
            };
            first_way = match result {
                // The driver has run out of something, and a later way may need less of it.
                Err(error) if shortage_of(&error).is_some() => {
                    let is_tight = error.kind() == ErrorKind::OutOfMemory;
                    mover.iter_mut().for_each(|mover| mover.mapper.device_is_tight |= is_tight);
                    refusal = Some(error);
                    next_way
                }
                result => result?,
            };
        }
    }

    /// Puts the block at `address` if that is free, in the lane's heap or in a view of its pages.
    pub(super) fn place_at(&self, address: usize) -> Result<Option<Placed>> {
        let (id, request) = (self.lane.id, self.request);
        let (pause, mut lanes) = self.pool.look(false)?;
        let at_home = lanes.with(id, |lane| {
            lane.refresh(Some(self.stream), None)?;
            Ok::<_, Error>(lane.blocks.claim(address, request).map(|it| lane.enter(it, request)))
        })??;
        if at_home.is_some() {
            return Ok(at_home);
        }
        let view = lanes.shelf.views.iter().find(|view| view.address == address);
        let own_pages = Idle::of_lane(&lanes.shelf, id);
        match view.and_then(|view| view.placement(request.size(), |home| own_pages.page_at(home))) {
            Some(it) => Ok(self.place(&it, (pause, lanes), None)?.and_then(Found::block)),
            None => Ok(None),
        }
    }

    pub(super) fn is_over_cap(&self) -> bool {
        self.pool.shared.has_pause(Pause::OverCap) && !self.lane.pool.is_fixed()
    }

    /// Serves the request from its own lane, or else plans, and takes the steps that need only lanes.
    /// It returns `WaitOnDevice` only after that has made a pending block available.
    fn next_step(
        &mut self,
        lanes: &mut Lanes<B>,
        mut ask: Ask,
    ) -> Result<ControlFlow<Placed, (usize, Step)>> {
        // The tag may have gone to sleep since the last look.
        self.lane.lock()?.class_of_a_miss(self.request)?;
        if self.is_over_cap() {
            lanes.each_awake(|_| Ok(()))?;
            if lanes.shelf.taken_bytes() + ask.counts.own_memory + ask.request.size()
                > ask.counts.cap
            {
                return Ok(Continue((0, Step::Full)));
            }
        }
        if let Some(next) = self.refresh_and_search(lanes, &mut ask)? {
            return Ok(next.map_continue(|step| (0, step)));
        }
        loop {
            let (way, step) = plan(&ask, &lanes.shelf, &lanes.policy);
            match step {
                Step::TryOtherHeap => {
                    if let Some(next) = self.search(lanes, self.class.other(), &ask)? {
                        return Ok(next.map_continue(|step| (way, step)));
                    }
                }
                Step::WaitOnDevice if !lanes.wait_for_a_pending_block(self.stream)? => {}
                step => return Ok(Continue((way, step))),
            }
            ask.first_way = way + 1;
        }
    }

    /// Brings the shelf up to date, unless the lane turns out to have a block that fits. It lowers
    /// `ask.cuts` to what the policy wants.
    fn refresh_and_search(&mut self, lanes: &mut Lanes<B>, ask: &mut Ask) -> Result<Searched> {
        let (own, in_use) = (self.lane.id, Some(self.stream));
        lanes.with(own, |lane| lane.refresh(in_use, None))??;
        let in_use_bytes = lanes.shelf.in_use_with(self.request.size(), &ask.counts);
        lanes.set_cuts(lanes.policy.cuts(in_use_bytes, ask.counts))?;
        ask.cuts = ask.cuts.min(lanes.cuts);
        if let found @ Some(_) = self.search(lanes, self.class, ask)? {
            return Ok(found);
        }
        if let Some(step) = plan_apart(ask, &lanes.shelf, &lanes.policy) {
            self.count(lanes);
            return Ok(Some(Continue(step)));
        }
        // Fences from several threads queue up in the driver, and streams that are apart need few.
        let expect_misses = budget_apart(ask, &lanes.shelf, &lanes.policy).is_none();
        lanes.refresh(in_use, Some(own), expect_misses)?;
        if !self.lane.pool.is_fixed()
            && lanes.adopt_abandoned_pages(own)?
            && let found @ Some(_) = self.search(lanes, self.class, ask)?
        {
            return Ok(found);
        }
        self.count(lanes);
        Ok(None)
    }

    pub(super) fn count(&mut self, lanes: &mut Lanes<B>) {
        lanes.stats.miss_count += u64::from(!mem::replace(&mut self.is_counted, true));
    }

    pub(super) fn search(&self, lanes: &mut Lanes<B>, class: Class, ask: &Ask) -> Result<Searched> {
        let id = self.lane.id;
        loop {
            let found = lanes.with(id, |lane| {
                let found =
                    (!self.lane.is_guarded).then(|| lane.blocks.search(class, self.request));
                found.flatten().inspect(|it| _ = it.block().map(|it| lane.enter(it, self.request)))
            })?;
            let end = match found {
                None => return Ok(None),
                Some(Found::PageToCut(end)) => end,
                Some(Found::Block(placed)) => {
                    lanes.take_peak();
                    return Ok(Some(Break(placed)));
                }
            };
            let page = Idle::of_lane(&lanes.shelf, id).page_across(end);
            match page.filter(|it| it.size() > lanes.policy.settings.granule && ask.can_cut(it)) {
                Some(page) => return Ok(Some(Continue(Step::Cut(page)))),
                None => lanes.with(id, |lane| {
                    lane.blocks.leave_uncut(end);
                    // With a fence for each idle page, the next one to cut may have passed.
                    lane.expect_misses();
                })?,
            }
        }
    }

    /// Gets the pages of `placement`, and puts the block there, unless a hit was faster.
    pub(super) fn place(
        &self,
        placement: &Placement,
        mut look: Look<'a, B>,
        mover: Option<&mut Mover<B>>,
    ) -> Result<Option<Found>> {
        let (to, mut taken, mut moving) = ((self.lane.id, self.class), Vec::new(), Vec::new());
        let mut result = look.1.take_for(self.lane.id, &placement.take, &mut taken);
        for (page, _) in placement.moves.iter().rev() {
            if let Ok(true) = result {
                result =
                    look.1.take(&[*page], None).map(|it| it.map(|it| moving.push(it)).is_some());
            }
        }
        if let (Ok(true), Some(mover)) = (&result, mover.filter(|_| placement.calls_the_driver())) {
            drop(look);
            result = mover.carry_out(placement, to, &mut moving, &mut taken).map(|()| true);
            look = self.pool.look(false)?;
        }
        match result {
            Ok(true) => self.land(&mut look.1, placement, taken),
            _ => look.1.put_back(taken.into_iter().chain(moving)).and(result).map(|_| None),
        }
    }

    /// Puts the block on the pages that were taken or created for it.
    fn land(
        &self,
        lanes: &mut Lanes<B>,
        placement: &Placement,
        taken: Vec<Taken>,
    ) -> Result<Option<Found>> {
        let Self { lane: Lane { id, this, .. }, class, request, .. } = *self;
        lanes.policy.small_hops += usize::from(placement.is_small_hop);
        match placement.site {
            Site::OldView(address) | Site::NewView(address) => {
                lanes.shelf.views.enter(address, *id);
                owners::add_pages(0, address..address + request.size(), this.clone());
            }
            Site::At(_) if self.lane.is_guarded => lanes.policy.last_guarded = taken[0].range.end,
            Site::At(_) | Site::Heap => {}
        }
        let taken = taken.into_iter().map(|pages| lanes.transfer(pages, *id, class));
        let homes = taken.collect::<Result<Vec<_>>>()?.into_iter();
        let found = lanes.with(*id, |lane| {
            let found = match placement.site {
                Site::OldView(at) | Site::NewView(at) => {
                    Found::Block(lane.blocks.enter_view(at, homes.map(|home| home.block).collect()))
                }
                site => {
                    homes.for_each(|home| home.give_back(lane));
                    match site {
                        Site::At(address) => Found::Block(lane.blocks.claim(address, request)?),
                        _ => lane.blocks.search(class, request)?,
                    }
                }
            };
            found.block().into_iter().for_each(|placed| _ = lane.enter(placed, request));
            Some(found)
        })?;
        Ok(found.inspect(|_| lanes.take_peak()))
    }
}

fn shortage_of(error: &Error) -> Option<Shortage> {
    match error.kind() {
        ErrorKind::OutOfMemory => Some(Shortage::Memory),
        ErrorKind::OutOfAddressSpace => Some(Shortage::Addresses),
        _ => None,
    }
}

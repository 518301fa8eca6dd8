//! Carries out the plans for a request that no free block of its lane fits.

use std::mem;
use std::ops::ControlFlow::{self, Break, Continue};

use pageloom_hal::{Error, ErrorKind, Result, Stream};

use super::lanes::{Lanes, Taken};
use super::mover::Mover;
use super::{Attempt, Look, PagePool, Tries};
use crate::base::{AllocatorBackend, Class, Request};
use crate::lane::{Lane, Pause, Placed};
use crate::owners;
use crate::plan::{Ask, Idle, Placement, Shortage, Site, Step, plan};

pub(super) struct Miss<'a, B: AllocatorBackend> {
    pub pool: &'a PagePool<B>,
    pub lane: &'a Lane<B>,
    /// The caller's own handle of the lane's stream, which is therefore alive.
    pub stream: &'a Stream<B>,
    pub request: Request,
    pub class: Class,
    /// Whether the statistics have counted this miss.
    pub is_counted: bool,
}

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
        loop {
            let room = mover.as_ref().map(|mover| mover.mapper.room());
            let mut look = pool.look(tries.is_last_look)?;
            let (counts, shortage) =
                (pool.ledger.counts(room), refusal.as_ref().and_then(shortage_of));
            let ask = Ask { request, lane: lane.id, class, counts, may_wait, shortage, first_way };
            let (way, step) = match self.next_step(&mut look.1, ask)? {
                Break(placed) => return Ok(Attempt::Done(placed)),
                Continue(next) => next,
            };
            // Each arm that does not return gives the way that the next plan starts from.
            let result = match (step, &mut mover) {
                (Step::Full, _) => {
                    return Attempt::full(&look.1, request.size(), Some(lane.id), &counts, refusal);
                }
                (Step::Place(it), mover) if mover.is_some() || !it.calls_the_driver() => {
                    match self.place(&it, look, mover.as_mut()) {
                        Ok(placed) => return Ok(placed.map_or(Attempt::Overtaken, Attempt::Done)),
                        Err(error) => Err(error),
                    }
                }
                (Step::TryOtherHeap | Step::WaitOnDevice, _) => Ok(0),
                (Step::AskUpstream { least, most }, Some(_)) => {
                    pool.ledger.charge(most)?;
                    return Ok(Attempt::Grow(least, most, pool.calls.begin_growth()));
                }
                (step, mover) => {
                    drop(look);
                    match (step, mover) {
                        (Step::Reserve { zone, size }, Some(it)) => {
                            it.reserve(zone, size).map(|()| first_way)
                        }
                        (Step::ReleaseIdle, Some(it)) => it.release_idle().map(|_| way + 1),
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
                    way + 1
                }
                result => result?,
            };
        }
    }

    /// Puts the block at `address` if that is free, in the lane's heap or in a view of its pages.
    pub(super) fn place_at(&self, address: usize) -> Result<bool> {
        let (id, request) = (self.lane.id, self.request);
        let (pause, mut lanes) = self.pool.look(false)?;
        let at_home = lanes.with(id, |lane| {
            lane.refresh(Some(self.stream), None)?;
            Ok::<_, Error>(lane.blocks.claim(address, request).map(|it| lane.enter(it, request)))
        })??;
        if at_home.is_some() {
            return Ok(true);
        }
        let view = lanes.shelf.views.iter().find(|view| view.address == address);
        let own_pages = Idle::of_lane(&lanes.shelf, id);
        match view.and_then(|view| view.placement(request.size(), own_pages)) {
            Some(placement) => Ok(self.place(&placement, (pause, lanes), None)?.is_some()),
            None => Ok(false),
        }
    }

    fn is_over_cap(&self) -> bool {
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
            lanes.each(|_| Ok(()))?;
            if lanes.shelf.taken_bytes() + ask.counts.own_memory + ask.request.size()
                > ask.counts.cap
            {
                return Ok(Continue((0, Step::Full)));
            }
        }
        let mut placed = self.refresh_and_search(lanes)?;
        loop {
            if let Some(placed) = placed {
                return Ok(Break(placed));
            }
            let (way, step) = plan(&ask, &lanes.shelf, &lanes.policy);
            match step {
                Step::TryOtherHeap => placed = self.search(lanes, self.class.other())?,
                Step::WaitOnDevice if !lanes.wait_for_a_pending_block(self.stream)? => {}
                step => return Ok(Continue((way, step))),
            }
            ask.first_way = way + 1;
        }
    }

    /// Brings the shelf up to date, unless the lane turns out to have a block that fits.
    fn refresh_and_search(&mut self, lanes: &mut Lanes<B>) -> Result<Option<Placed>> {
        let (own, in_use) = (self.lane.id, Some(self.stream));
        lanes.with(own, |lane| lane.refresh(in_use, None))??;
        if let Some(placed) = self.search(lanes, self.class)? {
            return Ok(Some(placed));
        }
        lanes.refresh(in_use, Some(own), true)?;
        if !self.lane.pool.is_fixed()
            && lanes.adopt_abandoned_pages(own)?
            && let Some(placed) = self.search(lanes, self.class)?
        {
            return Ok(Some(placed));
        }
        lanes.stats.miss_count += u64::from(!mem::replace(&mut self.is_counted, true));
        Ok(None)
    }

    fn search(&self, lanes: &mut Lanes<B>, class: Class) -> Result<Option<Placed>> {
        let placed = lanes.with(self.lane.id, |lane| {
            let placed =
                (!self.lane.is_guarded).then(|| lane.blocks.search(class, self.request))??;
            Some(lane.enter(placed, self.request))
        })?;
        Ok(placed.inspect(|_| lanes.take_peak()))
    }

    /// Gets the pages of `placement`, and puts the block there, unless a hit was faster.
    fn place(
        &self,
        placement: &Placement,
        mut look: Look<'a, B>,
        mover: Option<&mut Mover<B>>,
    ) -> Result<Option<Placed>> {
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
    ) -> Result<Option<Placed>> {
        let Self { lane: Lane { id, this, .. }, class, request, .. } = *self;
        lanes.policy.small_hops += usize::from(placement.is_small_hop);
        match placement.site {
            Site::OldView(address) | Site::NewView(address) => {
                lanes.shelf.views.enter(address, *id);
                owners::add_pages(0, address..address + request.size(), this.clone());
            }
            Site::At(_) => lanes.policy.last_guarded = taken[0].range.end,
            Site::Heap => {}
        }
        let taken = taken.into_iter().map(|pages| lanes.transfer(pages, *id, class));
        let homes = taken.collect::<Result<Vec<_>>>()?.into_iter();
        let placed = lanes.with(*id, |lane| {
            let placed = match placement.site {
                Site::OldView(at) | Site::NewView(at) => {
                    lane.blocks.enter_view(at, homes.map(|home| home.block).collect())
                }
                site => {
                    homes.for_each(|home| home.give_back(lane));
                    match site {
                        Site::At(address) => lane.blocks.claim(address, request),
                        _ => lane.blocks.search(class, request),
                    }?
                }
            };
            Some(lane.enter(placed, request))
        })?;
        Ok(placed.inspect(|_| lanes.take_peak()))
    }
}

fn shortage_of(error: &Error) -> Option<Shortage> {
    match error.kind() {
        ErrorKind::OutOfMemory => Some(Shortage::Memory),
        ErrorKind::OutOfAddressSpace => Some(Shortage::Addresses),
        _ => None,
    }
}

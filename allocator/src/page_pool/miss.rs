//! Carries out the plans for a request that no free block of its lane fits.

use std::mem;

use pageloom_hal::{ErrorKind, Result, Stream};

use super::lanes::{Lanes, Taken};
use super::mover::Mover;
use super::{Attempt, Look, PagePool, Tries};
use crate::base::{AllocatorBackend, Class, Request};
use crate::lane::{Lane, Pause, Placed};
use crate::owners;
use crate::plan::{Ask, Placement, Shortage, Site, Step, plan};

pub(super) struct Miss<'a, B: AllocatorBackend> {
    pub pool: &'a PagePool<B>,
    pub lane: &'a Lane<B>,
    /// The caller's own handle of the lane's stream, which is therefore alive.
    pub stream: &'a Stream<B>,
    pub request: Request,
    pub class: Class,
    pub is_counted: bool,
}

impl<'a, B: AllocatorBackend> Miss<'a, B> {
    /// Takes steps until the request is served, or needs something that no lock may be held for.
    pub(super) fn attempt(&mut self, tries: &Tries) -> Result<Attempt<'a, Placed, B>> {
        let Self { pool, lane, request, class, .. } = *self;
        let is_over_cap = pool.shared.has_pause(Pause::OverCap) && !lane.pool.is_fixed();
        if lane.is_guarded || is_over_cap {
            pool.release_idle(Some(self.stream), &pool.gate)?;
        }
        let may_wait =
            pool.gate.allows_waits() && !lane.pool.is_fixed() && !self.stream.is_capturing()?;
        let mut mover = tries.is_last_look.then(|| pool.mover()).transpose()?;
        let (mut refusal, mut first_way) = (tries.refusal.clone(), 0);
        loop {
            let room = mover.as_ref().map(|mover| mover.mapper.room());
            let mut look = pool.look(tries.is_last_look)?;
            let (lanes, counts) = (&mut *look.1, pool.ledger.counts(room));
            // The tag may have gone to sleep since the last look.
            lane.lock()?.class_of_a_miss(request)?;
            let full = |lanes: &Lanes<B>, refusal| {
                Attempt::full(lanes, request.size(), Some(lane.id), &counts, refusal)
            };
            if is_over_cap {
                lanes.each(|_| Ok(()))?;
                if lanes.shelf.taken_bytes() + counts.own_memory + request.size() > counts.cap {
                    return full(lanes, refusal);
                }
            }
            if let Some(placed) = self.refresh_and_search(lanes)? {
                return Ok(Attempt::Done(placed));
            }
            let shortage = refusal.as_ref().map(|error| match error.kind() {
                ErrorKind::OutOfAddressSpace => Shortage::Addresses,
                _ => Shortage::Memory,
            });
            let mut ask =
                Ask { request, lane: lane.id, class, counts, may_wait, shortage, first_way };
            let (way, step) = loop {
                let (way, step) = plan(&ask, &lanes.shelf, &lanes.policy);
                match step {
                    Step::TryOtherHeap => {
                        if let Some(placed) = self.search(lanes, class.other())? {
                            return Ok(Attempt::Done(placed));
                        }
                    }
                    Step::WaitOnDevice if !lanes.wait_for_a_pending_block(self.stream)? => {}
                    step => break (way, step),
                }
                ask.first_way = way + 1;
            };
            let result = match (step, &mut mover) {
                (Step::Full, _) => return full(lanes, refusal),
                (Step::Place(placement), mover)
                    if mover.is_some() || !placement.calls_the_driver() =>
                {
                    match self.place(&placement, look, mover.as_mut()) {
                        Ok(placed) => return Ok(placed.map_or(Attempt::Overtaken, Attempt::Done)),
                        Err(error) => Err(error),
                    }
                }
                (Step::TryOtherHeap | Step::WaitOnDevice, _) => Ok(0),
                (Step::AskUpstream { least, most }, Some(_)) => {
                    let charged = pool.ledger.charge(most);
                    return charged.map(|()| Attempt::Grow {
                        least,
                        most,
                        call: pool.calls.begin_growth(),
                    });
                }
                (Step::Reserve { zone, size }, Some(mover)) => {
                    drop(look);
                    mover.reserve(zone, size).map(|()| first_way)
                }
                (Step::ReleaseIdle, Some(mover)) => {
                    drop(look);
                    mover.release_idle().map(|_| way + 1)
                }
                (_, mover) => {
                    // The mapper lock comes before the shelf lock, so the plan is made again.
                    drop(look);
                    *mover = Some(pool.mover()?);
                    Ok(0)
                }
            };
            first_way = match result {
                // The driver has run out of something, and a later way may need less of it.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::OutOfMemory | ErrorKind::OutOfAddressSpace
                    ) =>
                {
                    let is_tight = error.kind() == ErrorKind::OutOfMemory;
                    mover.iter_mut().for_each(|mover| mover.mapper.device_is_tight |= is_tight);
                    refusal = Some(error);
                    way + 1
                }
                result => result?,
            };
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
        let (to, mut hand, mut moving) = ((self.lane.id, self.class), Vec::new(), Vec::new());
        let mut result = look.1.hand_over(&placement.take, to, &mut hand);
        for (page, _) in placement.moves.iter().rev() {
            if let Ok(true) = result {
                let taken = look.1.take(&[*page], None);
                result = taken.map(|taken| taken.map(|taken| moving.push(taken)).is_some());
            }
        }
        if let (Ok(true), Some(mover)) = (&result, mover.filter(|_| placement.calls_the_driver())) {
            drop(look);
            result = mover.carry_out(placement, to, &mut moving, &mut hand).map(|()| true);
            look = self.pool.look(false)?;
        }
        match result {
            Ok(true) => self.land(&mut look.1, placement, hand),
            _ => look.1.put_back(hand.into_iter().chain(moving)).and(result).map(|_| None),
        }
    }

    /// Puts the block on the pages in `hand`, which are in its heap.
    fn land(
        &self,
        lanes: &mut Lanes<B>,
        placement: &Placement,
        hand: Vec<Taken>,
    ) -> Result<Option<Placed>> {
        let Self { lane: Lane { id, this, .. }, class, request, .. } = *self;
        lanes.policy.small_hops += usize::from(placement.is_small_hop);
        match placement.site {
            Site::OldView(address) | Site::NewView(address) => {
                lanes.shelf.views.enter(address, *id);
                owners::add_pages(0, address..address + request.size(), this.clone());
            }
            Site::At(_) => lanes.policy.last_guarded = hand[0].range.end,
            Site::Heap => {}
        }
        let homes = hand.into_iter().map(|taken| taken.block);
        let placed = lanes.with(*id, |lane| {
            let placed = match placement.site {
                Site::OldView(at) | Site::NewView(at) => {
                    lane.blocks.enter_view(at, homes.collect())
                }
                site => {
                    homes.for_each(|home| _ = lane.blocks.heap(class).free(home));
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

//! Serves requests with host pages, and tells the user of a spill.

use std::ops::ControlFlow::Break;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{Bytes, Error, ErrorKind, Result, Stream};

use super::miss::Miss;
use super::{Attempt, PagePool, Served, Tries, retry};
use crate::base::{AllocatorBackend, Class, PoolId, Request, Tier, say, this_thread_may_spill};
use crate::lane::{Found, Pause, Placed};
use crate::plan::{Ask, Cuts, Placement, Shortage, Step, device_has_a_page, plan_on_host};

impl<B: AllocatorBackend> PagePool<B> {
    /// A graph's blocks are replayed for the rest of the job, so they never spill.
    pub(super) fn may_spill(&self, request: Request, pool: PoolId, stream: &Stream<B>) -> bool {
        let limit = self.ledger.host.spill_bytes;
        limit > 0
            && request.padded() <= self.ledger.cap().saturating_add(limit)
            && !pool.is_fixed()
            && this_thread_may_spill()
            && stream.is_capturing().is_ok_and(|is| !is)
    }

    /// Serves a request that the device alone could not.
    pub(super) fn spill(
        self: &Arc<Self>,
        request: Request,
        pool: PoolId,
        stream: &Stream<B>,
    ) -> Result<Served<B>> {
        let lane = self.lane_for(PoolId { spills: true, ..pool }, stream)?;
        let (class, has_met, is_counted) = (Class::Large, false, true);
        let mut miss =
            Miss { pool: self, lane: &lane, stream, request, class, has_met, is_counted };
        let were_spilled = self.shared.spilled_bytes.load(Relaxed) > 0;
        let placed = retry(self, request.len, Some((&lane, stream)), |tries| {
            miss.attempt_on_host(tries, Tier::Spill)
        })?;
        let mut lanes = self.lanes()?;
        let on_host =
            lanes.with(lane.id, |lane| lane.bytes_on_host(placed.address, request.len))?;
        if on_host == 0 {
            return Ok((lane, placed));
        }
        let (stats, spilled) = (&mut lanes.stats, self.shared.spilled_bytes.load(Relaxed));
        stats.peak_spilled_bytes = stats.peak_spilled_bytes.max(spilled);
        stats.spill_count += 1;
        let is_first = stats.spill_count == 1;
        if lanes.policy.settings.spills_quietly {
            return Ok((lane, placed));
        }
        lanes.watch.note_spill(were_spilled, self.ledger.held_bytes());
        self.shared.set_pause(Pause::Watch, lanes.watch.is_on());
        drop(lanes);
        if is_first {
            let (len, device) = (Bytes(request.len), &self.ledger.device);
            say(format_args!(
                "a request for {len} does not fit on {device}, so {} of it is spilled to the host, \
                 as spill={} allows. Work on spilled blocks is many times slower. Later spills \
                 show in the statistics only",
                Bytes(on_host),
                Bytes(self.ledger.host.spill_bytes),
            ));
        }
        Ok((lane, placed))
    }

    /// Counts a request while spilled blocks are live, and says once if those have outlived their step.
    pub(super) fn watch_spilled_blocks(&self, len: usize) -> Result<()> {
        let mut lanes = self.lanes()?;
        let lasting = lanes.watch.note_request(len, self.shared.spilled_bytes.load(Relaxed));
        self.shared.set_pause(Pause::Watch, lanes.watch.is_on());
        drop(lanes);
        if let Some(lasting) = lasting {
            say(format_args!(
                "spilled blocks have outlived their step on {}, and {} of them slow each step that \
                 uses them. Between two steps, while no other thread uses the device, call \
                 pageloom.bring_home() (Rust: Allocator::bring_home, C: pageloom_bring_home)",
                self.ledger.device,
                Bytes(lasting),
            ));
        }
        Ok(())
    }
}

impl<'a, B: AllocatorBackend> Miss<'a, B> {
    /// Serves the request of a host tag.
    pub(super) fn serve_on_host(&mut self) -> Result<Placed> {
        let Self { pool, lane, stream, request, .. } = *self;
        let mut cause = None;
        let served = retry(pool, request.len, Some((lane, stream)), |tries| {
            self.attempt_on_host(tries, Tier::Host).inspect(|attempt| {
                if let Attempt::Full { refusal, .. } = attempt {
                    cause.clone_from(refusal);
                }
            })
        });
        // The usual error would tell what is held on the device.
        served.map_err(|error| match cause.filter(|_| error.kind() == ErrorKind::OutOfMemory) {
            Some(cause) => {
                cause.context(format_args!("cannot allocate {} on the host", Bytes(request.len)))
            }
            None => error,
        })
    }

    /// As `attempt`, for a block whose host pages are of `tier`.
    fn attempt_on_host(&mut self, tries: &Tries, tier: Tier) -> Result<Attempt<'a, Placed, B>> {
        let Self { pool, lane, request, class, .. } = *self;
        let spills = tier == Tier::Spill;
        if spills && self.is_over_cap() {
            pool.release_idle(Some(self.stream), tries.gate)?;
        }
        let mut mover = pool.mover()?;
        let (mut room, mut refusal) = (if spills { mover.mapper.room() } else { 0 }, None);
        let (mut retreat, mut has_released) = (pool.lanes()?.policy.settings.granule, false);
        // Without addresses for a view, the pages move.
        let mut shortage = None;
        let calls_for_moves = |error: &Error, shortage: &mut Option<Shortage>| {
            error.kind() == ErrorKind::OutOfAddressSpace
                && shortage.replace(Shortage::Addresses).is_none()
        };
        let host_has_room = |placement: &Placement| {
            let mut new = placement.create_on_host.iter();
            new.all(|(range, tier)| pool.ledger.host.check_free(range.len(), *tier).is_ok())
        };
        loop {
            let host_room = if refusal.is_none() { pool.ledger.host.room(tier)? } else { 0 };
            let mut look = pool.look(spills)?;
            let lanes = &mut *look.1;
            // The tag may have gone to sleep since the last look.
            lane.lock()?.class_of_a_miss(request)?;
            lanes.refresh(Some(self.stream), None, false)?;
            if spills && !tries.is_last_look {
                // Each page that a wait makes available is one less on the host.
                let oldest = lanes.oldest_points(Tier::Device)?;
                return Ok(Attempt::Full { could_fit: true, oldest, refusal });
            }
            let ask = Ask {
                request,
                lane: lane.id,
                class,
                counts: pool.ledger.counts(Some(room)),
                may_wait: false,
                cuts: Cuts::Never,
                shortage,
                first_way: 0,
            };
            if !(spills && device_has_a_page(&ask, &lanes.shelf, &lanes.policy))
                && let Some(Break(placed)) = self.search(lanes, class, &ask)?
            {
                return Ok(Attempt::Done(placed));
            }
            self.count(lanes);
            let step = plan_on_host(&ask, &lanes.shelf, &lanes.policy, (tier, host_room));
            let is_short = match step {
                Step::Place(placement) => match self.place(&placement, look, Some(&mut mover)) {
                    Ok(Some(Found::Block(placed))) => return Ok(Attempt::Done(placed)),
                    Ok(_) => return Ok(Attempt::Overtaken),
                    Err(error) if calls_for_moves(&error, &mut shortage) => false,
                    Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                    // The device has less than the cap, or than it reports. The host makes up for that.
                    Err(_) if !placement.create.is_empty() && host_has_room(&placement) => {
                        mover.mapper.device_is_tight = true;
                        let tried: usize = placement.create.iter().map(Range::len).sum();
                        room = mover.mapper.room().min(tried.saturating_sub(retreat));
                        retreat *= 2;
                        false
                    }
                    Err(error) if refusal.is_some() => return Err(error),
                    Err(error) => refusal.replace(error).is_none(),
                },
                Step::Reserve { zone, size } => {
                    drop(look);
                    match mover.reserve(zone, size) {
                        Err(error) if !calls_for_moves(&error, &mut shortage) => return Err(error),
                        _ => false,
                    }
                }
                _ if !has_released => {
                    drop(look);
                    true
                }
                // A free block of the lane's may have more host pages than it needs, but it fits.
                _ => match self.search(lanes, class, &ask)? {
                    Some(Break(placed)) => return Ok(Attempt::Done(placed)),
                    _ => {
                        let mut oldest = lanes.oldest_points(tier)?;
                        oldest.extend(lanes.oldest_points(Tier::Host)?);
                        return Ok(Attempt::Full { could_fit: true, oldest, refusal });
                    }
                },
            };
            if is_short && !std::mem::replace(&mut has_released, true) {
                refusal = None;
                mover.release_idle_host_pages()?;
            }
        }
    }
}

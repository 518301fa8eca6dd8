//! Moves live pages between the device and the host, at their addresses.
//!
//! Nothing can keep work off a page between its unmap and its map, so each call here needs the user's
//! promise. The mapper lock is held throughout, across the wait for the copies too: they have a stream
//! of their own, and wait for no other work.

use std::ops::Range;

use pageloom_hal::{CopyBackend, ErrorKind, PhysicalMemory, Result};

use super::mover::Mover;
use super::{PagePool, TagPages, retry};
use crate::base::{AllocatorBackend, Tier};
use crate::lane::Pause;
use crate::mapper::Staged;
use crate::plan::{LaneId, enough};

/// Pages in use, each with its lane.
type Pages = Vec<(LaneId, Range<usize>)>;

fn homes_of(pages: &Pages) -> Vec<Range<usize>> {
    pages.iter().map(|(_, home)| home.clone()).collect()
}

fn bytes_in(pages: &Pages) -> usize {
    pages.iter().map(|(_, home)| home.len()).sum()
}

impl<B: AllocatorBackend + CopyBackend> PagePool<B> {
    /// Replaces the spilled pages that are in use with the device's, as far as there is room.
    ///
    /// # Safety
    ///
    /// The device was synchronised, and no work is queued on it during the call.
    pub(crate) unsafe fn bring_home(&self) -> Result<()> {
        // A fence that was put off is recorded only now, and its idle pages cannot go before it has passed.
        self.wait_for_frees(&self.gate.with_waits(Some(true)))?;
        let mut mover = self.mover()?;
        let room = mover.mapper.room();
        let mut lanes = self.lanes()?;
        lanes.refresh(None, None, false)?;
        let mut pages = Pages::new();
        for (id, lane) in lanes.all.clone() {
            let reason = lane.pool.tag.and_then(|tag| self.reason_to_keep_awake(tag));
            if let Some(reason) = reason.filter(|_| lane.pool.spills) {
                crate::base::say(format_args!("a tag's spilled blocks stay on the host: {reason}"));
            } else if lane.pool.spills
                && lane.lock().is_ok_and(|it| !it.is_asleep && !it.is_of_a_host_tag())
            {
                let in_use = lanes.pages_of(id, Tier::Spill)?.into_iter().filter(|page| page.1);
                pages.extend(in_use.map(|(home, _)| (id, home)));
            }
        }
        if pages.is_empty() {
            return Ok(());
        }
        let over_cap = self.ledger.held_bytes().saturating_sub(self.ledger.cap());
        let idle = enough(lanes.releasable(), (bytes_in(&pages) + over_cap).saturating_sub(room));
        let idle = lanes.take_each(idle)?;
        drop(lanes);
        mover.release(idle)?;
        mover.check_the_cap();

        pages.truncate(mover.mapper.room() / pages[0].1.len());
        let (staged, made) = mover.mapper.stage(&homes_of(&pages), Tier::Device)?;
        // SAFETY: the caller's promise.
        unsafe { mover.replace(staged, &pages, Tier::Device) }?;
        made.or_else(
            |error| if error.kind() == ErrorKind::OutOfMemory { Ok(()) } else { Err(error) },
        )
    }
}

impl<B: AllocatorBackend> TagPages<'_, B> {
    pub(crate) fn check_host_pages(&self) -> Result<()> {
        self.pool.lanes()?.policy.settings.check_host_pages(&self.pool.ledger.device, "a host tag")
    }

    pub(crate) fn are_on_host(&self) -> Result<bool> {
        Ok(self.pool.lanes()?.host_tags.contains(&self.tag))
    }

    /// Chooses where the tag's new pages lie. Only a host tag has pages of the host's tier.
    pub(crate) fn set_on_host(&self, on_host: bool) -> Result<()> {
        let mut lanes = self.pool.lanes()?;
        lanes.host_tags.retain(|tag| *tag != self.tag);
        lanes.host_tags.extend(on_host.then_some(self.tag));
        let own = self.lanes(&lanes);
        own.into_iter().try_for_each(|id| lanes.with(id, |lane| lane.set_of_a_host_tag(on_host)))
    }

    /// Gives back the tag's idle pages outside `tier`, and lists the others that are outside it. Its
    /// fixed pools stay on the device.
    fn pages_outside(&self, tier: Tier, mover: &mut Mover<B>) -> Result<Pages> {
        let (mut lanes, mut pages, mut idle) = (self.pool.lanes()?, Pages::new(), Vec::new());
        lanes.refresh(None, None, false)?;
        for id in self.lanes(&lanes) {
            let others =
                [Tier::Device, Tier::Spill, Tier::Host].into_iter().filter(|it| *it != tier);
            for other in others.filter(|_| !lanes.all[&id].pool.is_fixed()).collect::<Vec<_>>() {
                // A page that becomes idle after this is replaced as if it were in use.
                let taken = lanes.take_idle_pages_of(id, other)?;
                let is_left = |home: &Range<usize>| {
                    taken.binary_search_by_key(&home.start, |it| it.range.start).is_err()
                };
                let homes = lanes.pages_of(id, other)?.into_iter().map(|(home, _)| home);
                pages.extend(homes.filter(is_left).map(|home| (id, home)));
                idle.extend(taken);
            }
        }
        drop(lanes);
        mover.release(idle).map(|_| pages)
    }
}

impl<B: AllocatorBackend + CopyBackend> TagPages<'_, B> {
    /// Replaces all of the tag's pages with those of `tier`. If there is no room for all, none moves.
    ///
    /// # Safety
    ///
    /// The tag counts as asleep, the device was synchronised since, and no work on its blocks is queued.
    pub(crate) unsafe fn move_to(&self, tier: Tier) -> Result<()> {
        let pool = self.pool;
        let stage = |mover: &mut Mover<B>, pages: &Pages| {
            let (staged, made) = mover.mapper.stage(&homes_of(pages), tier)?;
            made.map(|()| staged)
        };
        if tier == Tier::Host {
            pool.wait_for_frees(&pool.gate.with_waits(Some(true)))?;
            let mut mover = pool.mover()?;
            let pages = self.pages_outside(tier, &mut mover)?;
            let check = || pool.ledger.host.check_free(bytes_in(&pages), tier);
            check().or_else(|_| mover.release_idle_host_pages().and_then(|()| check()))?;
            let staged = stage(&mut mover, &pages)?;
            self.set_on_host(true)?;
            // SAFETY: the caller's promise.
            return unsafe { mover.replace(staged, &pages, tier) };
        }
        let size = bytes_in(&self.pages_outside(tier, &mut pool.mover()?)?);
        retry(pool, size, None, |_| {
            let mut mover = pool.mover()?;
            let pages = self.pages_outside(tier, &mut mover)?;
            mover.with_room(bytes_in(&pages), |mover| {
                let staged = stage(mover, &pages)?;
                // SAFETY: the caller's promise.
                Ok(unsafe { mover.replace(staged, &pages, tier) })
            })
        })??;
        self.set_on_host(false)
    }
}

impl<B: AllocatorBackend + CopyBackend> Mover<'_, B> {
    /// Puts the `staged` pages, of `tier`, in the place of the first of `pages`. After a failure, each of
    /// those is the old page or the new one, with the same bytes.
    ///
    /// # Safety
    ///
    /// No work touches `pages` during the call.
    unsafe fn replace(&mut self, staged: Staged<B>, pages: &Pages, tier: Tier) -> Result<()> {
        // SAFETY: the caller's promise, and pages are unmapped only under the mapper lock.
        let (mut staged, mut done) = (unsafe { staged.fill() }?, Pages::new());
        let mut result = Ok(());
        while result.is_ok()
            && let Some(next) = staged.pop()
        {
            result = next.and_then(|(index, new)| {
                let (lane, home) = pages[index].clone();
                match self.unmap_live(lane, home.start) {
                    Ok(old) => self.mapper.swap(home.start, old, new),
                    Err(error) => self.mapper.restore().and(self.give_back(new)).and(Err(error)),
                }?;
                done.push((lane, home));
                self.mapper.restore()
            });
        }
        drop(staged);
        self.pool.shared.set_pause(Pause::Displaced, self.mapper.has_a_displaced_page());
        let mut lanes = self.pool.lanes()?;
        done.iter().for_each(|(_, home)| lanes.shelf.replace_page(home.start, tier));
        for of_a_lane in done.chunk_by(|a, b| a.0 == b.0) {
            let homes = of_a_lane.iter().map(|(_, home)| home.clone());
            lanes.with(of_a_lane[0].0, |lane| lane.note_replaced(homes, tier != Tier::Device))?;
        }
        drop(lanes);
        self.check_the_cap();
        result
    }

    /// Unmaps a page that is in use in `lane`, everywhere. The mapper's `restore` fills its block's slot.
    fn unmap_live(&mut self, lane: LaneId, home: usize) -> Result<PhysicalMemory<B>> {
        let in_view = self.pool.lanes()?.with(lane, |lane| lane.blocks.slot_of(home))?;
        in_view.map_or(Ok(()), |(_, slot)| self.mapper.vacate(slot, home))?;
        self.unmap_everywhere(home, in_view.map(|(view, _)| view))
    }
}

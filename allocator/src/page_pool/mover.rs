//! Changes to an allocator's pages that call the driver.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{ErrorKind, PhysicalMemory, Result};

use super::lanes::Taken;
use super::{Attempt, PagePool};
use crate::base::{AllocatorBackend, Class, MutexGuard, Tier};
use crate::lane::Pause;
use crate::mapper::Mapper;
use crate::owners;
use crate::plan::{Idle, LaneId, Piece, Placement, Site, Zone, bytes_of, enough, side_by_side};
use crate::segment::PageSource;

/// The page pool with the mapper lock held. It takes the shelf lock between driver calls, and never
/// across one.
pub(super) struct Mover<'a, B: AllocatorBackend> {
    pub pool: &'a PagePool<B>,
    pub mapper: MutexGuard<'a, Mapper<B>>,
}

impl<B: AllocatorBackend> Mover<'_, B> {
    pub(super) fn reserve(&mut self, zone: Zone, size: usize) -> Result<()> {
        let error = match self.mapper.reserve(zone, size) {
            Err(it) if it.kind() == ErrorKind::OutOfAddressSpace && zone == Zone::Views => it,
            range => {
                self.pool.lanes()?.shelf.space.add_segment(zone, range?);
                return Ok(());
            }
        };
        if self.unmap_views(0)? {
            return Ok(());
        }
        // The driver has granted the usual capacity before, so it is short of addresses in total.
        // Keep the rest for homes, and make no views.
        let space = &mut self.pool.lanes()?.shelf.space;
        space.is_scarce =
            size < self.mapper.usual_capacity(zone) && space.segments().all(|it| it.0 != zone);
        Err(error)
    }

    /// Makes the driver calls of `placement`. The pages of its `moves` are in `moving`, the last
    /// first. Each page that arrives is added to `arrived`, for the heap `class` of the lane `own`.
    ///
    /// After a failure the new pages are gone again. The pages that have moved are in `arrived`, and
    /// the one that had no home is released.
    pub(super) fn carry_out(
        &mut self,
        Placement { take, moves, create, create_on_host, site, .. }: &Placement,
        (own, class): (LaneId, Class),
        moving: &mut Vec<Taken>,
        arrived: &mut Vec<Taken>,
    ) -> Result<()> {
        let pool = self.pool;
        let mut arrive = |homes: &[Range<usize>], tier| {
            let (Some(first), Some(last)) = (homes.first(), homes.last()) else { return Ok(()) };
            let mut lanes = pool.lanes()?;
            homes.iter().for_each(|home| lanes.shelf.add_page(home.clone(), tier));
            lanes.add(own, class, first.start..last.end, 0).map(|taken| arrived.push(taken))
        };
        let (mut on_host, mut tier) = (Vec::new(), Tier::Device);
        if let Some((range, of_host)) = create_on_host {
            pool.ledger.host.check_free(range.len(), *of_host)?;
            let granule = pool.lanes()?.policy.settings.granule;
            (on_host, tier) =
                (side_by_side(range.start, vec![granule; range.len() / granule]), *of_host);
        }
        let mut homes = Vec::new();
        if let Site::NewView(_) = site {
            homes.extend(
                take.iter().map(Piece::range).chain(create.iter().chain(&on_host).cloned()),
            );
            self.make_room_for_mappings(take.len())?;
        }
        self.mapper.create(create, Tier::Device).inspect_err(|_| self.note_stuck())?;
        let mapped = self.mapper.create(&on_host, tier).and_then(|()| match *site {
            Site::NewView(address) => self.mapper.map_view(address, &homes),
            _ => moves.iter().zip(std::iter::from_fn(|| moving.pop())).try_for_each(
                |((page, home), taken)| {
                    let memory = self.unmap(taken)?;
                    self.mapper.attach(*home, memory)?;
                    arrive(std::slice::from_ref(&(*home..home + page.size())), page.tier)
                },
            ),
        });
        if mapped.is_err() {
            self.mapper.roll_back(create.iter().chain(&on_host).map(|home| home.start));
            self.note_stuck();
            return mapped;
        }
        arrive(create, Tier::Device)?;
        arrive(&on_host, tier)?;
        let (mut lanes, mut moved) = (pool.lanes()?, moves.len());
        if let Site::NewView(address) = *site {
            moved = homes.len();
            lanes.shelf.add_view(address, homes);
        }
        lanes.stats.moved_page_count += moved as u64;
        lanes.policy.note_moves(moved, pool.ledger.page_count.load(Relaxed));
        Ok(())
    }

    /// Keeps plans off the addresses that a rollback could not unmap, until their segment goes.
    pub(super) fn note_stuck(&mut self) {
        if let Ok(mut lanes) = self.pool.lanes() {
            self.mapper.stuck().for_each(|range| _ = lanes.shelf.space.occupy(range));
        }
    }

    /// Unmaps a page that no work uses, everywhere. If that fails, the page is idle again.
    pub(super) fn unmap(&mut self, page: Taken) -> Result<PhysicalMemory<B>> {
        let unmapped = self.unmap_everywhere(page.range.start, None);
        let mut lanes = self.pool.lanes()?;
        if unmapped.is_ok() { lanes.remove(page) } else { lanes.put_back([page]) }.and(unmapped)
    }

    /// Unmaps the page at `home`, whose last use has passed, from each view but the one at `spared`, and
    /// then from there.
    pub(super) fn unmap_everywhere(
        &mut self,
        home: usize,
        spared: Option<usize>,
    ) -> Result<PhysicalMemory<B>> {
        let mut showing: Vec<_> = self.pool.lanes()?.shelf.views.showing(home).collect();
        showing.retain(|&(view, _)| Some(view) != spared);
        showing.into_iter().try_for_each(|(view, index)| self.truncate_view(view, index))?;
        self.mapper.detach(home)
    }

    /// Unmaps views that nothing uses until `count` more mappings are within the setting.
    pub(super) fn make_room_for_mappings(&mut self, count: usize) -> Result<()> {
        let most = self.pool.lanes()?.policy.settings.max_spare_mappings;
        self.unmap_views(most.saturating_sub(count)).map(drop)
    }

    /// Unmaps views that nothing uses, least recently entered first, until `keep` mappings are left.
    /// Says whether it unmapped any.
    fn unmap_views(&mut self, keep: usize) -> Result<bool> {
        let mut any = false;
        loop {
            let mut lanes = self.pool.lanes()?;
            let shelf = &mut lanes.shelf;
            // A view whose slots are all vacant has no mapping.
            let has_too_many = keep == 0 || shelf.views.mapping_count() > keep;
            let view = has_too_many.then(|| shelf.views.close_one(&shelf.lanes));
            let Some(view) = view.flatten() else { return Ok(any) };
            drop(lanes);
            self.truncate_view(view, 0)?;
            any = true;
        }
    }

    /// Unmaps a view from its end until `page_count` pages are left. No request can enter that part.
    fn truncate_view(&mut self, address: usize, page_count: usize) -> Result<()> {
        let mut slots = self.pool.lanes()?.shelf.views.slots(address);
        let mut unmapped = Vec::new();
        let result =
            slots.split_off(page_count).into_iter().rev().try_for_each(|(slot, is_mapped)| {
                is_mapped.then(|| self.mapper.detach(slot.start)).transpose()?;
                unmapped.push(slot);
                Ok(())
            });
        let mut lanes = self.pool.lanes()?;
        lanes.shelf.views.shorten(address, unmapped.len());
        unmapped.into_iter().for_each(|slot| lanes.shelf.space.vacate(slot));
        drop(lanes);
        // A cut that has failed may have left a mapping in a slot that counts as vacant.
        self.note_stuck();
        result
    }

    /// Gives `pages` to the driver, and returns their bytes. One that the driver refuses does not
    /// keep the others.
    pub(super) fn release(&mut self, pages: Vec<Taken>) -> Result<usize> {
        let bytes = pages.iter().map(|page| page.range.len()).sum();
        let results =
            pages.into_iter().map(|page| self.unmap(page).and_then(|it| self.give_back(it)));
        results.fold(Ok(()), Result::and).map(|()| bytes)
    }

    pub(super) fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        self.pool.ledger.give_back(page).map_err(|error| error.context("a page was leaked"))
    }

    /// Gives back every page, view and segment that nothing uses, and returns the bytes of the device's
    /// pages. The lanes were refreshed.
    pub(super) fn release_idle(&mut self) -> Result<usize> {
        self.mapper.retry_stuck();
        self.forget_idle_sleepers()?;
        let views = self.unmap_views(0).and(self.release_passed_on_host());
        let mut lanes = self.pool.lanes()?;
        let pages = lanes.releasable().collect();
        let pages = lanes.take_each(pages)?;
        drop(lanes);
        let result = views.and(self.release(pages));
        let mut lanes = self.pool.lanes()?;
        lanes.forget_empty_lanes();
        // The debug mode keeps its segments, or the driver would hand the same addresses out again.
        let segments = lanes.shelf.space.segments().filter(|_| !lanes.policy.settings.guard);
        let unused: Vec<_> = segments
            .map(|(_, range)| range)
            .filter(|range| {
                self.mapper.is_unused(range.start)
                    && lanes.shelf.pages_in(range.clone()).next().is_none()
                    && !lanes.shelf.views.iter().any(|view| range.contains(&view.address))
            })
            .collect();
        unused.iter().for_each(|range| lanes.shelf.space.remove_segment(range.start));
        drop(lanes);
        for range in unused {
            owners::remove_pages(0, range.clone());
            self.mapper.free_segment(range.start);
        }
        result
    }

    /// Gives back the host pages that nothing uses, where the host or the setting `spill` is short. Those
    /// of the spill tier go to the stock.
    pub(super) fn release_idle_host_pages(&mut self) -> Result<()> {
        self.forget_idle_sleepers().and_then(|()| self.release_passed_on_host())
    }

    fn release_passed_on_host(&mut self) -> Result<()> {
        let mut lanes = self.pool.lanes()?;
        let pages = [Tier::Spill, Tier::Host].map(|tier| lanes.passed().in_tier(tier).pages());
        let pages = pages.into_iter().flatten().collect();
        let pages = lanes.take_each(pages)?;
        drop(lanes);
        self.release(pages).map(drop)
    }

    /// Forgets the pages of sleeping tags whose memory and whose last block are both gone. An open
    /// fixed pool keeps its own, since its graphs use them. Host pages stay during a sleep, as long
    /// as a block lies in them.
    pub(super) fn forget_idle_sleepers(&mut self) -> Result<()> {
        let (mut lanes, mut on_host) = (self.pool.lanes()?, Vec::new());
        let asleep = lanes.shelf.lanes.iter().filter(|(_, facts)| facts.is_asleep);
        for id in asleep.map(|(&id, _)| id).collect::<Vec<_>>() {
            let (runs, has_no_work): (Vec<_>, _) = lanes.with(id, |lane| {
                (
                    lane.blocks.runs().filter(|_| !lane.is_open_and_fixed()).collect(),
                    lane.has_no_work,
                )
            })?;
            for tier in [Tier::Spill, Tier::Host].into_iter().filter(|_| has_no_work) {
                on_host.extend(lanes.take_idle_pages_of(id, tier)?);
            }
            let idle = Idle::of_lane(&lanes.shelf, id);
            let pages = runs.into_iter().flat_map(|run| idle.pieces(run));
            let gone =
                pages.filter(|page| page.is_page && self.mapper.page_at(page.start).is_err());
            for page in gone.collect::<Vec<_>>() {
                lanes.take(&[page], Some(id))?.map(|taken| lanes.remove(taken)).transpose()?;
            }
        }
        drop(lanes);
        self.release(on_host).map(drop)
    }

    /// Releases idle pages until `create` can charge `size` bytes, and stays within the budget.
    pub(super) fn with_room<T>(
        &mut self,
        size: usize,
        mut create: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Attempt<'static, T, B>> {
        let mut refusal = None;
        loop {
            let counts = self.pool.ledger.counts(Some(self.mapper.room()));
            let (pause, mut lanes) = self.pool.look(true)?;
            lanes.refresh(None, None, false)?;
            let budget = lanes.policy.budget(lanes.shelf.in_use_with(size, &counts));
            let budget = budget.peak.saturating_add(budget.grown_slack);
            let above = |limit| counts.held.saturating_add(size).saturating_sub(limit);
            // After a refusal of the driver's, each page that goes may be enough.
            let needed = above(counts.cap.min(counts.held + counts.room)).max(refusal.iter().len());
            let pages = enough(lanes.releasable(), needed.max(above(budget)));
            if bytes_of(&pages) < needed {
                // A busy lane's pages never pass while it puts its fences off.
                lanes.refresh(None, None, true)?;
                return Attempt::full(&lanes, size, None, &counts, refusal);
            }
            let pages = lanes.take_each(pages)?;
            drop((pause, lanes));
            self.release(pages)?;
            match create(self) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => refusal = Some(error),
                result => return result.map(Attempt::Done),
            }
        }
    }

    /// Pauses hits while more is held than the cap allows, so that freed pages go and are not reused.
    pub(super) fn check_the_cap(&self) {
        let counts = self.pool.ledger.counts(None);
        self.pool.shared.set_pause(Pause::OverCap, counts.held > counts.cap);
    }
}

//! Changes what stands behind pages that are in use: the device's memory, the host's, or none.
//!
//! A sleep, a wake, a move, a swap and `bring_home` all go through `set_backing`. The pages keep their addresses.
//! Only the segments record which page has which memory, so a change that has failed can be repeated.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use pageloom_hal::{CopyBackend, Error, ErrorKind, Result};
use rangemap::RangeSet;

use super::arena::{Arena, ArenaId, Phase, ungroup};
use super::driver::Driver;
use super::idle::Idle;
use super::search::Search;
use super::state::{State, idle_pages};
use super::{Engine, stats, trim};
use crate::base::{AllocatorBackend, ResourceId, lock, say, wait_until};
use crate::pages::{Backing, Page};
use crate::policy::{HEAP_COUNT, SMALL};

/// A wake maps 128 MiB of pages at a time. The copies into one batch then run while the next batch is mapped.
const WAKE_BATCH_BYTES: usize = 128 << 20;

/// The pages of one tag, and of its fixed pools.
pub(crate) struct TagPages<'a, B: AllocatorBackend> {
    pub(super) engine: &'a Engine<B>,
    pub(super) tag: ResourceId,
}

impl<B: AllocatorBackend> TagPages<'_, B> {
    /// Fails if something outside the allocator holds on to the tag's physical pages. `verb` names the change.
    pub(crate) fn check_can_change(&self, verb: &str) -> Result<()> {
        if let Some(reason) = self.reason_to_keep_awake()? {
            return Err(Error::invalid(format!("the tag cannot {verb}: {reason}")));
        }
        self.engine.flush_importers();
        let state = self.engine.state()?;
        if state.arenas.of(self.tag).into_iter().any(|id| state.arenas[id].import_count > 0) {
            return Err(Error::invalid(format!(
                "the tag cannot {verb}: one of its blocks is exported, and another process still maps it"
            )));
        }
        Ok(())
    }

    /// Forbids any change for as long as `reason` lives.
    pub(crate) fn keep_awake(&self, reason: &Arc<str>) -> Result<()> {
        let mut reasons = lock(&self.engine.kept_awake)?;
        if reasons.len() == reasons.capacity() {
            reasons.retain(|(_, reason)| reason.strong_count() > 0);
        }
        reasons.push((self.tag, Arc::downgrade(reason)));
        Ok(())
    }

    pub(super) fn reason_to_keep_awake(&self) -> Result<Option<Arc<str>>> {
        let reasons = lock(&self.engine.kept_awake)?;
        Ok(reasons
            .iter()
            .filter(|(tag, _)| *tag == self.tag)
            .find_map(|(_, reason)| reason.upgrade()))
    }

    /// When this has returned with any phase but `Awake`, no miss is at work on the tag's pages.
    pub(crate) fn set_phase(&self, phase: Phase) -> Result<()> {
        // `bring_home` holds the driver lock while it replaces pages, and a sleep must see all of those.
        let mut state = if phase == Phase::Frozen {
            self.engine.driver()?.state()
        } else {
            self.engine.state()
        }?;
        self.write_phase(&mut state, phase);
        drop(state);
        let is_pinned = |state: &State<B>| {
            state.arenas.of(self.tag).into_iter().any(|id| state.arenas[id].pin_count > 0)
        };
        if phase != Phase::Awake {
            wait_until(|| !self.engine.state().is_ok_and(|state| is_pinned(&state)));
        }
        Ok(())
    }

    fn write_phase(&self, state: &mut State<B>, phase: Phase) {
        state.tags.entry(self.tag).or_default().phase = phase;
        for id in state.arenas.of(self.tag) {
            state.arenas[id].phase = phase;
        }
    }

    /// The tag's pages that have the device's memory, in order of address.
    pub(crate) fn on_the_device(&self) -> Result<Vec<Range<usize>>> {
        let mut driver = self.engine.driver()?;
        let state = driver.state()?;
        Ok(pages_of(&mut driver, &state, &state.arenas.of(self.tag), |_, backing| {
            backing == Some(Backing::Device)
        }))
    }

    /// While the result lives, a request that finds no room waits, since the tag's pages are about to go.
    pub(crate) fn begin_transit(&self) -> impl Sized {
        self.engine.transit.begin()
    }

    pub(crate) fn are_on_host(&self) -> Result<bool> {
        Ok(self.engine.state()?.tags.get(&self.tag).is_some_and(|tag| tag.is_on_host))
    }

    /// Chooses where the tag's new pages lie. Its fixed pools stay on the device.
    pub(crate) fn set_on_host(&self, is_on_host: bool) -> Result<()> {
        let mut state = self.engine.state()?;
        state.tags.entry(self.tag).or_default().is_on_host = is_on_host;
        for id in state.arenas.of(self.tag) {
            state.arenas[id].is_on_host = is_on_host && !state.arenas[id].pool.is_fixed();
        }
        Ok(())
    }

    /// The bytes of those that are not on the host.
    pub(crate) fn bytes(&self) -> Result<usize> {
        let state = self.engine.state()?;
        Ok(state
            .arenas
            .of(self.tag)
            .into_iter()
            .map(|id| stats::device_page_bytes(&state, &state.arenas[id]))
            .sum())
    }

    /// The tag's blocks that have an unopened ticket.
    pub(crate) fn sent_blocks(&self) -> Result<RangeSet<usize>> {
        let state = self.engine.state()?;
        Ok(state
            .arenas
            .of(self.tag)
            .into_iter()
            .flat_map(|id| state.arenas[id].sent.values().cloned())
            .collect())
    }

    /// The addresses of the tag's device pages that a block lies in, or that a graph may use.
    pub(crate) fn in_use(&self) -> Result<RangeSet<usize>> {
        let (state, mut in_use) = (self.engine.state()?, RangeSet::new());
        for id in state.arenas.of(self.tag) {
            let arena = &state.arenas[id];
            for run in arena.pages.iter().flat_map(RangeSet::iter) {
                in_use.extend(state.host_pages.gaps(run));
            }
            for (idle, ..) in
                idle_pages(&state.blocks, id, arena).filter(|_| !arena.is_open_and_fixed())
            {
                in_use.remove(idle);
            }
        }
        Ok(in_use)
    }

    /// Releases the tag's idle pages, which no work uses, and lists its other pages whose backing `is_wanted`.
    fn pages(
        &self,
        driver: &mut Driver<B>,
        is_wanted: impl Fn(&Arena<B>, Option<Backing>) -> bool,
    ) -> Result<Vec<Range<usize>>> {
        driver.mapper.retry_stuck();
        let mut state = driver.state()?;
        let arenas = state.arenas.of(self.tag);
        let idle = Idle::of(
            &state,
            arenas.iter().copied().filter(|&id| !state.arenas[id].is_open_and_fixed()),
        );
        let claims = idle.claim(&mut state, &idle.runs);
        drop(state);
        driver.release(claims)?;
        let state = driver.state()?;
        Ok(pages_of(driver, &state, &state.arenas.of(self.tag), is_wanted))
    }
}

impl<B: AllocatorBackend + CopyBackend> TagPages<'_, B> {
    /// Gives the memory of the tag's device pages to the driver. Host pages stay as they are.
    ///
    /// # Safety
    ///
    /// The tag is not awake, and no work uses its pages.
    pub(crate) unsafe fn release(&self) -> Result<()> {
        let mut driver = self.engine.driver()?;
        let pages = self.pages(&mut driver, |_, backing| backing == Some(Backing::Device))?;
        // SAFETY: the caller's promise.
        let released = unsafe { set_backing(&mut driver, &pages, None) };
        drop(driver);
        self.engine.flush_importers();
        released
    }

    /// Gives the memory of some of the tag's device pages to the driver.
    ///
    /// # Safety
    ///
    /// The tag is frozen, and no work uses `pages`.
    pub(crate) unsafe fn release_some(&self, pages: &[Range<usize>]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { set_backing(&mut self.engine.driver()?, pages, None) }
    }

    /// Puts the device's memory behind each page of a sleeping tag, and leaves the tag frozen. `restore` gets each
    /// batch's addresses that are in use, and queues the copies to them. `wait` waits for those copies.
    ///
    /// After an error the tag is asleep, unless the wait has failed. Then it is frozen.
    pub(crate) fn refill(
        &self,
        restore: impl Fn(&[Range<usize>]) -> Result<()>,
        wait: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let refill = |driver: &mut Driver<B>, pages: &[Range<usize>]| {
            let (in_use, mut done, mut rest) = (self.in_use()?, 0, pages);
            while done < usize::MAX {
                let count =
                    rest.partition_point(|page| page.start < rest[0].start + WAKE_BATCH_BYTES);
                let batch = rest.split_off(..count).unwrap_or_default();
                // SAFETY: no work can use a page that has no memory.
                unsafe { set_backing(driver, batch, Some(Backing::Device)) }?;
                let part = done..rest.first().map_or(usize::MAX, |next| next.start);
                done = part.end;
                let runs = in_use
                    .overlapping(&part)
                    .map(|run| run.start.max(part.start)..run.end.min(part.end));
                restore(&runs.collect::<Vec<_>>())?;
            }
            Ok(())
        };
        self.with_room_for(
            |_, backing| backing.is_none(),
            |driver, pages| {
                self.write_phase(&mut *driver.state()?, Phase::Frozen);
                let Err(error) = refill(driver, pages) else { return Ok(()) };
                wait()?;
                self.write_phase(&mut *driver.state()?, Phase::Asleep);
                let filled: Vec<_> = pages
                    .iter()
                    .filter(|page| driver.mapper.backing_at(page.start).is_some())
                    .cloned()
                    .collect();
                // SAFETY: the copies have run. The first error is the one to report.
                let _ = unsafe { set_backing(driver, &filled, None) };
                Err(error)
            },
        )
    }

    /// Moves all of the tag's pages to the host, or to the device. If there is no room for all, none moves.
    ///
    /// # Safety
    ///
    /// The tag is frozen, and no work uses its pages.
    pub(crate) unsafe fn move_to(&self, to_host: bool) -> Result<()> {
        if !to_host {
            // SAFETY: the caller's promise.
            let bring = |driver: &mut Driver<B>, pages: &[Range<usize>]| unsafe {
                set_backing(driver, pages, Some(Backing::Device))
            };
            self.with_room_for(|_, backing| backing != Some(Backing::Device), bring)?;
            return self.set_on_host(false);
        }
        let engine = self.engine;
        let is_wanted =
            |arena: &Arena<B>, backing| !arena.pool.is_fixed() && backing != Some(Backing::Host);
        let size = bytes_of(&self.pages(&mut engine.driver()?, is_wanted)?);
        if engine.ledger.host.check_free(size, Backing::Host).is_err() {
            trim::release_pages_of(
                engine,
                &engine.guard.with_waits(Some(true)),
                None,
                Arena::can_have_host_pages,
            )?;
            engine.ledger.host.check_free(size, Backing::Host)?;
        }
        let mut driver = engine.driver()?;
        let (pages, was_on_host) = (self.pages(&mut driver, is_wanted)?, self.are_on_host()?);
        // Only a host tag's arenas can have such pages, so the tag is one from before its first page moves.
        self.set_on_host(true)?;
        // SAFETY: the caller's promise.
        let moved = unsafe { set_backing(&mut driver, &pages, Some(Backing::Host)) };
        if moved.is_err()
            && self.pages(&mut driver, |_, backing| backing == Some(Backing::Host))?.is_empty()
        {
            self.set_on_host(was_on_host)?;
        }
        moved
    }

    /// Makes room on the device for the pages whose backing `is_wanted`, and calls `change` with them.
    fn with_room_for(
        &self,
        is_wanted: impl Fn(&Arena<B>, Option<Backing>) -> bool + Copy,
        change: impl Fn(&mut Driver<B>, &[Range<usize>]) -> Result<()>,
    ) -> Result<()> {
        let size = bytes_of(&self.pages(&mut self.engine.driver()?, is_wanted)?);
        let change = |driver: &mut Driver<B>| {
            let pages = self.pages(driver, is_wanted)?;
            change(driver, &pages)
        };
        if size == 0 {
            return change(&mut self.engine.driver()?);
        }
        let mut search = Search::new(self.engine, None, size);
        if search.with_room(size, change)?.is_some() {
            return Ok(());
        }
        Err(search.out_of_memory(size))
    }
}

/// Moves the spilled pages that are in use to the device, as far as there is room.
///
/// # Safety
///
/// The device was synchronised, and no work is queued on it during the call.
pub(crate) unsafe fn bring_home<B: AllocatorBackend + CopyBackend>(
    engine: &Engine<B>,
) -> Result<()> {
    trim::wait_for_frees(engine, &engine.guard.with_waits(Some(true)), None, |_| true)?;
    let is_spilled = |arena: &Arena<B>| {
        arena.live_host_bytes > 0
            && arena.pool.spills
            && !arena.is_on_host
            && arena.phase == Phase::Awake
    };
    let state = engine.state()?;
    let mut tags: Vec<_> = state
        .arenas
        .iter()
        .filter(|(_, arena)| is_spilled(arena))
        .filter_map(|(_, arena)| arena.pool.tag)
        .collect();
    drop(state);
    tags.sort_unstable();
    tags.dedup();
    let mut kept = Vec::new();
    for tag in tags {
        if let Some(reason) = engine.pages_of(tag).reason_to_keep_awake()? {
            say(format_args!("a tag's spilled blocks stay on the host: {reason}"));
            kept.push(tag);
        }
    }

    let mut driver = engine.driver()?;
    driver.release_idle(|state| {
        Idle::of_listed(state, |arena| arena.pool.spills && arena.phase != Phase::Frozen)
    })?;
    let device_limit = driver.ask_device_limit();
    let mut state = driver.state()?;
    state.headroom.device_limit = device_limit;
    let limit = engine.ledger.cap().min(state.headroom.hard_limit());
    let can_move = |arena: &Arena<B>| {
        is_spilled(arena) && arena.pool.tag.is_none_or(|tag| !kept.contains(&tag))
    };
    let arenas: Vec<_> =
        state.arenas.iter().filter(|(_, arena)| can_move(arena)).map(|(id, _)| id).collect();
    let mut pages =
        pages_of(&mut driver, &state, &arenas, |_, backing| backing == Some(Backing::Spill));
    drop(state);
    trim::release_down_to(&mut driver, limit.saturating_sub(bytes_of(&pages)))?;
    pages.truncate(
        limit.saturating_sub(engine.ledger.held_bytes()) / engine.table.page_bytes(SMALL),
    );

    // The device may have less room than it reports, so a batch that is refused is halved.
    let (mut rest, mut batch) = (&pages[..], pages.len());
    while batch > 0 && !rest.is_empty() {
        let (first, later) = rest.split_at(batch.min(rest.len()));
        // SAFETY: the caller's promise.
        match unsafe { set_backing(&mut driver, first, Some(Backing::Device)) } {
            Ok(()) => rest = later,
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory && !engine.has_a_displaced_page() =>
            {
                batch /= 2
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Gives `pages` the `backing`, and copies their bytes if they have memory before and after. Either all
/// of them have memory now, or none has. If there is no room for all, none changes.
///
/// # Safety
///
/// No work uses `pages` during the call.
pub(super) unsafe fn set_backing<B: AllocatorBackend + CopyBackend>(
    driver: &mut Driver<B>,
    pages: &[Range<usize>],
    backing: Option<Backing>,
) -> Result<()> {
    let Some(first) = pages.first() else { return Ok(()) };
    // An old alias would keep the old memory alive, and show its bytes.
    let mut state = driver.state()?;
    let (mut aliases, mut in_aliases) = (Vec::new(), HashMap::new());
    for page in pages {
        let in_use = state.place_in_an_alias(page.start);
        aliases.extend(state.aliases.forget_pages_but_in(in_use.map(|(alias, _)| alias), page));
        in_aliases.extend(in_use.map(|(_, address)| (page.start, address)));
    }
    drop(state);
    let unaliased = driver.vacate(aliases, &mut Vec::new());

    let Some(backing) = backing else {
        return unaliased.and(driver.call(|mapper| mapper.empty(pages)));
    };
    unaliased?;
    let wanted: Vec<Page> = pages.iter().map(|page| (page.clone(), backing)).collect();
    if driver.mapper.backing_at(first.start).is_none() {
        return driver
            .call(|mapper| mapper.fill(&wanted, Vec::new()))
            .map(drop)
            .map_err(|failure| failure.error);
    }
    // SAFETY: the caller's promise. Most of this call's time is copies, so it does not count as the driver's.
    let replaced = unsafe { driver.mapper.replace(&wanted, &in_aliases) };
    driver.engine.note_displaced_page(&driver.mapper);
    let mut state = driver.state()?;
    state.has_chores = true;
    for page in pages {
        let backing = driver.mapper.backing_at(page.start);
        let in_an_alias =
            state.place_in_an_alias(page.start).map(|(_, start)| start..start + page.len());
        for addresses in [page.clone()].into_iter().chain(in_an_alias) {
            match backing {
                Some(Backing::Device) => state.host_pages.remove(addresses),
                Some(_) => state.host_pages.insert(addresses),
                None => {}
            }
        }
    }
    count_live_host_bytes(&mut state);
    replaced
}

/// The pages of `arenas` whose backing `is_wanted`, in order of address.
fn pages_of<B: AllocatorBackend>(
    driver: &mut Driver<B>,
    state: &State<B>,
    arenas: &[ArenaId],
    is_wanted: impl Fn(&Arena<B>, Option<Backing>) -> bool,
) -> Vec<Range<usize>> {
    let mut pages = Vec::new();
    for arena in arenas.iter().map(|&id| &state.arenas[id]) {
        for heap in 0..HEAP_COUNT {
            for run in arena.pages[heap].iter() {
                let all = driver.mapper.pages_in(run.clone(), arena.table.page_bytes(heap));
                pages.extend(
                    all.into_iter()
                        .filter(|(_, backing)| is_wanted(arena, *backing))
                        .map(|(page, _)| page),
                );
            }
        }
    }
    pages.sort_unstable_by_key(|page| page.start);
    pages
}

fn count_live_host_bytes<B: AllocatorBackend>(state: &mut State<B>) {
    for id in state.arenas.iter().map(|(id, _)| id).collect::<Vec<_>>() {
        state.arenas[id].live_host_bytes = 0;
    }
    for live in state.blocks.live_blocks() {
        let bytes = state.bytes_on_host(live.start..live.start + live.len);
        state.arenas[ungroup(state.blocks.group_of(live.block)).0].live_host_bytes += bytes;
    }
}

pub(super) fn bytes_of(pages: &[Range<usize>]) -> usize {
    pages.iter().map(Range::len).sum()
}

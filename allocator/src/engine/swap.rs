//! What an allocator does for its neighbours, and for its own turns.

use std::cmp::Reverse;
use std::ops::Range;

use pageloom_hal::{CopyBackend, Result};

use super::arena::{Arena, Phase};
use super::backing::{bytes_of, set_backing};
use super::driver::Driver;
use super::idle::Idle;
use super::search::Search;
use super::state::State;
use super::{Engine, stats};
use crate::base::{AllocatorBackend, ResourceId, lock};
use crate::neighbours::{self, Figures, Member};
use crate::pages::Backing;
use crate::policy::HEAP_COUNT;

/// `swap_out` and `swap_in`, as pointers, since only a backend with `CopyBackend` has those functions.
pub(super) struct Swaps<B: AllocatorBackend> {
    out: fn(&Engine<B>, usize) -> Result<usize>,
    back: fn(&Engine<B>, usize) -> Result<usize>,
}

impl<B: AllocatorBackend> Engine<B> {
    pub(crate) fn join_the_neighbours(&self) {
        if self.settings.has_neighbours
            && let Some(device) = neighbours::join(&self.ledger.device, self.this.clone())
        {
            self.neighbours.get_or_init(|| device);
        }
    }

    fn tags_kept_awake(&self) -> Result<Vec<ResourceId>> {
        Ok(lock(&self.kept_awake)?
            .iter()
            .filter(|(_, reason)| reason.strong_count() > 0)
            .map(|(tag, _)| *tag)
            .collect())
    }

    /// Notes how much the next turn should find room for, before a neighbour takes any of it.
    fn remember_the_peak(&self) -> Result<()> {
        let mut state = self.state()?;
        match state.budget.take_recent_peak() {
            0 => {}
            peak => state.expected_bytes = peak.min(self.ledger.cap()),
        }
        Ok(())
    }
}

impl<B: AllocatorBackend + CopyBackend> Engine<B> {
    /// # Safety
    ///
    /// From the process's first turn on, work on this allocator's blocks is queued only within turns.
    pub(crate) unsafe fn allow_swaps(&self) {
        self.swaps.get_or_init(|| Swaps { out: swap_out, back: swap_in });
    }
}

impl<B: AllocatorBackend> Member for Engine<B> {
    fn figures(&self) -> Result<Figures> {
        let (kept_awake, idle, held) =
            (self.tags_kept_awake()?, stats::idle_bytes(self)?, self.ledger.held_bytes());
        let (state, mut figures) = (self.state()?, Figures { idle, ..Figures::default() });
        for (id, arena) in state.arenas.iter() {
            figures.host += arena.live_host_bytes;
            figures.swapped += swapped_bytes(&state, arena);
            if self.swaps.get().is_some() && can_swap_out(arena, &kept_awake) {
                let idle = if arena.shares_its_pages() {
                    Idle::of(&state, [id].into_iter()).bytes()
                } else {
                    0
                };
                figures.movable += stats::device_page_bytes(&state, arena) - idle;
            }
        }
        let claimed =
            figures.swapped.saturating_sub(idle).max(state.expected_bytes.saturating_sub(held));
        Ok(Figures { live: state.stats.live_bytes, claimed, ..figures })
    }

    fn free_bytes(&self) -> usize {
        self.ledger
            .ask_device_limit()
            .saturating_sub(self.ledger.held_bytes() + self.settings.headroom_bytes)
    }

    fn spare_bytes(&self) -> usize {
        self.settings.soft_headroom_bytes.saturating_sub(self.settings.headroom_bytes)
    }

    fn release_idle(&self, bytes: usize) -> Result<usize> {
        self.remember_the_peak()?;
        let released =
            self.trim_to(&self.guard, None, self.ledger.held_bytes().saturating_sub(bytes));
        self.flush_importers();
        released
    }

    fn swap_out(&self, bytes: usize) -> Result<usize> {
        self.swaps.get().map_or(Ok(0), |swaps| (swaps.out)(self, bytes))
    }

    fn swap_in(&self, bytes: usize) -> Result<usize> {
        self.swaps.get().map_or(Ok(0), |swaps| (swaps.back)(self, bytes))
    }

    fn forget_the_claim(&self) {
        if let Ok(mut state) = self.state() {
            state.expected_bytes = 0;
        }
    }
}

/// A fixed pool stays, since its graphs use its cached aliases. So does an arena whose physical pages another process or
/// a network card uses.
fn can_swap_out<B: AllocatorBackend>(arena: &Arena<B>, kept_awake: &[ResourceId]) -> bool {
    let is_ordinary = !(arena.pool.is_fixed() || arena.is_single_use || arena.is_on_host)
        && arena.phase == Phase::Awake;
    let is_held = arena.import_count > 0 || !arena.sent.is_empty();
    is_ordinary && !is_held && arena.pool.tag.is_none_or(|tag| !kept_awake.contains(&tag))
}

fn can_swap_in<B: AllocatorBackend>(arena: &Arena<B>) -> bool {
    arena.is_swapped && !arena.is_on_host && arena.phase == Phase::Awake
}

fn swapped_bytes<B: AllocatorBackend>(state: &State<B>, arena: &Arena<B>) -> usize {
    if can_swap_in(arena) {
        arena.page_bytes.iter().sum::<usize>() - stats::device_page_bytes(state, arena)
    } else {
        0
    }
}

/// The process is between two turns, and stays so during the call.
fn swap_out<B: AllocatorBackend + CopyBackend>(engine: &Engine<B>, bytes: usize) -> Result<usize> {
    engine.remember_the_peak()?;
    engine.flush_importers();
    engine.synchronize()?;
    engine.poll()?;
    let (mut driver, before) = (engine.driver()?, engine.ledger.held_bytes());
    driver.release_idle(|state| {
        Idle::of_listed(state, |arena| arena.shares_its_pages() || arena.discards_its_pages())
    })?;
    let wanted = bytes.saturating_sub(before.saturating_sub(engine.ledger.held_bytes()));
    let kept_awake = engine.tags_kept_awake()?;
    let pages = choose_pages(&mut *driver.state()?, wanted, &kept_awake);
    engine.ledger.host.check_free(bytes_of(&pages), Backing::Swap)?;
    // SAFETY: the device was synchronised, and the promise of `allow_swaps` keeps new work off the pages.
    unsafe { set_backing(&mut driver, &pages, Some(Backing::Swap)) }?;
    drop(driver);
    engine.flush_importers();
    Ok(before.saturating_sub(engine.ledger.held_bytes()))
}

/// Chooses device pages of at least `bytes`, if there are that many, and marks their arenas. Large pages come first,
/// since they take the fewest driver calls.
fn choose_pages<B: AllocatorBackend>(
    state: &mut State<B>,
    mut bytes: usize,
    kept_awake: &[ResourceId],
) -> Vec<Range<usize>> {
    let (mut runs, mut pages) = (Vec::new(), Vec::new());
    for (id, arena) in state
        .arenas
        .iter()
        .filter(|(_, arena)| arena.pin_count == 0 && can_swap_out(arena, kept_awake))
    {
        for heap in 0..HEAP_COUNT {
            let on_the_device = arena.pages[heap].iter().flat_map(|run| state.host_pages.gaps(run));
            runs.extend(on_the_device.map(|run| (arena.table.page_bytes(heap), id, run)));
        }
    }
    runs.sort_by_key(|&(size, ..)| Reverse(size));
    for (size, id, run) in runs {
        for start in run.step_by(size).take(bytes.div_ceil(size)) {
            pages.push(start..start + size);
            bytes = bytes.saturating_sub(size);
            state.arenas[id].is_swapped = true;
        }
    }
    pages
}

/// The process is about to begin a turn.
fn swap_in<B: AllocatorBackend + CopyBackend>(engine: &Engine<B>, bytes: usize) -> Result<usize> {
    if !engine.state()?.arenas.iter().any(|(_, arena)| arena.is_swapped) {
        return Ok(0);
    }
    // Work that was queued between the turns may be reading the host's pages.
    engine.synchronize()?;
    engine.poll()?;
    let size = bytes_of(&swapped_pages(&mut engine.driver()?, bytes)?);
    let mut brought = 0;
    if size > 0 {
        // The search may wait without the driver lock, so the pages are listed again once there is room.
        let bring = |driver: &mut Driver<B>| {
            let pages = swapped_pages(driver, bytes)?;
            // SAFETY: as in `swap_out`.
            unsafe { set_backing(driver, &pages, Some(Backing::Device)) }?;
            Ok(bytes_of(&pages))
        };
        let mut search = Search::new(engine, None, size);
        brought = search.with_room(size, bring)?.ok_or_else(|| search.out_of_memory(size))?;
    }
    unmark_arenas_with_no_swapped_page(&mut *engine.driver()?.state()?);
    Ok(brought)
}

/// The first swapped pages that can come back, up to `bytes` in all.
fn swapped_pages<B: AllocatorBackend>(
    driver: &mut Driver<B>,
    mut bytes: usize,
) -> Result<Vec<Range<usize>>> {
    driver.sweep()?;
    let (state, mut pages) = (driver.state()?, Vec::new());
    for (_, arena) in state.arenas.iter().filter(|(_, arena)| can_swap_in(arena)) {
        for heap in 0..HEAP_COUNT {
            let size = arena.table.page_bytes(heap);
            for on_host in arena.pages[heap].intersection(&state.host_pages) {
                for (page, backing) in driver.mapper.pages_in(on_host, size) {
                    if backing != Some(Backing::Swap) {
                        continue;
                    }
                    if page.len() > bytes {
                        return Ok(pages);
                    }
                    bytes -= page.len();
                    pages.push(page);
                }
            }
        }
    }
    Ok(pages)
}

fn unmark_arenas_with_no_swapped_page<B: AllocatorBackend>(state: &mut State<B>) {
    let mut unmarked = Vec::new();
    for (id, arena) in state.arenas.iter().filter(|(_, arena)| arena.is_swapped) {
        let all_bytes = arena.page_bytes.iter().sum();
        if arena.is_on_host || stats::device_page_bytes(state, arena) == all_bytes {
            unmarked.push(id);
        }
    }
    for id in unmarked {
        state.arenas[id].is_swapped = false;
    }
}

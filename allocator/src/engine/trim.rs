//! Gives idle memory back to the driver or the upstream.

use pageloom_hal::{Result, Stream};

use super::arena::{Arena, Phase};
use super::idle::Idle;
use super::own_memory::{Freed, OwnMemory};
use super::{Engine, chunks};
use crate::base::AllocatorBackend;
use crate::policy::{Ask, Readiness, plan_release};
use crate::stream::{CaptureGuard, SyncPoint};

/// Gives back all that is idle or freed, after the waits that `guard` permits. Returns its bytes.
pub(super) fn trim<B: AllocatorBackend>(engine: &Engine<B>, guard: &CaptureGuard) -> Result<usize> {
    let own = OwnMemory { engine, guard: guard.clone() };
    engine.flush_importers();
    // A value frees its memory only when it is dropped, so values go first.
    own.drain(Freed::is_a_value)?;
    let deferred = own.deferred_bytes(|_| true);
    own.drain(|_| true)?;
    let released =
        deferred.saturating_sub(own.deferred_bytes(|_| true)) + release_pages(engine, guard, None)?;
    engine.flush_importers();
    // Releasing a swap page unmaps that page, so the release needs the permit that `_driver` holds.
    if let Some(_driver) = engine.driver_to_unmap(guard)? {
        engine.ledger.host.release_spare_swap_pages();
    }
    let mut state = engine.state()?;
    state.budget.reset();
    state.headroom.reset();
    Ok(released)
}

/// Gives back idle pages until at most `most` bytes are held, after the waits that `guard` permits. Returns their
/// bytes. `idle_stream` has no work, so a wait for a fence on that stream is permitted in any case.
pub(super) fn trim_to<B: AllocatorBackend>(
    engine: &Engine<B>,
    guard: &CaptureGuard,
    idle_stream: Option<&Stream<B>>,
    most: usize,
) -> Result<usize> {
    let before = engine.ledger.held_bytes();
    if before <= most {
        return Ok(0);
    }
    wait_for_frees(engine, guard, idle_stream, |_| true)?;
    if let Some(stream) = idle_stream {
        stream.synchronize().and_then(|()| engine.poll())?;
    }
    if engine.upstream.is_some() {
        return chunks::release_idle(engine, guard, true);
    }
    if let Some(mut driver) = engine.driver_to_unmap(guard)? {
        release_down_to(&mut driver, most)?;
    }
    Ok(before.saturating_sub(engine.ledger.held_bytes()))
}

/// Gives back the idle pages and chunks, after the waits that `guard` permits. Returns their bytes.
/// `callers_stream` is the stream of the request that asks for this.
pub(super) fn release_pages<B: AllocatorBackend>(
    engine: &Engine<B>,
    guard: &CaptureGuard,
    callers_stream: Option<&Stream<B>>,
) -> Result<usize> {
    wait_for_frees(engine, guard, callers_stream, |_| true)?;
    Ok(release_unused_pages(engine, guard)? + chunks::release_idle(engine, guard, true)?)
}

/// Gives back the idle pages, aliases and segments that no work uses, if `guard` permits their unmaps. Returns the
/// bytes of the device's pages.
pub(super) fn release_unused_pages<B: AllocatorBackend>(
    engine: &Engine<B>,
    guard: &CaptureGuard,
) -> Result<usize> {
    if engine.upstream.is_some() {
        return Ok(0);
    }
    let Some(mut driver) = engine.driver_to_unmap(guard)? else { return Ok(0) };
    let before = engine.ledger.released_page_bytes();
    driver.mapper.retry_stuck();
    let released =
        driver.release_idle(|state| Idle::of_listed(state, |arena| arena.phase != Phase::Frozen));
    let result = released.and(driver.evict_aliases(0).map(drop));
    // With guards the segments stay, or the driver would hand the same addresses out again.
    if !engine.settings.guard {
        driver.free_vacant_segments()?;
    }
    let bytes = engine.ledger.released_page_bytes() - before;
    drop(driver);
    // This drops the arenas that have lost their last page, and so their streams.
    result.and(engine.poll()).map(|()| bytes as usize)
}

/// Gives back the idle pages of the `wanted` arenas, after the waits that `guard` permits.
pub(super) fn release_pages_of<B: AllocatorBackend>(
    engine: &Engine<B>,
    guard: &CaptureGuard,
    callers_stream: Option<&Stream<B>>,
    wanted: impl Fn(&Arena<B>) -> bool,
) -> Result<()> {
    let is_wanted = |arena: &Arena<B>| wanted(arena) && arena.phase != Phase::Frozen;
    wait_for_frees(engine, guard, callers_stream, is_wanted)?;
    let Some(mut driver) = engine.driver_to_unmap(guard)? else { return Ok(()) };
    driver.release_idle(|state| Idle::of_listed(state, is_wanted))
}

/// Releases idle pages that no work uses, until at most `most` bytes are held. It waits for nothing.
/// If that is not enough, it returns a sync point after which more pages can go.
pub(super) fn release_down_to<B: AllocatorBackend>(
    driver: &mut super::Driver<B>,
    most: usize,
) -> Result<Option<SyncPoint<B>>> {
    driver.sweep()?;
    let (engine, mut state) = (driver.engine, driver.state()?);
    let idle = Idle::of_listed(&state, Arena::shares_its_pages);
    let ask = Ask::for_room(&engine.table, 0, engine.ledger.held_bytes(), most, usize::MAX);
    let plan = plan_release(&ask, &idle.runs).unwrap_or_default();
    let busy = idle
        .runs
        .iter()
        .filter(|run| run.to_unmap != Readiness::Now)
        .max_by_key(|run| run.range.len());
    let point = busy.and_then(|run| idle.point_of(&state, run).cloned());
    let claims = idle.claim(&mut state, &plan.release);
    drop(state);
    driver.release(claims)?;
    Ok(point.filter(|_| engine.ledger.held_bytes() > most))
}

/// Waits, as far as `guard` permits, until no work uses the deferred blocks and the idle pages of the
/// `wanted` arenas.
pub(super) fn wait_for_frees<B: AllocatorBackend>(
    engine: &Engine<B>,
    guard: &CaptureGuard,
    callers_stream: Option<&Stream<B>>,
    wanted: impl Fn(&Arena<B>) -> bool,
) -> Result<()> {
    engine.refresh(callers_stream)?;
    let (state, mut points) = (engine.state()?, Vec::new());
    for of_a_block in state.deferred.points(|freed| wanted(state.arena_of(freed.block))) {
        points.extend_from_slice(of_a_block);
    }
    for arena in
        state.arenas.listed().iter().map(|&id| &state.arenas[id]).filter(|arena| wanted(arena))
    {
        points.extend(arena.timeline.last_point().cloned());
    }
    drop(state);
    SyncPoint::wait_for_all(&points, guard)?;
    engine.poll()
}

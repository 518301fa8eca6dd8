//! The rare work that comes before a request or after a free.

use pageloom_hal::{Result, Stream};

use super::{Engine, notices, trim};
use crate::base::AllocatorBackend;

/// Does what `State::has_chores` was set for, before a request of `len` bytes.
pub(super) fn before_a_request<B: AllocatorBackend>(
    engine: &Engine<B>,
    stream: &Stream<B>,
    len: usize,
) -> Result<()> {
    if !engine.state()?.has_chores {
        return Ok(());
    }
    engine.restore_a_displaced_page()?;
    notices::watch_spilled_blocks(engine, len)?;
    let awaited = engine.state()?.headroom.awaited.clone();
    if let Some(point) = awaited {
        engine.guard.poll()?;
        if point.is_complete()? {
            warn_of_a_failure(engine, free_the_soft_headroom(engine, Some(stream)));
        }
    }
    let mut state = engine.state()?;
    state.has_chores = state.spill_watch.is_on()
        || state.headroom.awaited.is_some()
        || engine.is_over_the_cap()
        || engine.has_a_displaced_page();
    Ok(())
}

/// Releases the pages of a guarded block that has just been freed, or frees the soft headroom.
#[cold]
pub(super) fn after_a_free<B: AllocatorBackend>(engine: &Engine<B>) {
    let result = match engine.settings.guard {
        true => trim::release_pages(engine, &engine.guard, None).map(drop),
        false => free_the_soft_headroom(engine, None),
    };
    warn_of_a_failure(engine, result);
}

/// Releases idle pages that no work uses, until the soft headroom is free. It waits for nothing.
fn free_the_soft_headroom<B: AllocatorBackend>(
    engine: &Engine<B>,
    callers_stream: Option<&Stream<B>>,
) -> Result<()> {
    engine.refresh(callers_stream)?;
    let mut driver = engine.driver()?;
    let (device_limit, before) = (driver.ask_device_limit(), engine.ledger.held_bytes());
    let soft_limit = {
        let mut state = driver.state()?;
        state.headroom.device_limit = device_limit;
        state.headroom.soft_limit()
    };
    let awaited = trim::release_down_to(&mut driver, soft_limit);
    let mut state = driver.state()?;
    state.headroom.note_look(before, engine.ledger.held_bytes(), awaited.clone().unwrap_or(None));
    state.has_chores |= state.headroom.awaited.is_some();
    awaited.map(drop)
}

/// The caller's own request or free does not depend on these pages.
fn warn_of_a_failure<B: AllocatorBackend>(engine: &Engine<B>, result: Result<()>) {
    if let Err(error) = result
        && engine.ledger.device.process().check().is_ok()
    {
        tracing::warn!(%error, "idle pages were not given back");
    }
}

//! What an allocator tells of itself.

use std::collections::BTreeMap;
use std::ops::Range;

use pageloom_hal::{Address, Result};
use rangemap::RangeSet;

use super::Engine;
use super::arena::{Arena, Phase};
use super::idle::Idle;
use super::state::State;
use crate::base::{AllocatorBackend, Chunking, Extent, PoolUsage, Stats};
use crate::policy::{HEAP_COUNT, SMALL};

pub(crate) fn stats<B: AllocatorBackend>(engine: &Engine<B>) -> Result<Stats> {
    let own_deferred = engine.own_memory().deferred_bytes(|_| true);
    let state = engine.state()?;
    let mut stats = engine.ledger.add_to(state.stats);
    for (_, arena) in state.arenas.iter() {
        stats.live_host_bytes += arena.live_host_bytes;
        stats.sleeping_bytes += sleeping_bytes(arena);
        stats.spilled_bytes += spilled_bytes_of(arena);
        if has_small_pages(arena) && !arena.is_on_host && arena.phase != Phase::Asleep {
            stats.held_small_bytes += arena.page_bytes[SMALL];
        }
    }
    stats.held_small_bytes = stats.held_small_bytes.min(stats.held_bytes);
    stats.deferred_bytes += own_deferred;
    stats.reserved_bytes =
        state.space.segments().map(|usable| usable.len() + engine.settings.granule).sum();
    stats.spare_mapping_count = state.aliases.mapping_count();
    stats.driver_nanoseconds = engine.driver_time.nanoseconds();
    Ok(stats)
}

pub(crate) fn reset_peaks<B: AllocatorBackend>(engine: &Engine<B>) -> Result<()> {
    let mut state = engine.state()?;
    state.stats.peak_live_bytes = state.stats.live_bytes;
    state.stats.peak_spilled_bytes = spilled_bytes(&state);
    engine.ledger.reset_peak();
    Ok(())
}

pub(crate) fn usage<B: AllocatorBackend>(engine: &Engine<B>) -> Result<Vec<PoolUsage>> {
    let (state, mut all) = (engine.state()?, BTreeMap::new());
    for (_, arena) in state.arenas.iter() {
        let usage = all.entry(arena.pool.id).or_insert(PoolUsage {
            pool: arena.pool.id,
            tag: arena.pool.tag,
            is_fixed: arena.pool.is_fixed(),
            live_bytes: 0,
            held_bytes: 0,
            sleeping_bytes: 0,
            live_host_bytes: 0,
        });
        usage.live_bytes += arena.live_bytes;
        usage.live_host_bytes += arena.live_host_bytes;
        usage.sleeping_bytes += sleeping_bytes(arena);
        if arena.phase != Phase::Asleep {
            usage.held_bytes += device_page_bytes(&state, arena);
        }
    }
    Ok(all.into_values().collect())
}

pub(crate) fn layout<B: AllocatorBackend>(engine: &Engine<B>) -> Result<Vec<Extent<B>>> {
    // Under the driver lock, the records have each page that is mapped.
    let state = engine.driver()?.state()?;
    let mut blocks: Vec<_> =
        state.blocks.live_blocks().map(|live| (Address(live.start as u64), live.len)).collect();
    blocks.sort_unstable();
    let extent = |range: Range<usize>, arena: &Arena<B>, is_for_small_blocks| {
        let index_of = |address| blocks.partition_point(|(start, _)| start.0 < address as u64);
        Extent {
            address: Address(range.start as u64),
            size: range.len(),
            pool: arena.pool.id,
            stream: arena.stream.clone(),
            is_for_small_blocks,
            blocks: blocks[index_of(range.start)..index_of(range.end)].to_vec(),
        }
    };
    // A page that a block uses through an alias is shown there, and not at its home.
    let (mut extents, mut in_aliases) = (Vec::new(), RangeSet::new());
    for (address, alias) in state.aliases.iter().filter(|(_, alias)| !alias.homes.is_empty()) {
        let homes = alias.homes.iter().map(|&home| state.blocks.range_of(home));
        let size: usize = homes.clone().map(|home| home.len()).sum();
        in_aliases.extend(homes);
        extents.push(extent(address..address + size, state.arena_of(alias.homes[0]), false));
    }
    // PyTorch's users expect each chunk to be a segment of its own.
    let shows_chunks =
        matches!(engine.settings.chunks, Some(Chunking::ByRequest | Chunking::Unsplit));
    for (_, arena) in state.arenas.iter() {
        for heap in 0..HEAP_COUNT {
            let is_small = heap == SMALL && has_small_pages(arena);
            for run in arena.pages[heap].iter().flat_map(|run| in_aliases.gaps(run)) {
                let mut start = run.start;
                for (&next, _) in
                    state.chunks.range(run.start + 1..run.end).filter(|_| shows_chunks)
                {
                    extents.push(extent(start..next, arena, is_small));
                    start = next;
                }
                extents.push(extent(start..run.end, arena, is_small));
            }
        }
    }
    extents.sort_by_key(|extent| extent.address);
    Ok(extents)
}

/// The part of the live bytes that needs the device's memory now.
pub(super) fn live_on_device<B: AllocatorBackend>(state: &State<B>) -> usize {
    let elsewhere =
        state.arenas.iter().map(|(_, arena)| arena.live_host_bytes + sleeping_bytes(arena));
    state.stats.live_bytes - elsewhere.sum::<usize>()
}

pub(super) fn spilled_bytes<B: AllocatorBackend>(state: &State<B>) -> usize {
    state.arenas.iter().map(|(_, arena)| spilled_bytes_of(arena)).sum()
}

/// The bytes of the arena's pages that are not on the host.
pub(super) fn device_page_bytes<B: AllocatorBackend>(state: &State<B>, arena: &Arena<B>) -> usize {
    let mut bytes = arena.page_bytes.iter().sum();
    if arena.can_have_host_pages() {
        for run in arena.pages.iter().flat_map(RangeSet::iter) {
            bytes -= state.bytes_on_host(run.clone());
        }
    }
    bytes
}

fn sleeping_bytes<B: AllocatorBackend>(arena: &Arena<B>) -> usize {
    if arena.phase == Phase::Asleep { arena.live_bytes - arena.live_host_bytes } else { 0 }
}

fn spilled_bytes_of<B: AllocatorBackend>(arena: &Arena<B>) -> usize {
    if arena.is_on_host || !arena.pool.spills { 0 } else { arena.live_host_bytes }
}

/// A single-use arena keeps all of its pages in the heap `SMALL`, whatever the size of their blocks.
fn has_small_pages<B: AllocatorBackend>(arena: &Arena<B>) -> bool {
    !arena.is_single_use
}

/// The bytes of the device's pages that have no block, and that a trim would release.
pub(crate) fn idle_bytes<B: AllocatorBackend>(engine: &Engine<B>) -> Result<usize> {
    let mut state = engine.state()?;
    state.reclaim_deferred()?;
    Ok(Idle::of_listed(&state, Arena::shares_its_pages).bytes())
}

//! A pool whose memory is chunks: large blocks of an upstream, in the place of the driver's pages.
//!
//! A chunk cannot be remapped, but its free blocks pass between streams as idle pages do. It goes back
//! to the upstream once all of it is idle.

use std::ops::Range;
use std::sync::{Arc, Weak};

use pageloom_hal::{Address, Error, ErrorKind, Result};

use super::Engine;
use super::arena::{Arena, ArenaId};
use super::idle::Idle;
use super::miss::Miss;
use super::search::{Locks, Search};
use super::state::{Placed, State};
use crate::base::{AllocatorBackend, Chunking, PoolId, PoolKind, Request, UNIT, without_spill};
use crate::owners::{self, Holder};
use crate::policy::{Heap, MEDIUM, Readiness, Run};
use crate::stream::{CaptureGuard, Receipt, Wait};

const MIB: usize = 1 << 20;
/// A growing pool's chunks are multiples of this.
pub(crate) const CHUNK_UNIT: usize = 4096;

/// A block of the upstream's, which gets it back at the drop.
pub(super) struct Chunk<B: AllocatorBackend> {
    upstream: Arc<Receipt<B>>,
    pub range: Range<usize>,
    /// Its layer among the owners of addresses.
    depth: usize,
    /// The allocator that has the chunk as a block, if a free by address could have found it there.
    holder: Option<Weak<dyn Holder>>,
}

impl<B: AllocatorBackend> Chunk<B> {
    /// A chunk of `most` bytes or, if the upstream has no room for that, of `least`. Any stream can
    /// use it at once.
    fn new(upstream: &Arc<Receipt<B>>, (least, most): (usize, usize)) -> Result<Self> {
        let allocate = |len| {
            // A chunk on host pages would serve later requests that the device has room for.
            let Address(start) =
                without_spill(|| upstream.resource.allocate_raw(len, UNIT, &upstream.stream))?;
            Ok::<_, Error>(start as usize..start as usize + len)
        };
        let range = match allocate(most) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && least < most => allocate(least),
            result => result,
        }?;
        let (mut depth, mut holder) = (0, None);
        if let Some(found) = owners::locate(range.start) {
            depth = found.depth + 1;
            // The pool's first block has the chunk's address, and the free of that block must not find the chunk.
            holder = found.holder.filter(|holder| holder.set_raw(range.start, false));
        }
        let holder = holder.as_ref().map(Arc::downgrade);
        let chunk = Self { upstream: Arc::clone(upstream), range, depth, holder };
        upstream.stream.synchronize().map(|()| chunk)
    }

    fn add_to(self, engine: &Engine<B>, state: &mut State<B>, arena: ArenaId, heap: Heap) {
        owners::add_range(self.depth, self.range.clone(), engine.this.clone());
        let block = state.add_pages(arena, heap, self.range.clone(), true);
        state.make_free(block, 0);
        state.chunks.insert(self.range.start, self);
    }
}

impl<B: AllocatorBackend> Drop for Chunk<B> {
    fn drop(&mut self) {
        if self.upstream.stream.device().process().check().is_err() {
            return;
        }
        owners::remove_range(self.depth, self.range.clone());
        if let Some(holder) = self.holder.as_ref().and_then(Weak::upgrade) {
            holder.set_raw(self.range.start, true);
        }
        self.upstream.free(Address(self.range.start as u64), self.range.len(), &[]);
    }
}

/// The least and the best size of a new chunk for `request`, if the pool has chunks and one fits `limit`.
pub(super) fn sizes_for<B: AllocatorBackend>(
    engine: &Engine<B>,
    request: Request,
    limit: usize,
) -> Option<(usize, usize)> {
    let (size, held, granule) =
        (request.padded(), engine.ledger.held_bytes(), engine.settings.granule);
    let room = limit.saturating_sub(held);
    let (least, most) = match engine.settings.chunks? {
        Chunking::Growing => {
            let least = size.next_multiple_of(granule);
            (least, least.max(held / 8).next_multiple_of(2 * MIB).min(room - room % granule))
        }
        // These are the sizes of the segments that PyTorch's own allocator gets.
        Chunking::ByRequest | Chunking::Unsplit if (MIB + 1..10 * MIB).contains(&size) => {
            (20 * MIB, 20 * MIB)
        }
        Chunking::ByRequest | Chunking::Unsplit => {
            (size.next_multiple_of(2 * MIB), size.next_multiple_of(2 * MIB))
        }
    };
    (least <= room).then_some((least, most))
}

/// Serves the miss from a new chunk, unless the upstream has no room.
pub(super) fn grow<B: AllocatorBackend>(
    miss: &Miss<B>,
    search: &mut Search<B>,
    locks: Locks<B>,
    sizes @ (least, most): (usize, usize),
) -> Result<Option<Placed>> {
    let (engine, held) = (miss.engine, miss.engine.ledger.held_bytes());
    engine.ledger.charge(most)?;
    let _transit = engine.transit.begin();
    // The upstream may be a user's code, which may call this pool.
    drop(locks);
    let chunk = match obtain(engine, sizes) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            // Another thread may have added a chunk meanwhile, or given one back.
            search.note_refusal(error, held.max(engine.ledger.held_bytes()) + least);
            return Ok(None);
        }
        result => result?,
    };
    let mut state = engine.state()?;
    let arena = state.arena_even_if_asleep(miss.pool, miss.stream);
    let heap = engine.table.heap_for(miss.request.padded());
    chunk.add_to(engine, &mut state, arena, heap);
    Ok(state.fit(arena, heap, miss.request))
}

/// Gets a chunk of `bytes` before any request. It is idle, and any stream can take from it.
pub(super) fn add_the_first<B: AllocatorBackend>(engine: &Engine<B>, bytes: usize) -> Result<()> {
    engine.ledger.charge(bytes)?;
    let chunk = obtain(engine, (bytes, bytes))?;
    let mut state = engine.state()?;
    let arena = state.arena_even_if_asleep(PoolId::new(PoolKind::Ordinary), &chunk.upstream.stream);
    chunk.add_to(engine, &mut state, arena, MEDIUM);
    Ok(())
}

/// Asks the upstream for a chunk. The ledger was charged the larger of the `sizes`.
fn obtain<B: AllocatorBackend>(engine: &Engine<B>, sizes: (usize, usize)) -> Result<Chunk<B>> {
    let upstream = engine.upstream.as_ref().expect("a pool of chunks has an upstream");
    let chunk = Chunk::new(upstream, sizes);
    let size = chunk.as_ref().map_or(0, |chunk| chunk.range.len());
    engine.ledger.refund(sizes.1 - size);
    chunk.inspect(|_| engine.ledger.note_created(size))
}

/// Gives the upstream the chunks that are wholly idle and unused, and returns their bytes. With `drains`,
/// the upstream is then asked to give them back in turn.
pub(super) fn release_idle<B: AllocatorBackend>(
    engine: &Engine<B>,
    guard: &CaptureGuard,
    drains: bool,
) -> Result<usize> {
    let Some(upstream) = &engine.upstream else { return Ok(0) };
    // The upstream may hand them to the driver, whose free waits for the whole device.
    if guard.enter_to_wait(Wait::WholeDevice).is_none() {
        return Ok(0);
    }
    let driver = engine.driver()?;
    let mut state = driver.state()?;
    let (idle, mut chunks) = (Idle::of_listed(&state, Arena::shares_its_pages), Vec::new());
    for range in state.chunks.values().map(|chunk| chunk.range.clone()).collect::<Vec<_>>() {
        let index_of = |address| idle.runs.partition_point(|run| run.range.start < address);
        let runs: &[Run] = &idle.runs[index_of(range.start)..index_of(range.end)];
        let unused = runs.iter().filter(|run| run.to_unmap == Readiness::Now);
        if unused.map(|run| run.range.len()).sum::<usize>() == range.len() {
            for claim in idle.claim(&mut state, runs) {
                let block = claim.into_block(&mut state);
                state.remove_pages(block);
            }
            chunks.extend(state.chunks.remove(&range.start));
        }
    }
    if chunks.is_empty() {
        return Ok(0);
    }
    let (bytes, _transit) =
        (chunks.iter().map(|chunk| chunk.range.len()).sum(), engine.transit.begin());
    drop((state, driver, chunks));
    engine.ledger.refund(bytes);
    if drains {
        upstream.resource.drain()?;
    }
    engine.poll().map(|()| bytes)
}

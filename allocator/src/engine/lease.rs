//! What keeps a block in place while other processes may map it.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use pageloom_hal::Result;

use super::Engine;
use super::arena::{ArenaId, Phase, ungroup};
use crate::base::{AllocatorBackend, ResourceId};
use crate::stream::SyncPoint;

/// The leases of the live blocks, by address.
pub(super) type Leases<B> = HashMap<usize, Arc<Lease<B>>>;

/// While this lives, its block is not reused, whether it is live or freed. The allocator holds a
/// reference until the free.
pub(crate) struct Lease<B: AllocatorBackend> {
    /// Names the block to other processes.
    pub number: u64,
    pub address: usize,
    pub len: usize,
    /// Completes at the drop.
    end: SyncPoint<B>,
    /// The allocator that has the block's pages, and their arena there. For a block in a chunk, these are
    /// the chunk's.
    pub paged: Arc<Engine<B>>,
    arena: ArenaId,
    /// Never read: it keeps the block's own pool, and so its chunk.
    _pool: Arc<Engine<B>>,
}

impl<B: AllocatorBackend> Lease<B> {
    /// The lease of the live block of `pool` that starts at `address`, if there is one in pages of `paged`.
    pub(crate) fn of(
        pool: &Arc<Engine<B>>,
        address: usize,
        paged: &Arc<Engine<B>>,
    ) -> Option<Arc<Self>> {
        let arena = {
            let state = paged.state().ok()?;
            ungroup(state.blocks.group_of(state.blocks.live_block_around(address)?.block)).0
        };
        let mut state = pool.state().ok()?;
        let len = state.blocks.live_block_at(address, 0)?.len;
        let lease = state.leases.entry(address).or_insert_with(|| {
            let (number, end) =
                (ResourceId::unique().number(), SyncPoint::open(&pool.ledger.device));
            Arc::new(Self {
                number,
                address,
                len,
                end,
                paged: Arc::clone(paged),
                arena,
                _pool: Arc::clone(pool),
            })
        });
        Some(Arc::clone(lease))
    }

    pub(crate) fn is_on_host(&self) -> Result<bool> {
        Ok(self.paged.state()?.bytes_on_host(self.range()) > 0)
    }

    /// Gives up one reference, and returns the point that completes when the last one is gone.
    pub(super) fn into_end(self: Arc<Self>) -> SyncPoint<B> {
        self.end.clone()
    }

    fn range(&self) -> Range<usize> {
        self.address..self.address + self.len.max(1)
    }
}

impl<B: AllocatorBackend> Drop for Lease<B> {
    fn drop(&mut self) {
        self.end.complete();
    }
}

/// While this lives, a process maps the leased block, so its tag can neither sleep nor move.
pub(crate) struct Imported<B: AllocatorBackend>(Arc<Lease<B>>);

impl<B: AllocatorBackend> Imported<B> {
    /// It is `None` if the block is asleep.
    pub(crate) fn new(lease: Arc<Lease<B>>) -> Option<Self> {
        let mut state = lease.paged.state().ok()?;
        let arena =
            Some(&mut state.arenas[lease.arena]).filter(|arena| arena.phase == Phase::Awake)?;
        arena.import_count += 1;
        drop(state);
        Some(Self(lease))
    }
}

impl<B: AllocatorBackend> Drop for Imported<B> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.paged.state() {
            state.arenas[self.0.arena].import_count -= 1;
        }
    }
}

/// While this lives, a ticket of the leased block is on its way, so a sleep saves the block.
pub(crate) struct Sent<B: AllocatorBackend>(Arc<Lease<B>>, u64);

impl<B: AllocatorBackend> Sent<B> {
    pub(crate) fn new(lease: Arc<Lease<B>>) -> Self {
        let number = ResourceId::unique().number();
        if let Ok(mut state) = lease.paged.state() {
            state.arenas[lease.arena].sent.insert(number, lease.range());
        }
        Self(lease, number)
    }
}

impl<B: AllocatorBackend> Drop for Sent<B> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.paged.state() {
            state.arenas[self.0.arena].sent.remove(&self.1);
        }
    }
}

//! What keeps a block in place while other processes may map it.

use std::sync::Arc;

use super::Lane;
use crate::base::{AllocatorBackend, ResourceId};
use crate::order::StreamPoint;

/// While this lives, its block is not reused, freed or not. The lane has one until the free.
pub(crate) struct Lease<B: AllocatorBackend> {
    /// Names the block to other processes.
    pub number: u64,
    pub address: usize,
    pub len: usize,
    /// Passes at the drop.
    pub(super) end: StreamPoint<B>,
    /// The lane that has the block's pages. For a block that a pool has cut from a chunk, that is
    /// the chunk's.
    pub paged: Arc<Lane<B>>,
    /// Never read: it keeps the block's own lane, and so its chunk.
    _lane: Arc<Lane<B>>,
}

/// While this lives, a process maps the leased block, so its tag cannot sleep.
pub(crate) struct InUse<B: AllocatorBackend>(Arc<Lease<B>>);

impl<B: AllocatorBackend> Lane<B> {
    /// The lease of the live block that starts at `address`, if this lane has one there.
    pub(crate) fn lease(
        self: &Arc<Self>,
        address: usize,
        paged: Arc<Self>,
    ) -> Option<Arc<Lease<B>>> {
        let mut lane = self.lock().ok()?;
        let len = lane.blocks.find(address).filter(|(_, live)| live.start == address)?.1.len;
        let new = || {
            let (number, end) =
                (ResourceId::unique().number(), StreamPoint::open(self.stream.device()));
            Arc::new(Lease { number, address, len, end, paged, _lane: Arc::clone(self) })
        };
        Some(Arc::clone(lane.leases.entry(address).or_insert_with(new)))
    }
}

impl<B: AllocatorBackend> InUse<B> {
    /// It is `None` if the block is asleep.
    pub(crate) fn new(lease: Arc<Lease<B>>) -> Option<Self> {
        lease.paged.lock().ok().filter(|lane| !lane.is_asleep)?.import_count += 1;
        Some(Self(lease))
    }
}

impl<B: AllocatorBackend> Drop for InUse<B> {
    fn drop(&mut self) {
        self.0.paged.lock().into_iter().for_each(|mut lane| lane.import_count -= 1);
    }
}

impl<B: AllocatorBackend> Drop for Lease<B> {
    fn drop(&mut self) {
        self.end.pass();
    }
}

/// While this lives, a ticket of the leased block is on its way, so a sleep saves the block.
pub(crate) struct Sent<B: AllocatorBackend>(Arc<Lease<B>>, u64);

impl<B: AllocatorBackend> Sent<B> {
    pub(crate) fn new(lease: Arc<Lease<B>>) -> Self {
        let number = ResourceId::unique().number();
        if let Ok(mut lane) = lease.paged.lock() {
            lane.sent.insert(number, lease.address..lease.address + lease.len.max(1));
        }
        Self(lease, number)
    }
}

impl<B: AllocatorBackend> Drop for Sent<B> {
    fn drop(&mut self) {
        if let Ok(mut lane) = self.0.paged.lock() {
            lane.sent.remove(&self.1);
        }
    }
}

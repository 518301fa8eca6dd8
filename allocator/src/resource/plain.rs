//! The driver's ordinary allocations, freed in stream order.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, PoisonError};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Device, MemoryKind, PlainMemory, Result, Stream};

use super::{MemoryResource, ResourceId};
use crate::api::Allocator;
use crate::api::Users;
use crate::base::{
    AllocatorBackend, Mutex, Request, Settings, check_other_stream, lock, no_such_block,
};
use crate::engine::{Freed, Memory};
use crate::owners::{self, Owner};

/// What every driver aligns its allocations to.
const DRIVERS_ALIGNMENT: usize = 256;

/// Makes one ordinary driver allocation for each block. It needs no virtual memory. Clones share it.
///
/// Each driver call is slow, so put a [`PoolResource`](super::PoolResource) on this resource for speed.
///
/// A driver's free may wait for the whole device, so a free only defers the block. A later allocation or
/// [drain](MemoryResource::drain) releases the block, once its streams have finished with it.
pub struct PlainResource<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

struct Inner<B: AllocatorBackend> {
    id: ResourceId,
    /// Provides the cap, the statistics and the queue of deferred frees.
    allocator: Allocator<B>,
    live: Mutex<HashMap<Address, Record<B>>>,
}

type Record<B> = (PlainMemory<B>, Users<B>);

impl<B: AllocatorBackend> PlainResource<B> {
    /// Memory of `kind`, under no cap but the device's size.
    pub fn new(device: &Device<B>, kind: MemoryKind) -> Self {
        let settings = Settings { waits: Some(true), ..Settings::default_for(device, kind) };
        Self::under(&Allocator::assemble(device, settings, None))
    }

    /// Device memory that counts against the cap of `allocator`, whose idle pages are released to make room.
    ///
    /// If that allocator may not [wait](crate::AllocatorBuilder::waits), freed blocks are released only by a
    /// [drain](MemoryResource::drain) or by [`Allocator::synchronize`].
    pub fn under(allocator: &Allocator<B>) -> Self {
        let (id, allocator) = (ResourceId::unique(), allocator.clone());
        Self(Arc::new(Inner { id, allocator, live: Mutex::default() }))
    }

    /// Releases the freed blocks that no work uses, unless the driver's free could break a capture.
    fn free_ready(&self, stream: &Stream<B>) -> Result<()> {
        let Inner { id, allocator, .. } = &*self.0;
        if !stream.is_capturing()? {
            allocator.own_memory().release_complete(|freed| freed.owner == *id)?;
        }
        Ok(())
    }

    fn create(&self, size: usize) -> Result<PlainMemory<B>> {
        let create = || PlainMemory::new(self.device(), self.kind(), size);
        self.0.allocator.own_memory().create(size, |ledger| ledger.charged(size, create))
    }
}

impl<B: AllocatorBackend> Allocator<B> {
    /// The allocator of a device that has no virtual memory.
    pub(crate) fn over_plain_memory(device: &Device<B>, settings: Settings) -> Result<Self> {
        Self::over(Arc::new(PlainResource::new(device, MemoryKind::Device)), settings)
    }
}

// SAFETY: each block lies in an allocation of its own, which is kept until the block's streams have finished
// the work that was queued before the free.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for PlainResource<B> {
    fn id(&self) -> ResourceId {
        self.0.id
    }

    fn device(&self) -> &Device<B> {
        self.0.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        self.0.allocator.kind()
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        let (Inner { id, allocator, live }, request) =
            (&*self.0, Request::new(len, alignment, true)?);
        allocator.check_stream(stream)?;
        self.free_ready(stream)?;
        // Try without padding first. Drivers mostly align better than they promise, and old-style CUDA IPC
        // needs the block to start where its allocation does.
        let mut memory = self.create(request.size())?;
        if !memory.address().0.is_multiple_of(request.alignment as u64) {
            let unused = Freed { memory: Memory::Plain(memory), owner: *id, stream: None };
            allocator.own_memory().free(unused, Vec::new());
            self.free_ready(stream)?;
            memory = self.create(request.size() + request.alignment - DRIVERS_ALIGNMENT)?;
        }
        let address = Address(memory.address().0.next_multiple_of(request.alignment as u64));
        lock(live)?.insert(address, (memory, Users::new(stream)));
        owners::add_block(
            Owner::of_pool(*id, self.device(), self.kind()).at(address.0 as usize, len),
        );
        Ok(address)
    }

    unsafe fn deallocate_raw(
        &self,
        address: Address,
        _len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.device().process().check()?;
        check_other_stream(self.device(), stream)?;
        let block = lock(&self.0.live)?.remove(&address);
        let (memory, mut users) = block.ok_or_else(|| no_such_block(address))?;
        owners::remove_block(address);
        users.add(stream);
        users.free(vec![Memory::Plain(memory)], self.0.id, &self.0.allocator);
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        self.0.allocator.own_memory().asked().drain(|freed| freed.owner == self.0.id).map(drop)
    }
}

impl<B: AllocatorBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        let live = std::mem::take(self.live.get_mut().unwrap_or_else(PoisonError::into_inner));
        if !live.is_empty() {
            tracing::warn!("a resource was dropped before its raw blocks, which are leaked");
            std::mem::forget(live);
        }
    }
}

impl<B: AllocatorBackend> Clone for PlainResource<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for PlainResource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlainResource({} of {})", self.kind(), self.device())
    }
}

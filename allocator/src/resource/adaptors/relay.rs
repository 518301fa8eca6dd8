//! An adaptor's upstream, and the live blocks that were allocated through the adaptor.

use std::collections::HashMap;

use pageloom_hal::{Address, Result, Stream};

use crate::base::{AllocatorBackend, Mutex, MutexGuard, check_other_stream, lock, no_such_block};
use crate::resource::{MemoryResource, Resource, ResourceId};

/// Records each live block, so that the free of an unknown address fails before it can corrupt a count. The
/// upstream may be a user's code, and is called with no lock held.
pub(super) struct Relay<B: AllocatorBackend, T = ()> {
    pub id: ResourceId,
    pub upstream: Resource<B>,
    live: Mutex<HashMap<Address, Relayed<T>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Relayed<T> {
    pub len: usize,
    alignment: usize,
    /// The adaptor's own data about the block.
    pub note: T,
}

impl<B: AllocatorBackend, T: Clone> Relay<B, T> {
    pub(super) fn new(upstream: impl MemoryResource<B>) -> Self {
        Self { id: ResourceId::unique(), upstream: Resource::new(upstream), live: Mutex::default() }
    }

    /// Locks a part of the adaptor. This fails in a forked child, where a missing thread may hold the lock.
    pub(super) fn lock<'a, U>(&self, part: &'a Mutex<U>) -> Result<MutexGuard<'a, U>> {
        self.upstream.device().process().check()?;
        lock(part)
    }

    pub(super) fn live(&self) -> Result<MutexGuard<'_, HashMap<Address, Relayed<T>>>> {
        self.lock(&self.live)
    }

    /// `note` is called only if the upstream gives a block.
    pub(super) fn allocate(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
        note: impl FnOnce() -> Result<T>,
    ) -> Result<Address> {
        let address = self.upstream.allocate_raw(len, alignment, stream)?;
        let block = Relayed { len, alignment, note: note()? };
        self.live()?.insert(address, block);
        Ok(address)
    }

    /// Removes the record of a block that is about to be freed on `stream`. This comes before the upstream's
    /// free, since the upstream may give the address to another thread at once.
    pub(super) fn take(&self, address: Address, stream: &Stream<B>) -> Result<Relayed<T>> {
        check_other_stream(self.upstream.device(), stream)?;
        self.live()?.remove(&address).ok_or_else(|| no_such_block(address))
    }

    /// Frees a block from `take`. If the upstream refuses, the block is recorded as live again.
    ///
    /// # Safety
    ///
    /// The block is the caller's to free, and no work on it is queued afterwards.
    pub(super) unsafe fn free(
        &self,
        address: Address,
        block: &Relayed<T>,
        stream: &Stream<B>,
    ) -> Result<()> {
        // SAFETY: the upstream gave it for these arguments, and the caller promises the rest.
        let freed =
            unsafe { self.upstream.deallocate_raw(address, block.len, block.alignment, stream) };
        if freed.is_err() {
            self.live()?.insert(address, block.clone());
        }
        freed
    }

    /// Calls `take`, and then `free`.
    ///
    /// # Safety
    ///
    /// As for `free`.
    pub(super) unsafe fn deallocate(
        &self,
        address: Address,
        stream: &Stream<B>,
    ) -> Result<Relayed<T>> {
        let block = self.take(address, stream)?;
        // SAFETY: the caller's promise.
        unsafe { self.free(address, &block, stream) }.map(|()| block)
    }
}

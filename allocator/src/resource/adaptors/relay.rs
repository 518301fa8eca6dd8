//! An adaptor's upstream, and the blocks that it has passed on.

use std::collections::HashMap;

use pageloom_hal::{Address, Result, Stream};

use crate::base::{AllocatorBackend, Mutex, MutexGuard, check_other_stream, lock, no_such_block};
use crate::resource::{MemoryResource, Resource, ResourceId};

/// It knows its blocks, so a free of any other is refused before it can upset a count. The upstream
/// may be a user's code, and is called with no lock held.
pub(super) struct Relay<B: AllocatorBackend, T = ()> {
    pub id: ResourceId,
    pub upstream: Resource<B>,
    live: Mutex<HashMap<Address, Relayed<T>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Relayed<T> {
    pub len: usize,
    alignment: usize,
    /// What the adaptor keeps about it.
    pub note: T,
}

impl<B: AllocatorBackend, T: Clone> Relay<B, T> {
    pub(super) fn new(upstream: impl MemoryResource<B>) -> Self {
        Self { id: ResourceId::unique(), upstream: Resource::new(upstream), live: Mutex::default() }
    }

    /// Locks a part of the adaptor. In a forked child a thread that is not there may hold it.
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

    /// Forgets a block that is to be freed on `stream`. This comes first, because the upstream may
    /// give its address to another thread at once.
    pub(super) fn take(&self, address: Address, stream: &Stream<B>) -> Result<Relayed<T>> {
        check_other_stream(self.upstream.device(), stream)?;
        self.live()?.remove(&address).ok_or_else(|| no_such_block(address))
    }

    /// Frees a block from `take`. If the upstream refuses, it is live again.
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

    /// Both steps of a free.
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

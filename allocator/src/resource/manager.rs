//! Pools by their context, device and kind of memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::{PoisonError, RwLock};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Backend, BackendId, Device, Error, MemoryKind, Result};

use super::{MemoryResource, PlainResource, PoolResource, Resource};
use crate::api::Allocator;
use crate::base::{AllocatorBackend, PerProcess};

/// The key of a pool in a [`PoolManager`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PoolDescriptor {
    /// The context. Each adopted context is a backend of its own.
    pub backend: BackendId,
    /// The device's number in that backend.
    pub device: u32,
    /// Who can use the pool's blocks.
    pub kind: MemoryKind,
}

impl PoolDescriptor {
    /// Describes the pool of `kind` for `device`.
    pub fn new<B: Backend>(device: &Device<B>, kind: MemoryKind) -> Self {
        Self { backend: device.backend().id(), device: device.index(), kind }
    }
}

/// Has at most one pool for each [`PoolDescriptor`]. Threads can share it, and it can be a `static`.
/// In a forked child it starts empty.
pub struct PoolManager<B: AllocatorBackend = AnyBackend> {
    pools: PerProcess<RwLock<HashMap<PoolDescriptor, Resource<B>>>>,
}

impl<B: AllocatorBackend> PoolManager<B> {
    /// A manager with no pools.
    pub const fn new() -> Self {
        Self { pools: PerProcess::new() }
    }

    /// Adds `pool`, which can be any resource, for its own device and kind. Returns its descriptor.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the descriptor has a pool already, even a
    /// default one. The existing pool stays.
    pub fn add(&self, pool: impl MemoryResource<B>) -> Result<PoolDescriptor> {
        let pool = Resource::new(pool);
        let (device, kind) = (pool.device(), pool.kind());
        let descriptor = PoolDescriptor::new(device, kind);
        match self.insert(descriptor, &pool) {
            None => Ok(descriptor),
            Some(_) => Err(Error::invalid(format!("{device} has a pool of {kind} already"))),
        }
    }

    /// The pool for `descriptor`, if there is one yet.
    pub fn get(&self, descriptor: PoolDescriptor) -> Option<Resource<B>> {
        self.pools.get().read().unwrap_or_else(PoisonError::into_inner).get(&descriptor).cloned()
    }

    /// The pool of `kind` for `device`. If there is none, this adds a default: [`Allocator::shared`] for
    /// device memory, and a [`PoolResource`] over a [`PlainResource`] for other kinds.
    pub fn get_or_default(&self, device: &Device<B>, kind: MemoryKind) -> Result<Resource<B>> {
        let descriptor = PoolDescriptor::new(device, kind);
        if let Some(pool) = self.get(descriptor) {
            return Ok(pool);
        }
        // Threads that race here each make a pool. A new pool is empty, so discarding one costs little.
        let made = match kind {
            MemoryKind::Device => Resource::new(Allocator::shared(device)?),
            _ => Resource::new(PoolResource::new(PlainResource::new(device, kind))?),
        };
        Ok(self.insert(descriptor, &made).unwrap_or(made))
    }

    /// Inserts `pool`, or returns the pool that is there already. No resource is dropped under the lock.
    fn insert(&self, descriptor: PoolDescriptor, pool: &Resource<B>) -> Option<Resource<B>> {
        match self.pools.get().write().unwrap_or_else(PoisonError::into_inner).entry(descriptor) {
            Entry::Occupied(first) => Some(first.get().clone()),
            Entry::Vacant(place) => {
                place.insert(pool.clone());
                None
            }
        }
    }
}

impl<B: AllocatorBackend> Default for PoolManager<B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B: AllocatorBackend> fmt::Debug for PoolManager<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.pools.get().read().unwrap_or_else(PoisonError::into_inner).len();
        write!(f, "PoolManager({count} pools)")
    }
}

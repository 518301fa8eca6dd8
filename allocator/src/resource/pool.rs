//! A pool over any other resource.

use std::fmt;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Bytes, Device, Error, MemoryKind, Result, Stream};

use super::{MemoryResource, Resource, ResourceId};
use crate::api::{Allocation, Allocator};
use crate::base::{AllocatorBackend, Settings, Stats};
use crate::engine::CHUNK_UNIT;

/// Cuts blocks from *chunks*, which are large blocks of its upstream. It is as fast as an [`Allocator`].
///
/// Clones share one pool, which lives until the last clone and the last block are gone. Two values
/// are equal exactly when they share a pool.
///
/// Another stream reuses freed memory only after a fence. Before a request fails, the pool gives its idle
/// chunks back, and asks the upstream for a chunk that fits.
pub struct PoolResource<B: AllocatorBackend = AnyBackend> {
    allocator: Allocator<B>,
    upstream: Resource<B>,
}

/// The settings of a [`PoolResource`].
#[derive(Debug)]
#[must_use]
pub struct PoolBuilder<B: AllocatorBackend = AnyBackend> {
    upstream: Resource<B>,
    initial_bytes: usize,
    max_bytes: usize,
}

impl<B: AllocatorBackend> PoolBuilder<B> {
    /// The size of the first chunk, which the pool takes when it is built. The size is rounded up to 4 KiB,
    /// but not beyond the maximum. The default is 0.
    pub fn initial_bytes(mut self, bytes: usize) -> Self {
        self.initial_bytes = bytes;
        self
    }

    /// The most that it may take from the upstream. The default is all that the upstream gives.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes;
        self
    }

    /// Makes the pool.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the initial size is above the
    /// maximum, or the upstream's error if it cannot give the initial size.
    pub fn build(self) -> Result<PoolResource<B>> {
        let Self { upstream, initial_bytes, max_bytes } = self;
        let mut settings = Settings::default_for(upstream.device(), upstream.kind());
        settings.cap_bytes = settings.cap_bytes.min(max_bytes);
        let most = settings.cap_bytes;
        if initial_bytes > most {
            let (initial, most) = (Bytes(initial_bytes), Bytes(most));
            let message = format!("a pool's initial size, {initial}, is above its maximum, {most}");
            return Err(Error::invalid(message));
        }
        let allocator = Allocator::over(upstream.resource.clone(), settings)?;
        let first = initial_bytes.next_multiple_of(CHUNK_UNIT).min(most - most % crate::base::UNIT);
        if first > 0 {
            allocator.engine().add_first_chunk(first)?;
        }
        Ok(PoolResource { allocator, upstream })
    }
}

impl<B: AllocatorBackend> PoolResource<B> {
    /// An empty pool over `upstream`, with no maximum.
    pub fn new(upstream: impl MemoryResource<B>) -> Result<Self> {
        Self::builder(upstream).build()
    }

    /// Starts from the default settings.
    pub fn builder(upstream: impl MemoryResource<B>) -> PoolBuilder<B> {
        PoolBuilder { upstream: Resource::new(upstream), initial_bytes: 0, max_bytes: usize::MAX }
    }

    /// The resource that the chunks come from.
    pub fn upstream(&self) -> &Resource<B> {
        &self.upstream
    }

    /// As [`Allocator::allocate`].
    #[inline]
    pub fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.allocator.allocate(len, stream)
    }

    /// The bytes of all its chunks.
    pub fn pool_size(&self) -> usize {
        self.stats().held_bytes
    }

    /// The current statistics.
    pub fn stats(&self) -> Stats {
        self.allocator.stats()
    }

    pub(super) fn allocator(&self) -> &Allocator<B> {
        &self.allocator
    }
}

// SAFETY: every call is the allocator's.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for PoolResource<B> {
    fn id(&self) -> ResourceId {
        self.allocator.id()
    }

    fn device(&self) -> &Device<B> {
        self.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        self.allocator.kind()
    }

    #[inline]
    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.allocator.allocate_raw(len, alignment, stream)
    }

    #[inline]
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.allocator.deallocate_raw(address, len, alignment, stream) }
    }

    /// Gives each wholly idle chunk back to the upstream, including the initial chunk.
    fn drain(&self) -> Result<()> {
        let engine = self.allocator.engine();
        engine.trim(&engine.guard.with_waits(Some(true))).map(drop)
    }
}

impl<B: AllocatorBackend> Clone for PoolResource<B> {
    fn clone(&self) -> Self {
        Self { allocator: self.allocator.clone(), upstream: self.upstream.clone() }
    }
}

impl<B: AllocatorBackend> PartialEq for PoolResource<B> {
    fn eq(&self, other: &Self) -> bool {
        self.allocator == other.allocator
    }
}

impl<B: AllocatorBackend> Eq for PoolResource<B> {}

impl<B: AllocatorBackend> fmt::Debug for PoolResource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PoolResource(over {:?})", self.upstream)
    }
}

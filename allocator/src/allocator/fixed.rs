//! Pools whose pages stay where they are, for captured graphs.

use std::fmt;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Device, Error, MemoryKind, Result, Stream};

use super::Allocator;
use super::open_pool::OpenDomain;
use crate::allocator::builder::Settings;
use crate::fit::UNIT;
use crate::lane::{Behind, DomainKind, Request};
use crate::resource::{MemoryResource, Resource, ResourceId};
use crate::{Allocation, AllocatorBackend};

/// A pool, under an allocator's cap, whose pages stay where they are, idle or not. Clones share it.
///
/// A captured graph replays on any stream at any later time, so no fence covers its temporaries.
/// A block that is freed here is reused only by this pool, on the same stream. After the last clone
/// is dropped, idle pages leave it once the device was synchronised, which happens in a
/// [trim](Allocator::trim) or before running out of memory. Keep it as long as its graphs.
///
/// ```
/// let device = pageloom::open_device(0)?;
/// let (allocator, stream) = (pageloom::Allocator::new(&device)?, device.create_stream()?);
/// let pool = pageloom::FixedPool::new(&allocator);
/// let address = pool.allocate(1 << 20, &stream)?.address(); // freed at once
///
/// assert_eq!(allocator.trim()?, 0);
/// assert_ne!(allocator.allocate(1 << 20, &stream)?.address(), address);
/// assert_eq!(pool.allocate(1 << 20, &stream)?.address(), address);
/// # Ok::<(), pageloom::Error>(())
/// ```
pub struct FixedPool<B: AllocatorBackend = AnyBackend>(Arc<OpenDomain<B>>);

/// While this lives, the allocator does nothing that would break the capture of a graph.
#[must_use = "the capture is announced only until this is dropped"]
#[derive(Debug)]
pub struct Capture<B: AllocatorBackend = AnyBackend>(Allocator<B>);

impl<B: AllocatorBackend> Allocator<B> {
    /// Announces a capture. The allocator notices by itself only those on streams that it has
    /// blocks on.
    pub fn announce_capture(&self) -> Result<Capture<B>> {
        self.pool()?.begin_capture();
        Ok(Capture(self.clone()))
    }

    /// Blocks until all work on the device, and on its peers, has finished.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) during a capture that it knows of,
    /// which the wait would break.
    pub fn synchronize(&self) -> Result<()> {
        self.pool()?.check_no_capture("wait for the device")?;
        self.peers()?.iter().chain([self.device()]).try_for_each(Device::synchronize)
    }
}

impl<B: AllocatorBackend> Drop for Capture<B> {
    fn drop(&mut self) {
        let _ = self.0.pool().and_then(|mut pool| pool.end_capture());
    }
}

impl<B: AllocatorBackend> FixedPool<B> {
    /// An empty pool that takes its pages from `allocator`.
    pub fn new(allocator: &Allocator<B>) -> Self {
        Self(Arc::new(OpenDomain::new(allocator, DomainKind::Fixed)))
    }

    /// An empty pool whose memory is large blocks of `upstream`, which it keeps while it lives.
    pub fn over(upstream: impl MemoryResource<B>) -> Result<Self> {
        let settings = Settings::default_for(upstream.device(), upstream.kind());
        Ok(Self::new(&Allocator::over(Resource::new(upstream), settings)?))
    }

    /// As [`Allocator::allocate`]. The stream may be capturing.
    pub fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.0.allocate(len, stream)
    }

    /// Makes a raw block live again where one of `stream` has been, to restore an earlier state.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless all of it is free here.
    pub fn allocate_raw_at(&self, address: Address, len: usize, stream: &Stream<B>) -> Result<()> {
        let (OpenDomain { allocator, domain }, start) = (&*self.0, address.0 as usize);
        allocator.check_stream(stream)?;
        let request = Request::new(len, UNIT, true)?;
        if start.is_multiple_of(UNIT)
            && allocator.pool()?.serve_at(request, start, (*domain, stream), &allocator.0.pool)?
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{len} bytes at {address} are not free in this pool for {stream:?}"
        )))
    }

    /// As [`Allocator::free_raw`], for any block of the allocator that this pool's graphs use. An
    /// ordinary block is not reused until this pool is gone.
    ///
    /// # Safety
    ///
    /// The block is the caller's to free, and only this pool's graphs use it afterwards.
    pub unsafe fn free_raw(&self, address: Address) -> Result<usize> {
        self.0.allocator.free_behind(address, &Behind::Domain(self.id()))
    }
}

// SAFETY: as for the allocator, whose lanes it uses.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for FixedPool<B> {
    fn id(&self) -> ResourceId {
        self.0.domain.id
    }

    fn device(&self) -> &Device<B> {
        self.0.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        self.0.allocator.kind()
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.0.allocator.allocate_raw_in(self.0.domain, len, alignment, stream)
    }

    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.0.allocator.deallocate_raw_in(self.0.domain, address, len, stream)
    }

    /// It gives nothing back while it lives.
    fn drain(&self) -> Result<()> {
        Ok(())
    }
}

impl<B: AllocatorBackend> Clone for FixedPool<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for FixedPool<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FixedPool({:?} on {})", self.id(), self.device())
    }
}

//! Pools whose pages stay where they are, for captured graphs.

use std::fmt;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Device, Error, MemoryKind, Result, Stream};

use super::pool::{OpenPool, Pool};
use super::{Allocation, Allocator, Tag};
use crate::base::{
    AllocatorBackend, MemoryResource, PoolId, PoolKind, Request, ResourceId, Settings, UNIT,
    no_such_block,
};
use crate::engine::{Behind, Engine, Placed};
use crate::owners;
use crate::stream::{Announcement, SyncPoint};

/// A pool whose pages stay where they are, even when idle. It counts against an allocator's cap. Clones share
/// it.
///
/// A captured graph can replay on any stream at any later time, so no fence can protect its temporaries. A
/// block that is freed here is therefore reused only by this pool, on the same stream.
///
/// Keep the pool as long as its graphs. After the last clone is dropped, other pools get its idle pages, but
/// only after the work that is queued on the device at the drop.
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
pub struct FixedPool<B: AllocatorBackend = AnyBackend>(pub(super) Arc<Inner<B>>);

pub(super) struct Inner<B: AllocatorBackend> {
    pub open: OpenPool<B>,
    /// Completes when the device has finished the work that was queued at the pool's drop.
    pub end: SyncPoint<B>,
}

impl<B: AllocatorBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        self.end.close();
    }
}

/// While this lives, no pool of the allocator's device does anything that would break the capture of a graph.
#[must_use = "the capture is announced only until this is dropped"]
pub struct Capture<B: AllocatorBackend = AnyBackend> {
    pub(super) allocator: Allocator<B>,
    pub(super) _announcement: Announcement,
}

impl<B: AllocatorBackend> fmt::Debug for Capture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Capture({:?})", self.allocator)
    }
}

impl<B: AllocatorBackend> FixedPool<B> {
    /// An empty pool that takes its pages from `allocator`.
    pub fn new(allocator: &Allocator<B>) -> Self {
        Self::open(allocator, None)
    }

    /// An empty pool that sleeps and wakes with `tag`. That includes its idle pages, so its graphs can be
    /// replayed after the wake. The pool uses no aliases, so it may hold more memory than other fixed pools.
    pub fn under(tag: &Tag<B>) -> Self {
        Self::open(tag.allocator(), Some(tag.id()))
    }

    fn open(allocator: &Allocator<B>, tag: Option<ResourceId>) -> Self {
        let open = OpenPool::new(allocator, PoolId { tag, ..PoolId::new(PoolKind::Fixed) });
        Self(Arc::new(Inner { open, end: SyncPoint::open(allocator.device()) }))
    }

    /// An empty pool that cuts its blocks from chunks of `upstream`. It keeps every chunk until it is
    /// dropped.
    pub fn over(upstream: impl MemoryResource<B>) -> Result<Self> {
        let settings = Settings::default_for(upstream.device(), upstream.kind());
        Ok(Self::new(&Allocator::over(Arc::new(upstream), settings)?))
    }

    /// As [`Allocator::allocate`]. The stream may be capturing.
    pub fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.0.open.pool.allocate(len, UNIT, stream)
    }

    /// Allocates a raw block at `address`, where a block of `stream` has been, to restore an earlier state.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the whole range is free in this pool.
    pub fn allocate_raw_at(&self, address: Address, len: usize, stream: &Stream<B>) -> Result<()> {
        self.serve_at(address, Request::new(len, UNIT, true)?, stream).map(drop)
    }

    pub(super) fn serve_at(
        &self,
        address: Address,
        request: Request,
        stream: &Stream<B>,
    ) -> Result<Placed> {
        let (Pool { engine, id }, start, len) =
            (&self.0.open.pool, address.0 as usize, request.len);
        self.0.open.pool.check_stream(stream)?;
        if start.is_multiple_of(UNIT)
            && let Some(placed) = engine.serve_at(*id, stream, request, start)?
        {
            return Ok(placed);
        }
        Err(Error::invalid(format!(
            "{len} bytes at {address} are not free in this pool for {stream:?}"
        )))
    }

    /// As [`Allocator::free_raw`], for a raw block that this pool's graphs use. The block can be of any
    /// allocator. A block of another pool is deferred until this pool is dropped, and its device has finished
    /// the work that was queued by then.
    ///
    /// # Safety
    ///
    /// The block is the caller's to free, and only this pool's graphs use it afterwards.
    pub unsafe fn free_raw(&self, address: Address) -> Result<usize> {
        self.device().process().check()?;
        let (start, behind) = (address.0 as usize, Behind::Graphs(self.id(), &self.0.end));
        let engine = owners::holder(start, |_: &Engine<B>| true);
        engine
            .and_then(|engine| engine.free_raw(start, 0, |_| true, &behind))
            .ok_or_else(|| no_such_block(address))
    }

    /// Releases the pool's idle memory, with that of its allocator, and returns those bytes. Not a stable interface.
    ///
    /// # Safety
    ///
    /// No graph has been captured in the pool, and none is during the call.
    #[doc(hidden)]
    pub unsafe fn release_idle(&self) -> Result<usize> {
        let Pool { engine, id } = &self.0.open.pool;
        // SAFETY: the caller's promise.
        unsafe { engine.trim_with(*id) }
    }

    /// Stops deferring other pools' blocks as the drop would, even if a clone lives on. Not a stable
    /// interface.
    ///
    /// # Safety
    ///
    /// None of the pool's graphs is launched afterwards.
    #[doc(hidden)]
    pub unsafe fn end_graphs(&self) {
        self.0.end.close();
    }
}

// SAFETY: as for the allocator, whose engine it uses.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for FixedPool<B> {
    fn id(&self) -> ResourceId {
        self.0.open.pool.id.id
    }

    fn device(&self) -> &Device<B> {
        self.0.open.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        self.0.open.allocator.kind()
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.0.open.pool.allocate_raw(len, alignment, stream)
    }

    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.0.open.pool.deallocate_raw(address, len, stream)
    }

    /// A fixed pool gives nothing back while it lives.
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

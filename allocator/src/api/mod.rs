//! The allocator's public types.

mod allocation;
mod builder;
mod conf;
mod custom;
mod fixed;
mod hits;
mod pinned;
mod pool;
mod shared;
mod span;
mod tag;
mod users;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{
    Address, CopyBackend, Device, Error, ErrorKind, MemoryKind, PhysicalMemory, Result, Stream,
};

use crate::base::{
    AllocatorBackend, Chunking, Extent, MemoryResource, PoolId, PoolKind, PoolUsage, ResourceId,
    Settings, Stats, UNIT, check_other_stream, no_such_block,
};
use crate::engine::{self, Behind, CHUNK_UNIT, Engine, Freed, Memory, OwnMemory, stats};
use crate::segment::{PageSource, SegmentBuilder};
use crate::stream::Receipt;
pub use allocation::Allocation;
pub(crate) use allocation::address_within;
pub use builder::AllocatorBuilder;
pub use conf::check_settings;
pub use custom::Charge;
pub use fixed::{Capture, FixedPool};
pub use pinned::PinnedBuffer;
use pool::Pool;
pub use span::CopySource;
pub(crate) use span::{Source, Span, check_not_capturing, offsets};
pub use tag::{Contents, KeepAwake, Tag};
pub(crate) use users::Users;

/// A stream-ordered allocator for one device. Clones share it, between threads too.
///
/// A request that fits a free block of its stream makes no driver call. Any other request is served with idle
/// pages, from any stream, or with new pages.
///
/// Its pages are released when the last clone and the last block are gone. That last drop waits
/// for the work that was queued before the frees.
///
/// The allocator cannot tell when a captured graph is replayed, so a graph's temporaries need a
/// [`FixedPool`].
pub struct Allocator<B: AllocatorBackend = AnyBackend>(Arc<Shared<B>>);

struct Shared<B: AllocatorBackend> {
    /// The pool of the ordinary blocks.
    pool: Pool<B>,
}

impl<B: AllocatorBackend> Allocator<B> {
    /// An allocator with the default settings.
    pub fn new(device: &Device<B>) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts from the default settings.
    pub fn builder(device: &Device<B>) -> AllocatorBuilder<B> {
        AllocatorBuilder::new(device)
    }

    pub(crate) fn assemble(
        device: &Device<B>,
        settings: Settings,
        upstream: Option<Receipt<B>>,
    ) -> Self {
        let engine = Engine::new(device, settings, upstream);
        Self(Arc::new(Shared { pool: Pool { id: PoolId::new(PoolKind::Ordinary), engine } }))
    }

    /// An allocator that cuts its blocks from chunks of `resource`.
    pub(crate) fn over(resource: Arc<dyn MemoryResource<B>>, settings: Settings) -> Result<Self> {
        let device = resource.device().clone();
        let granule = if settings.cap_bytes < 1 << 20 { UNIT } else { CHUNK_UNIT };
        let chunks = settings.chunks.or(Some(Chunking::Growing));
        let settings =
            Settings { granule, chunks, aliasing: false, soft_headroom_bytes: 0, ..settings };
        let upstream = Receipt { resource, stream: device.create_stream()?, alignment: UNIT };
        Ok(Self::assemble(&device, settings, Some(upstream)))
    }

    /// The device whose memory it hands out.
    pub fn device(&self) -> &Device<B> {
        self.0.pool.device()
    }

    /// Allocates `len` bytes, aligned to 512, for work that is queued on `stream` from now on.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) if the block does not fit even with all idle pages, and
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream is another device's. No block has
    /// changed then, and the allocator is still usable.
    #[inline]
    pub fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.allocate_aligned(len, UNIT, stream)
    }

    /// As [`allocate`](Self::allocate), at a multiple of `alignment`, a power of two up to 1 GiB.
    #[inline]
    pub fn allocate_aligned(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Allocation<B>> {
        self.0.pool.allocate(len, alignment, stream)
    }

    /// Frees a block from [`allocate_raw`](MemoryResource::allocate_raw) in the order of the block's stream,
    /// and returns its length. The block belongs to this allocator or to one of its [fixed pools](FixedPool).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if no such block starts there.
    ///
    /// # Safety
    ///
    /// The block is the caller's to free, and no work on it is queued afterwards.
    #[inline]
    pub unsafe fn free_raw(&self, address: Address) -> Result<usize> {
        self.device().process().check()?;
        self.engine()
            .free_raw(address.0 as usize, 0, |_| true, &Behind::Nothing)
            .ok_or_else(|| no_such_block(address))
    }

    /// As [`Allocation::record_stream`], for a block that [`free_raw`](Self::free_raw) can free.
    pub fn record_stream_raw(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        check_other_stream(self.device(), stream)?;
        match self.engine().record_stream(address.0 as usize, stream)? {
            true => Ok(()),
            false => Err(no_such_block(address)),
        }
    }

    /// Drops `value`, which owns memory, after the work that is queued on the device and its peers has
    /// finished. With a `pool`, the drop also waits for the end of that pool's graphs. Not a stable
    /// interface.
    #[doc(hidden)]
    pub fn drop_behind_all_work(&self, value: impl Send + 'static, pool: Option<&FixedPool<B>>) {
        let Ok(mut points) = self.engine().points_of_devices() else {
            return std::mem::forget(value);
        };
        if let Some(pool) = pool {
            points.push(pool.0.end.clone());
        }
        let memory = Memory::Value(Box::new(value));
        self.own_memory().free(Freed { memory, owner: self.id(), stream: None }, points);
    }

    /// Turns [device order](AllocatorBuilder::device_order) on, for the blocks that are freed from now on.
    pub fn require_device_order(&self) {
        self.engine().guard.require_device_order();
    }

    /// Announces a graph capture on the device. Returns once Pageloom has finished every wait that could
    /// break the capture, though a pool's upstream may still be freeing.
    ///
    /// Without an announcement, the allocator notices a capture only on a stream that has a live block and is
    /// not transient.
    pub fn announce_capture(&self) -> Result<Capture<B>> {
        Ok(Capture { _announcement: self.engine().announce_capture()?, allocator: self.clone() })
    }

    /// Lets the device's pools notice when `stream` is capturing, for as long as its `Arc` lives. The stream
    /// must be [durable](Stream::is_durable). Not a stable interface.
    #[doc(hidden)]
    pub fn watch_for_captures(&self, stream: &Arc<Stream<B>>) {
        self.engine().guard.add_source(Arc::downgrade(stream) as _);
    }

    /// Blocks until all work on the device and its peers has finished. Freed memory that needed such a wait
    /// can be reused afterwards, even where waits are [forbidden](AllocatorBuilder::waits).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if Pageloom knows of a capture on any of those devices.
    pub fn synchronize(&self) -> Result<()> {
        self.engine().synchronize()
    }

    /// Gives every idle page back to the driver, and returns their bytes.
    ///
    /// The trim first waits for the work that may still use those pages. Where waits are
    /// [forbidden](AllocatorBuilder::waits), or during a capture, it skips the pages that need a wait.
    pub fn trim(&self) -> Result<usize> {
        self.engine().trim(&self.engine().guard)
    }

    /// As [`trim`](Self::trim), but it stops once at most `bytes` are held.
    pub fn trim_to(&self, bytes: usize) -> Result<usize> {
        self.engine().trim_to(&self.engine().guard, None, bytes)
    }

    /// As [`trim_to`](Self::trim_to), but it waits for no work. `idle_stream` is a stream that has just been
    /// synchronised. Not a stable interface.
    #[doc(hidden)]
    pub fn release_down_to(&self, bytes: usize, idle_stream: Option<&Stream<B>>) -> Result<usize> {
        self.engine().trim_to(&self.engine().guard.without_waits(), idle_stream, bytes)
    }

    /// The same as `stats().held_bytes`, but it takes no lock.
    pub fn held_bytes(&self) -> usize {
        self.engine().ledger.held_bytes()
    }

    /// The held bytes that a [trim](Self::trim) would release, apart from blocks that wait for another stream.
    pub fn idle_bytes(&self) -> usize {
        stats::idle_bytes(self.engine()).unwrap_or(0)
    }

    /// Makes the pages of dropped [fixed pools](crate::FixedPool) available to every stream. It releases
    /// none.
    ///
    /// If there are such pages, this waits for the device's work, under the same rules as a
    /// [trim](Self::trim).
    pub fn reclaim(&self) -> Result<()> {
        self.engine().reclaim_closed_pools()
    }

    /// Changes the cap, to at most the device's size, and [trims](Self::trim) if more than that is held. Live
    /// blocks stay, whatever the cap. After they are freed, their pages are released until the cap is met.
    pub fn set_cap_bytes(&self, bytes: usize) -> Result<()> {
        self.engine().set_cap_bytes(bytes.min(self.device().total_bytes()))
    }

    /// Changes the [soft cap](AllocatorBuilder::soft_cap), for the requests that follow.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] unless `fraction` is from 0 to 1.
    pub fn set_soft_cap(&self, fraction: f64) -> Result<()> {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::invalid(format!(
                "a soft cap is a fraction from 0 to 1, not {fraction}"
            )));
        }
        self.engine().set_soft_cap(fraction)
    }

    /// Lets `peer` read and write every block, whether allocated before or after. That includes
    /// whole and shareable blocks, aliases, imports and growable buffers, but no plain allocation.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if `peer` cannot reach this device's memory,
    /// or the device has no virtual memory.
    pub fn add_peer(&self, peer: &Device<B>) -> Result<()> {
        if self.engine().upstream.is_some() && peer != self.device() {
            let message = format!("{} has no virtual memory, which a peer needs", self.device());
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.engine().peers.add(peer).map(drop)
    }

    /// The current statistics. They are zero in a forked child, which has no blocks of its own.
    pub fn stats(&self) -> Stats {
        stats::stats(self.engine()).unwrap_or_default()
    }

    /// Where the pages and live blocks are, in order of address. This includes those of tags and fixed pools.
    pub fn layout(&self) -> Result<Vec<Extent<B>>> {
        stats::layout(self.engine())
    }

    /// The bytes of the ordinary blocks, and of each tag and fixed pool that has had a block.
    #[doc(hidden)]
    pub fn usage(&self) -> Result<Vec<PoolUsage>> {
        stats::usage(self.engine())
    }

    /// Resets each peak to the current value.
    pub fn reset_peaks(&self) {
        // This fails only where `stats` fails too, and so reports zeros.
        let _ = stats::reset_peaks(self.engine());
    }

    /// Asserts the invariants of all its records.
    #[cfg(feature = "audit")]
    #[doc(hidden)]
    pub fn audit(&self) -> Result<()> {
        engine::audit::audit(self.engine())
    }

    /// Swaps pages out as for a neighbour, or back in, and returns their bytes.
    ///
    /// # Safety
    ///
    /// No other thread queues work on the allocator's blocks during the call.
    #[cfg(feature = "audit")]
    #[doc(hidden)]
    pub unsafe fn swap(&self, out: bool, bytes: usize) -> Result<usize> {
        use crate::neighbours::Member;
        if out { self.engine().swap_out(bytes) } else { self.engine().swap_in(bytes) }
    }

    pub(crate) fn check_stream(&self, stream: &Stream<B>) -> Result<()> {
        self.0.pool.check_stream(stream)
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine<B>> {
        &self.0.pool.engine
    }

    pub(crate) fn own_memory(&self) -> OwnMemory<'_, B> {
        self.engine().own_memory()
    }
}

impl<B: AllocatorBackend + CopyBackend> Allocator<B> {
    /// Waits for all work on the device, and moves as much of the live
    /// [spilled](AllocatorBuilder::spill_bytes) blocks to the device as fits. The blocks keep their addresses
    /// and contents. Returns the bytes that are still spilled. If nothing is spilled, this returns at once.
    ///
    /// ```
    /// let device = pageloom::open_device(0)?;
    /// let allocator = pageloom::Allocator::builder(&device).configure("cap=64MiB,spill=1GiB")?.build()?;
    /// let stream = device.create_stream()?;
    /// let batch = allocator.allocate(60 << 20, &stream)?;
    /// let mut cache = allocator.allocate(20 << 20, &stream)?; // only 4 MiB of it fit
    /// cache.write(19 << 20, b"weft")?;
    /// assert_eq!(allocator.stats().spilled_bytes, 16 << 20);
    ///
    /// drop(batch);
    /// // SAFETY: no other thread uses the device.
    /// assert_eq!(unsafe { allocator.bring_home() }?, 0);
    /// assert_eq!(cache.read_to_vec(19 << 20..(19 << 20) + 4)?, b"weft");
    /// # Ok::<(), pageloom::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] during a capture. After a driver's error no byte is lost, and the call
    /// can be repeated. If the error says that a page has no mapping, you must repeat the call.
    ///
    /// # Safety
    ///
    /// No other thread queues work on the device, or on its peers, during the call.
    pub unsafe fn bring_home(&self) -> Result<usize> {
        self.engine().restore_a_displaced_page()?;
        if self.stats().spilled_bytes > 0 {
            self.synchronize()?;
            // SAFETY: the caller's promise, and the wait above.
            unsafe { engine::bring_home(self.engine()) }?;
        }
        Ok(stats::stats(self.engine())?.spilled_bytes)
    }

    /// Lets this allocator's live pages go to the host between the process's [turns](crate::neighbours::turn), when a
    /// neighbour needs the room. This has no effect before the first turn, or on a device without host pages.
    ///
    /// # Safety
    ///
    /// From the process's first turn on, work on the allocator's blocks is queued only while a turn lasts. That work
    /// may still be running when the turn ends.
    pub unsafe fn take_turns(&self) {
        if self.engine().settings.check_host_pages(self.device(), "turns").is_ok() {
            // SAFETY: the caller's promise.
            unsafe { self.engine().allow_swaps() };
        }
    }
}

// SAFETY: an arena hands out each of its addresses once, and reuses it only in stream order.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for Allocator<B> {
    fn id(&self) -> ResourceId {
        self.0.pool.id.id
    }

    fn device(&self) -> &Device<B> {
        self.0.pool.device()
    }

    fn kind(&self) -> MemoryKind {
        self.engine().settings.kind
    }

    #[inline]
    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.0.pool.allocate_raw(len, alignment, stream)
    }

    #[inline]
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.0.pool.deallocate_raw(address, len, stream)
    }

    fn drain(&self) -> Result<()> {
        self.trim().map(drop)
    }
}

impl<B: AllocatorBackend> PageSource<B> for Allocator<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        self.own_memory().create(size, |ledger| ledger.take(size))
    }

    fn check_room(&self, size: usize) -> Result<()> {
        self.own_memory().make_room(size)
    }

    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        self.own_memory().count_freed(page.size());
        self.engine().ledger.give_back(page)
    }
}

impl<B: AllocatorBackend> SegmentBuilder<B> {
    /// Takes pages from `allocator`, not from the driver. They count against the allocator's cap, and its
    /// idle pages are released to make room for them.
    pub fn pages_from(self, allocator: &Allocator<B>) -> Self {
        self.source(allocator.device(), Arc::new(allocator.clone()))
    }
}

impl<B: AllocatorBackend> Drop for Shared<B> {
    fn drop(&mut self) {
        self.pool.engine.close();
    }
}

impl<B: AllocatorBackend> Clone for Allocator<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// Allocators are equal when one is a clone of the other.
impl<B: AllocatorBackend> PartialEq for Allocator<B> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<B: AllocatorBackend> Eq for Allocator<B> {}

impl<B: AllocatorBackend> Hash for Allocator<B> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl<B: AllocatorBackend> fmt::Debug for Allocator<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocator(on {})", self.device())
    }
}

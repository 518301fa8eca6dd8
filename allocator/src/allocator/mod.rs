//! The allocator's public face, and its hit path.

pub(crate) mod allocation;
pub(crate) mod builder;
mod cache;
pub(crate) mod conf;
mod errands;
mod fixed;
mod lane_handle;
mod open_pool;
mod raw;
mod shared;
mod tag;

use std::fmt;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Device, Error, MemoryKind, PeerGroup, Result, Stream};

use crate::allocator::builder::Settings;
use crate::base::sync::{Mutex, MutexGuard, lock};
use crate::fit::UNIT;
use crate::lane::{Domain, DomainKind, Request};
use crate::order::point::Marker;
use crate::page_pool::own_memory::Loans;
use crate::page_pool::upstream_calls::Trips;
use crate::page_pool::{Ledger, Pool, SMALLEST_PAGE, Served, Upstream};
use crate::resource::{MemoryResource, Resource};
use crate::{Allocation, AllocatorBackend, AllocatorBuilder, Extent, Stats};
pub use fixed::{Capture, FixedPool};
pub use lane_handle::Shortcut;
pub(crate) use raw::no_such_block;
pub use tag::{Contents, KeepAwake, Tag};

/// A stream-ordered allocator for one device. Clones share it, between threads too.
///
/// A request that fits a free block of its stream makes no driver call. Any other is served with
/// idle pages, from any stream, or with new ones.
///
/// Its pages are released when the last clone and the last block are gone. That last drop waits
/// for the work that was queued before the frees.
///
/// No fence covers the replay of a captured graph, so a graph's temporaries need a [`FixedPool`].
pub struct Allocator<B: AllocatorBackend = AnyBackend>(Arc<Shared<B>>);

struct Shared<B: AllocatorBackend> {
    /// That of its ordinary blocks.
    domain: Domain,
    device: Device<B>,
    kind: MemoryKind,
    ledger: Arc<Ledger<B>>,
    loans: Loans<B>,
    /// Has the mappings outside the pool: whole blocks, aliases, imports and growable buffers.
    peer_group: PeerGroup<B>,
    upstream: Option<Upstream<B>>,
    trips: Trips,
    pool: Arc<Mutex<Pool<B>>>,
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
        device: Device<B>,
        settings: Settings,
        upstream: Option<Upstream<B>>,
    ) -> Self {
        let ledger = Arc::new(Ledger::new(&device, settings.cap_bytes, settings.headroom_bytes));
        Self(Arc::new(Shared {
            domain: Domain::new(DomainKind::Ordinary),
            kind: settings.kind,
            loans: Loans::new(&ledger),
            peer_group: PeerGroup::new(&device),
            pool: Arc::new(Mutex::new(Pool::new(&ledger, settings))),
            device,
            ledger,
            upstream,
            trips: Trips::new(),
        }))
    }

    /// An allocator whose memory is blocks of `resource`.
    pub(crate) fn over(resource: Resource<B>, settings: Settings) -> Result<Self> {
        let device = resource.device().clone();
        let granule = if settings.cap_bytes < 1 << 20 { UNIT } else { SMALLEST_PAGE };
        let settings = Settings { granule, chunked: true, aliasing: false, ..settings };
        let upstream = Upstream { stream: device.create_stream()?, resource };
        Ok(Self::assemble(device, settings, Some(upstream)))
    }

    /// The device whose memory it hands out.
    pub fn device(&self) -> &Device<B> {
        &self.0.device
    }

    /// Allocates `len` bytes, aligned to 512, for work that is queued on `stream` from now on.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) when every idle page was tried, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the stream is another device's.
    /// No block has changed then, and the allocator can be used further.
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
        let (lane, placed) =
            self.serve(Request::new(len, alignment, false)?, self.0.domain, stream)?;
        Ok(Allocation::in_lane(lane, placed, len))
    }

    #[inline]
    fn serve(&self, request: Request, domain: Domain, stream: &Stream<B>) -> Result<Served<B>> {
        self.device().process().check()?;
        if stream.device() == self.device()
            && let Some(lane) = cache::get::<B>((domain.id.number(), stream.id()))
            && let Some(placed) = lane.hit(request)
        {
            return Ok((lane, placed));
        }
        self.miss(request, domain, stream)
    }

    #[cold]
    fn miss(&self, request: Request, domain: Domain, stream: &Stream<B>) -> Result<Served<B>> {
        self.check_stream(stream)?;
        let (lane, placed) = self
            .until_done(request.len, |pool, tries| {
                pool.serve(request, (domain, stream), &self.0.pool, tries)
            })
            .inspect_err(|error| tracing::debug!(%error, "a request failed"))?;
        cache::put((domain.id.number(), stream.id()), &lane);
        Ok((lane, placed))
    }

    /// Checks that blocks can be allocated on `stream`.
    pub(crate) fn check_stream(&self, stream: &Stream<B>) -> Result<()> {
        let (ours, theirs) = (self.device(), stream.device());
        if ours == theirs {
            return ours.process().check();
        }
        Err(Error::invalid(format!(
            "an allocator of {ours} was given a stream of another, {theirs}"
        )))
    }

    /// Gives every idle page back to the driver, and returns their bytes.
    ///
    /// It first waits for the work that was queued before their blocks were freed. Where waits
    /// are [forbidden](AllocatorBuilder::waits), or a graph is being captured, it leaves such pages.
    pub fn trim(&self) -> Result<usize> {
        let markers = self.pool()?.markers_behind_frees()?;
        markers.iter().try_for_each(Marker::wait)?;
        let pending = self.0.loans.pending_bytes(|_| true);
        if self.may_synchronize()? {
            self.0.loans.drain(|_| true)?;
        }
        let finished = pending.saturating_sub(self.0.loans.pending_bytes(|_| true));
        let mut pool = self.pool()?;
        let (pages, chunks) = pool.trim()?;
        let _trip = (!chunks.is_empty()).then(|| self.0.trips.begin_release());
        drop(pool);
        Ok(finished + pages + self.release_chunks(chunks)?)
    }

    /// Makes the pages of [fixed pools](crate::FixedPool) that were dropped idle, for any stream.
    ///
    /// If there are any, it waits for the device, where a [trim](Self::trim) would. It releases no
    /// page, and waits for no other free.
    pub fn reclaim(&self) -> Result<()> {
        let markers = self.pool()?.markers_behind_frees()?;
        markers.iter().filter(|marker| marker.fence().is_none()).try_for_each(Marker::wait)
    }

    /// Changes the most physical memory that it may hold, up to the device's size. If it holds
    /// more, it [trims](Self::trim). Live blocks stay, whatever the cap.
    pub fn set_cap_bytes(&self, bytes: usize) -> Result<()> {
        self.0.ledger.set_cap_bytes(bytes.min(self.device().total_bytes()));
        if self.0.ledger.held_bytes() > bytes {
            self.trim()?;
        }
        Ok(())
    }

    /// Lets `peer` read and write every block, whether allocated before or after. That includes
    /// whole and shareable blocks, aliases, imports and growable buffers, but no plain allocation.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `peer` cannot reach this device's memory,
    /// or the device has no virtual memory.
    pub fn add_peer(&self, peer: &Device<B>) -> Result<()> {
        if self.0.upstream.is_some() && peer != self.device() {
            let message = format!("{} has no virtual memory, which a peer needs", self.device());
            return Err(Error::new(crate::ErrorKind::Unsupported, message));
        }
        let (mut pool, group) = (self.pool()?, self.peer_group());
        if group.add(peer)? {
            pool.add_peer(peer).inspect_err(|_| group.remove(peer))?;
        }
        Ok(())
    }

    pub(crate) fn peer_group(&self) -> &PeerGroup<B> {
        &self.0.peer_group
    }

    /// Its figures now. In a forked child, which has no blocks of its own, they are zero.
    pub fn stats(&self) -> Stats {
        let mut stats = self.pool().and_then(|mut pool| pool.stats()).unwrap_or_default();
        stats.deferred_bytes += self.0.loans.pending_bytes(|_| true);
        stats
    }

    /// Where its pages and live blocks are now, those of its fixed pools too, in order of address.
    pub fn layout(&self) -> Result<Vec<Extent<B>>> {
        let mut extents = self.pool()?.layout()?;
        extents.sort_by_key(|extent| extent.address);
        Ok(extents)
    }

    /// Starts both peaks again from the present figures.
    pub fn reset_peaks(&self) {
        // It fails only where `stats` has nothing to show.
        let _ = self.pool().and_then(|mut pool| pool.reset_peaks());
    }

    /// Asserts the invariants of all its records.
    #[cfg(feature = "audit")]
    #[doc(hidden)]
    pub fn audit(&self) -> Result<()> {
        self.pool()?.audit()
    }

    fn pool(&self) -> Result<MutexGuard<'_, Pool<B>>> {
        // In a forked child the lock may be held by a thread that is not there.
        self.device().process().check()?;
        lock(&self.0.pool)
    }
}

impl<B: AllocatorBackend> Drop for Shared<B> {
    fn drop(&mut self) {
        // The pool and its lanes hold each other. Blocks that are still live hold their lanes.
        let pool = self.device.process().check().and_then(|()| lock(&self.pool));
        let given_up = pool.map(|mut pool| pool.close());
        // A lane waits for its work when it is dropped, so the lock is released by now.
        drop(given_up);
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

impl<B: AllocatorBackend> fmt::Debug for Allocator<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocator(on {})", self.device())
    }
}

//! The allocator's public face, and its hit path.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Device, Error, PhysicalMemory, Result, Stream};

use crate::fit::UNIT;
use crate::lane::{self, Marker, Request, cache};
use crate::pool::{Attempt, Ledger, Pool};
use crate::segment::PageSource;
use crate::settings::Settings;
use crate::{Allocation, AllocatorBackend, AllocatorBuilder, Stats};

/// A stream-ordered allocator for one device. Clones share it, between threads too.
///
/// A request that fits a free block of its stream makes no driver call. Any other is served with
/// idle pages, from any stream, or with new ones.
///
/// Its pages are released when the last clone and the last block are gone. That last drop waits
/// for the work that was queued before the frees.
///
/// Do not use its blocks in a captured graph after they are freed: no fence covers a replay.
pub struct Allocator<B: AllocatorBackend = AnyBackend>(Arc<Shared<B>>);

struct Shared<B: AllocatorBackend> {
    /// Unique in the process.
    serial: u64,
    device: Device<B>,
    ledger: Arc<Ledger<B>>,
    pool: Arc<Mutex<Pool<B>>>,
}

/// No device's page is larger, so no more can be useful.
const LARGEST_ALIGNMENT: usize = 1 << 30;

impl<B: AllocatorBackend> Allocator<B> {
    /// An allocator with the default settings.
    pub fn new(device: &Device<B>) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts from the default settings.
    pub fn builder(device: &Device<B>) -> AllocatorBuilder<B> {
        AllocatorBuilder::new(device)
    }

    pub(crate) fn with_settings(device: Device<B>, settings: Settings) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let ledger = Arc::new(Ledger::new(&device, settings.cap_bytes));
        let pool = Arc::new(Mutex::new(Pool::new(&ledger, settings)));
        Self(Arc::new(Shared {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            device,
            ledger,
            pool,
        }))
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
        self.serve(Request { len, alignment: UNIT }, stream)
    }

    /// As [`allocate`](Self::allocate), at a multiple of `alignment`, a power of two up to 1 GiB.
    pub fn allocate_aligned(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Allocation<B>> {
        if !alignment.is_power_of_two() || alignment > LARGEST_ALIGNMENT {
            return Err(Error::invalid(format!(
                "an alignment of {alignment} is not a power of two up to 1 GiB"
            )));
        }
        self.serve(Request { len, alignment: alignment.max(UNIT) }, stream)
    }

    #[inline]
    fn serve(&self, request: Request, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.device().process().check()?;
        if stream.device() == self.device()
            && let Some(lane) = cache::get::<B>((self.0.serial, stream.id()))
            && let Some(placed) = lane.hit(request)
        {
            return Ok(Allocation::new(lane, placed, request.len));
        }
        self.miss(request, stream)
    }

    #[cold]
    fn miss(&self, request: Request, stream: &Stream<B>) -> Result<Allocation<B>> {
        if stream.device() != self.device() {
            let (ours, theirs) = (self.device(), stream.device());
            return Err(Error::invalid(format!(
                "an allocator of {ours} was given a stream of another, {theirs}"
            )));
        }
        let (lane, placed) = self
            .until_done(|pool| pool.serve(request, stream, &self.0.pool))
            .inspect_err(|error| tracing::debug!(%error, "a request failed"))?;
        cache::put((self.0.serial, stream.id()), &lane);
        Ok(Allocation::new(lane, placed, request.len))
    }

    /// Repeats `attempt`. What it wants to wait for is waited for here, with no lock held.
    fn until_done<T>(
        &self,
        mut attempt: impl FnMut(&mut Pool<B>) -> Result<Attempt<T, B>>,
    ) -> Result<T> {
        loop {
            let outcome = attempt(&mut *self.pool()?)?;
            match outcome {
                Attempt::Done(value) => return Ok(value),
                Attempt::WaitFor(marker) => marker.wait()?,
            }
        }
    }

    /// Gives every idle page back to the driver, and returns their bytes.
    ///
    /// It first waits for the work that was queued before their blocks were freed. Where waits
    /// are [forbidden](AllocatorBuilder::waits), or a graph is being captured, it leaves such pages.
    pub fn trim(&self) -> Result<usize> {
        let markers = self.pool()?.markers_behind_frees()?;
        markers.iter().try_for_each(Marker::wait)?;
        self.pool()?.trim()
    }

    /// Lets `peer` read and write every block, whether allocated before or after.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `peer` cannot reach this device's memory.
    pub fn add_peer(&self, peer: &Device<B>) -> Result<()> {
        self.pool()?.add_peer(peer)
    }

    /// Its figures now. In a forked child, which has no blocks of its own, they are zero.
    pub fn stats(&self) -> Stats {
        self.pool().and_then(|mut pool| pool.stats()).unwrap_or_default()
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
        lane::lock(&self.0.pool)
    }
}

impl<B: AllocatorBackend> PageSource<B> for Allocator<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        self.until_done(|pool| pool.lend(size))
    }

    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        self.0.ledger.give_back(page)
    }
}

impl<B: AllocatorBackend> Drop for Shared<B> {
    fn drop(&mut self) {
        // The pool and its lanes hold each other. Blocks that are still live hold their lanes.
        let pool = self.device.process().check().and_then(|()| lane::lock(&self.pool));
        let lanes = pool.map(|mut pool| pool.close());
        // A lane waits for its work when it is dropped, so the lock is released by now.
        drop(lanes);
    }
}

impl<B: AllocatorBackend> Clone for Allocator<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for Allocator<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocator(on {})", self.device())
    }
}

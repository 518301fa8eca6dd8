//! One open device, and the blocks that the application has on it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use pageloom::backends::BackendKind;
use pageloom::resource::{MemoryResource, Resource};
use pageloom::share::ShareableResource;
use pageloom::{
    Address, Allocator, Capture, Device, Error, ErrorKind, Result, Stream, without_spill,
};

use super::cache::{self, StreamLifetime};
use super::graphs::GraphPools;
use super::owned::{Held, Owned, Table};
use super::pools::{self, EXPORTED, PAGELOOM_ALLOCATOR, Pool, pageloom_pool};
use super::process::{lock, note_use};
use super::recorder::Recorder;
use super::streams::Streams;
use super::tags;
use super::threads::Threads;

/// While this is above zero, no request spills.
pub(crate) static SPILL_BANS: AtomicUsize = AtomicUsize::new(0);

/// A request for a block.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub len: usize,
    pub alignment: usize,
    pub may_spill: bool,
    /// The calling thread works only while another thread waits for it.
    pub is_for_another_thread: bool,
}

impl Wanted {
    pub(crate) const ALIGNMENT: usize = 512;

    #[inline]
    pub(crate) fn new(len: usize) -> Self {
        Self { len, alignment: Self::ALIGNMENT, may_spill: true, is_for_another_thread: false }
    }
}

/// An open device. It lives as long as the process.
pub(crate) struct DeviceState {
    pub number: c_int,
    pub allocator: Allocator,
    pub recorder: Option<Recorder>,
    pub streams: Streams,
    pub owned: Table,
    /// Where `pageloom_copy_to_shareable` puts its blocks.
    pub shareable: OnceLock<ShareableResource>,
    pub captures: Mutex<Vec<Capture>>,
    graph_pools: Mutex<GraphPools>,
    /// The threads that have allocated on the device.
    pub threads: Threads,
    /// For each custom pool, the allocator that owns its chunks. It lives as long as the pool or any of
    /// the pool's blocks.
    custom_chunks: Mutex<Vec<Weak<Allocator>>>,
    /// Whether the device has had a custom pool, or a pool of `graph_pools`.
    has_had_pools_to_release: AtomicBool,
    /// The chunk allocators of destroyed custom pools that are under the cap. Each is kept until a trim
    /// finds it empty, so that freeing a pool's last block does not wait.
    pub ended_chunks: Mutex<Vec<Arc<Allocator>>>,
}

/// What a block's reuse must wait for, besides the block's own stream.
#[derive(Clone, Copy)]
pub(crate) enum Free<'a> {
    InOrder,
    /// The work that is queued on this stream.
    On(&'a Stream),
    /// The graphs of this pool, until the pool is destroyed.
    Into(&'a Pool),
}

impl DeviceState {
    pub(super) fn new(number: c_int, kind: BackendKind, allocator: Allocator) -> Result<Self> {
        let (streams, recorder) =
            (Streams::new(number, kind, allocator.device())?, Recorder::from_env(number)?);
        let (owned, shareable, captures, custom_chunks, ended_chunks) = Default::default();
        Ok(Self {
            number,
            allocator,
            recorder,
            streams,
            owned,
            shareable,
            captures,
            graph_pools: Mutex::default(),
            threads: Threads::default(),
            custom_chunks,
            has_had_pools_to_release: false.into(),
            ended_chunks,
        })
    }

    #[inline]
    pub(crate) fn device(&self) -> &Device {
        self.allocator.device()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.device().process().check()
    }

    pub(crate) fn pool_number(&self, id: u64) -> pageloom_pool {
        if id == self.allocator.id().number() { PAGELOOM_ALLOCATOR } else { id }
    }

    /// # Safety
    ///
    /// As for `Streams::get`.
    #[inline(never)]
    pub(crate) unsafe fn allocate(
        &self,
        pool: pageloom_pool,
        Wanted { len, alignment, may_spill, is_for_another_thread }: Wanted,
        handle: *mut c_void,
        lifetime: StreamLifetime,
    ) -> Result<Address> {
        note_use();
        let pool = if pool == PAGELOOM_ALLOCATOR {
            None
        } else {
            Some(pools::pool_on(self.number, pool)?)
        };
        // SAFETY: the caller's promise.
        let stream = &unsafe { self.streams.get(handle, lifetime) }?;
        let named = tags::current().map(|tag| tag.named);
        let tag = match named {
            Some(named) => Some(named.on(self.number, &self.allocator)?),
            None => None,
        };
        if !is_for_another_thread {
            self.threads.add_this_thread();
            if let Some(named) = named {
                named.threads.add_this_thread();
            }
        }
        let serve = || match (&pool, &tag) {
            (None, None) => self.allocator.allocate_raw(len, alignment, stream),
            (None, Some(tag)) => tag.allocate_raw(len, alignment, stream),
            (Some(pool), _) if pool.fixed().is_ok() => {
                pool.resource.allocate_raw(len, alignment, stream)
            }
            (Some(pool), _) => pool.keep_awake(tag.as_ref()).and_then(|keeps_awake| {
                let block = match pool.custom() {
                    Some(custom) => custom.fixed.allocate_aligned(len, alignment, stream),
                    None => pool.resource.allocate_aligned(len, alignment, stream),
                }?;
                Ok(self.owned.add(Owned { keeps_awake, ..Owned::in_pool(block, pool) }))
            }),
        };
        let spills = may_spill && SPILL_BANS.load(Ordering::Relaxed) == 0;
        let has_pools = self.has_had_pools_to_release.load(Ordering::Relaxed);
        // Release the memory of destroyed pools before letting any block spill.
        let first_try = if has_pools || !spills { without_spill(serve) } else { serve() };
        let result = match first_try {
            Err(error) if has_pools && error.kind() == ErrorKind::OutOfMemory => {
                // A caller that forbids a spill has other ways to try, such as borrowing from an open pool.
                match (self.release_unused_pools(may_spill)?, spills && pool.is_none()) {
                    (_, true) => serve(),
                    (true, false) => without_spill(serve),
                    (false, false) => Err(error),
                }
            }
            result => result,
        };
        match &self.recorder {
            Some(_) if result.is_err() && !may_spill => {}
            Some(recorder) => {
                recorder.allocated(result.as_ref().copied(), len, stream);
                if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
                    recorder.note_room(&self.allocator);
                }
            }
            None if pool.is_none() && tag.is_none() => {
                cache::put((self.number, handle as u64), stream, Some(self.allocator.clone()));
            }
            None => {}
        }
        result
    }

    pub(crate) fn note_custom_chunks(&self, chunks: &Arc<Allocator>) {
        self.has_had_pools_to_release.store(true, Ordering::Relaxed);
        let mut all = lock(&self.custom_chunks);
        all.retain(|chunks| chunks.strong_count() > 0);
        all.push(Arc::downgrade(chunks));
    }

    pub(crate) fn custom_chunks(&self) -> Vec<Arc<Allocator>> {
        lock(&self.custom_chunks).iter().filter_map(Weak::upgrade).collect()
    }

    /// Releases the empty chunks of destroyed custom pools, and returns their bytes.
    fn trim_custom_pools(&self) -> Result<usize> {
        let bytes = self.custom_chunks().iter().map(|chunks| chunks.trim()).sum();
        let is_empty = |chunks: &mut Arc<Allocator>| chunks.stats().held_bytes == 0;
        let empty: Vec<_> = lock(&self.ended_chunks).extract_if(.., is_empty).collect();
        drop(empty);
        bytes
    }

    pub(crate) fn note_a_pool_without_graphs(&self) {
        self.has_had_pools_to_release.store(true, Ordering::Relaxed);
    }

    /// Releases unused graph pools, the empty chunks of destroyed custom pools, and `with_open_ones` the idle memory of
    /// pools that no graph uses. Returns whether there was any.
    fn release_unused_pools(&self, with_open_ones: bool) -> Result<bool> {
        let had_graph_pools = lock(&self.graph_pools).release_spare();
        let of_open_pools =
            if with_open_ones { pools::release_those_without_graphs(self.number)? } else { 0 };
        Ok(self.trim_custom_pools()? + of_open_pools > 0 || had_graph_pools)
    }

    /// The pool for a block of `stream`: that of its capture, or else the allocator.
    pub(crate) fn pool_for(&self, stream: &Stream) -> Result<pageloom_pool> {
        if !stream.is_capturing()? {
            return Ok(PAGELOOM_ALLOCATOR);
        }
        self.has_had_pools_to_release.store(true, Ordering::Relaxed);
        let tag = tags::for_a_new_pool(self.number, &self.allocator)?;
        lock(&self.graph_pools).of_capture((self.number, &self.allocator), stream, tag)
    }

    /// Returns the bytes that were released.
    pub(crate) fn trim(&self) -> Result<usize> {
        lock(&self.graph_pools).release_spare();
        tags::free_saved(|tag| tag.device() == self.device() && tag.has_only_a_saved_copy())?;
        // A chunk can be one of the allocator's blocks, so the allocator is trimmed last.
        Ok(self.trim_custom_pools()? + self.allocator.trim()?)
    }

    /// Returns the block's length.
    ///
    /// # Safety
    ///
    /// No work on the block is queued afterwards, except by the graphs of the pool in `Free::Into`.
    pub(crate) unsafe fn free(&self, address: Address, how: Free<'_>) -> Result<usize> {
        match how {
            Free::InOrder => {}
            Free::On(stream) => self.record_stream(address, stream)?,
            Free::Into(pool) => _ = pool.keeper()?,
        }
        if let Some(recorder) = &self.recorder {
            recorder.freeing(address);
        }
        if let Some(owned) = self.owned.remove(address) {
            let len = owned.len();
            match how {
                Free::Into(pool) if pool.id() != owned.pool => {
                    pool.keeps_on.fetch_or(1 << self.number, Ordering::AcqRel);
                    self.allocator.drop_behind_all_work(owned, pool.keeper().ok());
                }
                _ if owned.waits_for_device => {
                    self.allocator.drop_behind_all_work(owned, None);
                    // During a capture this wait is refused. A later wait then frees the block.
                    let _ = self.allocator.synchronize();
                }
                _ => drop(owned),
            }
            return Ok(len);
        }
        // SAFETY: the caller's promise. The allocator refuses what is not a raw block of its own.
        unsafe {
            match how {
                Free::Into(pool) => pool.keeper()?.free_raw(address),
                _ => self.allocator.free_raw(address),
            }
        }
    }

    pub(crate) fn record_stream(&self, address: Address, stream: &Stream) -> Result<()> {
        match self.owned.record_stream(address, stream) {
            Some(result) => result,
            None => self.allocator.record_stream_raw(address, stream),
        }?;
        if let Some(recorder) = &self.recorder {
            recorder.used_on(address, stream);
        }
        Ok(())
    }

    pub(crate) fn shareable_of(&self, address: Address) -> Option<ShareableResource> {
        self.owned.with(address, |owned| owned.shareable.clone())?
    }

    /// # Safety
    ///
    /// The block at `address`, if there is one, stays live during the call.
    pub(crate) unsafe fn copy(&self, address: Address) -> Result<Address> {
        let owner = pageloom::owner_of(address).filter(|owner| owner.base == address);
        let owner = owner.ok_or_else(|| Error::invalid(format!("no block starts at {address}")))?;
        let tag = tags::with_id(owner.pool);
        if owner.pool != self.allocator.id() && tag.is_none() {
            return Err(Error::invalid(
                "the block is in a separate pool, such as a graph's: share an ordinary copy of it",
            ));
        }
        let keeps_awake = match tag {
            Some(tag) => Some(tag.keep_awake(EXPORTED)?),
            None => None,
        };
        self.allocator.synchronize()?;
        let made = ShareableResource::under(&self.allocator)?;
        let (shareable, stream) = (self.shareable.get_or_init(|| made), &self.streams.default);
        let block = Resource::new(shareable.clone()).allocate(owner.len, stream)?;
        // SAFETY: both blocks are live and awake, and the new one is freed in this stream's order.
        unsafe { stream.copy_on_device(block.address(), address, owner.len) }?;
        stream.synchronize()?;
        if let Some(recorder) = &self.recorder {
            recorder.allocated(Ok(block.address()), owner.len, stream);
        }
        let owned = Owned::new(Held::Block(block), shareable.id().number());
        let shareable = Some(shareable.clone());
        Ok(self.owned.add(Owned { keeps_awake, shareable, waits_for_device: true, ..owned }))
    }
}

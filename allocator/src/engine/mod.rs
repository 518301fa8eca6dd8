//! The machine behind an allocator, its tags and its fixed pools.
//!
//! It has two locks. The *state lock* guards all records, and a hit takes no other. Nor does a free, unless it
//! must release pages. The *driver lock* is held across the driver's memory calls, and is taken first. No lock
//! is held across a wait for a user's work, or across a call to an upstream, which may be a user's code.

mod addresses;
mod arena;
#[cfg(feature = "audit")]
pub(crate) mod audit;
mod backing;
mod chores;
mod chunks;
mod driver;
mod execution;
mod headroom;
mod idle;
mod lease;
mod miss;
mod notices;
mod out_of_memory;
mod own_memory;
mod search;
mod state;
pub(crate) mod stats;
mod swap;
mod transit;
mod trim;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use pageloom_hal::{Device, Error, PeerGroup, PhysicalMemory, Result, Stream};

use crate::base::{
    AllocatorBackend, Mutex, MutexGuard, PoolId, Request, ResourceId, Settings, add_other, lock,
};
use crate::heap::Block;
use crate::neighbours::Neighbours;
use crate::owners::{self, Holder, Owner};
use crate::pages::{Ledger, Mapper};
use crate::policy::Table;
use crate::stream::{
    Announcement, CaptureGuard, CaptureSource, Capturing, Deferred, Receipt, SyncPoint, Wait,
};
pub(crate) use arena::Phase;
pub(crate) use backing::{TagPages, bring_home};
pub(crate) use chunks::CHUNK_UNIT;
use driver::Driver;
use idle::Idle;
pub(crate) use lease::{Imported, Lease, Sent};
use miss::Miss;
use notices::DriverTime;
pub(crate) use own_memory::{Freed, Memory, OwnMapping, OwnMemory};
pub(crate) use state::Placed;
use state::State;
use transit::Transit;

/// No device and no host has this much memory. Below it, sums of sizes cannot overflow.
pub(crate) const LARGEST_REQUEST: usize = 1 << 46;

pub(crate) struct Engine<B: AllocatorBackend> {
    state: Mutex<State<B>>,
    mapper: Mutex<Mapper<B>>,
    /// Freed memory that lies in no heap. This lock comes after the other two.
    own_deferred: Mutex<Deferred<Freed<B>, B>>,
    /// False only if all of `own_deferred` is cached for reuse.
    has_uncached_frees: AtomicBool,
    has_a_displaced_page: AtomicBool,
    transit: Transit,
    driver_time: DriverTime,
    /// Each reason to keep a tag's pages where they are, with that tag.
    kept_awake: Mutex<Vec<(ResourceId, Weak<str>)>>,
    table: Table,
    this: Weak<Self>,
    pub settings: Settings,
    /// It has a stream of its own, since a chunk outlives the stream that first asked for it.
    pub upstream: Option<Arc<Receipt<B>>>,
    pub ledger: Arc<Ledger<B>>,
    pub guard: CaptureGuard,
    /// Every mapping under the cap joins this, and so does every import.
    pub peers: PeerGroup<B>,
    /// Returns when the leases are up to date with what other processes have done. By then the importers have
    /// unmapped the released pages. It is set at the first export in place, and is called with no lock held.
    pub flush_importers: OnceLock<fn()>,
    neighbours: OnceLock<Arc<Neighbours>>,
    swaps: OnceLock<swap::Swaps<B>>,
}

/// What the free of a raw block must wait for, besides its own stream and those that were recorded.
pub(crate) enum Behind<'a, B: AllocatorBackend> {
    Nothing,
    Stream(&'a Stream<B>),
    /// The end of the fixed pool whose graphs use the block.
    Graphs(ResourceId, &'a SyncPoint<B>),
}

impl<B: AllocatorBackend> Engine<B> {
    pub(crate) fn new(
        device: &Device<B>,
        settings: Settings,
        upstream: Option<Receipt<B>>,
    ) -> Arc<Self> {
        let (ledger, peers) = (Arc::new(Ledger::new(device, &settings)), PeerGroup::new(device));
        let guard = CaptureGuard::of(device).with_waits(settings.waits);
        if settings.device_order {
            guard.require_device_order();
        }
        let engine = Arc::new_cyclic(|this| Self {
            state: Mutex::new(State::new(&settings, &guard)),
            mapper: Mutex::new(Mapper::new(&ledger, &peers, settings.granule)),
            own_deferred: Mutex::new(Deferred::new()),
            has_uncached_frees: false.into(),
            has_a_displaced_page: false.into(),
            transit: Transit::new(),
            driver_time: DriverTime::new(),
            kept_awake: Mutex::default(),
            table: Table::new(&settings),
            this: this.clone(),
            settings,
            upstream: upstream.map(Arc::new),
            ledger,
            guard,
            peers,
            flush_importers: OnceLock::new(),
            neighbours: OnceLock::new(),
            swaps: OnceLock::new(),
        });
        engine.guard.add_source(engine.this.clone());
        engine
    }

    /// Serves `request` from a free block of its arena, if one fits and `check` agrees. `check` is told
    /// whether the arena has a live block.
    #[inline(always)]
    pub(crate) fn hit(
        &self,
        pool: PoolId,
        stream: &Stream<B>,
        request: Request,
        check: impl FnOnce(bool) -> bool,
    ) -> Option<Placed> {
        self.state()
            .ok()?
            .hit(pool.arena_key(stream), request, |arena| check(arena.live_block_count > 0))
    }

    #[cold]
    pub(crate) fn miss(
        &self,
        pool: PoolId,
        stream: &Stream<B>,
        request: Request,
    ) -> Result<Placed> {
        Miss::new(self, pool, stream, request).serve()
    }

    /// Serves `request` at `address`, if all of the block is free there for `stream`.
    pub(crate) fn serve_at(
        &self,
        pool: PoolId,
        stream: &Stream<B>,
        request: Request,
        address: usize,
    ) -> Result<Option<Placed>> {
        Miss::new(self, pool, stream, request).serve_at(address)
    }

    /// Frees a live `block`, which was also used on the streams `others`.
    #[inline(always)]
    pub(crate) fn free(&self, block: Block, others: &[Stream<B>]) {
        if let Ok(state) = self.state() {
            self.free_with(state, block, others, None);
        }
    }

    /// Frees the raw block that starts at `address`, and returns its length, if there is one and its pool
    /// is `wanted`. If `size` is that block's, it is found sooner.
    #[inline(always)]
    pub(crate) fn free_raw(
        &self,
        address: usize,
        size: usize,
        wanted: impl FnOnce(PoolId) -> bool,
        behind: &Behind<B>,
    ) -> Option<usize> {
        let mut state = self.state().ok()?;
        let block = state
            .raw_block_at(address, size)
            .filter(|&block| wanted(state.arena_of(block).pool))?;
        let (mut others, arena) = (state.take_recorded_streams(address), state.arena_of(block));
        let mut graphs_end = None;
        match *behind {
            Behind::Nothing => {}
            Behind::Stream(stream) => add_other(&mut others, &arena.stream, stream),
            Behind::Graphs(pool, end) => graphs_end = Some(end).filter(|_| pool != arena.pool.id),
        }
        Some(self.free_with(state, block, &others, graphs_end))
    }

    #[inline(always)]
    fn free_with(
        &self,
        mut state: MutexGuard<State<B>>,
        block: Block,
        others: &[Stream<B>],
        graphs_end: Option<&SyncPoint<B>>,
    ) -> usize {
        let is_fixed = state.arena_of(block).pool.is_fixed();
        let len = state.free(block, others, graphs_end);
        if !is_fixed && (self.settings.guard || state.headroom.note_free(len)) {
            drop(state);
            chores::after_a_free(self);
        }
        len
    }

    /// Notes that the raw block at `address` is used on `stream` too. Says whether there is such a block.
    pub(crate) fn record_stream(&self, address: usize, stream: &Stream<B>) -> Result<bool> {
        let mut state = self.state()?;
        let Some(block) = state.raw_block_at(address, 0) else { return Ok(false) };
        state.record_stream(block, stream);
        Ok(true)
    }

    pub(crate) fn is_asleep(&self, block: Block) -> Result<bool> {
        Ok(self.state()?.arena_of(block).phase != Phase::Awake)
    }

    /// Gets a chunk of `bytes` from the upstream, before any request.
    pub(crate) fn add_first_chunk(&self, bytes: usize) -> Result<()> {
        chunks::add_the_first(self, bytes)
    }

    /// Gives back all that is idle or freed, after the waits that `guard` permits. Returns its bytes.
    pub(crate) fn trim(&self, guard: &CaptureGuard) -> Result<usize> {
        trim::trim(self, guard)
    }

    /// As `trim`, but only until at most `most` bytes are held.
    pub(crate) fn trim_to(
        &self,
        guard: &CaptureGuard,
        idle_stream: Option<&Stream<B>>,
        most: usize,
    ) -> Result<usize> {
        trim::trim_to(self, guard, idle_stream, most)
    }

    /// Waits until the pages of closed fixed pools, and the blocks that their graphs kept, can be reused.
    pub(crate) fn reclaim_closed_pools(&self) -> Result<()> {
        self.refresh(None)?;
        let state = self.state()?;
        let closed = Idle::of_listed(&state, |arena| arena.pool.is_fixed() && arena.is_closed);
        let mut points = closed.points_of(&state, closed.runs.iter());
        let of_blocks = state.deferred.points(|_| true).flatten();
        points.extend(of_blocks.filter(|point| matches!(point, SyncPoint::Device(_))).cloned());
        drop(state);
        SyncPoint::wait_for_all(&points, &self.guard).and_then(|_| self.poll())
    }

    pub(crate) fn set_cap_bytes(&self, bytes: usize) -> Result<()> {
        let driver = self.driver()?;
        self.ledger.cap_bytes.store(bytes, Relaxed);
        let mut state = driver.state()?;
        state.has_chores |= self.is_over_the_cap();
        state.headroom.cap_bytes = bytes;
        drop((state, driver));
        if self.is_over_the_cap() { self.trim(&self.guard).map(drop) } else { Ok(()) }
    }

    pub(crate) fn set_soft_cap(&self, fraction: f64) -> Result<()> {
        self.state()?.headroom.soft_cap = Some(fraction);
        Ok(())
    }

    /// No miss can put a fence on another stream during a capture, so each stream gets one before it.
    pub(crate) fn announce_capture(&self) -> Result<Announcement> {
        self.refresh(None)?;
        Ok(self.guard.announce())
    }

    /// Waits for all work on the device and its peers, and gives back what was waiting for that.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let devices = self.devices()?;
        let guards: Vec<_> = devices.iter().map(CaptureGuard::of).collect();
        let mut permits = Vec::new();
        for (guard, device) in guards.iter().zip(&devices) {
            let refusal = || {
                Error::invalid(format!("cannot wait for {device} while a graph is being captured"))
            };
            permits.push(guard.enter_outside_captures().ok_or_else(refusal)?);
        }
        // The wait completes only the epochs that have ended before it.
        self.state()?.end_epochs(None);
        for (permit, device) in permits.into_iter().zip(&devices) {
            permit.synchronize(device)?;
        }
        // A whole mapping stays, since a request may reuse it.
        let can_go = |freed: &Freed<B>| !matches!(freed.memory, Memory::Whole(_));
        if let Err(error) = self.own_memory().asked().release_complete(can_go) {
            tracing::warn!(%error, "freed memory was not given back");
        }
        Ok(())
    }

    /// The points behind all work that any stream of the device or of its peers has queued.
    pub(crate) fn points_of_devices(&self) -> Result<Vec<SyncPoint<B>>> {
        Ok(self.devices()?.iter().map(SyncPoint::of_device).collect())
    }

    /// Nobody will allocate in `pool` again.
    pub(crate) fn close_pool(&self, pool: PoolId) -> Result<()> {
        let mut state = self.state()?;
        state.tags.remove(&pool.id);
        for id in state.arenas.of(pool.id) {
            if state.arenas[id].pool.id == pool.id {
                state.arenas[id].is_closed = true;
                state.arenas.list(id);
            }
        }
        Ok(())
    }

    /// Trims as if the fixed pool `pool` were closed, and returns the bytes that went.
    ///
    /// # Safety
    ///
    /// No graph uses the pool's idle memory, or is captured in the pool during the call.
    pub(crate) unsafe fn trim_with(&self, pool: PoolId) -> Result<usize> {
        self.close_pool(pool)?;
        let released = self.trim(&self.guard);
        let mut state = self.state()?;
        for id in state.arenas.of(pool.id) {
            state.arenas[id].is_closed = false;
        }
        released
    }

    /// The allocator is gone. This gives back what its remaining blocks do not need. They keep the engine.
    pub(crate) fn close(self: &Arc<Self>) {
        self.ledger.host.close();
        let own = self.own_memory().asked();
        let drained = own.drain(Freed::is_a_value).and_then(|_| own.drain(|_| true));
        // What is not released now is released with the engine.
        let _ = self.refresh(None).and_then(|()| trim::release_unused_pages(self, &own.guard));
        let _ = chunks::release_idle(self, &own.guard, false);
        if let Ok(mut deferred) = own.deferred()
            && deferred.iter().len() > 0
        {
            tracing::warn!(?drained, "freed memory was leaked: work may still use it");
            std::mem::forget(std::mem::replace(&mut *deferred, Deferred::new()));
        }
        if self.state().is_ok_and(|state| state.blocks.live_blocks().any(|live| live.raw)) {
            tracing::warn!("an allocator was dropped before its raw blocks, which are leaked");
            std::mem::forget(Arc::clone(self));
        }
    }

    pub(crate) fn own_memory(&self) -> OwnMemory<'_, B> {
        OwnMemory { engine: self, guard: self.guard.clone() }
    }

    pub(crate) fn pages_of(&self, tag: ResourceId) -> TagPages<'_, B> {
        TagPages { engine: self, tag }
    }

    /// The page that is mapped around `address`, and where it starts.
    pub(crate) fn page_around(&self, address: usize) -> Result<(usize, PhysicalMemory<B>)> {
        self.driver()?.mapper.page_around(address)
    }

    /// The addresses of the segment that has `address`.
    pub(crate) fn segment_around(&self, address: usize) -> Result<std::ops::Range<usize>> {
        self.driver()?.mapper.segment_around(address)
    }

    /// Maps a live page again that a failed move has left without a mapping.
    pub(crate) fn restore_a_displaced_page(&self) -> Result<()> {
        if self.has_a_displaced_page() { self.driver().map(drop) } else { Ok(()) }
    }

    fn has_a_displaced_page(&self) -> bool {
        self.has_a_displaced_page.load(Relaxed)
    }

    fn note_displaced_page(&self, mapper: &Mapper<B>) {
        self.has_a_displaced_page.store(mapper.has_a_displaced_page(), Relaxed);
    }

    /// Takes the state lock. In a forked child, a thread that is not there may hold it.
    #[inline(always)]
    fn state(&self) -> Result<MutexGuard<'_, State<B>>> {
        self.ledger.device.process().check()?;
        lock(&self.state)
    }

    /// Takes the driver lock.
    fn driver(&self) -> Result<Driver<'_, B>> {
        self.ledger.device.process().check()?;
        let mut mapper = lock(&self.mapper)?;
        mapper.restore_the_displaced_page()?;
        self.note_displaced_page(&mapper);
        Ok(Driver { engine: self, mapper, permit_to_unmap: None })
    }

    /// Takes the driver lock for unmaps. Returns `None` if an unmap waits for the device and `guard` forbids that
    /// wait. The caller holds no lock.
    fn driver_to_unmap(&self, guard: &CaptureGuard) -> Result<Option<Driver<'_, B>>> {
        if !self.unmap_waits() {
            return self.driver().map(Some);
        }
        let Some(permit) = guard.enter_to_wait(Wait::WholeDevice) else { return Ok(None) };
        Ok(Some(Driver { permit_to_unmap: Some(permit), ..self.driver()? }))
    }

    /// Puts fences behind the frees that have none, and asks which fences are complete. `callers_stream` is a
    /// stream that the caller has passed in. The caller holds no lock.
    fn refresh(&self, callers_stream: Option<&Stream<B>>) -> Result<()> {
        self.state()?.end_epochs(callers_stream);
        // The guard does not know a stream that has no live block.
        if callers_stream
            .is_none_or(|stream| stream.is_capturing().is_ok_and(|is_capturing| !is_capturing))
        {
            self.guard.fence_device(&self.ledger.device);
        }
        self.poll()
    }

    /// Asks which fences are complete. The caller holds no lock.
    fn poll(&self) -> Result<()> {
        self.guard.poll()?;
        let removed_arenas = self.state()?.poll()?;
        drop(removed_arenas);
        self.guard.drop_unused_streams();
        Ok(())
    }

    /// The budget for a request of `size` more bytes, and the bytes of pages that would then be in use.
    fn budget(&self, state: &State<B>, idle: &Idle, size: usize) -> (usize, usize) {
        let in_use = self.ledger.held_bytes().saturating_sub(idle.bytes()).saturating_add(size);
        (state.budget.bytes(in_use, state.headroom.soft_limit()), in_use)
    }

    /// Idle pages are released to hold no more than this, with `in_use` bytes of pages in use. An unmap that
    /// waits would stall the job, so such a device keeps its pages for as long as `max_slack` allows.
    fn release_above(&self, state: &State<B>, in_use: usize) -> usize {
        let soft_limit = state.headroom.soft_limit();
        if self.unmap_waits() {
            state.budget.most_bytes(in_use, soft_limit)
        } else {
            state.budget.bytes(in_use, soft_limit)
        }
    }

    fn unmap_waits(&self) -> bool {
        self.ledger.device.capabilities().unmap_waits
    }

    /// Notes that a request was served, with `in_use` bytes of pages in use.
    fn note_growth(&self, State { budget, headroom, .. }: &mut State<B>, in_use: usize) {
        budget.note_in_use(in_use);
        // A free must not wait. So where an unmap does, only a later miss restores the soft headroom.
        if !self.unmap_waits() {
            headroom.note_growth(self.ledger.held_bytes(), budget);
        }
    }

    fn is_over_the_cap(&self) -> bool {
        self.ledger.held_bytes() > self.ledger.cap()
    }

    /// Brings the leases up to date, and says whether there can be any.
    fn flush_importers(&self) -> bool {
        let Some(flush) = self.flush_importers.get() else { return false };
        flush();
        true
    }

    /// The peers, and then the allocator's own device.
    fn devices(&self) -> Result<Vec<Device<B>>> {
        Ok(self.peers.peers()?.into_iter().chain([self.ledger.device.clone()]).collect())
    }

    /// Waits until no work uses any page. Only the drop calls this.
    fn wait_for_all_frees(&self) -> Result<()> {
        let mut state = self.state()?;
        for id in state.arenas.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            state.arenas.list(id);
        }
        state.end_epochs(None);
        let mut points: Vec<_> =
            state.deferred.iter().flat_map(|entry| entry.points.clone()).collect();
        points.extend(
            state.arenas.iter().filter_map(|(_, arena)| arena.timeline.last_point().cloned()),
        );
        drop(state);
        match SyncPoint::wait_for_all(&points, &CaptureGuard::of(&self.ledger.device))? {
            true => Ok(()),
            false => Err(Error::invalid("a graph may use them, or is being captured")),
        }
    }
}

impl<B: AllocatorBackend> Holder for Engine<B> {
    fn block_around(&self, address: usize) -> Option<Owner> {
        let state = self.state().ok()?;
        let live = state.blocks.live_block_around(address)?;
        let pool = state.arena_of(live.block).pool.id;
        Some(Owner::of_pool(pool, &self.ledger.device, self.settings.kind).at(live.start, live.len))
    }

    fn set_raw(&self, address: usize, raw: bool) -> bool {
        let Ok(mut state) = self.state() else { return false };
        let Some(live) = state.blocks.live_block_at(address, 0).filter(|live| live.raw != raw)
        else {
            return false;
        };
        state.blocks.leave(live.block);
        state.blocks.enter(live.block, live.len, raw);
        true
    }
}

impl<B: AllocatorBackend> CaptureSource for Engine<B> {
    fn capturing(&self) -> Capturing {
        let Ok(state) = self.state() else { return Capturing::No };
        let mut asked = foldhash::HashSet::default();
        let alive = state
            .arenas
            .iter()
            .filter(|(_, arena)| arena.stream_is_alive() && asked.insert(arena.stream.id()));
        alive.map(|(_, arena)| arena.stream.capturing()).max().unwrap_or(Capturing::No)
    }
}

impl<B: AllocatorBackend> Drop for Engine<B> {
    fn drop(&mut self) {
        if self.ledger.device.process().check().is_err() {
            return;
        }
        // An unmap cannot be relied on to wait.
        if let Err(error) = self.wait_for_all_frees() {
            tracing::warn!(%error, "an allocator's pages were leaked: work may still use them");
            if let (Ok(state), Ok(mapper)) = (self.state.get_mut(), self.mapper.get_mut()) {
                std::mem::forget(std::mem::take(&mut state.chunks));
                mapper.leak_the_segments();
            }
        }
        owners::sweep();
    }
}

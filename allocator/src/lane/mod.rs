//! One stream's part of one pool. A hit and a free take this lane's lock, and no other.

mod blocks;
mod epochs;
mod lease;
mod locked;
mod on_host;
mod peak;

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use pageloom_hal::{Error, ProcessGuard, Result, Stream};

use crate::base::{
    AllocatorBackend, Chunking, PoolId, QuickLock, Request, ResourceId, Settings, add_other,
};
use crate::fit::UNIT;
use crate::order::{Capturing, Gate, Pending, StreamPoint, Witness};
use crate::owners::{Holder, Owner};
use crate::plan::LaneId;
use blocks::Blocks;
pub(crate) use blocks::{Found, Place, Placed};
use epochs::Epochs;
pub(crate) use lease::{InUse, Lease, Sent};
pub(crate) use locked::Locked;
use locked::State;
use on_host::OnHost;
use peak::PeakCounter;

/// Requests up to this size have pages of their own, so that they pin no large ones.
const LARGEST_SMALL: usize = 1 << 20;

/// What the lanes of one allocator share.
#[derive(Default)]
pub(crate) struct Shared {
    pub peak: PeakCounter,
    pub spilled_bytes: AtomicUsize,
    /// Unless this is 0, the soft headroom is in use, and is looked at after so many more bytes are freed.
    pub frees_until_look: AtomicUsize,
    /// The lanes that have stopped being dormant since the page pool last asked.
    pub woken: std::sync::Mutex<Vec<LaneId>>,
    /// A bit for each `Pause` that is in force.
    pauses: AtomicU8,
}

/// A reason to turn hits into misses. Fixed pools are exempt, since their pages are theirs alone.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    /// A request looks at all lanes for the last time before it fails.
    LastLook = 1,
    /// The cap was lowered below what is held.
    OverCap = 2,
    /// A page has no mapping, after a failed replacement.
    Displaced = 4,
    /// Spilled blocks are live, and requests are counted to tell whether those outlive their step.
    Watch = 8,
    /// Idle pages lie in the soft headroom, and had not passed at their free.
    Owed = 16,
}

impl Shared {
    pub(crate) fn set_pause(&self, pause: Pause, is_on: bool) {
        match is_on {
            true => self.pauses.fetch_or(pause as u8, Ordering::Relaxed),
            false => self.pauses.fetch_and(!(pause as u8), Ordering::Relaxed),
        };
    }

    pub(crate) fn has_pause(&self, pause: Pause) -> bool {
        self.pauses.load(Ordering::Relaxed) & pause as u8 != 0
    }
}

#[repr(C)]
pub(crate) struct Lane<B: AllocatorBackend> {
    state: QuickLock<State<B>>,
    shared: Arc<Shared>,
    pub process: ProcessGuard,
    pub stream: Stream<B>,
    pub pool: PoolId,
    pub id: LaneId,
    /// Each block has pages of its own, which the caller of a free gives back.
    pub is_guarded: bool,
    /// The shelf learns of no smaller free block, in each heap.
    pub smallest_reported: [usize; 2],
    /// What all the lane's blocks have in common.
    owner: Owner,
    pub this: Weak<Self>,
    /// Keeps the pages mapped for blocks that outlive their allocator.
    pub page_pool: Arc<dyn Any + Send + Sync>,
    /// Keeps two threads' lanes out of one cache line. An alignment would do that too, but glibc
    /// cannot reuse a freed aligned block for the next, and each short-lived pool would leave a hole.
    _padding: [u8; 128],
}

/// What a raw block's free must wait for, besides its own stream and those that were recorded.
pub(crate) enum Behind<'a, B: AllocatorBackend> {
    Nothing,
    Stream(&'a Stream<B>),
    /// The end of the fixed pool whose graphs use the block.
    Keeper(ResourceId, &'a StreamPoint<B>),
}

impl<B: AllocatorBackend> Lane<B> {
    pub(crate) fn new(
        (id, pool, stream): (LaneId, PoolId, &Stream<B>),
        settings: &Settings,
        shared: &Arc<Shared>,
        page_pool: Arc<dyn Any + Send + Sync>,
    ) -> Arc<Self> {
        // A fence that is put off stands behind all newer work, and has seldom passed. That costs
        // nothing only if a move needs no unmap, and the fence can be recorded from any thread.
        let fences_for_good = !pool.is_fixed()
            && (stream.is_per_thread()
                || settings.guard
                || !(settings.aliasing || settings.chunks.is_some()));
        let largest_small = match settings.chunks {
            // A small block would otherwise keep a large chunk from its upstream.
            Some(Chunking::ByRequest) => LARGEST_SMALL,
            None if !pool.is_fixed() && !pool.spills => LARGEST_SMALL,
            // Where pages cannot move, or blocks are few, a second heap only splits what is free.
            _ => 0,
        };
        // Where pages move rather than alias, a plan builds on the free ends of pages too.
        let builds_on_ends = !(settings.aliasing || settings.chunks.is_some());
        let state = State {
            live_bytes: 0,
            live_block_count: 0,
            peak_bytes: 0,
            is_counted: false,
            is_closed: false,
            is_dormant: false,
            is_asleep: false,
            has_no_work: false,
            blocks: Blocks::new(largest_small, settings.chunks == Some(Chunking::Unsplit)),
            epochs: Epochs::new(settings.granule, fences_for_good, Gate::of(stream.device())),
            left_views: Vec::new(),
            recorded: HashMap::new(),
            leases: BTreeMap::new(),
            import_count: 0,
            sent: BTreeMap::new(),
            pending: Pending::new(),
            pending_bytes: 0,
            on_host: OnHost::default(),
        };
        let lane = Arc::new_cyclic(|this| Self {
            state: QuickLock::new(state),
            shared: Arc::clone(shared),
            process: stream.device().process(),
            stream: stream.clone(),
            pool,
            id,
            is_guarded: settings.guard && !pool.is_fixed(),
            smallest_reported: [
                settings.granule,
                if builds_on_ends { UNIT } else { settings.granule },
            ],
            owner: Owner::of_pool(pool.id, stream.device(), settings.kind),
            this: this.clone(),
            page_pool,
            _padding: [0; 128],
        });
        Gate::of(stream.device()).add_witness(lane.this.clone());
        lane
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Locked<'_, B>> {
        Ok(Locked { lane: self, state: self.state.lock()? })
    }

    /// Whether a free here concerns the soft headroom.
    #[inline(always)]
    pub(crate) fn is_crowded(&self) -> bool {
        self.shared.frees_until_look.load(Ordering::Relaxed) != 0
    }

    /// Serves `request` from a free block, if one fits.
    #[inline]
    pub(crate) fn hit(&self, request: Request) -> Option<Placed> {
        self.hit_if(request, |_| true)
    }

    /// As `hit`, for a request that the page pool has seen. That is all that two of the pauses want.
    pub(crate) fn hit_once_seen(&self, request: Request) -> Option<Placed> {
        self.hit_unless(!(Pause::Watch as u8 | Pause::Owed as u8), request, |_| true)
    }

    /// As `hit`, if `check` agrees. It is told whether the lane has a live block.
    #[inline(always)]
    pub(crate) fn hit_if(
        &self,
        request: Request,
        check: impl FnOnce(bool) -> bool,
    ) -> Option<Placed> {
        self.hit_unless(u8::MAX, request, check)
    }

    #[inline(always)]
    fn hit_unless(
        &self,
        pauses: u8,
        request: Request,
        check: impl FnOnce(bool) -> bool,
    ) -> Option<Placed> {
        let mut lane = self.lock().ok()?;
        // The pauses are read under the lock, so that whoever has set one and then locked this lane
        // knows that no hit follows.
        let is_paused =
            self.shared.pauses.load(Ordering::Relaxed) & pauses != 0 && !self.pool.is_fixed();
        if is_paused || lane.is_asleep || self.is_guarded || !check(lane.live_block_count > 0) {
            return None;
        }
        let placed = lane.blocks.hit(request)?;
        Some(lane.enter(placed, request))
    }

    /// Frees a block of `len` bytes, which was also used on the streams `others`.
    #[inline(always)]
    pub(crate) fn free(&self, placed: Placed, len: usize, others: &[Stream<B>]) {
        if let Ok(mut lane) = self.process.check().and_then(|()| self.lock()) {
            lane.free(placed, len, others, None);
        }
    }

    /// Frees the raw block that starts at `address`, and returns its length, if this lane has it.
    #[inline]
    pub(crate) fn free_raw(
        &self,
        address: usize,
        size: usize,
        behind: &Behind<B>,
    ) -> Option<usize> {
        let mut lane = self.lock().ok()?;
        let (placed, len) = lane.blocks.find_raw(address, size)?;
        match behind {
            Behind::Nothing if lane.recorded.is_empty() => lane.free(placed, len, &[], None),
            _ => self.free_behind_others(&mut lane, placed, len, behind),
        }
        Some(len)
    }

    #[inline(never)]
    fn free_behind_others(
        &self,
        lane: &mut Locked<B>,
        placed: Placed,
        len: usize,
        behind: &Behind<B>,
    ) {
        let (mut others, mut end) =
            (lane.recorded.remove(&placed.address).unwrap_or_default(), None);
        match *behind {
            Behind::Keeper(keeper, point) if keeper != self.pool.id => end = Some(point),
            Behind::Stream(stream) => add_other(&mut others, &self.stream, stream),
            _ => {}
        }
        lane.free(placed, len, &others, end);
    }

    /// Notes that the raw block at `address` is used on `stream` too, if this lane has it.
    pub(crate) fn record_raw(&self, address: usize, stream: &Stream<B>) -> Option<()> {
        let mut lane = self.lock().ok()?;
        lane.blocks.find_raw(address, 0)?;
        if *stream != self.stream {
            add_other(lane.recorded.entry(address).or_default(), &self.stream, stream);
        }
        Some(())
    }

    fn wait_for_frees(&self) -> Result<()> {
        self.process.check()?;
        let gate = Gate::of(self.stream.device());
        // The gate cannot be asked about captures while a lane is being dropped.
        let pass = gate.enter().filter(|_| !gate.has_device_order());
        let points = self.lock()?.points_behind_all_frees(pass.as_ref());
        drop(pass);
        let passed = StreamPoint::wait_for_all(&points, &gate)?;
        passed
            .then_some(())
            .ok_or_else(|| Error::invalid("a graph may use them, or is being captured"))
    }
}

impl<B: AllocatorBackend> Holder for Lane<B> {
    fn block_around(&self, address: usize) -> Option<Owner> {
        let (_, live) = self.lock().ok()?.blocks.find(address)?;
        Some(self.owner.at(live.start, live.len))
    }

    fn set_raw(&self, address: usize, raw: bool) -> bool {
        let Ok(mut lane) = self.lock() else { return false };
        let found =
            lane.blocks.find(address).filter(|(_, live)| (live.start, !live.raw) == (address, raw));
        found.is_some_and(|(place, live)| {
            lane.blocks.leave(Placed { place, address });
            lane.blocks.enter(Placed { place, address }, live.len, raw);
            true
        })
    }
}

impl<B: AllocatorBackend> Witness for Lane<B> {
    fn capturing(&self) -> Capturing {
        let ask =
            |lane: Locked<B>| lane.stream_is_alive() && self.stream.is_capturing().unwrap_or(false);
        if self.lock().is_ok_and(ask) { Capturing::Yes } else { Capturing::No }
    }
}

impl<B: AllocatorBackend> Drop for Lane<B> {
    fn drop(&mut self) {
        // The last lane takes the page pool with it, and an unmap waits for nothing.
        if let Err(error) = self.wait_for_frees() {
            std::mem::forget(Arc::clone(&self.page_pool));
            if self.process.check().is_ok() {
                tracing::warn!(%error, "an allocator's pages were leaked: work may still use them");
            }
        }
    }
}

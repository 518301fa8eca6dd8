//! The pages of one allocator, and all that happens between its lanes, its shelf and its mapper.
//!
//! The locks are taken in the order mapper, shelf, lane, and nobody holds two lanes. Only the mapper
//! lock is held across a driver's memory call. None is held across a wait on the host, but for the
//! copies of `relocate`, or across a call to an upstream, which may be a user's code.

#[cfg(feature = "audit")]
pub(crate) mod audit;
mod chunks;
mod cut;
mod figures;
mod headroom;
mod lanes;
mod miss;
mod mover;
mod own_memory;
mod refusal;
mod relocate;
mod retry;
mod sleep;
mod spill;
mod upstream_calls;
mod watch;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pageloom_hal::{Device, Error, ErrorKind, PeerGroup, PhysicalMemory, Result, Stream};

use crate::base::{
    AllocatorBackend, Class, Mutex, MutexGuard, PoolId, PoolKind, Request, ResourceId, Settings,
    lock, without_spill,
};
use crate::lane::{Lane, Pause, Placed, Shared};
use crate::mapper::{Ledger, Mapper};
use crate::order::{Announcement, Gate, Pending, Receipt, StreamPoint, Wait};
use crate::owners;
pub(crate) use chunks::SMALLEST_PAGE;
use chunks::{Chunk, Chunks};
use headroom::SoftHeadroom;
use lanes::{Lanes, Paused};
use miss::Miss;
use mover::Mover;
pub(crate) use own_memory::{Freed, Memory, OwnMapping, OwnMemory};
use retry::{Attempt, Tries, retry};
pub(crate) use sleep::TagPages;
use upstream_calls::UpstreamCalls;

/// No host has this much memory, and a plan lists each page.
pub(crate) const LARGEST_ON_HOST: usize = 1 << 44;

/// A block, and the lane that it is in.
pub(crate) type Served<B> = (Arc<Lane<B>>, Placed);

type Look<'a, B> = (Option<Paused<'a>>, MutexGuard<'a, Lanes<B>>);

pub(crate) struct PagePool<B: AllocatorBackend> {
    mapper: Mutex<Mapper<B>>,
    /// This lock comes between the mapper lock and the shelf lock.
    chunks: Mutex<Chunks<B>>,
    lanes: Mutex<Lanes<B>>,
    pending: Mutex<Pending<Freed<B>, B>>,
    /// False only if nothing is pending that should go as soon as it has passed.
    has_prompt_frees: AtomicBool,
    /// Chunks outlive the streams that first asked for them, so it has a stream of its own.
    pub upstream: Option<Arc<Receipt<B>>>,
    calls: UpstreamCalls,
    pub ledger: Arc<Ledger<B>>,
    shared: Arc<Shared>,
    soft_headroom: SoftHeadroom,
    pub gate: Gate,
    /// Every mapping under the cap joins this, and so does every import.
    pub peers: PeerGroup<B>,
    /// Returns when the leases are up to date with what other processes have done. It is set at the
    /// first export in place, and is called with no lock held.
    pub hear_importers: OnceLock<fn()>,
    /// Each reason to keep a tag's pages where they are, with that tag.
    pub kept_awake: Mutex<Vec<(ResourceId, std::sync::Weak<str>)>>,
}

impl<B: AllocatorBackend> PagePool<B> {
    pub(crate) fn new(
        device: &Device<B>,
        settings: Settings,
        upstream: Option<Receipt<B>>,
    ) -> Self {
        let ledger = Arc::new(Ledger::new(device, &settings));
        let (shared, gate) =
            (Arc::<Shared>::default(), Gate::of(device).with_waits(settings.waits));
        if settings.device_order {
            gate.require_device_order();
        }
        let peers = PeerGroup::new(device);
        Self {
            soft_headroom: SoftHeadroom::new(&settings),
            mapper: Mutex::new(Mapper::new(&ledger, &peers, settings.granule)),
            chunks: Mutex::new(Chunks(BTreeMap::new())),
            lanes: Mutex::new(Lanes::new(settings, ledger.clone(), shared.clone(), gate.clone())),
            pending: Mutex::new(Pending::new()),
            has_prompt_frees: AtomicBool::new(false),
            upstream: upstream.map(Arc::new),
            calls: UpstreamCalls::new(),
            ledger,
            shared,
            gate,
            peers,
            hear_importers: OnceLock::new(),
            kept_awake: Mutex::default(),
        }
    }

    /// Says whether there can be any importer to hear.
    pub(crate) fn hear_importers(&self) -> bool {
        self.hear_importers.get().map(|hear| hear()).is_some()
    }

    pub(crate) fn reason_to_keep_awake(&self, tag: ResourceId) -> Option<Arc<str>> {
        let reasons = lock(&self.kept_awake).ok()?;
        reasons.iter().filter(|(of, _)| *of == tag).find_map(|(_, reason)| reason.upgrade())
    }

    /// The page that is mapped around `address`, and where it starts.
    pub(crate) fn page_around(&self, address: usize) -> Result<(usize, PhysicalMemory<B>)> {
        self.mover()?.mapper.page_around(address)
    }

    /// The addresses of the segment that has `address`.
    pub(crate) fn segment_around(&self, address: usize) -> Result<Range<usize>> {
        self.mover()?.mapper.segment_around(address)
    }

    /// In a forked child, a lock may be held by a thread that is not there.
    fn lanes(&self) -> Result<MutexGuard<'_, Lanes<B>>> {
        self.ledger.device.process().check().and_then(|()| lock(&self.lanes))
    }

    /// The shelf lock, and with `pause` a pause of all hits. Lanes report in turn, so without it a
    /// block that is freed in one and allocated in the next can be counted twice.
    fn look(&self, pause: bool) -> Result<Look<'_, B>> {
        self.lanes().map(|lanes| (pause.then(|| Paused::new(&self.shared)), lanes))
    }

    fn mover(&self) -> Result<Mover<'_, B>> {
        self.ledger.device.process().check()?;
        let mut mapper = lock(&self.mapper)?;
        if mapper.has_a_displaced_page() {
            mapper.restore()?;
            self.shared.set_pause(Pause::Displaced, false);
        }
        Ok(Mover { pool: self, mapper })
    }

    /// Maps a live page again that a failed replacement has left without a mapping.
    pub(crate) fn restore_a_displaced_page(&self) -> Result<()> {
        if self.shared.has_pause(Pause::Displaced) { self.mover().map(drop) } else { Ok(()) }
    }

    pub(crate) fn own_memory(&self) -> OwnMemory<'_, B> {
        OwnMemory { pool: self, gate: self.gate.clone() }
    }

    pub(crate) fn pages_of(&self, tag: ResourceId) -> TagPages<'_, B> {
        TagPages { pool: self, tag }
    }

    /// The lane of `stream` in `pool`. It is not forgotten while the caller holds it.
    fn lane_for(self: &Arc<Self>, pool: PoolId, stream: &Stream<B>) -> Result<Arc<Lane<B>>> {
        let mut lanes = self.lanes()?;
        let key = pool.lane_key(stream);
        if let Some(id) = lanes.by_key.get(&key) {
            return Ok(Arc::clone(&lanes.all[id]));
        }
        lanes.last_id += 1;
        let is_among = |tags: &[ResourceId]| pool.tag.is_some_and(|tag| tags.contains(&tag));
        let (id, is_asleep, is_on_host) =
            (lanes.last_id, is_among(&lanes.sleeping), is_among(&lanes.host_tags));
        let lane =
            Lane::new((id, pool, stream), &lanes.policy.settings, &self.shared, self.clone());
        lanes.all.insert(id, Arc::clone(&lane));
        lanes.by_key.insert(key, id);
        lanes.with(id, |lane| {
            lane.is_asleep = is_asleep;
            lane.set_of_a_host_tag(is_on_host);
        })?;
        Ok(lane)
    }

    /// Serves a request that this thread's cache of lanes could not.
    pub(crate) fn serve(
        self: &Arc<Self>,
        request: Request,
        pool: PoolId,
        stream: &Stream<B>,
    ) -> Result<Served<B>> {
        let has_met = self.lanes.try_lock().is_err();
        if self.shared.has_pause(Pause::Watch) {
            self.watch_spilled_blocks(request.len)?;
        }
        if self.shared.has_pause(Pause::Owed)
            && let Err(error) = self.give_back_what_is_owed()
        {
            tracing::warn!(%error, "idle pages stay in the soft headroom");
        }
        self.restore_a_displaced_page()?;
        let lane = self.lane_for(pool, stream)?;
        if let Some(placed) = lane.hit_once_seen(request) {
            return Ok((lane, placed));
        }
        let (class, is_on_host) =
            lane.lock().map(|lane| (lane.class_of_a_miss(request), lane.is_of_a_host_tag()))?;
        let (class, asker) = (class?, Some((&*lane, stream)));
        let mut miss =
            Miss { pool: self, lane: &lane, stream, request, class, has_met, is_counted: false };
        let placed = match request.padded() {
            ..=LARGEST_ON_HOST if is_on_host => miss.serve_on_host(),
            size if size > self.ledger.cap() => {
                self.lanes()?.stats.retry_count += 1;
                Err(refusal::out_of_memory(self, request.len, None))
            }
            _ => retry(self, request.len, asker, |tries| miss.attempt(tries)),
        };
        match placed {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && !is_on_host
                    && self.may_spill(request, pool, stream) =>
            {
                self.spill(request, pool, stream)
            }
            placed => Ok((lane, placed?)),
        }
    }

    /// Serves `request` at `address`, if that is free in the lane of `stream`.
    pub(crate) fn serve_at(
        self: &Arc<Self>,
        request: Request,
        address: usize,
        pool: PoolId,
        stream: &Stream<B>,
    ) -> Result<Option<Served<B>>> {
        let lane = self.lane_for(pool, stream)?;
        let placed = Miss {
            pool: self,
            lane: &lane,
            stream,
            request,
            class: Class::Large,
            has_met: false,
            is_counted: true,
        }
        .place_at(address)?;
        Ok(placed.map(|placed| (lane, placed)))
    }

    /// Gets a chunk from the upstream for the heap `class` of `lane`. The ledger was charged `most`.
    fn grow(&self, (lane, class): (&Lane<B>, Class), least: usize, most: usize) -> Result<()> {
        let Some(upstream) = &self.upstream else { return Ok(()) };
        // A chunk on host pages would serve later requests that the device has room for.
        let chunk = without_spill(|| Chunk::new(upstream, least, most));
        self.ledger.refund(most - chunk.as_ref().map_or(0, |chunk| chunk.range.len()));
        let chunk = chunk.inspect(|chunk| self.ledger.note_created(chunk.range.len()))?;
        lock(&self.chunks)?.add(chunk, &mut *self.lanes()?, lane.id, class)
    }

    /// Gets a chunk before any request. Its lane is closed, so the first miss adopts all of it.
    pub(crate) fn add_first_chunk(self: &Arc<Self>, bytes: usize) -> Result<()> {
        let Some(upstream) = &self.upstream else { return Ok(()) };
        let lane = self.lane_for(PoolId::new(PoolKind::Ordinary), &upstream.stream)?;
        lane.lock()?.close();
        self.ledger.charge(bytes).and_then(|()| self.grow((&lane, Class::Large), bytes, bytes))
    }

    /// Gives the upstream the chunks that are wholly idle, and returns their bytes. The upstream may
    /// hand them to the driver, whose free waits for the whole device.
    fn release_chunks(&self, gate: &Gate, drains: bool) -> Result<usize> {
        let may_wait = |_: &_| gate.enter_to_wait(Wait::Device).is_some();
        let Some(upstream) = self.upstream.as_ref().filter(may_wait) else { return Ok(0) };
        let mover = self.mover()?;
        let chunks = lock(&self.chunks)?.take_idle(&mut *self.lanes()?)?;
        if chunks.is_empty() {
            return Ok(0);
        }
        let (bytes, _call) =
            (chunks.iter().map(|it| it.range.len()).sum(), self.calls.begin_release());
        drop((mover, chunks));
        self.ledger.refund(bytes);
        if drains { upstream.resource.drain().map(|()| bytes) } else { Ok(bytes) }
    }

    /// Gives back the idle pages and chunks that have passed, and returns their bytes. `in_use` is
    /// the stream of a request that asks for this.
    fn release_idle(&self, in_use: Option<&Stream<B>>, gate: &Gate) -> Result<usize> {
        let mut mover = self.mover()?;
        self.lanes()?.refresh(in_use, None, in_use.is_some())?;
        let pages = mover.release_idle();
        self.soft_headroom.forget_the_last_look();
        drop(mover);
        let chunks = self.release_chunks(gate, true);
        self.mover()?.check_the_cap();
        Ok(pages? + chunks?)
    }

    /// The points behind every free so far.
    pub(crate) fn points_behind_frees(&self) -> Result<Vec<StreamPoint<B>>> {
        let (mut lanes, mut points) = (self.lanes()?, Vec::new());
        lanes.refresh(None, None, false)?;
        for lane in lanes.all.values() {
            points.extend(lane.lock()?.points_behind_frees());
        }
        Ok(points)
    }

    /// Waits for the work before every free so far, as far as `gate` lets it. Says whether it did.
    fn wait_for_frees(&self, gate: &Gate) -> Result<bool> {
        self.points_behind_frees()?.iter().try_fold(false, |any, it| Ok(it.wait(gate)? || any))
    }

    /// Gives back all that is idle or freed, after the waits that `gate` lets pass. Returns its bytes.
    pub(crate) fn trim(&self, gate: &Gate) -> Result<usize> {
        let own = OwnMemory { pool: self, gate: gate.clone() };
        self.hear_importers();
        // A value frees its memory only now, so values go first.
        own.drain(Freed::is_a_value)?;
        self.wait_for_frees(gate)?;
        let pending = own.pending_bytes(|_| true);
        own.drain(|_| true)?;
        let released =
            pending.saturating_sub(own.pending_bytes(|_| true)) + self.release_idle(None, gate)?;
        let mut lanes = self.lanes()?;
        lanes.policy.note_trim();
        lanes.shelf.lanes.forget_peaks();
        lanes.take_peak();
        Ok(released)
    }

    /// Gives back pages after a free of `len` bytes in `lane`, in the debug mode and at the device's end.
    /// What cannot be waited for now, as during a capture, goes with a later request or free.
    #[inline(always)]
    pub(crate) fn after_a_free(lane: &Lane<B>, len: usize) {
        #[cold]
        fn give_back<B: AllocatorBackend>(lane: &Lane<B>, len: usize) {
            let Some(pool) = lane.page_pool.downcast_ref::<PagePool<B>>() else { return };
            let result = match lane.is_guarded {
                true => pool
                    .wait_for_frees(&pool.gate)
                    .and_then(|_| pool.release_idle(None, &pool.gate))
                    .map(drop),
                false => pool.free_while_crowded(len),
            };
            if let Err(error) = result
                && pool.ledger.device.process().check().is_ok()
            {
                tracing::warn!(%error, "a freed block's pages were not given back");
            }
        }
        if lane.is_guarded || lane.is_crowded() {
            give_back(lane, len);
        }
    }

    pub(crate) fn set_cap_bytes(&self, bytes: usize) -> Result<()> {
        let mover = self.mover()?;
        self.ledger.cap_bytes.store(bytes, Ordering::Relaxed);
        mover.check_the_cap();
        drop(mover);
        if self.ledger.held_bytes() > self.ledger.cap() {
            self.trim(&self.gate).map(drop)
        } else {
            Ok(())
        }
    }

    /// No miss can put a fence on another stream during the capture, so each gets one before it, and
    /// fences its own frees from then on.
    pub(crate) fn announce_capture(&self) -> Result<Announcement> {
        self.lanes()?.refresh(None, None, true)?;
        Ok(self.gate.announce())
    }

    /// Waits for all work on the device and its peers, and gives back what was waiting for that.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let devices = self.devices()?;
        let gates: Vec<_> = devices.iter().map(Gate::of).collect();
        let mut passes = Vec::new();
        for (gate, device) in gates.iter().zip(&devices) {
            let refusal = || format!("cannot wait for {device} while a graph is being captured");
            passes.push(gate.enter_outside_captures().ok_or_else(|| Error::invalid(refusal()))?);
        }
        passes.into_iter().zip(&devices).try_for_each(|(pass, device)| pass.synchronize(device))?;
        // A whole mapping stays, since a request may revive it.
        let can_go = |freed: &Freed<B>| !matches!(freed.memory, Memory::Whole(_));
        if let Err(error) = self.own_memory().asked().release_passed(can_go) {
            tracing::warn!(%error, "freed memory was not given back");
        }
        Ok(())
    }

    /// The peers, and then the pool's own device.
    pub(crate) fn devices(&self) -> Result<Vec<Device<B>>> {
        Ok(self.peers.peers()?.into_iter().chain([self.ledger.device.clone()]).collect())
    }

    /// The points behind all work that any stream may have queued on the pool's memory.
    pub(crate) fn points_of_devices(&self) -> Result<Vec<StreamPoint<B>>> {
        Ok(self.devices()?.iter().map(StreamPoint::of_device).collect())
    }

    /// Nobody will allocate in `pool` again.
    pub(crate) fn close_pool(&self, pool: PoolId) -> Result<()> {
        let mut lanes = self.lanes()?;
        lanes.sleeping.retain(|sleeping| *sleeping != pool.id);
        lanes.host_tags.retain(|tag| *tag != pool.id);
        let mut its_lanes = lanes.all.values().filter(|lane| lane.pool.id == pool.id);
        its_lanes.try_for_each(|lane| lane.lock().map(|mut lane| lane.close()))
    }

    /// Gives up the lanes, and the memory that blocks which outlive the allocator do not need. The
    /// lanes hold this pool, and live blocks hold their lanes.
    pub(crate) fn close(&self) {
        self.ledger.host.close();
        let own = self.own_memory().asked();
        let drained = own.drain(Freed::is_a_value).and_then(|_| own.drain(|_| true));
        let Ok(mut lanes) = self.lanes() else { return };
        let refreshed = lanes.refresh(None, None, false);
        drop(lanes);
        // What is not released now is when the last lane goes.
        let _ = refreshed.and_then(|()| self.mover()?.release_idle());
        let _ = self.release_chunks(&own.gate, false);
        if let Ok(mut pending) = own.pending()
            && !pending.is_empty()
        {
            tracing::warn!(?drained, "freed memory was leaked: work may still use it");
            std::mem::forget(std::mem::replace(&mut *pending, Pending::new()));
        }
        let (Ok(mover), Ok(mut lanes)) = (self.mover(), self.lanes()) else { return };
        let (all, _shelf) = lanes.take_all();
        // A lane waits for its work when it is dropped.
        drop((lanes, mover));
        for lane in all.into_values() {
            if lane.lock().is_ok_and(|lane| lane.blocks.live().any(|block| block.raw)) {
                tracing::warn!("an allocator was dropped before its raw blocks, which are leaked");
                std::mem::forget(lane);
            }
        }
    }
}

impl<B: AllocatorBackend> Drop for PagePool<B> {
    fn drop(&mut self) {
        owners::sweep();
    }
}

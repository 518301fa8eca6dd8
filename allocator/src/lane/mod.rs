//! One stream's share of an allocator. A hit and a free take this lane's lock, and no other.

pub(crate) mod cache;
mod deferred;
mod request;
mod timeline;

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

use pageloom_hal::{Error, ErrorKind, ProcessGuard, Result, Stream};

use crate::AllocatorBackend;
use crate::fit::{Arena, Block, Page, UNIT};
use crate::pool::{Pool, ViewId};
use deferred::Deferred;
pub(crate) use request::{Class, Place, Placed, Request};
pub(crate) use timeline::Marker;
use timeline::Timeline;

/// Aligned so that two threads' lanes share no cache line.
#[repr(align(128))]
pub(crate) struct Lane<B: AllocatorBackend> {
    state: Mutex<LaneState<B>>,
    pub process: ProcessGuard,
    pub stream: Stream<B>,
    /// Keeps the pages mapped for blocks that outlive their allocator.
    pool: Arc<Mutex<Pool<B>>>,
}

pub(crate) struct LaneState<B: AllocatorBackend> {
    pub live_bytes: usize,
    pub live_block_count: usize,
    /// `live_bytes` may rise to this without a look at the other lanes. The allowances add up to
    /// no more than the peak of live bytes, which so stays exact with no shared counter.
    pub allowance: usize,
    /// Whether a free that leaves a page idle records a fence. If not, `last_free` stands for
    /// every page's epoch, and its fence is recorded when it is needed.
    eager: bool,
    /// The epoch that covers every free so far.
    last_free: u64,
    arenas: [Arena; 2],
    pub timeline: Timeline<B>,
    /// For each view that a block lies in, its pages' homes, which are marked as used.
    stitched: BTreeMap<ViewId, Vec<Block>>,
    /// Views whose block was freed in an epoch that has not passed.
    left_views: BTreeMap<ViewId, u64>,
    deferred: VecDeque<Deferred<B>>,
}

/// A lane whose lock is held.
pub(crate) struct Locked<'a, B: AllocatorBackend> {
    pub stream: &'a Stream<B>,
    state: MutexGuard<'a, LaneState<B>>,
}

/// Locks the allocator's state. After a panic within it, its records cannot be trusted.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.lock().map_err(|_| {
        Error::new(ErrorKind::Other, "the allocator is unusable after an earlier panic")
    })
}

impl<B: AllocatorBackend> Lane<B> {
    pub(crate) fn new(stream: &Stream<B>, pool: &Arc<Mutex<Pool<B>>>, granule: usize) -> Self {
        let state = LaneState {
            live_bytes: 0,
            live_block_count: 0,
            allowance: 0,
            eager: true,
            last_free: 0,
            arenas: [Arena::new(granule), Arena::new(granule)],
            timeline: Timeline::new(),
            stitched: BTreeMap::new(),
            left_views: BTreeMap::new(),
            deferred: VecDeque::new(),
        };
        let process = stream.device().process();
        Self { state: Mutex::new(state), process, stream: stream.clone(), pool: Arc::clone(pool) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<Locked<'_, B>> {
        Ok(Locked { stream: &self.stream, state: lock(&self.state)? })
    }

    /// Serves `request` from a free block, if one fits.
    #[inline]
    pub(crate) fn hit(&self, request: Request) -> Option<Placed> {
        let mut lane = self.lock().ok()?;
        if request.len > lane.allowance - lane.live_bytes {
            return None;
        }
        let class = request.class();
        let placed = if request.alignment == UNIT {
            let (block, address) = lane.arena(class).allocate(request.size())?;
            Placed { place: Place::Home(class, block), address }
        } else {
            lane.search(class, request)?
        };
        lane.live_bytes += request.len;
        lane.live_block_count += 1;
        Some(placed)
    }

    /// Frees a block of `len` bytes, which was also used on the streams `others`.
    #[inline]
    pub(crate) fn free(&self, place: Place, len: usize, others: &[Stream<B>]) {
        let Ok(mut lane) = self.process.check().and_then(|()| self.lock()) else { return };
        lane.live_bytes -= len;
        lane.live_block_count -= 1;
        lane.last_free = lane.timeline.current();
        let left_a_page_idle =
            if others.is_empty() { lane.reclaim(place) } else { lane.defer(place, len, others) };
        // A deferred block comes back when the stream may be gone, and its pages then need a
        // fence behind every free.
        if left_a_page_idle || (lane.eager && !lane.deferred.is_empty()) {
            lane.record();
        }
    }
}

impl<B: AllocatorBackend> LaneState<B> {
    #[inline]
    pub(crate) fn arena(&mut self, class: Class) -> &mut Arena {
        &mut self.arenas[class as usize]
    }

    pub(crate) fn arenas(&self) -> impl Iterator<Item = (Class, &Arena)> {
        [Class::Small, Class::Large].into_iter().zip(&self.arenas)
    }

    /// Takes a block from the arena `class`, if any free block there fits. It counts nothing.
    pub(crate) fn search(&mut self, class: Class, request: Request) -> Option<Placed> {
        let (block, address) = self.arena(class).allocate_aligned(
            request.size(),
            request.alignment,
            request.padded(),
        )?;
        Some(Placed { place: Place::Home(class, block), address })
    }

    /// Gives a freed block's bytes back. Says whether a page now needs a fence.
    #[inline]
    fn reclaim(&mut self, place: Place) -> bool {
        let epoch = self.eager.then_some(self.last_free);
        match place {
            Place::Home(class, block) => self.arena(class).free(block, epoch),
            Place::View(view) => self.leave_view(view, epoch),
        }
    }

    /// The pages go home. The view stays mapped, so that they can come back to it at no cost.
    #[cold]
    fn leave_view(&mut self, view: ViewId, epoch: Option<u64>) -> bool {
        self.left_views.insert(view, self.last_free);
        for home in self.stitched.remove(&view).unwrap_or_default() {
            self.arena(Class::Large).free(home, epoch);
        }
        self.eager
    }

    pub(crate) fn enter_view(&mut self, view: ViewId, homes: Vec<Block>) {
        self.stitched.insert(view, homes);
    }

    /// Whether a block, or work that may not have finished, uses the addresses of `view`.
    pub(crate) fn uses_view(&self, view: ViewId) -> bool {
        self.stitched.contains_key(&view) || self.left_views.contains_key(&view)
    }

    /// The epoch that covers the last use of one of its idle pages.
    pub(crate) fn epoch_of(&self, page: &Page) -> u64 {
        if self.eager { page.epoch } else { self.last_free }
    }

    /// Whether it has no block, and no work that touches a page.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.live_block_count == 0
            && self.deferred.is_empty()
            && self.timeline.has_passed(self.last_free)
    }

    /// The markers behind every idle page and deferred block. The lane was refreshed.
    pub(crate) fn markers_behind_frees(&self) -> Vec<Marker<B>> {
        // A free that left no page idle may have no marker yet.
        let last = self.timeline.marker(self.last_free.min(self.timeline.current() - 1));
        self.deferred_markers().chain(last).cloned().collect()
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    /// Ends the current epoch with a fence. The stream must be known to be alive.
    #[inline(never)]
    fn record(&mut self) -> u64 {
        self.state.timeline.record(self.stream)
    }

    /// Makes the stream wait for `markers` on the device, and returns an epoch that covers them.
    /// They are all fences, and the stream must be known to be alive.
    pub(crate) fn wait_on_device(&mut self, markers: &[Marker<B>]) -> Result<u64> {
        markers.iter().filter_map(Marker::fence).try_for_each(|fence| self.stream.wait(fence))?;
        self.last_free = self.record();
        Ok(self.last_free)
    }

    /// Fences may be put off only while they can be recorded at any time.
    pub(crate) fn allow_late_fences(&mut self, allow: bool) {
        let eager = !(allow && self.stream.is_durable());
        if eager && !self.eager {
            let LaneState { timeline, arenas, last_free, .. } = &mut *self.state;
            timeline.close(*last_free, self.stream, true);
            arenas.iter_mut().for_each(|arena| arena.stamp_all(*last_free));
        }
        self.eager = eager;
    }

    /// Learns how far the streams have come. `in_use` says that the caller has passed this lane's
    /// stream in, so that it is alive.
    pub(crate) fn refresh(&mut self, in_use: bool) -> Result<()> {
        self.reclaim_deferred()?;
        let usable = in_use || self.stream.is_durable();
        let LaneState { timeline, left_views, last_free, eager, .. } = &mut *self.state;
        // An eager lane has a marker for each idle page already.
        timeline.close(if *eager { 0 } else { *last_free }, self.stream, usable);
        timeline.poll()?;
        left_views.retain(|_, epoch| !timeline.has_passed(*epoch));
        Ok(())
    }

    fn wait_for_frees(&mut self) -> Result<()> {
        let (last_free, durable) = (self.last_free, self.stream.is_durable());
        self.state.timeline.close(last_free, self.stream, durable);
        let markers = self.markers_behind_frees();
        if !markers.is_empty() && durable && self.stream.is_capturing()? {
            return Err(Error::invalid("a graph is being captured"));
        }
        markers.iter().try_for_each(Marker::wait)
    }
}

impl<B: AllocatorBackend> Drop for Lane<B> {
    fn drop(&mut self) {
        // The last lane takes the pool with it, and an unmap waits for nothing.
        let waited = self.process.check().and_then(|()| self.lock()?.wait_for_frees());
        if let Err(error) = waited {
            std::mem::forget(Arc::clone(&self.pool));
            if self.process.check().is_ok() {
                tracing::warn!(%error, "an allocator's pages were leaked: work may still use them");
            }
        }
    }
}

impl<B: AllocatorBackend> Deref for Locked<'_, B> {
    type Target = LaneState<B>;

    #[inline]
    fn deref(&self) -> &LaneState<B> {
        &self.state
    }
}

impl<B: AllocatorBackend> DerefMut for Locked<'_, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut LaneState<B> {
        &mut self.state
    }
}

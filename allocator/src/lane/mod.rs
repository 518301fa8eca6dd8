//! One stream's share of an allocator. A hit and a free take this lane's lock, and no other.

mod by_address;
mod deferred;
mod layout;
mod order;
pub(crate) mod peak;

use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use pageloom_hal::{ProcessGuard, Result, Stream};

use crate::AllocatorBackend;
use crate::allocator::builder::Settings;
pub(crate) use crate::base::request::{Class, Place, Placed, Request, block_size};
use crate::base::sync::{Mutex, QuickGuard, QuickLock};
use crate::fit::{Arena, Block, Tenant, UNIT};
use crate::order::pending::Deferred;
use crate::order::timeline::Timeline;
use crate::owners::{self, Owner};
use crate::page_pool::{Ledger, Pool};
use crate::resource::ResourceId;
pub(crate) use by_address::{Behind, add_other};

/// Requests up to this size have pages of their own, so that they pin no large ones.
const LARGEST_SMALL: usize = 1 << 20;

/// A set of an allocator's blocks that shares no page with the rest. It has a lane for each stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domain {
    pub id: ResourceId,
    pub kind: DomainKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DomainKind {
    Ordinary,
    /// Its pages stay where they are, idle or not, until it is closed.
    Fixed,
    /// Its blocks lie at their pages' homes, and can be put to sleep.
    Tag,
}

impl Domain {
    pub(crate) fn new(kind: DomainKind) -> Self {
        Self { id: ResourceId::unique(), kind }
    }

    pub(crate) fn is_fixed(self) -> bool {
        self.kind == DomainKind::Fixed
    }
}

/// Aligned so that two threads' lanes share no cache line.
#[repr(align(128))]
pub(crate) struct Lane<B: AllocatorBackend> {
    state: QuickLock<LaneState<B>>,
    ledger: Arc<Ledger<B>>,
    pub process: ProcessGuard,
    pub stream: Stream<B>,
    pub domain: Domain,
    /// Each block has pages of its own, which its free gives back.
    pub is_guarded: bool,
    /// What all its blocks have in common.
    owner: Owner,
    pub this: Weak<Self>,
    /// Keeps the pages mapped for blocks that outlive their allocator.
    pub pool: Arc<Mutex<Pool<B>>>,
}

pub(crate) struct LaneState<B: AllocatorBackend> {
    pub live_bytes: usize,
    pub live_block_count: usize,
    /// The most that `live_bytes` has been since the pool last looked.
    pub peak_bytes: usize,
    /// Whether it reports each change of `live_bytes` to the ledger's tally.
    pub is_tallied: bool,
    largest_small: usize,
    /// Whether a free that leaves a page idle records a fence. If not, `last_free` stands for
    /// every page's epoch, and its fence is recorded when it is needed.
    eager: bool,
    /// After so many more fences it stops being eager, unless another lane has missed meanwhile.
    fences_left: u64,
    /// The epoch that covers every free so far.
    last_free: u64,
    /// Nobody can allocate in its domain any more.
    pub closed: bool,
    /// Its pages keep their addresses, but may have no memory.
    pub asleep: bool,
    arenas: [Arena; 2],
    pub timeline: Timeline<B>,
    /// Each view that a block lies in, by its address.
    stitched: BTreeMap<usize, Stitched>,
    /// Views whose block was freed in an epoch that has not passed.
    left_views: BTreeMap<usize, u64>,
    /// The other streams that each raw block is used on, if any.
    recorded: HashMap<usize, Vec<Stream<B>>>,
    deferred: Deferred<(Placed, usize), B>,
    /// Freed blocks that the graphs of a fixed domain may use until it is closed.
    kept: Vec<(ResourceId, Placed, usize)>,
}

struct Stitched {
    /// The homes of its pages, which are marked as used.
    homes: Vec<Block>,
    /// While the block is live.
    tenant: Option<Tenant>,
}

/// A lane whose lock is held.
pub(crate) struct Locked<'a, B: AllocatorBackend> {
    pub lane: &'a Lane<B>,
    state: QuickGuard<'a, LaneState<B>>,
}

impl<B: AllocatorBackend> Lane<B> {
    pub(crate) fn new(
        stream: &Stream<B>,
        domain: Domain,
        pool: &Arc<Mutex<Pool<B>>>,
        ledger: &Arc<Ledger<B>>,
        settings: &Settings,
    ) -> Arc<Self> {
        // A fence that is put off stands behind all newer work, and has seldom passed. That costs
        // nothing only if a move needs no unmap, and the fence can be recorded from any thread.
        let needs_every_fence = !domain.is_fixed()
            && (stream.is_per_thread()
                || settings.guard
                || !(settings.aliasing || settings.chunked));
        let state = LaneState {
            live_bytes: 0,
            live_block_count: 0,
            peak_bytes: 0,
            is_tallied: false,
            // Where pages cannot move, a second arena only splits what is free.
            largest_small: if domain.is_fixed() || settings.chunked { 0 } else { LARGEST_SMALL },
            eager: needs_every_fence,
            fences_left: if needs_every_fence { u64::MAX } else { 0 },
            last_free: 0,
            closed: false,
            asleep: false,
            arenas: [Arena::new(settings.granule), Arena::new(settings.granule)],
            timeline: Timeline::new(),
            stitched: BTreeMap::new(),
            left_views: BTreeMap::new(),
            recorded: HashMap::new(),
            deferred: Deferred::new(),
            kept: Vec::new(),
        };
        Arc::new_cyclic(|this| Self {
            state: QuickLock::new(state),
            ledger: Arc::clone(ledger),
            process: stream.device().process(),
            stream: stream.clone(),
            domain,
            is_guarded: settings.guard && !domain.is_fixed(),
            owner: Owner::of_pool(domain.id, stream.device(), settings.kind),
            this: this.clone(),
            pool: Arc::clone(pool),
        })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Locked<'_, B>> {
        Ok(Locked { lane: self, state: self.state.lock()? })
    }

    /// Serves `request` from a free block, if one fits.
    #[inline]
    pub(crate) fn hit(&self, request: Request) -> Option<Placed> {
        self.hit_if(request, |_| true)
    }

    /// The same, if the lane's state passes `check`.
    #[inline(always)]
    pub(crate) fn hit_if(
        &self,
        request: Request,
        check: impl FnOnce(&LaneState<B>) -> bool,
    ) -> Option<Placed> {
        let mut lane = self.lock().ok()?;
        if lane.asleep || self.is_guarded || !check(&lane) {
            return None;
        }
        let class = lane.class_of(request.padded());
        let placed = if request.alignment == UNIT {
            let (block, address) = lane.arena(class).allocate(request.size())?;
            Placed { place: Place::Home(class, block), address }
        } else {
            lane.search(class, request)?
        };
        lane.enter(placed, request);
        Some(placed)
    }

    /// Frees a block of `len` bytes, which was also used on the streams `others`.
    #[inline(always)]
    pub(crate) fn free(&self, placed: Placed, len: usize, others: &[Stream<B>]) {
        if let Ok(mut lane) = self.process.check().and_then(|()| self.lock()) {
            lane.free(placed, len, others);
            lane.unlock_after_a_free();
        }
    }
}

impl<B: AllocatorBackend> LaneState<B> {
    #[inline]
    pub(crate) fn class_of(&self, size: usize) -> Class {
        if size <= self.largest_small { Class::Small } else { Class::Large }
    }

    #[inline]
    pub(crate) fn arena(&mut self, class: Class) -> &mut Arena {
        &mut self.arenas[class as usize]
    }

    pub(crate) fn arenas(&self) -> impl Iterator<Item = (Class, &Arena)> {
        [Class::Small, Class::Large].into_iter().zip(&self.arenas)
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.arenas.iter().map(Arena::page_bytes).sum()
    }

    /// The bytes of its pages, unless they are asleep.
    pub(crate) fn awake_page_bytes(&self) -> usize {
        if self.asleep { 0 } else { self.page_bytes() }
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

    #[cold]
    fn let_view(&mut self, view: usize, tenant: Option<Tenant>) {
        self.stitched.entry(view).and_modify(|stitched| stitched.tenant = tenant);
    }

    /// Gives a freed block's bytes back. Says whether a page now needs a fence.
    #[inline(always)]
    fn reclaim(&mut self, placed: Placed) -> bool {
        let epoch = self.eager.then_some(self.last_free);
        match placed.place {
            Place::Home(class, block) => self.arena(class).free(block, epoch),
            Place::View => self.leave_view(placed.address, epoch),
        }
    }

    /// The pages go home. The view stays mapped, so that they can come back to it at no cost.
    #[cold]
    fn leave_view(&mut self, view: usize, epoch: Option<u64>) -> bool {
        self.left_views.insert(view, self.last_free);
        for home in self.stitched.remove(&view).into_iter().flat_map(|stitched| stitched.homes) {
            self.arena(Class::Large).free(home, epoch);
        }
        self.eager
    }

    pub(crate) fn enter_view(&mut self, view: usize, homes: Vec<Block>) {
        self.stitched.insert(view, Stitched { homes, tenant: None });
    }

    /// Whether a block, or work that may not have finished, uses the addresses of `view`.
    pub(crate) fn uses_view(&self, view: usize) -> bool {
        self.stitched.contains_key(&view) || self.left_views.contains_key(&view)
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    #[inline(always)]
    fn unlock_after_a_free(self) {
        let lane = self.lane;
        drop(self);
        if lane.is_guarded {
            Pool::unmap_freed_blocks(&lane.pool);
        }
    }

    /// Counts a block as live.
    #[inline(always)]
    pub(crate) fn enter(&mut self, placed: Placed, Request { len, raw, .. }: Request) {
        self.live_bytes += len;
        self.live_block_count += 1;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        if self.is_tallied {
            self.lane.ledger.tally.add(len, self.lane.ledger.lent_bytes());
        }
        match placed.place {
            Place::Home(class, block) => self.arena(class).enter(block, len, raw),
            Place::View => {
                self.let_view(placed.address, Some(Tenant { start: placed.address, len, raw }))
            }
        }
    }

    /// Counts a block as freed. Its bytes are not free yet.
    #[inline(always)]
    fn leave(&mut self, placed: Placed, len: usize) {
        self.live_bytes -= len;
        self.live_block_count -= 1;
        if self.is_tallied {
            self.lane.ledger.tally.remove(len);
        }
        self.last_free = self.timeline.current();
        match placed.place {
            Place::Home(class, block) => self.arena(class).leave(block),
            Place::View => self.let_view(placed.address, None),
        }
    }

    #[inline(always)]
    fn free(&mut self, placed: Placed, len: usize, others: &[Stream<B>]) {
        self.leave(placed, len);
        let left_a_page_idle =
            if others.is_empty() { self.reclaim(placed) } else { self.defer(placed, len, others) };
        // A deferred block comes back when the stream may be gone, and its pages then need a
        // fence behind every free.
        if left_a_page_idle || (self.eager && !self.deferred.is_empty()) {
            self.record_for_takers();
        } else if self.live_block_count == 0 {
            self.record_last_chance();
        }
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
        owners::sweep();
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

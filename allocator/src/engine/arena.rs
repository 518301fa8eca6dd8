//! An arena is one stream's part of one pool: its pages, and how far the stream has come.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut, Range};

use foldhash::HashMap;
use pageloom_hal::Stream;
use rangemap::RangeSet;
use slab::Slab;

use crate::base::{AllocatorBackend, ArenaKey, PoolId, ResourceId, Settings};
use crate::heap::Group;
use crate::policy::{HEAP_COUNT, Heap, MEDIUM, SMALL, Table};
use crate::stream::{SyncPoint, Timeline};

pub(super) type ArenaId = usize;

/// Stands in the place of a heap for the blocks that lie in an alias.
pub(super) const IN_ALIAS: Heap = HEAP_COUNT;

/// Each arena has free lists of its own for each heap.
#[inline]
pub(super) fn group(arena: ArenaId, heap: Heap) -> Group {
    arena * (HEAP_COUNT + 1) + heap
}

#[inline]
pub(super) fn ungroup(group: Group) -> (ArenaId, Heap) {
    (group / (HEAP_COUNT + 1), group % (HEAP_COUNT + 1))
}

/// Only a tag's arenas are ever anything but awake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Awake,
    /// A sleep, a wake or a move is under way. No block is allocated, and no page comes or goes.
    Frozen,
    /// The device's pages have no memory. They keep their addresses.
    Asleep,
}

/// What all arenas of a tag have in common.
#[derive(Clone, Copy, Default)]
pub(super) struct TagState {
    pub phase: Phase,
    pub is_on_host: bool,
}

pub(super) struct Arena<B: AllocatorBackend> {
    pub pool: PoolId,
    pub stream: Stream<B>,
    /// Chooses the heap for each of its requests.
    pub table: Table,
    pub timeline: Timeline<B>,
    /// The epoch of its latest free.
    pub last_free: u64,
    pub live_bytes: usize,
    pub live_block_count: usize,
    /// The part of `live_bytes` that lies in host pages.
    pub live_host_bytes: usize,
    pub deferred_count: usize,
    /// The addresses of its pages, by heap.
    pub pages: [RangeSet<usize>; HEAP_COUNT],
    pub page_bytes: [usize; HEAP_COUNT],
    /// Its pages on the device serve one block each, and are released after the free. That is for spilled
    /// blocks, and for the setting `guard`.
    pub is_single_use: bool,
    pub is_on_host: bool,
    /// Some of its pages were swapped out for a neighbour. Until they are back, none of its idle pages is reused.
    pub is_swapped: bool,
    pub phase: Phase,
    /// Nobody can allocate in its pool any more.
    pub is_closed: bool,
    /// It is among `Arenas::listed`.
    is_listed: bool,
    /// How many claims and misses are at work on its pages without the state lock.
    pub pin_count: usize,
    /// How many imports of other processes map blocks in its pages.
    pub import_count: usize,
    /// The block of each unopened ticket in its pages.
    pub sent: BTreeMap<u64, Range<usize>>,
}

impl<B: AllocatorBackend> Arena<B> {
    /// Graphs may use its free blocks at any time, so it keeps all of its pages.
    pub(super) fn is_open_and_fixed(&self) -> bool {
        self.pool.is_fixed() && !self.is_closed
    }

    /// Whether any request for device memory may take its idle pages.
    pub(super) fn shares_its_pages(&self) -> bool {
        let is_special =
            self.is_single_use || self.is_on_host || self.is_swapped || self.is_open_and_fixed();
        self.phase == Phase::Awake && !is_special
    }

    /// Whether its idle pages are released as soon as no work uses them.
    pub(super) fn discards_its_pages(&self) -> bool {
        match self.phase {
            Phase::Awake => {
                self.is_single_use || self.is_swapped || (self.is_on_host && self.is_closed)
            }
            Phase::Frozen => false,
            Phase::Asleep => !self.is_open_and_fixed(),
        }
    }

    #[inline]
    pub(super) fn can_have_host_pages(&self) -> bool {
        self.is_on_host || self.pool.spills || self.is_swapped
    }

    /// Whether any thread can use the stream now. A stream's owner may destroy it after its last block
    /// is freed, or earlier if the stream is transient.
    pub(super) fn stream_is_alive(&self) -> bool {
        let stream = &self.stream;
        stream.is_durable()
            || (self.live_block_count > 0 && !stream.is_per_thread() && !stream.is_transient())
    }

    /// Whether it may have further requests, as far as can be told.
    pub(super) fn may_want_its_pages(&self) -> bool {
        !self.is_closed && self.stream_is_alive() && !self.stream.is_last_clone()
    }

    /// Makes sure that a sync point stands behind every free so far. Without `can_use_the_stream`, that
    /// is a point of the whole device.
    pub(super) fn end_epoch(&mut self, can_use_the_stream: bool) {
        if self.is_open_and_fixed() || self.timeline.is_complete(self.last_free) {
            return;
        }
        let has_ended = self.last_free < self.timeline.current();
        // No fence on one stream covers a graph, which is replayed on any stream.
        if can_use_the_stream && !self.pool.is_fixed() {
            if !has_ended || self.timeline.lacks_a_fence() {
                self.timeline.end_epoch(SyncPoint::record(&self.stream));
            }
        } else if !has_ended {
            self.timeline.end_epoch(SyncPoint::of_device(self.stream.device()));
        }
    }

    /// The ids that `Arenas::of` finds it by.
    fn owners(&self) -> impl Iterator<Item = ResourceId> + use<B> {
        [self.pool.id].into_iter().chain(self.pool.tag)
    }
}

pub(super) struct Arenas<B: AllocatorBackend> {
    all: Slab<Arena<B>>,
    by_key: HashMap<ArenaKey, ArenaId>,
    /// Each arena under the id of its pool, and under that of its tag.
    by_owner: BTreeSet<(ResourceId, ArenaId)>,
    /// Every arena that has an idle page, a deferred block or no page at all. A miss visits no others.
    listed: Vec<ArenaId>,
    /// The latest epoch of any arena that was removed. A new arena's epochs come after it, so an
    /// epoch that was noted for an id's earlier arena counts as complete.
    last_removed_epoch: u64,
}

impl<B: AllocatorBackend> Arenas<B> {
    pub(super) fn new() -> Self {
        let (all, by_key, by_owner, listed, last_removed_epoch) = Default::default();
        Self { all, by_key, by_owner, listed, last_removed_epoch }
    }

    #[inline]
    pub(super) fn find(&self, key: ArenaKey) -> Option<ArenaId> {
        self.by_key.get(&key).copied()
    }

    pub(super) fn add(
        &mut self,
        pool: PoolId,
        stream: &Stream<B>,
        settings: &Settings,
        tag: TagState,
    ) -> ArenaId {
        let (usual, is_fixed) = (Table::new(settings), pool.is_fixed());
        let is_single_use = pool.spills || (settings.guard && !is_fixed);
        let table = if is_single_use {
            usual.with_one_heap(SMALL)
        } else if is_fixed && settings.chunks.is_none() {
            // It can release no page, so each of its pages must suit every block.
            usual.with_one_heap(MEDIUM)
        } else {
            usual
        };
        let id = self.all.insert(Arena {
            pool,
            stream: stream.clone(),
            table,
            timeline: Timeline::after(self.last_removed_epoch),
            last_free: 0,
            live_bytes: 0,
            live_block_count: 0,
            live_host_bytes: 0,
            deferred_count: 0,
            pages: Default::default(),
            page_bytes: Default::default(),
            is_single_use,
            is_on_host: tag.is_on_host && !is_fixed,
            is_swapped: false,
            phase: tag.phase,
            is_closed: false,
            is_listed: false,
            pin_count: 0,
            import_count: 0,
            sent: BTreeMap::new(),
        });
        self.by_key.insert(pool.arena_key(stream), id);
        self.by_owner.extend(self.all[id].owners().map(|owner| (owner, id)));
        self.list(id);
        id
    }

    pub(super) fn get(&self, id: ArenaId) -> Option<&Arena<B>> {
        self.all.get(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ArenaId, &Arena<B>)> {
        self.all.iter()
    }

    /// The arenas of a pool. Those of a tag include the arenas of its fixed pools.
    pub(super) fn of(&self, owner: ResourceId) -> Vec<ArenaId> {
        self.by_owner.range((owner, 0)..=(owner, ArenaId::MAX)).map(|&(_, id)| id).collect()
    }

    pub(super) fn listed(&self) -> &[ArenaId] {
        &self.listed
    }

    #[inline]
    pub(super) fn list(&mut self, id: ArenaId) {
        if !std::mem::replace(&mut self.all[id].is_listed, true) {
            self.listed.push(id);
        }
    }

    /// Takes the arenas off the list that have no reason to be there, and removes those that have no
    /// page and no work. It returns the removed ones, since the drop of a stream can run a user's code.
    pub(super) fn shorten_the_list(
        &mut self,
        has_idle_pages: impl Fn(ArenaId, &Arena<B>) -> bool,
    ) -> Vec<Arena<B>> {
        let mut removed = Vec::new();
        for id in std::mem::take(&mut self.listed) {
            let arena = &mut self.all[id];
            let has_pages = arena.page_bytes != [0; HEAP_COUNT];
            let offers_pages = !arena.is_open_and_fixed() && has_idle_pages(id, arena);
            let is_busy = !has_pages && !arena.timeline.is_complete(arena.last_free);
            if offers_pages || is_busy || arena.deferred_count > 0 || arena.pin_count > 0 {
                self.listed.push(id);
            } else if has_pages {
                arena.is_listed = false;
            } else {
                removed.push(self.remove(id));
            }
        }
        removed
    }

    fn remove(&mut self, id: ArenaId) -> Arena<B> {
        let arena = self.all.remove(id);
        self.by_key.remove(&arena.pool.arena_key(&arena.stream));
        for owner in arena.owners() {
            self.by_owner.remove(&(owner, id));
        }
        self.last_removed_epoch = self.last_removed_epoch.max(arena.timeline.current());
        arena
    }
}

impl<B: AllocatorBackend> Index<ArenaId> for Arenas<B> {
    type Output = Arena<B>;

    #[inline]
    fn index(&self, id: ArenaId) -> &Arena<B> {
        &self.all[id]
    }
}

impl<B: AllocatorBackend> IndexMut<ArenaId> for Arenas<B> {
    #[inline]
    fn index_mut(&mut self, id: ArenaId) -> &mut Arena<B> {
        &mut self.all[id]
    }
}

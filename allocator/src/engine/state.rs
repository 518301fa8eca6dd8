//! All records of an allocator, which one lock guards. A hit and a free need nothing else.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use pageloom_hal::{Error, Result, Stream};
use rangemap::RangeSet;

use super::arena::{Arena, ArenaId, Arenas, IN_ALIAS, Phase, TagState, group, ungroup};
use super::chunks::Chunk;
use super::headroom::Headroom;
use super::lease::Leases;
use super::notices::SpillWatch;
use crate::base::{
    AllocatorBackend, ArenaKey, Chunking, PoolId, Request, ResourceId, Settings, Stats, Trend,
    UNIT, add_other,
};
use crate::heap::{Block, Blocks, FreeBlock};
use crate::pages::{Aliases, Space};
use crate::policy::{Budget, HEAP_COUNT, Heap};
use crate::stream::{CaptureGuard, Deferred, SyncPoint};

/// A block that has just been allocated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub block: Block,
    pub address: usize,
}

/// A freed block that another stream, a graph or another process may still use.
pub(super) struct DeferredBlock {
    pub block: Block,
    pub len: usize,
    /// The epoch of its free, on its own stream.
    epoch: u64,
}

pub(super) struct State<B: AllocatorBackend> {
    pub blocks: Blocks,
    pub arenas: Arenas<B>,
    pub aliases: Aliases,
    pub space: Space,
    /// The addresses of the pages that are on the host: their homes, and their places in the aliases that blocks use.
    pub host_pages: RangeSet<usize>,
    /// By address. Only a pool over an upstream has any.
    pub chunks: BTreeMap<usize, Chunk<B>>,
    pub deferred: Deferred<DeferredBlock, B>,
    /// The other streams that use a raw block, by its address.
    recorded: HashMap<usize, Vec<Stream<B>>>,
    pub leases: Leases<B>,
    /// A tag that is not here is awake, and on the device.
    pub tags: HashMap<ResourceId, TagState>,
    pub budget: Budget,
    /// The bytes of pages that the next turn is expected to use. It is set when a neighbour takes memory.
    pub expected_bytes: usize,
    pub headroom: Headroom<B>,
    pub spill_watch: SpillWatch,
    /// The figures that are counted as things happen. `stats::stats` adds the others.
    pub stats: Stats,
    pub trend: Trend,
    /// While this is set, no request is a hit. `chores::before_a_request` then has work, and clears it.
    pub has_chores: bool,
    pub settings: Settings,
    guard: CaptureGuard,
}

impl<B: AllocatorBackend> State<B> {
    pub(super) fn new(settings: &Settings, guard: &CaptureGuard) -> Self {
        Self {
            blocks: Blocks::new(),
            arenas: Arenas::new(),
            aliases: Aliases::default(),
            space: Space::default(),
            host_pages: RangeSet::new(),
            chunks: BTreeMap::new(),
            deferred: Deferred::new(),
            recorded: HashMap::default(),
            leases: Leases::default(),
            tags: HashMap::default(),
            budget: Budget::new(settings),
            expected_bytes: 0,
            headroom: Headroom::new(settings),
            spill_watch: SpillWatch::Off,
            stats: Stats::default(),
            trend: Trend::default(),
            has_chores: false,
            settings: settings.clone(),
            guard: guard.clone(),
        }
    }

    /// Serves a usual request from a free block of its arena, in constant time, if `check` agrees.
    #[inline(always)]
    pub(super) fn hit(
        &mut self,
        key: ArenaKey,
        request: Request,
        check: impl FnOnce(&Arena<B>) -> bool,
    ) -> Option<Placed> {
        let (id, size) = (self.arenas.find(key)?, request.size());
        let arena = &self.arenas[id];
        let is_usual =
            request.alignment == UNIT && arena.phase == Phase::Awake && !arena.is_single_use;
        if !is_usual || self.has_chores || self.is_unsplit() || !check(arena) {
            return None;
        }
        let block = self.blocks.allocate(group(id, arena.table.heap_for(size)), size)?;
        Some(self.enter(id, block, request))
    }

    /// Serves any request from a free block of the arena `id` in `heap`, if one fits.
    pub(super) fn fit(&mut self, id: ArenaId, heap: Heap, request: Request) -> Option<Placed> {
        let sizes = (request.size(), request.padded());
        let (free, start) = self.blocks.best_fit(group(id, heap), sizes, request.alignment)?;
        let end = if self.is_unsplit() { free.range.end } else { start + request.size() };
        let block = self.blocks.take(&free, start..end);
        Some(self.enter(id, block, request))
    }

    /// Serves a request at `address`, if all of the block is free there in the arena `id`.
    pub(super) fn fit_at(
        &mut self,
        id: ArenaId,
        address: usize,
        request: Request,
    ) -> Option<Placed> {
        let range = address..address.checked_add(request.size())?;
        let is_around =
            |free: &FreeBlock| free.range.start <= range.start && range.end <= free.range.end;
        let free = (0..HEAP_COUNT)
            .flat_map(|heap| self.blocks.free_blocks(group(id, heap), range.len()))
            .find(is_around)?;
        let block = self.blocks.take(&free, range);
        Some(self.enter(id, block, request))
    }

    #[inline]
    fn is_unsplit(&self) -> bool {
        self.settings.chunks == Some(Chunking::Unsplit)
    }

    /// The arena for a request on `stream`. It is added if there is none.
    pub(super) fn arena_for(&mut self, pool: PoolId, stream: &Stream<B>) -> Result<ArenaId> {
        let id = self.arena_even_if_asleep(pool, stream);
        if self.arenas[id].phase != Phase::Awake {
            return Err(Error::invalid(
                "cannot allocate under a tag that is asleep: wake it first",
            ));
        }
        Ok(id)
    }

    pub(super) fn arena_even_if_asleep(&mut self, pool: PoolId, stream: &Stream<B>) -> ArenaId {
        if let Some(id) = self.arenas.find(pool.arena_key(stream)) {
            return id;
        }
        let tag = pool.tag.and_then(|tag| self.tags.get(&tag).copied());
        self.arenas.add(pool, stream, &self.settings, tag.unwrap_or_default())
    }

    /// Makes `block`, of the arena `id`, live.
    #[inline(always)]
    pub(super) fn enter(
        &mut self,
        id: ArenaId,
        block: Block,
        Request { len, raw, .. }: Request,
    ) -> Placed {
        self.blocks.enter(block, len, raw);
        self.count_live(len);
        self.stats.live_block_count += 1;
        let (arena, address) = (&mut self.arenas[id], self.blocks.range_of(block).start);
        arena.live_bytes += len;
        arena.live_block_count += 1;
        if arena.can_have_host_pages() {
            self.arenas[id].live_host_bytes += self.bytes_on_host(address..address + len);
        }
        Placed { block, address }
    }

    #[inline]
    pub(super) fn count_live(&mut self, len: usize) {
        self.stats.live_bytes += len;
        self.stats.peak_live_bytes = self.stats.peak_live_bytes.max(self.stats.live_bytes);
    }

    #[cold]
    pub(super) fn bytes_on_host(&self, range: Range<usize>) -> usize {
        let parts = self.host_pages.overlapping(&range);
        parts.map(|run| run.end.min(range.end) - run.start.max(range.start)).sum()
    }

    /// The alias whose block uses the page at `home`, and the page's address in it.
    pub(super) fn place_in_an_alias(&self, home: usize) -> Option<(usize, usize)> {
        self.aliases.place_in_use(home, |block| self.blocks.range_of(block).len())
    }

    /// The raw block that starts at `address`. If `size` is right, it is found sooner.
    #[inline(always)]
    pub(super) fn raw_block_at(&self, address: usize, size: usize) -> Option<Block> {
        self.blocks.live_block_at(address, size).filter(|live| live.raw).map(|live| live.block)
    }

    #[inline]
    pub(super) fn arena_of(&self, block: Block) -> &Arena<B> {
        &self.arenas[ungroup(self.blocks.group_of(block)).0]
    }

    /// Notes that the raw `block` is used on `stream` too.
    pub(super) fn record_stream(&mut self, block: Block, stream: &Stream<B>) {
        let own = &self.arenas[ungroup(self.blocks.group_of(block)).0].stream;
        if stream != own {
            add_other(
                self.recorded.entry(self.blocks.range_of(block).start).or_default(),
                own,
                stream,
            );
        }
    }

    #[inline]
    pub(super) fn take_recorded_streams(&mut self, address: usize) -> Vec<Stream<B>> {
        if self.recorded.is_empty() {
            Vec::new()
        } else {
            self.recorded.remove(&address).unwrap_or_default()
        }
    }

    /// Frees a live block, and returns its length. The streams `others` have used it too, and graphs
    /// may use it until `graphs_end`.
    #[inline(always)]
    pub(super) fn free(
        &mut self,
        block: Block,
        others: &[Stream<B>],
        graphs_end: Option<&SyncPoint<B>>,
    ) -> usize {
        let (len, address) = (self.blocks.leave(block), self.blocks.range_of(block).start);
        self.stats.live_bytes -= len;
        self.trend.note_free(len, self.stats.live_bytes);
        self.stats.live_block_count -= 1;
        let id = ungroup(self.blocks.group_of(block)).0;
        if self.arenas[id].can_have_host_pages() {
            self.arenas[id].live_host_bytes -= self.bytes_on_host(address..address + len);
        }
        let arena = &mut self.arenas[id];
        let epoch = arena.timeline.current();
        arena.live_bytes -= len;
        arena.live_block_count -= 1;
        arena.last_free = epoch;
        if arena.live_block_count == 0 {
            // This is the last chance of a fence, since the stream's owner may now destroy it.
            let stream = &arena.stream;
            let needs_a_fence =
                !(stream.is_durable() || stream.is_transient() || arena.pool.is_fixed());
            if needs_a_fence && !self.guard.has_device_order() {
                arena.end_epoch(true);
            }
        }
        if others.is_empty() && graphs_end.is_none() && self.leases.is_empty() {
            self.make_free(block, epoch);
        } else {
            self.defer(DeferredBlock { block, len, epoch }, others, graphs_end);
        }
        len
    }

    #[cold]
    fn defer(
        &mut self,
        freed: DeferredBlock,
        others: &[Stream<B>],
        graphs_end: Option<&SyncPoint<B>>,
    ) {
        let mut points: Vec<_> = others.iter().map(SyncPoint::at_a_free).collect();
        points.extend(graphs_end.cloned());
        if let Some(lease) = self.leases.remove(&self.blocks.range_of(freed.block).start) {
            points.extend(Some(lease.into_end()).filter(SyncPoint::is_open));
        }
        if points.is_empty() {
            return self.make_free(freed.block, freed.epoch);
        }
        let id = ungroup(self.blocks.group_of(freed.block)).0;
        self.arenas[id].deferred_count += 1;
        self.arenas.list(id);
        self.stats.deferred_bytes += freed.len;
        self.deferred.push(freed, points);
        // Without this, a job that never misses would pile up fences.
        while let Some(complete) = self.deferred.pop_complete() {
            self.reclaim(complete);
        }
    }

    fn reclaim(&mut self, DeferredBlock { block, len, epoch }: DeferredBlock) {
        self.arenas[ungroup(self.blocks.group_of(block)).0].deferred_count -= 1;
        self.stats.deferred_bytes -= len;
        self.make_free(block, epoch);
    }

    /// Puts `block`, which is not live, on its arena's free lists. Work of `epoch` may still use it.
    #[inline(always)]
    pub(super) fn make_free(&mut self, block: Block, epoch: u64) {
        let (id, heap) = ungroup(self.blocks.group_of(block));
        if heap == IN_ALIAS {
            return self.leave_alias(id, block, epoch);
        }
        if self.blocks.free(block, epoch) >= self.arenas[id].table.page_bytes(heap) {
            self.arenas.list(id);
        }
    }

    /// Frees the block's pages at their homes. The alias stays mapped, so that its next use costs nothing.
    #[cold]
    fn leave_alias(&mut self, id: ArenaId, block: Block, epoch: u64) {
        let address = self.blocks.range_of(block).start;
        if self.arenas[id].is_swapped
            && let Some(alias) = self.aliases.get(address)
        {
            self.host_pages.remove(address..address + alias.size);
        }
        self.blocks.remove(block);
        for home in self.aliases.leave(address, (id, epoch)) {
            self.blocks.free(home, epoch);
        }
        self.arenas.list(id);
    }

    /// Gives the arena `id` the new pages at `range`, as a block that is not free.
    pub(super) fn add_pages(
        &mut self,
        id: ArenaId,
        heap: Heap,
        range: Range<usize>,
        starts_chunk: bool,
    ) -> Block {
        let block = self.blocks.add(range, group(id, heap), starts_chunk);
        self.count_in(block);
        block
    }

    /// Gives the arena `id` the pages of `block`, which is not free.
    pub(super) fn transfer_pages(&mut self, block: Block, id: ArenaId, heap: Heap) {
        if self.blocks.group_of(block) != group(id, heap) {
            self.count_out(block);
            self.blocks.set_group(block, group(id, heap));
            self.count_in(block);
        }
    }

    /// Forgets the pages of `block`, which is not free, and returns their addresses.
    pub(super) fn remove_pages(&mut self, block: Block) -> Range<usize> {
        let range = self.blocks.range_of(block);
        self.count_out(block);
        self.blocks.remove(block);
        self.host_pages.remove(range.clone());
        range
    }

    fn count_in(&mut self, block: Block) {
        let ((id, heap), range) =
            (ungroup(self.blocks.group_of(block)), self.blocks.range_of(block));
        self.arenas[id].page_bytes[heap] += range.len();
        self.arenas[id].pages[heap].insert(range);
    }

    fn count_out(&mut self, block: Block) {
        let ((id, heap), range) =
            (ungroup(self.blocks.group_of(block)), self.blocks.range_of(block));
        self.arenas[id].page_bytes[heap] -= range.len();
        self.arenas[id].pages[heap].remove(range);
        self.arenas.list(id);
    }

    /// Makes sure that a sync point stands behind the frees of each listed arena. `callers_stream` is a stream
    /// that the caller has passed in, and so is alive.
    pub(super) fn end_epochs(&mut self, callers_stream: Option<&Stream<B>>) {
        let (permit, has_device_order) = (self.guard.enter(), self.guard.has_device_order());
        for index in 0..self.arenas.listed().len() {
            let id = self.arenas.listed()[index];
            let arena = &mut self.arenas[id];
            let is_usable = callers_stream == Some(&arena.stream)
                || (permit.is_some() && arena.stream_is_alive());
            arena.end_epoch(is_usable && !has_device_order);
        }
    }

    /// Takes back the deferred blocks that are complete.
    pub(super) fn reclaim_deferred(&mut self) -> Result<()> {
        let (complete, result) = self.deferred.take_complete(|_| true);
        for freed in complete {
            self.reclaim(freed);
        }
        result
    }

    /// Asks the driver how far the listed arenas' streams have come. Returns the arenas that are no
    /// longer needed, for the caller to drop without the lock.
    pub(super) fn poll(&mut self) -> Result<Vec<Arena<B>>> {
        self.reclaim_deferred()?;
        for index in 0..self.arenas.listed().len() {
            let id = self.arenas.listed()[index];
            self.arenas[id].timeline.poll()?;
        }
        Ok(self
            .arenas
            .shorten_the_list(|id, arena| idle_pages(&self.blocks, id, arena).next().is_some()))
    }
}

/// Each run of whole idle pages in the arena `id`, with its heap and the free block that it lies in.
pub(super) fn idle_pages<'a, B: AllocatorBackend>(
    blocks: &'a Blocks,
    id: ArenaId,
    arena: &'a Arena<B>,
) -> impl Iterator<Item = (Range<usize>, Heap, FreeBlock)> + 'a {
    (0..HEAP_COUNT).flat_map(move |heap| {
        let table = &arena.table;
        blocks.free_blocks(group(id, heap), table.page_bytes(heap)).filter_map(move |free| {
            let pages =
                table.round_up(free.range.start, heap)..table.round_down(free.range.end, heap);
            (!pages.is_empty()).then_some((pages, heap, free))
        })
    })
}

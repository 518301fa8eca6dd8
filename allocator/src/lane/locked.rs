//! A lane whose lock is held.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, PoisonError};

use pageloom_hal::{Address, Error, Result, Stream};

use super::{Blocks, Epochs, Lane, Lease, OnHost, Place, Placed};
use crate::base::{AllocatorBackend, Class, Extent, QuickGuard, Request, Tier};
use crate::fit::Block;
use crate::order::{Pass, Pending, StreamPoint};
use crate::plan::{LaneFacts, Shelf};

pub(crate) struct State<B: AllocatorBackend> {
    pub(super) live_bytes: usize,
    pub(super) live_block_count: usize,
    /// The most that `live_bytes` has been since the page pool last took it.
    pub peak_bytes: usize,
    /// Whether `live_bytes` is part of the shared peak counter.
    pub(super) is_counted: bool,
    /// Nobody can allocate in the lane's pool any more.
    pub(super) is_closed: bool,
    /// Misses pass the lane by, since its last report holds until its next hit or free.
    pub(super) is_dormant: bool,
    /// The lane's pages keep their addresses, but may have no memory.
    pub is_asleep: bool,
    /// It is asleep, and the sleep has waited for the device.
    pub has_no_work: bool,
    pub blocks: Blocks,
    pub(super) epochs: Epochs<B>,
    /// The views that were left since the last report, each with the epoch of that free.
    pub(super) left_views: Vec<(usize, u64)>,
    /// The other streams that each raw block is used on, if any.
    pub(super) recorded: HashMap<usize, Vec<Stream<B>>>,
    /// The live blocks that were exported in place.
    pub(super) leases: BTreeMap<usize, Arc<Lease<B>>>,
    /// How many holds other processes have on blocks in the lane's pages.
    pub import_count: usize,
    /// The block of each unopened ticket in the lane's pages.
    pub sent: BTreeMap<u64, Range<usize>>,
    /// Freed blocks that other streams, graphs or processes may still use, with their lengths.
    pub(super) pending: Pending<(Placed, usize), B>,
    /// Their bytes on the device.
    pub(super) pending_bytes: usize,
    pub(super) on_host: OnHost,
}

pub(crate) struct Locked<'a, B: AllocatorBackend> {
    pub lane: &'a Lane<B>,
    pub(super) state: QuickGuard<'a, State<B>>,
}

impl<B: AllocatorBackend> Locked<'_, B> {
    /// Counts a block as live.
    #[inline(always)]
    pub(crate) fn enter(&mut self, placed: Placed, Request { len, raw, .. }: Request) -> Placed {
        self.stir();
        self.live_bytes += len;
        self.live_block_count += 1;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        if self.is_counted {
            self.lane.shared.peak.add(len);
            self.set_counted(true);
        }
        if !self.on_host.pages.is_empty() {
            self.count_on_host(placed.address, len, true);
        }
        self.blocks.enter(placed, len, raw);
        placed
    }

    #[inline(always)]
    fn stir(&mut self) {
        #[cold]
        fn wake<B: AllocatorBackend>(lane: &mut Locked<B>) {
            lane.is_dormant = false;
            lane.lane
                .shared
                .woken
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(lane.lane.id);
        }
        if self.is_dormant {
            wake(self);
        }
    }

    /// Makes a lane that has just reported dormant, if that `is_wanted` and a refresh would learn nothing.
    /// Says whether it is. One with no live block may be abandoned at any time, and so stays awake.
    pub(crate) fn settle(&mut self, is_wanted: bool) -> bool {
        self.is_dormant = is_wanted
            && self.live_block_count > 0
            && self.pending.is_empty()
            && self.epochs.last_idle() <= self.epochs.timeline.passed();
        self.is_dormant
    }

    /// Adds the lane's live bytes to the shared peak counter, or takes them out. An allocator's only
    /// lane needs no counter, and no lane uses one that slows threads down.
    #[inline]
    pub(crate) fn set_counted(&mut self, is_wanted: bool) {
        let peak = &self.lane.shared.peak;
        match (self.is_counted, is_wanted && peak.is_exact()) {
            (false, true) => peak.add(self.live_bytes),
            (true, false) => peak.remove(self.live_bytes),
            _ => return,
        }
        self.is_counted = !self.is_counted;
    }

    /// Frees a block that the streams `others` have used too, and that graphs use until `end`.
    #[inline(always)]
    pub(super) fn free(
        &mut self,
        placed: Placed,
        len: usize,
        others: &[Stream<B>],
        end: Option<&StreamPoint<B>>,
    ) {
        self.stir();
        self.live_bytes -= len;
        self.live_block_count -= 1;
        if self.is_counted {
            self.lane.shared.peak.remove(len);
        }
        if !self.on_host.pages.is_empty() {
            self.count_on_host(placed.address, len, false);
        }
        self.epochs.last_free = self.epochs.timeline.current();
        self.blocks.leave(placed);
        let left_a_page_idle = match others.is_empty() && end.is_none() && self.leases.is_empty() {
            true => self.reclaim(placed),
            false => self.hold_back(placed, len, others, end),
        };
        let needs_a_fence = match self.epochs.fences_each_free() {
            // A pending block comes back when the stream may be gone, and its pages then need a
            // fence behind every free.
            true => left_a_page_idle || !self.pending.is_empty(),
            // The stream's owner may destroy it after its last block.
            false => self.live_block_count == 0 && self.needs_a_last_fence(),
        };
        if needs_a_fence {
            let Lane { stream, pool, .. } = self.lane;
            self.epochs.end_after_a_free(stream, !pool.is_fixed() && !stream.is_transient());
        }
    }

    fn needs_a_last_fence(&self) -> bool {
        let Lane { stream, pool, .. } = self.lane;
        let is_put_off = stream.is_durable() || self.epochs.timeline.has_device_order();
        !is_put_off && !stream.is_transient() && !pool.is_fixed()
    }

    /// Makes a freed block pending, unless nothing holds it. Says whether a page now needs a fence.
    #[cold]
    fn hold_back(
        &mut self,
        placed: Placed,
        len: usize,
        others: &[Stream<B>],
        end: Option<&StreamPoint<B>>,
    ) -> bool {
        let leased = self.leases.remove(&placed.address).map(|lease| lease.end.clone());
        let points = others.iter().map(StreamPoint::at_a_free).chain(end.cloned());
        let points: Vec<_> = points.chain(leased.filter(StreamPoint::is_open)).collect();
        if points.is_empty() {
            return self.reclaim(placed);
        }
        self.pending.push((placed, len), points);
        self.pending_bytes += len - self.bytes_on_host(placed.address, len);
        // Without this, a job that never misses would pile up fences.
        let mut left_a_page_idle = false;
        while let Some(block) = self.pending.pop_passed() {
            left_a_page_idle |= self.reclaim_pending(block);
        }
        left_a_page_idle
    }

    fn reclaim_pending(&mut self, (placed, len): (Placed, usize)) -> bool {
        self.pending_bytes -= len - self.bytes_on_host(placed.address, len);
        self.reclaim(placed)
    }

    /// Notes what a heap's `free` has returned, for bytes that were no block's. The next refresh
    /// records the fence that this may need.
    pub(crate) fn note_free(&mut self, freed_and_merged: (Range<usize>, Range<usize>)) {
        self.epochs.note_free(freed_and_merged);
    }

    /// Gives a freed block's bytes back to their heap. Says whether a page now needs a fence.
    #[inline(always)]
    fn reclaim(&mut self, placed: Placed) -> bool {
        let State { blocks, epochs, .. } = &mut *self.state;
        match placed.place {
            Place::Home(class, block) => epochs.note_free(blocks.heap(class).free(block)),
            Place::View => self.leave_view(placed.address),
        }
    }

    /// The pages go home. The view stays mapped, so that they can come back to it at no cost.
    #[cold]
    fn leave_view(&mut self, address: usize) -> bool {
        let State { blocks, epochs, left_views, .. } = &mut *self.state;
        left_views.extend((!blocks.is_unsplit).then_some((address, epochs.last_free)));
        for home in blocks.leave_view(address) {
            epochs.note_free(blocks.heap(Class::Large).free(home));
        }
        epochs.fences_each_free()
    }

    /// The heap that a miss serves `request` from, unless the lane can serve none.
    pub(crate) fn class_of_a_miss(&self, request: Request) -> Result<Class> {
        if self.is_asleep {
            return Err(Error::invalid(
                "cannot allocate under a tag that is asleep: wake it first",
            ));
        }
        Ok(if self.lane.is_guarded { Class::Large } else { self.blocks.class_of(request.padded()) })
    }

    /// Adds a run of the shelf's pages to the heap `class`, as a block that is in use.
    pub(crate) fn add_pages(
        &mut self,
        class: Class,
        (run, group): (Range<usize>, u32),
        shelf: &Shelf,
    ) -> Block {
        if self.lane.pool.spills || self.is_of_a_host_tag() {
            let on_host = shelf.tiers_in(run.clone()).filter(|(_, tier)| *tier != Tier::Device);
            self.on_host.pages.extend(on_host.map(|(home, _)| home));
        }
        self.epochs.note_pages(&run);
        self.blocks.heap(class).add(run, group)
    }

    /// Takes the pages of a block that is in use out of the heap `class`.
    pub(crate) fn remove_pages(&mut self, class: Class, block: Block) {
        let run = self.blocks.heap(class).range_of(block);
        self.on_host.pages.remove(run);
        self.blocks.heap(class).remove(block);
    }

    /// Whether any thread can use the stream now. Only a transient stream is destroyed before its
    /// blocks are freed.
    pub(super) fn stream_is_alive(&self) -> bool {
        let stream = &self.lane.stream;
        stream.is_durable()
            || (self.live_block_count > 0 && !stream.is_per_thread() && !stream.is_transient())
    }

    /// Whether a fence or a wait can be put on the stream now, and would order all work on the
    /// lane's pages. None orders a graph, which replays on any stream. `in_use` is a stream that
    /// the caller has passed in; any other needs a `pass`.
    pub(crate) fn can_be_fenced(&self, in_use: Option<&Stream<B>>, pass: Option<&Pass>) -> bool {
        !self.lane.pool.is_fixed()
            && (in_use == Some(&self.lane.stream) || (pass.is_some() && self.stream_is_alive()))
    }

    /// Whether the lane's timeline can record a fence now. One for the whole device needs a `pass` that
    /// was given for that.
    fn can_record(&self, in_use: Option<&Stream<B>>, pass: Option<&Pass>) -> bool {
        if self.epochs.timeline.has_device_order() {
            return pass.is_some();
        }
        self.can_be_fenced(in_use, pass)
    }

    pub(crate) fn is_open_and_fixed(&self) -> bool {
        self.lane.pool.is_fixed() && !self.is_closed
    }

    /// Nobody will allocate in the lane's pool again.
    pub(crate) fn close(&mut self) {
        self.stir();
        self.is_closed = true;
        if self.lane.pool.is_fixed() {
            self.state.epochs.end_graphs(&self.lane.stream);
        }
    }

    /// Takes back the pending blocks that have passed, makes sure that a point stands behind every
    /// idle page, and learns how far the stream has come.
    pub(crate) fn refresh(
        &mut self,
        in_use: Option<&Stream<B>>,
        pass: Option<&Pass>,
    ) -> Result<()> {
        let (passed, result) = self.pending.take_passed(in_use, |_| true);
        passed.into_iter().for_each(|block| _ = self.reclaim_pending(block));
        if result.is_err() || self.is_open_and_fixed() {
            return result;
        }
        let (last_idle, usable) = (self.epochs.last_idle(), self.can_record(in_use, pass));
        self.state.epochs.timeline.cover(last_idle, &self.lane.stream, usable);
        self.epochs.timeline.poll()
    }

    /// Another lane looks for pages, so for a while each idle page gets a fence at once.
    pub(crate) fn expect_misses(&mut self) {
        if !self.lane.pool.is_fixed() {
            self.epochs.expect_misses();
        }
    }

    /// The point behind `epoch`, unless that has passed.
    pub(crate) fn point(&self, epoch: u64) -> Option<StreamPoint<B>> {
        self.epochs.timeline.point(epoch).cloned()
    }

    pub(crate) fn points_of_pending_blocks(&self) -> Vec<StreamPoint<B>> {
        self.pending.points(|_| true)
    }

    /// The points behind every idle page and pending block. The lane was refreshed.
    pub(crate) fn points_behind_frees(&self) -> Vec<StreamPoint<B>> {
        // A free that left no page idle may have no point yet.
        let last = self.epochs.last_free.min(self.epochs.timeline.current() - 1);
        self.points_of_pending_blocks().into_iter().chain(self.point(last)).collect()
    }

    /// What must pass before the lane's pages can go, the end of a keeper included.
    pub(super) fn points_behind_all_frees(&mut self, pass: Option<&Pass>) -> Vec<StreamPoint<B>> {
        let (last_free, usable) = (self.epochs.last_free, self.can_be_fenced(None, pass));
        self.state.epochs.timeline.cover(last_free, &self.lane.stream, usable);
        let pending = self.pending.iter().flat_map(|entry| entry.points.iter().cloned());
        pending.chain(self.point(last_free)).collect()
    }

    /// Makes the stream wait for the fences `points` on the device, and returns an epoch that covers
    /// them. The stream [can be fenced](Self::can_be_fenced).
    pub(crate) fn wait_on_device(&mut self, points: &[StreamPoint<B>]) -> Result<u64> {
        let stream = &self.lane.stream;
        points.iter().filter_map(StreamPoint::fence).try_for_each(|fence| stream.wait(fence))?;
        Ok(self.epochs.end_after_a_wait(stream))
    }

    /// Makes the stream wait for the oldest pending block that has only fences, and takes that block
    /// back. Says whether there was one. The stream [can be fenced](Self::can_be_fenced).
    pub(crate) fn wait_for_a_pending_block(&mut self) -> Result<bool> {
        if self.pending.is_empty() || self.lane.stream.is_capturing().unwrap_or(true) {
            return Ok(false);
        }
        let Some(entry) = self.pending.take_first(|entry| entry.has_only_fences()) else {
            return Ok(false);
        };
        match self.wait_on_device(&entry.points) {
            Ok(_) => _ = self.reclaim_pending(entry.item),
            Err(error) => {
                self.pending.push(entry.item, entry.points);
                return Err(error);
            }
        }
        Ok(true)
    }

    /// Tells the shelf what has changed since the last report.
    pub(crate) fn report(&mut self, shelf: &mut Shelf) {
        let (Lane { id, pool, stream, .. }, is_fixed) = (self.lane, self.is_open_and_fixed());
        let State { blocks, epochs, left_views, pending, .. } = &mut *self.state;
        let changes = Class::ALL.map(|class| {
            (class, blocks.heap(class).take_changes(self.lane.smallest_reported[class as usize]))
        });
        changes.iter().flat_map(|(_, changes)| &changes.gone).for_each(|&at| shelf.remove_free(at));
        for (class, changes) in changes {
            changes.new.into_iter().for_each(|block| shelf.add_free(*id, class, block));
        }
        let passed = epochs.timeline.passed();
        let stamps = epochs.stamps.drain(..).filter(|&(_, epoch)| epoch > passed);
        stamps.for_each(|(range, epoch)| shelf.stamp(range, epoch));
        left_views.drain(..).for_each(|(address, epoch)| shelf.views.leave(address, epoch));

        let is_at_rest =
            pending.is_empty() && epochs.last_free <= passed && self.live_block_count == 0;
        let is_pinned = is_fixed || self.is_asleep;
        let (live_host_bytes, host_page_bytes) =
            (self.on_host.live_bytes, self.on_host.page_bytes());
        let page_bytes = self.blocks.page_bytes() - host_page_bytes;
        let peak_bytes = match shelf.lanes.get(id).map_or(0, |facts| facts.peak_bytes) {
            _ if self.is_asleep => 0,
            _ if is_pinned || host_page_bytes > 0 => page_bytes,
            before => before.max(self.peak_bytes.max(self.live_bytes) + self.pending_bytes),
        };
        let facts = LaneFacts {
            peak_bytes,
            kind: pool.kind,
            can_sleep: pool.tag.is_some(),
            is_pinned,
            is_asleep: self.is_asleep,
            is_at_rest,
            is_abandoned: is_at_rest && !is_pinned && (self.is_closed || stream.is_last_clone()),
            passed,
            fenced: self.epochs.timeline.fenced(),
            floor: self.epochs.floor(),
            live_bytes: self.live_bytes - live_host_bytes,
            live_block_count: self.live_block_count,
            pending_bytes: self.pending_bytes,
            page_bytes,
            live_host_bytes,
            host_page_bytes,
        };
        shelf.lanes.insert(*id, facts);
    }

    pub(crate) fn extents(&self) -> Vec<Extent<B>> {
        let mut blocks: Vec<_> = self.blocks.live().map(|block| (block.start, block.len)).collect();
        blocks.sort_unstable();
        let extent = |(range, class): (Range<usize>, Class)| {
            let first = blocks.partition_point(|&(start, _)| start < range.start);
            let within = blocks[first..].iter().take_while(|(start, _)| *start < range.end);
            Extent {
                address: Address(range.start as u64),
                size: range.len(),
                pool: self.lane.pool.id,
                stream: self.lane.stream.clone(),
                is_for_small_blocks: class == Class::Small,
                blocks: within.map(|&(start, len)| (Address(start as u64), len)).collect(),
            }
        };
        self.blocks.extents().into_iter().map(extent).collect()
    }
}

impl<B: AllocatorBackend> Deref for Locked<'_, B> {
    type Target = State<B>;

    #[inline]
    fn deref(&self) -> &State<B> {
        &self.state
    }
}

impl<B: AllocatorBackend> DerefMut for Locked<'_, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State<B> {
        &mut self.state
    }
}

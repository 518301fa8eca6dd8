//! Applies operations to an allocator and to the model, with real bytes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use pageloom::hal::{Address, Location, Rows, Stream, StreamHandle};
use pageloom::resource::{MemoryResource, Resource, ResourceId};
use pageloom::{Allocation, Allocator, Capture, Contents, Error, ErrorKind, GrowableBuffer, Stats};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, bring_home, move_to, sleep};

use super::order::{Footprint, GraphMemory, Order};
use super::pools::{Kind, Pool};

pub const STREAMS: usize = 4;
pub const POOLS: usize = 3;
const SCALE: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub aliasing: bool,
    pub cap_mib: usize,
    pub spill_mib: usize,
    /// None leaves the size to the table. Every size of the run is then `SCALE` times as large, and it
    /// starts with idle pages of the largest size.
    pub page_mib: Option<usize>,
    pub max_spares: usize,
    pub streams: usize,
    /// The allocator gets streams that it does not own, and that are really destroyed.
    pub borrowed: bool,
    pub waits: bool,
    pub device_order: bool,
    /// An unmap waits for the device. No stream can wait for a fence whose own stream is capturing.
    pub has_hips_rules: bool,
}

impl Setup {
    fn scaled(&self, size: usize) -> usize {
        if self.page_mib.is_none() { SCALE * size } else { size }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Allocate {
        pool: Option<usize>,
        raw: bool,
        stream: usize,
        len: usize,
        alignment: usize,
    },
    Free {
        block: usize,
    },
    /// Frees a block that the graphs of `keeper` go on using.
    FreeInto {
        block: usize,
        keeper: usize,
    },
    /// Gives the allocator the address of a block that is not its to free.
    FreeWrongly {
        block: usize,
    },
    /// Reads a block on a second stream. Under device order, the allocator is not always told.
    UseOn {
        block: usize,
        stream: usize,
    },
    Advance {
        stream: usize,
        count: u64,
    },
    /// Frees a stream's blocks, drops it with its work still queued, and makes another.
    Replace {
        stream: usize,
    },
    /// Drops a pool while its graphs run, and makes another.
    Open {
        pool: usize,
        kind: Kind,
    },
    SleepOrWake {
        pool: usize,
    },
    /// Moves a tag to the host, or back.
    MoveTag {
        pool: usize,
    },
    BringHome,
    /// Resizes the growable buffer.
    Resize {
        len: usize,
    },
    SetCap {
        mib: usize,
    },
    BeginCapture {
        stream: usize,
    },
    EndCapture,
    Synchronize,
    Trim,
    FailNextRecord,
}

struct Block {
    /// A raw block has none.
    allocation: Option<Allocation<Spy>>,
    address: Address,
    len: usize,
    pool: ResourceId,
    /// A sleeping block has none.
    footprint: Option<Footprint>,
    is_of_a_host_tag: bool,
    mark: u8,
    streams: Vec<usize>,
}

pub struct Run {
    setup: Setup,
    rig: Rig,
    allocator: Allocator<Spy>,
    pools: Vec<Pool>,
    /// What the allocator is given, and the owner.
    streams: Vec<(Stream<Spy>, Stream<Spy>)>,
    /// Graphs and the growable buffer have a stream each, which the other blocks never see.
    graph_stream: Stream<Spy>,
    buffer: (GrowableBuffer<Spy>, Stream<Spy>),
    capture: Option<(Capture<Spy>, StreamHandle)>,
    blocks: Vec<Block>,
    order: Arc<Mutex<Order>>,
    fail_next_record: Arc<AtomicBool>,
    /// The host's side of every copy, and what each of its bytes must be at the end. They are
    /// leaked if a check fails while work is queued.
    copies: std::mem::ManuallyDrop<Vec<(Vec<u8>, u8)>>,
    peak_live_bytes: usize,
    held_bytes: usize,
}

const BUFFER_MARK: u8 = 255;

fn bytes_on_host(address: Address, len: usize, now: &Outstanding) -> usize {
    let pages = now.mappings.iter().filter(|(_, (_, memory))| now.on_host.contains_key(memory));
    let overlap = |(&start, &(size, _)): (&Address, &(usize, _))| {
        (start + size).min(address + len).0.saturating_sub(start.max(address).0) as usize
    };
    pages.map(overlap).sum()
}

impl Run {
    pub fn new(setup: Setup) -> Self {
        let setup = Setup { cap_mib: setup.scaled(setup.cap_mib), ..setup };
        let mut rig = Rig::new(setup.aliasing);
        if setup.has_hips_rules {
            rig = rig.with_unmaps_that_wait();
        }
        let builder = Allocator::builder(&rig.device).cap_bytes(setup.cap_mib * MIB);
        let mut builder = builder.spill_bytes(setup.scaled(setup.spill_mib) * MIB).spill_quietly();
        if let Some(mib) = setup.page_mib {
            builder = builder.page_bytes(mib * MIB);
        }
        let allocator = builder
            .max_spare_mappings(setup.max_spares)
            .waits(setup.waits)
            .device_order(setup.device_order)
            .build()
            .unwrap();
        let (order, fail_next_record) = (
            Arc::new(Mutex::new(Order::new(&rig.host, setup.has_hips_rules))),
            Arc::<AtomicBool>::default(),
        );
        let (watcher, fail) = (Arc::clone(&order), Arc::clone(&fail_next_record));
        rig.spy.set_hook(move |call| {
            if matches!(call, Call::Record { .. }) && fail.swap(false, Ordering::Relaxed) {
                return Err(Spy::injected(ErrorKind::Other));
            }
            let mut order = watcher.lock().unwrap();
            if order.is_refused(call) {
                return Err(Spy::injected(ErrorKind::Unsupported));
            }
            order.see(call);
            Ok(())
        });
        let buffer_stream = rig.held_stream();
        let buffer = GrowableBuffer::new(&allocator, 32 * MIB, &buffer_stream).unwrap();
        let kinds: [_; POOLS] = [Kind::Fixed, Kind::Fixed, Kind::Tag];
        let mut run = Self {
            setup,
            pools: kinds.map(|kind| Pool::new(kind, &allocator)).into(),
            streams: Vec::new(),
            graph_stream: rig.held_stream(),
            buffer: (buffer, buffer_stream),
            capture: None,
            blocks: Vec::new(),
            copies: Default::default(),
            peak_live_bytes: 0,
            held_bytes: 0,
            rig,
            allocator,
            order,
            fail_next_record,
        };
        run.streams = (0..setup.streams).map(|_| run.new_stream()).collect();
        if setup.page_mib.is_none() {
            let len = 44 * MIB;
            run.apply(Operation::Allocate {
                pool: None,
                raw: false,
                stream: 0,
                len,
                alignment: 512,
            });
            run.apply(Operation::Free { block: 0 });
        }
        run
    }

    fn new_stream(&self) -> (Stream<Spy>, Stream<Spy>) {
        let owner = self.rig.held_stream();
        // SAFETY: the owner is dropped only with the wrapper, after the stream's blocks.
        let borrowed = unsafe { Stream::from_raw(&self.rig.device, owner.handle()) }.unwrap();
        (if self.setup.borrowed { borrowed } else { owner.clone() }, owner)
    }

    fn order(&self) -> MutexGuard<'_, Order> {
        self.order.lock().unwrap()
    }

    fn may_wait(&self) -> bool {
        self.setup.waits && self.capture.is_none()
    }

    /// Ends the capture, for an operation in which the user asks for a wait.
    fn ask_for_a_wait(&mut self) {
        self.end_capture();
        self.order().may_wait = true;
    }

    fn end_capture(&mut self) {
        if let Some((_capture, stream)) = self.capture.take() {
            self.rig.spy.set_capturing(stream, false);
            self.order().capturing = None;
        }
    }

    pub fn apply(&mut self, operation: Operation) {
        use Operation::*;
        let (streams, blocks) = (self.streams.len(), self.blocks.len());
        self.order().may_wait = self.may_wait();
        match operation {
            Allocate { pool, raw, stream, len, alignment } => {
                self.allocate(pool, raw, stream % streams, self.setup.scaled(len), alignment)
            }
            Free { .. } | FreeInto { .. } | FreeWrongly { .. } | UseOn { .. } if blocks == 0 => {}
            Free { block } => self.free(block % blocks, None),
            FreeInto { block, keeper } => self.free(block % blocks, Some(keeper)),
            FreeWrongly { block } => self.free_wrongly(block % blocks),
            UseOn { block, stream } => self.use_on(block % blocks, stream % streams),
            Advance { stream, count } => {
                self.rig.host.advance(self.streams[stream % streams].0.handle(), count)
            }
            Replace { stream } => {
                self.end_capture();
                self.free_all(|block| block.streams.contains(&(stream % streams)));
                self.streams[stream % streams] = self.new_stream();
            }
            Open { pool, kind } => {
                self.close(pool);
                self.pools[pool] = Pool::new(kind, &self.allocator);
            }
            SleepOrWake { pool } => self.sleep_or_wake(pool),
            MoveTag { pool } => self.move_tag(pool),
            BringHome => self.bring_home(),
            Resize { len } => self.resize(len),
            SetCap { mib } => {
                self.setup.cap_mib = self.setup.scaled(mib);
                self.allocator.set_cap_bytes(self.setup.cap_mib * MIB).unwrap();
            }
            BeginCapture { stream } => {
                self.end_capture();
                let stream = self.streams[stream % streams].0.handle();
                self.capture = Some((self.allocator.announce_capture().unwrap(), stream));
                self.rig.spy.set_capturing(stream, true);
                self.order().capturing = Some(stream);
            }
            EndCapture => self.end_capture(),
            Synchronize => {
                self.ask_for_a_wait();
                self.allocator.synchronize().unwrap();
            }
            Trim => {
                self.allocator.trim().unwrap();
                if self.may_wait() {
                    let held = self.allocator.stats().held_bytes;
                    assert_eq!(held, self.pinned_bytes(), "trim left idle pages");
                }
            }
            FailNextRecord => self.fail_next_record.store(true, Ordering::Relaxed),
        }
        self.check(operation);
    }

    fn check(&mut self, operation: Operation) {
        assert_eq!(self.order().violations, [""; 0]);
        self.allocator.audit().unwrap();
        let is_in_a_chunk = |block: &&Block| self.pool_of(block).is_some_and(Pool::has_chunks);
        let live = self.blocks.iter().filter(|block| !is_in_a_chunk(block)).map(|block| block.len);
        let live = live.chain(self.pools.iter().map(Pool::chunk_bytes)).sum::<usize>()
            + self.buffer.0.committed_bytes();
        let stats = self.allocator.stats();
        self.peak_live_bytes = self.peak_live_bytes.max(live);
        if let Operation::Resize { .. } = operation {
            // A commit that fails has had some of its pages.
            self.peak_live_bytes = self.peak_live_bytes.max(stats.peak_live_bytes);
        }
        assert_eq!((stats.live_bytes, stats.peak_live_bytes), (live, self.peak_live_bytes));
        assert_eq!(
            stats.held_bytes,
            self.rig.device.total_bytes() - self.rig.device.free_bytes().unwrap().unwrap()
        );
        assert!(stats.peak_held_bytes <= self.held_bytes.max(self.setup.cap_mib * MIB));
        self.check_host_pages(&stats);
        self.allocator.reset_peaks();
        (self.held_bytes, self.peak_live_bytes) = (stats.held_bytes, live);
    }

    fn check_host_pages(&self, stats: &Stats) {
        let (now, limit) = (self.rig.spy.outstanding(), self.setup.scaled(self.setup.spill_mib));
        assert_eq!(stats.held_host_bytes, now.on_host.values().sum::<usize>());
        assert!(stats.peak_spilled_bytes <= limit * MIB);
        let (mut on_host, mut by_choice) = (0, 0);
        for block in &self.blocks {
            let bytes = bytes_on_host(block.address, block.len, &now);
            let pool = self.pool_of(block);
            assert!(bytes == 0 || pool.is_none_or(|pool| pool.tag.is_some()), "a pool has spilled");
            on_host += bytes;
            by_choice += if block.is_of_a_host_tag { bytes } else { 0 };
            assert!(!block.is_of_a_host_tag || bytes == block.len, "a host tag is on the device");
        }
        assert_eq!((stats.live_host_bytes, stats.spilled_bytes), (on_host, on_host - by_choice));
    }

    /// The block's pool, unless that is the allocator or is gone.
    fn pool_of(&self, block: &Block) -> Option<&Pool> {
        self.pools.iter().find(|pool| pool.id() == block.pool)
    }

    fn footprint(&self, address: Address, len: usize) -> Footprint {
        Footprint::new(address, len, &self.rig.spy.outstanding())
    }

    /// The bytes of the device's pages that no wait can make available.
    fn pinned_bytes(&self) -> usize {
        let mut ranges = Vec::new();
        for extent in self.allocator.layout().unwrap() {
            match self.pools.iter().find(|pool| pool.id() == extent.pool) {
                Some(pool) if pool.is_asleep() => {}
                Some(pool) if pool.serves_graphs() => ranges.push((extent.address, extent.size)),
                _ => ranges.extend(extent.blocks),
            }
        }
        ranges.extend(Some((self.buffer.0.address(), self.buffer.0.len())).filter(|all| all.1 > 0));
        let mut pinned: Vec<_> = ranges.iter().map(|&(at, len)| self.footprint(at, len)).collect();
        pinned.extend(self.order().graphs.iter().map(|graph| graph.footprint.clone()));
        let on_host = self.rig.spy.outstanding().on_host;
        let pages = pinned.iter().flat_map(|footprint| &footprint.pages);
        let pages = pages.filter(|(memory, ..)| !on_host.contains_key(memory));
        pages.map(|&(memory, size, ..)| (memory, size)).collect::<HashMap<_, _>>().values().sum()
    }

    fn check_refusal(&self, error: &Error, size: usize) {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        let fits = self.pinned_bytes().saturating_add(size) <= self.setup.cap_mib * MIB;
        assert!(!(fits && self.may_wait()), "idle pages were left untried: {error}");
    }

    fn allocate(
        &mut self,
        pool: Option<usize>,
        raw: bool,
        stream: usize,
        len: usize,
        alignment: usize,
    ) {
        let (pool, on) = (pool.map(|pool| &self.pools[pool]), &self.streams[stream].0);
        let has_chunks = pool.is_some_and(Pool::has_chunks);
        let is_of_a_host_tag = pool.is_some_and(Pool::is_on_host);
        let size = len.max(1) + alignment - 512;
        let may_spill = self.setup.spill_mib > 0 && pool.is_none_or(|pool| pool.tag.is_some());
        let fits =
            may_spill && self.may_wait() && self.pinned_bytes() + size <= self.setup.cap_mib * MIB;
        let spills_before = self.allocator.stats().spill_count;
        let resource = pool
            .map_or_else(|| Resource::new(self.allocator.clone()), |pool| pool.resource.clone());
        // A block of a `Resource` would keep its fixed pool or tag open, and a raw one does not.
        let result = if !has_chunks && (raw || pool.is_some()) {
            resource.allocate_raw(len, alignment, on).map(|address| (address, None))
        } else {
            resource
                .allocate_aligned(len, alignment, on)
                .map(|block| (block.address(), Some(block)))
        };
        let (address, allocation) = match result {
            Ok(served) => served,
            Err(error) if pool.is_some_and(Pool::is_asleep) => {
                return assert!(error.to_string().contains("asleep"), "{error}");
            }
            Err(error) if has_chunks => return self.check_refusal(&error, usize::MAX),
            Err(error) => {
                assert!(!is_of_a_host_tag, "{error}");
                let has_no_host_page = self.allocator.stats().held_host_bytes == 0;
                let could_spill = size <= self.setup.scaled(self.setup.spill_mib) * MIB;
                assert!(
                    !(may_spill && self.may_wait() && has_no_host_page && could_spill),
                    "{error}"
                );
                return self.check_refusal(&error, size);
            }
        };
        let has_spilled = self.allocator.stats().spill_count > spills_before;
        assert!(!(fits && has_spilled), "a block has spilled, and the device had room for it");
        assert_eq!(address.0 % alignment as u64, 0);
        if pool.is_none_or(|pool| pool.kind == Kind::Tag) && !may_spill && !is_of_a_host_tag {
            let stats = self.allocator.stats();
            let on_device = stats.live_bytes - stats.sleeping_bytes - stats.live_host_bytes;
            assert!(on_device <= stats.cap_bytes, "past the cap");
        }
        let footprint = Some(self.hand_out(address, len, resource.id(), on.handle()));
        let (mark, pool) = ((self.copies.len() % 250) as u8 + 1, resource.id());
        let streams = vec![stream];
        self.blocks.push(Block {
            allocation,
            address,
            len,
            pool,
            footprint,
            is_of_a_host_tag,
            mark,
            streams,
        });
        self.copy_block(self.blocks.len() - 1, stream, true);
    }

    fn hand_out(&self, at: Address, len: usize, pool: ResourceId, to: StreamHandle) -> Footprint {
        let footprint = self.footprint(at, len);
        for live in self.blocks.iter().filter_map(|block| block.footprint.as_ref()) {
            assert!(!footprint.shares_bytes_with(live), "live blocks overlap");
            assert!(
                !footprint.reaches_a_page_by_another_address_than(live),
                "a page is in use through two addresses"
            );
        }
        self.order().hand_out(&footprint, pool, to);
        footprint
    }

    fn use_on(&mut self, index: usize, stream: usize) {
        if self.setup.device_order && index.is_multiple_of(2) {
            let (block, other) = (&self.blocks[index], self.streams[stream].0.handle());
            if let Some(footprint) = &block.footprint {
                self.order().add_unrecorded_use(
                    footprint,
                    other,
                    self.streams[block.streams[0]].0.handle(),
                );
            }
            return;
        }
        let (other, block) = (&self.streams[stream].0, &mut self.blocks[index]);
        let own = &self.streams[block.streams[0]].0;
        if own.record().and_then(|written| other.wait(&written)).is_err() {
            return;
        }
        match &mut block.allocation {
            Some(allocation) => allocation.record_stream(other).unwrap(),
            None => self.allocator.record_stream_raw(block.address, other).unwrap(),
        }
        block.streams.push(stream);
        self.copy_block(index, stream, false);
    }

    fn free_all(&mut self, wanted: impl Fn(&Block) -> bool) {
        while let Some(block) = self.blocks.iter().position(&wanted) {
            self.free(block, None);
        }
    }

    fn free(&mut self, index: usize, keeper: Option<usize>) {
        self.copy_block(index, self.blocks[index].streams[0], false);
        let block = self.blocks.swap_remove(index);
        let pool = self.pool_of(&block);
        // A tag's block cannot be kept for a graph, since a sleep takes its memory away.
        let can_be_kept = block.allocation.is_none()
            && block.footprint.is_some()
            && pool.is_none_or(|pool| pool.tag.is_none());
        let keeper = keeper.and_then(|keeper| self.pools[keeper].fixed.as_ref());
        let keeper = keeper.filter(|_| can_be_kept);
        if let Some(footprint) = &block.footprint {
            let now = self.footprint(block.address, block.len);
            assert_eq!(now.pages, footprint.pages, "a live block's pages have changed");
            let own = pool.filter(|pool| pool.serves_graphs()).map(Pool::id);
            let graphs = own.into_iter().chain(keeper.map(|keeper| keeper.id())).map(|pool| {
                GraphMemory { footprint: footprint.clone(), pool, is_kept: pool != block.pool }
            });
            self.order().graphs.extend(graphs);
        }
        if block.allocation.is_none() {
            // SAFETY: the block is this run's, and only the keeper's graphs use it afterwards.
            let freed = unsafe {
                keeper.map_or_else(
                    || self.allocator.free_raw(block.address),
                    |keeper| keeper.free_raw(block.address),
                )
            };
            assert_eq!(freed.unwrap(), block.len);
        }
    }

    fn free_wrongly(&mut self, index: usize) {
        let block = &self.blocks[index];
        if block.allocation.is_some() {
            // SAFETY: the allocator refuses every address but that of a raw block of its own.
            let freed = unsafe { self.allocator.free_raw(block.address) };
            assert!(freed.is_err(), "a free took memory from under a live block");
        }
    }

    /// Prepares for the drop of a pool.
    fn close(&mut self, index: usize) {
        let id = self.pools[index].id();
        if self.pools[index].has_chunks() {
            // The last owner of a pool's chunks waits for the work on them.
            self.ask_for_a_wait();
        }
        if self.pools[index].has_chunks() || self.pools[index].is_asleep() {
            self.free_all(|block| block.pool == id);
        }
        self.order().replay(id, self.graph_stream.handle());
    }

    fn sleep_or_wake(&mut self, index: usize) {
        let Some(tag) = self.pools[index].tag.clone() else { return };
        self.end_capture();
        self.order().may_wait = self.may_wait() || !tag.is_asleep();
        if !tag.is_asleep() {
            sleep(&tag, Contents::Save).unwrap();
        } else if let Err(error) = tag.wake() {
            let extents = self.allocator.layout().unwrap().into_iter();
            let asleep = extents.filter(|extent| extent.pool == tag.id());
            let now = self.rig.spy.outstanding();
            let missing = asleep.map(|it| it.size - bytes_on_host(it.address, it.size, &now));
            return self.check_refusal(&error, missing.sum());
        }
        let (mut blocks, is_awake) = (std::mem::take(&mut self.blocks), !tag.is_asleep());
        for block in blocks.iter_mut().filter(|block| block.pool == tag.id()) {
            block.footprint = is_awake.then(|| self.footprint(block.address, block.len));
        }
        self.blocks = blocks;
    }

    /// Runs `action`, which waits for the device and then puts other pages under live blocks.
    fn replacing_pages<T>(&mut self, action: impl FnOnce(&Self) -> T) -> T {
        self.ask_for_a_wait();
        let mut graphs = std::mem::take(&mut self.order().graphs);
        // A replacement reports a failed record. The model of swaps tests that.
        let was_to_fail = self.fail_next_record.swap(false, Ordering::Relaxed);
        let result = action(self);
        self.fail_next_record.store(was_to_fail, Ordering::Relaxed);
        let now = self.rig.spy.outstanding();
        let of_blocks = self.blocks.iter_mut().filter_map(|block| block.footprint.as_mut());
        for old in of_blocks.chain(graphs.iter_mut().map(|graph| &mut graph.footprint)) {
            let len = (old.addresses.end - old.addresses.start) as usize;
            *old = Footprint::new(Address(old.addresses.start), len, &now);
        }
        self.order().graphs = graphs;
        result
    }

    fn bring_home(&mut self) {
        let left = self.replacing_pages(|run| bring_home(&run.allocator)).unwrap();
        let now = self.rig.spy.outstanding();
        let awake = self.blocks.iter().filter(|it| it.footprint.is_some() && !it.is_of_a_host_tag);
        let is_done = awake.map(|it| bytes_on_host(it.address, it.len, &now)).sum::<usize>() == 0;
        assert_eq!(left, self.allocator.stats().spilled_bytes);
        assert!(
            is_done || self.pinned_bytes() + 2 * MIB > self.setup.cap_mib * MIB,
            "room was left"
        );
    }

    fn move_tag(&mut self, index: usize) {
        let Some(tag) = self.pools[index].tag.clone() else { return };
        let to = if self.pools[index].is_on_host() { Location::Device } else { Location::Host };
        match self.replacing_pages(|_| move_to(&tag, to)) {
            Err(error) if tag.is_asleep() => {
                assert!(error.to_string().contains("asleep"), "{error}")
            }
            Err(error) => {
                assert_eq!((error.kind(), to), (ErrorKind::OutOfMemory, Location::Device))
            }
            Ok(()) => {
                let now = self.rig.spy.outstanding();
                for block in self.blocks.iter_mut().filter(|block| block.pool == tag.id()) {
                    block.is_of_a_host_tag = to == Location::Host;
                    let on_host = bytes_on_host(block.address, block.len, &now);
                    assert!(block.is_of_a_host_tag || on_host == 0, "a block has stayed behind");
                }
            }
        }
    }

    fn resize(&mut self, len: usize) {
        let (address, stream) = (self.buffer.0.address(), self.buffer.1.handle());
        let (before, committed) = (self.buffer.0.len(), self.buffer.0.committed_bytes());
        if before > 0 {
            self.copy(&self.footprint(address, before), before, BUFFER_MARK, stream, false);
        }
        match self.buffer.0.resize(len) {
            Err(error) => self.check_refusal(&error, len.next_multiple_of(2 * MIB) - committed),
            Ok(()) if len > 0 => {
                let footprint = self.hand_out(address, len, self.allocator.id(), stream);
                self.copy(&footprint, len, BUFFER_MARK, stream, true);
            }
            Ok(()) => {}
        }
    }

    fn copy_block(&mut self, index: usize, stream: usize, write: bool) {
        let Block { footprint, len, mark, .. } = &self.blocks[index];
        if let Some(footprint) = footprint.clone() {
            self.copy(&footprint, *len, *mark, self.streams[stream].0.handle(), write);
        }
    }

    /// Queues a write, or a read, of `mark` in each MiB of a block and in its last byte.
    fn copy(&mut self, footprint: &Footprint, len: usize, mark: u8, on: StreamHandle, write: bool) {
        let (address, stream) = (Address(footprint.addresses.start), self.order().unwatched(on));
        let each_mib = Rows { address, row_bytes: 1, stride: MIB, count: len.div_ceil(MIB) };
        for rows in [each_mib, Rows::one(address + len.saturating_sub(1), len.min(1))] {
            let mut bytes = vec![if write { mark } else { 0 }; rows.total_bytes()];
            let host = bytes.as_mut_ptr();
            // SAFETY: the bytes are kept until the end. The host backend checks the rows.
            unsafe {
                if write {
                    stream.copy_to_device(rows, host)
                } else {
                    stream.copy_to_host(host, rows)
                }
            }
            .unwrap();
            self.copies.push((bytes, mark));
        }
        self.order().add_use(footprint, on);
    }

    /// Drops everything while work is still queued, and checks all that was read.
    pub fn finish(mut self) -> Stats {
        self.ask_for_a_wait();
        self.free_all(|_| true);
        (0..POOLS).for_each(|pool| self.close(pool));
        let Self { rig, allocator, pools, streams, graph_stream, buffer, order, copies, .. } = self;
        let stats = allocator.stats();
        drop((pools, buffer, graph_stream, streams, allocator));
        rig.device.synchronize().unwrap();
        assert_eq!(order.lock().unwrap().violations, [""; 0]);
        for (bytes, mark) in std::mem::ManuallyDrop::into_inner(copies) {
            assert!(bytes.iter().all(|&byte| byte == mark), "read {bytes:?}, not {mark}");
        }
        assert_eq!(rig.spy.outstanding(), Outstanding::default());
        stats
    }
}

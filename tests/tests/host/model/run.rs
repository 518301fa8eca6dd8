//! Applies operations to an allocator and to the model, with real bytes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pageloom::hal::{Rows, Stream};
use pageloom::{Allocation, Allocator, ErrorKind, Stats};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy};

use super::order::{Footprint, Order};

pub const STREAMS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub aliasing: bool,
    pub cap_mib: usize,
    pub page_mib: usize,
    pub max_spares: usize,
    pub streams: usize,
    /// The allocator gets streams that it does not own, and that are really destroyed.
    pub borrowed: bool,
    pub waits: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Allocate {
        stream: usize,
        len: usize,
        alignment: usize,
    },
    Free {
        block: usize,
    },
    /// Reads a block on a second stream.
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
    Trim,
    FailNextRecord,
}

struct Block {
    allocation: Allocation<Spy>,
    footprint: Footprint,
    tag: u8,
    streams: Vec<usize>,
}

pub struct Run {
    setup: Setup,
    rig: Rig,
    allocator: Allocator<Spy>,
    /// What the allocator is given, and the owner.
    streams: Vec<(Stream<Spy>, Stream<Spy>)>,
    blocks: Vec<Block>,
    order: Arc<Mutex<Order>>,
    fail_next_record: Arc<AtomicBool>,
    /// The host's side of every copy, and what each of its bytes must be at the end. They are
    /// leaked if a check fails while work is queued.
    buffers: std::mem::ManuallyDrop<Vec<(Vec<u8>, u8)>>,
    peak_live_bytes: usize,
}

impl Run {
    pub fn new(setup: Setup) -> Self {
        let rig = Rig::new(setup.aliasing);
        let builder = rig.allocator(setup.cap_mib).page_bytes(setup.page_mib * MIB);
        let allocator =
            builder.max_spare_mappings(setup.max_spares).waits(setup.waits).build().unwrap();
        let (order, fail_next_record) =
            (Arc::new(Mutex::new(Order::new(&rig.host))), Arc::<AtomicBool>::default());
        let (watcher, fail) = (Arc::clone(&order), Arc::clone(&fail_next_record));
        rig.spy.set_hook(move |call| {
            if matches!(call, Call::Record { .. }) && fail.swap(false, Ordering::Relaxed) {
                return Err(Spy::injected(ErrorKind::Other));
            }
            watcher.lock().unwrap().see(call);
            Ok(())
        });
        let (streams, blocks, buffers) = Default::default();
        let mut run = Self {
            setup,
            rig,
            allocator,
            streams,
            blocks,
            order,
            fail_next_record,
            buffers,
            peak_live_bytes: 0,
        };
        run.streams = (0..setup.streams).map(|_| run.new_stream()).collect();
        run
    }

    fn new_stream(&self) -> (Stream<Spy>, Stream<Spy>) {
        let owner = self.rig.held_stream();
        // SAFETY: the owner is dropped only with the wrapper, after the stream's blocks.
        let borrowed = unsafe { Stream::from_raw(&self.rig.device, owner.handle()) }.unwrap();
        (if self.setup.borrowed { borrowed } else { owner.clone() }, owner)
    }

    pub fn apply(&mut self, operation: Operation) {
        let (streams, blocks) = (self.streams.len(), self.blocks.len());
        match operation {
            Operation::Allocate { stream, len, alignment } => {
                self.allocate(stream % streams, len, alignment)
            }
            Operation::Free { block } if blocks > 0 => self.free(block % blocks),
            Operation::UseOn { block, stream } if blocks > 0 => {
                self.use_on(block % blocks, stream % streams)
            }
            Operation::Free { .. } | Operation::UseOn { .. } => {}
            Operation::Advance { stream, count } => {
                self.rig.host.advance(self.streams[stream % streams].0.handle(), count)
            }
            Operation::Replace { stream } => {
                while let Some(block) =
                    self.blocks.iter().position(|block| block.streams.contains(&(stream % streams)))
                {
                    self.free(block);
                }
                self.streams[stream % streams] = self.new_stream();
            }
            Operation::Trim => {
                self.allocator.trim().unwrap();
                if self.setup.waits {
                    assert_eq!(
                        self.allocator.stats().held_bytes,
                        self.pinned_bytes(),
                        "trim left idle pages"
                    );
                }
            }
            Operation::FailNextRecord => self.fail_next_record.store(true, Ordering::Relaxed),
        }
        self.check();
    }

    fn check(&mut self) {
        assert_eq!(self.order.lock().unwrap().violations, [""; 0]);
        self.allocator.audit().unwrap();
        let (stats, live) =
            (self.allocator.stats(), self.blocks.iter().map(|block| block.allocation.len()).sum());
        self.peak_live_bytes = self.peak_live_bytes.max(live);
        assert_eq!((stats.live_bytes, stats.peak_live_bytes), (live, self.peak_live_bytes));
        assert_eq!(
            stats.held_bytes,
            self.rig.device.total_bytes() - self.rig.device.free_bytes().unwrap().unwrap()
        );
        assert!(stats.peak_held_bytes <= self.setup.cap_mib * MIB);
    }

    /// The bytes of the pages that live blocks touch.
    fn pinned_bytes(&self) -> usize {
        let pages = self.blocks.iter().flat_map(|block| &block.footprint.pages);
        pages.map(|&(memory, size, ..)| (memory, size)).collect::<HashMap<_, _>>().values().sum()
    }

    fn allocate(&mut self, stream: usize, len: usize, alignment: usize) {
        let allocation =
            match self.allocator.allocate_aligned(len, alignment, &self.streams[stream].0) {
                Ok(allocation) => allocation,
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                    let fits = self.pinned_bytes() + len.max(1) + (alignment - 512)
                        <= self.setup.cap_mib * MIB;
                    return assert!(
                        !(fits && self.setup.waits),
                        "idle pages were left untried: {error}"
                    );
                }
            };
        assert_eq!(allocation.address().0 % alignment as u64, 0);
        let footprint = Footprint::new(allocation.address(), len, &self.rig.spy.outstanding());
        for live in &self.blocks {
            assert!(!footprint.shares_bytes_with(&live.footprint), "live blocks overlap");
            assert!(
                !footprint.reaches_a_page_by_another_address_than(&live.footprint),
                "a page is in use through two addresses"
            );
        }
        self.order.lock().unwrap().hand_out(&footprint, allocation.stream().handle());
        let tag = (self.buffers.len() % 255) as u8 + 1;
        self.blocks.push(Block { allocation, footprint, tag, streams: vec![stream] });
        self.copy(self.blocks.len() - 1, stream, true);
    }

    fn use_on(&mut self, block: usize, stream: usize) {
        let (other, Block { allocation, streams, .. }) =
            (&self.streams[stream].0, &mut self.blocks[block]);
        let Ok(written) = allocation.stream().record() else { return };
        other.wait(&written).unwrap();
        allocation.record_stream(other).unwrap();
        streams.push(stream);
        self.copy(block, stream, false);
    }

    fn free(&mut self, block: usize) {
        self.copy(block, self.blocks[block].streams[0], false);
        let now = Footprint::new(
            self.blocks[block].allocation.address(),
            self.blocks[block].allocation.len(),
            &self.rig.spy.outstanding(),
        );
        assert_eq!(
            now.pages,
            self.blocks.swap_remove(block).footprint.pages,
            "a live block's pages have changed"
        );
    }

    /// Queues a write, or a read, of the block's tag in each MiB and in its last byte.
    fn copy(&mut self, block: usize, stream: usize, write: bool) {
        let (Block { allocation, footprint, tag, .. }, stream) =
            (&self.blocks[block], &self.streams[stream].0);
        let (address, len) = (allocation.address(), allocation.len());
        let each_mib = Rows { address, row_bytes: 1, stride: MIB, count: len.div_ceil(MIB) };
        for rows in [each_mib, Rows::one(address + len.saturating_sub(1), len.min(1))] {
            let mut buffer = vec![if write { *tag } else { 0 }; rows.total_bytes()];
            let host = buffer.as_mut_ptr();
            // SAFETY: the buffer is kept until the end. The host backend checks the rows.
            unsafe {
                if write {
                    stream.copy_to_device(rows, host)
                } else {
                    stream.copy_to_host(host, rows)
                }
            }
            .unwrap();
            self.buffers.push((buffer, *tag));
        }
        self.order.lock().unwrap().add_use(footprint, stream.handle());
    }

    /// Drops everything while work is still queued, and checks all that was read.
    pub fn finish(mut self) -> Stats {
        while !self.blocks.is_empty() {
            self.free(0);
        }
        let Self { rig, allocator, streams, order, buffers, .. } = self;
        let stats = allocator.stats();
        drop((streams, allocator));
        rig.device.synchronize().unwrap();
        assert_eq!(order.lock().unwrap().violations, [""; 0]);
        for (buffer, tag) in std::mem::ManuallyDrop::into_inner(buffers) {
            assert!(buffer.iter().all(|&byte| byte == tag), "read {buffer:?}, not {tag}");
        }
        assert_eq!(rig.spy.outstanding(), Outstanding::default());
        stats
    }
}

//! The model: each use of memory that has not run, and what each stream is ordered after.

use std::collections::HashMap;
use std::ops::Range;

use pageloom::backends::HostBackend;
use pageloom::hal::{Address, Device, Fence, FenceHandle, MemoryHandle, Stream, StreamHandle};
use pageloom::resource::ResourceId;
use pageloom_tests::{Call, Outstanding};

/// A block's bytes, by address and by physical page.
#[derive(Clone, Debug)]
pub struct Footprint {
    pub addresses: Range<u64>,
    /// Each page, with its size, its address and the offsets in it.
    pub pages: Vec<(MemoryHandle, usize, Address, Range<u64>)>,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Footprint {
    pub fn new(address: Address, len: usize, now: &Outstanding) -> Self {
        let addresses = address.0..address.0 + len.max(1) as u64;
        let mut pages = Vec::new();
        for (&start, &(size, memory)) in &now.mappings {
            let (from, to) = (addresses.start.max(start.0), addresses.end.min((start + size).0));
            pages.extend((from < to).then(|| (memory, size, start, from - start.0..to - start.0)));
        }
        let mapped: u64 = pages.iter().map(|(.., bytes)| bytes.end - bytes.start).sum();
        assert_eq!(mapped, addresses.end - addresses.start, "a block is not wholly mapped");
        Self { addresses, pages }
    }

    fn shared_pages<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (bool, bool)> {
        let pairs =
            self.pages.iter().flat_map(|ours| other.pages.iter().map(move |theirs| (ours, theirs)));
        pairs.filter(|(a, b)| a.0 == b.0).map(|(a, b)| (a.2 == b.2, overlap(&a.3, &b.3)))
    }

    pub fn shares_bytes_with(&self, other: &Self) -> bool {
        overlap(&self.addresses, &other.addresses)
            || self.shared_pages(other).any(|(_, same_bytes)| same_bytes)
    }

    pub fn reaches_a_page_by_another_address_than(&self, other: &Self) -> bool {
        self.shared_pages(other).any(|(same_address, _)| !same_address)
    }
}

/// For each stream, the number of its last use that is ordered before some point.
type Clock = HashMap<StreamHandle, u64>;

struct Use {
    footprint: Footprint,
    stream: StreamHandle,
    number: u64,
    /// The block's own stream, if this use was not recorded. Device order lets that stream reuse the block.
    unrecorded_for: Option<StreamHandle>,
    /// Recorded behind the spy's back.
    done: Fence<HostBackend>,
}

pub struct GraphMemory {
    pub footprint: Footprint,
    pub pool: ResourceId,
    /// The block was another pool's, so that not even `pool` may hand it out.
    pub is_kept: bool,
}

pub struct Order {
    device: Device<HostBackend>,
    uses: Vec<Use>,
    streams: HashMap<StreamHandle, Clock>,
    fences: HashMap<FenceHandle, Clock>,
    /// The stream that each fence was last recorded on.
    sources: HashMap<FenceHandle, StreamHandle>,
    has_hips_rules: bool,
    pub capturing: Option<StreamHandle>,
    /// The freed memory that the graphs of open fixed pools use.
    pub graphs: Vec<GraphMemory>,
    /// Whether the operation under way may wait on the host.
    pub may_wait: bool,
    pub violations: Vec<String>,
}

impl Order {
    pub fn new(host: &HostBackend, has_hips_rules: bool) -> Self {
        let device = Device::open(host.clone(), 0).unwrap();
        Self {
            device,
            uses: Vec::new(),
            streams: HashMap::new(),
            fences: HashMap::new(),
            sources: HashMap::new(),
            has_hips_rules,
            capturing: None,
            graphs: Vec::new(),
            may_wait: true,
            violations: Vec::new(),
        }
    }

    /// The stream behind the spy's back, so that a capture does not keep work off it.
    pub fn unwatched(&self, stream: StreamHandle) -> Stream<HostBackend> {
        // SAFETY: callers pass a stream that is alive, and drop the wrapper at once.
        unsafe { Stream::from_raw(&self.device, stream) }.unwrap()
    }

    /// Notes that work on `footprint` was just queued on `stream`.
    pub fn add_use(&mut self, footprint: &Footprint, stream: StreamHandle) {
        let done = self.unwatched(stream).record().unwrap();
        let number = self.streams.entry(stream).or_default().entry(stream).or_default();
        *number += 1;
        self.uses.push(Use {
            footprint: footprint.clone(),
            stream,
            number: *number,
            unrecorded_for: None,
            done,
        });
    }

    /// As `add_use`, for work on a block of the stream `own` that the allocator is not told of.
    pub fn add_unrecorded_use(
        &mut self,
        footprint: &Footprint,
        stream: StreamHandle,
        own: StreamHandle,
    ) {
        self.add_use(footprint, stream);
        self.uses.last_mut().unwrap().unrecorded_for = Some(own);
    }

    /// Launches the graphs of `pool` on `stream` for the last time.
    pub fn replay(&mut self, pool: ResourceId, stream: StreamHandle) {
        for graph in self.graphs.extract_if(.., |graph| graph.pool == pool).collect::<Vec<_>>() {
            self.add_use(&graph.footprint, stream);
        }
    }

    /// Checks that `pool` may give `footprint` to `stream`.
    pub fn hand_out(&mut self, footprint: &Footprint, pool: ResourceId, stream: StreamHandle) {
        let mut others = self.graphs.iter().filter(|graph| graph.is_kept || graph.pool != pool);
        if others.any(|graph| graph.footprint.shares_bytes_with(footprint)) {
            self.violations.push(format!("{footprint:x?} was handed out while a graph uses it"));
        }
        self.uses.retain(|earlier| !earlier.done.has_passed().unwrap());
        let clock = self.streams.entry(stream).or_default();
        for earlier in
            self.uses.iter().filter(|earlier| earlier.footprint.shares_bytes_with(footprint))
        {
            let is_ordered = clock.get(&earlier.stream).is_some_and(|&seen| seen >= earlier.number);
            if !is_ordered && earlier.unrecorded_for != Some(stream) {
                self.violations.push(format!(
                    "{footprint:x?} was handed out before the fence of {:x?}",
                    earlier.footprint
                ));
            }
        }
    }

    /// Whether `call` is a stream's wait that the driver refuses.
    pub fn is_refused(&self, call: Call) -> bool {
        let Call::WaitOnStream { fence, .. } = call else { return false };
        self.has_hips_rules
            && self.capturing.is_some_and(|stream| self.sources.get(&fence) == Some(&stream))
    }

    pub fn see(&mut self, call: Call) {
        match call {
            Call::Record { fence, stream } => {
                self.sources.insert(fence, stream);
                self.fences.insert(fence, self.streams.get(&stream).cloned().unwrap_or_default());
            }
            Call::RecordDevice { fence } => {
                self.sources.remove(&fence);
                let own_uses = self
                    .streams
                    .iter()
                    .filter_map(|(stream, clock)| Some((*stream, *clock.get(stream)?)));
                self.fences.insert(fence, own_uses.collect());
            }
            Call::WaitOnStream { fence, stream } => {
                for (&other, &number) in self.fences.get(&fence).into_iter().flatten() {
                    let seen = self.streams.entry(stream).or_default().entry(other).or_default();
                    *seen = number.max(*seen);
                }
            }
            Call::Unmap { address, size } => {
                if self.has_hips_rules && !self.may_wait {
                    self.violations
                        .push(format!("{address} was unmapped where no wait is allowed"));
                }
                let range = address.0..(address + size).0;
                let touches = |footprint: &Footprint| overlap(&footprint.addresses, &range);
                let mut uses = self.uses.iter().filter(|queued| touches(&queued.footprint));
                if uses.any(|queued| !queued.done.has_passed().unwrap()) {
                    self.violations.push(format!("{address} was unmapped before its fence"));
                }
                if self.graphs.iter().any(|graph| touches(&graph.footprint)) {
                    self.violations.push(format!("{address} was unmapped while a graph uses it"));
                }
            }
            Call::WaitOnHost | Call::SynchronizeDevice if !self.may_wait => {
                self.violations.push(format!("{call:?} was called where no wait is allowed"));
            }
            _ => {}
        }
    }
}

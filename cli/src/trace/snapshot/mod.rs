//! Reads the memory snapshot that PyTorch's `_dump_snapshot` writes.

mod history;
mod opcodes;
mod pickle;
mod store;
mod words;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use super::limits::{Limits, over};
use super::{Input, Trace, check_device, choose_device};
use history::{FinalBlock, History};
pub use opcodes::KEPT_TEXT_BYTES;
use store::Kind;
pub use store::{Handle, Store, Value};
use words::WORDS;
pub use words::Word;

/// The stacks of a snapshot's events.
pub struct Snapshot {
    /// The frames of each recorded event.
    stacks: Vec<Handle>,
    store: Store,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame<'a> {
    pub name: Cow<'a, str>,
    pub filename: Cow<'a, str>,
    pub line: i64,
}

impl Snapshot {
    /// Equal for events that have the same frames.
    pub fn stack_id(&self, event: usize) -> usize {
        self.stacks[event].index()
    }

    /// The innermost comes first.
    pub fn frames(&self, stack_id: usize) -> impl Iterator<Item = Frame<'_>> {
        let text = |handle: Handle| match handle.index_as(Kind::Text) {
            Some(index) => String::from_utf8_lossy(&self.store.texts[index]),
            None => "".into(),
        };
        self.store.lists[stack_id].iter().filter_map(move |handle| {
            let frame = self.store.frames[handle.index_as(Kind::Frame)?];
            Some(Frame { name: text(frame.name), filename: text(frame.filename), line: frame.line })
        })
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Snapshot({} stacks)", self.store.lists.len())
    }
}

pub fn read(input: Input, device: Option<u32>, limits: &Limits) -> Result<Trace, String> {
    let (store, root) = pickle::read(input, limits)?;
    from_store(store, root, device, limits)
}

pub fn can_be_one(root: Handle) -> bool {
    matches!(root.kind(), Kind::List | Kind::Root | Kind::Flawed)
}

pub fn from_store(
    mut store: Store,
    root: Handle,
    device: Option<u32>,
    limits: &Limits,
) -> Result<Trace, String> {
    let (segments, histories) = match root.kind() {
        // What `torch.cuda.memory_snapshot()` returns.
        Kind::List => (root, Handle::EMPTY_LIST),
        _ => {
            let root =
                &store.roots[expect(root, Kind::Root, "a dict of segments and device_traces")
                    .map_err(|cause| format!("it is no memory snapshot: {cause}"))?];
            (root.segments, root.device_traces)
        }
    };
    let (segments, histories) = (&store.lists[segments.index()], &store.lists[histories.index()]);

    // The entries and the held bytes of each device that has any.
    let mut devices = BTreeMap::<usize, (usize, usize)>::new();
    for (number, &segment) in (1..).zip(segments) {
        let index = expect(segment, Kind::Segment, "a segment")
            .map_err(|cause| format!("segment {number}: {cause}"))?;
        let segment = &store.segments[index];
        let held_bytes = &mut devices.entry(check_device(segment.device)?).or_default().1;
        *held_bytes = held_bytes.saturating_add(segment.size);
    }
    for (device, &history) in histories.iter().enumerate() {
        let index = expect(history, Kind::List, "a list of entries")
            .map_err(|cause| format!("the history of device {device}: {cause}"))?;
        if !store.lists[index].is_empty() {
            devices.entry(check_device(device)?).or_default().0 = store.lists[index].len();
        }
    }
    if devices.is_empty() {
        return Err("the snapshot has no memory and no history, on any device".into());
    }
    let (device, remark) = choose_device(&devices, device)?;

    let history = History {
        entries: &store.entries,
        order: histories.get(device).map_or(&[], |history| &store.lists[history.index()]),
        final_blocks: final_blocks(&store, segments, device, limits)?,
        final_held_bytes: devices[&device].1,
        is_expandable: (segments.iter().map(|segment| &store.segments[segment.index()]))
            .any(|segment| segment.device == device && segment.is_expandable),
    };
    let (lacks_history, was_expandable) = (history.order.is_empty(), Some(history.is_expandable));
    let (mut trace, told) = history.into_trace(limits)?;
    trace.remarks.splice(..0, remark);
    store.entries = Vec::new();
    let history::Told { held: job_held, available_bytes, stacks } = told;
    let (device, snapshot) = (Some(device), Some(Snapshot { stacks, store }));
    Ok(Trace {
        device,
        job_held,
        available_bytes,
        lacks_history,
        was_expandable,
        snapshot,
        ..trace
    })
}

/// The index of what must be of that kind.
fn expect(handle: Handle, kind: Kind, what: &str) -> Result<usize, String> {
    handle.index_as(kind).ok_or_else(|| match handle.index_as(Kind::Flawed) {
        Some(key) => format!("its {:?} is missing or not valid", WORDS[key].0.text()),
        None => format!("it is not {what}"),
    })
}

/// The blocks that were live when the snapshot was taken.
fn final_blocks(
    store: &Store,
    segments: &[Handle],
    device: usize,
    limits: &Limits,
) -> Result<Vec<FinalBlock>, String> {
    let (mut live, mut visited) = (Vec::new(), 0);
    for (number, segment) in (1..).zip(segments) {
        let segment = &store.segments[segment.index()];
        if segment.device != device {
            continue;
        }
        let (blocks, mut address) = (&store.lists[segment.blocks.index()], segment.address);
        // Through the memo, a small file can name a long list in each of many segments.
        visited += blocks.len();
        if visited > limits.live_blocks {
            return Err(over(limits.live_blocks, "blocks in a device's segments"));
        }
        for (block_number, &block) in (1..).zip(blocks) {
            let index = expect(block, Kind::Block, "a block")
                .map_err(|cause| format!("segment {number}, block {block_number}: {cause}"))?;
            let block = &store.blocks[index];
            address = block.address.unwrap_or(address);
            if block.state != Word::Inactive {
                live.push(FinalBlock {
                    address,
                    len: block.requested_size,
                    stream: segment.stream,
                    frames: block.frames,
                    is_being_freed: block.state == Word::ActivePendingFree,
                });
            }
            address = address.wrapping_add(block.size as u64);
        }
    }
    Ok(live)
}

#[cfg(test)]
pub(super) mod tests;

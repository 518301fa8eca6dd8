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
use super::{Input, Steps, Trace};
use history::{FinalBlock, History};
use store::{Handle, Kind, Store};
use words::{WORDS, Word};

/// What a snapshot tells beyond its allocations and frees.
pub struct Snapshot {
    pub device: usize,
    /// What the job's allocator held. Where the history does not say, it has one step, at the end.
    pub held: Steps,
    /// What the job could have held at its last failed request: its own bytes and the free ones.
    pub available_bytes: Option<usize>,
    /// The frames of each recorded event.
    stacks: Vec<Handle>,
    store: Store,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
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
        write!(f, "Snapshot(of device {})", self.device)
    }
}

pub fn read(input: Input, device: Option<u32>, limits: &Limits) -> Result<Trace, String> {
    let (mut store, root) = pickle::read(input, limits)?;
    let (segments, histories) = match root.kind() {
        // What `torch.cuda.memory_snapshot()` returns.
        Kind::List => (root, Handle::EMPTY_LIST),
        _ => {
            let root =
                &store.roots[expect(root, Kind::Root, "a dict of segments and device_traces")
                    .map_err(|cause| format!("it is a pickle, but no memory snapshot: {cause}"))?];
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
    let (device, remark) = choose(&devices, device)?;

    let history = History {
        entries: &store.entries,
        order: histories.get(device).map_or(&[], |history| &store.lists[history.index()]),
        final_blocks: final_blocks(&store, segments, device, limits)?,
        final_held_bytes: devices[&device].1,
        is_expandable: (segments.iter().map(|segment| &store.segments[segment.index()]))
            .any(|segment| segment.device == device && segment.is_expandable),
    };
    let (mut trace, told) = history.into_trace(limits)?;
    trace.remarks.splice(..0, remark);
    store.entries = Vec::new();
    let history::Told { held, available_bytes, stacks } = told;
    trace.snapshot = Some(Snapshot { device, held, available_bytes, stacks, store });
    Ok(trace)
}

/// The index of what must be of that kind.
fn expect(handle: Handle, kind: Kind, what: &str) -> Result<usize, String> {
    handle.index_as(kind).ok_or_else(|| match handle.index_as(Kind::Flawed) {
        Some(key) => format!("its {:?} is missing or not valid", WORDS[key].0.text()),
        None => format!("it is not {what}"),
    })
}

/// PyTorch's own index of a device has eight bits.
fn check_device(device: usize) -> Result<usize, String> {
    if device < 256 { Ok(device) } else { Err(over(256, "devices")) }
}

/// The device to read, and a remark if there were others to choose.
fn choose(
    devices: &BTreeMap<usize, (usize, usize)>,
    wanted: Option<u32>,
) -> Result<(usize, Option<String>), String> {
    let Some((&busiest, _)) = devices.iter().rev().max_by_key(|&(_, figures)| figures) else {
        return Err("the snapshot has no memory and no history, on any device".into());
    };
    let all = devices.keys().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match wanted.map(|device| device as usize) {
        Some(device) if devices.contains_key(&device) => Ok((device, None)),
        Some(device) => Err(format!("the snapshot has nothing of device {device}, only of {all}")),
        None => {
            let remark = format!("read device {busiest} of {all}; --snapshot-device picks another");
            Ok((busiest, (devices.len() > 1).then_some(remark)))
        }
    }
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

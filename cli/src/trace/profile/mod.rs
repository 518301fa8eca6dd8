//! Turns the memory events of the PyTorch profiler's trace into a trace.

mod events;
mod repair;

use std::cell::Cell;
use std::collections::BTreeMap;

use foldhash::HashSet;
use pageloom::hal::Bytes;

use super::builder::{Builder, Record};
use super::gpu::{self, Properties};
use super::limits::{Limits, over, reserve_sparingly};
use super::{Kind, Place, Trace, check_device, choose_device};
use events::Events;
pub use repair::repair;

/// Held bytes are kept in these units, of which every block is a multiple.
const UNIT: usize = 512;
/// No block has this address.
const OF_THE_REST: u64 = u64::MAX;
const CPU: i64 = 0;

struct MemoryEvent {
    has_failed: bool,
    micros: f64,
    address: u64,
    /// Below zero for a free.
    bytes: i64,
    /// A `c10::DeviceType`.
    device_type: i64,
    device: i64,
    /// The allocator's totals after the event.
    allocated: Option<usize>,
    reserved: Option<usize>,
}

/// What is kept of one. Threads' events are written apart, so all are kept until they can be sorted.
#[derive(Clone, Copy)]
struct Kept {
    micros: f64,
    /// Zero for a request that has failed.
    address: u64,
    bytes: i64,
    held_units: u32,
    /// Among the file's memory events, from one.
    number: u32,
}

#[derive(Default)]
struct OfDevice {
    events: Vec<Kept>,
    /// The time of the earliest event, and what was live before it.
    start: Option<(f64, usize)>,
    peak_allocated: usize,
    device_type: i64,
}

#[derive(Default)]
pub struct Profile {
    devices: BTreeMap<usize, OfDevice>,
    count: usize,
    kept_count: usize,
}

impl Profile {
    /// Reads a list of trace events into it, and sets `has_advanced` at each.
    pub fn events<'a>(
        &'a mut self,
        limits: &'a Limits,
        has_advanced: &'a Cell<bool>,
    ) -> Events<'a> {
        Events { profile: self, limits, has_advanced }
    }

    fn add(&mut self, event: MemoryEvent, limits: &Limits) -> Result<(), String> {
        let MemoryEvent { has_failed, micros, address, bytes, allocated, reserved, .. } = event;
        self.count += 1;
        if event.device_type == CPU || bytes == 0 || (address == 0 && !has_failed) {
            return Ok(());
        }
        self.kept_count += 1;
        if self.kept_count > limits.events {
            return Err(over(limits.events, "events"));
        }
        limits.check_data(self.kept_count * size_of::<Kept>())?;
        let device = self.devices.entry(check_device(event.device.max(0) as usize)?).or_default();
        device.device_type = event.device_type;
        if let Some(after) = allocated.filter(|_| !has_failed) {
            let before = (after as i64).saturating_sub(bytes).max(0) as usize;
            device.start =
                device.start.filter(|start| start.0 <= micros).or(Some((micros, before)));
            device.peak_allocated = device.peak_allocated.max(after.max(before));
        }
        let held_units = (reserved.unwrap_or(0) / UNIT).try_into().unwrap_or(0);
        reserve_sparingly(&mut device.events, 1);
        device.events.push(Kept { micros, address, bytes, held_units, number: self.count as u32 });
        Ok(())
    }

    pub fn into_trace(
        mut self,
        wanted: Option<u32>,
        gpus: &[Properties],
        limits: &Limits,
    ) -> Result<Trace, String> {
        if self.devices.is_empty() {
            return Err(match self.count {
                0 => {
                    "the profiler's trace has no memory events: record it with profile_memory=True"
                }
                _ => "the profiler's trace has memory events of the CPU alone, and none of a GPU",
            }
            .into());
        }
        let counts = self.devices.iter().map(|(&device, it)| (device, it.events.len())).collect();
        let (device, remark) = choose_device(&counts, wanted)?;
        let of_device = self.devices.remove(&device).unwrap_or_default();
        drop(self);
        let gpu = gpus.iter().find(|gpu| gpu.id == Some(device as f64));
        let name = gpu.and_then(|gpu| gpu.name.as_deref()).unwrap_or_default();
        let unserved_device = gpu::unserved(of_device.device_type);
        let untried_device = gpu::untried(of_device.device_type, name);
        let device_bytes = gpu.and_then(|gpu| gpu.total_bytes).map(|bytes| bytes as usize);
        let mut trace = of_device.into_trace(limits)?;
        trace.remarks.splice(..0, remark);
        // A size that cannot hold the live bytes is not that of this device.
        let device_bytes = device_bytes.filter(|&bytes| bytes >= trace.peak_live_bytes.max(1));
        Ok(Trace { device: Some(device), device_bytes, unserved_device, untried_device, ..trace })
    }
}

impl OfDevice {
    fn into_trace(mut self, limits: &Limits) -> Result<Trace, String> {
        self.events
            .sort_unstable_by(|a, b| a.micros.total_cmp(&b.micros).then(a.number.cmp(&b.number)));
        let mut builder = Builder::new(limits, Kind::Profile);
        self.allocate_earlier_blocks(&mut builder, limits).map_err(at(0))?;
        let (start, mut unseen_frees) = (self.events.first().map_or(0.0, |it| it.micros), 0);
        for &Kept { micros, address, bytes, held_units, number } in &self.events {
            let seconds = (((micros - start) / 1e6) as f32).min(f32::MAX);
            let len = bytes.unsigned_abs() as usize;
            let record = Record { line: number, seconds, pointer: address, len, stream: (0, None) };
            if address == 0 {
                builder.fail(record);
                continue;
            }
            // A thread that the profiler does not follow can free blocks too.
            if builder.is_live(address) {
                builder.free(Record { len: 0, ..record }).map_err(at(number))?;
                unseen_frees += usize::from(bytes > 0);
            } else if bytes < 0 {
                builder.trace.skipped.unmatched_frees += 1;
            }
            (bytes > 0).then(|| builder.allocate(record)).transpose().map_err(at(number))?;
            let (trace, held) = (&mut builder.trace, held_units as usize * UNIT);
            if trace.job_held.last().map_or(0, |last| last.1) != held {
                let position = if trace.job_held.is_empty() {
                    0
                } else {
                    trace.events.len().saturating_sub(1)
                };
                trace.job_held.pop_if(|last| last.0 == position);
                trace.job_held.push((position, held));
            }
        }
        let mut trace = builder.finish();
        if unseen_frees > 0 {
            trace.remarks.push(format!("{unseen_frees} block(s) were freed unseen, and count until their address is used again"));
        }
        if self.start.is_some() && self.peak_allocated != trace.peak_live_bytes {
            let peak = Bytes(self.peak_allocated);
            trace.remarks.push(format!(
                "the events do not add up to the file's own totals, which peak at {peak}"
            ));
        }
        trace
            .remarks
            .push("the profiler names no streams, so all blocks count as one stream's".into());
        Ok(trace)
    }

    /// Those that are freed later are known one by one, and the others only as a sum.
    fn allocate_earlier_blocks(
        &self,
        builder: &mut Builder,
        limits: &Limits,
    ) -> Result<(), String> {
        let (mut named, mut freed) = (HashSet::default(), Vec::new());
        for event in self.events.iter().filter(|event| event.address != 0) {
            if named.insert(event.address) && event.bytes < 0 {
                freed.push((event.address, event.bytes.unsigned_abs() as usize));
            }
            if freed.len() > limits.live_blocks {
                return Err(over(limits.live_blocks, "live blocks"));
            }
        }
        let before = self.start.map_or(0, |start| start.1);
        let rest = freed.iter().fold(before, |rest, block| rest.saturating_sub(block.1));
        let record =
            |(pointer, len)| Record { line: 0, seconds: 0.0, pointer, len, stream: (0, None) };
        let rest = (rest > 0).then_some((OF_THE_REST, rest));
        rest.into_iter().chain(freed).try_for_each(|block| builder.allocate(record(block)))?;
        if builder.live_bytes() > 0 {
            let (all, rest) = (Bytes(builder.live_bytes()), Bytes(rest.map_or(0, |rest| rest.1)));
            let remark = format!(
                "{all} were live before the trace began; the {rest} that it never frees count as one block"
            );
            builder.trace.remarks.push(remark);
        }
        Ok(())
    }
}

fn at(number: u32) -> impl Fn(String) -> String {
    move |cause| format!("{}: {cause}", Place::MemoryEvent(number))
}

#[cfg(test)]
pub(super) mod tests;

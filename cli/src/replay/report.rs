//! A replay's result, for people and as JSON.

use std::fmt;

use pageloom::hal::{Backend, Bytes};
use pageloom::{Device, Stats};
use serde::Serialize;

use super::player::Pass;
use crate::failure::Failure;
use crate::trace::Trace;

/// Its field names are the JSON keys, which programs rely on.
#[derive(Serialize)]
pub struct Report {
    backend: &'static str,
    device: String,
    aliasing: bool,
    verified: bool,
    events: usize,
    closing_frees: usize,
    streams: usize,
    cap_bytes: usize,
    peak_live_bytes: usize,
    peak_held_bytes: usize,
    peak_spilled_bytes: usize,
    passes: Vec<PassReport>,
    error: Option<String>,
    #[serde(skip)]
    stats_before_pass: Stats,
}

#[derive(Serialize)]
struct PassReport {
    seconds: f64,
    driver_calls: u64,
    driver_seconds: f64,
    misses: u64,
    moved_pages: u64,
    device_waits: u64,
    host_waits: u64,
    held_bytes: usize,
    reserved_bytes: usize,
    spare_mappings: usize,
}

impl Report {
    pub fn new(device: &Device, trace: &Trace, aliasing: bool, verify: bool) -> Self {
        Self {
            backend: device.backend().name(),
            device: device.name().to_owned(),
            aliasing,
            verified: verify,
            events: trace.event_count(),
            closing_frees: trace.closing_free_count,
            streams: trace.stream_count,
            cap_bytes: 0,
            peak_live_bytes: trace.peak_live_bytes,
            peak_held_bytes: 0,
            peak_spilled_bytes: 0,
            passes: Vec::new(),
            error: None,
            stats_before_pass: Stats::default(),
        }
    }

    pub fn add_pass(&mut self, Pass { seconds, driver_calls }: Pass, after: &Stats) {
        let before = std::mem::replace(&mut self.stats_before_pass, *after);
        self.passes.push(PassReport {
            seconds,
            driver_calls,
            driver_seconds: (after.driver_nanoseconds - before.driver_nanoseconds) as f64 / 1e9,
            misses: after.miss_count - before.miss_count,
            moved_pages: after.moved_page_count - before.moved_page_count,
            device_waits: after.device_wait_count - before.device_wait_count,
            host_waits: after.host_wait_count - before.host_wait_count,
            held_bytes: after.held_bytes,
            reserved_bytes: after.reserved_bytes,
            spare_mappings: after.spare_mapping_count,
        });
    }

    pub fn finish(&mut self, stats: &Stats, failure: Option<&Failure>) {
        (self.cap_bytes, self.peak_held_bytes) = (stats.cap_bytes, stats.peak_held_bytes);
        self.peak_spilled_bytes = stats.peak_spilled_bytes;
        self.error = failure.map(Failure::to_string);
        self.verified &= failure.is_none();
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a report has only numbers, strings and lists")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let aliasing = if self.aliasing { "with" } else { "without" };
        writeln!(f, "backend    {} ({}), {aliasing} aliasing", self.backend, self.device)?;
        writeln!(f, "trace      {} events on {} stream(s)", self.events, self.streams)?;
        writeln!(f, "peak live  {}", Bytes(self.peak_live_bytes))?;
        write!(f, "peak held  {}", Bytes(self.peak_held_bytes))?;
        if self.peak_live_bytes > 0 {
            write!(
                f,
                " ({:.3} times live)",
                self.peak_held_bytes as f64 / self.peak_live_bytes as f64
            )?;
        }
        write!(f, ", under a cap of {}", Bytes(self.cap_bytes))?;
        if self.peak_spilled_bytes > 0 {
            write!(f, "\nspilled    {} at most", Bytes(self.peak_spilled_bytes))?;
        }
        if self.verified {
            write!(f, "\nverified   every block kept its pattern")?;
        }
        write!(f, "\n\npass         ms  ns/event  driver calls  misses  waits")?;
        let events = (self.events + self.closing_frees).max(1) as f64;
        for (number, pass) in (1..).zip(&self.passes) {
            let (ms, ns) = (pass.seconds * 1e3, pass.seconds * 1e9 / events);
            let (calls, misses, waits) =
                (pass.driver_calls, pass.misses, pass.device_waits + pass.host_waits);
            write!(f, "\n{number:>4} {ms:>10.2} {ns:>9.0} {calls:>13} {misses:>7} {waits:>6}")?;
        }
        Ok(())
    }
}

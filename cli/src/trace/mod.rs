//! A trace of allocations and frees, ready to replay, and the readers of the files that hold one.

mod builder;
mod fields;
mod foreign;
mod gpu;
mod input;
mod intervals;
mod json;
mod json_text;
mod limits;
mod lines;
mod profile;
mod rmm;
mod snapshot;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::failure::Failure;
use crate::note;
use crate::progress::Progress;
use input::Input;
pub use limits::Limits;
use limits::over;
pub use rmm::HEADER;
pub use snapshot::{Frame, Snapshot};

/// The arguments that name a trace.
#[derive(Args)]
pub struct Source {
    /// A PyTorch snapshot or profiler trace, an RMM log, or intervals, plain or gzipped; - for standard input
    pub file: PathBuf,

    /// Which device of a snapshot or a profiler trace to read [default: the one with the longest history]
    #[arg(long, value_name = "N")]
    snapshot_device: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    /// A free that names another stream than the block's own.
    FreeElsewhere,
}

/// Ten million of these must leave room in 1 GiB, so the fields are narrow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    pub action: Action,
    pub len: usize,
    /// Names the block while it is live. Slots are reused.
    pub slot: u32,
    /// Streams are numbered from zero.
    pub stream: u16,
    /// Its [`Place`]. A closing free has that of its allocation.
    pub line: u32,
    /// Since the first event, and never less than the one before. Zero if the file has no times.
    pub seconds: f32,
}

/// Where in its file an event is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Line(u32),
    /// Of a snapshot's history, from one. Zero is for the blocks that the history never allocates.
    Entry(u32),
    /// Of a profiler's trace, in the same way.
    MemoryEvent(u32),
}

/// What a file is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Log,
    Snapshot,
    Profile,
    Intervals,
}

/// A request that the recorded job's own allocator could not serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FailedRequest {
    /// How many events came before it.
    pub position: usize,
    pub line: u32,
    pub len: usize,
    pub stream: u16,
    pub live_bytes: usize,
}

/// The size of something from an event on, by the event's index.
pub type Steps = Vec<(usize, usize)>;

pub fn peak_of(steps: &Steps) -> Option<usize> {
    steps.iter().map(|step| step.1).max()
}

/// What was read and is not replayed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Skipped {
    failed_allocations: u64,
    null_pointers: u64,
    /// Frees of blocks that were allocated before the log began.
    unmatched_frees: u64,
    other_lines: u64,
    cut_rows: u64,
    unknown_entries: u64,
    empty_intervals: u64,
    rows_of_totals: u64,
    /// Lines of a profiler's trace whose quotes or backslashes were not escaped.
    invalid_names: u64,
}

#[derive(Debug, Default)]
pub struct Trace {
    pub kind: Kind,
    /// The device that was read, where the file names any.
    pub device: Option<usize>,
    /// With a closing free for each block that the job left live.
    pub events: Vec<Event>,
    pub closing_free_count: usize,
    pub slot_count: usize,
    pub stream_count: usize,
    pub peak_live_bytes: usize,
    /// How many events it takes to reach `peak_live_bytes`.
    pub peak_position: usize,
    pub last_failed_request: Option<FailedRequest>,
    /// What the job's allocator held. Where a snapshot's history does not say, it has one step, at the end.
    pub job_held: Steps,
    /// What the job could have held at its last failed request: its own bytes and the free ones.
    pub available_bytes: Option<usize>,
    /// The size of the job's device, where the file says.
    pub device_bytes: Option<usize>,
    /// Names the job's device, if Pageloom cannot serve PyTorch there.
    pub unserved_device: Option<&'static str>,
    /// The job's device, if Pageloom has never run on one of its kind.
    pub untried_device: Option<&'static str>,
    /// Whether PyTorch had expandable segments, where the file says.
    pub was_expandable: Option<bool>,
    /// The events are only the blocks that were live at one moment.
    pub lacks_history: bool,
    pub snapshot: Option<Snapshot>,
    skipped: Skipped,
    remarks: Vec<String>,
}

impl Source {
    pub fn name(&self) -> String {
        if self.is_standard_input() {
            "standard input".into()
        } else {
            self.file.display().to_string()
        }
    }

    fn is_standard_input(&self) -> bool {
        self.file == Path::new("-")
    }

    /// Reads the trace, and says on standard error what was skipped or assumed.
    pub fn read(&self) -> Result<Trace, Failure> {
        let (device, limits) = (self.snapshot_device, &Limits::STATED);
        let trace = if self.is_standard_input() {
            Trace::read(Shown(io::stdin().lock(), Progress::of_bytes(None)), device, limits)
        } else {
            File::open(&self.file).map_err(|error| error.to_string()).and_then(|file| {
                let len = file.metadata().map_or(0, |metadata| metadata.len());
                limits.check_unpacked(len)?;
                Trace::read(
                    Shown(file, Progress::of_bytes((len > 0).then_some(len))),
                    device,
                    limits,
                )
            })
        };
        let trace = trace.map_err(|cause| Failure::BadInput(cause).context(self.name()))?;
        trace.notes().for_each(note);
        Ok(trace)
    }
}

/// A reader that shows its progress.
struct Shown<R>(R, Progress);

impl<R: Read> Read for Shown<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.add(count))
    }
}

impl Trace {
    pub fn read(bytes: impl Read, device: Option<u32>, limits: &Limits) -> Result<Self, String> {
        let input = Input::open(bytes, limits)?;
        match input.head() {
            [0x80, ..] | [b'}' | b']', b'q', 0, ..] | [b'(', b'd' | b'l', b'p', b'0', ..] => {
                snapshot::read(input, device, limits)
            }
            head if json::starts(head) => json::read(input, device, limits),
            _ if device.is_some() => {
                Err("--snapshot-device is for snapshots and profiler traces, and this is neither"
                    .into())
            }
            head => match intervals::Columns::near_start_of(head) {
                Some(columns) => intervals::read(input, columns, limits),
                None => rmm::read(input, limits),
            },
        }
    }

    /// The events of the file itself, without the closing frees.
    pub fn recorded(&self) -> &[Event] {
        &self.events[..self.events.len() - self.closing_free_count]
    }

    /// A profiler's trace has no event for what was live before it, so those blocks are left out.
    pub fn event_count(&self) -> usize {
        let is_earlier = |event: &Event| self.place(event.line) == Place::MemoryEvent(0);
        self.recorded().iter().skip_while(|event| is_earlier(event)).count()
    }

    /// The most that the job's own allocator held, if the file tells that for all of its events.
    pub fn recorded_peak_bytes(&self) -> Option<usize> {
        let is_whole = self.job_held.first()?.0 == 0;
        peak_of(&self.job_held).filter(|&bytes| is_whole && bytes >= self.peak_live_bytes)
    }

    pub fn place(&self, line: u32) -> Place {
        match self.kind {
            Kind::Log | Kind::Intervals => Place::Line(line),
            Kind::Snapshot => Place::Entry(line),
            Kind::Profile => Place::MemoryEvent(line),
        }
    }

    /// A phrase for each thing that the reader assumed, and each kind of thing that it skipped.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let skipped = [
            (self.skipped.failed_allocations, "failed allocation(s)"),
            (self.skipped.null_pointers, "row(s) with a null pointer"),
            (self.skipped.unmatched_frees, "free(s) of blocks that the trace never allocates"),
            (self.skipped.other_lines, "line(s) of other text"),
            (self.skipped.cut_rows, "last row, which is cut off"),
            (self.skipped.unknown_entries, "entry(s) with an unknown action"),
            (self.skipped.empty_intervals, "interval(s) of no length"),
            (self.skipped.rows_of_totals, "row(s) of totals"),
            (
                self.skipped.invalid_names,
                "name(s) that are not valid JSON, outside the memory events",
            ),
        ];
        let skipped = skipped.into_iter().filter(|&(count, _)| count > 0);
        (self.remarks.iter().cloned())
            .chain(skipped.map(|(count, kind)| format!("skipped {count} {kind}")))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Entry(0) => write!(f, "before the history began"),
            Self::Entry(entry) => write!(f, "history entry {entry}"),
            Self::MemoryEvent(0) => write!(f, "before the trace began"),
            Self::MemoryEvent(number) => write!(f, "memory event {number}"),
        }
    }
}

/// PyTorch's own index of a device has eight bits.
fn check_device(device: usize) -> Result<usize, String> {
    if device < 256 { Ok(device) } else { Err(over(256, "devices")) }
}

/// The device to read, by default that of the greatest figure, and a remark if there were others.
fn choose_device(
    devices: &BTreeMap<usize, impl Ord>,
    wanted: Option<u32>,
) -> Result<(usize, Option<String>), String> {
    let busiest = devices.iter().rev().max_by_key(|&(_, figure)| figure).map_or(0, |it| *it.0);
    let all = devices.keys().map(usize::to_string).collect::<Vec<_>>().join(", ");
    match wanted.map(|device| device as usize) {
        Some(device) if devices.contains_key(&device) => Ok((device, None)),
        Some(device) => Err(format!("the file has nothing of device {device}, only of {all}")),
        None => {
            let remark = format!("read device {busiest} of {all}; --snapshot-device picks another");
            Ok((busiest, (devices.len() > 1).then_some(remark)))
        }
    }
}

/// The start of a text from the file, safe to print.
fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&text[..text.len().min(60)]))
}

#[cfg(test)]
mod fuzz;

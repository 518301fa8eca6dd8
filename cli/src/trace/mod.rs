//! A trace of allocations and frees, ready to replay, and the readers of the files that hold one.

mod builder;
mod input;
mod limits;
mod rmm;
mod snapshot;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::failure::Failure;
use crate::note;
use input::{Format, Input};
use limits::Limits;
pub use rmm::HEADER;
pub use snapshot::{Frame, Snapshot};

/// The arguments that name a trace.
#[derive(Args)]
pub struct Source {
    /// An RMM allocation log or a PyTorch memory snapshot, plain or gzipped; - for standard input
    pub file: PathBuf,

    /// Which of a snapshot's devices to read [default: the one with the longest history]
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
}

#[derive(Debug, Default)]
pub struct Trace {
    /// With a closing free for each block that the job left live.
    pub events: Vec<Event>,
    pub closing_free_count: usize,
    pub slot_count: usize,
    pub stream_count: usize,
    pub peak_live_bytes: usize,
    /// How many events it takes to reach `peak_live_bytes`.
    pub peak_position: usize,
    pub last_failed_request: Option<FailedRequest>,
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
            Trace::read(io::stdin().lock(), device, limits)
        } else {
            File::open(&self.file).map_err(|error| error.to_string()).and_then(|file| {
                limits.check_unpacked(file.metadata().map_or(0, |metadata| metadata.len()))?;
                Trace::read(file, device, limits)
            })
        };
        let trace = trace.map_err(|cause| Failure::BadInput(cause).context(self.name()))?;
        trace.notes().for_each(note);
        Ok(trace)
    }
}

impl Trace {
    fn read(bytes: impl Read, device: Option<u32>, limits: &Limits) -> Result<Self, String> {
        match Input::open(bytes, limits)? {
            (input, Format::Pickle) => snapshot::read(input, device, limits),
            _ if device.is_some() => {
                Err("--snapshot-device is for snapshots, and this is not one".into())
            }
            (input, Format::Text) => rmm::read(input, limits),
        }
    }

    /// The events of the file itself, without the closing frees.
    pub fn recorded(&self) -> &[Event] {
        &self.events[..self.events.len() - self.closing_free_count]
    }

    pub fn place(&self, line: u32) -> Place {
        if self.snapshot.is_some() { Place::Entry(line) } else { Place::Line(line) }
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
        }
    }
}

/// The start of a text from the file, safe to print.
fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&text[..text.len().min(60)]))
}

#[cfg(test)]
mod fuzz;

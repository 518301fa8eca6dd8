//! A trace of allocations and frees, ready to replay.

mod builder;
mod rmm;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use crate::failure::Failure;
pub use rmm::HEADER;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    /// A free that names another stream than the block's own.
    FreeElsewhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub action: Action,
    pub len: usize,
    /// Names the block while it is live. Slots are reused.
    pub slot: u32,
    /// Streams are numbered from zero.
    pub stream: u32,
    /// Its line in the file. A closing free has that of its allocation.
    pub line: u32,
}

/// Rows that were read and are not replayed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Skipped {
    pub failed_allocations: u64,
    pub null_pointers: u64,
    /// Frees of blocks that were allocated before the log began.
    pub unmatched_frees: u64,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// With a closing free for each block that the job left live.
    pub events: Vec<Event>,
    pub closing_free_count: usize,
    pub slot_count: usize,
    pub stream_count: usize,
    pub peak_live_bytes: usize,
    pub skipped: Skipped,
}

impl Trace {
    /// Reads a file, plain or gzipped, or standard input for `-`.
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let (name, read) = if path == Path::new("-") {
            ("standard input".into(), Self::from_reader(io::stdin().lock()))
        } else {
            (
                path.to_string_lossy(),
                File::open(path).map_err(|error| error.to_string()).and_then(Self::from_reader),
            )
        };
        read.map_err(|cause| Failure::BadInput(format!("{name}: {cause}")))
    }

    fn from_reader(mut input: impl Read) -> Result<Self, String> {
        let mut magic = Vec::new();
        input.by_ref().take(2).read_to_end(&mut magic).map_err(|error| error.to_string())?;
        let input = magic.chain(input);
        if magic == [0x1f, 0x8b] { rmm::read(MultiGzDecoder::new(input)) } else { rmm::read(input) }
    }
}

impl Skipped {
    /// A phrase for each kind of row that was skipped.
    pub fn phrases(self) -> impl Iterator<Item = String> {
        let kinds = [
            (self.failed_allocations, "failed allocation(s)"),
            (self.null_pointers, "row(s) with a null pointer"),
            (self.unmatched_frees, "free(s) of blocks that the trace never allocates"),
        ];
        kinds
            .into_iter()
            .filter(|&(count, _)| count > 0)
            .map(|(count, kind)| format!("skipped {count} {kind}"))
    }
}

#[cfg(test)]
mod tests;

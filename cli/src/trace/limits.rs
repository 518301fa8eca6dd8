//! How much a file may hold. `docs/reference/formats.md` lists these.

use pageloom::hal::Bytes;

#[derive(Clone, Debug)]
pub struct Limits {
    pub unpacked_bytes: u64,
    /// Between one row or entry and the next. It stops a file that unpacks to nothing of use early.
    pub gap_bytes: u64,
    pub line_bytes: usize,
    pub lines: u32,
    pub events: usize,
    pub live_blocks: usize,
    pub streams: u16,
    /// Of JSON's lists and objects, and of a pickle's marks.
    pub nesting: usize,
    /// A pickle's lists and dicts that are not yet inside another.
    pub unfinished_containers: usize,
    /// The RAM that the data of a snapshot or of a profiler trace takes here.
    pub data_bytes: usize,
}

impl Limits {
    pub const STATED: Self = Self {
        unpacked_bytes: 8 << 30,
        gap_bytes: 256 << 20,
        line_bytes: 1 << 20,
        lines: 50_000_000,
        events: 20_000_000,
        live_blocks: 5_000_000,
        streams: 10_000,
        nesting: 100,
        unfinished_containers: 100_000,
        data_bytes: 768 << 20,
    };

    pub fn check_unpacked(&self, bytes: u64) -> Result<(), String> {
        if bytes > self.unpacked_bytes {
            return Err(over(Bytes(self.unpacked_bytes as usize), "in a file, unpacked"));
        }
        Ok(())
    }

    pub fn check_data(&self, bytes: usize) -> Result<(), String> {
        if bytes > self.data_bytes {
            return Err(over(Bytes(self.data_bytes), "of RAM for a file's data"));
        }
        Ok(())
    }

    pub fn check_gap(&self, bytes: u64) -> Result<(), String> {
        if bytes > self.gap_bytes {
            return Err(over(Bytes(self.gap_bytes as usize), "with no allocation or free in them"));
        }
        Ok(())
    }
}

#[cold]
pub fn over(limit: impl std::fmt::Display, what: &str) -> String {
    format!("over the limit of {limit} {what}")
}

/// Makes room for `more` items. A vector that doubled could take twice its limit in addresses,
/// which is what `ulimit -v` counts.
#[inline]
pub fn reserve_sparingly<T>(items: &mut Vec<T>, more: usize) {
    if items.capacity() - items.len() < more {
        items.reserve_exact(more.max(items.len() / 16).max(items.len().min(1 << 16)));
    }
}

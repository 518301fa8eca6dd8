//! Matches a log's frees to its allocations.

use std::collections::HashMap;

use super::{Action, Event, Trace};

/// A stream's handle and, for the per-thread default stream, its thread.
pub type StreamName = (u64, Option<u64>);

enum Block {
    Live(Event),
    Freed { line: u32 },
}

#[derive(Default)]
pub struct Builder {
    pub trace: Trace,
    blocks: HashMap<u64, Block>,
    streams: HashMap<StreamName, u32>,
    vacant_slots: Vec<u32>,
    live_bytes: usize,
}

impl Builder {
    pub fn allocate(
        &mut self,
        line: u32,
        pointer: u64,
        len: usize,
        stream: StreamName,
    ) -> Result<(), String> {
        if let Some(Block::Live(earlier)) = self.blocks.get(&pointer) {
            return Err(format!(
                "{pointer:#x} is allocated again, but is still live from line {}",
                earlier.line
            ));
        }
        self.live_bytes =
            self.live_bytes.checked_add(len).ok_or("the live bytes no longer fit in 64 bits")?;
        self.trace.peak_live_bytes = self.trace.peak_live_bytes.max(self.live_bytes);
        let slot = self.vacant_slots.pop().unwrap_or(self.trace.slot_count as u32);
        self.trace.slot_count = self.trace.slot_count.max(slot as usize + 1);
        let event =
            Event { action: Action::Allocate, len, slot, stream: self.number(stream), line };
        self.blocks.insert(pointer, Block::Live(event));
        self.trace.events.push(event);
        Ok(())
    }

    pub fn free(
        &mut self,
        line: u32,
        pointer: u64,
        len: usize,
        stream: StreamName,
    ) -> Result<(), String> {
        let allocated = match self.blocks.get(&pointer) {
            Some(&Block::Live(allocated)) => allocated,
            Some(Block::Freed { line }) => {
                return Err(format!("{pointer:#x} was already freed on line {line}"));
            }
            None => {
                self.trace.skipped.unmatched_frees += 1;
                self.blocks.insert(pointer, Block::Freed { line });
                return Ok(());
            }
        };
        // Some callers free without a size.
        if len != allocated.len && len != 0 {
            let Event { len: had, line, .. } = allocated;
            return Err(format!(
                "{pointer:#x} is freed with {len} bytes, but line {line} allocated {had}"
            ));
        }
        let stream = self.number(stream);
        let action = if stream == allocated.stream { Action::Free } else { Action::FreeElsewhere };
        self.trace.events.push(Event { action, stream, line, ..allocated });
        self.blocks.insert(pointer, Block::Freed { line });
        self.vacant_slots.push(allocated.slot);
        self.live_bytes -= allocated.len;
        Ok(())
    }

    fn number(&mut self, stream: StreamName) -> u32 {
        let next = self.streams.len() as u32;
        *self.streams.entry(stream).or_insert(next)
    }

    pub fn finish(mut self) -> Trace {
        let closing = self.blocks.into_values().filter_map(|block| match block {
            Block::Live(allocated) => Some(Event { action: Action::Free, ..allocated }),
            Block::Freed { .. } => None,
        });
        let mut closing: Vec<_> = closing.collect();
        closing.sort_by_key(|event| event.line);
        self.trace.closing_free_count = closing.len();
        self.trace.events.extend(closing);
        self.trace.stream_count = self.streams.len();
        self.trace
    }
}

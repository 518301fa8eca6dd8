//! A made-up job: its random choices, its live bytes and its rows.

use std::convert::Infallible;
use std::io::{self, Write};

use fastrand::Rng;

use crate::trace::HEADER;

/// Past the handles that name CUDA's default streams.
const FIRST_STREAM: u32 = 0x100;

/// Why a job writes no more.
pub enum Stop {
    Done,
    CannotWrite(io::Error),
}

/// A kind of trace goes on until its job has written all its events.
pub type Endless = Result<Infallible, Stop>;

pub struct Block {
    pointer: u64,
    pub len: usize,
    pub stream: u32,
}

pub struct Job<'a> {
    output: &'a mut dyn Write,
    random: Rng,
    written: u64,
    events: u64,
    pub streams: u32,
    pub peak_bytes: usize,
    live_bytes: usize,
}

impl<'a> Job<'a> {
    pub fn start(
        output: &'a mut dyn Write,
        seed: u64,
        events: u64,
        peak_bytes: usize,
        streams: u32,
    ) -> Result<Self, Stop> {
        writeln!(output, "{HEADER}").map_err(Stop::CannotWrite)?;
        let random = Rng::with_seed(seed);
        Ok(Self { output, random, written: 0, events, streams, peak_bytes, live_bytes: 0 })
    }

    /// The part of `whole` that matches the part of the events that are written.
    pub fn progress(&self, whole: usize) -> usize {
        (whole as u128 * u128::from(self.written) / u128::from(self.events)) as usize
    }

    /// How many more bytes may be live.
    pub fn room(&self) -> usize {
        self.peak_bytes - self.live_bytes
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.random.u64(..bound as u64) as usize
    }

    /// A size from `low` to `high`, as likely to be in one octave as in any other.
    pub fn size(&mut self, low: usize, high: usize) -> usize {
        let (low, high) = (low.min(high).max(1), high.max(1));
        let start = low << self.below((high / low).ilog2().max(1) as usize);
        let end = if start > high / 4 { high } else { 2 * start };
        start + self.below(end - start + 1)
    }

    /// Allocates on any stream. `len` is at most the [`room`](Self::room).
    pub fn allocate(&mut self, len: usize) -> Result<Block, Stop> {
        let stream = self.below(self.streams as usize) as u32;
        self.allocate_on(len, stream)
    }

    pub fn allocate_on(&mut self, len: usize, stream: u32) -> Result<Block, Stop> {
        let block = Block { pointer: (self.written + 1) << 8, len, stream };
        self.live_bytes += len;
        self.write("allocate", &block, stream)?;
        Ok(block)
    }

    pub fn free(&mut self, block: Block) -> Result<(), Stop> {
        let stream = block.stream;
        self.free_on(block, stream)
    }

    pub fn free_on(&mut self, block: Block, stream: u32) -> Result<(), Stop> {
        self.live_bytes -= block.len;
        self.write("free", &block, stream)
    }

    /// Frees one of `blocks`, which is not empty, and returns its length.
    pub fn free_any(&mut self, blocks: &mut Vec<Block>) -> Result<usize, Stop> {
        let block = blocks.swap_remove(self.below(blocks.len()));
        let len = block.len;
        self.free(block).map(|()| len)
    }

    pub fn free_all(&mut self, blocks: impl IntoIterator<Item = Block>) -> Result<(), Stop> {
        blocks.into_iter().try_for_each(|block| self.free(block))
    }

    /// Frees any of `blocks` until `len` more bytes may be live.
    pub fn make_room(&mut self, len: usize, blocks: &mut Vec<Block>) -> Result<(), Stop> {
        while len > self.room() {
            self.free_any(blocks)?;
        }
        Ok(())
    }

    /// The time is a microsecond for each event, so that the file depends on the flags alone.
    fn write(&mut self, action: &str, block: &Block, stream: u32) -> Result<(), Stop> {
        let (seconds, micros) = (self.written / 1_000_000, self.written % 1_000_000);
        let (hours, minutes, seconds) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let (Block { pointer, len, .. }, stream) = (block, stream + FIRST_STREAM);
        writeln!(
            self.output,
            "1,{hours:02}:{minutes:02}:{seconds:02}.{micros:06},{action},{pointer:#x},{len},{stream:#x}"
        )
        .map_err(Stop::CannotWrite)?;
        self.written += 1;
        if self.written == self.events { Err(Stop::Done) } else { Ok(()) }
    }
}

//! The bytes of a sleeping tag, in pinned host memory.

use std::ops::Range;
use std::ptr;

use pageloom_hal::{Address, CopyBackend, Device, MemoryKind, PlainMemory, Result, Rows, Stream};

use crate::base::AllocatorBackend;

pub(super) struct Saved<B: AllocatorBackend> {
    /// The buffer is kept from one sleep to the next, since pinning takes longer than copying.
    buffer: Option<PlainMemory<B>>,
    /// The saved ranges of device addresses, in order. Their bytes lie end to end in the buffer.
    runs: Vec<Range<usize>>,
    /// The wait for a queued copy has failed, so that copy may still use the buffer.
    may_be_in_use: bool,
}

impl<B: AllocatorBackend> Saved<B> {
    pub(super) fn new() -> Self {
        Self { buffer: None, runs: Vec::new(), may_be_in_use: false }
    }

    pub(super) fn has_a_buffer(&self) -> bool {
        self.buffer.is_some()
    }
}

impl<B: AllocatorBackend + CopyBackend> Saved<B> {
    /// # Safety
    ///
    /// `runs` are mapped, and the device was synchronised.
    pub(super) unsafe fn save(
        &mut self,
        device: &Device<B>,
        runs: Vec<Range<usize>>,
    ) -> Result<()> {
        let size = runs.iter().map(Range::len).sum();
        if size > self.buffer.as_ref().map_or(0, PlainMemory::size) {
            self.buffer = None;
            self.buffer = Some(PlainMemory::new(device, MemoryKind::Host, size)?);
        }
        self.runs = runs.clone();
        // SAFETY: the caller promises that the rows are mapped, and `copy` stays within the buffer.
        self.copy(device, &runs, |stream, host, rows| unsafe { stream.copy_to_host(host, rows) })
    }

    /// Restores the saved bytes that lie in `runs`.
    ///
    /// # Safety
    ///
    /// `runs` are mapped. After an error, they stay mapped until the device has been synchronised.
    pub(super) unsafe fn restore(
        &mut self,
        device: &Device<B>,
        runs: &[Range<usize>],
    ) -> Result<()> {
        // SAFETY: the caller promises that the rows are mapped, and `copy` stays within the buffer.
        self.copy(device, runs, |stream, host, rows| unsafe { stream.copy_to_device(rows, host) })
    }

    /// Queues a copy for each part of `wanted` that lies in a saved range, and waits for all copies.
    fn copy(
        &mut self,
        device: &Device<B>,
        wanted: &[Range<usize>],
        queue: impl Fn(&Stream<B>, *mut u8, Rows) -> Result<()>,
    ) -> Result<()> {
        let Some(buffer) = self.buffer.as_ref().filter(|_| !self.runs.is_empty()) else {
            return Ok(());
        };
        let (stream, mut place) = (device.create_stream()?, buffer.address().0 as usize);
        let queued = self.runs.iter().try_for_each(|run| {
            let first = wanted.partition_point(|part| part.end <= run.start);
            for part in wanted[first..].iter().take_while(|part| part.start < run.end) {
                let (start, end) = (part.start.max(run.start), part.end.min(run.end));
                let host = ptr::with_exposed_provenance_mut(place + (start - run.start));
                queue(&stream, host, Rows::one(Address(start as u64), end - start))?;
            }
            place += run.len();
            Ok(())
        });
        let waited = stream.synchronize();
        self.may_be_in_use |= waited.is_err();
        queued.and(waited)
    }
}

impl<B: AllocatorBackend> Drop for Saved<B> {
    fn drop(&mut self) {
        let is_in_use = |buffer: &mut PlainMemory<B>| {
            self.may_be_in_use && buffer.device().synchronize().is_err()
        };
        std::mem::forget(self.buffer.take_if(is_in_use));
    }
}

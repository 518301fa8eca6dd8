//! The bytes of a sleeping tag, in pinned host memory.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::{ptr, thread};

use pageloom_hal::{Address, CopyBackend, Device, Fence, PlainMemory, Result, Rows, Stream};

use crate::base::AllocatorBackend;

/// The copy is pinned in pieces of this size, so that one piece is copied while the next ones are pinned.
const PIECE_BYTES: usize = 128 << 20;
const MOST_PINNING_THREADS: usize = 8;

pub(super) struct Saved<B: AllocatorBackend> {
    /// Each but the last has `PIECE_BYTES`. They are kept from one sleep to the next, since pinning takes longer than
    /// copying.
    pieces: Vec<PlainMemory<B>>,
    /// Each saved range of device addresses, in order, with its address on the host.
    parts: Vec<(Range<usize>, usize)>,
    /// The stream of copies that may still use the pieces.
    pending: Option<Stream<B>>,
}

/// The saved bytes below this device address have been copied once the fence has passed.
pub(super) type Mark<B> = (usize, Fence<B>);

impl<B: AllocatorBackend> Saved<B> {
    pub(super) fn new() -> Self {
        Self { pieces: Vec::new(), parts: Vec::new(), pending: None }
    }

    pub(super) fn has_a_buffer(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Makes a stream for the next copies, unless there is nothing to copy.
    pub(super) fn begin(&mut self, device: &Device<B>) -> Result<()> {
        if !self.parts.is_empty() {
            self.pending = Some(device.create_stream()?);
        }
        Ok(())
    }

    /// Waits for the queued copies.
    pub(super) fn wait(&self) -> Result<()> {
        self.pending.as_ref().map_or(Ok(()), |stream| stream.synchronize())
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.wait().map(|()| self.pending = None)
    }
}

impl<B: AllocatorBackend + CopyBackend> Saved<B> {
    /// Queues the copies of `runs`, and frees the pieces that they do not need. Returns a mark for each piece but the
    /// last.
    ///
    /// # Safety
    ///
    /// The device was synchronised. `runs` stay mapped until their mark has passed, or `finish` has succeeded.
    pub(super) unsafe fn save(
        &mut self,
        device: &Device<B>,
        mut runs: Vec<Range<usize>>,
    ) -> Result<Vec<Mark<B>>> {
        let size: usize = runs.iter().map(Range::len).sum();
        let size_of_piece = |index: usize| PIECE_BYTES.min(size - index * PIECE_BYTES);
        (self.parts, self.pending) = (Vec::new(), None);
        self.pieces.truncate(size.div_ceil(PIECE_BYTES));
        if self.pieces.last().is_some_and(|last| last.size() < size_of_piece(self.pieces.len() - 1))
        {
            self.pieces.pop();
        }
        if size == 0 {
            return Ok(Vec::new());
        }
        let stream = &*self.pending.insert(device.create_stream()?);
        let (missing, mut marks) =
            ((size / PIECE_BYTES).saturating_sub(self.pieces.len()), Vec::new());
        runs.reverse();
        with_whole_pieces(device, missing, |pinned| {
            for index in 0..size.div_ceil(PIECE_BYTES) {
                if index == self.pieces.len() {
                    self.pieces.push(pinned.next().unwrap_or_else(|| {
                        PlainMemory::for_copies(device, size_of_piece(index))
                    })?);
                }
                let mut host = self.pieces[index].address().0 as usize;
                let end = host + size_of_piece(index);
                while let Some(run) = runs.pop_if(|_| host < end) {
                    let part = run.start..run.end.min(run.start + (end - host));
                    runs.extend(Some(part.end..run.end).filter(|rest| !rest.is_empty()));
                    // SAFETY: the caller promises that the rows are mapped, and the piece has room for them.
                    unsafe {
                        stream.copy_to_host(ptr::with_exposed_provenance_mut(host), rows(&part))
                    }?;
                    self.parts.push((part.clone(), host));
                    host += part.len();
                }
                if let Some(next) = runs.last() {
                    marks.push((next.start, stream.record()?));
                }
            }
            Ok(marks)
        })
    }

    /// Queues the copies of the saved bytes that lie in `runs`, which are in order. `begin` was called.
    ///
    /// # Safety
    ///
    /// `runs` stay mapped until a wait has succeeded.
    pub(super) unsafe fn restore(&self, runs: &[Range<usize>]) -> Result<()> {
        let Some(stream) = &self.pending else { return Ok(()) };
        for run in runs {
            let first = self.parts.partition_point(|(part, _)| part.end <= run.start);
            for (part, host) in
                self.parts[first..].iter().take_while(|(part, _)| part.start < run.end)
            {
                let both = part.start.max(run.start)..part.end.min(run.end);
                // SAFETY: the caller promises that the rows are mapped, and they were saved there.
                unsafe {
                    stream.copy_to_device(
                        rows(&both),
                        ptr::with_exposed_provenance(host + (both.start - part.start)),
                    )
                }?;
            }
        }
        Ok(())
    }
}

fn rows(range: &Range<usize>) -> Rows {
    Rows::one(Address(range.start as u64), range.len())
}

/// Pins `count` whole pieces on other threads, while `take` gets them. If no thread can start, it gets none.
fn with_whole_pieces<B: AllocatorBackend, T>(
    device: &Device<B>,
    count: usize,
    take: impl FnOnce(&mut dyn Iterator<Item = Result<PlainMemory<B>>>) -> T,
) -> T {
    let (begun, (sender, pinned)) = (&AtomicUsize::new(0), mpsc::channel());
    thread::scope(|scope| {
        for _ in 0..count.min(MOST_PINNING_THREADS) {
            let sender = sender.clone();
            let pin = move || {
                while begun.fetch_add(1, Relaxed) < count
                    && sender.send(PlainMemory::for_copies(device, PIECE_BYTES)).is_ok()
                {
                }
            };
            let _ = thread::Builder::new().name("pageloom-pin".into()).spawn_scoped(scope, pin);
        }
        drop(sender);
        take(&mut pinned.into_iter())
    })
}

impl<B: AllocatorBackend> Drop for Saved<B> {
    fn drop(&mut self) {
        if self.pending.as_ref().is_some_and(|stream| stream.device().synchronize().is_err()) {
            std::mem::forget(std::mem::take(&mut self.pieces));
        }
    }
}

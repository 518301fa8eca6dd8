//! The fills and copies that safe code queues on blocks, growable buffers and pinned buffers.

use std::ops::{Bound, Deref, Range, RangeBounds};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, CopyBackend, Error, Result, Rows, Stream};

use super::pinned::Pending;
use crate::base::AllocatorBackend;

/// A range of mapped bytes. Their owner stays borrowed, and frees them only after the work on `stream`.
pub struct Span<'a, B: AllocatorBackend> {
    pub(crate) stream: &'a Stream<B>,
    pub(crate) address: Address,
    pub(crate) len: usize,
}

/// Bytes that a copy reads.
pub enum Source<'a, B: AllocatorBackend> {
    Device(Span<'a, B>),
    /// Pinned bytes, and the copies that their owner waits for before it changes or frees them.
    Pinned {
        start: *const u8,
        len: usize,
        pending: &'a Pending<B>,
    },
}

/// What a copy on a device can read: an [`Allocation`](crate::Allocation), a
/// [`GrowableBuffer`](crate::GrowableBuffer) or a [`PinnedBuffer`](crate::PinnedBuffer). No other type can implement
/// it.
pub trait CopySource<B: AllocatorBackend = AnyBackend> {
    /// The bytes at the offsets `range`, if all of them can be read.
    #[doc(hidden)]
    fn source(&self, range: (Bound<usize>, Bound<usize>)) -> Result<Source<'_, B>>;
}

impl<B: AllocatorBackend, T: Deref<Target: CopySource<B>>> CopySource<B> for T {
    fn source(&self, range: (Bound<usize>, Bound<usize>)) -> Result<Source<'_, B>> {
        (**self).source(range)
    }
}

/// `range`, where an open end stands for `len`. It is not checked.
pub(crate) fn offsets(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(last) => start..last.saturating_add(1),
        Bound::Excluded(&end) => start..end,
        Bound::Unbounded => start..len,
    }
}

impl<'a, B: AllocatorBackend> Source<'a, B> {
    pub(crate) fn of(
        owner: &'a (impl CopySource<B> + ?Sized),
        range: impl RangeBounds<usize>,
    ) -> Result<Self> {
        owner.source((range.start_bound().cloned(), range.end_bound().cloned()))
    }

    /// The offsets that a copy of it to `offset` writes.
    pub(crate) fn placed_at(&self, offset: usize) -> Range<usize> {
        let (Self::Device(Span { len, .. }) | Self::Pinned { len, .. }) = self;
        offset..offset.saturating_add(*len)
    }
}

impl<B: AllocatorBackend + CopyBackend> Span<'_, B> {
    /// Queues a fill.
    ///
    /// # Safety
    ///
    /// The span is writable.
    pub(crate) unsafe fn fill(&self, byte: u8) -> Result<()> {
        check_not_capturing(self.stream, "fill")?;
        // SAFETY: the caller's promise, and the bytes are freed only after this work.
        unsafe { self.stream.fill(self.address, self.len, byte) }
    }

    pub(crate) fn read_to_vec(&self) -> Result<Vec<u8>> {
        // SAFETY: the bytes are mapped while their owner is borrowed.
        unsafe { self.stream.read_to_vec(self.address, self.len) }
    }

    /// `bytes` has the span's length.
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes are mapped while their owner is borrowed.
        unsafe { self.stream.read(self.address, &mut bytes[..self.len]) }
    }

    /// Queues a copy of `source`, which has the same length. The copy is ordered on the streams of both.
    ///
    /// # Safety
    ///
    /// This span is writable. It shares a physical byte with `source` only at the same address.
    pub(crate) unsafe fn copy_from(&self, source: &Source<B>) -> Result<()> {
        check_not_capturing(self.stream, "copy")?;
        match *source {
            // SAFETY: the caller's promise.
            Source::Device(ref span) => unsafe { self.copy_on_device(span) },
            Source::Pinned { start, len, pending } => {
                // SAFETY: the caller's promise. The pinned bytes stay as they are until the copy has run.
                pending.queue(self.stream, || unsafe {
                    self.stream.copy_to_device(Rows::one(self.address, len), start)
                })
            }
        }
    }

    /// # Safety
    ///
    /// As for `copy_from`.
    unsafe fn copy_on_device(&self, source: &Self) -> Result<()> {
        let (ours, theirs) = (self.stream.device(), source.stream.device());
        if ours != theirs {
            let message = format!("cannot copy to {ours} from a block of another device, {theirs}");
            return Err(Error::invalid(message));
        }
        if self.address.0.abs_diff(source.address.0) < self.len as u64 {
            return Err(Error::invalid("cannot copy between two ranges that overlap"));
        }
        // SAFETY: the caller's promise, and both spans are freed on streams that wait for this copy.
        let copy = || unsafe { self.stream.copy_on_device(self.address, source.address, self.len) };
        if self.stream == source.stream {
            return copy();
        }
        self.stream.wait(&source.stream.record()?)?;
        copy()?;
        let ordered = self.stream.record().and_then(|copied| source.stream.wait(&copied));
        // The copy must finish before the source is freed. If the streams cannot be ordered, the host waits.
        ordered.or_else(|_| self.stream.synchronize())
    }
}

/// Fails during a capture. A graph could replay the work after the memory has gone to another block.
pub(crate) fn check_not_capturing<B: AllocatorBackend>(
    stream: &Stream<B>,
    verb: &str,
) -> Result<()> {
    if stream.is_capturing()? {
        return Err(Error::invalid(format!("cannot {verb} on a stream that is capturing a graph")));
    }
    Ok(())
}

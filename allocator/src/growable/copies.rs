//! Reads, writes and copies. A range with an open end reaches to the buffer's length.

use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;
use pageloom_hal::{CopyBackend, Error, Result};

use super::GrowableBuffer;
use crate::api::{CopySource, Source, Span, offsets};
use crate::base::AllocatorBackend;

impl<B: AllocatorBackend + CopyBackend> GrowableBuffer<B> {
    /// Copies `bytes` to `offset` on the buffer's stream, and returns when the copy is done.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the whole range is committed and touches
    /// no shared page.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let span = self.writable(offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the span is writable, and `self` stays borrowed until the copy is done.
        unsafe { span.stream.write(span.address, bytes) }
    }

    /// As [`write`](Self::write), for elements of another type.
    pub fn write_from<T: Pod>(&mut self, offset: usize, elements: &[T]) -> Result<()> {
        self.write(offset, bytemuck::cast_slice(elements))
    }

    /// As [`Allocation::fill`](crate::Allocation::fill), for bytes that [`write`](Self::write) would accept.
    pub fn fill(&mut self, range: impl RangeBounds<usize>, byte: u8) -> Result<()> {
        // SAFETY: the span is writable.
        unsafe { self.writable(range)?.fill(byte) }
    }

    /// As [`Allocation::copy_from`](crate::Allocation::copy_from), to bytes that [`write`](Self::write) would accept.
    pub fn copy_from(
        &mut self,
        offset: usize,
        source: &impl CopySource<B>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let source = Source::of(source, range)?;
        // SAFETY: the span is writable, so no other buffer maps its pages.
        unsafe { self.writable(source.placed_at(offset))?.copy_from(&source) }
    }

    /// As [`Allocation::copy_within`](crate::Allocation::copy_within), to bytes that [`write`](Self::write) would accept.
    pub fn copy_within(&mut self, range: impl RangeBounds<usize>, offset: usize) -> Result<()> {
        let source = Source::of(self, range)?;
        // SAFETY: the span is writable, and each of the buffer's bytes has one address in it.
        unsafe { self.writable(source.placed_at(offset))?.copy_from(&source) }
    }

    /// Copies the offsets `range` to the host, after the work that is queued on the buffer's stream.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the whole range is committed.
    pub fn read_to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>> {
        self.readable(range)?.read_to_vec()
    }

    /// As [`read_to_vec`](Self::read_to_vec), but it fills `elements` with the bytes from `offset` on.
    pub fn read_into<T: Pod>(&self, offset: usize, elements: &mut [T]) -> Result<()> {
        self.readable(offset..offset.saturating_add(size_of_val(elements)))?
            .read(bytemuck::cast_slice_mut(elements))
    }
}

impl<B: AllocatorBackend> CopySource<B> for GrowableBuffer<B> {
    fn source(&self, range: (Bound<usize>, Bound<usize>)) -> Result<Source<'_, B>> {
        self.readable(range).map(Source::Device)
    }
}

impl<B: AllocatorBackend> GrowableBuffer<B> {
    pub(crate) fn readable(&self, range: impl RangeBounds<usize>) -> Result<Span<'_, B>> {
        let range = offsets(range, self.len);
        self.check(&range)?;
        Ok(Span {
            stream: self.stream(),
            len: range.len(),
            address: self.segment.address_of(range)?,
        })
    }

    pub(crate) fn writable(&self, range: impl RangeBounds<usize>) -> Result<Span<'_, B>> {
        let range = offsets(range, self.len);
        let span = self.readable(range.clone())?;
        let mut shared =
            self.shared.range(range.start / self.page_bytes() * self.page_bytes()..range.end);
        if let Some((page, _)) = shared.next().filter(|_| !range.is_empty()) {
            return Err(Error::invalid(format!(
                "cannot write bytes {range:?}: a fork has shared the page at offset {page}"
            )));
        }
        Ok(span)
    }
}

//! A live block.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, CopyBackend, Error, Result, Stream};

use super::{CopySource, Source, Span, offsets};
use crate::base::{AllocatorBackend, add_other, check_other_stream};
use crate::engine::{Engine, Placed};
use crate::heap::Block;
use crate::stream::Receipt;

/// A block of device memory, with unspecified contents at first. Its address never changes.
///
/// Dropping the block frees it in the order of its stream. The drop does not wait, and work that is already
/// queued on that stream may go on using the block. Before you use the block on another stream, order that
/// stream after this one, and call [`record_stream`](Self::record_stream).
///
/// It may outlive its allocator or [resource](crate::resource).
pub struct Allocation<B: AllocatorBackend = AnyBackend> {
    origin: Origin<B>,
    address: Address,
    len: usize,
    #[expect(clippy::box_collection, reason = "it is rare, and keeps an allocation small")]
    other_streams: Option<Box<Vec<Stream<B>>>>,
}

enum Origin<B: AllocatorBackend> {
    Engine { engine: Arc<Engine<B>>, block: Block, stream: Stream<B> },
    Resource(Box<Receipt<B>>),
}

/// The address of the offsets `range` in a block of `len` bytes at `base`, if they are within it.
pub(crate) fn address_within(base: Address, len: usize, range: Range<usize>) -> Result<Address> {
    if range.start > range.end || range.end > len {
        return Err(Error::invalid(format!(
            "bytes {range:?} are not within a block of {len} bytes"
        )));
    }
    Ok(base + range.start)
}

impl<B: AllocatorBackend> Allocation<B> {
    #[inline]
    pub(crate) fn of_engine(
        engine: &Arc<Engine<B>>,
        placed: Placed,
        len: usize,
        stream: &Stream<B>,
    ) -> Self {
        let origin = Origin::Engine {
            engine: Arc::clone(engine),
            block: placed.block,
            stream: stream.clone(),
        };
        let address = Address(placed.address as u64);
        Self { origin, address, len, other_streams: None }
    }

    pub(crate) fn of_resource(receipt: Receipt<B>, address: Address, len: usize) -> Self {
        Self { origin: Origin::Resource(Box::new(receipt)), address, len, other_streams: None }
    }

    /// Its first address, a multiple of 512.
    #[inline]
    pub fn address(&self) -> Address {
        self.address
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no bytes were asked for. It has an address of its own even so.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that it was allocated on.
    pub fn stream(&self) -> &Stream<B> {
        match &self.origin {
            Origin::Engine { stream, .. } => stream,
            Origin::Resource(receipt) => &receipt.stream,
        }
    }

    /// Records that the block is also used on `stream`. After the free, the block is not reused until
    /// `stream` has finished the work that was queued before the free.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the stream is another backend's.
    pub fn record_stream(&mut self, stream: &Stream<B>) -> Result<()> {
        check_other_stream(self.stream().device(), stream)?;
        let mut others = self.other_streams.take().unwrap_or_default();
        add_other(&mut others, self.stream(), stream);
        self.other_streams = Some(others);
        Ok(())
    }

    /// Frees the block after the work that is queued on `stream` and on its own stream.
    ///
    /// # Errors
    ///
    /// As for [`record_stream`](Self::record_stream). The block is freed on its own stream even so.
    pub fn free_on(mut self, stream: &Stream<B>) -> Result<()> {
        self.record_stream(stream)
    }
}

impl<B: AllocatorBackend + CopyBackend> Allocation<B> {
    /// Copies `bytes` to `offset` on the block's stream, and returns when the copy is done.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `bytes` do not fit.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address_of(offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the range is within the block, which is mapped while it is live.
        unsafe { self.stream().write(address, bytes) }
    }

    /// Copies the offsets `range` to the host, after the work that is queued on the block's stream.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` does not fit.
    pub fn read_to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>> {
        self.span(range)?.read_to_vec()
    }

    /// Fills `elements` with the bytes from `offset` on, after the work that is queued on the block's stream.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the block ends before the elements do.
    pub fn read_into<T: Pod>(&self, offset: usize, elements: &mut [T]) -> Result<()> {
        self.span(offset..offset.saturating_add(size_of_val(elements)))?
            .read(bytemuck::cast_slice_mut(elements))
    }

    /// As [`write`](Self::write), for elements of another type.
    pub fn write_from<T: Pod>(&mut self, offset: usize, elements: &[T]) -> Result<()> {
        self.write(offset, bytemuck::cast_slice(elements))
    }

    /// Queues work on the block's stream that sets the offsets `range` to `byte`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` does not fit, or the stream
    /// is capturing. After a driver's error, part of the range may be filled.
    pub fn fill(&mut self, range: impl RangeBounds<usize>, byte: u8) -> Result<()> {
        // SAFETY: a block is writable.
        unsafe { self.span(range)?.fill(byte) }
    }

    /// Queues a copy of the offsets `range` of `source` to `offset`, on this block's stream. From a
    /// [`PinnedBuffer`](crate::PinnedBuffer), that is an upload which does not block.
    ///
    /// If `source` has another stream, the copy is ordered on both streams. So either block can be written or
    /// dropped at once, and the host does not wait.
    ///
    /// ```
    /// let device = pageloom::open_device(0)?;
    /// let allocator = pageloom::Allocator::new(&device)?;
    /// let mut source = allocator.allocate(4096, &device.create_stream()?)?;
    /// let mut target = allocator.allocate(4096, &device.create_stream()?)?;
    /// source.fill(0..4096, 7)?;
    /// target.copy_from(100, &source, 0..3)?;
    /// drop(source);
    /// assert_eq!(target.read_to_vec(100..103)?, [7, 7, 7]);
    /// # Ok::<(), pageloom::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the range does not fit one of the blocks,
    /// the blocks are on different devices, or one of their streams is capturing.
    pub fn copy_from(
        &mut self,
        offset: usize,
        source: &impl CopySource<B>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let source = Source::of(source, range)?;
        // SAFETY: a block is writable, and shares no byte with anything else that is live.
        unsafe { self.span(source.placed_at(offset))?.copy_from(&source) }
    }

    /// Queues a copy of its own offsets `range` to `offset`.
    ///
    /// # Errors
    ///
    /// As for [`copy_from`](Self::copy_from), and if the two ranges overlap.
    pub fn copy_within(&mut self, range: impl RangeBounds<usize>, offset: usize) -> Result<()> {
        let source = Source::of(self, range)?;
        // SAFETY: a block is writable, and each of its bytes has one address.
        unsafe { self.span(source.placed_at(offset))?.copy_from(&source) }
    }
}

impl<B: AllocatorBackend> CopySource<B> for Allocation<B> {
    fn source(&self, range: (Bound<usize>, Bound<usize>)) -> Result<Source<'_, B>> {
        self.span(range).map(Source::Device)
    }
}

impl<B: AllocatorBackend> Allocation<B> {
    pub(crate) fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_, B>> {
        let range = offsets(range, self.len);
        let (len, address) = (range.len(), self.address_of(range)?);
        Ok(Span { stream: self.stream(), address, len })
    }

    fn address_of(&self, range: Range<usize>) -> Result<Address> {
        if let Origin::Engine { engine, block, .. } = &self.origin
            && engine.is_asleep(*block)?
        {
            return Err(Error::invalid("cannot copy a block that is asleep: wake its tag first"));
        }
        address_within(self.address, self.len, range)
    }
}

impl<B: AllocatorBackend> Drop for Allocation<B> {
    #[inline]
    fn drop(&mut self) {
        let others = self.other_streams.as_deref().map_or(&[][..], Vec::as_slice);
        match &self.origin {
            Origin::Engine { engine, block, .. } => engine.free(*block, others),
            Origin::Resource(receipt) => receipt.free(self.address, self.len, others),
        }
    }
}

impl<B: AllocatorBackend> fmt::Debug for Allocation<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes at {} on {:?})", self.len, self.address, self.stream())
    }
}

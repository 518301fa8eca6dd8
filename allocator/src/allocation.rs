//! A live block.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, CopyBackend, Error, Result, Stream};

use crate::AllocatorBackend;
use crate::lane::{Lane, Place, Placed};

/// A block of device memory, with unspecified contents at first. Its address never changes.
///
/// Dropping it frees it in the order of its stream, and waits for nothing: work that is already
/// queued there may go on using it. Before it is used on any other stream, order that stream after
/// this one, and call [`record_stream`](Self::record_stream).
///
/// It may outlive its allocator.
pub struct Allocation<B: AllocatorBackend = AnyBackend> {
    lane: Arc<Lane<B>>,
    place: Place,
    address: Address,
    len: usize,
    #[expect(clippy::box_collection, reason = "it is rare, and keeps an allocation small")]
    other_streams: Option<Box<Vec<Stream<B>>>>,
}

impl<B: AllocatorBackend> Allocation<B> {
    #[inline]
    pub(crate) fn new(lane: Arc<Lane<B>>, placed: Placed, len: usize) -> Self {
        Self {
            lane,
            place: placed.place,
            address: Address(placed.address as u64),
            len,
            other_streams: None,
        }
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
        &self.lane.stream
    }

    /// Says that the block is also used on `stream`. After the free, it is then not reused until
    /// `stream` has passed the point of the free.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the stream is another backend's.
    pub fn record_stream(&mut self, stream: &Stream<B>) -> Result<()> {
        let (ours, theirs) = (self.stream().device(), stream.device());
        if !ours.shares_backend_with(theirs) {
            return Err(Error::invalid(format!(
                "a block of {ours} cannot be used by another backend's {theirs}"
            )));
        }
        if stream != self.stream() {
            let others = self.other_streams.get_or_insert_default();
            if !others.contains(stream) {
                others.push(stream.clone());
            }
        }
        Ok(())
    }

    /// Frees it behind the work on `stream` as well as that on its own.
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
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if they do not fit.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address_of(offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the range is within the block, which is mapped while it is live.
        unsafe { self.stream().write(address, bytes) }
    }

    /// Copies the offsets `range` to the host, behind the work on the block's stream.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` does not fit.
    pub fn read_to_vec(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let address = self.address_of(range.clone())?;
        // SAFETY: the range is within the block, which is mapped while it is live.
        unsafe { self.stream().read_to_vec(address, range.len()) }
    }

    fn address_of(&self, range: Range<usize>) -> Result<Address> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::invalid(format!(
                "bytes {range:?} are not within a block of {} bytes",
                self.len
            )));
        }
        Ok(self.address + range.start)
    }
}

impl<B: AllocatorBackend> Drop for Allocation<B> {
    #[inline]
    fn drop(&mut self) {
        self.lane.free(
            self.place,
            self.len,
            self.other_streams.as_deref().map_or(&[], Vec::as_slice),
        );
    }
}

impl<B: AllocatorBackend> fmt::Debug for Allocation<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Allocation({} bytes at {} on {:?})", self.len, self.address, self.stream())
    }
}

//! The hit path with no look-up, for the C library, which keeps its own table of streams.

use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Stream};

use super::Allocator;
use super::cache;
use crate::AllocatorBackend;
use crate::fit::UNIT;
use crate::lane::{Behind, Lane, Request, block_size};

/// One stream's lane of an allocator. It is no part of the crate's stable interface.
#[doc(hidden)]
pub struct Shortcut<B: AllocatorBackend = AnyBackend> {
    lane: Arc<Lane<B>>,
    /// The pool forgets no lane whose stream has another clone.
    _stream: Stream<B>,
}

impl<B: AllocatorBackend> Allocator<B> {
    /// The lane of `stream`, if this thread has just allocated there.
    #[doc(hidden)]
    pub fn shortcut(&self, stream: &Stream<B>) -> Option<Shortcut<B>> {
        let lane = cache::get::<B>((self.0.domain.id.number(), stream.id()))?;
        (lane.stream == *stream).then(|| Shortcut { _stream: lane.stream.clone(), lane })
    }
}

impl<B: AllocatorBackend> Shortcut<B> {
    /// A raw block, if a free block fits and the stream's handle still names that stream. No stream is
    /// destroyed before its blocks are freed, so the driver is asked only if the lane has none.
    ///
    /// # Safety
    ///
    /// The handle names some stream of this device.
    #[inline]
    pub unsafe fn allocate(&self, len: usize) -> Option<Address> {
        self.lane.process.check().ok()?;
        let (request, stream) = (Request { len, alignment: UNIT, raw: true }, &self.lane.stream);
        let placed = self.lane.hit_if(request, |lane| {
            // SAFETY: the caller's promise.
            lane.live_block_count > 0 || stream.is_durable() || !unsafe { stream.is_stale() }
        })?;
        Some(Address(placed.address as u64))
    }

    /// Frees a raw block, if it is this lane's, and returns its length. `len` is a guess of that.
    ///
    /// # Safety
    ///
    /// As for [`Allocator::free_raw`].
    #[inline]
    pub unsafe fn free(&self, address: Address, len: Option<usize>) -> Option<usize> {
        self.lane.process.check().ok()?;
        self.lane.free_raw(address.0 as usize, len.map_or(0, block_size), &Behind::Nothing)
    }
}

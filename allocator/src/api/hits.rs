//! The fast paths of a request and a free, for the C library. Not a stable interface.

use pageloom_hal::{Address, Stream};

use super::Allocator;
use crate::base::{AllocatorBackend, Request, UNIT, block_size};
use crate::engine::Behind;

#[doc(hidden)]
impl<B: AllocatorBackend> Allocator<B> {
    /// Allocates a raw block if a free block fits, and the handle of `stream` was not reused for another
    /// stream. That check is a driver call, but a rare one: a stream with a live block is alive, unless it is
    /// transient.
    ///
    /// # Safety
    ///
    /// `stream` is of this device, and its handle names some stream.
    #[inline]
    pub unsafe fn try_allocate_raw(&self, len: usize, stream: &Stream<B>) -> Option<Address> {
        let is_current = |has_live_blocks: bool| {
            // SAFETY: the caller's promise.
            (has_live_blocks && !stream.is_transient())
                || stream.is_durable()
                || !unsafe { stream.is_stale() }
        };
        let request = Request { len, alignment: UNIT, raw: true };
        let placed = self.engine().hit(self.0.pool.id, stream, request, is_current)?;
        Some(Address(placed.address as u64))
    }

    /// Frees the raw block at `address` and returns its length, if it is an ordinary block of this allocator.
    /// `used_on` has the stream of the free, if known, and a guess of the length that speeds up the lookup.
    ///
    /// # Safety
    ///
    /// As for [`free_raw`](Self::free_raw). The stream is of this device, and is alive.
    #[inline]
    pub unsafe fn try_free_raw(
        &self,
        address: Address,
        used_on: Option<(&Stream<B>, usize)>,
    ) -> Option<usize> {
        let (behind, size) = match used_on {
            Some((stream, len)) => (Behind::Stream(stream), block_size(len)),
            None => (Behind::Nothing, 0),
        };
        self.engine().free_raw(
            address.0 as usize,
            size,
            |pool| pool.id == self.0.pool.id.id,
            &behind,
        )
    }
}

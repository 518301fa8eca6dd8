//! Blocks that their user knows by their address alone.

use std::sync::Arc;

use pageloom_hal::{Address, Device, Error, MemoryKind, Result, Stream};

use super::Allocator;
use super::cache;
use crate::allocator::allocation::check_other_stream;
use crate::lane::{Behind, Domain, Lane, Request, block_size};
use crate::resource::{MemoryResource, ResourceId};
use crate::{AllocatorBackend, owners};

impl<B: AllocatorBackend> Allocator<B> {
    /// Frees a block from [`allocate_raw`](MemoryResource::allocate_raw), of this allocator or of
    /// one of its [fixed pools](crate::FixedPool), in the order of the stream that it was allocated
    /// on. Returns its length.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if no such block starts there.
    ///
    /// # Safety
    ///
    /// The block is the caller's to free, and no work on it is queued afterwards.
    #[inline]
    pub unsafe fn free_raw(&self, address: Address) -> Result<usize> {
        self.free_behind(address, &Behind::Nothing)
    }

    /// As [`Allocation::record_stream`](crate::Allocation::record_stream), for a block that
    /// [`free_raw`](Self::free_raw) can free.
    pub fn record_stream_raw(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        check_other_stream(self.device(), stream)?;
        self.in_its_lane(address, |lane| lane.record_raw(address.0 as usize, stream).then_some(()))
    }

    #[inline]
    pub(super) fn free_behind(&self, address: Address, behind: &Behind<'_, B>) -> Result<usize> {
        self.in_its_lane(address, |lane| lane.free_raw(address.0 as usize, 0, behind))
    }

    /// Runs `action` on the lane that this thread used last or, if that has no such block, on the
    /// one that the index names.
    #[inline]
    fn in_its_lane<T>(
        &self,
        address: Address,
        action: impl Fn(&Lane<B>) -> Option<T>,
    ) -> Result<T> {
        self.device().process().check()?;
        let is_ours = |lane: &Lane<B>| Arc::ptr_eq(&lane.pool, &self.0.pool);
        cache::latest()
            .filter(|lane| is_ours(lane))
            .and_then(|lane| action(&lane))
            .or_else(|| action(&*owners::holder(address.0 as usize, is_ours)?))
            .ok_or_else(|| no_such_block(address))
    }

    #[inline]
    pub(super) fn allocate_raw_in(
        &self,
        domain: Domain,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Address> {
        let (_, placed) = self.serve(Request::new(len, alignment, true)?, domain, stream)?;
        Ok(Address(placed.address as u64))
    }

    #[inline]
    pub(super) fn deallocate_raw_in(
        &self,
        domain: Domain,
        address: Address,
        len: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.device().process().check()?;
        if stream.device() == self.device()
            && let Some(lane) = cache::get::<B>((domain.id.number(), stream.id()))
            && lane.free_raw(address.0 as usize, block_size(len), &Behind::Nothing).is_some()
        {
            return Ok(());
        }
        check_other_stream(self.device(), stream)?;
        let free = |lane: &Lane<B>| lane.free_raw(address.0 as usize, 0, &Behind::Stream(stream));
        self.in_its_lane(address, |lane| (lane.domain == domain).then(|| free(lane))?).map(drop)
    }
}

#[cold]
pub(crate) fn no_such_block(address: Address) -> Error {
    Error::invalid(format!(
        "no live block of this pool starts at {address}: it was freed before, or is another's"
    ))
}

// SAFETY: a lane hands out each of its addresses once, and reuses it only in stream order.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for Allocator<B> {
    fn id(&self) -> ResourceId {
        self.0.domain.id
    }

    fn device(&self) -> &Device<B> {
        &self.0.device
    }

    fn kind(&self) -> MemoryKind {
        self.0.kind
    }

    #[inline]
    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.allocate_raw_in(self.0.domain, len, alignment, stream)
    }

    #[inline]
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.deallocate_raw_in(self.0.domain, address, len, stream)
    }

    fn drain(&self) -> Result<()> {
        self.trim().map(drop)
    }
}

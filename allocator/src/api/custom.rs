//! What the C library's custom pools need. Not a stable interface.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Result, Stream};

use super::{Allocation, Allocator, FixedPool};
use crate::base::{AllocatorBackend, Chunking, MemoryResource, Request, Settings, UNIT};
use crate::engine::LARGEST_REQUEST;

/// Bytes that the application has obtained by itself. They count as held and live until this is dropped.
#[doc(hidden)]
#[derive(Debug)]
pub struct Charge<B: AllocatorBackend = AnyBackend> {
    allocator: Allocator<B>,
    len: usize,
}

#[doc(hidden)]
impl<B: AllocatorBackend> Allocator<B> {
    /// Charges `len` foreign bytes, and makes room for them if the cap is below the device's size.
    pub fn charge(&self, len: usize) -> Result<Charge<B>> {
        let foreign = &self.engine().ledger.foreign_bytes;
        foreign.fetch_add(len, Relaxed);
        let charged = self.own_memory().create(len, |ledger| ledger.charged(len, || Ok(())));
        charged.inspect_err(|_| _ = foreign.fetch_sub(len, Relaxed))?;
        Ok(Charge { allocator: self.clone(), len })
    }
}

impl<B: AllocatorBackend> Drop for Charge<B> {
    fn drop(&mut self) {
        let ledger = &self.allocator.engine().ledger;
        self.allocator.own_memory().count_freed(self.len);
        ledger.refund(self.len);
        ledger.foreign_bytes.fetch_sub(self.len, Relaxed);
    }
}

#[doc(hidden)]
impl<B: AllocatorBackend> FixedPool<B> {
    /// An empty pool that asks `upstream` for the chunk sizes that PyTorch's allocator would. Unless `splits`
    /// is set, each block has a chunk to itself.
    ///
    /// Also returns the allocator that owns the chunks. Its `layout` lists them, and its `trim` gives back
    /// the empty ones once the pool is dropped.
    pub fn custom(upstream: impl MemoryResource<B>, splits: bool) -> Result<(Self, Allocator<B>)> {
        let settings = Settings {
            // An upstream may hand out addresses that it maps later, so chunks can exceed the device's size.
            cap_bytes: LARGEST_REQUEST,
            chunks: Some(if splits { Chunking::ByRequest } else { Chunking::Unsplit }),
            ..Settings::default_for(upstream.device(), upstream.kind())
        };
        let allocator = Allocator::over(Arc::new(upstream), settings)?;
        Ok((Self::new(&allocator), allocator))
    }

    /// As [`Allocator::allocate_aligned`].
    pub fn allocate_aligned(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Allocation<B>> {
        self.0.open.pool.allocate(len, alignment, stream)
    }

    /// As [`allocate_raw_at`](Self::allocate_raw_at), but the block is freed when it is dropped.
    pub fn allocate_at(
        &self,
        address: Address,
        len: usize,
        stream: &Stream<B>,
    ) -> Result<Allocation<B>> {
        let placed = self.serve_at(address, Request::new(len, UNIT, false)?, stream)?;
        Ok(Allocation::of_engine(&self.0.open.pool.engine, placed, len, stream))
    }
}

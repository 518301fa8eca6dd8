//! What an allocator, a fixed pool and a tag have in common.

use std::sync::Arc;

use pageloom_hal::{Address, Device, Error, Result, Stream};

use super::{Allocation, Allocator};
use crate::base::{
    AllocatorBackend, PoolId, Request, block_size, check_other_stream, no_such_block,
};
use crate::engine::{Behind, Engine, Placed};

pub(super) struct Pool<B: AllocatorBackend> {
    pub id: PoolId,
    pub engine: Arc<Engine<B>>,
}

impl<B: AllocatorBackend> Pool<B> {
    #[inline]
    pub(super) fn device(&self) -> &Device<B> {
        &self.engine.ledger.device
    }

    #[inline]
    pub(super) fn allocate(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Allocation<B>> {
        let placed = self.serve(Request::new(len, alignment, false)?, stream)?;
        Ok(Allocation::of_engine(&self.engine, placed, len, stream))
    }

    #[inline]
    pub(super) fn allocate_raw(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Address> {
        Ok(Address(self.serve(Request::new(len, alignment, true)?, stream)?.address as u64))
    }

    #[inline]
    fn serve(&self, request: Request, stream: &Stream<B>) -> Result<Placed> {
        self.check_stream(stream)?;
        if let Some(placed) = self.engine.hit(self.id, stream, request, |_| true) {
            return Ok(placed);
        }
        self.engine
            .miss(self.id, stream, request)
            .inspect_err(|error| tracing::debug!(%error, "a request failed"))
    }

    /// Checks that blocks can be allocated on `stream`.
    #[inline]
    pub(super) fn check_stream(&self, stream: &Stream<B>) -> Result<()> {
        let (ours, theirs) = (self.device(), stream.device());
        if ours == theirs {
            return ours.process().check();
        }
        Err(Error::invalid(format!(
            "an allocator of {ours} was given a stream of another device, {theirs}"
        )))
    }

    #[inline]
    pub(super) fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.device().process().check()?;
        check_other_stream(self.device(), stream)?;
        let is_ours = |pool: PoolId| pool.id == self.id.id;
        match self.engine.free_raw(
            address.0 as usize,
            block_size(len),
            is_ours,
            &Behind::Stream(stream),
        ) {
            Some(_) => Ok(()),
            None => Err(no_such_block(address)),
        }
    }
}

/// A fixed pool or a tag, which is closed when this is dropped.
pub(super) struct OpenPool<B: AllocatorBackend> {
    pub allocator: Allocator<B>,
    pub pool: Pool<B>,
}

impl<B: AllocatorBackend> OpenPool<B> {
    pub(super) fn new(allocator: &Allocator<B>, id: PoolId) -> Self {
        Self {
            allocator: allocator.clone(),
            pool: Pool { id, engine: Arc::clone(allocator.engine()) },
        }
    }
}

impl<B: AllocatorBackend> Drop for OpenPool<B> {
    fn drop(&mut self) {
        // This fails only in a forked child, during exit or after a panic, where nothing can be released.
        let _ = self.pool.engine.close_pool(self.pool.id);
    }
}

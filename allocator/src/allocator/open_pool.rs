//! What a fixed pool and a tag have in common.

use pageloom_hal::{Result, Stream};

use super::Allocator;
use crate::fit::UNIT;
use crate::lane::{Domain, DomainKind, Request};
use crate::{Allocation, AllocatorBackend};

/// A domain of an allocator, which is closed when this is dropped.
pub(super) struct OpenDomain<B: AllocatorBackend> {
    pub allocator: Allocator<B>,
    pub domain: Domain,
}

impl<B: AllocatorBackend> OpenDomain<B> {
    pub(super) fn new(allocator: &Allocator<B>, kind: DomainKind) -> Self {
        Self { allocator: allocator.clone(), domain: Domain::new(kind) }
    }

    pub(super) fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        let request = Request::new(len, UNIT, false)?;
        let (lane, placed) = self.allocator.serve(request, self.domain, stream)?;
        Ok(Allocation::in_lane(lane, placed, len))
    }
}

impl<B: AllocatorBackend> Drop for OpenDomain<B> {
    fn drop(&mut self) {
        // It fails only where nothing can be released any more.
        let _ = self.allocator.pool().and_then(|mut pool| pool.close_domain(self.domain));
    }
}

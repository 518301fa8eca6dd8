//! Where an allocator's pages and blocks are.

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Stream};

use super::{AllocatorBackend, ResourceId};

/// A range of addresses that is backed by pages. Each page of an allocator's heaps is in one extent.
#[derive(Debug)]
#[non_exhaustive]
pub struct Extent<B: AllocatorBackend = AnyBackend> {
    /// Its first address.
    pub address: Address,
    /// Its size in bytes.
    pub size: usize,
    /// The allocator, tag or fixed pool that owns the pages.
    pub pool: ResourceId,
    /// The stream whose arena has the pages.
    pub stream: Stream<B>,
    /// Whether its pages serve the requests of up to 1 MiB.
    pub is_for_small_blocks: bool,
    /// The address and the length of each live block in it, in order.
    pub blocks: Vec<(Address, usize)>,
}

//! Where an allocator's pages and blocks are.

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Stream};

use super::{AllocatorBackend, ResourceId};

/// A run of addresses that pages stand behind. Each held page of an allocator is in one extent.
#[derive(Debug)]
#[non_exhaustive]
pub struct Extent<B: AllocatorBackend = AnyBackend> {
    /// Its first address.
    pub address: Address,
    /// Its size in bytes.
    pub size: usize,
    /// The allocator or pool that has its pages now.
    pub pool: ResourceId,
    /// The stream that has its pages now.
    pub stream: Stream<B>,
    /// Whether its pages serve the requests of up to 1 MiB.
    pub is_for_small_blocks: bool,
    /// The address and the length of each live block in it, in order.
    pub blocks: Vec<(Address, usize)>,
}

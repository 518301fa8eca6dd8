//! What an allocator reports.

use super::ResourceId;

/// An allocator's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The requested bytes of all blocks that were not freed. This includes the segments, plain allocations
    /// and whole mappings that count against the allocator's cap.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: usize,
    /// How many blocks were not freed.
    pub live_block_count: usize,
    /// The bytes of freed blocks that a stream, a graph or another process may still use.
    pub deferred_bytes: usize,
    /// The part of `live_bytes` that is [asleep](crate::Tag::sleep), and so is not held.
    pub sleeping_bytes: usize,
    /// The part of `live_bytes` that is on host pages: spilled, or under a [host tag](crate::Tag::on_host).
    pub live_host_bytes: usize,
    /// The part of `live_host_bytes` that was [spilled](crate::AllocatorBuilder::spill_bytes).
    pub spilled_bytes: usize,
    /// The most that `spilled_bytes` has been.
    pub peak_spilled_bytes: usize,
    /// How many blocks were spilled, wholly or in part.
    pub spill_count: u64,
    /// The bytes of all host pages: live, idle, or created ahead. They are not part of `held_bytes`.
    pub held_host_bytes: usize,
    /// All physical memory: live, deferred, idle, or leaked after a driver's error.
    pub held_bytes: usize,
    /// The part of `held_bytes` that was created for requests of up to 1 MiB.
    pub held_small_bytes: usize,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: usize,
    /// The most that `held_bytes` may be.
    pub cap_bytes: usize,
    /// How many pages make up `held_bytes`.
    pub page_count: usize,
    /// How often the allocator has obtained memory, from the driver or an upstream.
    pub created_count: u64,
    /// The total bytes that it has obtained, including those released since.
    pub created_bytes: u64,
    /// The size of the reserved address ranges.
    pub reserved_bytes: usize,
    /// How many mappings the aliases have. A page's mapping at its first address does not count.
    pub spare_mapping_count: usize,
    /// How many requests were misses: no free block of their stream fitted.
    pub miss_count: u64,
    /// How many requests found no room at first, and went on to wait for freed memory, spill or fail.
    pub retry_count: u64,
    /// How often a page was mapped at a new address.
    pub moved_page_count: u64,
    /// How often a stream was made to wait, on the device, for another.
    pub device_wait_count: u64,
    /// How often a request blocked until a fence was complete.
    pub host_wait_count: u64,
    /// The time spent in the driver's memory calls, in nanoseconds.
    pub driver_nanoseconds: u64,
}

/// The bytes of one pool: an allocator's ordinary blocks, a tag or a fixed pool. Not a stable interface.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PoolUsage {
    pub pool: ResourceId,
    /// A tag's own id, or the tag that a fixed pool sleeps with.
    pub tag: Option<ResourceId>,
    pub is_fixed: bool,
    pub live_bytes: usize,
    pub held_bytes: usize,
    pub sleeping_bytes: usize,
    pub live_host_bytes: usize,
}

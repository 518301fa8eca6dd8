//! Statistics, and where blocks are.

use std::ffi::{c_int, c_void};

use pageloom::hal::MemoryKind;
use pageloom::{Address, Error, Stream};

use super::forward::forward;
use super::status::{guard, pageloom_status, write_prefix};
use crate::state::devices::{owner_of, state_of};
use crate::state::pools::{Extra, PAGELOOM_ALLOCATOR, pageloom_pool, pool_on};

/// An allocator's statistics at one moment. Later releases may add fields at the end.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct pageloom_stats {
    /// The requested bytes of the live blocks, which are those that have not been freed.
    pub live_bytes: u64,
    /// The peak of `live_bytes`.
    pub peak_live_bytes: u64,
    /// The number of live blocks.
    pub live_block_count: u64,
    /// The bytes of freed blocks that a stream or a graph may still use.
    pub deferred_bytes: u64,
    /// The part of `live_bytes` that is asleep, and so is not held.
    pub sleeping_bytes: u64,
    /// All physical memory: live, deferred or idle.
    pub held_bytes: u64,
    /// The peak of `held_bytes`.
    pub peak_held_bytes: u64,
    /// The limit on `held_bytes`.
    pub cap_bytes: u64,
    /// The size of the device's memory.
    pub device_bytes: u64,
    /// How many pages make up `held_bytes`.
    pub page_count: u64,
    /// How often memory was obtained, from the driver or from an upstream pool.
    pub created_count: u64,
    /// All bytes that were ever obtained.
    pub created_bytes: u64,
    /// The size of all reserved address ranges.
    pub reserved_bytes: u64,
    /// The number of mappings in aliases, which map pages at a second address.
    pub spare_mapping_count: u64,
    /// The number of misses: requests that did not fit any free block of their stream.
    pub miss_count: u64,
    /// How often a page was mapped at a new address.
    pub moved_page_count: u64,
    /// How often a stream was made to wait, on the device, for another.
    pub device_wait_count: u64,
    /// How often a request blocked until a fence was complete.
    pub host_wait_count: u64,
    /// The part of `live_bytes` that is on host pages: spilled, or under a tag that lives there.
    pub live_host_bytes: u64,
    /// The part of `live_host_bytes` that was spilled.
    pub spilled_bytes: u64,
    /// The peak of `spilled_bytes`.
    pub peak_spilled_bytes: u64,
    /// How many blocks were spilled, wholly or in part.
    pub spill_count: u64,
    /// The bytes of all host pages: live, idle, or created in advance. They are not part of `held_bytes`.
    pub held_host_bytes: u64,
    /// The part of `held_bytes` that was created for requests of up to 1 MiB.
    pub held_small_bytes: u64,
    /// How many requests found no room at first, and went on to wait for freed memory, spill or fail.
    pub retry_count: u64,
    /// The time that was spent in the driver's memory calls, in nanoseconds.
    pub driver_nanoseconds: u64,
}

/// Writes the statistics of `pool` to `stats`. `pool` is `PAGELOOM_ALLOCATOR`, for the allocator of
/// `device`, or a pool from `pageloom_pool_create_over`. Pass `sizeof *stats` as `stats_size`.
///
/// # Safety
///
/// `stats_size` bytes can be written at `stats`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_get_stats(
    pool: pageloom_pool,
    device: c_int,
    stats: *mut pageloom_stats,
    stats_size: usize,
) -> pageloom_status {
    forward!(pageloom_get_stats(pool, device, stats, stats_size));
    guard(|| {
        let state = state_of(device)?;
        let now = match pool {
            PAGELOOM_ALLOCATOR => state.allocator.stats(),
            id => match &pool_on(device, id)?.extra {
                Extra::OverAnother(pool) => pool.stats(),
                _ => {
                    return Err(Error::invalid(format!(
                        "pool {id} keeps no statistics: only a pool over another pool does"
                    )));
                }
            },
        };
        let figures = pageloom_stats {
            live_bytes: now.live_bytes as u64,
            peak_live_bytes: now.peak_live_bytes as u64,
            live_block_count: now.live_block_count as u64,
            deferred_bytes: now.deferred_bytes as u64,
            sleeping_bytes: now.sleeping_bytes as u64,
            held_bytes: now.held_bytes as u64,
            peak_held_bytes: now.peak_held_bytes as u64,
            cap_bytes: now.cap_bytes as u64,
            device_bytes: state.device().total_bytes() as u64,
            page_count: now.page_count as u64,
            created_count: now.created_count,
            created_bytes: now.created_bytes,
            reserved_bytes: now.reserved_bytes as u64,
            spare_mapping_count: now.spare_mapping_count as u64,
            miss_count: now.miss_count,
            moved_page_count: now.moved_page_count,
            device_wait_count: now.device_wait_count,
            host_wait_count: now.host_wait_count,
            live_host_bytes: now.live_host_bytes as u64,
            spilled_bytes: now.spilled_bytes as u64,
            peak_spilled_bytes: now.peak_spilled_bytes as u64,
            spill_count: now.spill_count,
            held_host_bytes: now.held_host_bytes as u64,
            held_small_bytes: now.held_small_bytes as u64,
            retry_count: now.retry_count,
            driver_nanoseconds: now.driver_nanoseconds,
        };
        // SAFETY: the caller's promise. All fields have the same size, so there is no padding.
        unsafe { write_prefix(stats, stats_size, &figures) }
    })
}

/// Resets the peak statistics of `device` to the current values.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_reset_peaks(device: c_int) -> pageloom_status {
    forward!(pageloom_reset_peaks(device));
    guard(|| state_of(device).map(|state| state.allocator.reset_peaks()))
}

/// The kind of memory that a block is in.
pub type pageloom_memory_kind = i32;
/// The device's own memory.
pub const PAGELOOM_MEMORY_DEVICE: pageloom_memory_kind = 0;
/// Pinned host memory.
pub const PAGELOOM_MEMORY_HOST: pageloom_memory_kind = 1;
/// Shared memory, which CUDA calls managed.
pub const PAGELOOM_MEMORY_SHARED: pageloom_memory_kind = 2;

/// A live block, and where it came from. Later releases may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pageloom_owner {
    /// Its first address.
    pub base: *mut c_void,
    /// The bytes that were asked for.
    pub size: usize,
    /// Its pool, or `PAGELOOM_ALLOCATOR`.
    pub pool: pageloom_pool,
    /// Its device.
    pub device: c_int,
    /// Its kind of memory.
    pub kind: pageloom_memory_kind,
    /// `PAGELOOM_EXPORTABLE`, or 0.
    pub flags: u64,
}

/// A flag of `pageloom_owner`: `pageloom_export` accepts the block without `PAGELOOM_EXPORT_IN_PLACE`.
pub const PAGELOOM_EXPORTABLE: u64 = 1;

/// Finds the live block that `ptr` lies in. If there is none, `base` is null. Pass `sizeof *owner`
/// as `owner_size`.
///
/// # Safety
///
/// `owner_size` bytes can be written at `owner`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_owner_of(
    ptr: *const c_void,
    owner: *mut pageloom_owner,
    owner_size: usize,
) -> pageloom_status {
    forward!(pageloom_owner_of(ptr, owner, owner_size));
    guard(|| {
        let found = owner_of(Address(ptr as u64)).map(|(state, found)| pageloom_owner {
            base: found.base.0 as *mut c_void,
            size: found.len,
            pool: state.pool_number(found.pool.number()),
            device: state.number,
            flags: state.shareable_of(found.base).map_or(0, |_| PAGELOOM_EXPORTABLE),
            kind: match found.kind {
                MemoryKind::Host => PAGELOOM_MEMORY_HOST,
                MemoryKind::Shared => PAGELOOM_MEMORY_SHARED,
                _ => PAGELOOM_MEMORY_DEVICE,
            },
        });
        let none = pageloom_owner {
            base: std::ptr::null_mut(),
            size: 0,
            pool: 0,
            device: 0,
            kind: 0,
            flags: 0,
        };
        // SAFETY: the caller's promise, and the struct has no padding.
        unsafe { write_prefix(owner, owner_size, &found.unwrap_or(none)) }
    })
}

/// A live block in an extent.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pageloom_block {
    /// Its first address.
    pub ptr: *mut c_void,
    /// The bytes that were asked for.
    pub size: usize,
}

/// A range of addresses that is backed by memory. Later releases may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pageloom_extent {
    /// Its first address.
    pub ptr: *mut c_void,
    /// Its size in bytes.
    pub size: usize,
    /// The pool that it currently belongs to, or `PAGELOOM_ALLOCATOR`.
    pub pool: pageloom_pool,
    /// The stream that it currently belongs to.
    pub stream: *mut c_void,
    /// Its live blocks, in order of address.
    pub blocks: *const pageloom_block,
    /// The length of `blocks`.
    pub block_count: usize,
    /// Whether it serves the requests of up to 1 MiB.
    pub is_for_small_blocks: bool,
}

/// The callback of `pageloom_walk`. `extent` is valid until the callback returns.
pub type pageloom_visit_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, extent: *const pageloom_extent)>;

/// Calls `visit` for each extent of `device`, with no lock held. The extents are:
///
/// - the backed ranges of the allocator and of its fixed pools;
/// - each chunk of a custom pool, even an empty one;
/// - each live block of any other pool.
///
/// # Safety
///
/// `visit` can be called with `context`, and does not unwind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_walk(
    device: c_int,
    visit: pageloom_visit_fn,
    context: *mut c_void,
) -> pageloom_status {
    forward!(pageloom_walk(device, visit, context));
    guard(|| {
        let (visit, state) = (
            visit.ok_or_else(|| Error::invalid("the argument `visit` is null"))?,
            state_of(device)?,
        );
        let show =
            |address: Address, size, pool, stream: &Stream, small, blocks: &[(Address, usize)]| {
                let block = |&(address, size): &(Address, usize)| pageloom_block {
                    ptr: address.0 as *mut c_void,
                    size,
                };
                let blocks: Vec<_> = blocks.iter().map(block).collect();
                let extent = pageloom_extent {
                    ptr: address.0 as *mut c_void,
                    size,
                    pool: state.pool_number(pool),
                    stream: if *stream == state.streams.default { 0 } else { stream.handle().0 }
                        as *mut c_void,
                    blocks: blocks.as_ptr(),
                    block_count: blocks.len(),
                    is_for_small_blocks: small,
                };
                // SAFETY: the caller's promise.
                unsafe { visit(context, &extent) };
            };
        let mut extents = state.allocator.layout()?;
        for chunks in state.custom_chunks() {
            extents.extend(chunks.layout()?);
        }
        for each in extents {
            show(
                each.address,
                each.size,
                each.pool.number(),
                &each.stream,
                each.is_for_small_blocks,
                &each.blocks,
            );
        }
        for (address, len, pool, stream) in state.owned.blocks() {
            show(
                address,
                len.max(1).next_multiple_of(512),
                pool,
                &stream,
                false,
                &[(address, len)],
            );
        }
        Ok(())
    })
}

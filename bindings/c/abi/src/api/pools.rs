//! Pools besides each device's allocator.

use std::ffi::{c_int, c_void};

use pageloom::hal::{MemoryKind, StreamHandle};
use pageloom::resource::{MemoryResource, PlainResource, PoolResource, Resource, WholeResource};
use pageloom::share::ShareableResource;
use pageloom::{Error, FixedPool, Stream};

use super::forward::forward;
use super::status::{guard, pageloom_status, place};
use crate::state::devices::{destroy_pool, state_of};
use crate::state::pools::{self, Extra};
use crate::state::tags;

pub use crate::state::pools::{PAGELOOM_ALLOCATOR, pageloom_pool};

/// The kind of a pool.
pub type pageloom_pool_kind = i32;
/// The pool's pages stay at their addresses, even when idle, as a captured graph needs.
pub const PAGELOOM_POOL_FIXED: pageloom_pool_kind = 1;
/// Each block has physical memory of its own, in one mapping.
pub const PAGELOOM_POOL_WHOLE: pageloom_pool_kind = 2;
/// Each block is an ordinary driver allocation.
pub const PAGELOOM_POOL_PLAIN: pageloom_pool_kind = 3;
/// Each block is an allocation of pinned host memory, and does not count against the device's cap.
pub const PAGELOOM_POOL_PLAIN_HOST: pageloom_pool_kind = 4;
/// Each block is an allocation of shared (managed) memory, and does not count against the device's cap.
pub const PAGELOOM_POOL_PLAIN_SHARED: pageloom_pool_kind = 5;
/// Each block starts as zeros, and can be exported to another process.
pub const PAGELOOM_POOL_SHAREABLE: pageloom_pool_kind = 6;
/// As `PAGELOOM_POOL_FIXED`, but the pool never sleeps, even if it is created under a tag.
pub const PAGELOOM_POOL_FIXED_AWAKE: pageloom_pool_kind = 8;

/// Creates an empty pool on `device`. Its device memory counts against the allocator's cap.
///
/// # Safety
///
/// `pool` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create(
    kind: pageloom_pool_kind,
    device: c_int,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create(kind, device, pool));
    guard(|| {
        // SAFETY: the caller's promise.
        let (pool, state) = (unsafe { place(pool, "pool") }?, state_of(device)?);
        let plain =
            |kind| pools::add(device, PlainResource::new(state.device(), kind), Extra::Nothing);
        pool.write(match kind {
            PAGELOOM_POOL_FIXED | PAGELOOM_POOL_FIXED_AWAKE => {
                let fixed = match tags::for_a_new_pool(device, &state.allocator)? {
                    Some(tag) if kind == PAGELOOM_POOL_FIXED => FixedPool::under(&tag),
                    _ => FixedPool::new(&state.allocator),
                };
                pools::add(device, fixed.clone(), Extra::Fixed(fixed))
            }
            PAGELOOM_POOL_WHOLE => {
                pools::add(device, WholeResource::under(&state.allocator), Extra::Nothing)
            }
            PAGELOOM_POOL_PLAIN => {
                pools::add(device, PlainResource::under(&state.allocator), Extra::Nothing)
            }
            PAGELOOM_POOL_PLAIN_HOST => plain(MemoryKind::Host),
            PAGELOOM_POOL_PLAIN_SHARED => plain(MemoryKind::Shared),
            PAGELOOM_POOL_SHAREABLE => {
                let shareable = ShareableResource::under(&state.allocator)?;
                pools::add(device, shareable.clone(), Extra::Shareable(shareable))
            }
            _ => return Err(Error::invalid(format!("unknown kind of pool {kind}"))),
        });
        Ok(())
    })
}

/// Creates a pool over another pool, `upstream`, and keeps `upstream` alive. The new pool allocates large
/// chunks from `upstream`, and divides them into blocks. It takes `initial_bytes` at once, and never
/// holds more than `max_bytes`, which may be `SIZE_MAX`.
///
/// # Safety
///
/// `pool` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create_over(
    upstream: pageloom_pool,
    initial_bytes: usize,
    max_bytes: usize,
    device: c_int,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create_over(upstream, initial_bytes, max_bytes, device, pool));
    guard(|| {
        // SAFETY: the caller's promise.
        let (pool, state) = (unsafe { place(pool, "pool") }?, state_of(device)?);
        let upstream = match upstream {
            PAGELOOM_ALLOCATOR => Resource::new(state.allocator.clone()),
            id => pools::pool_on(device, id)?.resource.clone(),
        };
        let made = PoolResource::builder(upstream)
            .initial_bytes(initial_bytes)
            .max_bytes(max_bytes)
            .build()?;
        pool.write(pools::add(device, made.clone(), Extra::OverAnother(made)));
        Ok(())
    })
}

/// Finds the pool to allocate from on `stream`, for a library that does not announce its graph captures.
/// The result is `PAGELOOM_ALLOCATOR` unless the stream is capturing. Each capture gets a fixed pool of
/// its own, which Pageloom destroys some time after the graph is destroyed.
///
/// From this call until the capture ends, Pageloom makes no driver call that would break the capture.
///
/// # Safety
///
/// `stream` is null or a stream of `device`, and `pool` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_for_stream(
    device: c_int,
    stream: *mut c_void,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_for_stream(device, stream, pool));
    guard(|| {
        // SAFETY: the caller's promise.
        let (pool, state) = (unsafe { place(pool, "pool") }?, state_of(device)?);
        // This bypasses the stream cache, so as not to replace the entry that allocations use.
        // SAFETY: the caller's promise, and the wrapper is dropped before this call returns.
        let stream = unsafe { Stream::from_raw(state.device(), StreamHandle(stream as u64)) };
        pool.write(state.pool_for(&stream?)?);
        Ok(())
    })
}

/// Waits until the pool's earlier frees have taken effect, and releases the memory that it need not hold.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_pool_drain(pool: pageloom_pool) -> pageloom_status {
    forward!(pageloom_pool_drain(pool));
    guard(|| pools::pool(pool)?.resource.drain())
}

/// Turns the pages of the destroyed fixed pools of `device` into idle pages, and may wait for the device
/// to do so. Without this call, they become idle when a later request finds that the device has finished
/// its work.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_reclaim(device: c_int) -> pageloom_status {
    forward!(pageloom_reclaim(device));
    guard(|| state_of(device)?.allocator.reclaim())
}

/// Destroys a pool. Its live blocks stay valid, and can be freed as before.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_pool_destroy(pool: pageloom_pool) -> pageloom_status {
    forward!(pageloom_pool_destroy(pool));
    guard(|| destroy_pool(pool))
}

/// Says whether graphs may use the idle memory of a fixed or custom pool, as they may at first. If none does, a
/// request that would fail takes that memory.
///
/// # Safety
///
/// While `has_graphs` is 0, no graph that was captured in the pool is launched, and none is captured there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_set_has_graphs(
    pool: pageloom_pool,
    has_graphs: c_int,
) -> pageloom_status {
    forward!(pageloom_pool_set_has_graphs(pool, has_graphs));
    guard(|| {
        let pool = pools::pool(pool)?;
        pool.keeper()?;
        state_of(pool.device)?.note_a_pool_without_graphs();
        *crate::state::process::lock(&pool.has_no_graphs) = has_graphs == 0;
        Ok(())
    })
}

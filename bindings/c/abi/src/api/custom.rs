//! A pool over the application's own allocation functions.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use pageloom::resource::ResourceId;
use pageloom::{Error, FixedPool};

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, place};
use crate::state::custom::Functions;
use crate::state::devices::state_of;
use crate::state::pools::{self, Custom, Extra, pageloom_pool};

/// A flag of a custom pool: its chunks count in the device's statistics. They also count against the cap,
/// if the cap is below the device's size. Idle pages are released to make room for them. A chunk that is
/// still in use when the pool is destroyed is released only by a later trim.
pub const PAGELOOM_UNDER_CAP: u32 = 0x0100001;
/// A flag of a custom pool: each block has a chunk to itself.
pub const PAGELOOM_NO_SPLIT: u32 = 0x0200002;
/// A flag of a custom pool: its blocks do not prevent a tag from sleeping, and never sleep themselves.
pub const PAGELOOM_OUTSIDE_TAGS: u32 = 0x0400004;

/// Returns `size` bytes of device memory, aligned to 512, or null. Any stream must be able to use the
/// memory at once.
pub type pageloom_allocate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, size: usize) -> *mut c_void>;
/// Frees memory that came from the pool's `pageloom_allocate_fn`. No work uses the memory any more.
pub type pageloom_deallocate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, ptr: *mut c_void, size: usize)>;

/// Creates a custom pool: a fixed pool whose blocks lie in chunks that `allocate` returns. The chunks
/// have the sizes that PyTorch's allocator would request, and do not count against the cap.
///
/// Destroying the pool releases its empty chunks. The other chunks are released by a later trim, or after
/// the pool's last block is freed.
///
/// `allocate` and `deallocate` may call this library. A block that serves as a chunk cannot be freed by
/// any other call.
///
/// # Safety
///
/// `pool` can be written. Until all chunks are released, any thread can call `allocate` and `deallocate`
/// with `context`. Neither function unwinds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create_custom(
    allocate: pageloom_allocate_fn,
    deallocate: pageloom_deallocate_fn,
    context: *mut c_void,
    device: c_int,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create_custom(allocate, deallocate, context, device, pool));
    // SAFETY: the caller's promise.
    unsafe { pageloom_pool_create_custom_with(allocate, deallocate, context, device, 0, pool) }
}

/// As `pageloom_pool_create_custom`, with the flags `PAGELOOM_UNDER_CAP`, `PAGELOOM_NO_SPLIT` and
/// `PAGELOOM_OUTSIDE_TAGS`.
///
/// # Safety
///
/// As for `pageloom_pool_create_custom`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create_custom_with(
    allocate: pageloom_allocate_fn,
    deallocate: pageloom_deallocate_fn,
    context: *mut c_void,
    device: c_int,
    flags: u32,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create_custom_with(allocate, deallocate, context, device, flags, pool));
    guard(|| {
        known_flags(flags, PAGELOOM_UNDER_CAP | PAGELOOM_NO_SPLIT | PAGELOOM_OUTSIDE_TAGS)?;
        // SAFETY: the caller's promise.
        let (pool, state) = (unsafe { place(pool, "pool") }?, state_of(device)?);
        let (allocate, deallocate) = allocate
            .zip(deallocate)
            .ok_or_else(|| Error::invalid("the argument `allocate` or `deallocate` is null"))?;
        let (id, context) = (ResourceId::unique(), context as usize);
        let is_under_cap = flags & PAGELOOM_UNDER_CAP != 0;
        let charges = is_under_cap.then(Mutex::default);
        let upstream = Functions { id, state, allocate, deallocate, context, charges };
        let (fixed, chunks) = FixedPool::custom(upstream, flags & PAGELOOM_NO_SPLIT == 0)?;
        let (chunks, keeps_tags_awake) = (Arc::new(chunks), flags & PAGELOOM_OUTSIDE_TAGS == 0);
        state.note_custom_chunks(&chunks);
        let custom = Custom { fixed: fixed.clone(), chunks, is_under_cap, keeps_tags_awake };
        pool.write(pools::add(state.number, fixed, Extra::Custom(custom)));
        Ok(())
    })
}

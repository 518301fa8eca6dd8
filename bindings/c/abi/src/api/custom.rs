//! A pool over the application's own allocation functions.

use std::ffi::{c_int, c_void};

use pageloom::resource::ResourceId;
use pageloom::{Error, FixedPool};

use super::forward::forward;
use super::status::{guard, pageloom_status, place};
use crate::state::custom::Functions;
use crate::state::devices::state_of;
use crate::state::pools::{self, Extra, pageloom_pool};

/// Gives `size` bytes of device memory that any stream can use at once, at a multiple of 512, or null.
pub type pageloom_allocate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, size: usize) -> *mut c_void>;
/// Takes back memory that no work uses.
pub type pageloom_deallocate_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, ptr: *mut c_void, size: usize)>;

/// Makes a fixed pool that cuts its blocks from memory of the application's, outside the cap. It
/// gives that back when it was destroyed and its blocks are freed. The functions may use this
/// library: no other call can free what they have given the pool.
///
/// # Safety
///
/// `pool` can be written. Until the memory is back, any thread can call both functions with
/// `context`. They do not unwind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create_custom(
    allocate: pageloom_allocate_fn,
    deallocate: pageloom_deallocate_fn,
    context: *mut c_void,
    device: c_int,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create_custom(allocate, deallocate, context, device, pool));
    guard(|| {
        // SAFETY: the caller's promise.
        let (pool, state) = (unsafe { place(pool, "pool") }?, state_of(device)?);
        let (allocate, deallocate) =
            allocate.zip(deallocate).ok_or_else(|| Error::invalid("a pool's function is null"))?;
        let (id, device, context) =
            (ResourceId::unique(), state.device().clone(), context as usize);
        let upstream = Functions { id, device, allocate, deallocate, context };
        let fixed = FixedPool::over(upstream)?;
        pool.write(pools::add(state.number, fixed.clone(), Extra::Custom(fixed)));
        Ok(())
    })
}

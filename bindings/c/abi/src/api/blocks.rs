//! Allocating and freeing.

use std::ffi::{c_int, c_void};
use std::ptr;

use pageloom::{Address, ErrorKind, Result};

use super::forward::forward;
use super::status::{guard, pageloom_status, place};
use super::streams::lifetime_of;
use crate::state::cache::{self, StreamLifetime};
use crate::state::device::{Free, Wanted};
use crate::state::devices::{on_its_device, state_of};
use crate::state::owned::Owned;
use crate::state::pools::{PAGELOOM_ALLOCATOR, pageloom_pool, pool, pool_on};
use crate::state::process::say;
use crate::state::tags;

/// A flag of `pageloom_allocate`: the request fails as out of memory instead of spilling to the host. The
/// flag marks a first attempt, so a recorded trace leaves the failure out.
pub const PAGELOOM_NO_SPILL: u32 = 0x0000404;
/// A flag of `pageloom_allocate`: the calling thread works only while another thread waits for it, as
/// autograd's threads do. So `pageloom_move_tag` and `pageloom_bring_home` do not count the calling
/// thread as one that may be using the memory.
pub const PAGELOOM_FOR_ANOTHER_THREAD: u32 = 0x0800000;

/// Allocates `size` bytes, aligned to 512, for work that is queued on `stream` from now on. Returns null
/// on failure: see `pageloom_last_error`. The signature is that of PyTorch's allocation hook.
///
/// # Safety
///
/// `stream` is null or a stream of `device`, and is not destroyed before the block is freed. On the host
/// backend, any value is accepted as a stream with no work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_malloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    forward!(pageloom_malloc(size, device, stream));
    let mut block = ptr::null_mut();
    guard(|| {
        // SAFETY: the caller's promise.
        block = unsafe {
            allocate_by_default(Wanted::new(size), device, stream, StreamLifetime::Current)
        }?
        .0 as *mut c_void;
        Ok(())
    });
    block
}

/// Frees a block without waiting. The block's reuse is ordered after the work on `stream`, and after the
/// work on the stream that it was allocated on. A null `ptr` is ignored, and `size` may be 0. The
/// signature is that of PyTorch's free hook.
///
/// A double free, or a free of an unknown pointer, changes nothing. The error is reported on standard
/// error and by `pageloom_last_error`. In a forked child and during exit, a free does nothing.
///
/// # Safety
///
/// `stream` is null or a stream of `device`. No work on the block is queued afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_free(
    ptr: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    forward!(pageloom_free(ptr, size, device, stream));
    if ptr.is_null() {
        return;
    }
    let address = Address(ptr as u64);
    guard(|| {
        // SAFETY: the caller's promise.
        if unsafe { cache::free((device, stream as u64), address, size) }.is_some() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let freed = state_of(device).and_then(|state| unsafe {
            let stream = state.streams.get(stream, StreamLifetime::WithBlock)?;
            on_its_device(address, |state| state.free(address, Free::On(&stream))).map(drop)
        });
        freed.inspect_err(|error| {
            if error.kind() != ErrorKind::DeviceLost {
                say(format_args!("cannot free {address}: {error}"));
            }
        })
    });
}

/// As `pageloom_malloc`, but allocates from `pool`, which must be a pool of `device`, and writes the
/// address to `ptr`. `alignment` is a power of two up to 1 GiB, or 0 for the default of 512.
///
/// The flags are `PAGELOOM_NO_SPILL`, `PAGELOOM_FOR_ANOTHER_THREAD`, and at most one of
/// `PAGELOOM_LASTING_STREAM` and `PAGELOOM_TRANSIENT_STREAM`.
///
/// # Safety
///
/// As for `pageloom_malloc`, and `ptr` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_allocate(
    pool: pageloom_pool,
    size: usize,
    alignment: usize,
    device: c_int,
    stream: *mut c_void,
    flags: u32,
    ptr: *mut *mut c_void,
) -> pageloom_status {
    forward!(pageloom_allocate(pool, size, alignment, device, stream, flags, ptr));
    guard(|| {
        // SAFETY: the caller's promise.
        let ptr = unsafe { place(ptr, "ptr") }?;
        let lifetime = lifetime_of(flags & !(PAGELOOM_NO_SPILL | PAGELOOM_FOR_ANOTHER_THREAD))?;
        let alignment = if alignment == 0 { Wanted::ALIGNMENT } else { alignment };
        let wanted = Wanted {
            len: size,
            alignment,
            may_spill: flags & PAGELOOM_NO_SPILL == 0,
            is_for_another_thread: flags & PAGELOOM_FOR_ANOTHER_THREAD != 0,
        };
        // SAFETY: the caller's promise.
        let address = unsafe {
            match (pool, alignment) {
                (PAGELOOM_ALLOCATOR, Wanted::ALIGNMENT) => {
                    allocate_by_default(wanted, device, stream, lifetime)
                }
                _ => state_of(device)?.allocate(pool, wanted, stream, lifetime),
            }
        };
        ptr.write(address?.0 as *mut c_void);
        Ok(())
    })
}

/// As `pageloom_malloc`, for a caller that names no stream, like a caller of `cudaMalloc`. Any stream can
/// use the block at once, so the call may wait for earlier work on that memory. A freed block is not
/// reused until all work that was queued on the device at the free has finished.
///
/// # Safety
///
/// `ptr` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_allocate_for_any_stream(
    size: usize,
    device: c_int,
    ptr: *mut *mut c_void,
) -> pageloom_status {
    forward!(pageloom_allocate_for_any_stream(size, device, ptr));
    guard(|| {
        // SAFETY: the caller's promise.
        let (ptr, state) = (unsafe { place(ptr, "ptr") }?, state_of(device)?);
        let (idle, unknown) = (state.streams.idle()?, state.streams.unknown()?);
        let wanted = Wanted::new(size);
        // SAFETY: the stream is the library's own, and is never destroyed.
        let address = unsafe {
            allocate_by_default(
                wanted,
                device,
                idle.handle().0 as *mut c_void,
                StreamLifetime::Lasting,
            )
        }?;
        // The stream's only work is to wait for the last users of the block's pages.
        let ready = idle.synchronize().and_then(|()| state.record_stream(address, &unknown));
        if let Err(error) = ready {
            // SAFETY: nobody has the block yet.
            let _ = unsafe { state.free(address, Free::InOrder) };
            return Err(error);
        }
        ptr.write(address.0 as *mut c_void);
        Ok(())
    })
}

/// Allocates a block of a fixed or custom `pool` at the address `ptr`, to restore an earlier state. A
/// block of `stream` must have been there before. The call fails unless all `size` bytes are free.
///
/// # Safety
///
/// As for `pageloom_malloc`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_allocate_at(
    pool: pageloom_pool,
    ptr: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
    flags: u32,
) -> pageloom_status {
    forward!(pageloom_allocate_at(pool, ptr, size, device, stream, flags));
    guard(|| {
        let (state, address) = (state_of(device)?, Address(ptr as u64));
        let pool = pool_on(device, pool)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { state.streams.get(stream, lifetime_of(flags)?) }?;
        if let Some(custom) = pool.custom() {
            state
                .owned
                .add(Owned::in_pool(custom.fixed.allocate_at(address, size, &stream)?, &pool));
        } else {
            pool.fixed()?.allocate_raw_at(address, size, &stream)?;
        }
        if let Some(recorder) = &state.recorder {
            recorder.allocated(Ok(address), size, &stream);
        }
        Ok(())
    })
}

/// Frees a block of any pool and device, in the order of the stream that it was allocated on. It also
/// frees growable buffers and imports. `size` and `device`, unless null, receive the block's size and
/// device.
///
/// For an ordinary free, `keeper` is `PAGELOOM_ALLOCATOR`. If captured graphs still use the block,
/// `keeper` is the fixed or custom pool of those graphs, on any device. The block is then not reused
/// outside that pool until the pool is destroyed.
///
/// # Safety
///
/// - After the call, only the graphs of `keeper` queue work on the block.
/// - `size` and `device` are null or can be written.
/// - If `keeper` is a pool, some blocks need their streams to live until `keeper` is destroyed outside
///   any capture. These are growable buffers, the blocks of a whole, plain or shareable pool, and the
///   blocks of a pool over another pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_deallocate(
    ptr: *mut c_void,
    keeper: pageloom_pool,
    size: *mut usize,
    device: *mut c_int,
) -> pageloom_status {
    forward!(pageloom_deallocate(ptr, keeper, size, device));
    guard(|| {
        let address = Address(ptr as u64);
        let keeper = if keeper == PAGELOOM_ALLOCATOR { None } else { Some(pool(keeper)?) };
        let how = keeper.as_deref().map_or(Free::InOrder, Free::Into);
        // SAFETY: the caller's promise.
        unsafe {
            let (len, number) = if keeper.is_none()
                && let Some(freed) = cache::free_on_latest(address)
            {
                freed
            } else {
                on_its_device(address, |state| Ok((state.free(address, how)?, state.number)))?
            };
            if let Some(size) = size.as_mut() {
                *size = len;
            }
            if let Some(device) = device.as_mut() {
                *device = number;
            }
        }
        Ok(())
    })
}

/// Records that a block is also used on `stream`, which is a stream of `device`. A freed block is not
/// reused until `stream` has finished the work that it had at the free.
///
/// With `PAGELOOM_TRANSIENT_STREAM`, `stream` is ignored. A freed block is then not reused until all work
/// that was queued on `device` at the free has finished.
///
/// # Safety
///
/// `stream` is null or a stream of `device`, and is not destroyed before the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_record_stream(
    ptr: *mut c_void,
    device: c_int,
    stream: *mut c_void,
    flags: u32,
) -> pageloom_status {
    forward!(pageloom_record_stream(ptr, device, stream, flags));
    guard(|| {
        let stream = match (state_of(device)?, lifetime_of(flags)?) {
            (state, StreamLifetime::Transient) => state.streams.unknown()?,
            // SAFETY: the caller's promise.
            (state, lifetime) => unsafe { state.streams.get(stream, lifetime) }?,
        };
        on_its_device(Address(ptr as u64), |state| {
            state.record_stream(Address(ptr as u64), &stream)
        })
    })
}

/// Allocates with the default alignment, from this thread's tag or else from the device's allocator.
///
/// # Safety
///
/// As for `Streams::get`.
#[inline(always)]
pub(crate) unsafe fn allocate_by_default(
    wanted: Wanted,
    device: c_int,
    stream: *mut c_void,
    lifetime: StreamLifetime,
) -> Result<Address> {
    // SAFETY: the caller's promise.
    unsafe {
        if tags::current().is_none()
            && let Some(address) = cache::allocate((device, stream as u64), lifetime, wanted.len)
        {
            return Ok(address);
        }
        state_of(device)?.allocate(PAGELOOM_ALLOCATOR, wanted, stream, lifetime)
    }
}

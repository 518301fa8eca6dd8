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

/// A flag of `pageloom_allocate`: the request runs out of memory rather than spill. It is a first try,
/// so its failure is left out of a recorded trace.
pub const PAGELOOM_NO_SPILL: u32 = 0x0000404;
/// A flag of `pageloom_allocate`: this thread works only while another thread waits for it, as
/// autograd's threads do. So it does not keep that thread from moving a tag, or bringing blocks home.
pub const PAGELOOM_FOR_ANOTHER_THREAD: u32 = 0x0800000;

/// Allocates `size` bytes, aligned to 512, for work that is queued on `stream` from now on. It
/// returns null if it fails: see `pageloom_last_error`. This is PyTorch's hook signature.
///
/// # Safety
///
/// `stream` is null or a stream of `device`, and is not destroyed before the block is freed. On the
/// host backend any value names a stream that has no work.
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
        block = unsafe { allocate(Wanted::new(size), device, stream, StreamLifetime::Current) }?.0
            as *mut c_void;
        Ok(())
    });
    block
}

/// Frees a block behind the work on `stream` and on the stream that it was allocated on, and waits
/// for neither. Null is ignored, and `size` may be 0. This is PyTorch's hook signature.
///
/// A second free, or one of an unknown pointer, changes nothing. It is reported on standard error
/// and by `pageloom_last_error`. In a forked child and during exit, a free does nothing.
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

/// As `pageloom_malloc`, from a `pool` of `device`, at a multiple of `alignment`, which is 0 or a
/// power of two up to 1 GiB. `flags` can have `PAGELOOM_LASTING_STREAM` or
/// `PAGELOOM_TRANSIENT_STREAM`, and `PAGELOOM_NO_SPILL` and `PAGELOOM_FOR_ANOTHER_THREAD`.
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
                    allocate(wanted, device, stream, lifetime)
                }
                _ => state_of(device)?.allocate(pool, wanted, stream, lifetime),
            }
        };
        ptr.write(address?.0 as *mut c_void);
        Ok(())
    })
}

/// As `pageloom_malloc`, for a caller that names no stream, as with the driver's own allocation. Any
/// stream can use the block at once, for which the call may wait. After its free, the block is not reused
/// until all work that was queued on the device by then has finished.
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
            allocate(wanted, device, idle.handle().0 as *mut c_void, StreamLifetime::Lasting)
        }?;
        // The stream has no work but its waits for the pages' last users.
        let ready = idle.synchronize().and_then(|()| state.record_stream(address, &unknown));
        // SAFETY: nobody has the block yet.
        ready.inspect_err(|_| _ = unsafe { state.free(address, Free::InOrder) })?;
        ptr.write(address.0 as *mut c_void);
        Ok(())
    })
}

/// Makes a block of a fixed or custom `pool` live again where one of `stream` has been, to restore an earlier
/// state. It fails unless all of it is free there.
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
        state.recorder.iter().for_each(|recorder| recorder.allocated(Ok(address), size, &stream));
        Ok(())
    })
}

/// Frees a block of any pool and device, in the order of the stream that it was allocated on, or a
/// growable buffer, or an import.
/// Unless they are null, `size` and `device` get the block's.
///
/// `keeper` is `PAGELOOM_ALLOCATOR`, or a fixed or custom pool, of any device, whose graphs use the
/// block. The block is then not reused outside that pool while the pool lives.
///
/// # Safety
///
/// No work on the block is queued afterwards, but by the graphs of `keeper`. `size` and `device`
/// are null or can be written. If `keeper` gets a block of a whole, plain, shareable or cutting pool,
/// or a growable buffer, its streams live until `keeper` is destroyed outside any capture.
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
        let keeper = (keeper != PAGELOOM_ALLOCATOR).then(|| pool(keeper)).transpose()?;
        let how = keeper.as_deref().map_or(Free::InOrder, Free::Into);
        // SAFETY: the caller's promise.
        unsafe {
            let (len, number) = match keeper.is_none().then(|| cache::free_on_latest(address)) {
                Some(Some(freed)) => freed,
                _ => on_its_device(address, |state| Ok((state.free(address, how)?, state.number)))?,
            };
            size.as_mut().into_iter().for_each(|size| *size = len);
            device.as_mut().into_iter().for_each(|device| *device = number);
        }
        Ok(())
    })
}

/// Says that a block is also used on `stream`, which is one of `device`. After the free, the block
/// is not reused until that stream has passed the point of the free. With `PAGELOOM_TRANSIENT_STREAM`,
/// `stream` is not looked at, and the block is not reused until all work that `device` has queued
/// at the free has finished.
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

/// A block of the device's own allocator, or of this thread's tag, with the usual alignment.
///
/// # Safety
///
/// As for `Streams::get`.
#[inline(always)]
unsafe fn allocate(
    wanted: Wanted,
    device: c_int,
    stream: *mut c_void,
    lifetime: StreamLifetime,
) -> Result<Address> {
    // SAFETY: the caller's promise.
    unsafe {
        let hit = || cache::allocate((device, stream as u64), lifetime, wanted.len);
        match tags::current().is_none().then(hit) {
            Some(Some(address)) => Ok(address),
            _ => state_of(device)?.allocate(PAGELOOM_ALLOCATOR, wanted, stream, lifetime),
        }
    }
}

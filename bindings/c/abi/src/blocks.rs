//! Allocating and freeing.

use std::ffi::{c_int, c_void};
use std::ptr;

use pageloom::resource::MemoryResource;
use pageloom::{Address, Error, ErrorKind, Result, Stream};

use crate::devices::{Slot, lock, open_slots, slot};
use crate::forward::forward;
use crate::pools::{PAGELOOM_ALLOCATOR, Pool, pageloom_pool, pool};
use crate::status::{guard, pageloom_status, place, say};
use crate::streams::Tenure;

const ALIGNMENT: usize = 512;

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
        let slot = slot(device)?;
        let allocate = |stream: &Stream| slot.allocate(None, size, ALIGNMENT, stream);
        // SAFETY: the caller's promise.
        block = unsafe { slot.with_stream(stream, Tenure::Current, allocate) }?.0 as *mut c_void;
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
        let free = |stream: &Stream| {
            // SAFETY: the caller's promise.
            on_its_device(address, |slot| unsafe { slot.free(address, Free::On(stream, size)) })
                .map(drop)
        };
        // SAFETY: the caller's promise.
        let freed = slot(device)
            .and_then(|slot| unsafe { slot.with_stream(stream, Tenure::WithBlock, free) });
        freed.inspect_err(|error| {
            if error.kind() != ErrorKind::DeviceLost {
                say(format_args!("cannot free {address}: {error}"));
            }
        })
    });
}

/// As `pageloom_malloc`, from a `pool` of `device`, at a multiple of `alignment`, which is 0 or a
/// power of two up to 1 GiB. `flags` is 0 or `PAGELOOM_LASTING_STREAM`.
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
        let (ptr, slot) = (unsafe { place(ptr, "ptr") }?, slot(device)?);
        let pool = (pool != PAGELOOM_ALLOCATOR).then(|| slot.pool(pool)).transpose()?;
        let alignment = if alignment == 0 { ALIGNMENT } else { alignment };
        let allocate = |stream: &Stream| slot.allocate(pool.as_deref(), size, alignment, stream);
        // SAFETY: the caller's promise.
        ptr.write(
            unsafe { slot.with_stream(stream, Tenure::of(flags)?, allocate) }?.0 as *mut c_void,
        );
        Ok(())
    })
}

/// Makes a block of a fixed `pool` live again where one of `stream` has been, to restore an earlier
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
        let (slot, address) = (slot(device)?, Address(ptr as u64));
        let pool = slot.pool(pool)?;
        let claim = |stream: &Stream| {
            pool.fixed()?.allocate_raw_at(address, size, stream)?;
            slot.recorder.iter().for_each(|recorder| recorder.allocated(Ok(address), size, stream));
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { slot.with_stream(stream, Tenure::of(flags)?, claim) }
    })
}

/// Frees a block of any pool and device, in the order of the stream that it was allocated on.
/// Unless they are null, `size` and `device` get the block's.
///
/// `keeper` is `PAGELOOM_ALLOCATOR`, or a fixed pool whose graphs use the block. The block is then
/// not reused outside that pool while the pool lives.
///
/// # Safety
///
/// No work on the block is queued afterwards, but by the graphs of `keeper`. `size` and `device`
/// are null or can be written.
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
        let (slot, len) = on_its_device(address, |slot| unsafe { slot.free(address, how) })?;
        // SAFETY: the caller's promise.
        unsafe {
            size.as_mut().into_iter().for_each(|size| *size = len);
            device.as_mut().into_iter().for_each(|device| *device = slot.number);
        }
        Ok(())
    })
}

/// Says that a block is also used on `stream`, which is one of `device`. After the free, the block
/// is not reused until that stream has passed the point of the free.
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
    let address = Address(ptr as u64);
    let record = |stream: &Stream| {
        on_its_device(address, |slot| slot.record_stream(address, stream)).map(drop)
    };
    // SAFETY: the caller's promise.
    guard(|| unsafe { slot(device)?.with_stream(stream, Tenure::of(flags)?, record) })
}

#[derive(Clone, Copy)]
enum Free<'a> {
    InOrder,
    /// With a guess of the size.
    On(&'a Stream, usize),
    Into(&'a Pool),
}

/// Runs `action` on the device that has a block at `address`.
#[inline]
fn on_its_device<T>(
    address: Address,
    action: impl FnOnce(&Slot) -> Result<T>,
) -> Result<(&'static Slot, T)> {
    let mut slots = open_slots();
    let first = slots.next().ok_or_else(|| Error::invalid("nothing has been allocated"))?;
    first.check()?;
    let slot = slots.next().and_then(|_| Slot::owner_of(address)).map_or(first, |(slot, _)| slot);
    action(slot).map(|result| (slot, result))
}

impl Slot {
    #[inline]
    fn allocate(
        &self,
        pool: Option<&Pool>,
        len: usize,
        alignment: usize,
        stream: &Stream,
    ) -> Result<Address> {
        let result = match pool {
            None => self.allocator.allocate_raw(len, alignment, stream),
            Some(pool) if pool.fixed().is_ok() => {
                pool.resource.allocate_raw(len, alignment, stream)
            }
            Some(pool) => pool
                .resource
                .allocate_aligned(len, alignment, stream)
                .map(|block| self.own(block, pool.id())),
        };
        if let Some(recorder) = &self.recorder {
            recorder.allocated(result.as_ref().copied(), len, stream);
        }
        result
    }

    /// Returns the block's length, or the guess that was passed with a stream.
    ///
    /// # Safety
    ///
    /// No work on the block is queued afterwards, but by the graphs of the pool that it goes into.
    #[inline]
    unsafe fn free(&self, address: Address, how: Free<'_>) -> Result<usize> {
        if let Free::Into(pool) = how {
            pool.fixed()?;
        }
        if let Some(recorder) = &self.recorder {
            recorder
                .freeing(address, if let Free::On(stream, _) = how { Some(stream) } else { None });
        }
        if self.owns_any()
            && let Some(owned) = self.with_owned(|owned| owned.remove(&address))
        {
            let len = owned.block.len();
            match how {
                Free::InOrder => {}
                Free::On(stream, _) => owned.block.free_on(stream)?,
                Free::Into(pool) => lock(&pool.kept).push(owned.block),
            }
            return Ok(len);
        }
        // SAFETY: the caller's promise. The allocator refuses what is not a raw block of its own,
        // and takes the size only as a hint.
        unsafe {
            match how {
                Free::InOrder => self.allocator.free_raw(address),
                Free::On(stream, len) => {
                    self.allocator.deallocate_raw(address, len, ALIGNMENT, stream).map(|()| len)
                }
                Free::Into(pool) if pool.device == self.number => pool.fixed()?.free_raw(address),
                Free::Into(_) => self.allocator.free_raw(address),
            }
        }
    }

    fn record_stream(&self, address: Address, stream: &Stream) -> Result<()> {
        let in_table =
            || self.with_owned(|owned| Some(owned.get_mut(&address)?.block.record_stream(stream)));
        let recorded = self.owns_any().then(in_table).flatten();
        recorded.unwrap_or_else(|| self.allocator.record_stream_raw(address, stream))?;
        self.recorder.iter().for_each(|recorder| recorder.used_on(address, stream));
        Ok(())
    }
}

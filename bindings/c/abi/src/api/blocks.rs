//! Allocating and freeing.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering;

use pageloom::resource::MemoryResource;
use pageloom::{Address, Error, ErrorKind, Result, Stream};

use crate::api::forward::forward;
use crate::api::pools::{PAGELOOM_ALLOCATOR, Pool, pageloom_pool, pool};
use crate::api::status::{guard, pageloom_status, place, say};
use crate::api::streams::Tenure;
use crate::api::tags;
use crate::state::cache;
use crate::state::devices::{Slot, open_slots, slot};
use crate::state::owned::{Held, Owned};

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
        // SAFETY: the caller's promise.
        block = unsafe { allocate(size, device, stream, Tenure::Current) }?.0 as *mut c_void;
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
        let freed = slot(device).and_then(|slot| unsafe {
            let stream = slot.stream(stream, Tenure::WithBlock)?;
            on_its_device(address, |slot| slot.free(address, Free::On(&stream))).map(drop)
        });
        freed.inspect_err(|error| {
            if error.kind() != ErrorKind::DeviceLost {
                say(format_args!("cannot free {address}: {error}"));
            }
        })
    });
}

/// As `pageloom_malloc`, from a `pool` of `device`, at a multiple of `alignment`, which is 0 or a
/// power of two up to 1 GiB. `flags` is 0, `PAGELOOM_LASTING_STREAM` or
/// `PAGELOOM_TRANSIENT_STREAM`.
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
        let (ptr, tenure) = (unsafe { place(ptr, "ptr") }?, Tenure::of(flags)?);
        let alignment = if alignment == 0 { ALIGNMENT } else { alignment };
        // SAFETY: the caller's promise.
        let address = unsafe {
            match (pool, alignment) {
                (PAGELOOM_ALLOCATOR, ALIGNMENT) => allocate(size, device, stream, tenure),
                _ => slot(device)?.allocate(pool, size, alignment, stream, tenure),
            }
        };
        ptr.write(address?.0 as *mut c_void);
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
        // SAFETY: the caller's promise.
        let stream = unsafe { slot.stream(stream, Tenure::of(flags)?) }?;
        pool.fixed()?.allocate_raw_at(address, size, &stream)?;
        slot.recorder.iter().for_each(|recorder| recorder.allocated(Ok(address), size, &stream));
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
                _ => on_its_device(address, |slot| Ok((slot.free(address, how)?, slot.number)))?,
            };
            size.as_mut().into_iter().for_each(|size| *size = len);
            device.as_mut().into_iter().for_each(|device| *device = number);
        }
        Ok(())
    })
}

/// Says that a block is also used on `stream`, which is one of `device`. After the free, the block
/// is not reused until that stream has passed the point of the free. With `PAGELOOM_TRANSIENT_STREAM`,
/// `stream` is not looked at, and the block is not reused until `device` was synchronised.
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
        let stream = match (slot(device)?, Tenure::of(flags)?) {
            (slot, Tenure::Transient) => slot.unknown_stream()?,
            // SAFETY: the caller's promise.
            (slot, tenure) => unsafe { slot.stream(stream, tenure) }?,
        };
        on_its_device(Address(ptr as u64), |slot| slot.record_stream(Address(ptr as u64), &stream))
    })
}

#[derive(Clone, Copy)]
enum Free<'a> {
    InOrder,
    On(&'a Stream),
    Into(&'a Pool),
}

/// A block of the device's own allocator, or of this thread's tag.
///
/// # Safety
///
/// As for `Slot::stream`.
#[inline(always)]
unsafe fn allocate(
    len: usize,
    device: c_int,
    stream: *mut c_void,
    tenure: Tenure,
) -> Result<Address> {
    // SAFETY: the caller's promise.
    unsafe {
        let hit = || cache::allocate((device, stream as u64), tenure, len);
        match tags::current().is_none().then(hit) {
            Some(Some(address)) => Ok(address),
            _ => slot(device)?.allocate(PAGELOOM_ALLOCATOR, len, ALIGNMENT, stream, tenure),
        }
    }
}

/// Runs `action` on the device that has a block at `address`.
pub(crate) fn on_its_device<T>(
    address: Address,
    action: impl FnOnce(&'static Slot) -> Result<T>,
) -> Result<T> {
    let mut slots = open_slots();
    let first = slots.next().ok_or_else(|| Error::invalid("nothing has been allocated"))?;
    first.check()?;
    action(slots.next().and_then(|_| Slot::owner_of(address)).map_or(first, |(slot, _)| slot))
}

impl Slot {
    /// # Safety
    ///
    /// As for `stream`.
    #[inline(never)]
    unsafe fn allocate(
        &self,
        pool: pageloom_pool,
        len: usize,
        alignment: usize,
        handle: *mut c_void,
        tenure: Tenure,
    ) -> Result<Address> {
        let pool = (pool != PAGELOOM_ALLOCATOR).then(|| self.pool(pool)).transpose()?;
        // SAFETY: the caller's promise.
        let stream = &unsafe { self.stream(handle, tenure) }?;
        let tag = tags::current().map(|tag| tag.on(self));
        let result = match (&pool, &tag) {
            (None, None) => self.allocator.allocate_raw(len, alignment, stream),
            (None, Some(tag)) => tag.allocate_raw(len, alignment, stream),
            (Some(pool), _) if pool.fixed().is_ok() => {
                pool.resource.allocate_raw(len, alignment, stream)
            }
            (Some(pool), _) => pool.keep_awake(tag.as_ref()).and_then(|keeps_awake| {
                let block = Held::Block(pool.resource.allocate_aligned(len, alignment, stream)?);
                let shareable = pool.shareable().cloned();
                Ok(self.owned.add(Owned { keeps_awake, shareable, ..Owned::new(block, pool.id()) }))
            }),
        };
        match &self.recorder {
            Some(recorder) => recorder.allocated(result.as_ref().copied(), len, stream),
            None if pool.is_none() && tag.is_none() => {
                cache::put((self.number, handle as u64), stream, self.allocator.shortcut(stream));
            }
            None => {}
        }
        result
    }

    /// Returns the block's length.
    ///
    /// # Safety
    ///
    /// No work on the block is queued afterwards, but by the graphs of the pool that it goes into.
    unsafe fn free(&self, address: Address, how: Free<'_>) -> Result<usize> {
        match how {
            Free::InOrder => {}
            Free::On(stream) => self.record_stream(address, stream)?,
            Free::Into(pool) => _ = pool.keeper()?,
        }
        self.recorder.iter().for_each(|recorder| recorder.freeing(address));
        if let Some(owned) = self.owned.remove(address) {
            let len = owned.len();
            match how {
                Free::Into(pool) if pool.id() != owned.pool => {
                    pool.keeps_on.fetch_or(1 << self.number, Ordering::AcqRel);
                    self.allocator.drop_behind_all_work(owned, pool.keeper().ok());
                }
                _ if owned.waits_for_device => {
                    self.allocator.drop_behind_all_work(owned, None);
                    // During a capture the wait is refused, and a later one frees the block.
                    let _ = self.allocator.synchronize();
                }
                _ => drop(owned),
            }
            return Ok(len);
        }
        // SAFETY: the caller's promise. The allocator refuses what is not a raw block of its own.
        unsafe {
            match how {
                Free::Into(pool) => pool.keeper()?.free_raw(address),
                _ => self.allocator.free_raw(address),
            }
        }
    }

    fn record_stream(&self, address: Address, stream: &Stream) -> Result<()> {
        match self.owned.record_stream(address, stream) {
            Some(result) => result,
            None => self.allocator.record_stream_raw(address, stream),
        }?;
        self.recorder.iter().for_each(|recorder| recorder.used_on(address, stream));
        Ok(())
    }
}

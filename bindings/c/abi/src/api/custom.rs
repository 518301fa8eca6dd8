//! A pool over the application's own allocation functions.

use std::ffi::{c_int, c_void};

use pageloom::hal::{Bytes, MemoryKind};
use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Address, Device, Error, ErrorKind, FixedPool, Result, Stream};

use crate::api::forward::forward;
use crate::api::pools::{Extra, pageloom_pool};
use crate::api::status::{guard, pageloom_status, place};
use crate::state::devices::slot;
use crate::state::owned::set_chunk;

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
        let (pool, slot) = (unsafe { place(pool, "pool") }?, slot(device)?);
        let (allocate, deallocate) =
            allocate.zip(deallocate).ok_or_else(|| Error::invalid("a pool's function is null"))?;
        let (id, device, context) = (ResourceId::unique(), slot.device().clone(), context as usize);
        let upstream = Functions { id, device, allocate, deallocate, context };
        let fixed = FixedPool::over(upstream)?;
        pool.write(slot.add_pool(fixed.clone(), Extra::Custom(fixed)));
        Ok(())
    })
}

struct Functions {
    id: ResourceId,
    device: Device,
    allocate: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    deallocate: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
    context: usize,
}

// SAFETY: the application answers for the memory, whose alignment is checked. Only a pool sees this
// resource, and it frees a block on the stream that it was allocated on.
unsafe impl MemoryResource for Functions {
    fn id(&self) -> ResourceId {
        self.id
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream) -> Result<Address> {
        // SAFETY: the promise that came with the functions.
        let address = Address(unsafe { (self.allocate)(self.context as *mut c_void, len) } as u64);
        if address.0 == 0 {
            let message = format!("the pool's own function could not allocate {}", Bytes(len));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        if !address.0.is_multiple_of(alignment as u64) {
            // SAFETY: it was just allocated, and has no work.
            unsafe { self.deallocate_raw(address, len, alignment, stream) }?;
            let message =
                format!("the pool's own function gave {address}, no multiple of {alignment}");
            return Err(Error::invalid(message));
        }
        set_chunk(address, true);
        Ok(address)
    }

    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        _: usize,
        stream: &Stream,
    ) -> Result<()> {
        stream.synchronize()?;
        set_chunk(address, false);
        // SAFETY: the promise that came with the functions, and no work uses the memory.
        unsafe { (self.deallocate)(self.context as *mut c_void, address.0 as *mut c_void, len) };
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        Ok(())
    }
}

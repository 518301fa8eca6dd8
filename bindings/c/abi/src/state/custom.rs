//! The application's own allocation functions, as a pool's upstream.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Mutex;

use pageloom::hal::{Bytes, MemoryKind};
use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Address, Charge, Device, Error, ErrorKind, Result, Stream};

use super::device::DeviceState;
use super::devices::open_devices;
use super::process::lock;

pub(crate) struct Functions {
    pub id: ResourceId,
    pub state: &'static DeviceState,
    pub allocate: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    pub deallocate: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
    pub context: usize,
    /// Each chunk's charge against the allocator's cap, if the pool is under the cap.
    pub charges: Option<Mutex<HashMap<Address, Charge>>>,
}

impl Functions {
    fn call(&self, len: usize) -> Option<Address> {
        // SAFETY: the promise that came with the functions.
        let ptr = unsafe { (self.allocate)(self.context as *mut c_void, len) };
        (!ptr.is_null()).then_some(Address(ptr as u64))
    }

    /// Allocates a chunk. If the pool is under the cap, idle pages are released to make room.
    fn get(&self, len: usize) -> Result<Address> {
        let refusal = || {
            let message = format!("the pool's own function could not allocate {}", Bytes(len));
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let Some(charges) = &self.charges else { return self.call(len).ok_or_else(refusal) };
        let charge = self.state.allocator.charge(len)?;
        let address = match self.call(len) {
            None if self.state.trim()? > 0 => self.call(len),
            found => found,
        };
        let address = address.ok_or_else(refusal)?;
        // A chunk that is itself a Pageloom block already counts against the cap.
        if pageloom::owner_of(address).is_none() {
            lock(charges).insert(address, charge);
        }
        Ok(address)
    }
}

// SAFETY: the application vouches for the memory, and `allocate_raw` checks its alignment. Only a pool
// uses this resource, and a pool frees each chunk on the stream that it was allocated on.
unsafe impl MemoryResource for Functions {
    fn id(&self) -> ResourceId {
        self.id
    }

    fn device(&self) -> &Device {
        self.state.device()
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream) -> Result<Address> {
        let address = self.get(len)?;
        if !address.0.is_multiple_of(alignment as u64) {
            // SAFETY: it was just allocated, and has no work.
            unsafe { self.deallocate_raw(address, len, alignment, stream) }?;
            let message = format!(
                "the pool's own function returned {address}, which is not a multiple of {alignment}"
            );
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
        // Remove the charge first: once the chunk is freed, another chunk can get its address.
        let charge = self.charges.as_ref().and_then(|charges| lock(charges).remove(&address));
        // SAFETY: the promise that came with the functions, and no work uses the memory.
        unsafe { (self.deallocate)(self.context as *mut c_void, address.0 as *mut c_void, len) };
        drop(charge);
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        Ok(())
    }
}

/// Sets whether the entry at `address`, on whichever device, is a custom pool's chunk.
fn set_chunk(address: Address, is_chunk: bool) {
    for state in open_devices() {
        state.owned.with(address, |owned| owned.is_chunk = is_chunk);
    }
}

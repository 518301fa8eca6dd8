//! The application's own allocation functions, as a pool's upstream.

use std::ffi::c_void;

use pageloom::hal::{Bytes, MemoryKind};
use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Address, Device, Error, ErrorKind, Result, Stream};

use super::devices::open_devices;

pub(crate) struct Functions {
    pub id: ResourceId,
    pub device: Device,
    pub allocate: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    pub deallocate: unsafe extern "C" fn(*mut c_void, *mut c_void, usize),
    pub context: usize,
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

/// Sets whether the entry at `address`, on whichever device, is a custom pool's chunk.
fn set_chunk(address: Address, is_chunk: bool) {
    open_devices()
        .for_each(|state| _ = state.owned.with(address, |owned| owned.is_chunk = is_chunk));
}

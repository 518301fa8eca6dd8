//! The driver's ordinary allocations.

use std::ffi::c_void;
use std::ptr;

use pageloom_hal::{Address, Error, ErrorKind, MemoryKind, PlainBackend, Result};

use super::CudaBackend;
use super::context::beside_captures;
use super::error::cu;

/// `CU_MEMHOSTALLOC_PORTABLE`: pinned for every context.
const PORTABLE: u32 = 1;
/// `CU_MEM_ATTACH_GLOBAL`: any stream may use it.
const ANY_STREAM: u32 = 1;

// SAFETY: each method is the driver's own call. A 64-bit process has unified addresses, so pinned
// memory has one address for the host and the device.
unsafe impl PlainBackend for CudaBackend {
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        let (mut address, mut pointer) = (0, ptr::null_mut());
        // SAFETY: the driver writes one address.
        let allocate = || unsafe {
            match kind {
                MemoryKind::Device => cu!(cuMemAlloc_v2(&mut address, size)),
                MemoryKind::Host => cu!(cuMemHostAlloc(&mut pointer, size, PORTABLE)),
                MemoryKind::Shared => cu!(cuMemAllocManaged(&mut address, size, ANY_STREAM)),
                _ => Err(Error::new(ErrorKind::Unsupported, format!("CUDA has no {kind}"))),
            }
        };
        self.in_context(device, || beside_captures(allocate))?;
        Ok(Address(address | pointer.expose_provenance() as u64))
    }

    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        // SAFETY: the caller passes a live allocation of that kind.
        let free = || unsafe {
            match kind {
                MemoryKind::Host => cu!(cuMemFreeHost(address.0 as *mut c_void)),
                _ => cu!(cuMemFree_v2(address.0)),
            }
        };
        self.in_context(device, || beside_captures(free))
    }
}

//! The runtime's ordinary allocations.

use pageloom_hal::{Address, Error, ErrorKind, MemoryKind, PlainBackend, Result};

use super::error::hip;
use super::{HipBackend, beside_captures};
use crate::call::made;

/// `hipHostMallocPortable`: pinned for every device.
const PORTABLE: u32 = 1;
/// `hipMemAttachGlobal`: any stream may use it.
const ANY_STREAM: u32 = 1;

// SAFETY: each method is the runtime's own call. Pinned memory has one address for the host and the device.
unsafe impl PlainBackend for HipBackend {
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        let allocate = || {
            // SAFETY: the runtime writes one address.
            made(|out| unsafe {
                match kind {
                    MemoryKind::Device => hip!(hipMalloc(out, size)),
                    MemoryKind::Host => hip!(hipHostMalloc(out, size, PORTABLE)),
                    MemoryKind::Shared => hip!(hipMallocManaged(out, size, ANY_STREAM)),
                    _ => Err(Error::new(ErrorKind::Unsupported, format!("HIP has no {kind}"))),
                }
            })
        };
        let start = self.on_device(device, || beside_captures(allocate))?;
        Ok(Address(start.expose_provenance() as u64))
    }

    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        // SAFETY: the caller passes a live allocation of that kind.
        let free = || unsafe {
            match kind {
                MemoryKind::Host => hip!(hipHostFree(address.0 as _)),
                _ => hip!(hipFree(address.0 as _)),
            }
        };
        self.on_device(device, || beside_captures(free))
    }
}

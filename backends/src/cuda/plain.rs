//! The driver's ordinary allocations.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pageloom_hal::{Address, Error, ErrorKind, MemoryKind, PerProcess, PlainBackend, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::CudaBackend;
use super::context::beside_captures;
use super::error::cu;

/// `CU_MEMHOSTALLOC_PORTABLE` and `CU_MEMHOSTREGISTER_PORTABLE`: pinned for every context.
const PORTABLE: u32 = 1;
/// `CU_MEM_ATTACH_GLOBAL`: any stream may use it.
const ANY_STREAM: u32 = 1;

/// The size of each mapping that `allocate_for_copies` has registered, by its address.
fn registered() -> MutexGuard<'static, HashMap<Address, usize>> {
    static REGISTERED: PerProcess<Mutex<HashMap<Address, usize>>> = PerProcess::new();
    REGISTERED.get().lock().unwrap_or_else(PoisonError::into_inner)
}

impl CudaBackend {
    /// Maps huge pages, touches them and registers them. That is several times faster than `cuMemHostAlloc`, and
    /// threads can touch their pages side by side.
    fn register_huge_pages(&self, device: u32, size: usize) -> Option<Address> {
        // SAFETY: the mapping is new, and each call and each write stays within it.
        unsafe {
            let start = mm::mmap_anonymous(
                ptr::null_mut(),
                size,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            )
            .ok()?;
            // Small pages work too.
            let _ = mm::madvise(start, size, Advice::LinuxHugepage);
            // A fork would otherwise copy the pinned pages.
            if mm::madvise(start, size, Advice::LinuxDontFork).is_ok() {
                for offset in (0..size).step_by(4096) {
                    start.cast::<u8>().add(offset).write_volatile(0);
                }
                let register = || cu!(cuMemHostRegister_v2(start, size, PORTABLE));
                if self.in_context(device, || beside_captures(register)).is_ok() {
                    let address = Address(start.expose_provenance() as u64);
                    registered().insert(address, size);
                    return Some(address);
                }
            }
            let _ = mm::munmap(start, size);
        }
        None
    }
}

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

    unsafe fn allocate_for_copies(&self, device: u32, size: usize) -> Result<Address> {
        match self.register_huge_pages(device, size) {
            Some(address) => Ok(address),
            // SAFETY: the caller's promise. Some platforms cannot register memory.
            None => unsafe { self.allocate(device, MemoryKind::Host, size) },
        }
    }

    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        let size = if kind == MemoryKind::Host { registered().remove(&address) } else { None };
        if let Some(size) = size {
            let start = ptr::with_exposed_provenance_mut(address.0 as usize);
            // SAFETY: it is a registered mapping of that size, which the caller no longer uses.
            unsafe {
                self.in_context(device, || beside_captures(|| cu!(cuMemHostUnregister(start))))?;
                let _ = mm::munmap(start, size);
            }
            return Ok(());
        }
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

//! Virtual memory and plain allocations.

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Mutex;

use pageloom_hal::{
    Access, Address, Error, ErrorKind, Granularity, MemoryHandle, MemoryKind, MemoryOptions,
    PlainBackend, Result, VirtualMemoryBackend,
};

use super::{Intel, Runtime, lock};

/// For each mapping, by its device and address, every accessor that has more than no access.
///
/// It serves the devices that have no `Runtime::access_calls`. Intel's driver keeps one value for a
/// whole reservation, changes it by an unmap and a map whose failure it hides, and enforces none on
/// Linux. So every mapping is readable and writable, and `enforced_read_only` reads false.
#[derive(Default)]
pub(super) struct AccessTable(Mutex<HashMap<(u32, Address), HashMap<u32, Access>>>);

/// What [`PlainBackend::allocate`] promises.
const PLAIN_ALIGNMENT: u32 = 256;

/// The caller's size is valid, so a size that the driver refuses is one that is too large.
fn as_too_large(error: Error, kind: ErrorKind, meaning: &str) -> Error {
    match (error.kind(), error.call(), error.code()) {
        (ErrorKind::OutOfMemory | ErrorKind::InvalidArgument, Some(call), Some(code)) => {
            Error::driver(kind, call, code, meaning)
        }
        _ => error,
    }
}

impl<R: Runtime> Intel<R> {
    /// # Safety
    ///
    /// As for `Driver::set_resident`.
    unsafe fn set_resident(
        &self,
        user: u32,
        address: Address,
        size: usize,
        is_resident: bool,
    ) -> Result<()> {
        match self.runtime(user)?.intels_driver(user)? {
            // SAFETY: the caller's promise.
            Some(driver) => unsafe { driver.set_resident(address, size, is_resident) },
            None => Ok(()),
        }
    }
}

// SAFETY: each method is the driver's own call. The contract rules out the misuses that the driver
// would accept in silence.
unsafe impl<R: Runtime> VirtualMemoryBackend for Intel<R> {
    fn granularity(&self, device: u32, size: usize) -> Result<Granularity> {
        // The driver refuses to answer for no bytes.
        let page = self.runtime(device)?.page_size(device, size.max(1))?;
        Ok(Granularity { minimum: page, recommended: page })
    }

    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        // With 57-bit addresses, a power of two from 8 GiB up is its own page size. The reservation is
        // aligned for the largest piece of memory that fits into it.
        let (runtime, largest_piece) = (self.runtime(device)?, 1 << size.ilog2());
        let alignment = self.granularity(device, largest_piece)?.recommended;
        let reserve = |size| {
            let reserved = runtime.reserve(device, size);
            reserved
                .map_err(|it| as_too_large(it, ErrorKind::OutOfAddressSpace, "out of addresses"))
        };
        // SAFETY: this is the range that was just reserved.
        let free = |address, size| unsafe { runtime.free(device, address, size) };
        self.0.padded.reserve(device, size, alignment, reserve, free)
    }

    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        let runtime = self.runtime(device)?;
        // SAFETY: the caller passes one whole, empty reservation, and this is the driver's range of it.
        let free = |address, size| unsafe { runtime.free(device, address, size) };
        self.0.padded.free(device, address, size, free)
    }

    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        self.runtime(device)?.create(device, size, options)
    }

    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        // SAFETY: the caller passes a live handle that is mapped nowhere.
        unsafe { self.runtime(device)?.release(device, memory) }
    }

    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        let runtime = self.runtime(device)?;
        let gives_access = runtime.access_calls(device)?.is_none();
        // SAFETY: the caller passes a vacant range, and a live handle of that size.
        unsafe { runtime.map(device, address, size, memory) }.inspect_err(|_| {
            // A driver lists a mapping before it makes it accessible, and keeps it if that fails.
            if gives_access {
                // SAFETY: the range was vacant, so whatever is in it now is this call's.
                let _ = unsafe { runtime.unmap(device, address, size) };
            }
        })
    }

    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        let runtime = self.runtime(device)?;
        let granted = lock(&self.0.access.0).get(&(device, address)).cloned().unwrap_or_default();
        let peers = granted.into_keys().filter(|&accessor| accessor != device);
        // On the i915 kernel driver, each map lists the memory as resident and no unmap takes it off that
        // list. A launch would read the entries of a page that has moved, even after its release.
        let mut evicted = Vec::new();
        let evict_and_unmap = || {
            for user in peers.chain([device]) {
                // SAFETY: the caller passes one whole mapping that no work touches.
                unsafe { self.set_resident(user, address, size, false) }?;
                evicted.push(user);
            }
            // SAFETY: as above.
            unsafe { runtime.unmap(device, address, size) }
        };
        if let Err(error) = evict_and_unmap() {
            for user in evicted {
                // SAFETY: the mapping still stands. The caller has the first error to report.
                let _ = unsafe { self.set_resident(user, address, size, true) };
            }
            return Err(error);
        }
        lock(&self.0.access.0).remove(&(device, address));
        Ok(())
    }

    unsafe fn set_access(
        &self,
        device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        let runtime = self.runtime(device.max(accessor))?;
        if let Some(calls) = runtime.access_calls(device)? {
            // SAFETY: the caller passes one whole mapping. The device has no peer to be `accessor`.
            return unsafe { calls.set(device, address, size, access) };
        }
        let mut table = lock(&self.0.access.0);
        let (granted, lent) = (table.entry((device, address)).or_default(), access != Access::None);
        if accessor != device && granted.contains_key(&accessor) != lent {
            // SAFETY: the caller passes one whole mapping, and a peer with no work on it.
            unsafe { self.set_resident(accessor, address, size, lent) }?;
        }
        match lent {
            true => granted.insert(accessor, access),
            false => granted.remove(&accessor),
        };
        Ok(())
    }

    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        if let Some(calls) = self.runtime(device)?.access_calls(device)? {
            // SAFETY: the caller passes a mapping. The device has no peer to be `accessor`.
            return unsafe { calls.get(device, address) };
        }
        let table = lock(&self.0.access.0);
        let access = table.get(&(device, address)).and_then(|granted| granted.get(&accessor));
        Ok(access.copied().unwrap_or(Access::None))
    }

    unsafe fn check_pointer_query(&self, device: u32, address: Address) -> Result<()> {
        match self.runtime(device)?.intels_driver(device)? {
            Some(driver) => driver.check_pointer_query(address),
            None => Ok(()),
        }
    }

    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        // SAFETY: the caller passes a live, exportable handle.
        unsafe { self.runtime(device)?.export(device, memory) }
    }

    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle> {
        // SAFETY: the caller passes an export of that size.
        unsafe { self.runtime(device)?.import(device, descriptor, size) }
    }
}

// SAFETY: each method is the driver's own call, and its host and shared memory have one address
// for the host and the device.
unsafe impl<R: Runtime> PlainBackend for Intel<R> {
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        let allocated = self.runtime(device)?.allocate(device, kind, size, PLAIN_ALIGNMENT);
        allocated.map_err(|error| {
            as_too_large(error, ErrorKind::OutOfMemory, "out of memory, or too much in one piece")
        })
    }

    unsafe fn deallocate(&self, device: u32, _kind: MemoryKind, address: Address) -> Result<()> {
        // SAFETY: the caller passes a live allocation that no work touches.
        unsafe { self.runtime(device)?.deallocate(device, address) }
    }
}

//! The calls for virtual memory and for plain allocations.

use std::os::fd::{BorrowedFd, OwnedFd};

use pageloom_hal::{
    Access, Address, Granularity, MemoryHandle, MemoryKind, MemoryOptions, PlainBackend, Result,
    VirtualMemoryBackend,
};

use super::HostBackend;

// SAFETY: the kernel chooses each reservation's addresses, and each piece of memory is a range of
// the page file that no other has.
unsafe impl VirtualMemoryBackend for HostBackend {
    fn granularity(&self, device: u32, _size: usize) -> Result<Granularity> {
        let bytes = self.0.settings.granularity;
        self.check_device(device).map(|()| Granularity { minimum: bytes, recommended: bytes })
    }

    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        self.state(device)?.pages.reserve(size)
    }

    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        self.state(device)?.pages.free(address, size)
    }

    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        self.state(device)?.pages.create(device, size, options)
    }

    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        self.state(device)?.pages.release(memory)
    }

    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        self.state(device)?.pages.map(address, size, memory)
    }

    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller is done with the range.
        unsafe { self.state(device)?.pages.unmap(address, size) }
    }

    unsafe fn set_access(
        &self,
        device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        self.check_device(accessor)?;
        // SAFETY: the caller needs no more access than it asks for.
        unsafe { self.state(device)?.pages.set_access(address, size, accessor, access) }
    }

    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        self.check_device(accessor)?;
        self.state(device)?.pages.access(address, accessor)
    }

    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        self.state(device)?.pages.export(memory)
    }

    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle> {
        self.state(device)?.pages.import(descriptor, size)
    }
}

// SAFETY: each allocation is an anonymous mapping of its own.
unsafe impl PlainBackend for HostBackend {
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        self.state(device)?.pages.allocate(device, kind, size)
    }

    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        // SAFETY: the caller is done with the allocation.
        unsafe { self.state(device)?.pages.deallocate(kind, address) }
    }
}

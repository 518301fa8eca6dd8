//! The system calls: one sparse memory file for all pages, and `mmap` for their addresses.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;

use pageloom_hal::{Access, Address, Descriptor, Error, ErrorKind, Result};
use rustix::fs::{
    FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, fcntl_get_seals, fstat,
    ftruncate, memfd_create,
};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

/// Turns an error number into an error, which is of `kind` if it says that something ran out.
fn failed(call: &'static str, kind: ErrorKind) -> impl Fn(Errno) -> Error {
    move |errno| {
        let ran_out = [Errno::NOMEM, Errno::NOSPC, Errno::FBIG].contains(&errno);
        Error::driver(
            if ran_out { kind } else { ErrorKind::Other },
            call,
            errno.raw_os_error().into(),
            errno,
        )
    }
}

fn pointer(address: Address) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address.0 as usize)
}

const VACANT: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// One file serves all pages but the exportable ones, since a descriptor each would soon pass the process's limit.
/// Offsets are never reused: 63 bits of them do not run out.
pub(super) struct PageFile {
    file: Descriptor,
    len: u64,
}

impl PageFile {
    pub(super) fn new() -> Result<Self> {
        let file = Descriptor::open(|| {
            memfd_create("pageloom", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
                .map_err(failed("memfd_create", ErrorKind::OutOfMemory))
        })?;
        Ok(Self { file, len: 0 })
    }

    /// A file for one piece of memory. Its size is sealed, so no process can cut another's pages off.
    pub(super) fn sealed(size: usize) -> Result<Self> {
        let mut sealed = Self::new()?;
        sealed.append(size)?;
        fcntl_add_seals(&sealed.file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(failed("fcntl", ErrorKind::Other))?;
        Ok(sealed)
    }

    pub(super) fn import(descriptor: BorrowedFd<'_>, size: usize) -> Result<Self> {
        let sealed =
            fcntl_get_seals(descriptor).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !fstat(descriptor).is_ok_and(|file| file.st_size as usize == size) {
            return Err(Error::invalid(format!(
                "the descriptor is not exported memory of {size} bytes"
            )));
        }
        let copy = || fcntl_dupfd_cloexec(descriptor, 0).map_err(failed("fcntl", ErrorKind::Other));
        let file = Descriptor::open(copy)?;
        Ok(Self { file, len: size as u64 })
    }

    pub(super) fn export(&self) -> Result<OwnedFd> {
        fcntl_dupfd_cloexec(&self.file, 0).map_err(failed("fcntl", ErrorKind::Other))
    }

    /// Adds `size` bytes, which cost no RAM until they are touched, and returns their offset.
    pub(super) fn append(&mut self, size: usize) -> Result<u64> {
        let (offset, len) = (self.len, self.len.saturating_add(size as u64));
        ftruncate(&self.file, len).map_err(failed("ftruncate", ErrorKind::OutOfMemory))?;
        self.len = len;
        Ok(offset)
    }

    /// Gives the RAM of a range back.
    pub(super) fn discard(&self, offset: u64, size: usize) -> Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, punch, offset, size as u64)
            .map_err(failed("fallocate", ErrorKind::Other))
    }

    /// Maps a range of the file, without access.
    ///
    /// # Safety
    ///
    /// The addresses are a vacant part of a reservation.
    pub(super) unsafe fn map(&self, address: Address, size: usize, offset: u64) -> Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the fixed mapping replaces only vacant addresses of our own.
        let mapped = unsafe {
            mm::mmap(pointer(address), size, ProtFlags::empty(), flags, &self.file, offset)
        };
        mapped.map(drop).map_err(failed("mmap", ErrorKind::OutOfMemory))
    }
}

/// Reserves inaccessible addresses. `mmap` cannot align, so we take more and cut the ends off.
pub(super) fn reserve(size: usize, alignment: usize) -> Result<Address> {
    let padded = size.saturating_add(alignment);
    // SAFETY: the kernel chooses the addresses, so nothing is replaced.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), VACANT) }
        // Valgrind calls a size invalid that it has no room for.
        .map_err(|errno| if errno == Errno::INVAL { Errno::NOMEM } else { errno })
        .map_err(failed("mmap", ErrorKind::OutOfAddressSpace))?;
    let start = Address(start.expose_provenance() as u64);
    let head = (start.0.next_multiple_of(alignment as u64) - start.0) as usize;
    for (end, len) in [(start, head), (start + head + size, alignment - head)] {
        if len > 0 {
            // SAFETY: both ends are part of what was just mapped. One that stays costs nothing.
            let _ = unsafe { free(end, len) };
        }
    }
    Ok(start + head)
}

/// Ordinary memory, which costs no RAM until it is touched.
pub(super) fn allocate(size: usize) -> Result<Address> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the addresses, so nothing is replaced.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, VACANT) };
    Ok(Address(start.map_err(failed("mmap", ErrorKind::OutOfMemory))?.expose_provenance() as u64))
}

/// # Safety
///
/// The range is our own, and nothing uses it.
pub(super) unsafe fn free(address: Address, size: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { mm::munmap(pointer(address), size) }.map_err(failed("munmap", ErrorKind::Other))
}

/// Makes a mapped range vacant. `munmap` would give up its addresses too.
///
/// # Safety
///
/// The range is part of a reservation, and nothing uses it.
pub(super) unsafe fn unmap(address: Address, size: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    let vacated = unsafe {
        mm::mmap_anonymous(pointer(address), size, ProtFlags::empty(), VACANT | MapFlags::FIXED)
    };
    vacated.map(drop).map_err(failed("mmap", ErrorKind::Other))
}

/// # Safety
///
/// The range is a mapping of the page file, and nothing needs more than `access` to it.
pub(super) unsafe fn protect(address: Address, size: usize, access: Access) -> Result<()> {
    let flags = match access {
        Access::None => MprotectFlags::empty(),
        Access::Read => MprotectFlags::READ,
        Access::ReadWrite => MprotectFlags::READ | MprotectFlags::WRITE,
    };
    // SAFETY: the caller's promise.
    unsafe { mm::mprotect(pointer(address), size, flags) }
        .map_err(failed("mprotect", ErrorKind::OutOfMemory))
}

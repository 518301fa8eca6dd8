//! The virtual memory calls.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::PoisonError;

use pageloom_hal::{
    Access, Address, Error, ErrorKind, Granularity, Location, MemoryHandle, MemoryOptions, Result,
    VirtualMemoryBackend,
};
use pageloom_hip_sys::*;

use super::HipBackend;
use super::error::{has_code, hip};
use crate::call::made;

/// The runtime reports 4 KiB, but the GPU's address translation is slow on pages under this size.
const LEAST_GRANULARITY: usize = 2 << 20;

fn on_the_gpu(device: u32) -> hipMemLocation {
    hipMemLocation { type_: hipMemLocationTypeDevice, id: device as i32 }
}

fn properties(device: u32, options: MemoryOptions) -> hipMemAllocationProp {
    let location = match options.location {
        Location::Host => hipMemLocation { type_: hipMemLocationTypeHost, id: 0 },
        _ => on_the_gpu(device),
    };
    let mut properties =
        hipMemAllocationProp { type_: hipMemAllocationTypePinned, location, ..Default::default() };
    if options.exportable || options.registrable {
        properties.__bindgen_anon_1.requestedHandleType = hipMemHandleTypePosixFileDescriptor;
    }
    properties
}

fn grant(accessor: u32, access: Access) -> hipMemAccessDesc {
    let flags = match access {
        Access::None => hipMemAccessFlagsProtNone,
        Access::Read => hipMemAccessFlagsProtRead,
        Access::ReadWrite => hipMemAccessFlagsProtReadWrite,
    };
    hipMemAccessDesc { location: on_the_gpu(accessor), flags }
}

/// Gives a failure with one of `codes` another kind and meaning.
fn reword(error: Error, codes: &[hipError_t], kind: ErrorKind, meaning: &str) -> Error {
    match (error.call(), codes.iter().find(|&&code| has_code(&error, code))) {
        (Some(call), Some(code)) => Error::driver(kind, call, code.0.into(), meaning),
        _ => error,
    }
}

fn descriptor_error(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Other, format!("cannot keep the memory's descriptor: {error}"))
}

// SAFETY: each method is the runtime's own call, whose rules the trait's contract includes.
unsafe impl VirtualMemoryBackend for HipBackend {
    fn granularity(&self, device: u32, _size: usize) -> Result<Granularity> {
        self.ordinal(device)?;
        let (properties, mut bytes) = (properties(device, MemoryOptions::default()), 0);
        let kind = hipMemAllocationGranularityRecommended;
        // SAFETY: the runtime reads the properties, and writes one size.
        unsafe { hip!(hipMemGetAllocationGranularity(&mut bytes, &properties, kind)) }?;
        let page = bytes.max(LEAST_GRANULARITY);
        Ok(Granularity { minimum: page, recommended: page })
    }

    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        let alignment = self.granularity(device, size)?.recommended;
        let reserve = |size| {
            // SAFETY: the runtime chooses the addresses, and writes the first.
            let start = made(|out| unsafe {
                hip!(hipMemAddressReserve(out, size, alignment, null_mut(), 0))
            });
            // The size is whole, so an invalid value is one that is too large.
            let codes = [hipErrorOutOfMemory, hipErrorInvalidValue];
            let too_many =
                |error| reword(error, &codes, ErrorKind::OutOfAddressSpace, "out of addresses");
            Ok(Address(start.map_err(too_many)? as u64))
        };
        // SAFETY: this is the range that was just reserved.
        let free = |start: Address, size| unsafe { hip!(hipMemAddressFree(start.0 as _, size)) };
        // Older runtimes ignore the alignment.
        self.on_device(device, || self.0.padded.reserve(device, size, alignment, reserve, free))
    }

    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes one whole, empty reservation, and this is the runtime's range of it.
        let free = |start: Address, size| unsafe { hip!(hipMemAddressFree(start.0 as _, size)) };
        self.on_device(device, || self.0.padded.free(device, address, size, free))
    }

    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        let properties = properties(device, options);
        // SAFETY: the runtime reads the properties, and writes one handle.
        let create = || made(|out| unsafe { hip!(hipMemCreate(out, size, &properties, 0)) });
        Ok(MemoryHandle(self.on_device(device, create)? as u64))
    }

    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        // Locked throughout: as soon as the memory is gone, another thread can get its handle.
        let mut imported = self.0.imported.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller passes a live handle.
        self.on_device(device, || unsafe { hip!(hipMemRelease(memory.0 as _)) })?;
        imported.remove(&memory);
        Ok(())
    }

    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        // SAFETY: the caller passes a vacant range, and a live handle of that size.
        self.on_device(device, || unsafe {
            hip!(hipMemMap(address.0 as _, size, 0, memory.0 as _, 0))
        })
    }

    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes one whole mapping that no work touches.
        self.on_device(device, || unsafe { hip!(hipMemUnmap(address.0 as _, size)) })
    }

    unsafe fn set_access(
        &self,
        device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        let grant = grant(accessor, access);
        // SAFETY: the caller passes one whole mapping, and the runtime reads one description.
        let set = || unsafe { hip!(hipMemSetAccess(address.0 as _, size, &grant, 1)) };
        // This call installs the translation, and has one code for every failure of that.
        let unclear = |error| {
            reword(
                error,
                &[hipErrorInvalidValue],
                ErrorKind::Other,
                "the runtime could not map the page",
            )
        };
        self.on_device(device, set).map_err(unclear)
    }

    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        let (location, mut flags) = (on_the_gpu(accessor), 0);
        // SAFETY: the runtime reads the location, and writes one number.
        self.on_device(device, || unsafe {
            hip!(hipMemGetAccess(&mut flags, &location, address.0 as _))
        })?;
        Ok(match flags & 3 {
            3 => Access::ReadWrite,
            1 => Access::Read,
            _ => Access::None,
        })
    }

    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        let (mut number, kind) = (-1i32, hipMemHandleTypePosixFileDescriptor);
        // SAFETY: the caller passes an exportable handle. The runtime writes one new descriptor, which is
        // the caller's to close.
        let descriptor = self.on_device(device, || unsafe {
            hip!(hipMemExportToShareableHandle((&raw mut number).cast(), memory.0 as _, kind, 0))?;
            Ok(OwnedFd::from_raw_fd(number))
        })?;
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)
            .map_err(descriptor_error)?;
        Ok(descriptor)
    }

    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        _size: usize,
    ) -> Result<MemoryHandle> {
        let own = descriptor.try_clone_to_owned().map_err(descriptor_error)?;
        let (number, kind) = (own.as_raw_fd() as _, hipMemHandleTypePosixFileDescriptor);
        // SAFETY: from 7.1 the runtime takes the descriptor in place of a pointer. It writes one handle.
        let import =
            || made(|out| unsafe { hip!(hipMemImportFromShareableHandle(out, number, kind)) });
        let memory = MemoryHandle(self.on_device(device, import)? as u64);
        self.0.imported.lock().unwrap_or_else(PoisonError::into_inner).insert(memory, own);
        Ok(memory)
    }
}

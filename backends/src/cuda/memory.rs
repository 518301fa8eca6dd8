//! The virtual memory calls. Those that are known to need no current context go without.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags as GranularityKind,
    CUmemAllocationProp, CUmemAllocationType, CUmemLocation,
};
use pageloom_hal::{
    Access, Address, Error, ErrorKind, Granularity, Location, MemoryHandle, MemoryOptions, Result,
    VirtualMemoryBackend,
};

use super::CudaBackend;
use super::context::beside_captures;
use super::error::{INVALID_VALUE, OUT_OF_MEMORY, cu};
use crate::trial::{Trial, is_inconclusive};

/// `CU_MEM_LOCATION_TYPE_DEVICE`, `_HOST` and `_HOST_NUMA`.
const ON_DEVICE: i32 = 1;
const ON_HOST: i32 = 2;
const ON_HOST_NODE: i32 = 3;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const DESCRIPTOR: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_FABRIC`, for NVLink between nodes. Bindings before 12.3 have no name for it.
const FABRIC: u32 = 8;

/// `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED`.
const HAS_RDMA: u32 = 110;
/// `CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED`.
const HAS_FABRIC: u32 = 128;
/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`.
const NEAREST_NODE: u32 = 134;

/// The fields of `CUmemLocation` differ between versions of the bindings. Its layout does not.
fn location(kind: i32, id: u32) -> CUmemLocation {
    // SAFETY: it is a kind and an id, four bytes each, and `transmute` checks the size. The caller
    // passes a kind that the bindings' enum has.
    unsafe { std::mem::transmute([kind, id as i32]) }
}

/// `CUmemAllocationProp`, with plain numbers: bindings before 12.2 have no name for host pages.
#[derive(Clone, Copy)]
#[repr(C)]
struct Properties {
    kind: CUmemAllocationType,
    handle_types: u32,
    location: [i32; 2],
    win32_metadata: usize,
    compression: u8,
    /// `gpuDirectRDMACapable`, without which no network card can reach the memory.
    rdma_capable: u8,
    rest: [u8; 6],
}

const _: () = assert!(size_of::<Properties>() == size_of::<CUmemAllocationProp>());

impl Properties {
    fn new(backend: &CudaBackend, device: u32, options: MemoryOptions) -> Self {
        let location = match options.location {
            // A system without NUMA answers -1, which `cuMemCreate` refuses, and a driver before
            // 12.2 knows neither the attribute nor host pages.
            Location::Host => {
                [ON_HOST_NODE, backend.attribute(device, NEAREST_NODE).unwrap_or(0).max(0)]
            }
            _ => [ON_DEVICE, device as i32],
        };
        let is_shared = options.exportable || options.registrable;
        Self {
            kind: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: if is_shared { DESCRIPTOR } else { 0 },
            location,
            win32_metadata: 0,
            compression: 0,
            rdma_capable: 0,
            rest: [0; 6],
        }
    }

    fn create(&self, size: usize) -> Result<MemoryHandle> {
        let mut handle = 0;
        // SAFETY: the driver reads the properties, and writes one handle.
        unsafe { cu!(cuMemCreate(&mut handle, size, self.as_ptr(), 0)) }?;
        Ok(MemoryHandle(handle))
    }

    fn as_ptr(&self) -> *const CUmemAllocationProp {
        std::ptr::from_ref(self).cast()
    }
}

impl CudaBackend {
    /// A driver that does not know an attribute lacks the feature.
    fn claims(&self, device: u32, attribute: u32) -> bool {
        self.attribute(device, attribute).is_ok_and(|value| value != 0)
    }

    /// Whether the device's pages can have the flag for GPUDirect RDMA. Before release 615, WSL's driver
    /// claims that they can, and then refuses access to them.
    fn has_rdma(&self, device: u32) -> Result<bool> {
        let known = &self.slot(device)?.rdma_works;
        if let Some(&works) = known.get() {
            return Ok(works);
        }
        if !self.claims(device, HAS_RDMA) {
            return Ok(false);
        }
        let works = match self.try_a_page(device, true) {
            Err(error) if is_inconclusive(&error) => return Err(error),
            Err(_) => self.try_a_page(device, false).map(|()| false)?,
            Ok(()) => true,
        };
        Ok(*known.get_or_init(|| works))
    }

    fn try_a_page(&self, device: u32, with_rdma: bool) -> Result<()> {
        let size = self.granularity(device, 1)?.recommended;
        let usual = Properties::new(self, device, MemoryOptions::default());
        // SAFETY: the size is whole, and the new memory fills the reservation.
        unsafe {
            let mut trial = Trial::new(self, device, size)?;
            trial
                .add(Properties { rdma_capable: with_rdma.into(), ..usual }.create(size)?, size)?;
            trial.grant_access()
        }
    }
}

// SAFETY: each method is the driver's own call, whose rules the trait's contract includes.
unsafe impl VirtualMemoryBackend for CudaBackend {
    fn granularity(&self, device: u32, _size: usize) -> Result<Granularity> {
        self.slot(device)?;
        let properties = Properties::new(self, device, MemoryOptions::default());
        let ask = |kind| {
            let mut bytes = 0;
            // SAFETY: the driver reads the properties, and writes one size.
            unsafe { cu!(cuMemGetAllocationGranularity(&mut bytes, properties.as_ptr(), kind)) }
                .map(|()| bytes)
        };
        Ok(Granularity {
            minimum: ask(GranularityKind::CU_MEM_ALLOC_GRANULARITY_MINIMUM)?,
            recommended: ask(GranularityKind::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?,
        })
    }

    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        let (alignment, mut address) = (self.granularity(device, size)?.recommended, 0);
        // SAFETY: the driver writes one address.
        let reserve = || unsafe { cu!(cuMemAddressReserve(&mut address, size, alignment, 0, 0)) };
        match self.in_context(device, reserve) {
            Ok(()) => Ok(Address(address)),
            // The size is whole, so an invalid value is one that is too large.
            Err(error) => Err(match error.code() {
                Some(code @ (OUT_OF_MEMORY | INVALID_VALUE)) => Error::driver(
                    ErrorKind::OutOfAddressSpace,
                    "cuMemAddressReserve",
                    code,
                    "out of addresses",
                ),
                _ => error,
            }),
        }
    }

    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes one whole, empty reservation.
        self.in_context(device, || unsafe { cu!(cuMemAddressFree(address.0, size)) })
    }

    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        self.context(device)?;
        let mut properties = Properties::new(self, device, options);
        if options.location == Location::Host {
            // The nearest node can be full before the others, and a container may permit no node at all.
            let on_any_node = Properties { location: [ON_HOST, 0], ..properties };
            return properties
                .create(size)
                .or_else(|error| on_any_node.create(size).or(Err(error)));
        }
        properties.rdma_capable = self.has_rdma(device)?.into();
        if options.registrable && self.claims(device, HAS_FABRIC) {
            let handle_types = properties.handle_types | FABRIC;
            match (Properties { handle_types, ..properties }).create(size) {
                // A device claims fabric handles even where the process has no channel for them.
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                created => return created,
            }
        }
        properties.create(size)
    }

    unsafe fn release(&self, _device: u32, memory: MemoryHandle) -> Result<()> {
        // SAFETY: the caller passes a live handle.
        unsafe { cu!(cuMemRelease(memory.0)) }
    }

    unsafe fn map(
        &self,
        _device: u32,
        address: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        // SAFETY: the caller passes a vacant range, and a live handle of that size.
        unsafe { cu!(cuMemMap(address.0, size, 0, memory.0, 0)) }
    }

    unsafe fn unmap(&self, _device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes one whole mapping that no work touches.
        unsafe { cu!(cuMemUnmap(address.0, size)) }
    }

    unsafe fn set_access(
        &self,
        _device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        let flags = match access {
            Access::None => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE,
            Access::Read => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ,
            Access::ReadWrite => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let description = CUmemAccessDesc { location: location(ON_DEVICE, accessor), flags };
        // SAFETY: the caller passes one whole mapping, and the driver reads one description.
        unsafe { cu!(cuMemSetAccess(address.0, size, &description, 1)) }
    }

    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        let (location, mut flags) = (location(ON_DEVICE, accessor), 0);
        // SAFETY: the driver reads the location, and writes one number.
        self.in_context(device, || unsafe {
            cu!(cuMemGetAccess(&mut flags, &location, address.0))
        })?;
        Ok(match flags & 3 {
            3 => Access::ReadWrite,
            1 => Access::Read,
            _ => Access::None,
        })
    }

    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        let mut number = -1i32;
        // SAFETY: the caller passes an exportable handle. The driver writes one new descriptor,
        // which is the caller's to close.
        let export = || unsafe {
            cu!(cuMemExportToShareableHandle((&raw mut number).cast(), memory.0, DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(number))
        };
        let descriptor = self.in_context(device, || beside_captures(export))?;
        rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC).map_err(|errno| {
            Error::driver(ErrorKind::Other, "fcntl", errno.raw_os_error().into(), errno)
        })?;
        Ok(descriptor)
    }

    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        _size: usize,
    ) -> Result<MemoryHandle> {
        let (number, mut handle) = (descriptor.as_raw_fd() as *mut c_void, 0);
        // SAFETY: the driver takes the descriptor in place of a pointer, and writes one handle.
        let import =
            || unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR)) };
        self.in_context(device, || beside_captures(import))?;
        Ok(MemoryHandle(handle))
    }
}

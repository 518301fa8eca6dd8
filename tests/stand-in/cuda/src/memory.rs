//! Virtual memory. No call waits for work.
//!
//! Export and import need a current context here: the real driver does not promise otherwise.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{Access, Location, MemoryOptions};
use stand_in_core::{Answer, Code, Out, Quirk, misuse, put};

use crate::code::{self, INVALID_VALUE, NOT_PERMITTED, NOT_SUPPORTED, OUT_OF_MEMORY, require};
use crate::{Driver, GRANULARITY, enter};

/// `CU_MEM_LOCATION_TYPE_DEVICE`, `_HOST` and `_HOST_NUMA`.
const ON_DEVICE: c_int = 1;
const ON_HOST: c_int = 2;
const ON_HOST_NODE: c_int = 3;
/// `CU_MEM_ALLOCATION_TYPE_PINNED`.
const PINNED: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const DESCRIPTOR: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_FABRIC`.
const FABRIC: u32 = 8;
/// In `Memory::flags`, beside the handle types: it was made with `gpuDirectRDMACapable`.
pub const RDMA: u32 = 1 << 31;
/// `CUmemAccess_flags`.
const ACCESS_FLAGS: [(u32, Access); 3] =
    [(0, Access::None), (1, Access::Read), (3, Access::ReadWrite)];

/// `CUmemLocation`.
#[repr(C)]
struct Place {
    kind: c_int,
    id: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    place: Place,
    _win32_metadata: usize,
    _compression: u8,
    rdma_capable: u8,
    _rest: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    accessor: Place,
    flags: u32,
}

fn is_whole(size: usize) -> bool {
    size > 0 && size.is_multiple_of(GRANULARITY)
}

impl Driver {
    fn accessor(&self, place: &Place) -> Answer<u32> {
        require(place.kind == ON_DEVICE, INVALID_VALUE)?;
        self.device(place.id)
    }

    fn options(&self, properties: Option<&Properties>) -> Answer<(u32, MemoryOptions)> {
        self.require_virtual_memory()?;
        let properties = properties.filter(|it| it.kind == PINNED).ok_or(INVALID_VALUE)?;
        match (properties.handle_types & !DESCRIPTOR, self.quirk) {
            (0, _) | (FABRIC, Quirk::Fabric) => {}
            (FABRIC, Quirk::ForbiddenFabric) => return Err(NOT_PERMITTED),
            _ => return Err(NOT_SUPPORTED),
        }
        let has_rdma = self.quirk != Quirk::NoRdma && properties.place.kind == ON_DEVICE;
        require(properties.rdma_capable == 0 || has_rdma, INVALID_VALUE)?;
        let exportable = properties.handle_types & DESCRIPTOR != 0;
        let options = MemoryOptions::default().exportable(exportable);
        match properties.place.kind {
            ON_HOST => Ok((0, options.location(Location::Host))),
            // A node's memory is kept under the number of the GPU that is next to it.
            ON_HOST_NODE => {
                require(self.quirk != Quirk::FullNode, OUT_OF_MEMORY)?;
                require(self.quirk != Quirk::ForbiddenNode, INVALID_VALUE)?;
                require(properties.place.id == 0 || self.quirk == Quirk::Numa, INVALID_VALUE)?;
                let node = self.device(properties.place.id).or(Err(INVALID_VALUE))?;
                Ok((node, options.location(Location::Host)))
            }
            _ => Ok((self.accessor(&properties.place)?, options)),
        }
    }

    /// The mappings that an unmap or a set-access acts on. Holes pass in silence.
    fn mappings(&self, start: u64, size: usize) -> Answer<Vec<u64>> {
        let pages = &self.machine.pages;
        let range = pages.reserved(start, size).filter(|_| is_whole(size)).ok_or(INVALID_VALUE)?;
        let starts = pages.whole_mappings_in(range.clone()).ok_or(INVALID_VALUE)?;
        if pages.mappings_in(range).map(|mapping| mapping.memory.size).sum::<usize>() < size {
            misuse("an unmap or a set-access of addresses that are not mapped");
        }
        Ok(starts)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    out: Out<usize>,
    properties: Option<&Properties>,
    _kind: u32,
) -> Code {
    enter("cuMemGetAllocationGranularity", |driver| {
        driver.options(properties).map(|_| put(out, GRANULARITY))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    out: Out<u64>,
    size: usize,
    alignment: usize,
    _hint: u64,
    flags: u64,
) -> Code {
    enter("cuMemAddressReserve", |driver| {
        driver.require_virtual_memory()?;
        require(is_whole(size) && alignment.count_ones() <= 1 && flags == 0, INVALID_VALUE)?;
        put(out, driver.machine.pages.reserve(size, alignment.max(GRANULARITY)).map_err(code::of)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(start: u64, size: usize) -> Code {
    enter("cuMemAddressFree", |driver| driver.machine.pages.free(start, size).map_err(code::of))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    out: Out<u64>,
    size: usize,
    properties: Option<&Properties>,
    flags: u64,
) -> Code {
    enter("cuMemCreate", |driver| {
        let (device, options) = driver.options(properties)?;
        require(flags == 0, INVALID_VALUE)?;
        let memory = driver.machine.pages.create(device, size, options).map_err(code::of)?;
        let asked = |it: &Properties| it.handle_types | if it.rdma_capable == 0 { 0 } else { RDMA };
        memory.flags.store(properties.map_or(0, asked), Relaxed);
        put(out, driver.memories.insert(memory));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(out: Out<u64>, address: u64) -> Code {
    enter("cuMemRetainAllocationHandle", |driver| {
        let mapping = driver.machine.pages.mapping_around(address).ok_or(INVALID_VALUE)?;
        put(out, driver.memories.insert(mapping.memory.clone()));
        Ok(())
    })
}

/// It tells only the location.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationPropertiesFromHandle(
    out: Option<&mut Properties>,
    of: u64,
) -> Code {
    enter("cuMemGetAllocationPropertiesFromHandle", |driver| {
        let memory = driver.memories.get(of).ok_or(INVALID_VALUE)?;
        let kind = if memory.options.location == Location::Host { ON_HOST_NODE } else { ON_DEVICE };
        out.ok_or(INVALID_VALUE)?.place = Place { kind, id: memory.device as c_int };
        Ok(())
    })
}

/// The memory itself stays for as long as it is mapped.
#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(memory: u64) -> Code {
    enter("cuMemRelease", |driver| driver.memories.remove(memory).map(drop).ok_or(INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(start: u64, size: usize, offset: usize, memory: u64, flags: u64) -> Code {
    enter("cuMemMap", |driver| {
        let memory = driver.memories.get(memory).ok_or(INVALID_VALUE)?;
        require(is_whole(size) && size <= memory.size && flags == 0, INVALID_VALUE)?;
        require(offset == 0 && size == memory.size, NOT_SUPPORTED)?;
        driver.machine.pages.map(start, memory).map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(start: u64, size: usize) -> Code {
    enter("cuMemUnmap", |driver| {
        let mut starts = driver.mappings(start, size)?.into_iter();
        starts.try_for_each(|start| driver.machine.pages.unmap(start)).map_err(code::of)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    start: u64,
    size: usize,
    grants: *const Grant,
    count: usize,
) -> Code {
    enter("cuMemSetAccess", |driver| {
        require(!grants.is_null() && count > 0, INVALID_VALUE)?;
        let starts = driver.mappings(start, size)?;
        for mapping in driver.machine.pages.mappings_in(start..start + size as u64) {
            driver.require_grantable(&mapping.memory)?;
        }
        // SAFETY: the caller has `count` descriptions there.
        for grant in unsafe { std::slice::from_raw_parts(grants, count) } {
            let device = driver.accessor(&grant.accessor)?;
            let known = ACCESS_FLAGS.iter().find(|known| known.0 == grant.flags);
            let access = known.ok_or(INVALID_VALUE)?.1;
            let grant = |&start| driver.machine.pages.grant(start, device, access);
            starts.iter().try_for_each(grant).map_err(code::of)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAccess(out: Out<u64>, accessor: Option<&Place>, address: u64) -> Code {
    enter("cuMemGetAccess", |driver| {
        let device = driver.accessor(accessor.ok_or(INVALID_VALUE)?)?;
        let access = driver.machine.pages.access(address, device).map_err(code::of)?;
        let known = ACCESS_FLAGS.iter().find(|known| known.1 == access);
        known.map(|known| put(out, known.0.into())).ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(
    out: Out<c_int>,
    memory: u64,
    kind: u32,
    flags: u64,
) -> Code {
    enter("cuMemExportToShareableHandle", |driver| {
        driver.current_context()?;
        require(kind == DESCRIPTOR && flags == 0, INVALID_VALUE)?;
        let memory = driver.memories.get(memory).ok_or(INVALID_VALUE)?;
        put(out, memory.export().map_err(code::of)?.into_raw_fd());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemImportFromShareableHandle(
    out: Out<u64>,
    number: isize,
    kind: u32,
) -> Code {
    enter("cuMemImportFromShareableHandle", |driver| {
        let device = driver.current_device()?;
        require(kind == DESCRIPTOR && (0..=c_int::MAX as isize).contains(&number), INVALID_VALUE)?;
        // SAFETY: the caller keeps the descriptor open during the call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number as c_int) };
        let memory = driver.machine.pages.import(device, descriptor).map_err(code::of)?;
        put(out, driver.memories.insert(memory));
        Ok(())
    })
}

/// Only for mappings, and only `CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES` and
/// `_IS_GPU_DIRECT_RDMA_CAPABLE`.
#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(out: Out<u32>, attribute: u32, address: u64) -> Code {
    enter("cuPointerGetAttribute", |driver| {
        let mapping = driver.machine.pages.mapping_around(address).ok_or(INVALID_VALUE)?;
        let flags = mapping.memory.flags.load(Relaxed);
        match attribute {
            14 => Ok(flags & !RDMA),
            15 => Ok((flags & RDMA != 0).into()),
            _ => Err(NOT_SUPPORTED),
        }
        .map(|value| put(out, value))
    })
}

//! Virtual memory, with the real driver's traps. No call waits for work.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use level_zero_sys::*;
use pageloom_hal::{Access, Location, MemoryOptions};
use stand_in_core::{Answer, Code, Counted, Memory, Out, Quirk, Table, misuse, put};

use crate::code::{self, INVALID, require};
use crate::{Driver, LARGE_PAGE, SMALL_PAGE, enter, enter_with_fault};

/// On the i915 kernel driver, each map adds an entry to a list of resident memory. An eviction removes one,
/// and a destroy one for each engine. `Memory::flags` counts a piece's entries.
const ENGINE_COUNT: u32 = 2;

/// The driver's own book-keeping, which can differ from what is really mapped.
pub struct Paging {
    handles: Table<Handle>,
    /// By first address.
    listed: BTreeMap<u64, Listed>,
    /// One value for each whole reservation. It is never enforced.
    attributes: HashMap<u64, ze_memory_access_attribute_t>,
    /// For each device, the bytes that are mapped. Only these count against its size.
    resident_bytes: Vec<usize>,
}

struct Handle {
    /// Only the handle's mappings hold it too.
    memory: Arc<Memory>,
    /// Opened by the first export, and never closed here.
    exported: Option<c_int>,
    _imported: Option<OwnedFd>,
}

struct Listed {
    size: usize,
    memory: Arc<Memory>,
    /// Counts a mapping that has no pages behind it, after a failure or a misuse.
    hollow: Option<Counted>,
}

impl Paging {
    pub fn new(first_handle: u64, device_count: u32) -> Self {
        let (listed, attributes) = Default::default();
        let resident_bytes = vec![0; device_count as usize];
        Self { handles: Table::new(first_handle), listed, attributes, resident_bytes }
    }
}

fn is_whole(size: usize) -> bool {
    size > 0 && size.is_multiple_of(if size < LARGE_PAGE { SMALL_PAGE } else { LARGE_PAGE })
}

fn device_bytes(memory: &Memory) -> usize {
    if memory.options.location == Location::Host { 0 } else { memory.size }
}

impl Driver {
    fn page_size(&self, size: usize) -> usize {
        if size < LARGE_PAGE {
            SMALL_PAGE
        } else if self.quirk == Quirk::WideAddresses && size >= 8 << 30 && size.is_power_of_two() {
            size
        } else {
            LARGE_PAGE
        }
    }

    pub fn usable_bytes(&self, device: u32) -> usize {
        let used = self.paging.resident_bytes[device as usize]
            + self.machine.pages.allocated_bytes(device);
        self.machine.settings.device_bytes.saturating_sub(used)
    }

    /// The reservation that has all of a range.
    fn reservation(&self, start: u64, size: usize) -> Answer<Range<u64>> {
        let pages = &self.machine.pages;
        pages.reserved(start, size).and(pages.reservation_around(start)).ok_or(INVALID)
    }

    /// Lists the mapping first, and then makes it resident, which is where `fault` strikes.
    fn map(&mut self, start: u64, size: usize, memory: Arc<Memory>, fault: Answer) -> Answer {
        let overlaps = self.machine.pages.mappings_in(start..start + size as u64).next().is_some();
        let sound = !overlaps && size == memory.size;
        if !sound {
            misuse("a map that overlaps another, or is not of exactly its handle");
        }
        let resident = self.paging.resident_bytes[memory.device as usize] + device_bytes(&memory);
        let fits =
            resident <= self.machine.settings.device_bytes || self.quirk == Quirk::Overcommit;
        let outcome = fault.and(require(fits, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY));
        let hollow = (!sound || outcome.is_err()).then(|| Counted::new("mappings"));
        if hollow.is_none() {
            let pages = &mut self.machine.pages;
            pages.map(start, &memory).map_err(code::of)?;
            let grant = |device| pages.grant(start, device, Access::ReadWrite);
            (0..self.machine.settings.device_count).try_for_each(grant).map_err(code::of)?;
            self.paging.resident_bytes[memory.device as usize] = resident;
            memory.flags.fetch_add((device_bytes(&memory) > 0).into(), Relaxed);
        }
        self.paging.listed.insert(start, Listed { size, memory, hollow });
        outcome
    }

    /// Removes the mappings that lie wholly in `range`, and leaves the others in silence.
    fn unmap(&mut self, range: Range<u64>) -> Answer {
        if self.machine.pages.whole_mappings_in(range.clone()).is_none() {
            misuse("an unmap of part of a mapping");
        }
        let inside =
            |(&start, it): (&u64, &Listed)| (start + it.size as u64 <= range.end).then_some(start);
        let starts: Vec<_> = self.paging.listed.range(range.clone()).filter_map(inside).collect();
        for start in starts {
            if let Some(Listed { memory, hollow: None, .. }) = self.paging.listed.remove(&start) {
                self.machine.pages.unmap(start).map_err(code::of)?;
                self.paging.resident_bytes[memory.device as usize] -= device_bytes(&memory);
            }
        }
        Ok(())
    }

    /// Every device can use all memory already, so this only counts the entries.
    fn change_residency(&self, context: u64, device: u64, start: u64, change: i32) -> Answer {
        self.context(context).and(self.device(device))?;
        let pages = &self.machine.pages;
        let Some(mapping) = pages.mapping_around(start) else {
            return require(
                pages.allocation_around(start).is_some(),
                ZE_RESULT_ERROR_INVALID_ARGUMENT,
            );
        };
        let entries = &mapping.memory.flags;
        entries.store(entries.load(Relaxed).saturating_add_signed(change), Relaxed);
        Ok(())
    }
}

pub extern "C" fn zeVirtualMemQueryPageSize(
    context: u64,
    device: u64,
    size: usize,
    out: Out<usize>,
) -> Code {
    enter("zeVirtualMemQueryPageSize", |driver| {
        driver.context(context).and(driver.device(device)).map(|_| put(out, driver.page_size(size)))
    })
}

pub extern "C" fn zeVirtualMemReserve(
    context: u64,
    _hint: u64,
    size: usize,
    out: Out<u64>,
) -> Code {
    enter("zeVirtualMemReserve", |driver| {
        driver.context(context)?;
        require(is_whole(size), ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
        require(size < 1 << 40, ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY)?;
        let start = driver.machine.pages.reserve(size, LARGE_PAGE).map_err(code::of)?;
        driver.paging.attributes.insert(start, ZE_MEMORY_ACCESS_ATTRIBUTE_NONE);
        put(out, start);
        Ok(())
    })
}

pub extern "C" fn zeVirtualMemFree(context: u64, start: u64, size: usize) -> Code {
    enter("zeVirtualMemFree", |driver| {
        let range = driver.context(context).and(driver.reservation(start, size))?;
        require(range == (start..start + size as u64), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        if driver.paging.listed.range(range.clone()).next().is_some() {
            misuse("a free of addresses that are still mapped");
            driver.unmap(range)?;
        }
        driver.paging.attributes.remove(&start);
        driver.machine.pages.free(start, size).map_err(code::of)
    })
}

pub unsafe extern "C" fn zePhysicalMemCreate(
    context: u64,
    device: u64,
    description: Option<&ze_physical_mem_desc_t>,
    out: Out<u64>,
) -> Code {
    enter("zePhysicalMemCreate", |driver| {
        let device = driver.context(context).and(driver.device(device))?;
        let &ze_physical_mem_desc_t { pNext, flags, size, .. } = description.ok_or(INVALID)?;
        require(is_whole(size), ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
        require(
            size <= driver.machine.settings.device_bytes,
            ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY,
        )?;
        let on_host = flags & ZE_PHYSICAL_MEM_FLAG_ALLOCATE_ON_HOST.0 != 0;
        let location = if on_host { Location::Host } else { Location::Device };
        let (pages, options) = (&driver.machine.pages, MemoryOptions::default().location(location));
        // SAFETY: every extension starts with its type.
        let (memory, _imported) = match unsafe { pNext.cast::<ze_structure_type_t>().as_ref() } {
            None => (pages.create(device, size, options), None),
            Some(&ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC) => {
                (pages.create(device, size, options.exportable(true)), None)
            }
            // SAFETY: the extension is of that type, and its descriptor is open. After an import
            // it is the driver's to close.
            Some(&ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD) => unsafe {
                let number = (*pNext.cast::<ze_external_memory_import_fd_t>()).fd;
                require(number >= 0, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
                let memory = pages.import(device, BorrowedFd::borrow_raw(number));
                let owned = memory.is_ok().then(|| OwnedFd::from_raw_fd(number));
                (memory, owned)
            },
            Some(_) => return Err(ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION.0),
        };
        let handle = Handle { memory: memory.map_err(code::of)?, exported: None, _imported };
        put(out, driver.paging.handles.insert(handle));
        Ok(())
    })
}

pub extern "C" fn zePhysicalMemDestroy(context: u64, handle: u64) -> Code {
    enter("zePhysicalMemDestroy", |driver| {
        driver.context(context)?;
        match driver.paging.handles.remove(handle).filter(|it| Arc::strong_count(&it.memory) == 1) {
            None => misuse("a destroy of physical memory that is still mapped, or is gone already"),
            Some(gone) if gone.memory.flags.load(Relaxed) > ENGINE_COUNT => {
                misuse("a destroy of physical memory that stays listed as resident");
            }
            Some(_) => {}
        }
        Ok(())
    })
}

pub unsafe extern "C" fn zePhysicalMemGetProperties(
    context: u64,
    handle: u64,
    out: Option<&mut ze_physical_mem_properties_t>,
) -> Code {
    enter("zePhysicalMemGetProperties", |driver| {
        let out = driver.context(context).and(out.ok_or(INVALID))?;
        let found = driver.paging.handles.get_mut(handle).ok_or(INVALID)?;
        (out.id, out.size) = (handle, found.memory.size as u64);
        // SAFETY: every extension starts with its type.
        let Some(&kind) = (unsafe { out.pNext.cast::<ze_structure_type_t>().as_ref() }) else {
            return Ok(());
        };
        let is_export = kind == ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD;
        require(is_export, ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION)?;
        let open = || found.memory.export().map(IntoRawFd::into_raw_fd).map_err(code::of);
        let number = found.exported.map_or_else(open, Ok)?;
        found.exported = Some(number);
        // SAFETY: the extension is of that type.
        unsafe { (*out.pNext.cast::<ze_external_memory_export_fd_t>()).fd = number };
        Ok(())
    })
}

pub extern "C" fn zeVirtualMemMap(
    context: u64,
    start: u64,
    size: usize,
    handle: u64,
    offset: usize,
    access: ze_memory_access_attribute_t,
) -> Code {
    enter_with_fault("zeVirtualMemMap", |driver, fault| {
        let reservation = driver.context(context).and(driver.reservation(start, size))?;
        require(is_whole(size), ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
        let page = driver.page_size(size) as u64;
        require(start.is_multiple_of(page), ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT)?;
        driver.paging.attributes.insert(reservation.start, access);
        let memory = &driver.paging.handles.get(handle).ok_or(INVALID)?.memory;
        let aliased = Arc::strong_count(memory) > 1 && memory.options.location != Location::Host;
        let taken = driver.paging.listed.contains_key(&start);
        require(!aliased && !taken, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        if offset > 0 {
            misuse("a map at an offset into its handle");
        }
        driver.map(start, size, Arc::clone(memory), fault)
    })
}

pub extern "C" fn zeVirtualMemUnmap(context: u64, start: u64, size: usize) -> Code {
    enter("zeVirtualMemUnmap", |driver| {
        driver.context(context)?;
        require(is_whole(size), ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
        driver.machine.pages.reserved(start, size).map_or(Ok(()), |range| driver.unmap(range))
    })
}

/// A change unmaps the whole range, and maps only its first handle again.
pub extern "C" fn zeVirtualMemSetAccessAttribute(
    context: u64,
    start: u64,
    size: usize,
    access: ze_memory_access_attribute_t,
) -> Code {
    enter("zeVirtualMemSetAccessAttribute", |driver| {
        let reservation = driver.context(context).and(driver.reservation(start, size))?;
        let changed = driver.paging.attributes.insert(reservation.start, access) != Some(access);
        let first = driver.paging.listed.get(&start).filter(|_| changed);
        if let Some(memory) = first.map(|first| Arc::clone(&first.memory)) {
            let _ = driver.unmap(start..start + size as u64);
            let _ = driver.map(start, size, memory, Ok(()));
        }
        Ok(())
    })
}

pub extern "C" fn zeVirtualMemGetAccessAttribute(
    context: u64,
    start: u64,
    size: usize,
    access: Out<ze_memory_access_attribute_t>,
    extent: Out<u64>,
) -> Code {
    enter("zeVirtualMemGetAccessAttribute", |driver| {
        let reservation = driver.context(context).and(driver.reservation(start, size))?;
        put(access, driver.paging.attributes[&reservation.start]);
        put(extent, reservation.end - reservation.start);
        Ok(())
    })
}

pub extern "C" fn zeContextMakeMemoryResident(
    context: u64,
    device: u64,
    at: u64,
    _: usize,
) -> Code {
    enter("zeContextMakeMemoryResident", |driver| driver.change_residency(context, device, at, 1))
}

pub extern "C" fn zeContextEvictMemory(context: u64, device: u64, at: u64, _: usize) -> Code {
    enter("zeContextEvictMemory", |driver| driver.change_residency(context, device, at, -1))
}

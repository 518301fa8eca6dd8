//! Ordinary allocations, and what the driver says of an address.

use std::ops::Range;

use level_zero_sys::*;
use pageloom_hal::{Location, MemoryKind};
use stand_in_core::{Code, Out, Quirk, put};

use crate::code::{self, INVALID, require};
use crate::device::handle_of;
use crate::{Driver, SMALL_PAGE, enter};

/// The host backend aligns an allocation to a page of the host.
const MOST_ALIGNMENT: usize = 4096;

impl Driver {
    /// The bytes, kind and device of the mapping or the allocation that includes `address`.
    pub fn memory_around(&self, address: u64) -> Option<(Range<u64>, MemoryKind, u32)> {
        let Some(mapping) = self.machine.pages.mapping_around(address) else {
            return self.machine.pages.allocation_around(address);
        };
        let on_host = mapping.memory.options.location == Location::Host;
        let kind = if on_host { MemoryKind::Host } else { MemoryKind::Device };
        Some((mapping.range.clone(), kind, mapping.memory.device))
    }
}

fn allocate(
    call: &str,
    [context, device]: [u64; 2],
    kind: MemoryKind,
    [size, alignment]: [usize; 2],
    out: Out<u64>,
) -> Code {
    enter(call, |driver| {
        driver.context(context)?;
        let device = if device == 0 { 0 } else { driver.device(device)? };
        let allowed = 1..=driver.machine.settings.device_bytes;
        require(allowed.contains(&size), ZE_RESULT_ERROR_UNSUPPORTED_SIZE)?;
        require(alignment <= MOST_ALIGNMENT, ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT)?;
        put(out, driver.machine.pages.allocate(device, kind, size).map_err(code::of)?);
        Ok(())
    })
}

pub extern "C" fn zeMemAllocDevice(
    context: u64,
    _description: usize,
    size: usize,
    alignment: usize,
    device: u64,
    out: Out<u64>,
) -> Code {
    allocate("zeMemAllocDevice", [context, device], MemoryKind::Device, [size, alignment], out)
}

pub extern "C" fn zeMemAllocHost(
    context: u64,
    _description: usize,
    size: usize,
    alignment: usize,
    out: Out<u64>,
) -> Code {
    allocate("zeMemAllocHost", [context, 0], MemoryKind::Host, [size, alignment], out)
}

pub extern "C" fn zeMemAllocShared(
    context: u64,
    _device_description: usize,
    _host_description: usize,
    size: usize,
    alignment: usize,
    device: u64,
    out: Out<u64>,
) -> Code {
    allocate("zeMemAllocShared", [context, device], MemoryKind::Shared, [size, alignment], out)
}

pub extern "C" fn zeMemFree(context: u64, start: u64) -> Code {
    enter("zeMemFree", |driver| {
        driver.context(context)?;
        driver.machine.pages.deallocate(start).map_err(code::of)
    })
}

/// Each policy that it can be given puts the free behind the work that uses the memory.
pub extern "C" fn zeMemFreeExt(context: u64, _policy: usize, start: u64) -> Code {
    enter("zeMemFreeExt", |driver| {
        driver.context(context)?;
        driver.machine.devices.iter().try_for_each(|it| it.synchronize()).map_err(code::of)?;
        driver.machine.pages.deallocate(start).map_err(code::of)
    })
}

pub extern "C" fn zeMemGetAllocProperties(
    context: u64,
    address: u64,
    out: Option<&mut ze_memory_allocation_properties_t>,
    device: Out<u64>,
) -> Code {
    enter("zeMemGetAllocProperties", |driver| {
        let (out, found) =
            (driver.context(context).and(out.ok_or(INVALID))?, driver.memory_around(address));
        let is_mapping = driver.machine.pages.mapping_around(address).is_some();
        let (kind, owner) = match found {
            None => (ZE_MEMORY_TYPE_UNKNOWN, 0),
            Some(_) if is_mapping && driver.quirk == Quirk::UnknownPointers => {
                (ZE_MEMORY_TYPE_UNKNOWN, 0)
            }
            Some((_, MemoryKind::Host, _)) => (ZE_MEMORY_TYPE_HOST, 0),
            Some((_, MemoryKind::Shared, owner)) => (ZE_MEMORY_TYPE_SHARED, handle_of(owner)),
            Some((_, _, owner)) => (ZE_MEMORY_TYPE_DEVICE, handle_of(owner)),
        };
        (out.type_, out.pageSize) = (kind, SMALL_PAGE as u64);
        out.id = found.map_or(0, |found| found.0.start);
        put(device, owner);
        Ok(())
    })
}

pub extern "C" fn zeMemGetAddressRange(
    context: u64,
    address: u64,
    start: Out<u64>,
    size: Out<u64>,
) -> Code {
    enter("zeMemGetAddressRange", |driver| {
        let (range, ..) =
            driver.context(context).and(driver.memory_around(address).ok_or(INVALID))?;
        put(start, range.start);
        put(size, range.end - range.start);
        Ok(())
    })
}

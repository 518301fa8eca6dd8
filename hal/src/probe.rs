//! Tries out what a driver claims. Some virtual GPUs claim what they cannot do.

use crate::{
    Access, Capabilities, Device, ErrorKind, Location, MemoryOptions, PhysicalMemory, Reservation,
    Result, VirtualMemoryBackend,
};

/// The claims of `device` that hold. It is an error if a plain page cannot be mapped.
pub(crate) fn capabilities<B: VirtualMemoryBackend>(device: &Device<B>) -> Result<Capabilities> {
    let page = device.granularity().recommended;
    let unusable = |error: crate::Error| match error.kind() {
        ErrorKind::Unsupported => error.context("its virtual memory does not work"),
        _ => error.context("a trial mapping failed"),
    };
    let addresses = Reservation::new(device, 2 * page).map_err(unusable)?;
    let memory = PhysicalMemory::new(device, page).map_err(unusable)?;
    let _first = addresses.map(0, &memory, Access::ReadWrite).map_err(unusable)?;
    let maps = |memory: &PhysicalMemory<B>| addresses.map(page, memory, Access::ReadWrite).is_ok();

    let mut found = device.capabilities();
    found.aliasing = found.aliasing && maps(&memory);
    let on_host = MemoryOptions::default().location(Location::Host);
    found.host_pages = found.host_pages
        && PhysicalMemory::with_options(device, page, on_host).is_ok_and(|memory| maps(&memory));
    let exportable = MemoryOptions::default().exportable(true);
    found.export = found.export
        && PhysicalMemory::with_options(device, page, exportable)
            .is_ok_and(|memory| maps(&memory) && memory.export().is_ok());
    Ok(found)
}

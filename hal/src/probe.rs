//! Tries out what a driver claims. Some virtual GPUs claim what they cannot do.

use crate::{
    Access, Capabilities, Device, ErrorKind, Location, MemoryOptions, PhysicalMemory, Reservation,
    Result, VirtualMemoryBackend,
};

/// What the trial of a device has found.
#[derive(Default)]
pub(crate) struct Findings {
    /// The claims that hold.
    pub capabilities: Capabilities,
    /// Why libraries would refuse the device's mappings, if they would.
    pub pointer_fault: Option<String>,
    pub why_no_virtual_memory: Option<String>,
}

/// It is an error if a plain page cannot be mapped.
pub(crate) fn run<B: VirtualMemoryBackend>(device: &Device<B>) -> Result<Findings> {
    let page = device.granularity().recommended;
    let unusable = |error: crate::Error| match error.kind() {
        ErrorKind::Unsupported => error.context("its virtual memory does not work"),
        _ => error.context("a trial mapping failed"),
    };
    let addresses = Reservation::new(device, 2 * page).map_err(unusable)?;
    let memory = PhysicalMemory::new(device, page).map_err(unusable)?;
    let first = addresses.map(0, &memory, Access::ReadWrite).map_err(unusable)?;
    let pointer_fault = match first.check_pointer_query() {
        Err(error) if error.kind() == ErrorKind::Unsupported => Some(error.to_string()),
        checked => checked.map(|()| None).map_err(unusable)?,
    };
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
    Ok(Findings { capabilities: found, pointer_fault, why_no_virtual_memory: None })
}

/// Whether the driver grants more memory than the whole device has. That memory is never mapped.
pub(crate) fn grants_too_much<B: VirtualMemoryBackend>(device: &Device<B>) -> bool {
    let page = device.granularity().recommended;
    let size = device.total_bytes().next_multiple_of(page) + page;
    // SAFETY: the size is whole, and the memory is released at once.
    let granted = device.call(|backend, index| unsafe {
        backend.release(index, backend.create(index, size, MemoryOptions::default())?)
    });
    !granted.is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

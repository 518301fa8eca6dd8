//! Ordinary allocations. A free may wait for the device's work, and here it never does.

use pageloom_hal::MemoryKind;
use stand_in_core::{Code, Counted, Out, put};

use crate::code::{self, INVALID_VALUE, require};
use crate::enter;

fn allocate(call: &str, out: Out<u64>, kind: MemoryKind, size: usize) -> Code {
    enter(call, |driver| {
        let device = driver.current_device()?;
        put(out, driver.machine.pages.allocate(device, kind, size).map_err(code::of)?);
        Ok(())
    })
}

fn free(call: &str, start: u64, pinned: bool) -> Code {
    enter(call, |driver| {
        driver.current_context()?;
        let (_, kind, _) = driver.machine.pages.allocation_around(start).ok_or(INVALID_VALUE)?;
        require((kind == MemoryKind::Host) == pinned, INVALID_VALUE)?;
        driver.pools.forget(start);
        driver.machine.pages.deallocate(start).map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(out: Out<u64>, size: usize) -> Code {
    allocate("cuMemAlloc_v2", out, MemoryKind::Device, size)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(out: Out<u64>, size: usize, _flags: u32) -> Code {
    allocate("cuMemAllocManaged", out, MemoryKind::Shared, size)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(out: Out<u64>, size: usize, _flags: u32) -> Code {
    allocate("cuMemHostAlloc", out, MemoryKind::Host, size)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(start: u64) -> Code {
    free("cuMemFree_v2", start, false)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(start: u64) -> Code {
    free("cuMemFreeHost", start, true)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(start: u64, size: usize, _flags: u32) -> Code {
    enter("cuMemHostRegister_v2", |driver| {
        driver.current_context()?;
        driver.registered.push((start..start + size as u64, Counted::new("allocations")));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: u64) -> Code {
    enter("cuMemHostUnregister", |driver| {
        let found = driver.registered.extract_if(.., |(range, _)| range.start == start).next();
        found.map(drop).ok_or(INVALID_VALUE)
    })
}

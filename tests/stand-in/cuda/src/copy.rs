//! Copies. Their addresses are checked when they are queued, and again when they run.
//!
//! Pinned memory is read or written late. As in the real driver, a copy from pageable memory takes its bytes at
//! once, and a copy to pageable memory blocks. A rectangle counts as pinned.

use pageloom_hal::{Access, Address, Rows};
use stand_in_core::{Answer, Code, Stream};

use crate::code::{self, INVALID_VALUE, NOT_SUPPORTED, require};
use crate::{Driver, enter};

/// `CU_MEMORYTYPE_HOST` and `CU_MEMORYTYPE_DEVICE`.
const HOST: u32 = 1;
const DEVICE: u32 = 2;

/// The source or the destination in `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    x: usize,
    y: usize,
    kind: u32,
    host: *mut u8,
    device: u64,
    _array: usize,
    pitch: usize,
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rectangle {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

impl Driver {
    /// The stream's queue, if its device has the access that is needed to all of each range.
    fn queue_for(&mut self, stream: u64, ranges: &[(u64, usize, Access)]) -> Answer<Stream> {
        let queue = self.stream_for_work(stream)?.queue;
        let (pages, device) = (&self.machine.pages, queue.device().index());
        for &(mut address, len, needed) in ranges {
            let end = address.checked_add(len as u64).ok_or(INVALID_VALUE)?;
            if pages.allocation_around(address).is_some_and(|found| end <= found.0.end) {
                continue;
            }
            while address < end {
                require(pages.access(address, device).map_err(code::of)? >= needed, INVALID_VALUE)?;
                address = pages.mapping_around(address).ok_or(INVALID_VALUE)?.range.end;
            }
        }
        Ok(queue)
    }

    fn is_pageable(&self, address: *const u8) -> bool {
        let (pages, address) = (&self.machine.pages, address as u64);
        pages.allocation_around(address).is_none()
            && pages.mapping_around(address).is_none()
            && !self.registered.iter().any(|(range, _)| range.contains(&address))
    }

    /// Queues a copy of `bytes`, and keeps them until it has run.
    fn stage(&mut self, to: u64, bytes: Vec<u8>, stream: u64) -> Answer {
        self.staged.retain(|(fence, _)| !fence.has_passed().unwrap_or(false));
        // SAFETY: the bytes stay until the fence after the copy has passed.
        let queue = unsafe { upload(self, to, bytes.as_ptr(), bytes.len(), stream) }?;
        self.staged.push((queue.record().map_err(code::of)?, bytes));
        Ok(())
    }
}

/// # Safety
///
/// `from` has `len` bytes until the copy has run.
unsafe fn upload(
    driver: &mut Driver,
    to: u64,
    from: *const u8,
    len: usize,
    stream: u64,
) -> Answer<Stream> {
    let queue = driver.queue_for(stream, &[(to, len, Access::ReadWrite)])?;
    // SAFETY: the caller's promise. The host backend checks the device's side.
    unsafe { queue.copy_to_device(Rows::one(Address(to), len), from) }.map_err(code::of)?;
    Ok(queue)
}

/// # Safety
///
/// `to` has `len` bytes until the copy has run.
unsafe fn download(
    driver: &mut Driver,
    to: *mut u8,
    from: u64,
    len: usize,
    stream: u64,
) -> Answer<Stream> {
    let queue = driver.queue_for(stream, &[(from, len, Access::Read)])?;
    // SAFETY: the caller's promise. The host backend checks the device's side.
    unsafe { queue.copy_to_host(to, Rows::one(Address(from), len)) }.map_err(code::of)?;
    Ok(queue)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, on: u64) -> Code {
    enter("cuMemcpyHtoDAsync_v2", |driver| {
        // SAFETY: the caller has `len` bytes, and keeps pinned ones until the copy has run.
        unsafe {
            if len > 0 && driver.is_pageable(from) {
                return driver.stage(to, std::slice::from_raw_parts(from, len).to_vec(), on);
            }
            upload(driver, to, from, len, on).map(drop)
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, on: u64) -> Code {
    enter("cuMemcpyDtoHAsync_v2", |driver| {
        // SAFETY: the caller keeps pinned bytes until the copy has run, and any other copy runs before this ends.
        let queue = unsafe { download(driver, to, from, len, on) }?;
        if driver.is_pageable(to) { queue.synchronize().map_err(code::of) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, byte: u8, len: usize, stream: u64) -> Code {
    enter("cuMemsetD8Async", |driver| {
        let queue = driver.queue_for(stream, &[(to, len, Access::ReadWrite)])?;
        // SAFETY: the host backend checks the range.
        unsafe { queue.fill(Address(to), len, byte) }.map_err(code::of)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) -> Code {
    enter("cuMemcpyHtoD_v2", |driver| {
        // SAFETY: the caller keeps its bytes during the call, and the copy runs before it ends.
        unsafe { upload(driver, to, from, len, 0) }?.synchronize().map_err(code::of)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) -> Code {
    enter("cuMemcpyDtoH_v2", |driver| {
        // SAFETY: the caller keeps its bytes during the call, and the copy runs before it ends.
        unsafe { download(driver, to, from, len, 0) }?.synchronize().map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(to: u64, byte: u8, len: usize) -> Code {
    enter("cuMemsetD8_v2", |driver| {
        let queue = driver.queue_for(0, &[(to, len, Access::ReadWrite)])?;
        // SAFETY: the host backend checks the range.
        unsafe { queue.write(Address(to), &vec![byte; len]) }.map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: u64) -> Code {
    enter("cuMemcpyDtoDAsync_v2", |driver| {
        let ranges = [(to, len, Access::ReadWrite), (from, len, Access::Read)];
        let queue = driver.queue_for(stream, &ranges)?;
        // SAFETY: the host backend checks both sides.
        unsafe { queue.copy_on_device(Address(to), Address(from), len) }.map_err(code::of)
    })
}

/// Only between the device and packed rows on the host. The real driver does not promise that the
/// rows can lie in several mappings, so here they cannot.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpy2DAsync_v2(copy: Option<&Rectangle>, stream: u64) -> Code {
    enter("cuMemcpy2DAsync_v2", |driver| {
        let &Rectangle { ref from, ref to, width, height } = copy.ok_or(INVALID_VALUE)?;
        let (host, device, needed) = match (from.kind, to.kind) {
            (HOST, DEVICE) => (from, to, Access::ReadWrite),
            (DEVICE, HOST) => (to, from, Access::Read),
            _ => return Err(NOT_SUPPORTED),
        };
        require(host.pitch == width && [from.x, from.y, to.x, to.y] == [0; 4], NOT_SUPPORTED)?;
        require((width..=i32::MAX as usize).contains(&device.pitch), INVALID_VALUE)?;
        let Some(last_row) = height.checked_sub(1) else { return Ok(()) };
        let (start, span) = (device.device, last_row * device.pitch + width);
        let queue = driver.queue_for(stream, &[(start, span, needed)])?;
        let mappings = driver.machine.pages.mappings_in(start..start + span as u64);
        require(mappings.count() <= 1, INVALID_VALUE)?;
        let rows =
            Rows { address: Address(start), row_bytes: width, stride: device.pitch, count: height };
        // SAFETY: the caller keeps its bytes until the copy has run. The host backend checks the rows.
        let queued = unsafe {
            match needed {
                Access::Read => queue.copy_to_host(host.host, rows),
                _ => queue.copy_to_device(rows, host.host),
            }
        };
        queued.map_err(code::of)
    })
}

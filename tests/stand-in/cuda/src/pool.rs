//! Memory pools and stream-ordered allocations. A pool keeps no idle memory, and a free waits for its stream.

use std::collections::HashMap;
use std::ffi::c_int;

use pageloom_hal::MemoryKind;
use stand_in_core::{Answer, Code, Out, Table, put};

use crate::code::{self, INVALID_VALUE, require};
use crate::stream::per_thread;
use crate::{Driver, enter};

/// The members of `CUmemPool_attribute`. The first three are `int`s, and the others have 64 bits.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_NOW: u32 = 7;
const USED_HIGH: u32 = 8;

struct Pool {
    device: u32,
    is_default: bool,
    /// The first four attributes.
    settings: [u64; 4],
    used_bytes: u64,
    peak_bytes: u64,
}

impl Pool {
    fn new(device: u32, is_default: bool) -> Self {
        Self { device, is_default, settings: [1, 1, 1, 0], used_bytes: 0, peak_bytes: 0 }
    }
}

pub struct Pools {
    all: Table<Pool>,
    /// By device, where the program has set one.
    current: HashMap<u32, u64>,
    /// The pool and the size of each block.
    blocks: HashMap<u64, (u64, u64)>,
}

impl Pools {
    pub fn new() -> Self {
        Self { all: Table::new(0x5000_0000), current: HashMap::new(), blocks: HashMap::new() }
    }

    fn get(&mut self, handle: u64) -> Answer<&mut Pool> {
        self.all.get_mut(handle).ok_or(INVALID_VALUE)
    }

    fn default_of(&mut self, device: u32) -> u64 {
        let found = self.all.iter().find(|(_, pool)| pool.is_default && pool.device == device);
        let known = found.map(|(handle, _)| handle);
        known.unwrap_or_else(|| self.all.insert(Pool::new(device, true)))
    }

    fn current_of(&mut self, device: u32) -> u64 {
        self.current.get(&device).copied().unwrap_or_else(|| self.default_of(device))
    }

    /// Takes a freed block off its pool's count. Any other address changes nothing.
    pub fn forget(&mut self, start: u64) {
        if let Some((handle, size)) = self.blocks.remove(&start)
            && let Ok(pool) = self.get(handle)
        {
            pool.used_bytes = pool.used_bytes.saturating_sub(size);
        }
    }
}

fn allocate(out: Out<u64>, size: usize, pool: Option<u64>, stream: u64) -> Code {
    enter("cuMemAllocAsync", |driver: &mut Driver| {
        let device = driver.stream(stream)?.queue.device().index();
        require(out.is_some(), INVALID_VALUE)?;
        if size == 0 {
            put(out, 0);
            return Ok(());
        }
        let handle = pool.unwrap_or_else(|| driver.pools.current_of(device));
        let pool = driver.pools.get(handle)?;
        let start = driver
            .machine
            .pages
            .allocate(pool.device, MemoryKind::Device, size)
            .map_err(code::of)?;
        pool.used_bytes += size as u64;
        pool.peak_bytes = pool.peak_bytes.max(pool.used_bytes);
        driver.pools.blocks.insert(start, (handle, size as u64));
        put(out, start);
        Ok(())
    })
}

fn free(start: u64, stream: u64) -> Code {
    enter("cuMemFreeAsync", |driver| {
        let queue = driver.stream(stream)?.queue;
        if start == 0 {
            return Ok(());
        }
        require(driver.machine.pages.allocation_around(start).is_some(), INVALID_VALUE)?;
        queue.synchronize().map_err(code::of)?;
        driver.pools.forget(start);
        driver.machine.pages.deallocate(start).map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(out: Out<u64>, size: usize, stream: u64) -> Code {
    allocate(out, size, None, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync_ptsz(out: Out<u64>, size: usize, stream: u64) -> Code {
    allocate(out, size, None, per_thread(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(out: Out<u64>, size: usize, pool: u64, stream: u64) -> Code {
    allocate(out, size, Some(pool), stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(start: u64, stream: u64) -> Code {
    free(start, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync_ptsz(start: u64, stream: u64) -> Code {
    free(start, per_thread(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(out: Out<u64>, device: c_int) -> Code {
    enter("cuDeviceGetDefaultMemPool", |driver| {
        driver.device(device).map(|device| put(out, driver.pools.default_of(device)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(out: Out<u64>, device: c_int) -> Code {
    enter("cuDeviceGetMemPool", |driver| {
        driver.device(device).map(|device| put(out, driver.pools.current_of(device)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceSetMemPool(device: c_int, pool: u64) -> Code {
    enter("cuDeviceSetMemPool", |driver| {
        let device = driver.device(device)?;
        require(driver.pools.get(pool)?.device == device, INVALID_VALUE)?;
        driver.pools.current.insert(device, pool);
        Ok(())
    })
}

/// Of `CUmemPoolProps`, only the fourth `int` is read: the device.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(out: Out<u64>, properties: Option<&[c_int; 4]>) -> Code {
    enter("cuMemPoolCreate", |driver| {
        let device = driver.device(properties.ok_or(INVALID_VALUE)?[3])?;
        put(out, driver.pools.all.insert(Pool::new(device, false)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(pool: u64) -> Code {
    enter("cuMemPoolDestroy", |driver| {
        require(!driver.pools.get(pool)?.is_default, INVALID_VALUE)?;
        driver.pools.all.remove(pool);
        driver.pools.current.retain(|_, current| *current != pool);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolGetAttribute(pool: u64, attribute: u32, value: *mut u64) -> Code {
    enter("cuMemPoolGetAttribute", |driver| {
        let pool = driver.pools.get(pool)?;
        require(!value.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller has a place of the attribute's type.
        unsafe {
            match attribute {
                1..RELEASE_THRESHOLD => {
                    value.cast::<c_int>().write(pool.settings[attribute as usize - 1] as c_int)
                }
                RELEASE_THRESHOLD => value.write(pool.settings[3]),
                RESERVED_NOW | USED_NOW => value.write(pool.used_bytes),
                RESERVED_HIGH | USED_HIGH => value.write(pool.peak_bytes),
                _ => return Err(INVALID_VALUE),
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemPoolSetAttribute(pool: u64, attribute: u32, value: *const u64) -> Code {
    enter("cuMemPoolSetAttribute", |driver| {
        let pool = driver.pools.get(pool)?;
        require(!value.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller has a value of the attribute's type.
        unsafe {
            match attribute {
                1..RELEASE_THRESHOLD => {
                    pool.settings[attribute as usize - 1] = value.cast::<c_int>().read() as u64
                }
                RELEASE_THRESHOLD => pool.settings[3] = value.read(),
                RESERVED_HIGH | USED_HIGH if value.read() == 0 => pool.peak_bytes = pool.used_bytes,
                _ => return Err(INVALID_VALUE),
            }
        }
        Ok(())
    })
}

/// Every device can reach the stand-in's plain allocations already.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAccess(pool: u64, _grants: usize, _count: usize) -> Code {
    enter("cuMemPoolSetAccess", |driver| driver.pools.get(pool).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: u64, _bytes: usize) -> Code {
    enter("cuMemPoolTrimTo", |driver| driver.pools.get(pool).map(drop))
}

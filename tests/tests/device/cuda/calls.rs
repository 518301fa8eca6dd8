//! The C functions, as an application on the CUDA driver calls them.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

use pageloom_abi::*;

use super::{cu, made, must};
use crate::stand_in::StandIn;

pub fn last_error() -> String {
    // SAFETY: the text lasts until this thread's next failure.
    unsafe { CStr::from_ptr(pageloom_last_error()) }.to_string_lossy().into_owned()
}

#[track_caller]
pub fn ok(status: pageloom_status) {
    assert_eq!(status, PAGELOOM_OK, "{}", last_error());
}

pub fn stats(device: c_int) -> pageloom_stats {
    let mut stats = std::mem::MaybeUninit::<pageloom_stats>::uninit();
    // SAFETY: the call writes all of the structure, or fails.
    unsafe {
        let size = size_of_val(&stats);
        ok(pageloom_get_stats(PAGELOOM_ALLOCATOR, device, stats.as_mut_ptr(), size));
        stats.assume_init()
    }
}

pub fn stand_in() -> StandIn {
    StandIn::open("libcuda.so.1".as_ref()).unwrap()
}

/// A stream that the application has made for itself, and never destroys.
#[derive(Clone, Copy)]
pub struct Queue {
    pub device: c_int,
    pub handle: u64,
}

impl Queue {
    pub fn on(device: c_int) -> Self {
        must!(cuInit(0u32));
        must!(cuCtxSetCurrent(made!(cuDevicePrimaryCtxRetain(device))));
        Self { device, handle: made!(cuStreamCreate(1u32)) }
    }

    pub fn raw(self) -> *mut c_void {
        self.handle as *mut c_void
    }

    pub fn try_in(self, pool: pageloom_pool, size: usize) -> Result<u64, pageloom_status> {
        let mut ptr = null_mut();
        // SAFETY: the stream is the device's, and lasts.
        match unsafe { pageloom_allocate(pool, size, 0, self.device, self.raw(), 0, &mut ptr) } {
            PAGELOOM_OK => Ok(ptr as u64),
            status => Err(status),
        }
    }

    pub fn try_allocate(self, size: usize) -> Result<u64, pageloom_status> {
        self.try_in(PAGELOOM_ALLOCATOR, size)
    }

    #[track_caller]
    pub fn allocate(self, size: usize) -> u64 {
        self.try_allocate(size).unwrap_or_else(|_| panic!("{}", last_error()))
    }

    /// Allocates blocks of `size` until one fails, and gives them and that status.
    pub fn fill(self, size: usize) -> (Vec<u64>, pageloom_status) {
        let blocks: Vec<_> = (0..1000).map_while(|_| self.try_allocate(size).ok()).collect();
        (blocks, pageloom_last_status())
    }

    pub fn free(self, block: u64) {
        // SAFETY: the stream is the device's, and the tests queue no more work on a freed block.
        unsafe { pageloom_free(block as *mut c_void, 0, self.device, self.raw()) }
    }

    pub fn write(self, address: u64, value: u64) {
        must!(cuMemcpyHtoDAsync_v2(address, &raw const value, 8usize, self.handle));
        must!(cuStreamSynchronize(self.handle));
    }

    pub fn read(self, address: u64) -> u64 {
        let mut value = 0u64;
        must!(cuMemcpyDtoHAsync_v2(&raw mut value, address, 8usize, self.handle));
        must!(cuStreamSynchronize(self.handle));
        value
    }

    pub fn copy(self, to: u64, from: u64) -> u32 {
        cu!(cuMemcpyDtoDAsync_v2(to, from, 8usize, self.handle))
    }
}

pub fn pool(kind: pageloom_pool_kind) -> pageloom_pool {
    let mut pool = 0;
    // SAFETY: the call writes one number.
    ok(unsafe { pageloom_pool_create(kind, 0, &mut pool) });
    pool
}

/// Whether the device's primary context exists.
pub fn is_open(device: c_int) -> bool {
    let (mut flags, mut is_active) = (0u32, 0 as c_int);
    must!(cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut is_active));
    is_active != 0
}

//! The driver's memory pools, as far as Pageloom stands in for them.
//!
//! Each pool is still the driver's own, and the driver checks every call first. All served pools of a device
//! get their blocks from that device's allocator, so they have the same idle pages.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use pageloom::Result;

use super::Pass;
use super::blocks::report;
use super::contexts::in_service;
use super::driver::{Code, INVALID_DEVICE, SUCCESS, cu};
use crate::state::device::DeviceState;
use crate::state::devices::{MOST_DEVICES, peer};
use crate::state::process::lock;

/// The members of `CUmemPool_attribute`.
const ALLOWS_INTERNAL_DEPENDENCIES: u32 = 3;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_NOW: u32 = 7;
const USED_HIGH: u32 = 8;

/// `CU_MEM_ALLOCATION_TYPE_PINNED` and `CU_MEM_LOCATION_TYPE_DEVICE`.
const PINNED: u32 = 1;
const ON_DEVICE: c_int = 1;

/// The start of `CUmemPoolProps`. Before CUDA 12.3, the last two fields were reserved, and so are zero.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: [c_int; 2],
    _win32_security: usize,
    most_bytes: usize,
    usage: u16,
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    location: [c_int; 2],
    flags: u32,
}

pub(super) struct Pool {
    pub device: c_int,
    most_bytes: usize,
    used_bytes: AtomicUsize,
    peak_used_bytes: AtomicUsize,
    /// `usize::MAX` until the program sets one. The driver's default of 0 is what makes its pool slow.
    threshold: AtomicUsize,
    /// A miss can make one stream wait for another, so such a pool is left to the driver.
    forbids_waits: AtomicBool,
    /// Bit *n* is set if device *n* is still to be given access.
    new_peers: AtomicU64,
}

/// By the driver's handle: the default pools, and the created ones that Pageloom can serve.
static POOLS: Mutex<BTreeMap<usize, Arc<Pool>>> = Mutex::new(BTreeMap::new());
/// Whether any pool has a threshold, so that a synchronisation must look at it.
static HAS_THRESHOLDS: AtomicBool = AtomicBool::new(false);

impl Pool {
    fn new(device: c_int, most_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            device,
            most_bytes: if most_bytes == 0 { usize::MAX } else { most_bytes },
            used_bytes: 0.into(),
            peak_used_bytes: 0.into(),
            threshold: usize::MAX.into(),
            forbids_waits: false.into(),
            new_peers: 0.into(),
        })
    }

    /// Counts a new block, and says whether the pool's largest size allows it.
    pub(super) fn charge(&self, size: usize) -> bool {
        let with_it = |used: usize| used.checked_add(size).filter(|&used| used <= self.most_bytes);
        self.used_bytes.fetch_update(Relaxed, Relaxed, with_it).is_ok()
    }

    pub(super) fn note_peak(&self) {
        self.peak_used_bytes.fetch_max(self.used_bytes.load(Relaxed), Relaxed);
    }

    pub(super) fn refund(&self, size: usize) {
        self.used_bytes.fetch_sub(size, Relaxed);
    }

    /// Gives the new peers access to the allocator's memory. No access is ever taken away, since another pool
    /// or library may need it.
    pub(super) fn grant_peers(&self, state: &DeviceState) -> Result<()> {
        let mut peers = self.new_peers.load(Relaxed);
        while peers != 0 {
            let number = peers.trailing_zeros();
            state.allocator.add_peer(&peer(state, number as c_int)?)?;
            peers = self.new_peers.fetch_and(!(1 << number), Relaxed) & !(1 << number);
        }
        Ok(())
    }
}

/// The record of a pool that Pageloom can serve. A default pool gets its record here.
fn find(handle: usize) -> Option<Arc<Pool>> {
    if let Some(pool) = lock(&POOLS).get(&handle) {
        return Some(Arc::clone(pool));
    }
    for device in 0..MOST_DEVICES as c_int {
        let mut default = 0usize;
        // SAFETY: the driver writes one handle. It fails after the last device.
        if unsafe { cu!(cuDeviceGetDefaultMemPool(&raw mut default, device)) } == INVALID_DEVICE {
            break;
        }
        if default == handle && handle != 0 {
            return Some(Arc::clone(
                lock(&POOLS).entry(handle).or_insert_with(|| Pool::new(device, 0)),
            ));
        }
    }
    None
}

/// The pool `handle`, or else the current pool of `device`. The error says which requests go to the driver.
pub(super) fn to_serve(handle: Option<usize>, device: c_int) -> Result<Arc<Pool>, &'static str> {
    let handle = handle.unwrap_or_else(|| {
        let mut current = 0usize;
        // SAFETY: the driver writes one handle.
        unsafe { cu!(cuDeviceGetMemPool(&raw mut current, device)) };
        current
    });
    match find(handle) {
        None => Err(
            "name a pool that can be exported, or whose memory is not a device's ordinary memory",
        ),
        Some(pool) if pool.device != device => {
            Err("name a pool of another device than their stream's")
        }
        Some(pool) if pool.forbids_waits.load(Relaxed) => {
            Err("name a pool that forbids internal dependencies")
        }
        Some(pool) => Ok(pool),
    }
}

/// The most that the allocator of `device` should hold after a synchronisation, if the program has set that.
pub(super) fn threshold(device: c_int) -> Option<usize> {
    let pools = lock(&POOLS);
    let thresholds = pools
        .values()
        .filter(|pool| pool.device == device)
        .map(|pool| pool.threshold.load(Relaxed));
    thresholds.filter(|&bytes| bytes != usize::MAX).reduce(usize::saturating_add)
}

pub(super) fn has_thresholds() -> bool {
    HAS_THRESHOLDS.load(Relaxed)
}

/// # Safety
///
/// As for `cuMemPoolCreate`.
pub(super) unsafe fn create(pass: Pass, out: *mut usize, properties: usize) -> Code {
    let code = pass();
    if code == SUCCESS {
        // SAFETY: the driver has read the properties, and has written the handle.
        let (handle, properties) = unsafe { (out.read(), &*(properties as *const Properties)) };
        if let Properties {
            kind: PINNED,
            handle_types: 0,
            location: [ON_DEVICE, device],
            usage: 0,
            most_bytes,
            ..
        } = *properties
        {
            lock(&POOLS).insert(handle, Pool::new(device, most_bytes));
        }
    }
    code
}

/// The pool's blocks stay live, as they do in the driver.
pub(super) fn destroy(pass: Pass, handle: usize) -> Code {
    // Locked throughout: as soon as the pool is gone, another thread can get its handle.
    let (mut pools, code) = (lock(&POOLS), pass());
    if code == SUCCESS {
        pools.remove(&handle);
    }
    code
}

/// Runs `then` if the driver has accepted the call, and Pageloom can serve the pool.
fn after_the_driver(pass: Pass, handle: usize, then: impl FnOnce(&Pool) -> Result<()>) -> Code {
    let code = pass();
    if code == SUCCESS
        && let Some(pool) = find(handle)
        && let Err(error) = then(&pool)
    {
        return report(&error);
    }
    code
}

/// Adds Pageloom's bytes to the driver's figure.
///
/// # Safety
///
/// As for `cuMemPoolGetAttribute`.
pub(super) unsafe fn get_attribute(
    pass: Pass,
    handle: usize,
    attribute: u32,
    value: *mut u64,
) -> Code {
    after_the_driver(pass, handle, |pool| {
        let stats =
            || in_service(pool.device).map(|state| state.allocator.stats()).unwrap_or_default();
        let ours = match attribute {
            RESERVED_NOW => stats().held_bytes,
            RESERVED_HIGH => stats().peak_held_bytes,
            USED_NOW => pool.used_bytes.load(Relaxed),
            USED_HIGH => pool.peak_used_bytes.load(Relaxed),
            _ => return Ok(()),
        };
        // SAFETY: these attributes have 64 bits, and the driver has just written them.
        unsafe { *value += ours as u64 };
        Ok(())
    })
}

/// # Safety
///
/// As for `cuMemPoolSetAttribute`.
pub(super) unsafe fn set_attribute(
    pass: Pass,
    handle: usize,
    attribute: u32,
    value: *const u64,
) -> Code {
    after_the_driver(pass, handle, |pool| {
        match attribute {
            ALLOWS_INTERNAL_DEPENDENCIES => {
                // SAFETY: this attribute is an `int`, which the driver has just read.
                pool.forbids_waits.store(unsafe { value.cast::<c_int>().read() } == 0, Relaxed);
            }
            RELEASE_THRESHOLD => {
                // SAFETY: this attribute has 64 bits, which the driver has just read.
                let bytes = unsafe { value.read() } as usize;
                pool.threshold.store(bytes, Relaxed);
                HAS_THRESHOLDS.fetch_or(bytes != usize::MAX, Relaxed);
            }
            RESERVED_HIGH => {
                if let Some(state) = in_service(pool.device) {
                    state.allocator.reset_peaks();
                }
            }
            USED_HIGH => pool.peak_used_bytes.store(pool.used_bytes.load(Relaxed), Relaxed),
            _ => {}
        }
        Ok(())
    })
}

/// # Safety
///
/// As for `cuMemPoolSetAccess`.
pub(super) unsafe fn set_access(pass: Pass, handle: usize, grants: usize, count: usize) -> Code {
    after_the_driver(pass, handle, |pool| {
        for index in 0..count {
            // SAFETY: the driver has just read that many descriptions.
            let Grant { location: [kind, device], flags } =
                unsafe { (grants as *const Grant).add(index).read() };
            if kind == ON_DEVICE
                && flags != 0
                && device != pool.device
                && device < MOST_DEVICES as c_int
            {
                pool.new_peers.fetch_or(1 << device, Relaxed);
            }
        }
        in_service(pool.device).map_or(Ok(()), |state| pool.grant_peers(state))
    })
}

pub(super) fn trim_to(pass: Pass, handle: usize, bytes: usize) -> Code {
    after_the_driver(pass, handle, |pool| match in_service(pool.device) {
        Some(state) => state.allocator.trim_to(bytes).map(drop),
        None => Ok(()),
    })
}

//! Pools besides each device's allocator.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pageloom::hal::MemoryKind;
use pageloom::resource::{MemoryResource, PlainResource, PoolResource, Resource, WholeResource};
use pageloom::share::ShareableResource;
use pageloom::{Error, FixedPool, KeepAwake, Result, Tag};

use crate::api::forward::forward;
use crate::api::status::{guard, pageloom_status, place};
use crate::state::devices::{Slot, check_process, lock, open_slots, slot};

/// Names a pool. No number is used twice.
pub type pageloom_pool = u64;
/// In place of a pool: the device's own allocator.
pub const PAGELOOM_ALLOCATOR: pageloom_pool = 0;

/// What a pool's blocks are.
pub type pageloom_pool_kind = i32;
/// Their pages stay where they are, idle or not, as a captured graph needs.
pub const PAGELOOM_POOL_FIXED: pageloom_pool_kind = 1;
/// Each has physical memory of its own, in one mapping.
pub const PAGELOOM_POOL_WHOLE: pageloom_pool_kind = 2;
/// Each is an ordinary allocation of the driver's.
pub const PAGELOOM_POOL_PLAIN: pageloom_pool_kind = 3;
/// Each is an allocation of pinned host memory. It does not count against the device's cap.
pub const PAGELOOM_POOL_PLAIN_HOST: pageloom_pool_kind = 4;
/// Each is an allocation of shared (managed) memory. It does not count against the device's cap.
pub const PAGELOOM_POOL_PLAIN_SHARED: pageloom_pool_kind = 5;
/// Each starts as zeros, and can be exported to another process.
pub const PAGELOOM_POOL_SHAREABLE: pageloom_pool_kind = 6;

pub(crate) struct Pool {
    pub device: c_int,
    pub resource: Resource,
    pub extra: Extra,
    /// Bit `n` is set once its graphs keep an entry of the table of device `n`.
    pub keeps_on: AtomicU64,
}

/// The resource under its own type, where that can do more.
pub(crate) enum Extra {
    Nothing,
    /// One under the device's allocator.
    Fixed(FixedPool),
    /// A fixed pool over the application's functions.
    Custom(FixedPool),
    Cutting(PoolResource),
    Shareable(ShareableResource),
}

static POOLS: Mutex<BTreeMap<pageloom_pool, Arc<Pool>>> = Mutex::new(BTreeMap::new());

impl Pool {
    pub(crate) fn id(&self) -> pageloom_pool {
        self.resource.id().number()
    }

    /// Others hold on to the physical memory of its blocks, so a tag cannot sleep while it has one.
    pub(crate) fn keep_awake(&self, tag: Option<&Tag>) -> Result<Option<KeepAwake>> {
        let reason = match self.extra {
            Extra::Shareable(_) => crate::api::share::EXPORTED,
            _ => {
                "one of its blocks is in a pool whose memory stays put, so that it can be registered"
            }
        };
        let tag = tag.filter(|_| self.resource.kind() == MemoryKind::Device);
        tag.map(|tag| tag.keep_awake(reason)).transpose()
    }

    pub(crate) fn shareable(&self) -> Option<&ShareableResource> {
        match &self.extra {
            Extra::Shareable(shareable) => Some(shareable),
            _ => None,
        }
    }

    pub(crate) fn keeper(&self) -> Result<&FixedPool> {
        match &self.extra {
            Extra::Custom(fixed) => Ok(fixed),
            _ => self.fixed(),
        }
    }

    pub(crate) fn fixed(&self) -> Result<&FixedPool> {
        match &self.extra {
            Extra::Fixed(fixed) => Ok(fixed),
            _ => Err(Error::invalid(format!(
                "pool {} is not a fixed pool of the allocator",
                self.id()
            ))),
        }
    }
}

pub(crate) fn pool(id: pageloom_pool) -> Result<Arc<Pool>> {
    check_process()?;
    lock(&POOLS).get(&id).cloned().ok_or_else(|| no_such_pool(id))
}

fn no_such_pool(id: pageloom_pool) -> Error {
    Error::invalid(format!("there is no pool {id}: it was destroyed, or never made"))
}

impl Slot {
    pub(crate) fn pool(&self, id: pageloom_pool) -> Result<Arc<Pool>> {
        // The device was checked for this process, which spares a system call.
        match lock(&POOLS).get(&id) {
            Some(pool) if pool.device == self.number => Ok(Arc::clone(pool)),
            Some(pool) => Err(Error::invalid(format!(
                "pool {id} is of device {}, not {}",
                pool.device, self.number
            ))),
            None => Err(no_such_pool(id)),
        }
    }

    pub(crate) fn add_pool(&self, resource: impl MemoryResource, extra: Extra) -> pageloom_pool {
        let pool = Pool {
            device: self.number,
            resource: Resource::new(resource),
            extra,
            keeps_on: AtomicU64::new(0),
        };
        let id = pool.id();
        lock(&POOLS).insert(id, Arc::new(pool));
        id
    }
}

/// Makes an empty pool on `device`. Its device memory counts against the allocator's cap.
///
/// # Safety
///
/// `pool` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create(
    kind: pageloom_pool_kind,
    device: c_int,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create(kind, device, pool));
    guard(|| {
        // SAFETY: the caller's promise.
        let (pool, slot) = (unsafe { place(pool, "pool") }?, slot(device)?);
        let plain = |kind| slot.add_pool(PlainResource::new(slot.device(), kind), Extra::Nothing);
        pool.write(match kind {
            PAGELOOM_POOL_FIXED => {
                let fixed = FixedPool::new(&slot.allocator);
                slot.add_pool(fixed.clone(), Extra::Fixed(fixed))
            }
            PAGELOOM_POOL_WHOLE => {
                slot.add_pool(WholeResource::under(&slot.allocator), Extra::Nothing)
            }
            PAGELOOM_POOL_PLAIN => {
                slot.add_pool(PlainResource::under(&slot.allocator), Extra::Nothing)
            }
            PAGELOOM_POOL_PLAIN_HOST => plain(MemoryKind::Host),
            PAGELOOM_POOL_PLAIN_SHARED => plain(MemoryKind::Shared),
            PAGELOOM_POOL_SHAREABLE => {
                let shareable = ShareableResource::under(&slot.allocator)?;
                slot.add_pool(shareable.clone(), Extra::Shareable(shareable))
            }
            _ => return Err(Error::invalid(format!("unknown kind of pool {kind}"))),
        });
        Ok(())
    })
}

/// Makes a pool that cuts its blocks from large blocks of `upstream`, which it keeps alive. It takes
/// `initial_bytes` at once, and never more than `max_bytes`, which may be `SIZE_MAX`.
///
/// # Safety
///
/// `pool` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_pool_create_over(
    upstream: pageloom_pool,
    initial_bytes: usize,
    max_bytes: usize,
    device: c_int,
    pool: *mut pageloom_pool,
) -> pageloom_status {
    forward!(pageloom_pool_create_over(upstream, initial_bytes, max_bytes, device, pool));
    guard(|| {
        // SAFETY: the caller's promise.
        let (pool, slot) = (unsafe { place(pool, "pool") }?, slot(device)?);
        let upstream = match upstream {
            PAGELOOM_ALLOCATOR => Resource::new(slot.allocator.clone()),
            id => slot.pool(id)?.resource.clone(),
        };
        let made = PoolResource::builder(upstream)
            .initial_bytes(initial_bytes)
            .max_bytes(max_bytes)
            .build()?;
        pool.write(slot.add_pool(made.clone(), Extra::Cutting(made)));
        Ok(())
    })
}

/// Waits until the pool's frees have taken effect, and gives back what it then need not hold.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_pool_drain(pool: pageloom_pool) -> pageloom_status {
    forward!(pageloom_pool_drain(pool));
    guard(|| self::pool(pool)?.resource.drain())
}

/// Makes the pages of the destroyed fixed pools of `device` idle, which takes a wait for the device.
/// Otherwise that happens in a trim, or before memory runs out.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_reclaim(device: c_int) -> pageloom_status {
    forward!(pageloom_reclaim(device));
    guard(|| slot(device)?.allocator.reclaim())
}

/// Gives up a pool. Its live blocks stay valid, and can be freed as before.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_pool_destroy(pool: pageloom_pool) -> pageloom_status {
    forward!(pageloom_pool_destroy(pool));
    guard(|| {
        let slot = slot(self::pool(pool)?.device)?;
        let gone = lock(&POOLS).remove(&pool).ok_or_else(|| no_such_pool(pool))?;
        // SAFETY: a keeper's graphs use its blocks only while it lives.
        gone.keeper().into_iter().for_each(|keeper| unsafe { keeper.end_graphs() });
        // What it has kept is freed on streams that may be destroyed after this call. During a
        // capture the wait is refused, and a later one frees it.
        let keeps_on = gone.keeps_on.load(Ordering::Acquire);
        let keeping = open_slots().filter(|other| keeps_on >> other.number & 1 != 0);
        let first = Some(slot).filter(|_| keeps_on & !(1 << slot.number) != 0);
        first.into_iter().chain(keeping).for_each(|slot| _ = slot.allocator.synchronize());
        Ok(())
    })
}

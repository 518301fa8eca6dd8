//! The pools besides each device's allocator, by number.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use pageloom::hal::MemoryKind;
use pageloom::resource::{MemoryResource, PoolResource, Resource};
use pageloom::share::ShareableResource;
use pageloom::{Allocator, Error, FixedPool, KeepAwake, Result, Tag};

use super::process::{check_process, lock};

/// Names a pool. No number is used twice.
pub type pageloom_pool = u64;
/// In place of a pool: the device's own allocator.
pub const PAGELOOM_ALLOCATOR: pageloom_pool = 0;

/// Why a shareable block keeps its tag awake.
pub(crate) const EXPORTED: &str = "one of its blocks is exported, or can be, to another process";

pub(crate) struct Pool {
    pub device: c_int,
    pub resource: Resource,
    pub extra: Extra,
    /// Bit `n` is set once an `Owned` entry of device `n` has been deferred for this pool's graphs.
    pub keeps_on: AtomicU64,
    /// No graph uses its idle memory. This lock is held while that memory is released.
    pub has_no_graphs: Mutex<bool>,
}

/// The resource as its concrete type, for the operations that `Resource` lacks.
pub(crate) enum Extra {
    Nothing,
    /// A fixed pool in the allocator's pages.
    Fixed(FixedPool),
    Custom(Custom),
    OverAnother(PoolResource),
    Shareable(ShareableResource),
}

/// A fixed pool over the application's functions.
pub(crate) struct Custom {
    pub fixed: FixedPool,
    /// Owns the pool's chunks. Each block holds a reference, so the chunks can outlive the pool.
    pub chunks: Arc<Allocator>,
    pub is_under_cap: bool,
    pub keeps_tags_awake: bool,
}

static POOLS: Mutex<BTreeMap<pageloom_pool, Arc<Pool>>> = Mutex::new(BTreeMap::new());

impl Pool {
    pub(crate) fn id(&self) -> pageloom_pool {
        self.resource.id().number()
    }

    /// Prevents `tag` from sleeping while a block of this pool is live. A network card or another process
    /// may be using the block's physical memory.
    pub(crate) fn keep_awake(&self, tag: Option<&Tag>) -> Result<Option<KeepAwake>> {
        let reason = match self.extra {
            Extra::Shareable(_) => EXPORTED,
            Extra::Custom(Custom { keeps_tags_awake: false, .. }) => return Ok(None),
            _ => {
                "one of its blocks is in a pool whose memory must stay mapped, as it may be registered"
            }
        };
        match tag {
            Some(tag) if self.resource.kind() == MemoryKind::Device => {
                Ok(Some(tag.keep_awake(reason)?))
            }
            _ => Ok(None),
        }
    }

    pub(crate) fn shareable(&self) -> Option<&ShareableResource> {
        match &self.extra {
            Extra::Shareable(shareable) => Some(shareable),
            _ => None,
        }
    }

    pub(crate) fn custom(&self) -> Option<&Custom> {
        match &self.extra {
            Extra::Custom(custom) => Some(custom),
            _ => None,
        }
    }

    /// The fixed or custom pool, which can defer other pools' blocks for its graphs.
    pub(crate) fn keeper(&self) -> Result<&FixedPool> {
        match &self.extra {
            Extra::Custom(custom) => Ok(&custom.fixed),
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

/// As `pool`, but the pool must be on `device`. `state_of` has already checked for a fork, so this saves
/// that system call.
pub(crate) fn pool_on(device: c_int, id: pageloom_pool) -> Result<Arc<Pool>> {
    match lock(&POOLS).get(&id).ok_or_else(|| no_such_pool(id))? {
        pool if pool.device == device => Ok(Arc::clone(pool)),
        pool => {
            Err(Error::invalid(format!("pool {id} is on device {}, not {device}", pool.device)))
        }
    }
}

pub(crate) fn add(device: c_int, resource: impl MemoryResource, extra: Extra) -> pageloom_pool {
    let pool = Pool {
        device,
        resource: Resource::new(resource),
        extra,
        keeps_on: 0.into(),
        has_no_graphs: false.into(),
    };
    let id = pool.id();
    lock(&POOLS).insert(id, Arc::new(pool));
    id
}

/// Releases the idle memory of the device's fixed pools that no graph uses, and returns its bytes.
pub(super) fn release_those_without_graphs(device: c_int) -> Result<usize> {
    let (all, mut bytes): (Vec<_>, _) =
        (lock(&POOLS).values().filter(|pool| pool.device == device).cloned().collect(), 0);
    for pool in all {
        // A custom pool's function may come back here.
        if let Ok(has_no_graphs) = pool.has_no_graphs.try_lock()
            && *has_no_graphs
        {
            // SAFETY: the promise of `pageloom_pool_set_has_graphs`, which waits for this lock.
            bytes += unsafe { pool.keeper()?.release_idle() }?;
        }
    }
    Ok(bytes)
}

pub(super) fn remove(id: pageloom_pool) -> Result<Arc<Pool>> {
    lock(&POOLS).remove(&id).ok_or_else(|| no_such_pool(id))
}

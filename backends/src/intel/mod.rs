//! What the backends on Intel's two runtimes share: Level Zero, and SYCL's Unified Runtime.
//!
//! Unified Runtime is modelled on Level Zero, and on Intel's GPUs both meet the same driver's traps.
//! Each supplies the bare calls, as a [`Runtime`]. The HAL's contract is made to hold here.

mod adopted;
mod code;
mod context;
mod copy;
mod driver;
mod events;
mod link;
mod memory;
mod queues;
mod runtime;
mod stream;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, ptr};

use pageloom_hal::{Backend, BackendId, DeviceInfo, DriverInfo, Error, ProcessGuard, Result};

use crate::aligned::PaddedReservations;
pub use adopted::AdoptedStream;
#[cfg(feature = "level-zero")]
pub(crate) use code::is_ready;
pub(crate) use context::{Handle, LazyContext};
pub(crate) use driver::{Driver, level_zero};
use events::Events;
pub(crate) use link::Link;
use memory::AccessTable;
use queues::Queues;
#[cfg(feature = "sycl")]
pub(crate) use runtime::AccessCalls;
pub(crate) use runtime::{EventHandle, Runtime};

/// A backend on one of Intel's runtimes. Clones are cheap, and share it.
pub struct Intel<R: Runtime>(Arc<Shared<R>>);

struct Shared<R: Runtime> {
    id: BackendId,
    process: ProcessGuard,
    runtime: R,
    access: AccessTable,
    padded: PaddedReservations,
    queues: Queues,
    events: Events,
}

impl<R: Runtime> Intel<R> {
    pub(crate) fn new(runtime: R) -> Self {
        Self(Arc::new(Shared {
            id: BackendId::unique(),
            process: ProcessGuard::current(),
            runtime,
            access: AccessTable::default(),
            padded: PaddedReservations::default(),
            queues: Queues::default(),
            events: Events::default(),
        }))
    }

    /// The backend in `cell`, which the first call loads.
    pub(crate) fn once(cell: &OnceLock<Result<Self>>, load: fn() -> Result<R>) -> Result<Self> {
        let backend = cell.get_or_init(|| load().map(Self::new)).clone()?;
        backend.0.process.check().map(|()| backend)
    }

    /// The runtime, if this process may still call it and it has `device`.
    pub(crate) fn runtime(&self, device: u32) -> Result<&R> {
        self.0.process.check()?;
        if device >= self.device_count() {
            return Err(Error::invalid(format!("there is no {} device {device}", R::NAME)));
        }
        Ok(&self.0.runtime)
    }
}

/// Only an adopted backend is ever dropped. It leaves nothing in the application's context.
impl<R: Runtime> Drop for Shared<R> {
    fn drop(&mut self) {
        let mut devices = 0..self.runtime.device_count();
        // What the device may still be using is leaked.
        if self.process.check().is_ok() && devices.all(|device| self.finish(device).is_ok()) {
            self.queues.close_all(&self.runtime);
            // SAFETY: all work has finished, and every owner of memory held a clone of the backend.
            unsafe { self.runtime.close() };
        }
    }
}

// SAFETY: neither runtime keeps state in a thread, and the methods only ask.
unsafe impl<R: Runtime> Backend for Intel<R> {
    fn name(&self) -> &'static str {
        R::NAME
    }

    fn id(&self) -> BackendId {
        self.0.id
    }

    fn device_count(&self) -> u32 {
        self.0.runtime.device_count()
    }

    fn open(&self, device: u32) -> Result<DeviceInfo> {
        let runtime = self.runtime(device)?;
        let mut info = runtime.open(device)?;
        if let Some(driver) = runtime.intels_driver(device)? {
            driver.complete(&mut info)?;
        }
        Ok(info)
    }

    fn describe_driver(&self, device: u32) -> Result<DriverInfo> {
        let runtime = self.runtime(device)?;
        match runtime.intels_driver(device)? {
            Some(driver) => driver.describe(),
            None => Ok(DriverInfo::new(runtime.driver_version(device), Vec::new())),
        }
    }

    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        let runtime = self.runtime(device)?;
        let Some(driver) = runtime.intels_driver(device)? else {
            return Ok(runtime.free_bytes(device));
        };
        if let Some(free) = driver.free_bytes()? {
            return Ok(Some(free));
        }
        // The management interface counts the part that the driver keeps for itself as free.
        let Some(free) = runtime.free_bytes(device) else { return Ok(None) };
        let kept = runtime.open(device)?.total_bytes.saturating_sub(driver.advertised_bytes()?);
        Ok(Some(free.saturating_sub(kept)))
    }

    fn free_host_bytes(&self, _device: u32) -> Result<Option<usize>> {
        Ok(crate::ram::pinnable_bytes())
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        let runtime = self.runtime(device.max(peer))?;
        Ok(runtime.share_context(device, peer) && runtime.can_access_peer(device, peer)?)
    }
}

impl<R: Runtime> Clone for Intel<R> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<R: Runtime> fmt::Debug for Intel<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Backend({}, {} devices)", R::NAME, self.device_count())
    }
}

/// No lock here guards a change of several steps, so a panic leaves nothing half done.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Asks `get` for a count, with a null array, and then for that many items. Each starts as `blank`.
pub(crate) fn list<T: Copy>(
    blank: T,
    mut get: impl FnMut(&mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    get(&mut count, ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        get(&mut count, items.as_mut_ptr())?;
        items.truncate(count as usize);
    }
    Ok(items)
}

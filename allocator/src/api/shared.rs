//! The one allocator of each device that all of a process's libraries can share.

use std::any::{Any, type_name};
use std::collections::HashMap;

use pageloom_hal::{BackendId, Device, Error, Result};

use super::Allocator;
use crate::base::{AllocatorBackend, Mutex, PerProcess, lock};

/// The backend's id and the device's index. A wrapper of a backend has the same id, so it has the same key.
type Key = (BackendId, u32);

struct Registered {
    allocator: Box<dyn Any + Send>,
    backend_type: &'static str,
}

static ALLOCATORS: PerProcess<Mutex<HashMap<Key, Registered>>> = PerProcess::new();

impl<B: AllocatorBackend> Allocator<B> {
    /// The process's shared allocator for `device`, made on first use. It is never dropped.
    ///
    /// Its settings come from the variable `PAGELOOM_CONF`: see [`AllocatorBuilder::configure`].
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the device has a shared allocator
    /// of another backend type, such as `CudaBackend` beside `AnyBackend`.
    ///
    /// [`AllocatorBuilder::configure`]: crate::AllocatorBuilder::configure
    pub fn shared(device: &Device<B>) -> Result<Self> {
        Self::shared_or(device, || Self::builder(device).configure_from_env()?.build())
    }

    /// The process's shared allocator for `device`. If there is none yet, `make` makes it.
    pub fn shared_or(device: &Device<B>, make: impl FnOnce() -> Result<Self>) -> Result<Self> {
        device.process().check()?;
        let key = (device.backend().id(), device.index());
        if let Some(found) = lock(ALLOCATORS.get())?.get(&key) {
            return found.allocator_of(device);
        }
        let made = make()?;
        if made.device() != device {
            let message =
                format!("an allocator of {} cannot be shared for {device}", made.device());
            return Err(Error::invalid(message));
        }
        let register =
            || Registered { allocator: Box::new(made.clone()), backend_type: type_name::<B>() };
        let mut all = lock(ALLOCATORS.get())?;
        all.entry(key).or_insert_with(register).allocator_of(device)
    }
}

impl Registered {
    /// Fails for another backend type. A second allocator for that type would let the process hold twice the
    /// cap.
    fn allocator_of<B: AllocatorBackend>(&self, device: &Device<B>) -> Result<Allocator<B>> {
        self.allocator.downcast_ref().cloned().ok_or_else(|| {
            let (theirs, ours) = (self.backend_type, type_name::<B>());
            Error::invalid(format!(
                "the shared allocator of {device} has the backend type {theirs}, not {ours}: open \
                 the device as that type, or build an allocator with a cap of its own"
            ))
        })
    }
}

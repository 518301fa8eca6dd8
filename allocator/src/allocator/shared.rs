//! The one allocator of each device that all of a process's libraries can share.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use pageloom_hal::{BackendId, Device, Result};

use super::Allocator;
use crate::AllocatorBackend;
use crate::per_process::PerProcess;
use crate::sync::{Mutex, lock};

/// A wrapper of a backend has the same id as that backend, and another type.
type Key = (TypeId, BackendId, u32);

static ALLOCATORS: PerProcess<Mutex<HashMap<Key, Box<dyn Any + Send>>>> = PerProcess::new();

impl<B: AllocatorBackend> Allocator<B> {
    /// The process's shared allocator for `device`, made on first use. It is never dropped.
    ///
    /// Its settings come from the variable `PAGELOOM_CONF`: see [`AllocatorBuilder::configure`].
    ///
    /// [`AllocatorBuilder::configure`]: crate::AllocatorBuilder::configure
    pub fn shared(device: &Device<B>) -> Result<Self> {
        Self::shared_or(device, || Self::builder(device).configure_from_env()?.build())
    }

    /// The process's shared allocator for `device`. If there is none yet, `make` makes it.
    pub fn shared_or(device: &Device<B>, make: impl FnOnce() -> Result<Self>) -> Result<Self> {
        device.process().check()?;
        let key = (TypeId::of::<B>(), device.backend().id(), device.index());
        let find = |found: &Box<dyn Any + Send>| found.downcast_ref::<Self>().cloned();
        if let Some(found) = lock(ALLOCATORS.get())?.get(&key).and_then(find) {
            return Ok(found);
        }
        let made = make()?;
        if made.device() != device {
            let message = format!("an allocator of {} cannot be that of {device}", made.device());
            return Err(crate::Error::invalid(message));
        }
        match lock(ALLOCATORS.get())?.entry(key) {
            Entry::Occupied(first) => Ok(find(first.get()).unwrap_or(made)),
            Entry::Vacant(place) => {
                place.insert(Box::new(made.clone()));
                Ok(made)
            }
        }
    }
}

//! The resource that each device's libraries use when they are handed none.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use pageloom_hal::{BackendId, Device, Result};

use super::{MemoryResource, Resource};
use crate::api::Allocator;
use crate::base::{AllocatorBackend, PerProcess};

/// The key has the backend's type, since a wrapper of a backend has the same id as that backend.
type Key = (TypeId, BackendId, u32);

static CURRENT: PerProcess<RwLock<HashMap<Key, Box<dyn Any + Send + Sync>>>> = PerProcess::new();

fn key<B: AllocatorBackend>(device: &Device<B>) -> Key {
    (TypeId::of::<B>(), device.backend().id(), device.index())
}

impl<B: AllocatorBackend> Resource<B> {
    /// The current resource of `device`, for the whole process. This is [`Allocator::shared`] until another
    /// resource is [made current](Self::make_current).
    pub fn current(device: &Device<B>) -> Result<Self> {
        let key = key(device);
        let all = CURRENT.get().read().unwrap_or_else(PoisonError::into_inner);
        let chosen = all.get(&key).and_then(|any| any.downcast_ref::<Self>()).cloned();
        drop(all);
        chosen.map_or_else(|| Allocator::shared(device).map(Self::new), Ok)
    }

    /// Makes this the current resource of its device, and returns the one that was made current before. Each
    /// live block still goes back to the resource that it came from.
    pub fn make_current(&self) -> Option<Self> {
        let (key, this) = (key(self.device()), Box::new(self.clone()));
        let old = CURRENT.get().write().unwrap_or_else(PoisonError::into_inner).insert(key, this);
        old?.downcast().ok().map(|old| *old)
    }

    /// Goes back to the default for `device`. Returns the resource that was made current before.
    pub fn reset_current(device: &Device<B>) -> Option<Self> {
        let key = key(device);
        let old = CURRENT.get().write().unwrap_or_else(PoisonError::into_inner).remove(&key);
        old?.downcast().ok().map(|old| *old)
    }
}

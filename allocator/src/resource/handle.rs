//! One type for every resource.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Device, MemoryKind, Result, Stream};

use super::{MemoryResource, PoolResource, ResourceId};
use crate::api::{Allocation, Allocator};
use crate::base::AllocatorBackend;
use crate::base::UNIT;
use crate::stream::Receipt;

/// An owning handle of any [`MemoryResource`]. Clones are cheap and share the resource, and each live block
/// keeps the resource alive. Handles are equal when their resources have the same id.
pub struct Resource<B: AllocatorBackend = AnyBackend> {
    pub(super) resource: Arc<dyn MemoryResource<B>>,
    /// Set if the resource is an allocator or a `PoolResource`, whose blocks need no `Receipt` to be freed.
    allocator: Option<Allocator<B>>,
}

impl<B: AllocatorBackend> Resource<B> {
    /// Wraps `resource`, unless it is a `Resource` already.
    pub fn new(resource: impl MemoryResource<B>) -> Self {
        let any: &dyn Any = &resource;
        if let Some(handle) = any.downcast_ref::<Self>() {
            return handle.clone();
        }
        let pool = || any.downcast_ref().map(PoolResource::allocator);
        let allocator = any.downcast_ref().or_else(pool).cloned();
        Self { resource: Arc::new(resource), allocator }
    }

    /// Allocates `len` bytes, aligned to 512, for work that is queued on `stream` from now on.
    ///
    /// # Errors
    ///
    /// As for [`MemoryResource::allocate_raw`].
    #[inline]
    pub fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.allocate_aligned(len, UNIT, stream)
    }

    /// As [`allocate`](Self::allocate), at a multiple of `alignment`, a power of two up to 1 GiB.
    #[inline]
    pub fn allocate_aligned(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<Allocation<B>> {
        if let Some(allocator) = &self.allocator {
            return allocator.allocate_aligned(len, alignment, stream);
        }
        let address = self.allocate_raw(len, alignment, stream)?;
        let receipt =
            Receipt { resource: Arc::clone(&self.resource), stream: stream.clone(), alignment };
        Ok(Allocation::of_resource(receipt, address, len))
    }
}

// SAFETY: every call is the wrapped resource's.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for Resource<B> {
    fn id(&self) -> ResourceId {
        self.resource.id()
    }

    fn device(&self) -> &Device<B> {
        self.resource.device()
    }

    fn kind(&self) -> MemoryKind {
        self.resource.kind()
    }

    #[inline]
    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.resource.allocate_raw(len, alignment, stream)
    }

    #[inline]
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.resource.deallocate_raw(address, len, alignment, stream) }
    }

    fn drain(&self) -> Result<()> {
        self.resource.drain()
    }
}

impl<B: AllocatorBackend> Clone for Resource<B> {
    fn clone(&self) -> Self {
        Self { resource: Arc::clone(&self.resource), allocator: self.allocator.clone() }
    }
}

impl<B: AllocatorBackend> PartialEq for Resource<B> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl<B: AllocatorBackend> Eq for Resource<B> {}

impl<B: AllocatorBackend> Hash for Resource<B> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl<B: AllocatorBackend> fmt::Debug for Resource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resource({:?}: {} of {})", self.id(), self.kind(), self.device())
    }
}

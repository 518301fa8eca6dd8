//! Resources that forward each request to an upstream, and add one feature. They stack in any order.

mod callback;
mod limit;
mod log;
mod relay;
mod statistics;
mod tracking;

pub use callback::{CallbackAdaptor, Failure};
pub use limit::LimitAdaptor;
pub use log::LogAdaptor;
pub use statistics::{StatisticsAdaptor, StatisticsScope, Usage};
pub use tracking::{TrackedBlock, TrackingAdaptor};

/// Implements what all adaptors have in common. `$name` wraps an `Arc` of a type that has a field `relay` and
/// the methods `allocate` and `deallocate`.
macro_rules! adaptor {
    ($name:ident) => {
        impl<B: crate::base::AllocatorBackend> $name<B> {
            /// The resource that requests are forwarded to.
            pub fn upstream(&self) -> &crate::resource::Resource<B> {
                &self.0.relay.upstream
            }
        }

        // SAFETY: each block is the upstream's, allocated and freed with the same arguments.
        unsafe impl<B: crate::base::AllocatorBackend> crate::resource::MemoryResource<B>
            for $name<B>
        {
            fn id(&self) -> crate::resource::ResourceId {
                self.0.relay.id
            }

            fn device(&self) -> &pageloom_hal::Device<B> {
                self.upstream().device()
            }

            fn kind(&self) -> pageloom_hal::MemoryKind {
                self.upstream().kind()
            }

            fn allocate_raw(
                &self,
                len: usize,
                alignment: usize,
                stream: &pageloom_hal::Stream<B>,
            ) -> pageloom_hal::Result<pageloom_hal::Address> {
                self.0.allocate(len, alignment, stream)
            }

            unsafe fn deallocate_raw(
                &self,
                address: pageloom_hal::Address,
                _len: usize,
                _alignment: usize,
                stream: &pageloom_hal::Stream<B>,
            ) -> pageloom_hal::Result<()> {
                // SAFETY: the caller's promise.
                unsafe { self.0.deallocate(address, stream) }
            }

            fn drain(&self) -> pageloom_hal::Result<()> {
                self.upstream().drain()
            }
        }

        impl<B: crate::base::AllocatorBackend> Clone for $name<B> {
            fn clone(&self) -> Self {
                Self(std::sync::Arc::clone(&self.0))
            }
        }

        impl<B: crate::base::AllocatorBackend> std::fmt::Debug for $name<B> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}(over {:?})", stringify!($name), self.upstream())
            }
        }
    };
}
use adaptor;

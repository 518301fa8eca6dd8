//! Memory resources. A library takes a resource as an argument, so that the application chooses its memory.
//!
//! ```
//! use pageloom::hal::MemoryKind;
//! use pageloom::resource::{PlainResource, PoolResource, Resource};
//!
//! let device = pageloom::open_device(0)?;
//! let pinned = Resource::new(PlainResource::new(&device, MemoryKind::Host));
//! let pool = Resource::new(PoolResource::builder(pinned).max_bytes(64 << 20).build()?);
//!
//! let mut staging = pool.allocate(4096, &device.create_stream()?)?;
//! staging.write(0, b"weft")?;
//! assert_eq!(pageloom::owner_of(staging.address()).unwrap().kind, MemoryKind::Host);
//! # Ok::<(), pageloom::Error>(())
//! ```
//!
//! | resource | its blocks |
//! |---|---|
//! | [`Allocator`](crate::Allocator) | lie on pages that can be remapped while idle: the default |
//! | [`FixedPool`](crate::FixedPool) | lie on pages that never move, for captured graphs |
//! | [`WholeResource`] | are one mapping each, at an address of their own or of the caller's |
//! | [`PlainResource`] | are the driver's own allocations of device, pinned or shared memory |
//! | [`PoolResource`] | are cut from large blocks of any other resource |
//!
//! An adaptor wraps any of them, or another adaptor: [`LimitAdaptor`], [`StatisticsAdaptor`],
//! [`TrackingAdaptor`], [`LogAdaptor`] and [`CallbackAdaptor`]. A library that is handed no resource
//! takes [`Resource::current`], and a runtime with many devices keeps a [`PoolManager`].

mod adaptors;
#[cfg(feature = "cudarc-0-19")]
pub mod cudarc_0_19;
mod current;
mod handle;
mod manager;
mod plain;
mod pool;
mod trace_writer;
mod whole;

pub use crate::base::{MemoryResource, ResourceId};
pub use adaptors::{
    CallbackAdaptor, Failure, LimitAdaptor, LogAdaptor, StatisticsAdaptor, StatisticsScope,
    TrackedBlock, TrackingAdaptor, Usage,
};
pub use handle::Resource;
pub use manager::{PoolDescriptor, PoolManager};
pub use plain::PlainResource;
pub use pool::{PoolBuilder, PoolResource};
pub use trace_writer::TraceWriter;
pub use whole::WholeResource;

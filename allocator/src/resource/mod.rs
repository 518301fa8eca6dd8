//! Memory resources: what a library is handed, so that the application chooses its memory.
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
//! | [`Allocator`](crate::Allocator) | lie on pages that move when they are idle: the default |
//! | [`FixedPool`](crate::FixedPool) | lie on pages that stay put, for captured graphs |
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
mod users;
mod whole;

use std::sync::atomic::{AtomicU64, Ordering};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Device, MemoryKind, Result, Stream};

use crate::AllocatorBackend;
pub use adaptors::{
    CallbackAdaptor, Failure, LimitAdaptor, LogAdaptor, StatisticsAdaptor, StatisticsScope,
    TrackedBlock, TrackingAdaptor, Usage,
};
pub use handle::Resource;
pub use manager::{PoolDescriptor, PoolManager};
pub use plain::PlainResource;
pub use pool::{PoolBuilder, PoolResource};
pub use trace_writer::TraceWriter;
pub(crate) use users::Users;
pub use whole::WholeResource;

/// Tells resources apart. Those with one id can free each other's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceId(u64);

impl ResourceId {
    /// An id that no other resource in this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The id as a number, which is never zero.
    #[inline]
    pub fn number(self) -> u64 {
        self.0
    }
}

/// A source of memory in stream order. Wrap one in a [`Resource`] to get blocks that free themselves.
///
/// # Safety
///
/// A block from `allocate_raw` has the length and alignment that were asked for, starts at a
/// multiple of 512, and shares no byte with another live block. Work that is queued on its stream
/// after the call and before `deallocate_raw` can read and write it, while the resource lives.
/// `id`, `device` and `kind` never change.
pub unsafe trait MemoryResource<B: AllocatorBackend = AnyBackend>:
    Send + Sync + 'static
{
    /// Its identity, which its clones share.
    fn id(&self) -> ResourceId;

    /// The device whose streams it allocates on.
    fn device(&self) -> &Device<B>;

    /// Who can use its blocks.
    fn kind(&self) -> MemoryKind;

    /// Allocates `len` bytes for work that is queued on `stream` from now on. A block of no bytes
    /// has an address of its own too.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room.
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `alignment` is not a power of two
    /// up to 1 GiB, or the stream is another device's. No block has changed then.
    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address>;

    /// Frees a block behind the work that is queued now, on `stream` and on the stream that it was
    /// allocated on. It does not wait for that work.
    ///
    /// # Errors
    ///
    /// Pageloom's resources refuse an address at which none of their live blocks starts, with
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument), and change nothing.
    ///
    /// # Safety
    ///
    /// The block came from `allocate_raw` of a resource with this id, with this `len` and
    /// `alignment`, and is the caller's to free. No work on it is queued afterwards.
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()>;

    /// Waits until earlier frees have taken effect, and gives back what it then need not hold.
    fn drain(&self) -> Result<()>;
}

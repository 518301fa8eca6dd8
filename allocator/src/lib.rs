//! GPU virtual memory on any vendor's device, and an allocator that moves idle pages to where they
//! are needed. It holds hardly more than is live, and answers in tens of nanoseconds.
//!
//! ```
//! use pageloom::{Allocator, ErrorKind};
//!
//! let device = pageloom::open_device(0)?; // a GPU if there is one, else host memory
//! let allocator = Allocator::builder(&device).cap_bytes(1 << 30).build()?;
//! let (prefill, decode) = (device.create_stream()?, device.create_stream()?);
//!
//! let scratch = allocator.allocate(800 << 20, &prefill)?;
//! drop(scratch); // freed in the order of `prefill`; nobody waits
//! let cache = allocator.allocate(900 << 20, &decode)?; // takes those pages over
//!
//! let error = allocator.allocate(200 << 20, &decode).unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::OutOfMemory);
//! assert_eq!(allocator.stats().live_bytes, cache.len()); // the failure changed nothing
//! # Ok::<(), pageloom::Error>(())
//! ```
//!
//! The example `kv_cache` is the one to copy: a decoder's cache that grows in place and forks its prompt, with real
//! kernels through cudarc.
//!
//! # Three levels
//!
//! - [`Allocator`] hands out blocks in stream order. A live block's address and pages never change.
//!   The [`resource`] module has other pools, and the trait that libraries are handed.
//!   On the same pages stand a [`GrowableBuffer`] that can be forked, a [`Tag`] that sleeps and
//!   wakes, and memory to [`share`] between processes. Processes on one GPU give
//!   each other memory as [`neighbours`].
//! - [`ExpandableSegment`] is one range of addresses, whose parts you map and unmap yourself.
//! - [`hal`] has the driver's own operations, behind safe owners:
//!
//! ```
//! use pageloom::hal::{Access, PhysicalMemory, Reservation};
//!
//! let device = pageloom::open_device(0)?;
//! let page = device.granularity().recommended;
//! let addresses = Reservation::new(&device, 1024 * page)?; // costs no memory
//! let memory = PhysicalMemory::new(&device, page)?; // has no address yet
//!
//! let mut here = addresses.map(0, &memory, Access::ReadWrite)?;
//! here.write(0, b"weft")?;
//! here.unmap()?;
//!
//! let there = addresses.map(7 * page, &memory, Access::Read)?;
//! assert_eq!(there.read_to_vec(0..4)?, b"weft"); // a new address, and nothing was copied
//! # Ok::<(), pageloom::Error>(())
//! ```
//!
//! Every type is generic over the backend, with [`AnyBackend`] as the default.

// Each module imports only those before it in this order: base, heap, stream, policy, copies, socket,
// neighbours, owners, segment, pages, engine, api, growable, resource, share.
mod api;
mod base;
mod copies;
mod engine;
mod growable;
pub mod hal;
mod heap;
#[cfg(all(test, feature = "host"))]
mod interleavings;
pub mod neighbours;
mod owners;
mod pages;
mod policy;
pub mod resource;
mod segment;
pub mod share;
mod socket;
mod stream;

#[doc(hidden)]
pub use api::Charge;
pub use api::{
    Allocation, Allocator, AllocatorBuilder, Capture, Contents, CopySource, FixedPool, KeepAwake,
    PinnedBuffer, Tag, check_settings,
};
pub use base::{AllocatorBackend, Extent, Stats, without_spill};
#[doc(hidden)]
pub use base::{LowPoint, PoolUsage, Trend};
pub use growable::GrowableBuffer;
#[doc(inline)]
pub use hal::{Device, Stream};
pub use owners::{Owner, owner_of};
pub use pageloom_backends as backends;
pub use pageloom_hal::{Address, Error, ErrorKind, Result};
pub use segment::{ExpandableSegment, SegmentBuilder};

use backends::{AnyBackend, Choice};

/// Opens a device of the backend that `PAGELOOM_BACKEND` names. By default that is the first GPU
/// backend whose driver loads, or else the host's; [`Choice`] tells which, and why.
///
/// A device whose virtual memory does not work is [opened without it](pageloom_hal::Device::open_plain).
pub fn open_device(index: u32) -> Result<Device> {
    let choice = Choice::from_env()?;
    tracing::info!(backend = %choice, "chose a backend");
    open_device_of(choice.backend, index)
}

/// As [`open_device`], but it never falls back to the host's memory.
///
/// # Errors
///
/// [`ErrorKind::DriverMissing`] if the chosen backend is the host's. The error says why each GPU backend
/// was passed over.
pub fn open_gpu(index: u32) -> Result<Device> {
    let choice = Choice::from_env()?;
    if choice.kind == backends::BackendKind::Host {
        return Err(Error::new(
            ErrorKind::DriverMissing,
            format!("there is no GPU: the backend is {choice}"),
        ));
    }
    open_device_of(choice.backend, index)
}

/// As [`open_device`], on a backend of your choice.
pub fn open_device_of(backend: AnyBackend, index: u32) -> Result<Device> {
    use ErrorKind::{DeviceLost, OutOfMemory};
    match Device::open(backend.clone(), index) {
        // Drivers that cannot map a page say so with all sorts of codes.
        Err(error) if !matches!(error.kind(), OutOfMemory | DeviceLost) => {
            Device::open_plain_because(backend, index, error)
        }
        result => result,
    }
}

/// Never called. It makes this crate compile the allocator for the default backend. A build with debug
/// assertions then shares that code, where each program would otherwise compile it again.
#[cfg(debug_assertions)]
#[doc(hidden)]
pub fn instantiate(stream: &Stream) -> Result<()> {
    let allocator = Allocator::shared(stream.device())?;
    resource::Resource::new(allocator.clone()).allocate(1, stream)?.read_to_vec(0..1)?;
    allocator.trim().map(drop)
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

//! GPU virtual memory on any vendor's device: the traits that a driver implements, and safe
//! owners on top of them.
//!
//! Most programs use this crate as `pageloom::hal`, where there is an example. Depend on it
//! directly to write a backend.
//!
//! # Two layers
//!
//! - **The traits** ([`Backend`], [`VirtualMemoryBackend`], [`StreamBackend`], [`CopyBackend`],
//!   [`PlainBackend`]) are thin and mostly `unsafe`. Their contract is the strictest of all drivers'
//!   rules, so a backend need not check its arguments.
//! - **The owners** ([`Device`], [`Reservation`], [`PhysicalMemory`], [`Mapping`], [`Stream`],
//!   [`Fence`], [`PlainMemory`]) check that contract, once, for every backend. They keep each other
//!   alive, so they can be dropped in any order, and never panic in `Drop`.
//!
//! Drivers differ. Code above this crate asks for [`Capabilities`], never for a vendor.
//!
//! # Queued work
//!
//! No driver's unmap can be relied on to wait for queued work. So every safe copy here blocks until it is done, and
//! whoever queues work in `unsafe` code keeps the memory mapped until a [`Fence`] has passed.

#[cfg(not(all(unix, target_pointer_width = "64")))]
compile_error!("Pageloom needs a 64-bit Unix target");

mod backend;
#[cfg(feature = "conformance")]
pub mod conformance;
mod copy;
mod descriptor;
mod device;
mod error;
mod fence;
mod future;
mod mapping;
mod memory;
mod peers;
mod per_process;
mod plain;
mod probe;
mod process;
mod reservation;
mod stream;
mod types;

pub use backend::{Backend, CopyBackend, PlainBackend, StreamBackend, VirtualMemoryBackend};
pub use copy::Rows;
#[doc(hidden)]
pub use descriptor::Descriptor;
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use fence::Fence;
pub use future::FenceFuture;
pub use mapping::Mapping;
pub use memory::PhysicalMemory;
#[doc(hidden)]
pub use peers::PeerGroup;
#[doc(hidden)]
pub use per_process::PerProcess;
pub use plain::PlainMemory;
pub use process::ProcessGuard;
pub use reservation::Reservation;
pub use stream::Stream;
pub use types::{
    Access, Address, BackendId, Bytes, Capabilities, DeviceInfo, DriverInfo, FenceHandle,
    Granularity, Location, MemoryHandle, MemoryKind, MemoryOptions, StreamHandle, StreamInfo,
};

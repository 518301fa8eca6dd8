//! Pageloom's backends, and the choice among them.
//!
//! Each backend is a cargo feature. A GPU backend loads its driver at run time, so one binary
//! builds with no vendor toolkit and runs with or without a GPU.
//!
//! ```
//! use pageloom_backends::Choice;
//! use pageloom_hal::Device;
//!
//! let choice = Choice::from_env()?; // reads PAGELOOM_BACKEND
//! println!("{choice}"); // "host (cuda: no CUDA driver was found: ...)"
//! let device = Device::open(choice.backend, 0)?;
//! assert!(device.capabilities().virtual_memory);
//! # Ok::<(), pageloom_hal::Error>(())
//! ```

#[cfg(any(feature = "hip", feature = "level-zero", feature = "sycl"))]
mod aligned;
mod any;
#[cfg(any(feature = "hip", feature = "level-zero", feature = "sycl"))]
mod call;
mod choice;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "hip")]
mod hip;
mod host;
#[cfg(any(feature = "level-zero", feature = "sycl"))]
mod intel;
#[cfg(feature = "level-zero")]
mod level_zero;
#[cfg(any(feature = "cuda", feature = "hip", feature = "level-zero", feature = "sycl"))]
mod library;
#[cfg(any(feature = "cuda", feature = "hip", feature = "level-zero", feature = "sycl"))]
mod ram;
#[cfg(feature = "sycl")]
mod sycl;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod trial;

pub use any::AnyBackend;
pub use choice::{BackendKind, Choice};
#[cfg(feature = "cuda")]
pub use cuda::CudaBackend;
#[cfg(feature = "hip")]
pub use hip::HipBackend;
pub use host::{HostBackend, HostBuilder};
#[cfg(any(feature = "level-zero", feature = "sycl"))]
pub use intel::AdoptedStream;
#[cfg(feature = "level-zero")]
pub use level_zero::LevelZeroBackend;
#[cfg(feature = "sycl")]
pub use sycl::{SyclBackend, SyclQueue};

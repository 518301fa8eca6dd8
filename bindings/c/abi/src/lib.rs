//! Pageloom's C functions. Their interface is `include/pageloom.h`, which is generated from this crate.
//! Rust programs use the `pageloom` crate instead, and need only [`serve_cuda_allocations`] from this one.
//!
//! Each function forwards its call to the first copy of the library that the process has loaded. So
//! Python, C and every framework share one allocator for each device.

#![expect(non_camel_case_types, reason = "the names are those of the C header")]

mod api;
mod cuda;
mod state;

pub use api::*;
#[doc(hidden)]
pub use cuda::say_if_never_reached;

//! Pageloom's C functions. Their interface is `include/pageloom.h`, which is generated from this crate.
//! Rust programs use the `pageloom` crate instead.
//!
//! Each function forwards its call to the first copy of the library that the process has loaded. So
//! Python, C and every framework share one allocator for each device.

#![expect(non_camel_case_types, reason = "the names are those of the C header")]

mod api;
mod state;

pub use api::*;

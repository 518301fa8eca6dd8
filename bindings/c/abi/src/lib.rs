//! Pageloom's C functions. `include/pageloom.h` is made from this crate, and is its interface:
//! Rust programs use the `pageloom` crate.
//!
//! Each function goes to the first copy of the library in the process, so that Python, C and every
//! framework share one allocator for each device.

#![expect(non_camel_case_types, reason = "the names are those of the C header")]

mod api;
mod state;

pub use api::*;

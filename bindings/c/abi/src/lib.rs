//! Pageloom's C functions. `include/pageloom.h` is made from this crate, and is its interface:
//! Rust programs use the `pageloom` crate.
//!
//! Each function goes to the first copy of the library in the process, so that Python, C and every
//! framework share one allocator for each device.

#![expect(non_camel_case_types, reason = "the names are those of the C header")]

mod blocks;
mod cache;
mod devices;
mod forward;
mod growable;
mod gzip;
mod info;
mod owned;
mod pools;
mod recorder;
mod setup;
mod share;
mod status;
mod streams;
mod tags;
mod upstream;

pub use blocks::*;
pub use growable::*;
pub use info::*;
pub use pools::*;
pub use setup::*;
pub use share::*;
pub use status::*;
pub use streams::*;
pub use tags::*;
pub use upstream::*;

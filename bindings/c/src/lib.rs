//! Packs the C functions into `libpageloom`. They are in a crate of their own, since the Python
//! extension has them too.

pub use pageloom_abi::*;

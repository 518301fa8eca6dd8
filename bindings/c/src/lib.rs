//! Builds `libpageloom`. The C functions are in a separate crate, `pageloom-abi`, since the Python
//! extension exports them too.

pub use pageloom_abi::*;

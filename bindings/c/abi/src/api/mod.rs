//! The C functions. Each checks its arguments, and hands the call to the library's state.

pub(crate) mod blocks;
pub(crate) mod custom;
pub(crate) mod forward;
pub(crate) mod growable;
pub(crate) mod info;
pub(crate) mod pools;
pub(crate) mod setup;
pub(crate) mod share;
pub(crate) mod status;
pub(crate) mod streams;
pub(crate) mod tags;

pub use blocks::*;
pub use custom::*;
pub use growable::*;
pub use info::*;
pub use pools::*;
pub use setup::*;
pub use share::*;
pub use status::*;
pub use streams::*;
pub use tags::*;

//! The C functions. Each checks its arguments, and hands the call to the library's state.

mod blocks;
mod custom;
pub(crate) mod forward;
mod growable;
mod info;
mod last_failure;
mod pools;
mod setup;
mod share;
mod spill;
mod status;
mod streams;
mod tags;
mod turns;
mod usage;

pub use blocks::*;
pub use custom::*;
pub use growable::*;
pub use info::*;
pub use last_failure::*;
pub use pools::*;
pub use setup::*;
pub use share::*;
pub use spill::*;
pub use status::*;
pub use streams::*;
pub use tags::*;
pub use turns::*;
pub use usage::*;

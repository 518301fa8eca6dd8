//! The plain types and the locks that all other modules share.

pub(crate) mod extent;
pub(crate) mod per_process;
pub(crate) mod request;
pub(crate) mod stats;
pub(crate) mod sync;

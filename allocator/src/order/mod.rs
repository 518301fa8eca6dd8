//! Stream order.

pub(crate) mod pending;
pub(crate) mod point;
pub(crate) mod timeline;

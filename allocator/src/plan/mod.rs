//! The choices of a miss.

pub(crate) mod policy;
pub(crate) mod views;

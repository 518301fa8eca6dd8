//! The library's state.

pub(crate) mod cache;
pub(crate) mod devices;
pub(crate) mod gzip;
pub(crate) mod owned;
pub(crate) mod recorder;

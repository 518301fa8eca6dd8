//! What the library keeps between calls. Each file imports only those before it in this order:
//! process, gzip, recorder, pools, graphs, owned, cache, streams, threads, tags, device, devices, custom.

pub(crate) mod cache;
pub(crate) mod custom;
pub(crate) mod device;
pub(crate) mod devices;
mod graphs;
mod gzip;
pub(crate) mod owned;
pub(crate) mod pools;
pub(crate) mod process;
pub(crate) mod recorder;
pub(crate) mod streams;
pub(crate) mod tags;
mod threads;

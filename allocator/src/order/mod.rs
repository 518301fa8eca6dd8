//! Stream order: when freed memory is safe to reuse, and who may wait for it.

mod gate;
mod pending;
mod point;
mod receipt;
mod timeline;

pub(crate) use gate::{Announcement, Capturing, Gate, Pass, Wait, Witness};
pub(crate) use pending::Pending;
pub(crate) use point::StreamPoint;
pub(crate) use receipt::{Receipt, is_being_dropped};
pub(crate) use timeline::Timeline;

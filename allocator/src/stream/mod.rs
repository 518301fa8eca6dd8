//! Stream order: when freed memory is safe to reuse, and who may wait for it.

mod capture_guard;
mod deferred;
mod receipt;
mod sync_point;
mod timeline;

pub(crate) use capture_guard::{
    Announcement, CaptureGuard, CaptureSource, Capturing, Permit, Wait,
};
pub(crate) use deferred::Deferred;
pub(crate) use receipt::{Receipt, is_being_dropped};
pub(crate) use sync_point::{SyncPoint, is_granted};
pub(crate) use timeline::Timeline;

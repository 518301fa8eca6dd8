//! Frees a resource's block after the work of any number of streams.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pageloom_hal::{Address, Error, Result, Stream};

use super::{CaptureGuard, SyncPoint};
use crate::base::{AllocatorBackend, MemoryResource};

/// The resource that a block came from, and the arguments that its free needs.
pub(crate) struct Receipt<B: AllocatorBackend> {
    pub resource: Arc<dyn MemoryResource<B>>,
    pub stream: Stream<B>,
    pub alignment: usize,
}

thread_local! {
    /// The block whose owner this thread is dropping. The free goes through adaptors, including the user's
    /// own, so it cannot carry this as an argument.
    static DROPPING: Cell<Option<Address>> = const { Cell::new(None) };
}

/// Whether the free of `block` comes from a drop, which cannot try again after a refusal.
pub(crate) fn is_being_dropped(block: Address) -> bool {
    DROPPING.get() == Some(block)
}

impl<B: AllocatorBackend> Receipt<B> {
    /// Frees a block whose owner is being dropped, after the work on its own stream and on the `others`.
    pub(crate) fn free(&self, address: Address, len: usize, others: &[Stream<B>]) {
        let free = || {
            // `deallocate_raw` takes one stream besides the block's own, and `follow` orders the rest. A
            // transient stream is the best one to hand over, since no fence can be recorded on it here.
            let last =
                others.iter().max_by_key(|other| other.is_transient()).unwrap_or(&self.stream);
            for other in others.iter().filter(|&other| other != last) {
                self.follow(other)?;
            }
            // SAFETY: these are the arguments that the block was allocated with, and its owner is
            // being dropped.
            unsafe { self.resource.deallocate_raw(address, len, self.alignment, last) }
        };
        let outer = DROPPING.replace(Some(address));
        let freed = catch_unwind(AssertUnwindSafe(free))
            .unwrap_or_else(|_| Err(Error::invalid("its resource panicked")));
        DROPPING.set(outer);
        if let Err(error) = freed
            && self.stream.device().process().check().is_ok()
        {
            tracing::warn!(%error, %address, "a block was leaked");
        }
    }

    /// Orders the block's free after the work on `other`. The block's stream waits for a fence if `other` has
    /// one and the block's stream is not transient. Otherwise the host waits.
    fn follow(&self, other: &Stream<B>) -> Result<()> {
        let (point, device) = (SyncPoint::at_a_free(other), self.stream.device());
        match point.fence() {
            Some(fence) if !self.stream.is_transient() => self.stream.wait(&fence),
            _ if point.wait(&CaptureGuard::of(device).with_waits(None))? => Ok(()),
            _ => Err(Error::invalid("one of its streams takes no fence, and cannot be waited for")),
        }
    }
}

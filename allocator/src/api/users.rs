//! The streams that a plain allocation, a whole mapping or a growable buffer is used on.

use pageloom_hal::Stream;

use super::Allocator;
use crate::base::{AllocatorBackend, ResourceId, add_other};
use crate::engine::{Freed, Memory};
use crate::stream::SyncPoint;

pub(crate) struct Users<B: AllocatorBackend> {
    own: Stream<B>,
    others: Vec<Stream<B>>,
}

impl<B: AllocatorBackend> Users<B> {
    pub(crate) fn new(own: &Stream<B>) -> Self {
        Self { own: own.clone(), others: Vec::new() }
    }

    pub(crate) fn own(&self) -> &Stream<B> {
        &self.own
    }

    pub(crate) fn others(&self) -> &[Stream<B>] {
        &self.others
    }

    pub(crate) fn add(&mut self, stream: &Stream<B>) {
        add_other(&mut self.others, &self.own, stream);
    }

    /// Frees each of `all`, deferred until these streams have finished the work that is already queued.
    pub(crate) fn free(&self, all: Vec<Memory<B>>, owner: ResourceId, allocator: &Allocator<B>) {
        if all.is_empty() {
            return;
        }
        let streams = self.others.iter().chain([&self.own]);
        let mut points: Vec<_> = streams.map(SyncPoint::at_a_free).collect();
        // Device order is for frameworks' tensors, which can be blocks but never growable buffers.
        let is_a_block = matches!(all[..], [Memory::Whole(_) | Memory::Plain(_)]);
        if is_a_block && allocator.engine().guard.has_device_order() {
            points.push(SyncPoint::of_device(allocator.device()));
        }
        let stream = if self.others.is_empty() { Some(self.own.id()) } else { None };
        for memory in all {
            allocator.own_memory().free(Freed { memory, owner, stream }, points.clone());
        }
    }
}

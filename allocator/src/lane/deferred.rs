//! Freed blocks that other streams may still be using. They keep their addresses and their pages.

use pageloom_hal::{Result, Stream};

use super::{LaneState, Locked, Placed};
use crate::AllocatorBackend;
use crate::order::point::Marker;
use crate::resource::ResourceId;

impl<B: AllocatorBackend> LaneState<B> {
    /// Holds a block back until `others` have passed this point. Says whether a page now needs a
    /// fence.
    #[cold]
    pub(super) fn defer(&mut self, placed: Placed, len: usize, others: &[Stream<B>]) -> bool {
        let markers = others.iter().map(|stream| Marker::record(stream, None)).collect();
        self.deferred.push((placed, len), markers);
        // Without this, a job that never misses would pile up fences.
        let mut left_a_page_idle = false;
        while let Some((placed, _)) = self.deferred.pop_passed() {
            left_a_page_idle |= self.reclaim(placed);
        }
        left_a_page_idle
    }

    pub(super) fn reclaim_deferred(&mut self, in_use: Option<&Stream<B>>) -> Result<()> {
        let (passed, result) = self.deferred.take_passed(in_use, |_| true);
        for (placed, _) in passed {
            self.reclaim(placed);
        }
        result
    }

    pub(crate) fn deferred_bytes(&self) -> usize {
        let kept = self.kept.iter().map(|&(.., len)| len);
        self.deferred.iter().map(|entry| entry.item.1).chain(kept).sum()
    }

    pub(crate) fn deferred_markers(&self) -> impl Iterator<Item = &Marker<B>> {
        self.deferred.iter().flat_map(|entry| &entry.markers)
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    /// Frees a block that the graphs of the fixed domain `keeper` may go on using.
    pub(super) fn keep(&mut self, keeper: ResourceId, placed: Placed, len: usize) {
        self.leave(placed, len);
        self.kept.push((keeper, placed, len));
        if self.live_block_count == 0 {
            self.record_last_chance();
        }
    }

    /// What was kept for the domain `closed` comes back when the device was synchronised.
    pub(crate) fn stop_keeping(&mut self, closed: ResourceId) {
        let (stream, usable) = (&self.lane.stream, self.can_be_fenced(false));
        let LaneState { kept, deferred, timeline, last_free, eager, .. } = &mut *self.state;
        let marker = Marker::unfenced(stream.device());
        for (_, placed, len) in kept.extract_if(.., |(keeper, ..)| *keeper == closed) {
            deferred.push((placed, len), vec![marker.clone()]);
            // Its pages will be stamped with the last free's epoch.
            timeline.close(if *eager { *last_free } else { 0 }, stream, usable);
        }
    }

    /// Makes this lane's stream wait, on the device, for the oldest deferred block that has
    /// fences, and reclaims it. Says whether there was one. The stream must be known to be alive.
    pub(crate) fn wait_for_a_deferred_block(&mut self) -> Result<bool> {
        let fenced = |markers: &[Marker<B>]| markers.iter().all(|marker| marker.fence().is_some());
        let Some(entry) = self.deferred.take_first(|entry| fenced(&entry.markers)) else {
            return Ok(false);
        };
        if let Err(error) = self.wait_on_device(&entry.markers) {
            self.deferred.push(entry.item, entry.markers);
            return Err(error);
        }
        self.reclaim(entry.item.0);
        Ok(true)
    }
}

//! Freed blocks that other streams may still be using. They keep their addresses and their pages.

use pageloom_hal::{Result, Stream};

use super::{LaneState, Locked, Marker, Place};
use crate::AllocatorBackend;

pub(super) struct Deferred<B: AllocatorBackend> {
    place: Place,
    len: usize,
    /// One for each other stream that has not been seen to pass the free.
    markers: Vec<Marker<B>>,
}

impl<B: AllocatorBackend> Deferred<B> {
    /// Afterwards the first marker, which a host waits for next, is one that had not passed.
    fn has_passed(&mut self) -> Result<bool> {
        while let Some(marker) = self.markers.first() {
            if !marker.has_passed()? {
                return Ok(false);
            }
            self.markers.swap_remove(0);
        }
        Ok(true)
    }
}

impl<B: AllocatorBackend> LaneState<B> {
    /// Holds a block back until `others` have passed this point. Says whether a page now needs a
    /// fence.
    #[cold]
    pub(super) fn defer(&mut self, place: Place, len: usize, others: &[Stream<B>]) -> bool {
        let markers = others.iter().map(|stream| Marker::record(stream, None)).collect();
        self.deferred.push_back(Deferred { place, len, markers });
        // Without this, a job that never misses would pile up fences.
        let mut left_a_page_idle = false;
        while let Some(oldest) = self.deferred.front_mut()
            && oldest.has_passed().unwrap_or(false)
        {
            let place = oldest.place;
            self.deferred.pop_front();
            left_a_page_idle |= self.reclaim(place);
        }
        left_a_page_idle
    }

    pub(super) fn reclaim_deferred(&mut self) -> Result<()> {
        for _ in 0..self.deferred.len() {
            if self.deferred[0].has_passed()? {
                let place = self.deferred[0].place;
                self.deferred.pop_front();
                self.reclaim(place);
            } else {
                self.deferred.rotate_left(1);
            }
        }
        Ok(())
    }

    pub(crate) fn deferred_bytes(&self) -> usize {
        self.deferred.iter().map(|block| block.len).sum()
    }

    pub(crate) fn deferred_markers(&self) -> impl Iterator<Item = &Marker<B>> {
        self.deferred.iter().flat_map(|block| &block.markers)
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    /// Makes this lane's stream wait, on the device, for the oldest deferred block that has
    /// fences, and reclaims it. Says whether there was one. The stream must be known to be alive.
    pub(crate) fn wait_for_a_deferred_block(&mut self) -> Result<bool> {
        let fenced =
            |block: &Deferred<B>| block.markers.iter().all(|marker| marker.fence().is_some());
        let Some(index) = self.deferred.iter().position(fenced) else { return Ok(false) };
        let (place, markers) = (self.deferred[index].place, self.deferred[index].markers.clone());
        self.wait_on_device(&markers)?;
        self.deferred.remove(index);
        self.reclaim(place);
        Ok(true)
    }
}

//! When a lane's idle pages were last used, and how to wait for that.

use pageloom_hal::{Error, Result, Stream};

use super::{LaneState, Locked};
use crate::AllocatorBackend;
use crate::fit::Page;
use crate::order::point::Marker;

/// A fence costs several hits' time. If no other lane has missed during so many, they are put off.
const FENCES_FOR_TAKERS: u64 = 1024;

impl<B: AllocatorBackend> LaneState<B> {
    /// The epoch that covers the last use of one of its idle pages.
    pub(crate) fn epoch_of(&self, page: &Page) -> u64 {
        if self.eager { page.epoch } else { self.last_free }
    }

    /// Whether it has no block, and no work that touches a page.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.live_block_count == 0
            && self.deferred.is_empty()
            && self.kept.is_empty()
            && self.timeline.has_passed(self.last_free)
    }

    /// The markers behind every idle page and deferred block. The lane was refreshed.
    pub(crate) fn markers_behind_frees(&self) -> impl Iterator<Item = &Marker<B>> {
        // A free that left no page idle may have no marker yet.
        let last = self.timeline.marker(self.last_free.min(self.timeline.current() - 1));
        self.deferred_markers().chain(last)
    }

    /// Every marker that can be without a fence.
    pub(crate) fn open_markers(&self) -> impl Iterator<Item = &Marker<B>> {
        self.deferred_markers().chain(self.timeline.last_marker())
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    /// Whether its idle pages are its alone, and stay where they are.
    pub(crate) fn is_pinned(&self) -> bool {
        (self.lane.domain.is_fixed() && !self.closed) || (self.asleep && self.page_bytes() > 0)
    }

    /// Whether any thread can use its stream now. No stream is destroyed before its blocks are freed.
    pub(crate) fn stream_is_alive(&self) -> bool {
        let stream = &self.lane.stream;
        stream.is_durable() || (self.live_block_count > 0 && !stream.is_per_thread())
    }

    /// Whether a fence can be put on its stream now, and would cover all work on its pages. None
    /// covers a graph, which replays on any stream.
    pub(crate) fn can_be_fenced(&self, in_use: bool) -> bool {
        !self.lane.domain.is_fixed() && (in_use || self.stream_is_alive())
    }

    /// Nobody will allocate in its domain again.
    pub(crate) fn close(&mut self) {
        self.closed = true;
        if self.lane.domain.is_fixed() {
            self.last_free = self.timeline.current();
        }
    }

    /// Ends the current epoch with a fence. The stream must be known to be alive.
    #[inline(never)]
    pub(super) fn record(&mut self) -> u64 {
        self.state.timeline.record(&self.lane.stream)
    }

    /// Makes the stream wait for `markers` on the device, and returns an epoch that covers them.
    /// They are all fences, and the stream must be known to be alive.
    pub(crate) fn wait_on_device(&mut self, markers: &[Marker<B>]) -> Result<u64> {
        let stream = &self.lane.stream;
        markers.iter().filter_map(Marker::fence).try_for_each(|fence| stream.wait(fence))?;
        self.last_free = self.record();
        Ok(self.last_free)
    }

    /// Records the fence of a free that has left a page idle.
    #[inline(never)]
    pub(super) fn record_for_takers(&mut self) {
        self.record();
        self.fences_left = self.fences_left.saturating_sub(1);
        self.eager = self.fences_left > 0;
    }

    /// The last block was freed, after which the stream's owner may destroy it.
    #[inline]
    pub(super) fn record_last_chance(&mut self) {
        if !self.eager && !self.lane.stream.is_durable() && !self.lane.domain.is_fixed() {
            self.record();
        }
    }

    /// Another lane looks for pages, so for a while each idle page gets a fence at once.
    pub(crate) fn expect_takers(&mut self) {
        if self.lane.domain.is_fixed() {
            return;
        }
        if !self.eager {
            let usable = self.can_be_fenced(false);
            let LaneState { timeline, arenas, last_free, .. } = &mut *self.state;
            timeline.close(*last_free, &self.lane.stream, usable);
            arenas.iter_mut().for_each(|arena| arena.stamp_all(*last_free));
        }
        (self.eager, self.fences_left) = (true, self.fences_left.max(FENCES_FOR_TAKERS));
    }

    /// Learns how far the streams have come. `in_use` is a stream that the caller has passed in,
    /// so that it is alive.
    pub(crate) fn refresh(&mut self, in_use: Option<&Stream<B>>) -> Result<()> {
        self.reclaim_deferred(in_use)?;
        if self.is_pinned() {
            return Ok(());
        }
        let usable = self.can_be_fenced(in_use == Some(&self.lane.stream));
        let LaneState { timeline, left_views, last_free, eager, .. } = &mut *self.state;
        // An eager lane has a marker for each idle page already.
        timeline.close(if *eager { 0 } else { *last_free }, &self.lane.stream, usable);
        timeline.poll()?;
        left_views.retain(|_, epoch| !timeline.has_passed(*epoch));
        Ok(())
    }

    pub(super) fn wait_for_frees(&mut self) -> Result<()> {
        let (stream, last_free, usable) =
            (&self.lane.stream, self.last_free, self.can_be_fenced(false));
        self.state.timeline.close(last_free, stream, usable);
        let is_capturing = || Ok::<_, Error>(self.stream_is_alive() && stream.is_capturing()?);
        if self.markers_behind_frees().next().is_some()
            && (self.open_markers().any(Marker::may_be_in_a_capture) || is_capturing()?)
        {
            return Err(Error::invalid("a graph is being captured"));
        }
        self.markers_behind_frees().try_for_each(Marker::wait)
    }
}

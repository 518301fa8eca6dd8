//! When a request may wait for freed memory, and for what.

use super::survey::Readiness;
use super::world::World;
use super::{Errand, Tries};
use crate::AllocatorBackend;
use crate::lane::Locked;
use crate::order::point::Marker;

/// A request waits this often for the oldest fence alone, which is the least that may do.
const SHORT_WAITS: usize = 32;
/// Then it waits this often for every free so far. Other threads may go on freeing for ever.
const LONG_WAITS: usize = 8;

impl<B: AllocatorBackend> World<'_, B> {
    /// Whether the lane's stream is known to be alive, and can be given a wait.
    pub(super) fn may_wait_on_device(&self, lane: usize, own: usize) -> bool {
        self.store.policy.settings.waits
            && self.lanes[lane].can_be_fenced(lane == own)
            && self.lanes[lane].lane.stream.is_capturing().is_ok_and(|is| !is)
    }

    /// A wait on the host could break a capture, or wait for work that is never launched.
    fn may_wait_on_host(&self, own: Option<usize>) -> bool {
        self.store.policy.settings.waits && !self.sees_a_capture(own)
    }

    fn sees_a_capture(&self, own: Option<usize>) -> bool {
        let lanes = self.lanes.iter().enumerate();
        let mut alive = lanes.filter(|(index, lane)| own == Some(*index) || lane.stream_is_alive());
        alive.any(|(_, lane)| lane.lane.stream.is_capturing().unwrap_or(false))
    }

    /// The application says that none of its streams is capturing, which some cannot be asked.
    pub(super) fn forget_captures(&self) {
        self.lanes.iter().flat_map(|lane| lane.open_markers()).for_each(Marker::forget_capture);
    }

    /// Whether a capture is announced, or is seen on a stream that can be asked.
    pub(super) fn knows_of_a_capture(&self, own: Option<usize>) -> bool {
        self.store.capture_count > 0 || self.sees_a_capture(own)
    }

    /// Whether a capture may be under way, also on a stream that cannot be asked.
    fn may_be_capturing(&self, own: Option<usize>) -> bool {
        self.knows_of_a_capture(own)
            || self
                .lanes
                .iter()
                .flat_map(|lane| lane.open_markers())
                .any(Marker::may_be_in_a_capture)
    }

    /// To synchronise the device breaks any capture.
    pub(super) fn may_synchronize(&self, own: Option<usize>) -> bool {
        self.store.policy.settings.waits && !self.may_be_capturing(own)
    }

    /// The markers behind every idle page and deferred block that the host may wait for.
    pub(super) fn markers_behind_frees(&self, own: Option<usize>) -> Vec<Marker<B>> {
        let lanes: &[Locked<'_, B>] = if self.may_wait_on_host(own) { &self.lanes } else { &[] };
        let (markers, any) =
            (lanes.iter().flat_map(|lane| lane.markers_behind_frees()), self.may_synchronize(own));
        markers.filter(|marker| any || marker.fence().is_some()).cloned().collect()
    }

    /// Asks the caller to wait for the next thing that could make memory available, if any.
    pub(super) fn wait_on_host(&mut self, own: Option<usize>, tries: &Tries) -> Option<Errand<B>> {
        if !self.may_wait_on_host(own) || tries.wait_count >= SHORT_WAITS + LONG_WAITS {
            return None;
        }
        let mut pieces = self.survey(None);
        pieces.retain(|piece| piece.readiness != Readiness::Passed);
        pieces.sort_by_key(|piece| (piece.lane, piece.page.epoch));
        let any = self.may_synchronize(own);
        let oldest = pieces
            .iter()
            .filter_map(|piece| self.lanes[piece.lane].timeline.marker(piece.page.epoch))
            .chain(self.lanes.iter().flat_map(|lane| lane.deferred_markers()))
            .find(|marker| any || marker.fence().is_some())?;
        let markers = match tries.wait_count < SHORT_WAITS {
            true => vec![oldest.clone()],
            false => self.markers_behind_frees(own),
        };
        self.store.stats.host_wait_count += 1;
        Some(Errand::Wait(markers))
    }
}

//! The pool with every lane locked.

use std::sync::Arc;

use pageloom_hal::{Bytes, Error, ErrorKind, Result};

use super::survey::{Piece, Readiness};
use super::{Attempt, Store};
use crate::AllocatorBackend;
use crate::fit::Page;
use crate::lane::{Class, Lane, Locked, Marker};

pub(super) struct World<'a, B: AllocatorBackend> {
    pub lanes: Vec<Locked<'a, B>>,
    pub store: &'a mut Store<B>,
}

impl<'a, B: AllocatorBackend> World<'a, B> {
    pub(super) fn lock(lanes: &'a [Arc<Lane<B>>], store: &'a mut Store<B>) -> Result<Self> {
        let mut lanes = lanes.iter().map(|lane| lane.lock()).collect::<Result<Vec<_>>>()?;
        // A fence that is recorded late stands behind all newer work, and has seldom passed. That
        // costs nothing only if no other stream wants the page, and a move needs no unmap.
        let late_fences = lanes.len() == 1 && store.policy.settings.aliasing;
        lanes.iter_mut().for_each(|lane| lane.allow_late_fences(late_fences));
        Ok(Self { lanes, store })
    }

    /// Whether nobody can allocate on the lane again, and nothing uses its pages.
    pub(super) fn is_abandoned(&self, lane: usize) -> bool {
        self.lanes[lane].is_at_rest() && self.lanes[lane].stream.is_last_clone()
    }

    /// Unlocks the lanes, and lists those that are abandoned and have no page.
    pub(super) fn into_spent_lanes(self) -> Vec<usize> {
        let is_empty =
            |lane: usize| self.lanes[lane].arenas().all(|(_, arena)| arena.pages().is_empty());
        (0..self.lanes.len()).filter(|&lane| self.is_abandoned(lane) && is_empty(lane)).collect()
    }

    pub(super) fn live_bytes(&self) -> usize {
        self.lanes.iter().map(|lane| lane.live_bytes).sum()
    }

    pub(super) fn deferred_bytes(&self) -> usize {
        self.lanes.iter().map(|lane| lane.deferred_bytes()).sum()
    }

    /// Learns how far every stream has come. `own` is the lane whose stream the caller passed in.
    pub(super) fn refresh(&mut self, own: Option<usize>) -> Result<()> {
        self.lanes
            .iter_mut()
            .enumerate()
            .try_for_each(|(index, lane)| lane.refresh(own == Some(index)))
    }

    /// Counts a new block of `len` bytes on the lane `own`, and keeps the peak exact.
    pub(super) fn count_live(&mut self, own: usize, len: usize) {
        self.lanes[own].live_bytes += len;
        self.lanes[own].live_block_count += 1;
        let live = self.live_bytes();
        let peak = &mut self.store.stats.peak_live_bytes;
        *peak = live.max(*peak);

        // The lane gets what it lacks, and as much again as it has if others can spare it, so that
        // it comes back here only a few times while it grows.
        let wanted = self.lanes[own].live_bytes.saturating_mul(2);
        let unassigned = *peak - self.lanes.iter().map(|lane| lane.allowance).sum::<usize>();
        let mut allowance = self.lanes[own].allowance + unassigned;
        if allowance < self.lanes[own].live_bytes {
            for (_, lane) in self.lanes.iter_mut().enumerate().filter(|&(index, _)| index != own) {
                let spared = (lane.allowance - lane.live_bytes).min(wanted - allowance);
                lane.allowance -= spared;
                allowance += spared;
            }
        }
        self.lanes[own].allowance = allowance;
    }

    /// Hands the idle pages among `pieces` to the arena `class` of the lane `own`, whose stream
    /// first waits, on the device, for those that another stream may still use.
    pub(super) fn hand_over(&mut self, pieces: &[Piece], own: usize, class: Class) -> Result<()> {
        let mut awaited = Vec::new();
        for (index, lane) in self.lanes.iter().enumerate() {
            let fenced = pieces
                .iter()
                .filter(|piece| piece.lane == index && piece.readiness == Readiness::Fenced);
            let epoch = fenced.map(|piece| piece.page.epoch).max();
            awaited.extend(epoch.and_then(|epoch| lane.timeline.marker(epoch)).cloned());
        }
        let after_waits =
            if awaited.is_empty() { 0 } else { self.lanes[own].wait_on_device(&awaited)? };
        self.store.stats.device_wait_count += awaited.len() as u64;

        let moving = |piece: &&Piece| piece.is_page && (piece.lane, piece.class) != (own, class);
        let moving: Vec<_> = pieces.iter().filter(moving).collect();
        for run in
            moving.chunk_by(|a, b| (a.page.end, a.lane, a.class) == (b.page.start, b.lane, b.class))
        {
            let with_own_epoch = |piece: &&Piece| match piece.readiness {
                Readiness::Passed => Page { epoch: 0, ..piece.page },
                Readiness::Ordered => piece.page,
                Readiness::Fenced | Readiness::Unfenced => {
                    Page { epoch: after_waits, ..piece.page }
                }
            };
            let pages: Vec<_> = run.iter().map(with_own_epoch).collect();
            self.lanes[run[0].lane]
                .arena(run[0].class)
                .take(pages[0].start..pages[pages.len() - 1].end);
            self.lanes[own].arena(class).give(&pages);
        }
        Ok(())
    }

    /// How many more bytes of pages can be created.
    pub(super) fn room(&self) -> usize {
        let Store { ledger, device_is_tight, .. } = &*self.store;
        let free = device_is_tight.then(|| ledger.device.free_bytes().ok().flatten()).flatten();
        ledger.room().min(free.unwrap_or(usize::MAX))
    }

    /// Whether the lane's stream is known to be alive, and can be given a wait.
    pub(super) fn may_wait_on_device(&self, lane: usize, own: usize) -> bool {
        let stream = self.lanes[lane].stream;
        self.store.policy.settings.waits
            && (lane == own || stream.is_durable())
            && stream.is_capturing().is_ok_and(|is| !is)
    }

    /// A wait on the host could break a capture, or wait for work that is never launched.
    pub(super) fn may_wait_on_host(&self, own: Option<usize>) -> bool {
        let mut alive = self
            .lanes
            .iter()
            .enumerate()
            .filter(|(index, lane)| own == Some(*index) || lane.stream.is_durable());
        self.store.policy.settings.waits
            && !alive.any(|(_, lane)| lane.stream.is_capturing().unwrap_or(false))
    }

    /// Asks the caller to wait for the next thing that could make memory available, if any.
    pub(super) fn wait_on_host<T>(&mut self, own: Option<usize>) -> Option<Attempt<T, B>> {
        if !self.may_wait_on_host(own) {
            return None;
        }
        let pieces = self.survey(None);
        let oldest = pieces
            .iter()
            .filter(|piece| piece.readiness != Readiness::Passed)
            .min_by_key(|piece| (piece.lane, piece.page.epoch));
        let marker: &Marker<B> = oldest
            .and_then(|piece| self.lanes[piece.lane].timeline.marker(piece.page.epoch))
            .or_else(|| self.lanes.iter().find_map(|lane| lane.deferred_markers().next()))?;
        let attempt = Attempt::WaitFor(marker.clone());
        self.store.stats.host_wait_count += 1;
        Some(attempt)
    }

    /// The error for a request of `len` bytes, after every idle page was tried. `refusal` is the
    /// driver's last, if it was the driver that said no.
    pub(super) fn out_of_memory(&self, len: usize, refusal: Option<Error>) -> Error {
        let pieces = self.survey(None);
        let bytes = |passed| {
            pieces
                .iter()
                .filter(move |piece| (piece.readiness == Readiness::Passed) == passed)
                .map(Piece::size)
                .sum::<usize>()
        };
        let ledger = &self.store.ledger;
        let free = match ledger.device.free_bytes() {
            Ok(Some(free)) => {
                format!("{} of {} free", Bytes(free), Bytes(ledger.device.total_bytes()))
            }
            _ => format!("{} in all", Bytes(ledger.device.total_bytes())),
        };
        let what =
            if refusal.as_ref().is_some_and(|error| error.kind() == ErrorKind::OutOfAddressSpace) {
                "addresses"
            } else {
                "memory"
            };
        let message = format!(
            "out of {what}: cannot allocate {} on {}: {} is live, {} is idle, {} waits on a fence, \
             {} is held under a cap of {}, and the device has {free}",
            Bytes(len),
            ledger.device,
            Bytes(self.live_bytes()),
            Bytes(bytes(true)),
            Bytes(bytes(false) + self.deferred_bytes()),
            Bytes(ledger.held_bytes()),
            Bytes(ledger.cap_bytes),
        );
        refusal.map_or_else(
            || Error::new(ErrorKind::OutOfMemory, &message),
            |error| error.context(&message),
        )
    }
}

//! The pool with every lane locked.

use std::ops::Range;
use std::sync::Arc;

use pageloom_hal::{Bytes, Error, ErrorKind, Result};

use super::Store;
use super::survey::{Piece, Readiness};
use crate::fit::Page;
use crate::lane::{Class, Lane, Locked, Place, Placed, Request};
use crate::{AllocatorBackend, owners};

pub(super) struct World<'a, B: AllocatorBackend> {
    pub lanes: Vec<Locked<'a, B>>,
    pub store: &'a mut Store<B>,
}

impl<'a, B: AllocatorBackend> World<'a, B> {
    pub(super) fn lock(lanes: &'a [Arc<Lane<B>>], store: &'a mut Store<B>) -> Result<Self> {
        let lanes = lanes.iter().map(|lane| lane.lock()).collect::<Result<Vec<_>>>()?;
        let mut world = Self { lanes, store };
        world.raise_peak();
        Ok(world)
    }

    /// Whether nobody can allocate on the lane again, and nothing uses its pages.
    pub(super) fn is_abandoned(&self, lane: usize) -> bool {
        let lane = &self.lanes[lane];
        lane.is_at_rest() && !lane.is_pinned() && (lane.closed || lane.lane.stream.is_last_clone())
    }

    /// Unlocks the lanes, and lists those that are abandoned and have no page.
    pub(super) fn into_spent_lanes(self) -> Vec<usize> {
        let is_spent =
            |&lane: &usize| self.lanes[lane].page_bytes() == 0 && self.is_abandoned(lane);
        (0..self.lanes.len()).filter(is_spent).collect()
    }

    pub(super) fn live_bytes(&self) -> usize {
        self.lanes.iter().map(|lane| lane.live_bytes).sum::<usize>()
            + self.store.ledger.lent_bytes()
    }

    pub(super) fn sleeping_bytes(&self) -> usize {
        self.lanes.iter().filter(|lane| lane.asleep).map(|lane| lane.live_bytes).sum()
    }

    pub(super) fn deferred_bytes(&self) -> usize {
        self.lanes.iter().map(|lane| lane.deferred_bytes()).sum()
    }

    /// The bytes that no wait can make available.
    fn taken_bytes(&self) -> usize {
        let taken = |lane: &Locked<'_, B>| {
            if lane.is_pinned() { lane.awake_page_bytes() } else { lane.live_bytes }
        };
        self.lanes.iter().map(taken).sum::<usize>() + self.store.ledger.lent_bytes()
    }

    /// The bytes that are not available now, even to a stream that waits on the device.
    pub(super) fn bytes_in_use(&self) -> usize {
        let moving = self.lanes.iter().filter(|lane| !lane.is_pinned());
        self.taken_bytes() + moving.map(|lane| lane.deferred_bytes()).sum::<usize>()
    }

    /// Learns how far every stream has come. `own` is the lane whose stream the caller passed in.
    pub(super) fn refresh(&mut self, own: Option<usize>) -> Result<()> {
        let in_use = own.map(|own| &self.lanes[own].lane.stream);
        self.lanes.iter_mut().try_for_each(|lane| lane.refresh(in_use))?;
        self.forget_idle_sleepers();
        Ok(())
    }

    /// Takes in the peak since the last call. A lane that has all live bytes knows it by itself, and
    /// any others report to the tally.
    fn raise_peak(&mut self) {
        let (lent, count) = (self.store.ledger.lent_bytes(), self.lanes.len());
        let live: usize = self.lanes.iter().map(|lane| lane.live_bytes).sum();
        let mut peak = self.store.ledger.tally.restart(live).max(live + lent);
        for lane in &mut self.lanes {
            peak = peak.max(lane.peak_bytes);
            (lane.peak_bytes, lane.is_tallied) = (0, count > 1 || lent > 0);
        }
        self.store.stats.peak_live_bytes = self.store.stats.peak_live_bytes.max(peak);
        let in_use = self.bytes_in_use().max(peak - self.sleeping_bytes());
        self.store.policy.note_in_use(in_use);
    }

    /// Counts a new block on the lane `own`.
    pub(super) fn count_live(&mut self, own: usize, placed: Placed, request: Request) {
        self.lanes[own].enter(placed, request);
        let in_use = self.bytes_in_use();
        self.store.policy.note_in_use(in_use);
    }

    /// Counts `size` bytes as live outside the lanes.
    pub(super) fn count_loan(&mut self, size: usize) {
        self.store.ledger.begin_loan(size);
        self.raise_peak();
    }

    /// Makes a live block at `address`, if that is free in the large arena of the lane `own`.
    pub(super) fn claim(&mut self, own: usize, address: usize, request: Request) -> bool {
        let range = address..address.saturating_add(request.size());
        let Some(block) = self.lanes[own].arena(Class::Large).claim(range) else { return false };
        self.count_live(own, Placed { place: Place::Home(Class::Large, block), address }, request);
        true
    }

    /// Adds a run of idle pages to the arena `class` of the lane `own`.
    pub(super) fn give(&mut self, own: usize, class: Class, run: &[Page]) {
        if let (Some(first), Some(last)) = (run.first(), run.last()) {
            self.lanes[own].arena(class).give(run);
            self.assign(own, first.start..last.end);
        }
    }

    /// Tells the index that blocks in `range` are the lane `own`'s.
    pub(super) fn assign(&self, own: usize, range: Range<usize>) {
        owners::assign_pages(self.store.chunks.depth, range, self.lanes[own].lane.this.clone());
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
        for run in moving
            .chunk_by(|a, b| a.page.adjoins(&b.page) && (a.lane, a.class) == (b.lane, b.class))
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
            self.give(own, class, &pages);
        }
        Ok(())
    }

    /// Whether `size` more bytes would fit if all that a wait can make available were.
    pub(super) fn could_fit(&self, size: usize) -> bool {
        self.taken_bytes().saturating_add(size) <= self.store.ledger.held_bytes() + self.room()
    }

    /// How many more bytes of pages can be created.
    pub(super) fn room(&self) -> usize {
        let Store { ledger, device_is_tight, .. } = &*self.store;
        if *device_is_tight && let Ok(Some(free)) = ledger.device.free_bytes() {
            return ledger.room().min(free);
        }
        ledger.room()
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
        let free = match ledger.headroom_bytes {
            0 => free,
            bytes => format!("{free}, with a headroom of {}", Bytes(bytes)),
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
            Bytes(self.live_bytes() - self.sleeping_bytes()),
            Bytes(bytes(true)),
            Bytes(bytes(false) + self.deferred_bytes()),
            Bytes(ledger.held_bytes()),
            Bytes(ledger.cap_bytes()),
        );
        refusal.map_or_else(
            || Error::new(ErrorKind::OutOfMemory, &message),
            |error| error.context(&message),
        )
    }
}

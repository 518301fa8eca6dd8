//! A pool whose memory is an upstream's blocks, here called chunks, in place of the driver's pages.
//!
//! A chunk is cut into pages, on paper. They cannot move, but they pass between streams as any do.
//! The upstream may be a user's code, so it is called only while no lock is held.

use std::collections::{BTreeMap, HashMap};

use pageloom_hal::{ErrorKind, Result, Stream};

use super::miss::Miss;
use super::survey::Readiness;
use super::world::World;
use super::{Errand, Ledger};
use crate::fit::Page;
use crate::lane::Class;
use crate::resource::{MemoryResource, Resource};
use crate::{Allocation, AllocatorBackend, owners};

/// A stream keeps a whole page for any block in it, and a miss looks at each idle page.
const PAGES_PER_CHUNK: usize = 256;
pub(crate) const SMALLEST_PAGE: usize = 4096;

/// The pool grows by an eighth, and by at least this, so that it seldom calls the upstream.
const SMALLEST_GROWTH: usize = 2 << 20;

pub(crate) struct Upstream<B: AllocatorBackend> {
    pub resource: Resource<B>,
    /// Chunks outlive the streams that first asked for them, so they have a stream of their own.
    pub stream: Stream<B>,
}

impl<B: AllocatorBackend> Upstream<B> {
    /// A chunk of `most` bytes or, if the upstream has no room for that, of `least`. Any stream can
    /// use it at once. The ledger was charged `most`, and ends up charged what this returns.
    pub(crate) fn take(
        &self,
        least: usize,
        most: usize,
        ledger: &Ledger<B>,
    ) -> Result<Allocation<B>> {
        let chunk = match self.resource.allocate(most, &self.stream) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && least < most => {
                self.resource.allocate(least, &self.stream)
            }
            result => result,
        };
        let chunk = chunk.and_then(|chunk| self.stream.synchronize().map(|()| chunk));
        ledger.refund(most - chunk.as_ref().map_or(0, Allocation::len));
        chunk.inspect(|chunk| ledger.note_created(chunk.len()))
    }

    /// Returns the bytes of `chunks`, which no work uses.
    pub(crate) fn give_back(
        &self,
        chunks: Vec<Allocation<B>>,
        ledger: &Ledger<B>,
    ) -> Result<usize> {
        let bytes = chunks.iter().map(Allocation::len).sum();
        drop(chunks);
        ledger.refund(bytes);
        self.resource.drain().map(|()| bytes)
    }
}

pub(super) struct Chunks<B: AllocatorBackend> {
    /// By the group of their pages.
    all: BTreeMap<u32, Allocation<B>>,
    /// The groups that no lane has yet.
    fresh: Vec<u32>,
    /// The pool's layer in the index.
    pub depth: usize,
}

impl<B: AllocatorBackend> Chunks<B> {
    pub(super) fn new() -> Self {
        Self { all: BTreeMap::new(), fresh: Vec::new(), depth: 0 }
    }

    pub(super) fn add(&mut self, chunk: Allocation<B>) {
        let upstreams = owners::locate(chunk.address().0 as usize);
        self.depth = self.depth.max(upstreams.map_or(0, |(depth, _)| depth + 1));
        let group = (1..).find(|group| !self.all.contains_key(group)).unwrap_or_default();
        self.all.insert(group, chunk);
        self.fresh.push(group);
    }

    pub(super) fn pages(&self, group: u32) -> Vec<Page> {
        let (base, len) = (self.all[&group].address().0 as usize, self.all[&group].len());
        let size = (len / PAGES_PER_CHUNK).next_power_of_two().max(SMALLEST_PAGE);
        let count = (len / size).max(1);
        let page = |index| {
            let end = if index + 1 == count { len } else { (index + 1) * size };
            Page { group, ..Page::new(base + index * size..base + end) }
        };
        (0..count).map(page).collect()
    }

    #[cfg(feature = "audit")]
    pub(super) fn homes(&self) -> Vec<std::ops::Range<usize>> {
        let groups = self.all.keys().filter(|group| !self.fresh.contains(group));
        let mut homes: Vec<_> =
            groups.flat_map(|&group| self.pages(group)).map(|page| page.start..page.end).collect();
        homes.sort_by_key(|home| home.start);
        homes
    }
}

impl<B: AllocatorBackend> World<'_, B> {
    pub(super) fn adopt_fresh_chunks(&mut self, own: usize) {
        for group in std::mem::take(&mut self.store.chunks.fresh) {
            let pages = self.store.chunks.pages(group);
            self.give(own, Class::Large, &pages);
        }
    }

    pub(super) fn release_chunks(&mut self) -> Option<Errand<B>> {
        Some(self.take_idle_chunks()).filter(|chunks| !chunks.is_empty()).map(Errand::Release)
    }

    /// Takes out the chunks whose every page is idle, and used by no work. The upstream may hand
    /// them to the driver, whose free waits for the whole device.
    pub(super) fn take_idle_chunks(&mut self) -> Vec<Allocation<B>> {
        if self.store.chunks.all.is_empty() || !self.may_synchronize(None) {
            return Vec::new();
        }
        let mut pieces = self.survey(None);
        pieces.retain(|piece| piece.readiness == Readiness::Passed);
        let mut idle_bytes = HashMap::<u32, usize>::new();
        for piece in &pieces {
            *idle_bytes.entry(piece.page.group).or_default() += piece.size();
        }
        let chunks = &mut self.store.chunks;
        idle_bytes.retain(|group, bytes| chunks.all.get(group).is_some_and(|c| c.len() == *bytes));
        for piece in pieces.iter().filter(|piece| idle_bytes.contains_key(&piece.page.group)) {
            self.lanes[piece.lane].arena(piece.class).take(piece.page.start..piece.page.end);
        }
        let groups = idle_bytes.into_keys().chain(chunks.fresh.drain(..));
        groups.filter_map(|group| chunks.all.remove(&group)).collect()
    }
}

impl<B: AllocatorBackend> Miss<'_, '_, B> {
    /// Asks for a chunk, unless the upstream has just refused one or the cap has no room.
    pub(super) fn ask_upstream(&self) -> Option<Errand<B>> {
        let (ledger, settings) = (&self.world.store.ledger, &self.world.store.policy.settings);
        let least = self.request.padded().next_multiple_of(settings.granule);
        let room = ledger.room() / settings.granule * settings.granule;
        if !settings.chunked || self.refusal.is_some() || least > room {
            return None;
        }
        let most = least.max(ledger.held_bytes() / 8).next_multiple_of(SMALLEST_GROWTH).min(room);
        ledger.charge(most).ok().map(|()| Errand::Grow { least, most })
    }
}

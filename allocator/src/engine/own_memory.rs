//! Memory that is under an allocator's cap and in no heap: whole mappings, plain allocations, and
//! the pages of segments and growable buffers.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{Address, Error, Mapping, PlainMemory, Reservation, Result};

use super::Engine;
use super::driver::Driver;
use super::search::Search;
use crate::base::{AllocatorBackend, MutexGuard, ResourceId, lock};
use crate::pages::Ledger;
use crate::segment::PageSource;
use crate::stream::{CaptureGuard, Deferred, SyncPoint, Wait};

/// Memory that is mapped as one piece.
pub(crate) struct OwnMapping<B: AllocatorBackend> {
    pub mapping: Mapping<B>,
    pub reservation: Reservation<B>,
    /// The reservation was made for this mapping, and is not a caller's.
    pub is_own: bool,
    /// A caller was given its memory, and may have mapped it anywhere.
    pub is_exposed: bool,
    /// A fork has shared its memory, so that it can never be written again.
    pub is_shared: bool,
}

impl<B: AllocatorBackend> OwnMapping<B> {
    pub(crate) fn new(mapping: Mapping<B>, reservation: Reservation<B>, is_own: bool) -> Self {
        Self { mapping, reservation, is_own, is_exposed: false, is_shared: false }
    }

    /// Whether no caller can reach its memory, so that another block may have it.
    pub(crate) fn is_private(&self) -> bool {
        !self.is_exposed || self.mapping.memory().is_last_clone()
    }

    pub(crate) fn range(&self) -> Range<Address> {
        self.mapping.address()..self.mapping.address() + self.mapping.size()
    }
}

pub(crate) enum Memory<B: AllocatorBackend> {
    Plain(PlainMemory<B>),
    Whole(OwnMapping<B>),
    /// A growable buffer's page.
    Page(OwnMapping<B>),
    /// A second address of memory that is counted at its first.
    Alias(OwnMapping<B>),
    /// Something that frees its memory when it is dropped, and counts as live until then.
    Value(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Send>),
}

pub(crate) struct Freed<B: AllocatorBackend> {
    pub memory: Memory<B>,
    pub owner: ResourceId,
    /// The id of the stream that all its sync points are on, if there is only one.
    pub stream: Option<u64>,
}

impl<B: AllocatorBackend> Freed<B> {
    pub(crate) fn mapping(&self) -> Option<&OwnMapping<B>> {
        match &self.memory {
            Memory::Whole(own) | Memory::Page(own) | Memory::Alias(own) => Some(own),
            Memory::Plain(_) | Memory::Value(_) => None,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.mapping().is_some_and(|own| own.is_shared)
    }

    pub(crate) fn size(&self) -> usize {
        match &self.memory {
            Memory::Plain(memory) => memory.size(),
            Memory::Whole(own) | Memory::Page(own) => own.mapping.size(),
            Memory::Alias(_) | Memory::Value(_) => 0,
        }
    }

    pub(super) fn is_a_value(&self) -> bool {
        matches!(self.memory, Memory::Value(_))
    }

    /// No resource keeps it for reuse, so it is released as soon as no work uses it.
    fn is_uncached(&self) -> bool {
        matches!(self.memory, Memory::Page(_) | Memory::Value(_)) || self.is_shared()
    }
}

/// An allocator's own memory, with the guard that its waits must ask.
pub(crate) struct OwnMemory<'a, B: AllocatorBackend> {
    pub(super) engine: &'a Engine<B>,
    pub(super) guard: CaptureGuard,
}

impl<'a, B: AllocatorBackend> OwnMemory<'a, B> {
    /// The same, for a call in which the user asks for a wait.
    pub(crate) fn asked(self) -> Self {
        Self { guard: self.guard.with_waits(Some(true)), ..self }
    }

    /// Makes room for `size` bytes, which `create` charges to the ledger, and counts them as live.
    pub(crate) fn create<T>(
        &self,
        size: usize,
        create: impl Fn(&Ledger<B>) -> Result<T>,
    ) -> Result<T> {
        let value = self.with_room(size, |driver| driver.call(|_| create(&self.engine.ledger)))?;
        self.count_live(size).map(|()| value)
    }

    /// Makes room for `size` more bytes, or fails before any of them is created.
    pub(crate) fn make_room(&self, size: usize) -> Result<()> {
        self.with_room(size, |_| Ok(()))
    }

    fn with_room<T>(
        &self,
        size: usize,
        create: impl FnMut(&mut Driver<B>) -> Result<T>,
    ) -> Result<T> {
        let mut search = Search::new(self.engine, None, size);
        search.with_room(size, create)?.ok_or_else(|| search.out_of_memory(size))
    }

    /// Counts `size` bytes, which are held already, as live.
    pub(crate) fn count_live(&self, size: usize) -> Result<()> {
        self.engine.state()?.count_live(size);
        Ok(())
    }

    pub(crate) fn count_freed(&self, size: usize) {
        if let Ok(mut state) = self.engine.state() {
            state.stats.live_bytes -= size;
        }
    }

    /// Takes over memory that was live until now, and that can go once `points` are complete.
    pub(crate) fn free(&self, freed: Freed<B>, points: Vec<SyncPoint<B>>) {
        self.count_freed(freed.size());
        let Ok(mut deferred) = self.deferred() else { return std::mem::forget(freed) };
        self.engine.has_uncached_frees.fetch_or(freed.is_uncached(), Relaxed);
        deferred.push(freed, points);
    }

    /// Takes back the oldest freed memory that `fits` and that the stream `id` can use at once. What
    /// was freed on that stream comes first, since it needs no question to the driver.
    pub(crate) fn reuse(
        &self,
        id: u64,
        fits: impl Fn(&Freed<B>) -> bool,
    ) -> Result<Option<Memory<B>>> {
        let mut deferred = self.deferred()?;
        let mut found =
            deferred.take_first(|entry| entry.item.stream == Some(id) && fits(&entry.item));
        if found.is_none() {
            self.guard.poll()?;
            found = deferred
                .take_first(|entry| fits(&entry.item) && entry.is_complete().unwrap_or(false));
        }
        Ok(found.map(|freed| freed.memory))
    }

    /// Takes back the freed mappings that are `wanted`, whether or not work still uses them.
    pub(crate) fn reuse_all(
        &self,
        wanted: impl Fn(&Freed<B>) -> bool,
    ) -> Result<Vec<OwnMapping<B>>> {
        let all = self
            .deferred()?
            .take_all(|entry| entry.item.mapping().is_some() && wanted(&entry.item));
        let mapping_of = |freed: Freed<B>| match freed.memory {
            Memory::Whole(own) | Memory::Page(own) | Memory::Alias(own) => Some(own),
            Memory::Plain(_) | Memory::Value(_) => None,
        };
        Ok(all.into_iter().filter_map(mapping_of).collect())
    }

    pub(crate) fn deferred_bytes(&self, wanted: impl Fn(&Freed<B>) -> bool) -> usize {
        let Ok(deferred) = self.deferred() else { return 0 };
        deferred.iter().filter(|entry| wanted(&entry.item)).map(|entry| entry.item.size()).sum()
    }

    /// Releases freed memory that is not cached for reuse. The drop of a value can wait, so values go
    /// only `with_values`.
    pub(crate) fn release_uncached(&self, with_values: bool) {
        if !self.engine.has_uncached_frees.load(Relaxed) {
            return;
        }
        if let Err(error) = self
            .release_complete(|freed| freed.is_uncached() && (with_values || !freed.is_a_value()))
        {
            // The caller may well succeed without it.
            tracing::warn!(%error, "freed memory was not given back");
        }
        if let Ok(deferred) = self.deferred() {
            self.engine
                .has_uncached_frees
                .store(deferred.iter().any(|entry| entry.item.is_uncached()), Relaxed);
        }
    }

    /// Gives back all that is `wanted` and that no work uses, and says whether there was any. What the
    /// driver refuses stays counted as held, and does not keep the rest. A mapping is tried again the next time.
    pub(crate) fn release_complete(&self, wanted: impl Fn(&Freed<B>) -> bool) -> Result<bool> {
        // The driver's free of plain memory may wait for the whole device, and so may some drivers' unmaps.
        let waits = |freed: &Freed<B>| {
            matches!(freed.memory, Memory::Plain(_))
                || (freed.mapping().is_some() && self.engine.unmap_waits())
        };
        let any_waits =
            self.deferred()?.iter().any(|entry| waits(&entry.item) && wanted(&entry.item));
        let permit = if any_waits { self.guard.enter_to_wait(Wait::WholeDevice) } else { None };
        self.guard.poll()?;
        // Under the driver lock, nobody sees a mapping that is neither deferred nor unmapped.
        let (mut driver, ledger) = (self.engine.driver()?, &self.engine.ledger);
        let can_go = |freed: &Freed<B>| wanted(freed) && (permit.is_some() || !waits(freed));
        let (complete, mut result) = self.deferred()?.take_complete(can_go);
        let (any, mut plain, mut values) = (!complete.is_empty(), Vec::new(), Vec::new());
        for freed in complete {
            match freed.memory {
                Memory::Plain(memory) => plain.push(memory),
                Memory::Value(_) => values.push(freed),
                _ => result = result.and(driver.call(|_| self.unmap(freed))),
            }
        }
        let any_held_elsewhere = ledger.release_held_elsewhere();
        let _transit =
            (!plain.is_empty() || !values.is_empty()).then(|| self.engine.transit.begin());
        drop(driver);
        for memory in plain {
            let size = memory.size();
            result = result.and(memory.free().map(|()| ledger.refund(size)));
        }
        drop((permit, values));
        result.and(any_held_elsewhere).map(|any_held_elsewhere| any || any_held_elsewhere)
    }

    fn unmap(&self, freed: Freed<B>) -> Result<()> {
        let (own, kind): (_, fn(_) -> _) = match freed.memory {
            Memory::Whole(own) => (own, Memory::Whole),
            Memory::Page(own) => (own, Memory::Page),
            Memory::Alias(own) => return self.unmap_alias(own, freed.owner, freed.stream),
            Memory::Plain(_) | Memory::Value(_) => return Ok(()),
        };
        let memory = own.mapping.memory().clone();
        match own.mapping.try_unmap() {
            Ok(()) => self.engine.ledger.give_back(memory),
            Err((mapping, error)) => {
                self.deferred()?.push(
                    Freed { memory: kind(OwnMapping { mapping, ..own }), ..freed },
                    Vec::new(),
                );
                Err(error)
            }
        }
    }

    fn unmap_alias(
        &self,
        own: OwnMapping<B>,
        owner: ResourceId,
        stream: Option<u64>,
    ) -> Result<()> {
        let Err((mapping, error)) = own.mapping.try_unmap() else { return Ok(()) };
        self.deferred()?.push(
            Freed { memory: Memory::Alias(OwnMapping { mapping, ..own }), owner, stream },
            Vec::new(),
        );
        Err(error)
    }

    /// Waits for the oldest that is `wanted`, if the guard permits, and gives back what is complete then.
    /// Says whether that was anything.
    pub(crate) fn release_oldest(&self, wanted: impl Fn(&Freed<B>) -> bool) -> Result<bool> {
        let Some(points) = self.deferred()?.points(&wanted).next().map(<[_]>::to_vec) else {
            return Ok(false);
        };
        Ok(SyncPoint::wait_for_all(&points, &self.guard)? && self.release_complete(wanted)?)
    }

    /// Waits for all that is `wanted`, and gives it back. Says whether the guard permitted every wait.
    pub(crate) fn drain(&self, wanted: impl Fn(&Freed<B>) -> bool) -> Result<bool> {
        let points: Vec<_> = self.deferred()?.points(&wanted).flatten().cloned().collect();
        let are_complete = SyncPoint::wait_for_all(&points, &self.guard)?;
        self.release_complete(wanted).map(|_| are_complete)
    }

    /// As `drain`, but it is an error if anything is left, since that would be in the way of `purpose`.
    pub(crate) fn drain_for(
        &self,
        purpose: &str,
        wanted: impl Fn(&Freed<B>) -> bool,
    ) -> Result<()> {
        if self.drain(wanted)? {
            return Ok(());
        }
        let why = if self.guard.allows_waits() {
            "a graph is being captured"
        } else {
            "the setting `waits` forbids that"
        };
        Err(Error::invalid(format!("cannot {purpose}: it must wait for queued work, and {why}")))
    }

    pub(super) fn deferred(&self) -> Result<MutexGuard<'a, Deferred<Freed<B>, B>>> {
        self.engine.ledger.device.process().check()?;
        lock(&self.engine.own_deferred)
    }
}

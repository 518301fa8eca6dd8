//! Memory that is under an allocator's cap and in no lane: whole mappings, plain allocations, and
//! the pages of segments and growable buffers.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{Address, Mapping, PhysicalMemory, PlainMemory, Reservation, Result};

use super::mover::Mover;
use super::{Attempt, PagePool, retry};
use crate::base::{AllocatorBackend, MutexGuard, ResourceId, lock};
use crate::mapper::Ledger;
use crate::order::{Gate, Pending, StreamPoint, Wait};
use crate::segment::PageSource;

/// A page for a segment is looked for among so many idle ones, before one is made in their place.
const PAGES_IN_SIGHT: usize = 64;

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
    /// A growable buffer's page. It is released as soon as its fences have passed.
    Page(OwnMapping<B>),
    /// A second address of memory that is counted at another.
    Alias(OwnMapping<B>),
    /// Something that frees its memory when it is dropped, and counts as live until then.
    Value(#[expect(dead_code, reason = "it is only dropped")] Box<dyn Send>),
}

pub(crate) struct Freed<B: AllocatorBackend> {
    pub memory: Memory<B>,
    pub owner: ResourceId,
    /// The id of the stream that all its points are on, if there is only one.
    pub stream: Option<u64>,
}

impl<B: AllocatorBackend> Freed<B> {
    pub(crate) fn mapping(&self) -> Option<&OwnMapping<B>> {
        match &self.memory {
            Memory::Whole(it) | Memory::Page(it) | Memory::Alias(it) => Some(it),
            Memory::Plain(_) | Memory::Value(_) => None,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.mapping().is_some_and(|own| own.is_shared)
    }

    pub(super) fn is_a_value(&self) -> bool {
        matches!(self.memory, Memory::Value(_))
    }

    pub(crate) fn size(&self) -> usize {
        match &self.memory {
            Memory::Plain(memory) => memory.size(),
            Memory::Whole(own) | Memory::Page(own) => own.mapping.size(),
            Memory::Alias(_) | Memory::Value(_) => 0,
        }
    }
}

/// A page pool's own memory, with the gate that its waits pass.
pub(crate) struct OwnMemory<'a, B: AllocatorBackend> {
    pub(super) pool: &'a PagePool<B>,
    pub(super) gate: Gate,
}

impl<B: AllocatorBackend> OwnMemory<'_, B> {
    /// The same, for a call in which the user asks for a wait.
    pub(crate) fn asked(self) -> Self {
        Self { gate: self.gate.with_waits(Some(true)), ..self }
    }

    /// The lock comes after every other, so that a free can take it.
    pub(crate) fn pending(&self) -> Result<MutexGuard<'_, Pending<Freed<B>, B>>> {
        self.pool.ledger.device.process().check()?;
        lock(&self.pool.pending)
    }

    /// Makes room for `size` bytes, which `create` charges to the ledger, and counts them as live.
    pub(crate) fn create<T>(
        &self,
        size: usize,
        create: impl Fn(&Ledger<B>) -> Result<T>,
    ) -> Result<T> {
        retry(self.pool, size, None, |_| self.create_in(&mut self.pool.mover()?, size, &create))
    }

    fn create_in<T>(
        &self,
        mover: &mut Mover<B>,
        size: usize,
        create: impl Fn(&Ledger<B>) -> Result<T>,
    ) -> Result<Attempt<'static, T, B>> {
        mover.with_room(size, |_| {
            create(&self.pool.ledger).and_then(|it| self.count_live(size).map(|()| it))
        })
    }

    /// Fails if `size` more bytes would not fit even without any idle page.
    pub(crate) fn check_room(&self, size: usize) -> Result<()> {
        let ledger = &self.pool.ledger;
        retry(self.pool, size, None, |_| {
            let _mover = self.pool.mover()?;
            let room = ledger.free_bytes().saturating_sub(ledger.headroom_bytes);
            let (_pause, mut lanes) = self.pool.look(true)?;
            lanes.refresh(None, None, false)?;
            match lanes.shelf.could_fit(size, None, &ledger.counts(Some(room))) {
                true => Ok(Attempt::Done(())),
                false => Ok(Attempt::Full { could_fit: false, oldest: Vec::new(), refusal: None }),
            }
        })
    }

    /// A page of `size` bytes for a segment: an idle one, or a new one in place of idle ones.
    pub(crate) fn take_page(&self, size: usize) -> Result<PhysicalMemory<B>> {
        retry(self.pool, size, None, |_| {
            let mut mover = self.pool.mover()?;
            let (mut lanes, counts) = (self.pool.lanes()?, self.pool.ledger.counts(None));
            lanes.refresh(None, None, false)?;
            let in_sight = if counts.held > counts.cap { 0 } else { PAGES_IN_SIGHT };
            let page = lanes.releasable().take(in_sight).find(|page| page.size() == size);
            let page = lanes.take_each(Vec::from_iter(page))?.pop();
            drop(lanes);
            let Some(page) = page else {
                return self.create_in(&mut mover, size, |ledger| ledger.take(size));
            };
            let page = mover.unmap(page)?;
            self.count_live(size).map(|()| Attempt::Done(page))
        })
    }

    /// Counts `size` bytes, which are held already, as live.
    pub(crate) fn count_live(&self, size: usize) -> Result<()> {
        let mut lanes = self.pool.lanes()?;
        self.pool.ledger.own_memory_bytes.fetch_add(size, Relaxed);
        // Every lane joins the peak counter first.
        lanes.each_awake(|_| Ok(()))?;
        self.pool.shared.peak.add(size);
        lanes.take_peak();
        Ok(())
    }

    pub(crate) fn count_freed(&self, size: usize) {
        self.pool.shared.peak.remove(size);
        self.pool.ledger.own_memory_bytes.fetch_sub(size, Relaxed);
    }

    /// Takes over memory that was live until now, and that goes back when `points` have passed.
    pub(crate) fn free(&self, freed: Freed<B>, points: Vec<StreamPoint<B>>) {
        let Ok(mut pending) = self.pending() else { return std::mem::forget(freed) };
        self.count_freed(freed.size());
        self.pool.has_prompt_frees.fetch_or(is_prompt(&freed), Relaxed);
        pending.push(freed, points);
    }

    /// Takes back the oldest freed memory that `fits` and that the stream `id` can use at once. What
    /// was freed on that stream comes first, since it needs no question to the driver.
    pub(crate) fn revive(
        &self,
        id: u64,
        fits: impl Fn(&Freed<B>) -> bool,
    ) -> Result<Option<Memory<B>>> {
        let pending = &mut self.pending()?;
        let own = pending.take_first(|entry| entry.item.stream == Some(id) && fits(&entry.item));
        let passed = || pending.take_first(|it| fits(&it.item) && it.has_passed().unwrap_or(false));
        Ok(own.or_else(passed).map(|entry| entry.item.memory))
    }

    /// Takes back the mappings that are `wanted`, passed or not.
    pub(crate) fn revive_all(
        &self,
        wanted: impl Fn(&Freed<B>) -> bool,
    ) -> Result<Vec<OwnMapping<B>>> {
        let all = self.pending()?.take_all(|it| it.item.mapping().is_some() && wanted(&it.item));
        let own = |freed: Freed<B>| match freed.memory {
            Memory::Whole(it) | Memory::Page(it) | Memory::Alias(it) => Some(it),
            Memory::Plain(_) | Memory::Value(_) => None,
        };
        Ok(all.into_iter().filter_map(own).collect())
    }

    pub(crate) fn pending_bytes(&self, wanted: impl Fn(&Freed<B>) -> bool) -> usize {
        let Ok(pending) = self.pending() else { return 0 };
        pending.iter().filter(|entry| wanted(&entry.item)).map(|entry| entry.item.size()).sum()
    }

    /// Gives back what nobody counts on reviving, so that new memory takes its place. The drop of
    /// a value can wait, so those go only `with_values`.
    pub(super) fn release_prompt_frees(&self, with_values: bool) -> Result<()> {
        if let Err(error) =
            self.release_passed(|it| is_prompt(it) && (with_values || !it.is_a_value()))
        {
            // The request that asked may well be served without it.
            tracing::warn!(%error, "a growable buffer's page was not given back");
        }
        let pending = self.pending()?;
        self.pool.has_prompt_frees.store(pending.iter().any(|it| is_prompt(&it.item)), Relaxed);
        Ok(())
    }

    /// Gives back all that is `wanted` and has passed, and says whether there was any. What the
    /// driver refuses stays counted as held, and does not keep the rest. A mapping is tried again
    /// the next time.
    pub(crate) fn release_passed(&self, wanted: impl Fn(&Freed<B>) -> bool) -> Result<bool> {
        let is_plain = |freed: &Freed<B>| matches!(freed.memory, Memory::Plain(_));
        let has_plain = self.pending()?.iter().any(|it| is_plain(&it.item) && wanted(&it.item));
        // The driver's free of plain memory may wait for the whole device.
        let pass = has_plain.then(|| self.gate.enter_to_wait(Wait::Device)).flatten();
        // Under the mapper lock, nobody sees a mapping that is neither pending nor unmapped.
        let (mover, ledger) = (self.pool.mover()?, &self.pool.ledger);
        let can_go = |freed: &Freed<B>| wanted(freed) && (pass.is_some() || !is_plain(freed));
        let (passed, mut result) = self.pending()?.take_passed(None, can_go);
        let (any, mut plain, mut values) = (!passed.is_empty(), Vec::new(), Vec::new());
        for freed in passed {
            match freed.memory {
                Memory::Plain(memory) => plain.push(memory),
                Memory::Value(_) => values.push(freed),
                _ => result = result.and(self.unmap(freed)),
            }
        }
        let elsewhere = ledger.release_held_elsewhere();
        let _call = (any || matches!(elsewhere, Ok(true))).then(|| self.pool.calls.begin_release());
        drop(mover);
        for memory in plain {
            let size = memory.size();
            result = result.and(memory.free().map(|()| ledger.refund(size)));
        }
        drop((pass, values));
        result.and(elsewhere).map(|elsewhere| any || elsewhere)
    }

    fn unmap(&self, freed: Freed<B>) -> Result<()> {
        let is_counted = freed.size() > 0;
        let (own, again): (_, fn(_) -> _) = match freed.memory {
            Memory::Whole(own) => (own, Memory::Whole),
            Memory::Page(own) => (own, Memory::Page),
            Memory::Alias(own) => (own, Memory::Alias),
            Memory::Plain(_) | Memory::Value(_) => return Ok(()),
        };
        let memory = is_counted.then(|| own.mapping.memory().clone());
        match own.mapping.try_unmap() {
            Ok(()) => memory.map_or(Ok(()), |memory| self.pool.ledger.give_back(memory)),
            Err((mapping, error)) => {
                let memory = again(OwnMapping { mapping, ..own });
                self.pending()?.push(Freed { memory, ..freed }, Vec::new());
                Err(error)
            }
        }
    }

    /// Waits for the oldest that is `wanted`, if the gate lets it, and gives back what has passed
    /// then. Says whether that was anything.
    pub(crate) fn release_oldest(&self, wanted: impl Fn(&Freed<B>) -> bool) -> Result<bool> {
        let pending = self.pending()?;
        let mut reached = pending.iter().filter(|it| !it.points.iter().any(StreamPoint::is_open));
        let Some(oldest) = reached.find(|entry| wanted(&entry.item)) else { return Ok(false) };
        let points = oldest.points.clone();
        drop(reached);
        drop(pending);
        Ok(StreamPoint::wait_for_all(&points, &self.gate)? && self.release_passed(wanted)?)
    }

    /// Waits for all that is `wanted`, and gives it back. Says whether the gate let every wait pass.
    pub(crate) fn drain(&self, wanted: impl Fn(&Freed<B>) -> bool) -> Result<bool> {
        let points = self.pending()?.points(&wanted);
        let passed = StreamPoint::wait_for_all(&points, &self.gate)?;
        self.release_passed(wanted).map(|_| passed)
    }

    /// As `drain`, where what is left would be in the way of `purpose`.
    pub(crate) fn drain_for(
        &self,
        purpose: &str,
        wanted: impl Fn(&Freed<B>) -> bool,
    ) -> Result<()> {
        let why = match self.gate.allows_waits() {
            true => "a graph is being captured",
            false => "the setting `waits` forbids that",
        };
        let refusal = || format!("cannot {purpose}: it must wait for queued work, and {why}");
        self.drain(wanted)?.then_some(()).ok_or_else(|| pageloom_hal::Error::invalid(refusal()))
    }
}

fn is_prompt<B: AllocatorBackend>(freed: &Freed<B>) -> bool {
    matches!(freed.memory, Memory::Page(_) | Memory::Value(_)) || freed.is_shared()
}

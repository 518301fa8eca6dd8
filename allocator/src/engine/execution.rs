//! Carries out one plan: it claims the pages, waits, calls the driver, and puts the block in its place.

use std::ops::Range;

use pageloom_hal::{Error, ErrorKind, Result, Stream};

use super::Engine;
use super::addresses::Addresses;
use super::arena::{ArenaId, IN_ALIAS, group};
use super::driver::Driver;
use super::idle::Claim;
use super::miss::{Miss, Planned};
use super::search::Search;
use super::state::{Placed, State};
use crate::base::{AllocatorBackend, Request};
use crate::pages::Backing;
use crate::policy::{Heap, MAPPINGS_PER_PAGE, Readiness, Run, SMALL, Site};
use crate::stream::{SyncPoint, is_granted};

pub(super) struct Execution<'a, B: AllocatorBackend> {
    engine: &'a Engine<B>,
    stream: &'a Stream<B>,
    request: Request,
    /// The request's arena, which is pinned until the execution ends.
    arena: ArenaId,
    heap: Heap,
    site: Site,
    /// The idle pages that the block gets, or else the tail.
    taken: Vec<Claim>,
    /// The runs that `taken` was claimed from. The tail has no entry here.
    runs: Vec<Run>,
    to_release: Vec<Claim>,
    addresses: Addresses,
    device_waits: Vec<SyncPoint<B>>,
    host_waits: Vec<SyncPoint<B>>,
    in_use: usize,
    /// The homes of the pages that a new alias has mapped.
    alias_pages: Vec<Range<usize>>,
    /// How many of the new pages have the memory of released ones.
    moved_count: usize,
    /// The driver calls that a larger budget would have spared.
    avoidable_calls: usize,
}

/// After any refusal, no block has changed, and the miss plans again.
pub(super) enum Outcome {
    Placed(Placed),
    /// The host's wait was refused, or a capture that began during the wait forbids the plan's unmaps.
    HostWaitRefused,
    /// The driver refused the stream's wait for a fence, since the fence's stream is capturing.
    StreamWaitRefused,
    /// The device would not let this many `bytes` be held.
    DeviceRefused {
        error: Error,
        bytes: usize,
    },
    HostRefused(Error),
    /// The driver has no room for more mappings.
    AliasRefused,
}

impl<'a, B: AllocatorBackend> Execution<'a, B> {
    /// Claims the pages of a plan. The state lock has been held since the plan was made.
    pub(super) fn begin(
        miss: &Miss<'a, B>,
        state: &mut State<B>,
        planned: Planned,
        addresses: Addresses,
    ) -> Self {
        let Planned { plan, ask, idle, arena, tail, in_use } = planned;
        let needing = |wait| plan.take.iter().filter(move |run| run.to_use == wait);
        let device_waits = idle.points_of(state, needing(Readiness::AfterStreamWait));
        let host_waits =
            idle.points_of(state, needing(Readiness::AfterHostWait).chain(&plan.release));
        let mut taken = idle.claim(state, &plan.take);
        if let Some(tail) = tail.filter(|_| plan.site == Site::Tail) {
            taken.push(Claim::new(state, &tail, tail.range.clone()));
        }
        state.arenas[arena].pin_count += 1;
        // Pages that change streams cost a fence and two queries. With more memory, each would keep its own.
        let is_missed = |claim: &Claim| {
            let other = &state.arenas[claim.arena];
            other.stream != *miss.stream && other.may_want_its_pages()
        };
        let avoidable_calls = if taken.iter().any(is_missed) { 3 } else { 0 };
        Self {
            engine: miss.engine,
            stream: miss.stream,
            request: miss.request,
            arena,
            heap: ask.heap,
            site: plan.site,
            taken,
            to_release: idle.claim(state, &plan.release),
            runs: plan.take,
            addresses,
            device_waits,
            host_waits,
            in_use,
            alias_pages: Vec::new(),
            moved_count: 0,
            avoidable_calls,
        }
    }

    /// Makes the plan's waits and driver calls, and then finishes or gives up.
    pub(super) fn run(
        mut self,
        search: &mut Search<'a, B>,
        driver: Driver<'a, B>,
    ) -> Result<Outcome> {
        let to_release = std::mem::take(&mut self.to_release);
        let refusal = match search.wait_on_host(driver, &self.host_waits, to_release) {
            Ok(Some((mut driver, to_release))) => {
                match self.call_the_driver(&mut driver, to_release) {
                    Ok(None) => return Ok(Outcome::Placed(self.finish(&mut *driver.state()?))),
                    Ok(Some(refusal)) => Ok(refusal),
                    Err(error) => Err(error),
                }
            }
            Ok(None) => Ok(Outcome::HostWaitRefused),
            Err(error) => Err(error),
        };
        let mut state = self.engine.state()?;
        for claim in self.taken {
            claim.undo(&mut state);
        }
        self.addresses.vacate(&mut state.space);
        state.arenas[self.arena].pin_count -= 1;
        refusal
    }

    /// Returns the driver's refusal, if there was one. After a refusal or an error, no new page is left.
    fn call_the_driver(
        &mut self,
        driver: &mut Driver<B>,
        to_release: Vec<Claim>,
    ) -> Result<Option<Outcome>> {
        let (table, mut released) = (&self.engine.table, Vec::new());
        let is_ready = driver.unmap(to_release, &mut released).and_then(|()| self.queue_waits());
        if !matches!(is_ready, Ok(true)) {
            driver.call(|mapper| mapper.release(released))?;
            is_ready?;
            return Ok(Some(Outcome::StreamWaitRefused));
        }
        // A released page costs two calls now, and three when it is needed again.
        self.avoidable_calls += 5 * released.len();

        let new_pages = self.addresses.new_pages(table);
        match driver.call(|mapper| mapper.fill(&new_pages, released)) {
            Ok(moved_count) => self.moved_count = moved_count,
            Err(failure) if failure.error.kind() != ErrorKind::OutOfMemory => {
                return Err(failure.error);
            }
            Err(failure) => {
                return Ok(Some(match failure.device_bytes {
                    Some(bytes) => Outcome::DeviceRefused { error: failure.error, bytes },
                    None => Outcome::HostRefused(failure.error),
                }));
            }
        }

        let Some(alias) = self.addresses.alias.clone() else { return Ok(None) };
        for run in &self.runs {
            self.alias_pages.extend(table.pages_in(run.range.clone(), run.heap));
        }
        self.alias_pages.extend(new_pages.iter().map(|(page, _)| page.clone()));
        let Err(error) = self.map_alias(driver, alias.start) else { return Ok(None) };
        driver.call(|mapper| mapper.roll_back(new_pages.iter().map(|(page, _)| page.start)));
        if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::OutOfAddressSpace) {
            if driver.may_unmap() {
                driver.evict_aliases(0)?;
            }
            return Ok(Some(Outcome::AliasRefused));
        }
        Err(error)
    }

    /// Makes the request's stream wait for the last users of the taken pages. Returns false if the driver refuses a wait.
    fn queue_waits(&self) -> Result<bool> {
        for fence in self.device_waits.iter().filter_map(SyncPoint::fence) {
            if !is_granted(self.stream.wait(&fence))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn map_alias(&mut self, driver: &mut Driver<B>, address: usize) -> Result<()> {
        let usual = MAPPINGS_PER_PAGE * self.engine.ledger.page_count();
        let most = self.engine.settings.max_spare_mappings.unwrap_or(usual);
        if driver.may_unmap() {
            self.avoidable_calls +=
                driver.evict_aliases(most.saturating_sub(self.alias_pages.len()))?;
        }
        self.avoidable_calls += 2 * self.alias_pages.len();
        driver.call(|mapper| mapper.map_alias(address, &self.alias_pages))
    }

    /// Gives the arena the pages that were taken and created, and makes the block live on them.
    pub(super) fn finish(self, state: &mut State<B>) -> Placed {
        let Self { engine, arena, request, .. } = self;
        let mut after_waits = 0;
        if !self.device_waits.is_empty() {
            // Whoever gets these pages next must wait for this stream, which has waited for their last user.
            after_waits = state.arenas[arena].timeline.current();
            state.arenas[arena].last_free = after_waits;
            state.stats.device_wait_count += self.device_waits.len() as u64;
        }
        // A page keeps its size, so it joins the request's heap only if that has pages of this size.
        let is_single_use = matches!(self.site, Site::SingleUse { .. });
        let heap_of = |heap| {
            if is_single_use { SMALL } else { engine.table.heap_with_pages_of(heap, self.heap) }
        };
        let (mut pages, mut heap) = (Vec::new(), self.heap);
        for (index, claim) in self.taken.into_iter().enumerate() {
            let epoch =
                if claim.arena == arena { claim.epoch.max(after_waits) } else { after_waits };
            let block = claim.into_block(state);
            heap = self.runs.get(index).map_or(self.heap, |run| heap_of(run.heap));
            state.transfer_pages(block, arena, heap);
            pages.push((block, epoch));
        }
        for (range, of_pages, backing) in &self.addresses.new_runs {
            if *backing != Backing::Device {
                state.host_pages.insert(range.clone());
            }
            heap = heap_of(*of_pages);
            pages.push((state.add_pages(arena, heap, range.clone(), false), 0));
        }
        state.arenas[arena].pin_count -= 1;
        state.stats.moved_page_count += (self.moved_count + self.alias_pages.len()) as u64;
        state.budget.note_calls(self.avoidable_calls);
        engine.note_growth(state, self.in_use);

        let alias = match (self.site, self.addresses.alias) {
            (Site::CachedAlias(address), _) => Some(address),
            (_, Some(new)) => {
                state.aliases.add(new.start, self.alias_pages);
                Some(new.start)
            }
            _ => None,
        };
        if let Some(address) = alias {
            state.aliases.enter(address, pages.into_iter().map(|(block, _)| block).collect());
            let block =
                state.blocks.add(address..address + request.size(), group(arena, IN_ALIAS), false);
            return state.enter(arena, block, request);
        }
        for (block, epoch) in pages {
            state.make_free(block, epoch);
        }
        if is_single_use {
            let new_runs = &self.addresses.new_runs;
            let (start, end) = (new_runs[0].0.start, new_runs[new_runs.len() - 1].0.end);
            // A guarded block ends where its pages do, so that an overrun faults.
            let last_start = (end - request.size()) / request.alignment * request.alignment;
            let address = if state.arenas[arena].pool.spills { start } else { last_start };
            return state.fit_at(arena, address, request).expect("the block's pages are free");
        }
        state.fit(arena, heap, request).expect("the plan has made a free block that fits")
    }
}

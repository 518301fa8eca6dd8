//! Serves a request that was no hit.
//!
//! 1. It plans on what the records say. A plan that needs no driver call and no wait is carried out at once.
//! 2. It asks the driver which fences are complete, and plans again.
//! 3. It takes the driver lock too, and plans with new pages, aliases and waits. `Execution` carries the plan
//!    out. During a wait on the host it holds no lock, and keeps only its claims.
//! 4. If no plan fits, `Search` tries to make room, and the miss goes back to step 2.
//! 5. If nothing makes room, the block is spilled, or the request fails.

use pageloom_hal::{Bytes, Error, ErrorKind, Result, Stream};

use super::addresses::{Addresses, Needs, Shortage, find_tail};
use super::arena::{Arena, ArenaId, group};
use super::driver::Driver;
use super::execution::{Execution, Outcome};
use super::idle::Idle;
use super::out_of_memory::out_of_memory;
use super::search::Search;
use super::state::{Placed, State};
use super::{Engine, LARGEST_REQUEST, chores, chunks, notices, trim};
use crate::base::{AllocatorBackend, Chunking, PoolId, Request, this_thread_may_spill};
use crate::heap::FreeBlock;
use crate::pages::Backing;
use crate::policy::{self, Ask, Heap, Plan, Readiness, SMALL, Site};

pub(super) struct Miss<'a, B: AllocatorBackend> {
    pub engine: &'a Engine<B>,
    pub pool: PoolId,
    /// The caller's own handle of the stream, which is therefore alive.
    pub stream: &'a Stream<B>,
    pub request: Request,
    /// Whether the statistics have counted this miss.
    is_counted: bool,
    /// How often the driver has had no addresses to reserve.
    address_failures: usize,
    may_alias: bool,
    /// The host has refused pages, and all idle host pages were released since.
    has_trimmed_the_host: bool,
}

/// A plan, and all that it was made from. It is true only until the state lock is released.
pub(super) struct Planned<'a> {
    pub plan: Plan,
    pub ask: Ask<'a>,
    pub idle: Idle,
    pub arena: ArenaId,
    pub tail: Option<FreeBlock>,
    /// The bytes of the device's pages that are in use once the block is live.
    pub in_use: usize,
}

impl<'a, B: AllocatorBackend> Miss<'a, B> {
    pub(super) fn new(
        engine: &'a Engine<B>,
        pool: PoolId,
        stream: &'a Stream<B>,
        request: Request,
    ) -> Self {
        // A tag's blocks lie at their pages' homes, so that a sleep has one mapping to take away.
        let may_alias = engine.settings.aliasing
            && pool.tag.is_none()
            && request.alignment <= engine.settings.granule;
        Self {
            engine,
            pool,
            stream,
            request,
            is_counted: false,
            address_failures: 0,
            may_alias,
            has_trimmed_the_host: false,
        }
    }

    pub(super) fn serve(mut self) -> Result<Placed> {
        let Self { engine, stream, request, .. } = self;
        chores::before_a_request(engine, stream, request.len)?;
        let is_on_host = {
            let mut state = engine.state()?;
            let arena = state.arena_for(self.pool, stream)?;
            state.arenas[arena].is_on_host
        };
        if request.padded() > LARGEST_REQUEST {
            engine.state()?.stats.retry_count += 1;
            return Err(out_of_memory(engine, request.len, None, None));
        }
        // The cap was lowered. No free block may be reused until enough idle pages have gone.
        let is_over_the_cap = engine.is_over_the_cap() && !self.pool.is_fixed() && !is_on_host;
        if !is_over_the_cap && let Some(placed) = self.try_under_the_state_lock()? {
            return Ok(placed);
        }

        let mut search = Search::new(engine, Some(stream), request.size());
        let mut placed = None;
        if !is_over_the_cap || search.with_room(0, |_| Ok(()))?.is_some() {
            placed = search.run(|search| self.attempt(search))?;
        }
        if placed.is_none() && !is_on_host && self.may_spill() {
            placed = self.spill(&mut search)?;
        }
        notices::after_driver_calls(engine)?;
        placed.ok_or_else(|| search.out_of_memory(request.len))
    }

    /// Serves the request at `address`, if all of the block is free there: at home, or in an alias.
    pub(super) fn serve_at(self, address: usize) -> Result<Option<Placed>> {
        let (mut state, size) = (self.engine.state()?, self.request.size());
        let arena = state.arena_for(self.pool, self.stream)?;
        state.reclaim_deferred()?;
        if let Some(placed) = state.fit_at(arena, address, self.request) {
            return Ok(Some(placed));
        }
        let idle = Idle::of(&state, [arena].into_iter());
        let pages = |alias| idle.pages_in_alias(alias, size, &self.engine.table, |_| true);
        let alias = state.aliases.get(address).filter(|alias| self.may_alias && size <= alias.size);
        let Some(mut take) = alias.and_then(pages) else { return Ok(None) };
        for run in &mut take {
            run.to_use = Readiness::Now;
        }
        let (ask, in_use) = self.ask(&state, &idle, arena, None);
        let plan = Plan { take, site: Site::CachedAlias(address), ..Plan::default() };
        let planned = Planned { plan, ask, idle, arena, tail: None, in_use };
        Ok(Some(
            Execution::begin(&self, &mut state, planned, Addresses::default()).finish(&mut state),
        ))
    }

    /// Serves the request with the help of host pages.
    fn spill(&mut self, search: &mut Search<'a, B>) -> Result<Option<Placed>> {
        let Self { engine, stream, request, .. } = *self;
        self.pool.spills = true;
        let mut placed = self.reuse_a_spill()?;
        if placed.is_none() {
            // Each byte that a wait frees on the device is one less on the host.
            search.wait_for_all_room()?;
            let is_spilled = |arena: &Arena<B>| arena.pool.spills;
            trim::release_pages_of(engine, search.guard(), Some(stream), is_spilled)?;
            placed = search.run(|search| self.attempt(search))?;
        }
        if let Some(placed) = placed {
            notices::after_a_spill(engine, placed.address, request.len)?;
        }
        Ok(placed)
    }

    /// Takes a free block of the stream's earlier spills, if that gives none of the device's pages a second block.
    fn reuse_a_spill(&self) -> Result<Option<Placed>> {
        let (mut state, request) = (self.engine.state()?, self.request);
        let arena = state.arena_for(self.pool, self.stream)?;
        let fitting = state.blocks.best_fit(
            group(arena, SMALL),
            (request.size(), request.padded()),
            request.alignment,
        );
        let Some((free, start)) = fitting else { return Ok(None) };
        let starts_a_page =
            start == free.range.start && start.is_multiple_of(self.engine.settings.granule);
        let end = start + request.size();
        if !(state.host_pages.contains(&(end - 1))
            && (starts_a_page || state.host_pages.contains(&start)))
        {
            return Ok(None);
        }
        let block = state.blocks.take(&free, start..end);
        Ok(Some(state.enter(arena, block, request)))
    }

    /// A graph's blocks are replayed for the rest of the job, so they never spill.
    fn may_spill(&self) -> bool {
        let (spill, cap) = (self.engine.settings.spill_bytes, self.engine.ledger.cap());
        spill > 0
            && self.request.padded() <= cap.saturating_add(spill)
            && !self.pool.is_fixed()
            && this_thread_may_spill()
            && self.stream.is_capturing().is_ok_and(|is_capturing| !is_capturing)
    }

    fn attempt(&mut self, search: &mut Search<'a, B>) -> Result<Option<Placed>> {
        match self.try_under_the_state_lock()? {
            None => self.try_under_both_locks(search),
            placed => Ok(placed),
        }
    }

    fn try_under_the_state_lock(&mut self) -> Result<Option<Placed>> {
        let mut state = self.engine.state()?;
        let arena = state.arena_for(self.pool, self.stream)?;
        if let Some(placed) = self.fit(&mut state, arena) {
            return Ok(Some(placed));
        }
        match self.plan(&state, arena, None)? {
            Some(planned) if !planned.plan.calls_the_driver() => {
                self.count(&mut state);
                Ok(Some(
                    Execution::begin(self, &mut state, planned, Addresses::default())
                        .finish(&mut state),
                ))
            }
            _ => Ok(None),
        }
    }

    fn try_under_both_locks(&mut self, search: &mut Search<'a, B>) -> Result<Option<Placed>> {
        loop {
            let (driver, mut state) = search.lock()?;
            let arena = state.arena_for(self.pool, self.stream)?;
            if let Some(placed) = self.fit(&mut state, arena) {
                return Ok(Some(placed));
            }
            self.count(&mut state);
            if let Some(sizes) = chunks::sizes_for(self.engine, self.request, search.limit(&state))
            {
                match chunks::grow(self, search, (driver, state), sizes)? {
                    None => continue,
                    placed => return Ok(placed),
                }
            }
            let Some(planned) = self.plan(&state, arena, Some(search))? else {
                search.note_obstacles(&state)?;
                return Ok(None);
            };
            let needs = Needs {
                ask: &planned.ask,
                plan: &planned.plan,
                alignment: self.request.alignment,
                backing: if state.arenas[arena].is_on_host {
                    Backing::Host
                } else {
                    Backing::Device
                },
                is_guarded: state.arenas[arena].is_single_use && !self.pool.spills,
                any_zone: self.address_failures > 0,
            };
            let addresses = match Addresses::occupy(&mut state.space, &needs) {
                Ok(addresses) => addresses,
                Err(shortage) => {
                    drop(state);
                    self.find_more_addresses(search, driver, shortage)?;
                    continue;
                }
            };
            let execution = Execution::begin(self, &mut state, planned, addresses);
            let _transit = self.engine.transit.begin();
            drop(state);
            match execution.run(search, driver)? {
                Outcome::Placed(placed) => return Ok(Some(placed)),
                Outcome::HostWaitRefused => {}
                Outcome::StreamWaitRefused => search.note_a_refused_stream_wait(),
                Outcome::DeviceRefused { error, bytes } => search.note_refusal(error, bytes),
                Outcome::AliasRefused => self.may_alias = false,
                Outcome::HostRefused(error) => self.make_room_on_the_host(search, error)?,
            }
        }
    }

    fn heap(&self, arena: &Arena<B>) -> Heap {
        arena.table.heap_for(self.request.padded())
    }

    fn fit(&self, state: &mut State<B>, arena: ArenaId) -> Option<Placed> {
        let heap = self.heap(&state.arenas[arena]);
        if state.arenas[arena].is_single_use { None } else { state.fit(arena, heap, self.request) }
    }

    fn count(&mut self, state: &mut State<B>) {
        state.stats.miss_count += u64::from(!std::mem::replace(&mut self.is_counted, true));
    }

    /// The planner's input, and the bytes in use. Without a `search` no wait is allowed.
    fn ask(
        &self,
        state: &State<B>,
        idle: &Idle,
        id: ArenaId,
        search: Option<&Search<B>>,
    ) -> (Ask<'a>, usize) {
        let (Self { engine, request, .. }, arena) = (self, &state.arenas[id]);
        let (budget, in_use) = engine.budget(state, idle, request.size());
        let mut ask = Ask {
            table: &engine.table,
            size: request.padded(),
            padding: request.padded() - request.size(),
            heap: self.heap(arena),
            tail: 0..0,
            held: engine.ledger.held_bytes(),
            peak: state.budget.peak().max(in_use),
            budget,
            release_above: engine.release_above(state, in_use),
            limit: engine.ledger.cap().min(state.headroom.hard_limit()),
            may_alias: self.may_alias,
            longest_wait: Readiness::Now,
        };
        if let Some(search) = search {
            (ask.limit, ask.longest_wait) = (search.limit(state), search.longest_wait());
        }
        if arena.is_single_use {
            // Its address is chosen for it, and so it needs no padding.
            (ask.size, ask.heap) = (request.size(), engine.table.heap_for(request.size()));
        } else if arena.is_on_host {
            // Host pages count against no cap. New ones take the place of the tag's idle ones.
            (ask.held, ask.budget, ask.limit) = (idle.bytes(), idle.bytes(), usize::MAX);
            ask.release_above = ask.budget;
            return (ask, 0);
        }
        (ask, in_use)
    }

    fn plan(
        &self,
        state: &State<B>,
        id: ArenaId,
        search: Option<&Search<B>>,
    ) -> Result<Option<Planned<'a>>> {
        let (engine, arena) = (self.engine, &state.arenas[id]);
        let mut idle =
            Idle::for_a_request(state, id, self.heap(arena), engine.guard.has_device_order());
        if let Some(search) = search {
            search.leave_out_refused_waits(state, &mut idle);
        }
        let (mut ask, in_use) = self.ask(state, &idle, id, search);
        let mut tail = None;
        let plan = if arena.is_single_use {
            let host_room = if self.pool.spills { engine.ledger.host.room_to_spill() } else { 0 };
            policy::plan_single_use(&ask, &idle.runs, host_room)
        } else if let Some(chunking) = engine.settings.chunks {
            if chunking != Chunking::Growing {
                idle.runs.retain(|run| run.heap == ask.heap);
            }
            policy::plan_in_place(&ask, &idle.runs)
        } else {
            tail = find_tail(state, id, ask.heap, ask.size);
            ask.tail = tail.as_ref().map_or(0..0, |tail| tail.range.clone());
            // Another thread could unmap a cached alias during a wait on the host.
            let cached_alias =
                |wait| idle.cached_alias(state, &ask, Readiness::AfterStreamWait.min(wait));
            policy::plan(&ask, &idle.runs, cached_alias)
        };
        Ok(plan.map(|plan| Planned { plan, ask, idle, arena: id, tail, in_use }))
    }

    /// Reserves a segment. If the driver has no addresses left, the next plan does without an alias and
    /// uses any segment. If that is not enough either, the idle pages give up their addresses.
    fn find_more_addresses(
        &mut self,
        search: &Search<B>,
        mut driver: Driver<B>,
        Shortage(zone, size): Shortage,
    ) -> Result<()> {
        let error = match driver.reserve(zone, size) {
            Err(error) if error.kind() == ErrorKind::OutOfAddressSpace => error,
            result => return result,
        };
        drop(driver);
        (self.may_alias, self.address_failures) = (false, self.address_failures + 1);
        match self.address_failures {
            1 => Ok(()),
            2 => trim::release_pages(self.engine, search.guard(), Some(self.stream)).map(drop),
            _ => Err(out_of_memory(self.engine, self.request.len, Some(error), None)),
        }
    }

    /// Releases all idle host pages after the host's first refusal, and fails after its second.
    fn make_room_on_the_host(&mut self, search: &Search<B>, error: Error) -> Result<()> {
        if !std::mem::replace(&mut self.has_trimmed_the_host, true) {
            return trim::release_pages_of(
                self.engine,
                search.guard(),
                Some(self.stream),
                Arena::can_have_host_pages,
            );
        }
        if self.pool.spills {
            return Err(out_of_memory(self.engine, self.request.len, Some(error), None));
        }
        Err(error.context(format_args!("cannot allocate {} on the host", Bytes(self.request.len))))
    }
}

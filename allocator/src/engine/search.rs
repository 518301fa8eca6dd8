//! One request's search for room: its limit, its waits, and what it tries when no plan fits.

use pageloom_hal::{Error, ErrorKind, MemoryKind, Result, Stream};

use super::driver::Driver;
use super::idle::{Claim, Idle};
use super::out_of_memory::out_of_memory;
use super::own_memory::{Freed, OwnMemory};
use super::state::State;
use super::{Engine, chunks, stats, trim};
use crate::base::{AllocatorBackend, MutexGuard};
use crate::copies;
use crate::policy::{Ask, Readiness, Run, plan_release};
use crate::stream::{CaptureGuard, SyncPoint};

pub(super) type Locks<'a, B> = (Driver<'a, B>, MutexGuard<'a, State<B>>);

pub(super) struct Search<'a, B: AllocatorBackend> {
    pub engine: &'a Engine<B>,
    /// The request's stream, if it has one.
    stream: Option<&'a Stream<B>>,
    /// The bytes that the request needs.
    size: usize,
    guard: CaptureGuard,
    /// False once the guard has refused a permit to unmap.
    can_unmap: bool,
    /// The longest kind of wait for a fence that neither the guard nor the driver has refused.
    longest_possible_wait: Readiness,
    /// False once the guard has refused a wait for the whole device.
    can_synchronize: bool,
    /// The driver or the upstream has refused to go above this many held bytes.
    refused_above: usize,
    pub refusal: Option<Error>,
    /// Whether the limit follows the device's count of its free bytes.
    trusts_the_device: bool,
    /// What stood in the way when no plan fitted.
    obstacles: Obstacles<B>,
    /// Whether plans may wait on the host yet. Memory that is free already is released before that.
    plans_may_wait_on_host: bool,
    /// It waits for one obstacle at a time, twice for each that there was at first: a deferred block
    /// becomes idle pages, which its own stream may still use. Its last wait
    /// is for all, since other threads can make new obstacles for ever.
    waits_left: Option<usize>,
    /// A search flushes the importers twice. The second flush recalls the pages that the search has released since the first.
    flushes_left: usize,
    /// Another process may take the memory that a neighbour has released, so a search asks up to 8 times.
    asks_left: usize,
    /// Why the neighbours could not help.
    of_the_neighbours: Option<String>,
    has_asked_the_other_copies: bool,
    has_asked_again: bool,
    is_counted: bool,
}

struct Obstacles<B: AllocatorBackend> {
    /// The sync points of each piece of freed memory that is still in use, the oldest first.
    freed: Vec<Vec<SyncPoint<B>>>,
    /// `Transit::ended_count`, if memory was in transit.
    in_transit: Option<u64>,
    /// The live bytes leave enough room.
    could_fit: bool,
    /// The device's count of its free bytes was what set the limit.
    is_device_full: bool,
    /// The cap has room for the request, so other processes can help.
    is_within_the_cap: bool,
    /// The driver has refused memory that it reports as free.
    is_refused_with_room: bool,
}

impl<'a, B: AllocatorBackend> Search<'a, B> {
    pub(super) fn new(engine: &'a Engine<B>, stream: Option<&'a Stream<B>>, size: usize) -> Self {
        // The guard does not know a stream that has no live block.
        let is_capturing = stream.is_some_and(|stream| stream.is_capturing().unwrap_or(true));
        let guard = if is_capturing { engine.guard.without_waits() } else { engine.guard.clone() };
        Self {
            engine,
            stream,
            size,
            can_unmap: true,
            longest_possible_wait: Readiness::AfterHostWait,
            guard,
            can_synchronize: true,
            refused_above: usize::MAX,
            refusal: None,
            trusts_the_device: true,
            obstacles: Obstacles {
                freed: Vec::new(),
                in_transit: None,
                could_fit: false,
                is_device_full: false,
                is_within_the_cap: false,
                is_refused_with_room: false,
            },
            plans_may_wait_on_host: false,
            waits_left: None,
            flushes_left: 2,
            asks_left: 8,
            of_the_neighbours: None,
            has_asked_the_other_copies: false,
            has_asked_again: false,
            is_counted: false,
        }
    }

    /// Repeats `attempt` until it succeeds, or nothing more can make room. An attempt that finds no
    /// room calls [`note_obstacles`](Self::note_obstacles) while it holds both locks.
    pub(super) fn run<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        self.own_memory().release_uncached(self.guard.allows_waits());
        loop {
            self.engine.refresh(self.stream)?;
            if let Some(value) = attempt(self)? {
                return Ok(Some(value));
            }
            if !self.try_the_next_remedy()? {
                return Ok(None);
            }
        }
    }

    /// Waits for all freed memory, even if that cannot make enough room. Plans may then wait on the host.
    pub(super) fn wait_for_all_room(&mut self) -> Result<()> {
        self.plans_may_wait_on_host = true;
        self.own_memory().drain(|freed| self.guard.allows_waits() || !freed.is_a_value())?;
        trim::wait_for_frees(self.engine, &self.guard, self.stream, |arena| {
            arena.deferred_count > 0
        })
    }

    /// Releases idle pages until `size` more bytes fit, and then calls `create` under the driver lock.
    pub(super) fn with_room<T>(
        &mut self,
        size: usize,
        mut create: impl FnMut(&mut Driver<B>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.run(|search| {
            loop {
                let (driver, mut state) = search.lock()?;
                // A chunk goes back to its upstream only as a whole, in `try_the_next_remedy`.
                let mut idle = Idle::of_listed(&state, |arena| {
                    arena.shares_its_pages() && state.chunks.is_empty()
                });
                search.leave_out_refused_waits(&state, &mut idle);
                let (ask, in_use) = search.ask(&state, &idle, size);
                let Some(plan) = plan_release(&ask, &idle.runs) else {
                    search.note_obstacles(&state)?;
                    return Ok(None);
                };
                let points = idle.points_of(&state, plan.release.iter());
                let claims = idle.claim(&mut state, &plan.release);
                let _transit = search.engine.transit.begin();
                drop(state);
                let Some((mut driver, claims)) = search.wait_on_host(driver, &points, claims)?
                else {
                    continue;
                };
                driver.release(claims)?;
                match create(&mut driver) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory && size > 0 => {
                        search.note_refusal(error, search.engine.ledger.held_bytes() + size);
                    }
                    result => {
                        let value = result?;
                        search.engine.note_growth(&mut *driver.state()?, in_use);
                        return Ok(Some(value));
                    }
                }
            }
        })
    }

    /// Takes both locks, with the records as fresh as they can be without a wait.
    pub(super) fn lock(&mut self) -> Result<Locks<'a, B>> {
        let mut driver = self.driver()?;
        if driver.may_unmap() {
            driver.sweep()?;
        }
        let device_limit = driver.ask_device_limit();
        let mut state = driver.state()?;
        state.headroom.device_limit = device_limit;
        state.end_epochs(self.stream);
        Ok((driver, state))
    }

    /// Takes the driver lock, with a permit to unmap unless the guard has refused one during this search.
    fn driver(&mut self) -> Result<Driver<'a, B>> {
        if self.can_unmap
            && let Some(driver) = self.engine.driver_to_unmap(&self.guard)?
        {
            return Ok(driver);
        }
        self.can_unmap = false;
        self.engine.driver()
    }

    /// The most that can be held.
    pub(super) fn limit(&self, state: &State<B>) -> usize {
        let limit = self.engine.ledger.cap().min(self.refused_above);
        if self.trusts_the_device { limit.min(state.headroom.hard_limit()) } else { limit }
    }

    pub(super) fn longest_wait(&self) -> Readiness {
        if !self.guard.allows_waits() {
            Readiness::Now
        } else if self.plans_may_wait_on_host {
            self.longest_possible_wait
        } else {
            self.longest_possible_wait.min(Readiness::AfterStreamWait)
        }
    }

    /// The driver has refused to let the request's stream wait for a fence, so later plans make no wait.
    pub(super) fn note_a_refused_stream_wait(&mut self) {
        self.longest_possible_wait = Readiness::Now;
    }

    /// The host's wait for `points` was refused or has failed, so later plans do without that kind of wait.
    fn note_a_refused_host_wait(&mut self, points: &[SyncPoint<B>]) {
        if self.can_synchronize && !points.iter().all(SyncPoint::has_a_fence) {
            self.can_synchronize = false;
        } else {
            self.longest_possible_wait = self.longest_possible_wait.min(Readiness::AfterStreamWait);
        }
    }

    /// The planner's input for `size` more bytes of the device, and the bytes that would then be in use.
    pub(super) fn ask(&self, state: &State<B>, idle: &Idle, size: usize) -> (Ask<'a>, usize) {
        let (budget, in_use) = self.engine.budget(state, idle, size);
        let ask = Ask::for_room(
            &self.engine.table,
            size,
            self.engine.ledger.held_bytes(),
            budget,
            self.limit(state),
        );
        let release_above = self.engine.release_above(state, in_use);
        (Ask { longest_wait: self.longest_wait(), release_above, ..ask }, in_use)
    }

    /// Lowers the limit, since the driver or the upstream has refused to let `bytes` be held.
    pub(super) fn note_refusal(&mut self, error: Error, bytes: usize) {
        self.refused_above = self.refused_above.min(bytes).saturating_sub(1);
        self.refusal = Some(error);
    }

    /// Marks the runs as never ready that need a wait for the whole device, if such a wait was refused.
    pub(super) fn leave_out_refused_waits(&self, state: &State<B>, idle: &mut Idle) {
        if !self.can_unmap {
            for run in &mut idle.runs {
                run.to_unmap = Readiness::Never;
            }
        }
        if self.can_synchronize {
            return;
        }
        for index in 0..idle.runs.len() {
            if idle.point_of(state, &idle.runs[index]).is_some_and(|point| !point.has_a_fence()) {
                let Run { to_use, to_unmap, .. } = &mut idle.runs[index];
                *to_unmap = Readiness::Never;
                if *to_use != Readiness::Now {
                    *to_use = Readiness::Never;
                }
            }
        }
    }

    /// Waits for `points` without the driver lock, and takes that lock again. The `claims` are undone if the
    /// wait fails or is refused. They are also undone if a capture that began during the wait forbids their unmaps.
    pub(super) fn wait_on_host(
        &mut self,
        driver: Driver<'a, B>,
        points: &[SyncPoint<B>],
        claims: Vec<Claim>,
    ) -> Result<Option<(Driver<'a, B>, Vec<Claim>)>> {
        if points.is_empty() {
            return Ok(Some((driver, claims)));
        }
        drop(driver);
        let outcome = match SyncPoint::wait_for_all(points, &self.guard) {
            Ok(true) => self.driver().map(Some),
            refused => refused.map(|_| None),
        };
        let mut state = self.engine.state()?;
        if let Ok(Some(_)) = outcome {
            state.stats.host_wait_count += 1;
        } else {
            self.note_a_refused_host_wait(points);
        }
        match outcome {
            Ok(Some(driver)) if driver.may_unmap() || claims.is_empty() => {
                Ok(Some((driver, claims)))
            }
            unusable => {
                for claim in claims {
                    claim.undo(&mut state);
                }
                unusable.map(|_| None)
            }
        }
    }

    /// Notes what could yet make room. The caller holds both locks, and no plan fits.
    pub(super) fn note_obstacles(&mut self, state: &State<B>) -> Result<()> {
        let (engine, cap) = (self.engine, self.engine.ledger.cap());
        let needed = stats::live_on_device(state).saturating_add(self.size);
        // Without a headroom, the device's count of its free bytes is not the last word.
        let most = if engine.settings.headroom_bytes > 0 { self.limit(state) } else { cap };
        let could_fit = needed <= most;
        let mut freed = Vec::new();
        if could_fit {
            // The planner has not been offered these pages to release.
            let unplanned = if state.chunks.is_empty() {
                Idle::to_discard(state)
            } else {
                Idle::of_listed(state, |_| true)
            };
            if state.chunks.is_empty()
                && unplanned.runs.iter().any(|run| run.to_unmap == Readiness::Now)
            {
                // Their work has ended since the sweep. The next attempt releases them.
                freed.push(Vec::new());
            }
            freed.extend(
                unplanned
                    .points_of(state, unplanned.runs.iter())
                    .into_iter()
                    .map(|point| vec![point]),
            );
            freed.extend(state.deferred.points(|_| true).map(<[_]>::to_vec));
        }
        // A deferred value still counts as live, so dropping it may help where nothing else could.
        let can_help = |freed: &Freed<B>| {
            if freed.is_a_value() { self.guard.allows_waits() } else { could_fit }
        };
        freed.extend(self.own_memory().deferred()?.points(can_help).map(<[_]>::to_vec));
        let in_transit = engine.transit.ended_count_if_busy().filter(|_| could_fit);
        let is_device_full = self.limit(state) < cap.min(self.refused_above);
        let reported = state.headroom.hard_limit().min(cap);
        let is_refused_with_room =
            could_fit && engine.upstream.is_none() && self.refused_above < reported;
        let is_within_the_cap = needed <= cap && self.limit(state) < cap;
        self.obstacles = Obstacles {
            freed,
            in_transit,
            could_fit,
            is_device_full,
            is_within_the_cap,
            is_refused_with_room,
        };
        Ok(())
    }

    /// Tries each way to make room that needs no lock, the cheapest first. Says whether a new plan may fit.
    fn try_the_next_remedy(&mut self) -> Result<bool> {
        let (engine, could_fit) = (self.engine, self.obstacles.could_fit);
        if !std::mem::replace(&mut self.is_counted, true) {
            engine.state()?.stats.retry_count += 1;
        }
        let may_wait = self.guard.allows_waits();
        let can_help = |freed: &Freed<B>| if freed.is_a_value() { may_wait } else { could_fit };
        if (could_fit && chunks::release_idle(engine, &self.guard, true)? > 0)
            || self.own_memory().release_complete(can_help)?
        {
            return Ok(true);
        }
        if !std::mem::replace(&mut self.plans_may_wait_on_host, true) && may_wait {
            return Ok(true);
        }
        if self.wait_for_freed_memory()? {
            engine.refresh(self.stream)?;
            chunks::release_idle(engine, &self.guard, true)?;
            self.own_memory().release_complete(can_help)?;
            return Ok(true);
        }
        if self.obstacles.in_transit.is_some_and(|seen| engine.transit.wait_past(seen)) {
            return Ok(true);
        }
        if self.flushes_left > 0 && engine.flush_importers() {
            (self.flushes_left, self.refused_above) = (self.flushes_left - 1, usize::MAX);
            return Ok(true);
        }
        if let Some(&device) = engine.ledger.shared_as.get()
            && !std::mem::replace(&mut self.has_asked_the_other_copies, true)
            && may_wait
            && copies::release(device, self.size)
        {
            self.refused_above = usize::MAX;
            return Ok(true);
        }
        if self.ask_the_neighbours() {
            return Ok(true);
        }
        // Another process may have had the memory for a moment.
        if self.obstacles.is_refused_with_room
            && !std::mem::replace(&mut self.has_asked_again, true)
        {
            self.refused_above = usize::MAX;
            return Ok(true);
        }
        // A driver can have more than it reports: it may evict managed memory, or shrink its own pools.
        // One that overcommits would grant anything, so its count of the device's own memory is final.
        let (device, kind) = (&engine.ledger.device, engine.settings.kind);
        let may_have_more = could_fit
            && self.obstacles.is_device_full
            && engine.settings.headroom_bytes == 0
            && (kind != MemoryKind::Device || device.is_integrated() || !device.overcommits());
        Ok(may_have_more && std::mem::replace(&mut self.trusts_the_device, false))
    }

    /// Says whether other processes have made room on the device.
    fn ask_the_neighbours(&mut self) -> bool {
        let engine = self.engine;
        let Some(neighbours) = engine.neighbours.get() else { return false };
        if self.asks_left == 0 || !self.obstacles.is_within_the_cap {
            return false;
        }
        let size = engine.table.round_up(self.size, engine.table.heap_for(self.size));
        let needed = size.saturating_sub(stats::idle_bytes(engine).unwrap_or(0));
        match neighbours.make_room(engine, needed, self.guard.allows_waits()) {
            Ok(()) => {
                (self.asks_left, self.refused_above) = (self.asks_left - 1, usize::MAX);
                self.of_the_neighbours =
                    Some("one has released memory, but another process has taken that".into());
            }
            Err(cause) => {
                (self.asks_left, self.of_the_neighbours) = (0, cause);
                return false;
            }
        }
        true
    }

    /// The error for a request of `len` bytes that has found no room.
    pub(super) fn out_of_memory(self, len: usize) -> Error {
        out_of_memory(self.engine, len, self.refusal, self.of_the_neighbours)
    }

    /// Waits for freed memory that is still in use, and says whether any of it is complete.
    fn wait_for_freed_memory(&mut self) -> Result<bool> {
        let freed = std::mem::take(&mut self.obstacles.freed);
        let waits_left = self.waits_left.unwrap_or(2 * freed.len() + 1);
        let mut any = false;
        for points in freed.iter().take_while(|_| waits_left > 0) {
            any |= SyncPoint::wait_for_all(points, &self.guard)?;
            if any && waits_left > 1 {
                break;
            }
        }
        if any {
            self.waits_left = Some(waits_left - 1);
            self.engine.state()?.stats.host_wait_count += u64::from(self.guard.allows_waits());
        }
        Ok(any)
    }

    pub(super) fn guard(&self) -> &CaptureGuard {
        &self.guard
    }

    fn own_memory(&self) -> OwnMemory<'a, B> {
        OwnMemory { engine: self.engine, guard: self.guard.clone() }
    }
}

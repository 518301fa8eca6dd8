//! This process's turns, which cover all of its devices.
//!
//! A turn begins at once unless a neighbour has looked at this process since the last one. Otherwise the process
//! looks at its neighbours. It goes on only if none has waited longer, and its pages fit beside the turns under way.
//! A process that waits holds nothing that another could be waiting for.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use pageloom_hal::{Error, ErrorKind, ProcessGuard, Result};

use super::all_devices;
use super::asking::POLL;
use super::message::{Purpose, Status, Time, now};
use crate::base::{PerProcess, lock_anyway};

/// A process counts as waiting for 500 ms after each try. A process that has given up, or was killed, then blocks nobody.
const PLACE_KEPT: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Turns {
    /// The task of each turn that has not ended.
    holders: Vec<u64>,
    stage: Stage,
    last_end: Option<Time>,
    /// How many neighbours' swaps are under way. No turn begins during one.
    swap_count: usize,
    /// A neighbour has taken memory, or may be counting on some.
    must_look: bool,
    /// The turn under way began after a look, so its allocators may have claims.
    has_claims: bool,
    own_wait: Option<Wait>,
    /// For each request that waits for memory within the turn: when its wait began.
    blocked: Vec<Time>,
    neighbours_wait: Option<Wait>,
}

/// How far one thread has come towards a turn.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Nowhere,
    Looking,
    BringingBack,
}

#[derive(Clone, Copy)]
struct Wait {
    since: Time,
    last_try: Time,
}

impl Wait {
    fn since(wait: Option<Self>) -> Option<Time> {
        wait.filter(|wait| now() - wait.last_try < PLACE_KEPT).map(|wait| wait.since)
    }

    fn renew(wait: &mut Option<Self>) -> Time {
        wait.insert(Self { since: Self::since(*wait).unwrap_or_else(now), last_try: now() }).since
    }
}

fn turns() -> MutexGuard<'static, Turns> {
    static TURNS: PerProcess<Mutex<Turns>> = PerProcess::new();
    lock_anyway(TURNS.get())
}

impl Turns {
    /// Whether a new task must wait for the present turns to end, so that a waiting neighbour gets its turn.
    ///
    /// The present turns may themselves be waiting for that task. So new tasks are held back for a second, let in for
    /// a second, held back for two, let in for four, and so on.
    fn holds_new_tasks_back(&self) -> bool {
        let waited = Wait::since(self.neighbours_wait).map(|since| (now() - since).as_secs());
        waited.is_some_and(|seconds| seconds.checked_ilog2().is_none_or(|period| period % 2 == 1))
    }
}

/// While this lives, the process's live pages stay on their devices. It can be dropped on any thread.
#[derive(Debug)]
#[must_use = "the turn lasts only until this is dropped"]
pub struct Turn {
    task: u64,
    process: ProcessGuard,
}

/// Waits until the process's pages fit on their devices, brings them back from the host, and begins a turn. Only the
/// pages of allocators that [take turns](crate::Allocator::take_turns) ever leave.
///
/// Turns nest, and several threads can be in one at a time. Processes get their turns in the order that they began to
/// wait. Do not wait for a neighbour's work within a turn, since that neighbour may be waiting for the turn's end.
///
/// # Errors
///
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if no turn's end would make room. The error names the cause, such
/// as a neighbour that is stopped or takes no turns, or a host that is short of memory. No byte is lost.
pub fn turn() -> Result<Turn> {
    begin_turn(0, false, true).map(|_| Turn::of_this_thread())
}

/// As [`turn`], but it returns `None` instead of waiting for another turn's end. The process keeps its place in the
/// queue if it tries again within half a second.
pub fn try_turn() -> Result<Option<Turn>> {
    Ok(begin_turn(0, false, false)?.then(Turn::of_this_thread))
}

/// Begins a turn without bringing any page back. Work on the pages that are on the host gives the same results, but is
/// many times slower. Use it after [`turn`] has failed, to free memory or to save results.
pub fn turn_at_once() -> Result<Turn> {
    begin_turn(0, true, true).map(|_| Turn::of_this_thread())
}

impl Turn {
    fn of_this_thread() -> Self {
        Self { task: task_or_thread(0), process: ProcessGuard::current() }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            let _ = end_turn(self.task);
        }
    }
}

/// Threads are numbered down from `u64::MAX`, so that no thread has a number that a caller chooses for a task.
fn task_or_thread(task: u64) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(u64::MAX);
    thread_local!(static THREAD: u64 = NEXT.fetch_sub(1, Ordering::Relaxed));
    if task == 0 { THREAD.with(|number| *number) } else { task }
}

/// Begins a turn for `task`, or with 0 for this thread, and says whether it has. Not a stable interface.
pub fn begin_turn(task: u64, at_once: bool, waits: bool) -> Result<bool> {
    while !try_once(task, at_once)? {
        if !waits {
            return Ok(false);
        }
        thread::sleep(POLL);
    }
    Ok(true)
}

fn try_once(task: u64, at_once: bool) -> Result<bool> {
    let (task, mut state) = (task_or_thread(task), turns());
    if !state.holders.is_empty() {
        let may_join = at_once || state.holders.contains(&task) || !state.holds_new_tasks_back();
        state.holders.extend(may_join.then_some(task));
        return Ok(may_join);
    }
    if state.stage != Stage::Nowhere {
        return Ok(false);
    }
    if state.swap_count == 0 && (at_once || !state.must_look) {
        state.own_wait = None;
        state.holders.push(task);
        return Ok(true);
    }
    // The wait's start is read under the lock. So a neighbour that has seen no wait here has begun its own wait earlier.
    let purpose = if Wait::since(state.own_wait).is_some() { Purpose::Wait } else { Purpose::Plan };
    let since = Wait::renew(&mut state.own_wait);
    if at_once {
        return Ok(false);
    }
    (state.stage, state.must_look) = (Stage::Looking, false);
    drop(state);

    let outcome = look_and_bring_back(since, purpose);
    let mut state = turns();
    (state.stage, state.own_wait) = (Stage::Nowhere, None);
    match outcome {
        Ok(true) => {
            state.has_claims = true;
            state.holders.push(task);
        }
        Ok(false) => {
            (state.must_look, state.own_wait) = (true, Some(Wait { since, last_try: now() }))
        }
        Err(_) => state.must_look = true,
    }
    outcome
}

fn look_and_bring_back(since: Time, purpose: Purpose) -> Result<bool> {
    let (devices, mut surveys) = (all_devices().clone(), Vec::new());
    for device in &devices {
        let Some(member) = device.members().pop() else { continue };
        let survey = device.survey(purpose);
        if survey.holds_back(since, device.figures().claimed, member.free_bytes()) {
            return Ok(false);
        }
        surveys.push((device, survey));
    }
    let mut state = turns();
    if state.swap_count > 0 {
        return Ok(false);
    }
    state.stage = Stage::BringingBack;
    drop(state);
    for (device, survey) in surveys {
        match device.bring_back(&survey) {
            // A turn under way has taken the room meanwhile.
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && device.survey(purpose).has_a_turn() =>
            {
                return Ok(false);
            }
            result => result?,
        }
    }
    Ok(true)
}

/// Ends a turn that `begin_turn` has begun for `task`. Not a stable interface.
pub fn end_turn(task: u64) -> Result<()> {
    let (task, mut state) = (task_or_thread(task), turns());
    let index = state.holders.iter().rposition(|&holder| holder == task);
    state
        .holders
        .swap_remove(index.ok_or_else(|| Error::invalid("no turn was begun for that task"))?);
    if !state.holders.is_empty() {
        return Ok(());
    }
    state.last_end = Some(now());
    if std::mem::take(&mut state.has_claims) {
        drop(state);
        let devices = all_devices().clone();
        for member in devices.iter().flat_map(|device| device.members()) {
            member.forget_the_claim();
        }
    }
    Ok(())
}

/// What a neighbour sees of this process's turns.
pub(super) fn show(purpose: Purpose) -> Status {
    let mut state = turns();
    state.must_look |= purpose != Purpose::Show;
    if purpose == Purpose::Wait {
        Wait::renew(&mut state.neighbours_wait);
    }
    // A try that is under way keeps its place, however long it takes.
    let own_wait = if state.stage == Stage::Nowhere {
        Wait::since(state.own_wait)
    } else {
        state.own_wait.map(|wait| wait.since)
    };
    Status {
        is_in_a_turn: !state.holders.is_empty() || state.stage == Stage::BringingBack,
        idle_since: state.last_end,
        waiting_since: state.blocked.first().copied().or(own_wait),
        ..Status::default()
    }
}

/// While this lives, no turn begins.
pub(super) struct BetweenTurns(());

/// Returns `None` unless the process has had a turn, and is in none.
pub(super) fn stay_between_turns() -> Option<BetweenTurns> {
    let mut state = turns();
    if state.last_end.is_none() || !state.holders.is_empty() || state.stage == Stage::BringingBack {
        return None;
    }
    (state.swap_count, state.must_look) = (state.swap_count + 1, true);
    Some(BetweenTurns(()))
}

impl Drop for BetweenTurns {
    fn drop(&mut self) {
        turns().swap_count -= 1;
    }
}

/// While this lives, a request within the turn has a place in the queue.
pub(super) struct Blocked(Time);

impl Blocked {
    /// Returns `None` outside a turn.
    pub(super) fn begin() -> Option<Self> {
        let mut state = turns();
        let since = (!state.holders.is_empty()).then(now)?;
        state.blocked.push(since);
        Some(Self(since))
    }

    pub(super) fn since(&self) -> Time {
        self.0
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        turns().blocked.retain(|&since| since != self.0);
    }
}

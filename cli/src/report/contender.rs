//! The three allocators that a report compares, and the least memory in which each completes a job.

use pageloom::backends::HostBackend;
use pageloom::{Allocator, AllocatorBuilder, Device, ErrorKind};

use super::model::Model;
use crate::conf::Conf;
use crate::failure::Failure;
use crate::progress::Progress;
use crate::replay::{EVENTS_PER_STEP, Player};
use crate::trace::{FailedRequest, Steps, Trace};

/// Pages and segments are multiples of this, so no cap in between does better.
const CAP_STEP: usize = 2 << 20;
/// A cap for Pageloom must hold for this many passes, so that a user can rely on it for a longer job.
/// The models replay once. A second pass would build the weights anew among cached segments, which no job does.
pub const PASSES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Default,
    Expandable,
    Pageloom,
}

/// A job, and what its replays need.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub trace: &'a Trace,
    pub conf: &'a Conf,
    pub progress: &'a Progress,
}

/// Where a replay has run out of memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// In the first pass, at the event of this index.
    Event(usize),
    /// At the request that failed in the job too.
    Request,
    LaterPass,
}

/// What a replay under a cap has shown.
#[derive(Default)]
pub struct Replay {
    pub stop: Option<Stop>,
    /// How often a model has emptied its cache.
    pub flush_count: usize,
    /// Pageloom's driver calls in each pass.
    pub pass_calls: Vec<u64>,
}

impl Contender {
    pub const ALL: [Self; 3] = [Self::Default, Self::Expandable, Self::Pageloom];

    /// The allocator that the job ran under. Where the file does not say, that is taken to be the default.
    pub fn of_the_job(trace: &Trace) -> Self {
        if trace.was_expandable == Some(true) { Self::Expandable } else { Self::Default }
    }

    pub fn key(self) -> &'static str {
        ["pytorch_default", "pytorch_expandable", "pageloom"][self as usize]
    }

    pub fn name(self) -> &'static str {
        ["PyTorch's default", "Expandable segments", "Pageloom"][self as usize]
    }

    pub fn is_a_model(self) -> bool {
        self != Self::Pageloom
    }
}

impl Job<'_> {
    /// On a host device of its own, with room to spare for `live_bytes`. Its untouched pages cost no RAM.
    pub fn builder(live_bytes: usize, cap_bytes: usize) -> Result<AllocatorBuilder, Failure> {
        Ok(Self::builder_on_a_device_of((64 << 30).max(2 * live_bytes))?.cap_bytes(cap_bytes))
    }

    pub fn builder_on_a_device_of(bytes: usize) -> Result<AllocatorBuilder, Failure> {
        let host = HostBackend::builder()
            .device_bytes((bytes - bytes % CAP_STEP).max(CAP_STEP))
            .build()?;
        Ok(Allocator::builder(&Device::open(host.into(), 0)?).expect_slow_calls())
    }

    /// What a model holds in the course of one pass, with no cap.
    pub fn held_by_a_model(self, contender: Contender) -> Steps {
        let (mut model, mut held) =
            (Model::new(contender == Contender::Expandable, usize::MAX), vec![(0, 0)]);
        for (index, event) in self.trace.recorded().iter().enumerate() {
            model.play(event);
            if held.last().is_some_and(|last| last.1 != model.held_bytes) {
                held.push((index, model.held_bytes));
            }
        }
        held
    }

    /// A cap under which every pass completes, with `request` too, where one step less does not.
    pub fn smallest_cap(
        self,
        contender: Contender,
        request: Option<FailedRequest>,
        guess: usize,
    ) -> Result<usize, Failure> {
        self.progress.begin(format!("{}: searching the smallest cap", contender.name()));
        let live_bytes = self.live_bytes_with(request);
        search(live_bytes, guess.max(live_bytes), |cap| {
            Ok(self.replay(contender, request, cap)?.stop.is_none())
        })
    }

    pub fn live_bytes_with(self, request: Option<FailedRequest>) -> usize {
        request.map_or(0, |it| it.live_bytes.saturating_add(it.len)).max(self.trace.peak_live_bytes)
    }

    /// Replays the job under `cap_bytes`. A `request` is served where it came, and freed at once.
    pub fn replay(
        self,
        contender: Contender,
        request: Option<FailedRequest>,
        cap_bytes: usize,
    ) -> Result<Replay, Failure> {
        let mut replay = Replay::default();
        if contender.is_a_model() {
            let mut model = Model::new(contender == Contender::Expandable, cap_bytes);
            replay.stop = self.pass(request, |step| {
                Ok(match step {
                    Step::Event(index) => model.play(&self.trace.events[index]),
                    Step::Request(it) => model.request(it.len, it.stream),
                })
            })?;
            replay.flush_count = model.flush_count;
            return Ok(replay);
        }
        let allocator =
            self.conf.build(Self::builder(self.live_bytes_with(request), cap_bytes)?)?;
        let is_last_chance = cap_bytes >= allocator.device().total_bytes();
        let mut player = Player::new(&allocator, self.trace, false, None, self.progress)?;
        for pass in 0..PASSES {
            let calls_before = allocator.device().driver_calls();
            let stop = self.pass(request, |step| match self.take(step, &mut player) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && !is_last_chance => {
                    Ok(false)
                }
                result => Ok(result.map(|()| true)?),
            })?;
            if stop.is_some() {
                replay.stop = if pass == 0 { stop } else { Some(Stop::LaterPass) };
                break;
            }
            replay.pass_calls.push(allocator.device().driver_calls() - calls_before);
        }
        Ok(replay)
    }

    pub fn take(self, step: Step, player: &mut Player) -> pageloom::Result<()> {
        match step {
            Step::Event(index) => player.play(&self.trace.events[index]),
            Step::Request(it) => player.request(it.len, it.stream),
        }
    }

    /// Takes the steps of one pass, until one has no room.
    pub fn pass(
        self,
        request: Option<FailedRequest>,
        mut has_room: impl FnMut(Step) -> Result<bool, Failure>,
    ) -> Result<Option<Stop>, Failure> {
        let count = self.trace.events.len();
        let position = request.map_or(count, |it| it.position);
        let steps = (0..position).map(Step::Event).chain(request.map(Step::Request));
        for (taken, step) in (1usize..).zip(steps.chain((position..count).map(Step::Event))) {
            if taken.is_multiple_of(EVENTS_PER_STEP) {
                self.progress.add(EVENTS_PER_STEP);
            }
            if !has_room(step)? {
                return Ok(Some(match step {
                    Step::Event(index) => Stop::Event(index),
                    Step::Request(_) => Stop::Request,
                }));
            }
        }
        Ok(None)
    }
}

#[derive(Clone, Copy)]
pub enum Step {
    Event(usize),
    Request(FailedRequest),
}

/// A cap that completes, where one step less does not. No cap under `live_bytes` can.
fn search(
    live_bytes: usize,
    guess: usize,
    completes: impl Fn(usize) -> Result<bool, Failure>,
) -> Result<usize, Failure> {
    // In steps. Everything below `low` fails.
    let (mut low, mut high) = (live_bytes.div_ceil(CAP_STEP), guess.div_ceil(CAP_STEP));
    let mut stride = 4;
    while !completes(high * CAP_STEP)? {
        (low, high, stride) = (high + 1, high + stride, 4 * stride);
    }
    while low < high {
        let middle = low.midpoint(high);
        if completes(middle * CAP_STEP)? { high = middle } else { low = middle + 1 }
    }
    Ok(high * CAP_STEP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_edge_from_any_guess() {
        for (edge, guess) in (10..200).flat_map(|edge| [10, 11, 150].map(|guess| (edge, guess))) {
            let found =
                search(10 * CAP_STEP - 1, guess * CAP_STEP, |cap| Ok(cap >= edge * CAP_STEP));
            assert_eq!(found, Ok(edge * CAP_STEP));
        }
    }
}

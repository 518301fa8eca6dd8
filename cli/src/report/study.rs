//! The replays behind a report.

use pageloom::hal::Bytes;

use super::blocks::Peak;
use super::contender::{Contender, Job};
use super::cost::Cost;
use super::leak::Leak;
use super::map::Map;
use super::spill::Spill;
use crate::failure::Failure;
use crate::replay::Player;
use crate::trace::{Steps, Trace, peak_of};

/// No GPU comes near this, and the host's mappings would run out.
const LARGEST_JOB: usize = 4 << 40;

pub struct Study {
    /// The settings that differ from the defaults, as the user gave them.
    pub settings: String,
    pub peak: Peak,
    pub leak: Option<Leak>,
    /// `None` for a file that allocates nothing, or has only the blocks of one moment.
    pub comparison: Option<Comparison>,
}

pub struct Comparison {
    /// In the order of `Contender::ALL`.
    pub needs: Vec<Need>,
    /// Pageloom's pages at the peak.
    pub map: Map,
    pub memory: Option<Memory>,
    pub spill: Option<Spill>,
}

/// What the job may have for its allocator.
#[derive(Clone, Copy)]
pub struct Memory {
    pub bytes: usize,
    /// The job may have had less, since other memory on its device is not in the file.
    pub is_a_bound: bool,
    /// It is the end of the job's device, and no cap that the user has given.
    pub is_of_the_device: bool,
    /// Whether the job's own allocator has completed the job in `bytes`, if the file shows that.
    own_fits: Option<bool>,
}

/// What one allocator needs for the job.
pub struct Need {
    pub contender: Contender,
    /// With no cap, in one pass.
    pub held: Steps,
    pub peak_held_bytes: usize,
    /// The smallest cap under which a replay completes.
    pub modelled_cap_bytes: usize,
    /// The same, but no more than the job really held under this allocator.
    pub smallest_cap_bytes: usize,
    /// The same with the request that failed, if there was one. `None` if that is beyond any device.
    pub needed_bytes: Option<usize>,
    /// Whether it completes all that in the job's memory, if that is known.
    pub fits: Option<bool>,
    /// Of a replay in the job's memory. If that is not known, only Pageloom has one, in what it needs.
    pub cost: Option<Cost>,
}

impl Study {
    /// `memory_bytes` is what the user says that the job may have, in place of what the file says.
    pub fn of(job: Job, memory_bytes: Option<usize>) -> Result<Self, Failure> {
        let trace = job.trace;
        if trace.peak_live_bytes > LARGEST_JOB {
            let (peak, limit) = (Bytes(trace.peak_live_bytes), Bytes(LARGEST_JOB));
            let cause = format!("{peak} are live at once, over a report's limit of {limit}");
            return Err(Failure::BadInput(cause));
        }
        if trace.lacks_history && memory_bytes.is_some() {
            return Err(Failure::BadInput(
                "--memory needs a history, and this snapshot has none".into(),
            ));
        }
        let (peak, leak) = (Peak::of(trace), Leak::of(trace));
        let allocates = trace.peak_live_bytes > 0 || trace.last_failed_request.is_some();
        let mut comparison = None;
        if allocates && !trace.lacks_history {
            // Spill would only put off the end of a job that leaks.
            let may_spill = leak.is_none() && trace.unserved_device.is_none();
            comparison =
                Some(Comparison::of(job, &peak, Memory::of(trace, memory_bytes), may_spill)?);
        }
        Ok(Self { settings: job.conf.text(), peak, leak, comparison })
    }
}

impl Memory {
    fn of(trace: &Trace, given_bytes: Option<usize>) -> Option<Self> {
        let (held, request) = (trace.recorded_peak_bytes(), trace.last_failed_request);
        if let Some(bytes) = given_bytes {
            let has_run = request.is_none() && held.is_some_and(|held| held <= bytes);
            return Some(Self {
                bytes,
                is_a_bound: false,
                is_of_the_device: false,
                own_fits: has_run.then_some(true),
            });
        }
        let own_fits = Some(request.is_none());
        if let Some(bytes) = trace.available_bytes {
            return Some(Self { bytes, is_a_bound: false, is_of_the_device: true, own_fits });
        }
        // The device had no room for the failed request beside what the job held.
        let refused =
            request.zip(held).map(|(it, held)| held.saturating_add(it.len.saturating_sub(1)));
        let bound = trace.device_bytes.into_iter().chain(refused).min()?;
        Some(Self {
            bytes: bound.max(held.unwrap_or(0)),
            is_a_bound: true,
            is_of_the_device: true,
            own_fits,
        })
    }
}

impl Need {
    fn of(
        job: Job,
        contender: Contender,
        held: Steps,
        memory: Option<Memory>,
    ) -> Result<Self, Failure> {
        let (trace, request) = (job.trace, job.trace.last_failed_request);
        let is_own = contender == Contender::of_the_job(trace);
        let is_in_reach = job.live_bytes_with(request) <= LARGEST_JOB;
        let peak_held_bytes = peak_of(&held).unwrap_or(0);
        let modelled_cap_bytes = job.smallest_cap(contender, None, peak_held_bytes)?;
        let real_bytes = trace.recorded_peak_bytes().filter(|_| is_own);
        let smallest_cap_bytes = modelled_cap_bytes.min(real_bytes.unwrap_or(usize::MAX));
        let needed_bytes = match request {
            None => Some(smallest_cap_bytes),
            Some(_) if is_in_reach => {
                Some(job.smallest_cap(contender, request, modelled_cap_bytes)?)
            }
            Some(_) => None,
        };
        // A larger cap can fail where a smaller one completes, so the job's own is tried.
        let cap = memory.map(|it| it.bytes).or(needed_bytes.filter(|_| !contender.is_a_model()));
        let mut cost = None;
        if let Some(cap_bytes) = cap.filter(|_| is_in_reach) {
            cost = Some(Cost {
                contender,
                cap_bytes,
                replay: job.replay(contender, request, cap_bytes)?,
            });
        }
        // What the job's own allocator really did counts, whatever its model says.
        let completes = cost.as_ref().is_some_and(|cost| cost.replay.stop.is_none());
        let fits = memory.map(|memory| memory.own_fits.filter(|_| is_own).unwrap_or(completes));
        Ok(Self {
            contender,
            held,
            peak_held_bytes,
            modelled_cap_bytes,
            smallest_cap_bytes,
            needed_bytes,
            fits,
            cost,
        })
    }
}

impl Comparison {
    fn of(job: Job, peak: &Peak, memory: Option<Memory>, may_spill: bool) -> Result<Self, Failure> {
        let (held_by_pageloom, map) = watch(job, peak)?;
        let mut needs = Vec::new();
        for model in [Contender::Default, Contender::Expandable] {
            needs.push(Need::of(job, model, job.held_by_a_model(model), memory)?);
        }
        let pageloom = Need::of(job, Contender::Pageloom, held_by_pageloom, memory)?;
        let has_run_out = pageloom.fits == Some(false) && pageloom.cost.is_some();
        let spill = match memory {
            Some(memory) if may_spill && has_run_out => Spill::of(job, memory)?,
            _ => None,
        };
        needs.push(pageloom);
        Ok(Self { needs, map, memory, spill })
    }

    pub fn of_one(&self, contender: Contender) -> &Need {
        &self.needs[contender as usize]
    }
}

/// Replays the trace under Pageloom, with no cap.
fn watch(job: Job, peak: &Peak) -> Result<(Steps, Map), Failure> {
    let trace = job.trace;
    job.progress.begin("Pageloom: replaying with no cap".into());
    let allocator = job.conf.build(Job::builder(trace.peak_live_bytes, usize::MAX)?)?;
    let mut player = Player::new(&allocator, trace, false, None, job.progress)?;
    let (mut held, mut driver_calls) = (vec![(0, 0)], 0);
    // Statistics take a lock, and what is held changes only with a driver call.
    let mut note_held = |event| {
        if driver_calls != allocator.device().driver_calls() {
            driver_calls = allocator.device().driver_calls();
            let bytes = allocator.stats().held_bytes;
            if held.last().is_some_and(|last| last.1 != bytes) {
                held.push((event, bytes));
            }
        }
    };
    player.play_range(0..trace.peak_position, &mut note_held)?;
    let largest =
        peak.largest.iter().filter_map(|&(event, _)| player.block(trace.events[event].slot));
    let largest: Vec<_> = largest.map(|block| block.address()).collect();
    let map = Map::of(&allocator.layout()?, player.streams(), &largest);
    player.play_range(trace.peak_position..trace.recorded().len(), &mut note_held)?;
    Ok((held, map))
}

//! What the allocator says on standard error, so that no job is slow in silence.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use pageloom_hal::{Bytes, Result};

use super::{Engine, stats};
use crate::base::{AllocatorBackend, lock_anyway, say};

/// The driver's calls count as slow when they take this share of the time in each of `SLOW_PERIODS`
/// periods in a row. A job's start, which creates all of its pages, is over sooner than that.
const SLOW_SHARE: f64 = 0.1;
const SLOW_PERIODS: u32 = 3;
const PERIOD: Duration = Duration::from_secs(5);

/// A training step asks for a few times its peak in all. So a block has outlived its step once this
/// many times the held bytes were requested since its spill.
const HELD_PER_WATCH: usize = 8;
/// Each request counts as at least this many bytes, so that the watch ends in a job of small blocks too.
const SMALLEST_COUNTED: usize = 256 << 10;
/// Fewer spilled bytes than this, such as a loss that is kept for a log, slow nothing down.
const FEWEST_REPORTED: usize = 64 << 10;

/// The time that an allocator has spent in the driver's memory calls. No policy reads it.
pub(super) struct DriverTime {
    nanoseconds: AtomicU64,
    periods: Mutex<Periods>,
    is_reported: AtomicBool,
}

struct Periods {
    start: Instant,
    nanoseconds_at_the_start: u64,
    /// The shares of the slow periods that came right before this one.
    slow_shares: Vec<f64>,
}

impl DriverTime {
    pub(super) fn new() -> Self {
        let periods =
            Periods { start: Instant::now(), nanoseconds_at_the_start: 0, slow_shares: Vec::new() };
        Self { nanoseconds: 0.into(), periods: Mutex::new(periods), is_reported: false.into() }
    }

    pub(super) fn nanoseconds(&self) -> u64 {
        self.nanoseconds.load(Relaxed)
    }

    pub(super) fn measure<T>(&self, calls: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), calls());
        self.nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    /// Returns the calls' share of the time, the first time that they have been slow for long enough.
    fn take_a_slow_share(&self, now: Instant) -> Option<f64> {
        let mut periods = lock_anyway(&self.periods);
        let (elapsed, nanoseconds) = (now.duration_since(periods.start), self.nanoseconds());
        if elapsed < PERIOD {
            return None;
        }
        let share =
            (nanoseconds - periods.nanoseconds_at_the_start) as f64 / elapsed.as_nanos() as f64;
        (periods.start, periods.nanoseconds_at_the_start) = (now, nanoseconds);
        if share < SLOW_SHARE {
            periods.slow_shares.clear();
            return None;
        }
        periods.slow_shares.push(share);
        if periods.slow_shares.len() < SLOW_PERIODS as usize {
            return None;
        }
        let mean = periods.slow_shares.drain(..).sum::<f64>() / f64::from(SLOW_PERIODS);
        (!self.is_reported.swap(true, Relaxed)).then_some(mean.min(1.0))
    }
}

/// Says once that the driver's calls keep taking a large share of the time, and what would help.
pub(super) fn after_driver_calls<B: AllocatorBackend>(engine: &Engine<B>) -> Result<()> {
    let Engine { settings, ledger, .. } = engine;
    // The user of guards has chosen to be slow.
    if !settings.reports_slow_calls || settings.guard {
        return Ok(());
    }
    let Some(share) = engine.driver_time.take_a_slow_share(Instant::now()) else { return Ok(()) };
    let state = engine.state()?;
    let has_room =
        ledger.held_bytes() + settings.granule < ledger.cap().min(state.headroom.soft_limit());
    let advice = if state.stats.spill_count > 0 {
        "The job spills, and each spilled block is mapped anew: use less memory"
    } else if state.budget.is_at_max_slack() && has_room {
        "Pages keep being remapped to save memory: a larger max_slack in PAGELOOM_CONF lets the job hold more instead"
    } else {
        "Blocks under 512 MiB need fewer calls with page_size=32MiB in PAGELOOM_CONF. A job that trims at each step, \
         as with empty_cache(), pays for all of its pages each time"
    };
    drop(state);
    say(format_args!(
        "the driver's memory calls on {} have taken {:.0}% of the last {} seconds or more. {advice}",
        ledger.device,
        100.0 * share,
        (PERIOD * SLOW_PERIODS).as_secs(),
    ));
    Ok(())
}

/// Tells when spilled blocks have outlived their step. An allocator sees no steps, so it counts the
/// bytes that are requested while any block is spilled.
#[derive(Clone, Copy)]
pub(super) enum SpillWatch {
    Off,
    /// The watch ends once `end` bytes were `requested`. `least` is the fewest bytes that were spilled in
    /// its second half. Those are the ones that last.
    On {
        requested: usize,
        end: usize,
        least: usize,
    },
    /// The user was told, and some bytes have been spilled ever since.
    Reported,
}

impl SpillWatch {
    pub(super) fn is_on(self) -> bool {
        matches!(self, Self::On { .. })
    }

    /// Counts a request. At the watch's end, returns the bytes that have outlived their step.
    fn note_request(&mut self, len: usize, spilled: usize) -> Option<usize> {
        let Self::On { requested, end, least } = self else { return None };
        *requested = requested.saturating_add(len.max(SMALLEST_COUNTED));
        if *requested >= *end / 2 {
            *least = spilled.min(*least);
        }
        if spilled > 0 && *requested < *end {
            return None;
        }
        let lasting = Some(spilled.min(*least)).filter(|&bytes| bytes >= FEWEST_REPORTED);
        *self = if lasting.is_some() { Self::Reported } else { Self::Off };
        lasting
    }
}

/// Counts the spill of the block of `len` bytes at `address`, and reports the allocator's first.
pub(super) fn after_a_spill<B: AllocatorBackend>(
    engine: &Engine<B>,
    address: usize,
    len: usize,
) -> Result<()> {
    let mut state = engine.state()?;
    let (on_host, spilled) =
        (state.bytes_on_host(address..address + len), stats::spilled_bytes(&state));
    if on_host == 0 {
        return Ok(());
    }
    state.stats.peak_spilled_bytes = state.stats.peak_spilled_bytes.max(spilled);
    state.stats.spill_count += 1;
    if !engine.settings.reports_spills {
        return Ok(());
    }
    if spilled == on_host || matches!(state.spill_watch, SpillWatch::Off) {
        let end = HELD_PER_WATCH * engine.ledger.held_bytes();
        state.spill_watch = SpillWatch::On { requested: 0, end, least: usize::MAX };
        state.has_chores = true;
    }
    let is_first = state.stats.spill_count == 1;
    drop(state);
    if is_first {
        say(format_args!(
            "a request for {} does not fit on {}, so {} of it is spilled to the host, as spill={} allows. \
             Work on spilled blocks is many times slower. Later spills show in the statistics only",
            Bytes(len),
            engine.ledger.device,
            Bytes(on_host),
            Bytes(engine.settings.spill_bytes),
        ));
    }
    Ok(())
}

/// Counts a request of `len` bytes, and says once if spilled blocks have outlived their step.
pub(super) fn watch_spilled_blocks<B: AllocatorBackend>(
    engine: &Engine<B>,
    len: usize,
) -> Result<()> {
    let mut state = engine.state()?;
    if !state.spill_watch.is_on() {
        return Ok(());
    }
    let spilled = stats::spilled_bytes(&state);
    let lasting = state.spill_watch.note_request(len, spilled);
    drop(state);
    if let Some(lasting) = lasting {
        say(format_args!(
            "spilled blocks have outlived their step on {}, and {} of them slow each step that uses them. \
             Between two steps, while no other thread uses the device, call pageloom.bring_home() (Rust: \
             Allocator::bring_home, C: pageloom_bring_home)",
            engine.ledger.device,
            Bytes(lasting),
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spends each of `shares` of one period in the driver, and returns what is reported after each.
    fn reports(shares: &[f64]) -> Vec<Option<f64>> {
        let time = DriverTime::new();
        let start = time.periods.lock().unwrap().start;
        let report = |(index, share): (usize, &f64)| {
            time.nanoseconds.fetch_add(PERIOD.mul_f64(*share).as_nanos() as u64, Relaxed);
            time.take_a_slow_share(start + PERIOD * (index as u32 + 1))
        };
        shares.iter().enumerate().map(report).collect()
    }

    #[test]
    fn slow_calls_are_reported_once_after_three_periods_in_a_row() {
        assert_eq!(
            reports(&[0.25, 0.5, 0.75, 0.5, 0.5, 0.5]),
            [None, None, Some(0.5), None, None, None]
        );
    }

    #[test]
    fn a_slow_start_is_not_reported() {
        assert_eq!(reports(&[0.9, 0.9, 0.05, 0.9, 0.9, 0.0]), [None; 6]);
    }
}

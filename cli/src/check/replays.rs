//! The verified replays of `check --full`.

use pageloom::hal::Bytes;
use pageloom::{Allocator, Device};
use pageloom_hal::conformance::Outcome;

use super::Log;
use crate::failure::Failure;
use crate::generate::{self, Kind};
use crate::progress::Progress;
use crate::replay::Player;
use crate::trace::Trace;

/// Each trace has its name, its kind and its streams. Between them, they move pages within a stream and
/// between streams, and free blocks on other streams.
const TRACES: [(&str, Kind, u32); 4] = [
    ("replay_of_eviction", Kind::Eviction, 1),
    ("replay_of_serving", Kind::Serving, 4),
    ("replay_of_producer_consumer", Kind::ProducerConsumer, 4),
    ("replay_of_task_streams", Kind::TaskStreams, 8),
];
const EVENTS: u64 = 3000;
const PASSES: usize = 2;
const LARGEST_PEAK: usize = 2 << 30;
/// With a smaller peak, the pages that live blocks begin and end in would not fit the cap.
const SMALLEST_PEAK: usize = 1 << 30;
const CAP_PER_PEAK: f64 = 1.25;

pub(super) fn run(device: &Device, log: &mut Log) -> Result<(), Failure> {
    let free = device.free_bytes()?.unwrap_or(device.total_bytes());
    let peak = LARGEST_PEAK.min(free / 3);
    for (name, kind, streams) in TRACES {
        if peak < SMALLEST_PEAK {
            let (needed, free) = (Bytes(3 * SMALLEST_PEAK), Bytes(free));
            log.add(
                name,
                Outcome::Skipped(format!("it needs {needed} free, and the device has {free}")),
            )?;
            continue;
        }
        match replay(device, &generate::trace(kind, EVENTS, peak, streams)?) {
            Ok(figures) => {
                log.add(name, Outcome::Passed)?;
                log.say(format_args!("         {figures}"))?;
            }
            Err(failure) => log.add(name, Outcome::Failed(failure.to_string()))?,
        }
    }
    Ok(())
}

/// Returns the replay's figures, in words.
fn replay(device: &Device, trace: &Trace) -> Result<String, Failure> {
    let mut builder = Allocator::builder(device).expect_slow_calls();
    // Plain allocations cannot move, so they get no cap.
    if device.capabilities().virtual_memory {
        builder = builder.cap_bytes((trace.peak_live_bytes as f64 * CAP_PER_PEAK) as usize);
    }
    let (allocator, progress) =
        (builder.build()?, Progress::of_events((PASSES * trace.events.len()) as u64));
    let (mut player, mut seconds) = (Player::new(&allocator, trace, true, None, &progress)?, 0.0);
    for _ in 0..PASSES {
        seconds += player.play_pass()?.seconds;
    }
    let stats = allocator.stats();
    Ok(format!(
        "{} live, {} held under a cap of {}, {} pages moved, {seconds:.2} s",
        Bytes(stats.peak_live_bytes),
        Bytes(stats.peak_held_bytes),
        Bytes(stats.cap_bytes),
        stats.moved_page_count,
    ))
}

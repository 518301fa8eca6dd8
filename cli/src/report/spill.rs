//! What the setting `spill` would do for a job that does not fit.

use std::fmt;

use pageloom::ErrorKind;
use pageloom::hal::Bytes;

use super::contender::{Job, PASSES};
use super::study::Memory;
use super::words::{count, counted};
use crate::failure::Failure;
use crate::replay::Player;

pub struct Spill {
    memory_bytes: usize,
    /// The host pages that the replays have used.
    pub setting_bytes: usize,
    /// The events of one pass after which some bytes were spilled, and all events.
    spilled_events: usize,
    events: usize,
    has_a_failed_request: bool,
}

impl Spill {
    /// Replays the job within `memory`. It is `None` if the settings rule spill out, or if the job
    /// is too large to replay so.
    pub fn of(job: Job, memory: Memory) -> Result<Option<Self>, Failure> {
        if job.conf.is("guard", true) {
            return Ok(None);
        }
        job.progress.begin("Pageloom: replaying with spill".into());
        let request = job.trace.last_failed_request;
        let memory_bytes = memory.bytes;
        // With spill, an allocator leaves a headroom at its device's end, and none under a cap.
        let builder = if memory.is_of_the_device {
            Job::builder_on_a_device_of(memory_bytes)?
        } else {
            Job::builder(job.live_bytes_with(request), memory_bytes)?
        };
        let allocator = job.conf.build(builder.spill_bytes(usize::MAX).spill_quietly())?;
        let mut player = Player::new(&allocator, job.trace, false, None, job.progress)?;
        // The request that failed counts as an event. It is freed at once, so only the count shows its spill.
        let events = job.trace.recorded().len() + usize::from(request.is_some());
        let (mut taken, mut spilled_events, mut spill_count) = (0, 0, 0);
        let mut has_room = |step| {
            match job.take(step, &mut player) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(false),
                result => result?,
            }
            taken += 1;
            if taken <= events {
                let now = allocator.stats();
                spilled_events +=
                    usize::from(now.spilled_bytes > 0 || now.spill_count > spill_count);
                spill_count = now.spill_count;
            }
            Ok(true)
        };
        for _ in 0..PASSES {
            if job.pass(request, &mut has_room)?.is_some() {
                return Ok(None);
            }
        }
        let (setting_bytes, has_a_failed_request) =
            (allocator.stats().held_host_bytes, request.is_some());
        let spill =
            Self { memory_bytes, setting_bytes, spilled_events, events, has_a_failed_request };
        Ok((setting_bytes > 0).then_some(spill))
    }

    pub fn share_of_events(&self) -> f64 {
        self.spilled_events as f64 / self.events as f64
    }
}

impl fmt::Display for Spill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = 100.0 * self.share_of_events();
        write!(
            f,
            "Within {}, Pageloom completes it with spill={}MiB, and has bytes on the host for {} of its {} \
             ({share:.2}%). Work on those bytes is many times slower.",
            Bytes(self.memory_bytes),
            self.setting_bytes >> 20,
            count(self.spilled_events),
            counted(self.events, "event"),
        )?;
        if self.has_a_failed_request {
            write!(
                f,
                " The rest of the step that failed would need more, so set `spill` well above that."
            )?;
        }
        Ok(())
    }
}

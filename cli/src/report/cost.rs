//! What a tight fit costs in time.

use std::fmt;

use pageloom::hal::Bytes;

use super::contender::{Contender, Replay};
use super::words::{count, counted};

/// The mean time of one of the driver's memory calls, as measured on an H200.
const SECONDS_PER_CALL: f64 = 20e-6;

/// The work that an allocator does to complete the job within `cap_bytes`.
pub struct Cost {
    pub contender: Contender,
    pub cap_bytes: usize,
    pub replay: Replay,
}

impl Cost {
    /// A model that never has to empty its cache is no slower than with room to spare.
    pub fn is_worth_telling(&self) -> bool {
        !self.contender.is_a_model() || self.replay.flush_count > 0
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cap, Replay { flush_count, pass_calls, .. }) = (Bytes(self.cap_bytes), &self.replay);
        if self.contender.is_a_model() {
            return write!(
                f,
                "Within {cap}, PyTorch empties its cache {} to fit. Each time it waits for the device, and \
                 must allocate that memory again.",
                counted(*flush_count, "time")
            );
        }
        let [first, last] =
            [pass_calls.first(), pass_calls.last()].map(|it| *it.unwrap_or(&0) as usize);
        let seconds = |calls: usize| calls as f64 * SECONDS_PER_CALL;
        write!(
            f,
            "Within {cap}, Pageloom makes {} for this file's events, which take about {:.2} s on an H200. ",
            counted(first, "driver call"),
            seconds(first),
        )?;
        if last == 0 {
            return write!(f, "A job that repeats those events makes no more.");
        }
        write!(
            f,
            "Each repeat of those events makes {} more, or {:.2} s.",
            count(last),
            seconds(last)
        )
    }
}

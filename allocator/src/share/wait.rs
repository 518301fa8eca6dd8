//! An importer's waits for an exporter, whose process may be suspended.

use std::time::{Duration, Instant};

use pageloom_hal::{Error, ErrorKind, Result};
use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use crate::socket::failed;

/// A running exporter answers well within a second, so a profiler's signals do not fail an import.
const GRACE: Duration = Duration::from_secs(1);

/// A wait with no time limit. It fails once a signal has come and the wait has lasted for `GRACE`.
pub(super) struct InterruptibleWait {
    start: Instant,
    was_signalled: bool,
}

impl InterruptibleWait {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), was_signalled: false }
    }

    /// Sleeps until one of `files` is ready, a signal comes, or `step` has elapsed.
    pub(super) fn sleep(&mut self, files: &mut [PollFd], step: Duration) -> Result<()> {
        if self.was_signalled && self.start.elapsed() >= GRACE {
            let message = "a signal has ended the wait for the exporter, which does not answer and may \
                           be stopped. The ticket is still good";
            return Err(Error::new(ErrorKind::Interrupted, message));
        }
        match poll(files, Timespec::try_from(step).ok().as_ref()) {
            Ok(_) => {}
            Err(Errno::INTR) => self.was_signalled = true,
            Err(errno) => return Err(failed("poll")(errno)),
        }
        Ok(())
    }
}

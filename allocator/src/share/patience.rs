//! An importer's waits for an exporter, which may be stopped.

use std::time::{Duration, Instant};

use pageloom_hal::{Error, ErrorKind, Result};
use rustix::event::{PollFd, Timespec, poll};
use rustix::io::Errno;

use super::socket::failed;

/// A running exporter answers well within this time. So a profiler's signals fail no import.
const GRACE: Duration = Duration::from_secs(1);

/// One wait. It has no time limit, but a signal ends it once it has lasted for `GRACE`.
pub(super) struct Patience {
    start: Instant,
    was_signalled: bool,
}

impl Patience {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), was_signalled: false }
    }

    /// Sleeps until one of `files` is ready or a signal comes, and for at most `step`.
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

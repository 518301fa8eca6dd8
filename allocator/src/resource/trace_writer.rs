//! Writes the rows that `pageloom replay` reads.

use std::fmt;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use pageloom_hal::{Address, ProcessGuard};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const BUFFER_BYTES: usize = 64 << 10;

/// Readers take streams 0, 1 and 2 for CUDA's default streams, so ids are moved past them.
const FIRST_STREAM: u64 = 0x100;

/// Writes a trace in the columns of RMM's allocation log, which `pageloom replay` reads.
///
/// Any thread can add a row. Report an allocation after it is made, and a free **before** it is made, so that
/// an address is never live twice in the trace. `stream` is a [`Stream::id`](crate::hal::Stream::id), and the
/// row shows that id plus `0x100`. Times are UTC.
///
/// Rows are buffered until [`flush`](Self::flush) or the drop. After the first failure to write,
/// rows are discarded and each `flush` reports that failure. A forked child writes nothing.
pub struct TraceWriter {
    state: Mutex<State>,
    process: ProcessGuard,
}

struct State {
    /// The output, or the error that ended the trace.
    output: io::Result<Box<dyn Write + Send>>,
    /// Whole rows only.
    rows: Vec<u8>,
}

impl TraceWriter {
    /// Starts a trace, with its header. `output` needs no buffer of its own.
    pub fn new(output: impl Write + Send + 'static) -> Self {
        let state = State { output: Ok(Box::new(output)), rows: HEADER.into() };
        Self { state: Mutex::new(state), process: ProcessGuard::current() }
    }

    /// Adds the row of a block that was allocated.
    pub fn allocated(&self, address: Address, len: usize, stream: u64) {
        self.add_row("allocate", address, len, stream);
    }

    /// Adds the row of a block that is about to be freed. `len` may be 0 if it is not known.
    pub fn freed(&self, address: Address, len: usize, stream: u64) {
        self.add_row("free", address, len, stream);
    }

    /// Adds the row of an allocation that failed.
    pub fn failed(&self, len: usize, stream: u64) {
        self.add_row("allocate failure", Address(0), len, stream);
    }

    /// Writes all rows so far, and flushes the output.
    ///
    /// # Errors
    ///
    /// The output's first failure, in this call or an earlier one.
    pub fn flush(&self) -> io::Result<()> {
        let Some(mut state) = self.state() else { return Ok(()) };
        state.write_out();
        let failure = state.output.as_ref().err();
        failure.map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
    }

    fn state(&self) -> Option<MutexGuard<'_, State>> {
        if self.process.is_inherited() {
            return None;
        }
        Some(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn add_row(&self, action: &str, address: Address, len: usize, stream: u64) {
        let Some(mut state) = self.state().filter(|state| state.output.is_ok()) else { return };
        let (thread, stream) = (thread_number(), stream.wrapping_add(FIRST_STREAM));
        // A write to a vector cannot fail.
        let _ = writeln!(state.rows, "{thread},{TimeOfDay},{action},{address},{len},{stream:#x}");
        if state.rows.len() >= BUFFER_BYTES {
            state.write_out();
        }
    }
}

impl State {
    fn write_out(&mut self) {
        let Ok(output) = &mut self.output else { return };
        // Rows come from drops and through the C ABI, where nothing may unwind.
        let write = AssertUnwindSafe(|| output.write_all(&self.rows).and_then(|()| output.flush()));
        let panicked = |_| Err(io::Error::other("the trace's output panicked"));
        if let Err(error) = catch_unwind(write).unwrap_or_else(panicked) {
            tracing::warn!(%error, "a trace cannot be written, and ends here");
            self.output = Err(error);
        }
        self.rows.clear();
    }
}

impl Drop for TraceWriter {
    fn drop(&mut self) {
        // A failure was logged when it happened.
        let _ = self.flush();
    }
}

impl fmt::Debug for TraceWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceWriter").finish_non_exhaustive()
    }
}

fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
    NUMBER.with(|number| *number)
}

/// Shows the present time, as `HH:MM:SS.ffffff`.
struct TimeOfDay;

impl fmt::Display for TimeOfDay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (hours, minutes) = (now.as_secs() / 3600 % 24, now.as_secs() / 60 % 60);
        write!(f, "{hours:02}:{minutes:02}:{:02}.{:06}", now.as_secs() % 60, now.subsec_micros())
    }
}

//! Orders the uses of a buffer on streams that are not its own.
//!
//! cudarc lends such a stream for one call only, and it may be destroyed before the buffer. So the
//! end of each use is kept as an event, and the stream itself is never touched again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaEvent, CudaStream, DriverError, SyncOnDrop};

use super::PER_THREAD;

#[derive(Default)]
pub(super) struct Visits(Mutex<State>);

#[derive(Default)]
struct State {
    /// The end of the last use on each stream, by its handle. Guards borrow the events, so they
    /// are removed only through `&mut Visits`.
    ends: Vec<(usize, Arc<CudaEvent>)>,
    /// A use could not be ordered, so nothing tells when the block is idle.
    is_lost: bool,
}

fn is_same(a: &CudaStream, b: &CudaStream) -> bool {
    (a.cu_stream(), a.context().cu_ctx()) == (b.cu_stream(), b.context().cu_ctx())
}

impl Visits {
    /// Puts `stream` behind every earlier use. The guard marks the end of this one. A failure is
    /// left in the stream's context, and cudarc's next call returns it.
    pub(super) fn begin<'a>(&'a self, own: &CudaStream, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let mut state = self.state();
        match state.begin(own, stream) {
            Ok(Some(end)) => {
                // SAFETY: `ends` holds the event, and keeps it while `self` is borrowed.
                SyncOnDrop::Record(Some((unsafe { &*Arc::as_ptr(&end) }, stream)))
            }
            Ok(None) => SyncOnDrop::Sync(Some(stream).filter(|stream| !is_same(own, stream))),
            Err(error) => {
                state.is_lost = true;
                stream.context().record_err::<()>(Err(error));
                SyncOnDrop::Record(None)
            }
        }
    }

    /// Puts `own` behind every use so far, and forgets them. Says whether it covers them all.
    pub(super) fn settle(&mut self, own: &CudaStream) -> bool {
        let state = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !state.ends.is_empty() {
            // An error that an unrelated drop left in the context would fail the waits.
            let (context, earlier) = (own.context(), own.context().check_err());
            let waited = state.ends.drain(..).try_for_each(|(_, end)| own.wait(&end));
            state.is_lost |= waited.is_err();
            // Dropping an event makes its context current.
            context.record_err(earlier.and(waited).and(context.bind_to_thread()));
        }
        !state.is_lost
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// Returns the event for the end of this use, if it needs one and cudarc would record it.
    fn begin(
        &mut self,
        own: &CudaStream,
        stream: &CudaStream,
    ) -> Result<Option<Arc<CudaEvent>>, DriverError> {
        self.ends.iter().try_for_each(|(_, end)| stream.wait(end))?;
        if is_same(own, stream) {
            return Ok(None);
        }
        stream.join(own)?;
        let (context, handle) = (stream.context(), stream.cu_stream() as usize);
        // The join may have left the other context current.
        context.bind_to_thread()?;
        // One event cannot stand for the per-thread streams of all threads.
        if !context.is_managing_stream_synchronization() || handle == PER_THREAD {
            return Ok(None);
        }
        let is_its = |(other, end): &&(usize, Arc<CudaEvent>)| {
            *other == handle && Arc::ptr_eq(end.context(), context)
        };
        if let Some((_, end)) = self.ends.iter().find(is_its) {
            return Ok(Some(Arc::clone(end)));
        }
        let end = Arc::new(context.new_event(None)?);
        self.ends.push((handle, Arc::clone(&end)));
        Ok(Some(end))
    }
}

//! Orders the uses of a buffer on streams that are not its own.
//!
//! cudarc lends such a stream for one call only, and the stream may be destroyed before the buffer. So an
//! event marks the end of each use, and the stream itself is never touched again.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaEvent, CudaStream, DriverError, SyncOnDrop};

use super::PER_THREAD;

#[derive(Default)]
pub(super) struct OtherUses(Mutex<State>);

#[derive(Default)]
struct State {
    /// The event after the last use on each stream, by the stream's handle. Guards borrow the events, so an
    /// event is removed only through `&mut OtherUses`.
    ends: Vec<(usize, Arc<CudaEvent>)>,
    /// A use could not be ordered, so there is no way to tell when the block is unused.
    has_unordered_use: bool,
}

fn is_same(a: &CudaStream, b: &CudaStream) -> bool {
    (a.cu_stream(), a.context().cu_ctx()) == (b.cu_stream(), b.context().cu_ctx())
}

impl OtherUses {
    /// Orders `stream` after every earlier use, and returns a guard that marks the end of this use. An error
    /// is stored in the stream's context, and cudarc's next call returns it.
    pub(super) fn begin<'a>(&'a self, own: &CudaStream, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let mut state = self.state();
        match state.begin(own, stream) {
            Ok(Some(end)) => {
                // SAFETY: `ends` holds the event, and keeps it while `self` is borrowed.
                SyncOnDrop::Record(Some((unsafe { &*Arc::as_ptr(&end) }, stream)))
            }
            Ok(None) => SyncOnDrop::Sync(Some(stream).filter(|stream| !is_same(own, stream))),
            Err(error) => {
                state.has_unordered_use = true;
                stream.context().record_err::<()>(Err(error));
                SyncOnDrop::Record(None)
            }
        }
    }

    /// Orders `own` after every use so far, and drops their events. Returns whether every use was ordered.
    pub(super) fn join_into(&mut self, own: &CudaStream) -> bool {
        let state = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !state.ends.is_empty() {
            // An error that an unrelated drop left in the context would fail the waits.
            let (context, earlier) = (own.context(), own.context().check_err());
            let waited = state.ends.drain(..).try_for_each(|(_, end)| own.wait(&end));
            state.has_unordered_use |= waited.is_err();
            // Dropping an event makes the event's context current, so bind the buffer's context again.
            context.record_err(earlier.and(waited).and(context.bind_to_thread()));
        }
        !state.has_unordered_use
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
        for (_, end) in &self.ends {
            stream.wait(end)?;
        }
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

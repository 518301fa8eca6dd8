//! The lifetime of events.
//!
//! An event is a flag, not a point in a stream. If it is reset while a queue waits for it, that
//! queue waits for ever, and if it is reused before its signal, it is signalled too soon. So each
//! barrier gets an event of its own, which is recycled only when nothing can look at it again.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use pageloom_hal::{Result, StreamHandle};

use super::queues::Queue;
use super::{EventHandle, Runtime, lock};

/// Tells a queue's events that the queue is gone, and so that all of its work has ended.
///
/// The runtime must not be asked about an event after that. In Unified Runtime's first Level Zero adapter,
/// a wait reads the event's command list, which the queue's release has freed.
#[derive(Clone, Default)]
pub(super) struct QueueEnd(Arc<RwLock<bool>>);

impl QueueEnd {
    /// Call this before the queue is released. It returns once no thread is asking about its events.
    pub(super) fn announce(&self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = true;
    }
}

/// The event of one barrier. It is live for as long as anyone holds it.
pub(super) struct Event {
    pub(super) device: u32,
    handle: EventHandle,
    seen_signalled: AtomicBool,
    queue_end: QueueEnd,
}

impl Event {
    /// With `wait`, it blocks until the answer is yes.
    pub(super) fn is_signalled(&self, runtime: &impl Runtime, wait: bool) -> Result<bool> {
        if self.seen_signalled.load(Ordering::Acquire) {
            return Ok(true);
        }
        let queue_is_gone = self.queue_end.0.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller holds the event, so it was not recycled. The lock keeps its queue.
        let signalled =
            *queue_is_gone || unsafe { runtime.is_signalled(self.device, self.handle, wait) }?;
        self.seen_signalled.fetch_or(signalled, Ordering::Release);
        Ok(signalled)
    }
}

struct Issued {
    event: Arc<Event>,
    /// What the barrier waits for, which stays live until the barrier has run.
    _after: Option<Arc<Event>>,
}

/// Every event that is not recycled yet.
#[derive(Default)]
pub(super) struct Events(Mutex<VecDeque<Issued>>);

/// Looking at more events than are added keeps their number in proportion to those in use.
const SWEPT_PER_BARRIER: usize = 2;

impl Events {
    /// Queues a barrier, as [`Runtime::barrier`] does.
    ///
    /// # Safety
    ///
    /// `handle` is the one that `queue.with` has passed, and `after` is of the same context.
    pub(super) unsafe fn barrier(
        &self,
        runtime: &impl Runtime,
        queue: &Queue,
        handle: StreamHandle,
        after: Option<Arc<Event>>,
    ) -> Result<Arc<Event>> {
        sweep(runtime, &mut lock(&self.0), SWEPT_PER_BARRIER);
        let device = queue.device;
        // SAFETY: the caller's promise, and `after` is held below.
        let handle =
            unsafe { runtime.barrier(device, handle, after.as_ref().map(|it| it.handle)) }?;
        let (seen_signalled, queue_end) = (AtomicBool::new(false), queue.end.clone());
        let event = Arc::new(Event { device, handle, seen_signalled, queue_end });
        lock(&self.0).push_back(Issued { event: Arc::clone(&event), _after: after });
        Ok(event)
    }

    /// Recycles all that can be.
    pub(super) fn sweep_all(&self, runtime: &impl Runtime) {
        let mut issued = lock(&self.0);
        // Recycling the event of a wait can free the one that it waited for.
        while sweep(runtime, &mut issued, usize::MAX) {}
    }
}

/// Looks at the next `count` events in turn, and says whether it recycled any.
fn sweep(runtime: &impl Runtime, issued: &mut VecDeque<Issued>, count: usize) -> bool {
    let before = issued.len();
    for _ in 0..count.min(before) {
        let Some(mut next) = issued.pop_front() else { break };
        let recycled = Arc::get_mut(&mut next.event).is_some_and(|event| {
            matches!(event.is_signalled(runtime, false), Ok(true))
                // SAFETY: it was signalled, and no fence, thread or barrier holds it.
                && unsafe { runtime.recycle(event.device, event.handle) }.is_ok()
        });
        if !recycled {
            issued.push_back(next);
        }
    }
    issued.len() < before
}

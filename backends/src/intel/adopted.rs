//! An application's own queue, as a stream.

use std::fmt;

use pageloom_hal::{Result, StreamHandle};

use super::{Intel, Link, Runtime};

/// Makes an application's Level Zero command list or SYCL queue known to its backend.
///
/// Pass [`handle`](Self::handle) to [`Stream::from_raw`](pageloom_hal::Stream::from_raw). Dropping
/// this value waits for the queue's work and ends the handle. The queue stays the application's.
#[must_use]
pub struct AdoptedStream {
    handle: StreamHandle,
    give_back: Option<Box<dyn FnOnce() + Send + Sync>>,
}

impl AdoptedStream {
    /// The stream's handle, which is valid for as long as this value lives.
    pub fn handle(&self) -> StreamHandle {
        self.handle
    }
}

impl Drop for AdoptedStream {
    fn drop(&mut self) {
        self.give_back.take().into_iter().for_each(|give_back| give_back());
    }
}

impl fmt::Debug for AdoptedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AdoptedStream({:#x})", self.handle.0)
    }
}

impl<R: Runtime> Intel<R> {
    /// Lists `handle` as a stream. `release` is called when the backend is done with it.
    ///
    /// # Safety
    ///
    /// `handle` is an in-order queue of `device`, and lives until `release` is called.
    pub(crate) unsafe fn borrow_queue(
        &self,
        device: u32,
        handle: StreamHandle,
        link: Link,
        release: fn(&R, StreamHandle),
    ) -> Result<AdoptedStream> {
        self.runtime(device)?;
        let (backend, queue) = (self.clone(), self.0.queues.add(device, handle, link)?);
        let give_back = move || {
            let Ok(runtime) = backend.runtime(device) else { return };
            // Both waits fail only if the device is lost, and then its work never runs.
            let _ = backend.0.drain(&queue).or_else(|_| backend.0.drain_own(&queue));
            backend.0.queues.forget(device, handle);
            queue.take().into_iter().for_each(|handle| release(runtime, handle));
        };
        Ok(AdoptedStream { handle, give_back: Some(Box::new(give_back)) })
    }
}

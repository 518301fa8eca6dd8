//! Streams and fences.

use std::ptr;
use std::sync::Arc;

use pageloom_hal::{
    Error, ErrorKind, FenceHandle, Result, StreamBackend, StreamHandle, StreamInfo,
};

use super::events::Event;
use super::queues::{Queue, unknown};
use super::{Intel, Link, Runtime, Shared};

/// A fence's handle is the address of this: an event for each queue that its last record covers.
type FenceSlot = Vec<Arc<Event>>;

fn slot(fence: FenceHandle) -> *mut FenceSlot {
    ptr::with_exposed_provenance_mut(fence.0 as usize)
}

impl<R: Runtime> Shared<R> {
    /// Queues a barrier, unless the queue is gone: a wait for `after`, which is of the queue's
    /// context, or else one whose event covers all earlier work.
    fn barrier(&self, queue: &Queue, after: Option<Arc<Event>>) -> Option<Result<Arc<Event>>> {
        // SAFETY: `with` passes a live queue of that device, and keeps other threads out.
        queue.with(|it| unsafe {
            let barrier = |after| self.events.barrier(&self.runtime, queue, it, after);
            match after {
                None => queue.link.follow().and_then(|()| barrier(None)),
                after => barrier(after).and_then(|event| queue.link.lead().map(|()| event)),
            }
        })
    }

    /// Blocks until the work on `queue` has finished. It waits for an event, and not for the
    /// queue itself, so that other threads can use the queue meanwhile.
    pub(super) fn drain(&self, queue: &Queue) -> Result<()> {
        self.barrier(queue, None)
            .map_or(Ok(()), |event| event?.is_signalled(&self.runtime, true).map(drop))
    }

    /// As `drain`, but only for what the backend has queued. So it works when the link does not.
    pub(super) fn drain_own(&self, queue: &Queue) -> Result<()> {
        // SAFETY: `with` passes a live queue of that device, and keeps other threads out.
        let barrier = |it| unsafe { self.events.barrier(&self.runtime, queue, it, None) };
        queue
            .with(barrier)
            .map_or(Ok(()), |event| event?.is_signalled(&self.runtime, true).map(drop))
    }

    /// Blocks until all work on `device` has finished, and gives back what that work was holding.
    pub(super) fn finish(&self, device: u32) -> Result<()> {
        self.queues.of_device(device).iter().try_for_each(|queue| self.drain(queue))?;
        self.events.sweep_all(&self.runtime);
        self.queues.sweep(&self.runtime);
        Ok(())
    }
}

impl<R: Runtime> Intel<R> {
    pub(super) fn queue(&self, device: u32, stream: StreamHandle) -> Result<Arc<Queue>> {
        self.0.queues.get(self.runtime(device)?, device, stream)
    }

    /// # Safety
    ///
    /// `fence` is valid.
    unsafe fn has_passed(&self, device: u32, fence: FenceHandle, wait: bool) -> Result<bool> {
        let runtime = self.runtime(device)?;
        // SAFETY: the slot is live, and is changed only by a thread that has the fence to itself.
        for event in unsafe { &*slot(fence) } {
            if !event.is_signalled(runtime, wait)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

// SAFETY: a fence holds the events of barriers, each of which runs after all earlier work on its
// queue, and `Events` never resets an event that is held.
unsafe impl<R: Runtime> StreamBackend for Intel<R> {
    fn create_stream(&self, device: u32) -> Result<StreamHandle> {
        let stream = self.runtime(device)?.create_queue(device)?;
        self.0.queues.add(device, stream, Link::default()).map(|_| stream)
    }

    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.runtime(device).map(|runtime| self.0.queues.close(runtime, device, stream))
    }

    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        Ok(StreamInfo::new(self.queue(device, stream)?.id))
    }

    unsafe fn is_capturing(&self, device: u32, _stream: StreamHandle) -> Result<bool> {
        self.runtime(device).map(|_| false)
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.0.drain(&*self.queue(device, stream)?)
    }

    fn synchronize_device(&self, device: u32) -> Result<()> {
        self.runtime(device).and_then(|_| self.0.finish(device))
    }

    fn create_fence(&self, device: u32) -> Result<FenceHandle> {
        self.runtime(device)?;
        Ok(FenceHandle(Box::into_raw(Box::<FenceSlot>::default()).expose_provenance() as u64))
    }

    unsafe fn destroy_fence(&self, _device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the slot is a box from `create_fence`, and nobody else uses it.
        drop(unsafe { Box::from_raw(slot(fence)) });
        Ok(())
    }

    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        let queue = self.queue(device, stream)?;
        let event = self.0.barrier(&queue, None).ok_or_else(|| unknown(stream))??;
        // SAFETY: the slot is live, and no other thread is using it.
        unsafe { *slot(fence) = vec![event] };
        Ok(())
    }

    unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        self.runtime(device)?;
        let queues = self.0.queues.of_device(device);
        let events: Result<_> = queues.iter().filter_map(|it| self.0.barrier(it, None)).collect();
        // SAFETY: the slot is live, and no other thread is using it.
        unsafe { *slot(fence) = events? };
        Ok(())
    }

    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        // SAFETY: the caller passes a valid fence.
        unsafe { self.has_passed(device, fence, false) }
    }

    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller passes a valid fence.
        unsafe { self.has_passed(device, fence, true) }.map(drop)
    }

    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        let (queue, runtime) = (self.queue(device, stream)?, &self.0.runtime);
        // SAFETY: the slot is live, and is changed only by a thread that has the fence to itself.
        for event in unsafe { &*slot(fence) } {
            if event.is_signalled(runtime, false)? {
                continue;
            }
            if !runtime.share_context(device, event.device) {
                let message = format!(
                    "{} device {device} cannot wait for device {}, which has another context",
                    R::NAME,
                    event.device
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            self.0.barrier(&queue, Some(Arc::clone(event))).ok_or_else(|| unknown(stream))??;
        }
        Ok(())
    }
}

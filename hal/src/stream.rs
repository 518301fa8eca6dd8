//! The owner of a stream.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::thread::{self, ThreadId};

use crate::error::log_drop;
use crate::{Device, Error, Fence, Result, StreamBackend, StreamHandle};

/// A queue of work that runs in order. Clones are cheap, and share it.
pub struct Stream<B: StreamBackend>(Arc<Inner<B>>);

struct Inner<B: StreamBackend> {
    device: Device<B>,
    handle: StreamHandle,
    id: u64,
    tenure: Tenure,
    /// The one thread on which the handle means this stream, if there is only one.
    thread: Option<ThreadId>,
    /// What keeps an application's stream alive, if this value was given that.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Tenure {
    Owned,
    Borrowed,
    Transient,
    Static,
}

impl<B: StreamBackend> Device<B> {
    /// Creates a stream that is ordered against no other. The last clone destroys it.
    pub fn create_stream(&self) -> Result<Stream<B>> {
        let handle = self.call(|backend, index| backend.create_stream(index))?;
        // SAFETY: the stream was just created, and lives as long as its owner.
        unsafe { Stream::wrap(self, handle, Tenure::Owned, None) }
            .inspect_err(|_| destroy(self, handle))
    }

    /// Blocks until all work on the device's streams has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.call(|backend, index| backend.synchronize_device(index))
    }
}

impl<B: StreamBackend> Stream<B> {
    /// Wraps a stream that the application owns, and may destroy once it has no live blocks.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of `device`. It is alive whenever this value or a clone is passed to a
    /// call, and until each block that was allocated or recorded on that stream, through this
    /// value or any other, has been freed.
    pub unsafe fn from_raw(device: &Device<B>, handle: StreamHandle) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::wrap(device, handle, Tenure::Borrowed, None) }
    }

    /// Wraps a stream that the application may destroy at any time, while it has live blocks too. An
    /// allocator touches it only in a call that passes it in, and never at a free. So other streams
    /// get its freed memory only after its next miss, or after a wait for the whole device.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of `device`. It is alive whenever this value or a clone is passed to a
    /// call other than a free, and whenever a block or a buffer that was made on it is copied, filled,
    /// forked or exported.
    pub unsafe fn from_raw_transient(device: &Device<B>, handle: StreamHandle) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::wrap(device, handle, Tenure::Transient, None) }
    }

    /// Wraps a stream that the application owns and never destroys, such as a default stream.
    /// An allocator needs fewer fences on such a stream.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of `device`, and outlives this value and all its clones, including
    /// those that an allocator keeps.
    pub unsafe fn from_raw_static(device: &Device<B>, handle: StreamHandle) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::wrap(device, handle, Tenure::Static, None) }
    }

    /// Wraps a stream that the application has created, and that lives as long as `owner`. The last
    /// clone drops the owner, so no call can meet a destroyed stream.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of `device`, and is alive until `owner` is dropped.
    pub unsafe fn from_raw_owned(
        device: &Device<B>,
        handle: StreamHandle,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::wrap(device, handle, Tenure::Static, Some(Box::new(owner))) }
    }

    /// # Safety
    ///
    /// `handle` is valid for as long as `tenure` says.
    unsafe fn wrap(
        device: &Device<B>,
        handle: StreamHandle,
        tenure: Tenure,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let info =
            device.call(|backend, index| unsafe { backend.describe_stream(index, handle) })?;
        let thread = info.per_thread.then(|| thread::current().id());
        Ok(Self(Arc::new(Inner {
            device: device.clone(),
            handle,
            id: info.id,
            tenure,
            thread,
            owner,
        })))
    }

    /// The device that it runs on.
    #[inline]
    pub fn device(&self) -> &Device<B> {
        &self.0.device
    }

    /// The driver's handle, for launching kernels.
    pub fn handle(&self) -> StreamHandle {
        self.0.handle
    }

    /// Names this stream among all that its device ever has. CUDA cannot name a stream during a
    /// capture, so one that was wrapped then has an id of its own, and counts as another stream.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Whether holding this value is enough to use the stream, at any time and on any thread.
    pub fn is_durable(&self) -> bool {
        matches!(self.0.tenure, Tenure::Owned | Tenure::Static) && self.0.thread.is_none()
    }

    /// Whether its owner may destroy it while it has live blocks.
    #[inline]
    pub fn is_transient(&self) -> bool {
        self.0.tenure == Tenure::Transient
    }

    /// Whether only one thread can use it, as with CUDA's per-thread default stream.
    pub fn is_per_thread(&self) -> bool {
        self.0.thread.is_some()
    }

    /// Whether the handle is known to name another stream by now: a driver reuses the handles of
    /// destroyed ones. It is cheaper than to wrap the handle again.
    ///
    /// # Safety
    ///
    /// The handle names some stream of this device.
    pub unsafe fn is_stale(&self) -> bool {
        // SAFETY: the caller's promise.
        let info = self.call(|b, index, handle| unsafe { b.describe_stream(index, handle) });
        !info.is_ok_and(|info| info.anonymous || info.id == self.id())
    }

    /// Whether this value has no clone left. A cache can then forget the stream.
    pub fn is_last_clone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Whether work that is queued now would go into a graph, or break its capture.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: `call` passes a valid handle.
        self.call(|backend, index, handle| unsafe { backend.is_capturing(index, handle) })
    }

    /// Blocks until its work has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.check_not_capturing("synchronise")?;
        // SAFETY: `call` passes a valid handle.
        self.call(|backend, index, handle| unsafe { backend.synchronize_stream(index, handle) })
    }

    /// Records a new fence behind the work that is queued now.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) while the stream is capturing.
    pub fn record(&self) -> Result<Fence<B>> {
        let mut fence = Fence::new(self.device())?;
        fence.record(self)?;
        Ok(fence)
    }

    /// Makes later work wait for `fence`, on the device. It returns at once.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) while the stream is capturing, or
    /// if the fence is another backend's. [`Unsupported`](crate::ErrorKind::Unsupported) on HIP, while the
    /// fence's stream is capturing.
    pub fn wait(&self, fence: &Fence<B>) -> Result<()> {
        if !self.device().shares_backend_with(fence.device()) {
            let (ours, theirs) = (self.device(), fence.device());
            return Err(Error::invalid(format!(
                "{ours} cannot wait for a fence of another backend's {theirs}"
            )));
        }
        self.check_not_capturing("wait for a fence on")?;
        // SAFETY: `call` passes a valid handle, and the rest was checked above.
        self.call(|b, index, handle| unsafe { b.wait_on_stream(index, handle, fence.handle()) })
    }

    pub(crate) fn check_not_capturing(&self, verb: &str) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid(format!(
                "cannot {verb} a stream that is capturing a graph"
            )));
        }
        Ok(())
    }

    /// Calls the backend with the handle, which is valid: we own it, or `from_raw` was promised so.
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&B, u32, StreamHandle) -> Result<T>,
    ) -> Result<T> {
        if self.0.thread.is_some_and(|owner| owner != thread::current().id()) {
            return Err(Error::invalid("the stream is another thread's per-thread default stream"));
        }
        self.device().call(|backend, index| call(backend, index, self.0.handle))
    }
}

fn destroy<B: StreamBackend>(device: &Device<B>, created: StreamHandle) {
    // SAFETY: both callers own the stream, and never use it again.
    log_drop(
        "a stream",
        device.call(|backend, index| unsafe { backend.destroy_stream(index, created) }),
    );
}

impl<B: StreamBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        if self.tenure == Tenure::Owned {
            destroy(&self.device, self.handle);
        } else if self.device.process().check().is_err() {
            // The owner's drop would call the driver, in a forked child or during exit.
            std::mem::forget(self.owner.take());
        }
    }
}

impl<B: StreamBackend> Clone for Stream<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// Streams are equal when they are the same stream, however often it was wrapped.
impl<B: StreamBackend> PartialEq for Stream<B> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && self.device() == other.device()
    }
}

impl<B: StreamBackend> Eq for Stream<B> {}

impl<B: StreamBackend> Hash for Stream<B> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.id(), self.device()).hash(state);
    }
}

impl<B: StreamBackend> fmt::Debug for Stream<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.id(), self.device())
    }
}

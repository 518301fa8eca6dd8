//! Any vendor's GPUs through Unified Runtime, the layer that SYCL's virtual memory extension runs on.

mod access;
mod adapter;
mod devices;
mod error;
mod info;
mod loader;
mod runtime;

use std::ffi::c_void;
use std::sync::OnceLock;

use pageloom_hal::{Error, Result, StreamHandle};

use crate::intel::{AdoptedStream, Intel, Link, Runtime};
use devices::SyclRuntime;

/// The SYCL backend. It needs the runtime of oneAPI 2025.3 or later. Clones are cheap, and share it.
///
/// Its devices are the GPUs of the runtime's Level Zero adapter, and then those of any other
/// adapter that has virtual memory, such as CUDA's and HIP's. A stream is an in-order queue, and
/// its handle is the `ur_queue_handle_t`.
///
/// As in any SYCL program, the CUDA and HIP adapters leave their device current on each thread
/// that calls them.
pub type SyclBackend = Intel<SyclRuntime>;

/// Why a queue of another adapter is refused.
const ONLY_LEVEL_ZERO: &str = "only a queue that runs on Level Zero can be adopted (for one on \
                               CUDA, give its native stream to the cuda backend)";

/// A Level Zero queue that stands for a `sycl::queue`.
///
/// This is `pageloom_sycl_queue` of `include/pageloom_sycl.hpp`, whose `pageloom::native_queue`
/// fills it in. Its layout never changes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SyclQueue {
    /// The `ze_context_handle_t`.
    pub context: *mut c_void,
    /// The `ze_device_handle_t`.
    pub device: *mut c_void,
    /// A `ze_command_list_handle_t` or a `ze_command_queue_handle_t`.
    pub queue: *mut c_void,
    /// 1 if `queue` is an immediate command list, and 0 if it is a command queue.
    pub is_immediate_list: i32,
    /// Makes later work on `queue` wait for the application's work so far, and says whether it did.
    /// It is `None` if the application works on `queue` itself.
    pub follow: Option<unsafe extern "C" fn(data: *mut c_void) -> bool>,
    /// Makes the application's later work wait for the work on `queue` so far, likewise.
    pub lead: Option<unsafe extern "C" fn(data: *mut c_void) -> bool>,
    /// What both are called with.
    pub data: *mut c_void,
}

impl SyclQueue {
    fn check(&self) -> Result<()> {
        if [self.context, self.device, self.queue].iter().any(|handle| handle.is_null())
            || !(0..=1).contains(&self.is_immediate_list)
            || self.follow.is_some() != self.lead.is_some()
        {
            return Err(Error::invalid(format!("{self:?} names no queue: {ONLY_LEVEL_ZERO}")));
        }
        Ok(())
    }
}

impl SyclBackend {
    /// Loads the runtime. Every call in a process gives the same backend, which creates a
    /// device's context when that is first opened.
    ///
    /// # Errors
    ///
    /// [`DriverMissing`](pageloom_hal::ErrorKind::DriverMissing) if there is no runtime, it is too
    /// old, or it finds no GPU with virtual memory.
    pub fn load() -> Result<Self> {
        static LOADED: OnceLock<Result<SyclBackend>> = OnceLock::new();
        Self::once(&LOADED, SyclRuntime::load)
    }

    /// A new backend that works in the context of the application's queue, and never destroys it.
    /// Its one device is the queue's. The queue must run on Level Zero.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), and [`InvalidArgument`](pageloom_hal::ErrorKind::InvalidArgument)
    /// if a handle is null or the runtime does not know the device.
    ///
    /// # Safety
    ///
    /// The handles are null or a live queue's, whose context outlives the backend and all that is
    /// made from it.
    pub unsafe fn adopt(queue: &SyclQueue) -> Result<Self> {
        queue.check()?;
        // SAFETY: the caller's promise.
        unsafe { SyclRuntime::adopt(queue) }.map(Self::new)
    }

    /// Makes the application's queue a stream of this backend's device.
    ///
    /// The stream does not cover a host task, or the work that the runtime holds back behind one.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](pageloom_hal::ErrorKind::InvalidArgument) unless the backend was
    /// [adopted](Self::adopt) from a queue of the same context and device.
    ///
    /// # Safety
    ///
    /// - The handles are null or a live in-order queue's, which outlives the result.
    /// - Any thread can call `follow` and `lead`, one at a time, for as long.
    /// - Level Zero lets one thread use a queue at a time. So other calls submit to `queue` only
    ///   while no other thread is in a call on the device, or on an allocator that knows the stream.
    ///
    /// What `pageloom::native_queue` gives meets all three while it lives.
    pub unsafe fn adopt_queue(&self, queue: &SyclQueue) -> Result<AdoptedStream> {
        queue.check()?;
        let release = |runtime: &SyclRuntime, wrapper: StreamHandle| {
            // SAFETY: the wrapper is ours and idle. It does not own the application's queue.
            let _ = unsafe { runtime.destroy_queue(wrapper) };
        };
        // SAFETY: the caller answers for the queue and for both functions. The wrapper lives until
        // `release`.
        unsafe {
            let link = Link::new(queue.follow, queue.lead, queue.data);
            self.borrow_queue(0, self.runtime(0)?.wrap(queue)?, link, release)
        }
    }
}

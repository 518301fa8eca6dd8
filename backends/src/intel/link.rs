//! The order between a queue and an application's own, where it stands for one.

use std::ffi::c_void;

use pageloom_hal::{Error, ErrorKind, Result};

type Step = Option<unsafe extern "C" fn(*mut c_void) -> bool>;

/// The application's two functions. The default has none, and does nothing.
#[derive(Default)]
pub(crate) struct Link {
    follow: Step,
    lead: Step,
    /// An exposed address.
    data: usize,
}

impl Link {
    /// # Safety
    ///
    /// While the link's queue is live, any thread that has it to itself can call both with `data`.
    #[cfg(feature = "sycl")]
    pub(crate) unsafe fn new(follow: Step, lead: Step, data: *mut c_void) -> Self {
        Self { follow, lead, data: data.expose_provenance() }
    }

    /// Makes later work on the queue wait for the application's work so far.
    ///
    /// # Safety
    ///
    /// The queue is live, and no other thread is using it.
    pub(super) unsafe fn follow(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run(self.follow) }
    }

    /// Makes the application's later work wait for the work on the queue so far.
    ///
    /// # Safety
    ///
    /// As for `follow`.
    pub(super) unsafe fn lead(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run(self.lead) }
    }

    unsafe fn run(&self, step: Step) -> Result<()> {
        // SAFETY: the promises of `new`, and of the caller.
        if step.is_none_or(|step| unsafe { step(std::ptr::with_exposed_provenance_mut(self.data)) })
        {
            return Ok(());
        }
        let message = "the application's queue takes no barrier: it records a graph, or has failed";
        Err(Error::new(ErrorKind::Other, message))
    }
}

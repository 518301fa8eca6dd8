//! Default streams in other contexts than the backend's, such as green ones.
//!
//! The null handle names a stream of the *current* context, and a green context has one of its own.
//! PyTorch's `GreenContext` runs work there on blocks that it still counts as the default stream's.
//! Such a context may be destroyed at any time, so it can be touched only while it is current. Once
//! one was seen, a default stream therefore gets no fence, and a wait for it is one for the device,
//! which covers every green context.

use std::sync::atomic::Ordering;

use pageloom_hal::{Result, StreamHandle};

use super::context::current;
use super::error::cu;
use super::stream::PER_THREAD;
use super::{CudaBackend, Slot};

impl CudaBackend {
    /// Notes whether the calling thread is in another context of a device that is in use. From then
    /// on, that device's default streams stand for those of all its green contexts too.
    #[doc(hidden)]
    #[inline]
    pub fn notice_context(&self) {
        if let Ok(Some(slot)) = self.0.process.check().and_then(|()| self.in_another_context()) {
            slot.has_other_contexts.store(true, Ordering::Release);
        }
    }

    /// The device, if the calling thread is in a context of it that is not the backend's.
    #[inline]
    fn in_another_context(&self) -> Result<Option<&Slot>> {
        let (current, mut device) = (current()?, 0);
        let is_ours = |slot: &Slot| slot.context.get().is_some_and(|ours| ours.is(current));
        if current.is_null() || self.0.devices.iter().any(is_ours) {
            return Ok(None);
        }
        // SAFETY: the driver writes one integer.
        unsafe { cu!(cuCtxGetDevice(&mut device)) }?;
        // Without a context of ours to compare it with, it may well be the primary one.
        let is_it = |slot: &&Slot| slot.device == device && slot.context.get().is_some();
        Ok(self.0.devices.iter().find(is_it))
    }

    /// Whether `stream` is a default stream, which may have work in other contexts.
    pub(super) fn spans_contexts(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        Ok(stream <= PER_THREAD && self.slot(device)?.has_other_contexts.load(Ordering::Acquire))
    }

    /// Runs `call` in the calling thread's context, if that is another one of `device`, and then in
    /// the backend's.
    pub(super) fn in_both_contexts(
        &self,
        device: u32,
        call: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let slot = self.slot(device)?;
        if slot.has_other_contexts.load(Ordering::Acquire)
            && self.in_another_context()?.is_some_and(|other| other.device == slot.device)
        {
            call()?;
        }
        self.in_context(device, call)
    }
}

//! What the driver can tell of a capture that the application has not announced.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use pageloom_hal::{Error, ErrorKind, Result, StreamBackend, StreamHandle};

use super::CudaBackend;
use super::error::{check, cu};
use super::loader::{GraphFunctions, functions};
use super::stream::{event, raw};

/// `CU_STREAM_CAPTURE_STATUS_ACTIVE`, `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC` and
/// `CU_GRAPH_USER_OBJECT_MOVE`.
const ACTIVE: u32 = 1;
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

/// A capture that is under way. It is no part of the crate's stable interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ActiveCapture {
    /// No other capture of the process has this number.
    pub id: u64,
    graph: *mut c_void,
}

fn graph_functions() -> Result<&'static GraphFunctions> {
    let lacking = || Error::new(ErrorKind::Unsupported, "the CUDA driver has no graphs");
    functions().graphs.as_ref().ok_or_else(lacking)
}

#[doc(hidden)]
impl CudaBackend {
    /// The capture that `stream` is in. There is none if that capture has failed.
    ///
    /// # Safety
    ///
    /// `stream` is a stream of `device`.
    pub unsafe fn capture_of(
        &self,
        device: u32,
        stream: StreamHandle,
    ) -> Result<Option<ActiveCapture>> {
        let (ask, none) = (graph_functions()?.capture_info, ptr::null_mut());
        let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
        // SAFETY: the caller passes a valid stream, and the driver writes the three answers.
        let mut ask = || unsafe { ask(raw(stream), &mut status, &mut id, &mut graph, none, none) };
        self.in_context(device, || check("cuStreamGetCaptureInfo_v2", ask()))?;
        Ok((status == ACTIVE).then_some(ActiveCapture { id, graph }))
    }

    /// Returns a value that has a clone until the capture's graph, its copies and its executables are
    /// gone, and their launches have run.
    ///
    /// # Safety
    ///
    /// The capture is still under way, on `device`.
    pub unsafe fn watch_graph(&self, device: u32, capture: ActiveCapture) -> Result<Arc<()>> {
        unsafe extern "C" fn destroy(clone: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer from `into_raw` below.
            drop(unsafe { Arc::from_raw(clone.cast::<()>()) });
        }
        let (functions, watch, mut object) = (graph_functions()?, Arc::new(()), ptr::null_mut());
        let clone = Arc::into_raw(Arc::clone(&watch)).cast_mut().cast();
        // SAFETY: the driver writes one handle, and the caller answers for the graph.
        self.in_context(device, || unsafe {
            let created =
                (functions.create_object)(&mut object, clone, destroy, 1, NO_DESTRUCTOR_SYNC);
            check("cuUserObjectCreate", created)?;
            check(
                "cuGraphRetainUserObject",
                (functions.retain_object)(capture.graph, object, 1, MOVE),
            )
        })?;
        Ok(watch)
    }

    /// Makes `follower` join the capture of `stream`, with no work. It then reports that it is capturing
    /// until the capture ends, and can be asked even if `stream` was destroyed by then.
    ///
    /// # Safety
    ///
    /// Both are streams of `device`. Only `stream` is capturing, and nobody queues work on `follower`.
    pub unsafe fn follow_capture(
        &self,
        device: u32,
        stream: StreamHandle,
        follower: StreamHandle,
    ) -> Result<()> {
        let fence = self.create_fence(device)?;
        // SAFETY: the caller answers for the streams, and the event is this call's own.
        unsafe {
            let joined = self.in_context(device, || {
                // A capture can end only after each stream that has forked from it has joined it again.
                for (first, then) in [(stream, follower), (follower, stream)] {
                    cu!(cuEventRecord(event(fence), raw(first)))?;
                    cu!(cuStreamWaitEvent(raw(then), event(fence), 0))?;
                }
                Ok(())
            });
            joined.and(self.destroy_fence(device, fence))
        }
    }
}

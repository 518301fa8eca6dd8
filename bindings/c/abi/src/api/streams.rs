//! The application's streams.

use std::ffi::{c_int, c_void};

use pageloom::backends::{AnyBackend, BackendKind, SyclBackend, SyclQueue};
use pageloom::{Error, ErrorKind, Result};

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, place};
use crate::state::cache::StreamLifetime;
use crate::state::devices::{if_open, open_for_libraries, require, setup_for_driver, state_of};

/// A flag: the stream is never destroyed. Without this flag, Pageloom records a fence when the stream's
/// last live block is freed, and later asks the driver whether the handle still names the same stream.
pub const PAGELOOM_LASTING_STREAM: u32 = 0x0000101;
/// A flag: the stream may be destroyed before its blocks are freed. So Pageloom uses the stream only in a
/// call that passes it in, and in an export. Other streams reuse its freed memory only after all work
/// that is queued on the device.
pub const PAGELOOM_TRANSIENT_STREAM: u32 = 0x0000202;

#[inline]
pub(super) fn lifetime_of(flags: u32) -> Result<StreamLifetime> {
    known_flags(flags, PAGELOOM_LASTING_STREAM | PAGELOOM_TRANSIENT_STREAM)?;
    match (flags & PAGELOOM_LASTING_STREAM, flags & PAGELOOM_TRANSIENT_STREAM) {
        (0, 0) => Ok(StreamLifetime::Current),
        (_, 0) => Ok(StreamLifetime::Lasting),
        (0, _) => Ok(StreamLifetime::Transient),
        _ => Err(Error::invalid("a stream cannot be both lasting and transient")),
    }
}

/// Makes later work on the stream `then` wait for the work that is already queued on `first`. The wait
/// happens on the device.
///
/// # Safety
///
/// Both are null or streams of `device`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_order_streams(
    device: c_int,
    first: *mut c_void,
    then: *mut c_void,
) -> pageloom_status {
    forward!(pageloom_order_streams(device, first, then));
    guard(|| {
        let state = state_of(device)?;
        // SAFETY: the caller's promise.
        let stream = |handle| unsafe { state.streams.get(handle, StreamLifetime::Current) };
        let (first, then) = (stream(first)?, stream(then)?);
        if first == then {
            return Ok(());
        }
        match first.record() {
            // Once a green context has been used, no fence can be recorded on a default stream.
            Err(error) if error.kind() == ErrorKind::Unsupported => state.allocator.synchronize(),
            fence => then.wait(&fence?),
        }
    })
}

/// Blocks until all work on `device` has finished. It fails during a capture that Pageloom knows of.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_synchronize(device: c_int) -> pageloom_status {
    forward!(pageloom_synchronize(device));
    guard(|| state_of(device)?.allocator.synchronize())
}

/// Writes a stream handle for the application's in-order `sycl::queue`. `queue` points to the result of
/// `pageloom::native_queue`, from `pageloom_sycl.hpp`. Call it once for each queue.
///
/// The first call for a `device` binds that number to the queue's device and context. That call must come
/// before any other use of the number.
///
/// # Safety
///
/// `queue` can be read and `stream` written. The result of `native_queue` is never destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_adopt_sycl_queue(
    device: c_int,
    queue: *const c_void,
    stream: *mut *mut c_void,
) -> pageloom_status {
    forward!(pageloom_adopt_sycl_queue(device, queue, stream));
    guard(|| {
        // SAFETY: the caller's promise.
        let (queue, stream) =
            unsafe { (queue.cast::<SyclQueue>().as_ref(), place(stream, "stream")?) };
        let queue = queue.ok_or_else(|| Error::invalid("the argument `queue` is null"))?;
        require(BackendKind::Sycl)?;
        let setup = setup_for_driver()?;
        let state = match if_open(device) {
            Some(state) => state,
            None => {
                // SAFETY: the caller's promise.
                let backend = unsafe { SyclBackend::adopt(queue) }?;
                setup.install(device, BackendKind::Sycl, &open_for_libraries(backend.into(), 0)?)?
            }
        };
        let AnyBackend::Sycl(backend) = state.device().backend() else {
            return Err(Error::invalid(format!("device {device} is not a SYCL device")));
        };
        // SAFETY: the caller's promise.
        let adopted = std::mem::ManuallyDrop::new(unsafe { backend.adopt_queue(queue) }?);
        stream.write(adopted.handle().0 as *mut c_void);
        Ok(())
    })
}

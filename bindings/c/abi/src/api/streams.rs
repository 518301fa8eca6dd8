//! The application's stream handles, as streams.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use pageloom::backends::{AnyBackend, BackendKind, SyclBackend, SyclQueue};
use pageloom::hal::StreamHandle;
use pageloom::{Device, Error, ErrorKind, Result, Stream};

use crate::api::forward::forward;
use crate::api::status::{guard, known_flags, pageloom_status, place};
use crate::state::cache::{self, Key};
use crate::state::devices::{Slot, lock, open_slot, open_slots, setup_for_driver, slot};

/// A flag: the stream is never destroyed. That spares a fence and a question to the driver
/// whenever it has no live block.
pub const PAGELOOM_LASTING_STREAM: u32 = 1;
/// A flag: the stream may be destroyed before its blocks are freed, so it is touched only by a call
/// that passes it in, and by an export. Other streams get its freed memory only after its next miss,
/// or after a wait for the device.
pub const PAGELOOM_TRANSIENT_STREAM: u32 = 2;

/// CUDA's name for the legacy default stream, besides null.
const LEGACY: u64 = 1;

/// Each is wrapped once, so that it has one id even if it was capturing then.
static LASTING: Mutex<BTreeMap<Key, Stream>> = Mutex::new(BTreeMap::new());

/// What a caller knows of a handle.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tenure {
    /// It names a stream now, which need not be the one that it named before.
    Current,
    /// It is passed with a live block. If it has named another stream, that costs only a fence.
    WithBlock,
    Lasting,
    /// It names a stream now, which may be gone by the free.
    Transient,
}

impl Tenure {
    #[inline]
    pub(crate) fn of(flags: u32) -> Result<Self> {
        match known_flags(flags, PAGELOOM_LASTING_STREAM | PAGELOOM_TRANSIENT_STREAM)? {
            0 => Ok(Self::Current),
            PAGELOOM_LASTING_STREAM => Ok(Self::Lasting),
            PAGELOOM_TRANSIENT_STREAM => Ok(Self::Transient),
            _ => Err(Error::invalid("a stream cannot be both lasting and transient")),
        }
    }
}

/// Intel's drivers have no default stream, so there null names one that has no work.
pub(crate) fn default_stream(kind: BackendKind, device: &Device) -> Result<Stream> {
    match kind {
        // SAFETY: on these backends the null handle is always a stream.
        BackendKind::Cuda | BackendKind::Host => unsafe {
            Stream::from_raw_static(device, StreamHandle(0))
        },
        _ => device.create_stream(),
    }
}

/// On CUDA the null handle names a stream of the calling thread's context, which may be a green one.
/// So every call looks at that, a hit and a free too.
#[inline]
pub(crate) fn notice_context() {
    if let Some(AnyBackend::Cuda(cuda)) = open_slots().next().map(|slot| slot.device().backend()) {
        cuda.notice_context();
    }
}

impl Slot {
    /// The stream that `handle` names.
    ///
    /// # Safety
    ///
    /// `handle` is null or a stream of this device, which lives until the blocks that were
    /// allocated or recorded on it are freed, unless `tenure` says otherwise.
    pub(crate) unsafe fn stream(&self, handle: *mut c_void, tenure: Tenure) -> Result<Stream> {
        let key = (self.number, handle as u64);
        if handle.is_null() || (key.1 == LEGACY && self.kind == BackendKind::Cuda) {
            return Ok(self.default_stream.clone());
        }
        // SAFETY: the caller's promise.
        if let Some(stream) = unsafe { cache::stream(key, tenure) } {
            return Ok(stream);
        }
        // SAFETY: the caller's promise.
        unsafe { self.wrap(key, tenure) }.inspect(|stream| cache::put(key, stream, None))
    }

    /// Stands for any stream of the device: it is transient and no call passes it in, so a block
    /// that is recorded on it waits for the device.
    pub(crate) fn unknown_stream(&self) -> Result<Stream> {
        if let Some((_, unknown)) = self.unknown_stream.get() {
            return Ok(unknown.clone());
        }
        let owner = self.device().create_stream()?;
        // SAFETY: the owner is kept beside it for good.
        let unknown = unsafe { Stream::from_raw_transient(self.device(), owner.handle()) }?;
        Ok(self.unknown_stream.get_or_init(|| (owner, unknown)).1.clone())
    }

    /// # Safety
    ///
    /// As for `stream`.
    #[cold]
    unsafe fn wrap(&self, key: Key, tenure: Tenure) -> Result<Stream> {
        let (mut lasting, handle) = (lock(&LASTING), StreamHandle(key.1));
        if let Some(stream) = lasting.get(&key) {
            return Ok(stream.clone());
        }
        if tenure == Tenure::Transient {
            // SAFETY: the caller's promise.
            return unsafe { Stream::from_raw_transient(self.device(), handle) };
        }
        // No stream of the host backend is ever destroyed here.
        if tenure != Tenure::Lasting && self.kind != BackendKind::Host {
            // SAFETY: the caller's promise.
            return unsafe { Stream::from_raw(self.device(), handle) };
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::from_raw_static(self.device(), handle) }?;
        if stream.is_durable() && tenure == Tenure::Lasting {
            lasting.insert(key, stream.clone());
        }
        Ok(stream)
    }
}

/// Makes later work on the stream `then` wait, on the device, for the work that is on `first` now.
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
        let slot = slot(device)?;
        // SAFETY: the caller's promise.
        let stream = |handle| unsafe { slot.stream(handle, Tenure::Current) };
        let (first, then) = (stream(first)?, stream(then)?);
        if first == then {
            return Ok(());
        }
        match first.record() {
            // A default stream takes no fence once a green context was in use.
            Err(error) if error.kind() == ErrorKind::Unsupported => slot.allocator.synchronize(),
            fence => then.wait(&fence?),
        }
    })
}

/// Blocks until all work on `device` has finished. It refuses to during a capture that it knows of.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_synchronize(device: c_int) -> pageloom_status {
    forward!(pageloom_synchronize(device));
    guard(|| slot(device)?.allocator.synchronize())
}

/// Gives a stream handle for the application's in-order `sycl::queue`. `queue` points to what
/// `pageloom::native_queue` of `pageloom_sycl.hpp` returns. Call it once for each queue.
///
/// The first call for a `device` makes that number name the queue's device, in the queue's context.
/// It must come before any other use of the number.
///
/// # Safety
///
/// `queue` can be read and `stream` written. What `native_queue` returned is kept for good.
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
        crate::api::setup::require(BackendKind::Sycl)?;
        let setup = setup_for_driver()?;
        let slot = match open_slot(device) {
            Some(slot) => slot,
            None => {
                // SAFETY: the caller's promise.
                let backend = unsafe { SyclBackend::adopt(queue) }?;
                setup.install(
                    device,
                    BackendKind::Sycl,
                    &pageloom::open_device_of(backend.into(), 0)?,
                )?
            }
        };
        let AnyBackend::Sycl(backend) = slot.device().backend() else {
            return Err(Error::invalid(format!("device {device} is not a SYCL device")));
        };
        // SAFETY: the caller's promise.
        let adopted = std::mem::ManuallyDrop::new(unsafe { backend.adopt_queue(queue) }?);
        stream.write(adopted.handle().0 as *mut c_void);
        Ok(())
    })
}

//! The application's stream handles, as streams.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

use pageloom::backends::{AnyBackend, BackendKind, SyclBackend, SyclQueue};
use pageloom::hal::StreamHandle;
use pageloom::{Device, Error, Result, Stream};

use crate::devices::{Slot, lock, open_slot, setup_for_driver, slot};
use crate::forward::forward;
use crate::status::{guard, pageloom_status, place};

/// A flag: the stream is never destroyed. That spares fences, and a question to the driver.
pub const PAGELOOM_LASTING_STREAM: u32 = 1;

/// CUDA's name for the legacy default stream, besides null.
const LEGACY: u64 = 1;
const CACHE_BITS: u32 = 7;

type Key = (c_int, u64);

thread_local! {
    static CACHE: RefCell<[Option<(Key, Stream)>; 1 << CACHE_BITS]> =
        const { RefCell::new([const { None }; 1 << CACHE_BITS]) };
}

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
}

impl Tenure {
    #[inline]
    pub(crate) fn of(flags: u32) -> Result<Self> {
        match flags {
            0 => Ok(Self::Current),
            PAGELOOM_LASTING_STREAM => Ok(Self::Lasting),
            _ => Err(Error::invalid(format!("unknown flags {flags:#x}"))),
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

impl Slot {
    /// Runs `action` with the stream that `handle` names.
    ///
    /// # Safety
    ///
    /// `handle` is null or a stream of this device, which lives until the blocks that were
    /// allocated or recorded on it are freed, and for ever if `tenure` says so.
    #[inline]
    pub(crate) unsafe fn with_stream<T>(
        &self,
        handle: *mut c_void,
        tenure: Tenure,
        mut action: impl FnMut(&Stream) -> Result<T>,
    ) -> Result<T> {
        let key = (self.number, handle as u64);
        if handle.is_null() || (key.1 == LEGACY && self.kind == BackendKind::Cuda) {
            return action(&self.default_stream);
        }
        let index = (key.1.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as usize;
        let is_good = |stream: &Stream| match tenure {
            _ if stream.is_durable() => true,
            // SAFETY: the caller's promise.
            Tenure::Current => !unsafe { stream.is_stale() },
            Tenure::WithBlock => true,
            Tenure::Lasting => false,
        };
        let cached = CACHE.try_with(|cache| match &cache.try_borrow().ok()?[index] {
            Some((found, stream)) if *found == key && is_good(stream) => Some(action(stream)),
            _ => None,
        });
        if let Ok(Some(result)) = cached {
            return result;
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { self.wrap(key, tenure) }?;
        // The cache is gone on a thread that is ending, and busy if an upstream has called us.
        let _ = CACHE.try_with(|cache| {
            cache.try_borrow_mut().map(|mut cache| cache[index] = Some((key, stream.clone())))
        });
        action(&stream)
    }

    /// # Safety
    ///
    /// As for `with_stream`.
    #[cold]
    unsafe fn wrap(&self, key: Key, tenure: Tenure) -> Result<Stream> {
        let (mut lasting, handle) = (lock(&LASTING), StreamHandle(key.1));
        if let Some(stream) = lasting.get(&key) {
            return Ok(stream.clone());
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
        let stream = |handle| unsafe {
            slot.with_stream(handle, Tenure::Current, |stream| Ok(stream.clone()))
        };
        let (first, then) = (stream(first)?, stream(then)?);
        if first == then { Ok(()) } else { then.wait(&first.record()?) }
    })
}

/// Blocks until all work on `device` has finished.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_synchronize(device: c_int) -> pageloom_status {
    forward!(pageloom_synchronize(device));
    guard(|| slot(device)?.device().synchronize())
}

/// Gives a stream handle for the application's in-order `sycl::queue`. `queue` points to what
/// `pageloom::native_queue` of `pageloom_sycl.hpp` returns. Call it once for each queue.
///
/// The first call for a `device` makes that number name the queue's device, in the queue's context.
/// It must come before any other use of the number.
///
/// # Safety
///
/// `queue` can be read and `stream` written. The queue and its context are never destroyed. No
/// thread submits to the queue while another is in a call on `device`.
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
        crate::setup::require(BackendKind::Sycl)?;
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

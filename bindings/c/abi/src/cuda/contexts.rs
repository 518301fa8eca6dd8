//! The device and the context of a stream. Pageloom serves only primary contexts, since its fences work in no other.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use pageloom::Result;
use pageloom::backends::BackendKind;

use super::Pass;
use super::driver::{Code, SUCCESS, cu};
use crate::state::device::DeviceState;
use crate::state::devices::{MOST_DEVICES, if_open, require, state_of};

/// `CU_STREAM_PER_THREAD`, the last handle of a default stream.
pub(super) const PER_THREAD: usize = 2;

/// The primary context of each device that was served. The backend retains it for good.
static PRIMARY: [AtomicUsize; MOST_DEVICES] = [const { AtomicUsize::new(0) }; MOST_DEVICES];
/// Bit *n* is set once device *n* was reset, which has destroyed the allocator's streams and fences.
static RESET: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy)]
pub(super) struct Context {
    handle: usize,
    pub device: c_int,
    pub is_primary: bool,
}

/// The stream that `stream` names in a `_ptsz` function.
pub(super) fn per_thread(stream: usize) -> usize {
    if stream == 0 { PER_THREAD } else { stream }
}

impl Context {
    /// The context of `stream`, or `None` if the driver refuses the stream.
    ///
    /// # Safety
    ///
    /// `stream` is a default stream, or one that is alive.
    pub(super) unsafe fn of(stream: usize) -> Option<Self> {
        let mut handle = 0usize;
        // SAFETY: the caller's promise, and the driver writes one handle.
        let code = unsafe {
            if stream <= PER_THREAD {
                cu!(cuCtxGetCurrent(&raw mut handle))
            } else {
                cu!(cuStreamGetCtx(stream, &raw mut handle))
            }
        };
        if code != SUCCESS || handle == 0 {
            return None;
        }
        match PRIMARY.iter().position(|known| known.load(Acquire) == handle) {
            Some(device) => Some(Self { handle, device: device as c_int, is_primary: true }),
            // SAFETY: the driver has just given this handle.
            None => unsafe { Self::ask_about(handle) },
        }
    }

    /// # Safety
    ///
    /// `handle` is a context.
    #[cold]
    unsafe fn ask_about(handle: usize) -> Option<Self> {
        let (mut device, mut flags, mut is_active, mut primary) =
            (-1 as c_int, 0u32, 0 as c_int, 0usize);
        // SAFETY: the caller's promise. Each call writes its results, and the retain is of a context that exists.
        unsafe {
            if cu!(cuCtxPushCurrent_v2(handle)) != SUCCESS {
                return None;
            }
            cu!(cuCtxGetDevice(&raw mut device));
            cu!(cuCtxPopCurrent_v2(0usize));
            cu!(cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut is_active));
            if is_active != 0 && cu!(cuDevicePrimaryCtxRetain(&raw mut primary, device)) == SUCCESS
            {
                cu!(cuDevicePrimaryCtxRelease_v2(device));
            }
        }
        (0..MOST_DEVICES as c_int).contains(&device).then_some(Self {
            handle,
            device,
            is_primary: primary == handle,
        })
    }

    /// Why Pageloom cannot serve this context, if it cannot.
    pub(super) fn obstacle(self) -> Option<&'static str> {
        if !self.is_primary {
            Some("are made in a context other than the device's primary one")
        } else if was_reset(self.device) {
            Some("come after a reset of their device")
        } else {
            None
        }
    }

    /// Opens the device of a context that has no obstacle.
    pub(super) fn open(self) -> Result<&'static DeviceState> {
        let known = &PRIMARY[self.device as usize];
        if known.load(Acquire) == self.handle {
            return state_of(self.device);
        }
        require(BackendKind::Cuda)?;
        state_of(self.device).inspect(|_| known.store(self.handle, Release))
    }
}

pub(super) fn was_reset(device: c_int) -> bool {
    RESET.load(Acquire) >> device & 1 != 0
}

/// The device, if Pageloom has served a request there and still can.
pub(super) fn in_service(device: c_int) -> Option<&'static DeviceState> {
    let is_served = PRIMARY.get(device as usize)?.load(Acquire) != 0 && !was_reset(device);
    if_open(device).filter(|state| is_served && state.check().is_ok())
}

pub(super) fn all_in_service() -> impl Iterator<Item = &'static DeviceState> {
    (0..MOST_DEVICES as c_int).filter_map(in_service)
}

/// # Safety
///
/// `stream` is a default stream, or one that is alive.
pub(super) unsafe fn is_capturing(stream: usize) -> bool {
    let mut status = 0u32;
    // The legacy stream gives an error while a stream that is ordered against it captures.
    // SAFETY: the caller's promise, and the driver writes one status.
    unsafe { cu!(cuStreamIsCapturing(stream, &raw mut status)) != SUCCESS || status != 0 }
}

/// A reset frees no stream-ordered block, so the live ones stay. The idle pages go while that is still possible.
pub(super) fn reset(pass: Pass, device: c_int) -> Code {
    if let Some(state) = in_service(device) {
        // A device that has failed keeps its pages until the process ends.
        let _ = state.allocator.synchronize().and_then(|()| state.trim());
        RESET.fetch_or(1 << device, Release);
    }
    pass()
}

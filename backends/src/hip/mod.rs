//! AMD's HIP runtime.

mod copy;
mod error;
mod faults;
mod loader;
mod memory;
mod plain;
mod stream;

use std::collections::HashMap;
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock};

use pageloom_hal::{
    Backend, BackendId, Capabilities, DeviceInfo, DriverInfo, Error, MemoryHandle, ProcessGuard,
    Result, StreamHandle,
};
use pageloom_hip_sys::*;

use crate::aligned::PaddedReservations;
use crate::call::text;
use error::hip;
use loader::Version;

/// Until June 2026, a map was a command on the null stream, and waited for every blocking stream. This is the
/// first version that is sure to be later.
const FIRST_WITH_A_PROMPT_MAP: Version = Version(7, 15);

/// The HIP backend. It needs HIP 7.1 or later, and uses the runtime that the application has loaded, if
/// there is one.
///
/// A stream's handle is its `hipStream_t`. Wrap an application's stream with
/// [`Stream::from_raw`](pageloom_hal::Stream::from_raw).
#[derive(Clone)]
pub struct HipBackend(Arc<Runtime>);

struct Runtime {
    id: BackendId,
    process: ProcessGuard,
    version: Version,
    /// For each device, the faults that make its virtual memory unusable.
    fatal_faults: Vec<OnceLock<Vec<String>>>,
    padded: PaddedReservations,
    own_streams: stream::OwnStreams,
    /// HIP 7.14 reads an import's descriptor as late as at a set-access.
    imported: Mutex<HashMap<MemoryHandle, OwnedFd>>,
}

impl HipBackend {
    /// Loads the runtime. Every call in a process gives the same backend.
    ///
    /// # Errors
    ///
    /// [`DriverMissing`](pageloom_hal::ErrorKind::DriverMissing) if there is no runtime, it is too
    /// old, or it has no device.
    pub fn load() -> Result<Self> {
        static LOADED: OnceLock<Result<HipBackend>> = OnceLock::new();
        let load = || {
            let (version, device_count) = loader::load()?;
            Ok(Self(Arc::new(Runtime {
                id: BackendId::unique(),
                process: ProcessGuard::current(),
                version,
                fatal_faults: (0..device_count).map(|_| OnceLock::new()).collect(),
                padded: PaddedReservations::default(),
                own_streams: Default::default(),
                imported: Mutex::default(),
            })))
        };
        let backend = LOADED.get_or_init(load).clone()?;
        backend.0.process.check()?;
        Ok(backend)
    }

    /// The runtime's number of `device`, if this process may still call the runtime.
    fn ordinal(&self, device: u32) -> Result<i32> {
        self.0.process.check()?;
        if device >= self.device_count() {
            return Err(Error::invalid(format!("there is no hip device {device}")));
        }
        Ok(device as i32)
    }

    /// Runs `call` with `device` as the thread's current one. Some versions take a page's memory, or an
    /// unmap's queue, from the current device whatever the arguments say.
    fn on_device<T>(&self, device: u32, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let (wanted, mut current) = (self.ordinal(device)?, 0);
        // SAFETY: the runtime writes one integer.
        unsafe { hip!(hipGetDevice(&mut current)) }?;
        if current == wanted {
            return call();
        }
        // SAFETY: the call takes a number.
        unsafe { hip!(hipSetDevice(wanted)) }?;
        let result = call();
        // SAFETY: as above. `call` has had its effect even if this fails, so its result stands.
        let _ = unsafe { hip!(hipSetDevice(current)) };
        result
    }

    fn properties(&self, device: u32) -> Result<hipDeviceProp_tR0600> {
        let mut properties = hipDeviceProp_tR0600::default();
        // SAFETY: the runtime writes one structure, whose version is in the function's name.
        unsafe { hip!(hipGetDevicePropertiesR0600(&mut properties, self.ordinal(device)?)) }?;
        Ok(properties)
    }

    fn claims_virtual_memory(&self, device: u32) -> Result<bool> {
        let (attribute, mut value) = (hipDeviceAttributeVirtualMemoryManagementSupported, 0);
        // SAFETY: the runtime writes one integer.
        unsafe { hip!(hipDeviceGetAttribute(&mut value, attribute, self.ordinal(device)?)) }?;
        Ok(value != 0)
    }
}

/// Runs `call` in relaxed capture mode. Otherwise an allocation or a wait, on any thread, breaks a capture
/// that was begun in global mode.
fn beside_captures<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut mode = hipStreamCaptureModeRelaxed;
    // SAFETY: the runtime swaps `mode` with the thread's.
    unsafe { hip!(hipThreadExchangeStreamCaptureMode(&mut mode)) }?;
    let result = call();
    // SAFETY: as above. The mode came from the runtime, so it is accepted.
    let _ = unsafe { hip!(hipThreadExchangeStreamCaptureMode(&mut mode)) };
    result
}

// SAFETY: each method is the runtime's own, and `on_device` restores the thread's device.
unsafe impl Backend for HipBackend {
    fn name(&self) -> &'static str {
        "hip"
    }

    fn id(&self) -> BackendId {
        self.0.id
    }

    fn device_count(&self) -> u32 {
        self.0.fatal_faults.len() as u32
    }

    fn open(&self, device: u32) -> Result<DeviceInfo> {
        let (properties, mut claims) = (self.properties(device)?, Capabilities::default());
        if self.claims_virtual_memory(device)? && self.fatal_faults(device)?.is_empty() {
            claims.virtual_memory = true;
            claims.aliasing = !faults::has_incoherent_aliases(&properties);
            // A runtime of 2025 refuses them, which the probe finds out.
            claims.host_pages = true;
            claims.export = true;
            claims.unmap_waits = true;
            claims.map_waits = self.0.version < FIRST_WITH_A_PROMPT_MAP;
        }
        let mut info = DeviceInfo::new(text(&properties.name), properties.totalGlobalMem, claims);
        // The null handle and `hipStreamLegacy`.
        info.default_stream_handles = &[StreamHandle(0), StreamHandle(1)];
        let uuid = properties.uuid.bytes.map(|letter| letter.to_ne_bytes()[0]);
        Ok(info.uuid(uuid).integrated(properties.integrated != 0))
    }

    fn describe_driver(&self, device: u32) -> Result<DriverInfo> {
        Ok(DriverInfo::new(Some(self.0.version.to_string()), self.known_faults(device)?))
    }

    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the runtime writes two sizes.
        self.on_device(device, || unsafe { hip!(hipMemGetInfo(&mut free, &mut total)) })?;
        Ok(Some(free))
    }

    fn free_host_bytes(&self, _device: u32) -> Result<Option<usize>> {
        Ok(crate::ram::pinnable_bytes())
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        let (owner, accessor, mut can) = (self.ordinal(device)?, self.ordinal(peer)?, 0);
        // SAFETY: the runtime writes one integer. It takes the accessing device first.
        unsafe { hip!(hipDeviceCanAccessPeer(&mut can, accessor, owner)) }?;
        Ok(can != 0)
    }
}

impl fmt::Debug for HipBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HipBackend({} devices)", self.device_count())
    }
}

//! NVIDIA's driver, on each device's primary context.

mod capture;
mod context;
mod copy;
mod error;
mod green;
mod loader;
mod memory;
mod plain;
mod stream;

use std::ffi::{CStr, c_int, c_void};
use std::fmt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;
use pageloom_hal::{
    Backend, BackendId, Capabilities, DeviceInfo, DriverInfo, Error, ProcessGuard, Result,
    StreamHandle,
};

use context::Context;
use error::cu;

/// `CU_DEVICE_ATTRIBUTE_INTEGRATED`.
const IS_INTEGRATED: u32 = 18;
/// `CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED`.
const HAS_VIRTUAL_MEMORY: u32 = 102;

/// The CUDA backend. It needs a driver for CUDA 12.0 or later.
///
/// It works on each device's primary context, the one that the CUDA runtime, PyTorch and CuPy use,
/// and retains it when the device is first used. [`adopt`](Self::adopt) takes another context.
#[derive(Clone)]
pub struct CudaBackend(Arc<Driver>);

struct Driver {
    id: BackendId,
    process: ProcessGuard,
    devices: Vec<Slot>,
}

struct Slot {
    device: sys::CUdevice,
    context: OnceLock<Context>,
    /// The application was seen in another context of the device, such as a green one.
    has_other_contexts: AtomicBool,
    /// For a device that claims GPUDirect RDMA: whether pages with that flag work.
    rdma_works: OnceLock<bool>,
}

impl CudaBackend {
    /// Loads the driver. Every call in a process gives the same backend.
    ///
    /// # Errors
    ///
    /// [`DriverMissing`](pageloom_hal::ErrorKind::DriverMissing) if there is no driver, it is too
    /// old, or it has no device.
    pub fn load() -> Result<Self> {
        static LOADED: OnceLock<Result<CudaBackend>> = OnceLock::new();
        let backend = LOADED.get_or_init(|| loader::load().map(Self::new)).clone()?;
        backend.0.process.check()?;
        Ok(backend)
    }

    /// A new backend that works in the application's `CUcontext`, and the index of that context's
    /// device. It never destroys the context. Other devices keep their primary contexts.
    ///
    /// Wrap the context's streams with [`Stream::from_raw`](pageloom_hal::Stream::from_raw).
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), and [`InvalidArgument`](pageloom_hal::ErrorKind::InvalidArgument)
    /// if `context` is null.
    ///
    /// # Safety
    ///
    /// `context` is null, or a context that outlives the backend and all that is made from it.
    pub unsafe fn adopt(context: *mut c_void) -> Result<(Self, u32)> {
        if context.is_null() {
            return Err(Error::invalid("cannot adopt a null CUDA context"));
        }
        let backend = Self::new(Self::load()?.0.devices.iter().map(|slot| slot.device));
        // SAFETY: the caller's promise.
        let (context, device) = unsafe { Context::borrow(context.cast()) }?;
        let found = (0..).zip(&backend.0.devices).find(|(_, slot)| slot.device == device);
        let (index, slot) =
            found.ok_or_else(|| Error::invalid("the context is of no device of this driver"))?;
        slot.context.get_or_init(|| context);
        Ok((backend, index))
    }

    /// The file name under which the backend looks for the real driver first. Not a stable interface.
    #[doc(hidden)]
    pub const DRIVER_BEHIND_THE_SHIM: &str = loader::BEHIND_THE_SHIM;

    /// The address of the real driver's function `name`, or null. It does not start the driver. Not a stable
    /// interface.
    #[doc(hidden)]
    pub fn function(name: &CStr) -> *mut c_void {
        let Ok(library) = loader::library() else { return std::ptr::null_mut() };
        // SAFETY: the symbol is only taken as an address.
        unsafe { library.get::<*mut c_void>(name) }.map_or(std::ptr::null_mut(), |address| *address)
    }

    fn new(devices: impl IntoIterator<Item = sys::CUdevice>) -> Self {
        let slot = |device| Slot {
            device,
            context: OnceLock::new(),
            has_other_contexts: false.into(),
            rdma_works: OnceLock::new(),
        };
        let devices = devices.into_iter().map(slot).collect();
        Self(Arc::new(Driver {
            id: BackendId::unique(),
            process: ProcessGuard::current(),
            devices,
        }))
    }

    fn slot(&self, device: u32) -> Result<&Slot> {
        self.0.process.check()?;
        let slot = self.0.devices.get(device as usize);
        slot.ok_or_else(|| Error::invalid(format!("there is no cuda device {device}")))
    }

    fn context(&self, device: u32) -> Result<&Context> {
        let slot = self.slot(device)?;
        if let Some(context) = slot.context.get() {
            return Ok(context);
        }
        // Two threads may both retain it. It is the same context, and is never released.
        let context = Context::retain_primary(slot.device)?;
        Ok(slot.context.get_or_init(|| context))
    }

    /// Whether this backend or the application has made the device's context.
    fn has_context(&self, device: u32) -> Result<bool> {
        let (slot, mut flags, mut is_active) = (self.slot(device)?, 0, 0);
        if slot.context.get().is_some() {
            return Ok(true);
        }
        // SAFETY: the driver writes two integers.
        unsafe { cu!(cuDevicePrimaryCtxGetState(slot.device, &mut flags, &mut is_active)) }?;
        Ok(is_active != 0)
    }

    /// Runs `call` with the device's context current on this thread.
    fn in_context<T>(&self, device: u32, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.context(device)?.run(call)
    }

    fn attribute(&self, device: u32, attribute: u32) -> Result<c_int> {
        let (device, mut value) = (self.slot(device)?.device, 0);
        // SAFETY: the driver writes one integer.
        unsafe { cu!(cuDeviceGetAttribute(&mut value, attribute, device)) }?;
        Ok(value)
    }
}

/// WSL reaches a GPU through this device file. Its driver puts what does not fit into the host's memory.
fn is_on_wsl() -> bool {
    Path::new("/dev/dxg").exists()
}

// SAFETY: each method is the driver's own, and `in_context` restores the thread's context.
unsafe impl Backend for CudaBackend {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn id(&self) -> BackendId {
        self.0.id
    }

    fn device_count(&self) -> u32 {
        self.0.devices.len() as u32
    }

    /// It creates no context, which would take hundreds of MiB of a device that is only described.
    fn open(&self, device: u32) -> Result<DeviceInfo> {
        let mut uuid = [0; 16];
        let (handle, mut name, mut total_bytes) = (self.slot(device)?.device, [0u8; 256], 0);
        // SAFETY: the driver writes at most 255 bytes of the name, one size, and 16 bytes.
        unsafe {
            cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))?;
            cu!(cuDeviceTotalMem_v2(&mut total_bytes, handle))?;
            cu!(cuDeviceGetUuid_v2(&mut uuid, handle))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();

        let mut claims = Capabilities::default();
        if self.attribute(device, HAS_VIRTUAL_MEMORY)? != 0 {
            claims.virtual_memory = true;
            claims.aliasing = true;
            claims.enforced_read_only = true;
            // Before 12.2 the driver refuses them, which the probe finds out.
            claims.host_pages = true;
            claims.export = true;
        }
        let is_integrated = self.attribute(device, IS_INTEGRATED)? != 0;
        let mut info = DeviceInfo::new(name, total_bytes, claims).uuid(uuid);
        info.overcommits = is_on_wsl();
        // The null handle and `CU_STREAM_LEGACY`.
        info.default_stream_handles = &[StreamHandle(0), StreamHandle(1)];
        Ok(info.integrated(is_integrated).cheap_export(true))
    }

    fn describe_driver(&self, device: u32) -> Result<DriverInfo> {
        let (slot, mut version, mut faults) = (self.slot(device)?, 0, Vec::new());
        // SAFETY: the driver writes one integer.
        unsafe { cu!(cuDriverGetVersion(&mut version)) }?;
        if slot.rdma_works.get() == Some(&false) {
            faults.push("it claims GPUDirect RDMA and cannot map such pages, so no network card can reach Pageloom's memory".into());
        }
        if loader::functions().cuCtxRecordEvent.is_none() {
            faults.push("before CUDA 12.5 it has no fence for a whole device, so a framework's streams pass pages to each other only at the cap".into());
        }
        if is_on_wsl() {
            faults.push("under WSL it overcommits, so Pageloom takes no more than the bytes that it reports as free".into());
        }
        Ok(DriverInfo::new(
            Some(format!("CUDA {}.{}", version / 1000, version % 1000 / 10)),
            faults,
        ))
    }

    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the driver writes two sizes.
        self.in_context(device, || unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) })?;
        Ok(Some(free))
    }

    fn free_host_bytes(&self, _device: u32) -> Result<Option<usize>> {
        Ok(crate::ram::pinnable_bytes())
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        let (owner, accessor, mut can) = (self.slot(device)?.device, self.slot(peer)?.device, 0);
        // SAFETY: the driver writes one integer. It takes the accessing device first.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut can, accessor, owner)) }?;
        Ok(can != 0)
    }
}

impl fmt::Debug for CudaBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBackend({} devices)", self.device_count())
    }
}

//! The devices and contexts of a backend, and what the driver says of them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use level_zero_sys::*;
use pageloom_hal::{Capabilities, DeviceInfo, Error, ErrorKind, MemoryHandle, Result};

use super::events::EventPools;
use super::loader::{self, Found};
use crate::call::{call, made, text};
use crate::intel::{self, Handle, LazyContext, list};

/// The bare calls of Level Zero.
pub struct LevelZeroRuntime {
    pub(super) api: &'static LevelZero,
    pub(super) drivers: Vec<Driver>,
    /// Each with its place in `drivers`.
    pub(super) devices: Vec<(Handle<_ze_device_handle_t>, usize)>,
    /// For each device, a number that it shares with the other parts of its GPU.
    pub(super) roots: Vec<usize>,
    /// The driver opens one descriptor for a piece of memory, returns the same number at every
    /// export, and never closes it.
    pub(super) exported: Mutex<HashMap<MemoryHandle, OwnedFd>>,
}

pub(super) struct Driver {
    handle: Handle<_ze_driver_handle_t>,
    context: LazyContext<_ze_context_handle_t>,
    pub(super) events: Mutex<EventPools>,
}

impl LevelZeroRuntime {
    pub(super) fn load() -> Result<Self> {
        let api = intel::level_zero()?;
        Ok(Self::new(api, &loader::devices(api)?, None))
    }

    /// # Safety
    ///
    /// `context` is a context of `devices`, and outlives the result.
    pub(super) unsafe fn adopt(
        context: ze_context_handle_t,
        devices: &[*mut c_void],
    ) -> Result<Self> {
        let api = intel::level_zero()?;
        let mut known = loader::devices(api)?;
        let mut take = |&wanted: &*mut c_void| {
            let place = known.iter().position(|found| found.device == wanted.cast());
            place.map(|place| known.remove(place)).ok_or_else(|| {
                Error::invalid(format!("{wanted:p} is not a Level Zero GPU, or is given twice"))
            })
        };
        let chosen = devices.iter().map(&mut take).collect::<Result<Vec<_>>>()?;
        let runtime = Self::new(api, &chosen, Some(context));
        if runtime.drivers.len() != 1 {
            return Err(Error::invalid("a context has one or more devices, all of one driver"));
        }
        Ok(runtime)
    }

    fn new(api: &'static LevelZero, found: &[Found], context: Option<ze_context_handle_t>) -> Self {
        let (mut drivers, mut devices) = (Vec::<Driver>::new(), Vec::new());
        for &Found { driver, device, .. } in found {
            let known = drivers.iter().position(|known| known.handle.0 == driver);
            devices.push((Handle(device), known.unwrap_or(drivers.len())));
            if known.is_none() {
                let (handle, context) = (Handle(driver), LazyContext::new(context));
                drivers.push(Driver { handle, context, events: Mutex::default() });
            }
        }
        let roots = found.iter().map(|each| each.root.addr()).collect();
        Self { api, drivers, devices, roots, exported: Mutex::default() }
    }

    pub(super) fn device(&self, device: u32) -> ze_device_handle_t {
        self.devices[device as usize].0.0
    }

    pub(super) fn driver(&self, device: u32) -> &Driver {
        &self.drivers[self.devices[device as usize].1]
    }

    pub(super) fn context(&self, device: u32) -> Result<ze_context_handle_t> {
        let driver = self.driver(device);
        driver.context.get(|| {
            let stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC;
            let description = ze_context_desc_t { stype, ..Default::default() };
            // SAFETY: the driver reads the description, and writes one handle.
            made(|out| unsafe {
                call!(self.api, zeContextCreate(driver.handle.0, &description, out))
            })
        })
    }

    pub(super) fn handles(&self, device: u32) -> Result<intel::Driver> {
        let (handle, context) = (self.driver(device).handle.0, self.context(device)?);
        Ok(intel::Driver { api: self.api, handle, context, device: self.device(device) })
    }

    pub(super) fn describe(&self, device: u32) -> Result<DeviceInfo> {
        let (api, handle, mut version) = (self.api, self.device(device), ZE_API_VERSION_1_0);
        let stype = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES;
        let mut properties = ze_device_properties_t { stype, ..Default::default() };
        // SAFETY: the driver writes one value of each type.
        unsafe {
            call!(api, zeDriverGetApiVersion(self.driver(device).handle.0, &mut version))?;
            call!(api, zeDeviceGetProperties(handle, &mut properties))?;
        }
        let mut name = text(&properties.name);
        if properties.flags & ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE.0 != 0 {
            name += &format!(", sub-device {}", properties.subdeviceId);
        }
        let mut claims = Capabilities::default();
        claims.virtual_memory = true;
        // An older driver might ignore the flag for host pages, which no probe could tell.
        claims.host_pages = version.0 >= ZE_API_VERSION_1_12.0;
        claims.export = api.zePhysicalMemGetProperties.is_ok();
        let total_bytes = self.handles(device)?.advertised_bytes()?;
        let is_integrated = properties.flags & ZE_DEVICE_PROPERTY_FLAG_INTEGRATED.0 != 0;
        let info = DeviceInfo::new(name, total_bytes, claims);
        Ok(info.uuid(properties.uuid.id).integrated(is_integrated))
    }

    /// The first group of engines that runs kernels, so that users can launch them on a stream.
    pub(super) fn compute_ordinal(&self, device: u32) -> Result<u32> {
        let stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES;
        let blank = ze_command_queue_group_properties_t { stype, ..Default::default() };
        // SAFETY: the driver writes a count, and that many groups.
        let groups = list(blank, |count, out| unsafe {
            call!(self.api, zeDeviceGetCommandQueueGroupProperties(self.device(device), count, out))
        })?;
        let compute = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE.0;
        let ordinal = groups.iter().position(|group| group.flags & compute != 0);
        ordinal
            .map(|ordinal| ordinal as u32)
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the device has no compute engine"))
    }
}

//! Intel's own driver, which lies under both runtimes. SYCL's runtime has no calls for these questions.

use std::ptr::{from_mut, null_mut};
use std::sync::OnceLock;

use level_zero_sys::*;
use pageloom_hal::{Address, DeviceInfo, DriverInfo, Error, ErrorKind, Result};

use super::list;
use crate::call::call;
use crate::library::not_found;

const LIBRARY: &str = "libze_loader.so.1";

/// Each end of a copy walks all mappings of its reservation. On the i915 kernel driver, each launch also
/// compares every mapping with every other. With pages of this size, a full 16 GiB GPU has about 1,000.
const EFFICIENT_PAGE_BYTES: usize = 16 << 20;

/// The loader, which is never closed. If the application has opened one, this is the same.
pub(crate) fn level_zero() -> Result<&'static LevelZero> {
    static API: OnceLock<Result<LevelZero>> = OnceLock::new();
    let open = || {
        // SAFETY: the loader's initialisers are sound to run, as in any program linked to it, and
        // a function's signature never changes within version 1.
        let api = unsafe { LevelZero::new(LIBRARY) }
            .map_err(|error| not_found("Level Zero loader", &error))?;
        if api.zeCommandListHostSynchronize.is_err() {
            let message = "the Level Zero loader is too old: it lacks zeCommandListHostSynchronize";
            return Err(Error::new(ErrorKind::DriverMissing, message));
        }
        Ok(api)
    };
    API.get_or_init(open).as_ref().map_err(Error::clone)
}

/// The Level Zero handles of one device. They live as long as its runtime.
pub struct Driver {
    pub(crate) api: &'static LevelZero,
    pub(crate) handle: ze_driver_handle_t,
    pub(crate) context: ze_context_handle_t,
    pub(crate) device: ze_device_handle_t,
}

impl Driver {
    /// Adds what holds for every GPU of this driver to a runtime's description.
    pub(super) fn complete(&self, info: &mut DeviceInfo) -> Result<()> {
        info.total_bytes = info.total_bytes.min(self.advertised_bytes()?);
        info.efficient_page_bytes = Some(EFFICIENT_PAGE_BYTES);
        // Only from 26.31, and only on the Xe kernel driver, does a create check for room.
        info.overcommits = true;
        Ok(())
    }

    pub(super) fn describe(&self) -> Result<DriverInfo> {
        let mut faults = vec![
            "a copy reads the list of mappings with no lock, so it can crash while another thread's request moves a page".to_string(),
            "a peer's view of a mapping outlives the mapping, so Pageloom lets no other GPU access this one's memory".to_string(),
        ];
        if self.free_bytes()?.is_none() {
            faults.push("it lacks the extension for usable memory, so Pageloom may not see what other programs hold".into());
        }
        Ok(DriverInfo::new(Some(self.version()?), faults))
    }

    fn version(&self) -> Result<String> {
        let stype = ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES;
        let mut properties = ze_driver_properties_t { stype, ..Default::default() };
        // SAFETY: the driver writes one structure.
        unsafe { call!(self.api, zeDriverGetProperties(self.handle, &mut properties)) }?;
        // The low half is the third number of a release, as 33578 is in 25.18.33578.77.
        Ok(format!("Intel's Level Zero driver, build {}", properties.driverVersion & 0xffff))
    }

    /// The size of the device's memory, less the 5% that the driver keeps for its own heaps.
    pub(crate) fn advertised_bytes(&self) -> Result<usize> {
        let stype = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES;
        let blank = ze_device_memory_properties_t { stype, ..Default::default() };
        // SAFETY: the driver writes as many memories as it counted.
        let memories = list(blank, |count, out| unsafe {
            call!(self.api, zeDeviceGetMemoryProperties(self.device, count, out))
        })?;
        // Physical memory comes from the first of a device's memories.
        Ok(memories.first().map_or(0, |memory| memory.totalSize as usize))
    }

    /// The advertised bytes that no process holds, if the driver has the extension that tells.
    pub(super) fn free_bytes(&self) -> Result<Option<usize>> {
        // A driver passes over an extension that it does not know.
        const UNTOUCHED: u64 = u64::MAX;
        let mut usable = ze_device_usablemem_size_ext_properties_t {
            stype: ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES,
            pNext: null_mut(),
            currUsableMemSize: UNTOUCHED,
        };
        let mut properties = ze_device_properties_t {
            stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES,
            pNext: from_mut(&mut usable).cast(),
            ..Default::default()
        };
        // SAFETY: the driver writes the two structures.
        match unsafe { call!(self.api, zeDeviceGetProperties(self.device, &mut properties)) } {
            // An older loader's validation layer refuses the extension.
            Err(error) if error.kind() != ErrorKind::DeviceLost => Ok(None),
            Err(error) => Err(error),
            Ok(()) if usable.currUsableMemSize == UNTOUCHED => Ok(None),
            Ok(()) => Ok(Some(usable.currUsableMemSize as usize)),
        }
    }

    pub(super) fn check_pointer_query(&self, address: Address) -> Result<()> {
        let stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
        let mut found = ze_memory_allocation_properties_t { stype, ..Default::default() };
        // SAFETY: the driver only looks the address up, and writes one structure.
        unsafe {
            call!(
                self.api,
                zeMemGetAllocProperties(self.context, address.0 as _, &mut found, null_mut())
            )
        }?;
        if found.type_ != ZE_MEMORY_TYPE_UNKNOWN {
            return Ok(());
        }
        let message = format!(
            "{} gives mapped memory an unknown type, so oneDNN refuses such memory: install release 25.31 or later, or 25.18.33578.77",
            self.version()?
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Adds one whole mapping to the memory that this device's work may use, or takes it off.
    ///
    /// # Safety
    ///
    /// The range is one mapping. To take it off, the device has no work on it.
    pub(super) unsafe fn set_resident(
        &self,
        address: Address,
        size: usize,
        is_resident: bool,
    ) -> Result<()> {
        let (Self { api, context, device, .. }, start) = (self, address.0 as _);
        // SAFETY: the caller's promise.
        unsafe {
            if is_resident {
                call!(api, zeContextMakeMemoryResident(*context, *device, start, size))
            } else {
                call!(api, zeContextEvictMemory(*context, *device, start, size))
            }
        }
    }
}

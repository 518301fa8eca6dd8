//! Finds the loader's drivers and devices.

use std::ptr::null_mut;

use level_zero_sys::*;
use pageloom_hal::{Error, ErrorKind, Result};

use crate::call::call;
use crate::intel::list;

/// A device that the loader lists.
pub(super) struct Found {
    pub(super) driver: ze_driver_handle_t,
    pub(super) device: ze_device_handle_t,
    /// The GPU that it is, or is a part of.
    pub(super) root: ze_device_handle_t,
}

/// The GPUs of every driver, and after them their sub-devices.
pub(super) fn devices(api: &LevelZero) -> Result<Vec<Found>> {
    let (mut roots, mut parts) = (Vec::new(), Vec::new());
    for driver in drivers(api)? {
        // SAFETY: the handles are the loader's, and each call writes a count and that many handles.
        unsafe {
            for device in list(null_mut(), |n, out| call!(api, zeDeviceGet(driver, n, out)))? {
                let sub =
                    list(null_mut(), |n, out| call!(api, zeDeviceGetSubDevices(device, n, out)))?;
                let root = device;
                roots.push(Found { driver, device, root });
                parts.extend(sub.into_iter().map(|device| Found { driver, device, root }));
            }
        }
    }
    if roots.is_empty() {
        return Err(Error::new(ErrorKind::DriverMissing, "no Level Zero driver has a GPU"));
    }
    roots.append(&mut parts);
    Ok(roots)
}

fn drivers(api: &LevelZero) -> Result<Vec<ze_driver_handle_t>> {
    let mut gpus = ze_init_driver_type_desc_t {
        stype: ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC,
        flags: ZE_INIT_DRIVER_TYPE_FLAG_GPU.0,
        ..Default::default()
    };
    // SAFETY: each call writes a count, and at most that many handles.
    unsafe {
        match list(null_mut(), |n, out| call!(api, zeInitDrivers(n, out, &mut gpus))) {
            Ok(drivers) if !drivers.is_empty() => Ok(drivers),
            // Loaders and drivers before 1.10 have only the deprecated way.
            _ => {
                call!(api, zeInit(ZE_INIT_FLAG_GPU_ONLY.0))?;
                list(null_mut(), |n, out| call!(api, zeDriverGet(n, out)))
            }
        }
    }
}

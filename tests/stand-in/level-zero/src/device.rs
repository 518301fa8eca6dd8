//! The driver, its devices and its contexts.

use std::ffi::c_char;

use level_zero_sys::*;
use stand_in_core::{Answer, Code, Counted, Out, Quirk, put};

use crate::code::{INVALID, require};
use crate::{Driver, enter};

pub const API_VERSION: ze_api_version_t = ZE_API_VERSION_1_13;

const DRIVER_HANDLE: u64 = 0x100;
/// The handles of the devices follow this one, and after them those of the two sub-devices.
const FIRST_DEVICE: u64 = 0x200;
const SUB_DEVICE_COUNT: u64 = 2;

impl Driver {
    fn first_sub_device(&self) -> u64 {
        FIRST_DEVICE + u64::from(self.machine.settings.device_count)
    }

    /// The machine's device behind a handle. A sub-device shares its parent's.
    pub fn device(&self, handle: u64) -> Answer<u32> {
        let known = FIRST_DEVICE..self.first_sub_device() + SUB_DEVICE_COUNT;
        require(known.contains(&handle), ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        Ok((handle.min(self.first_sub_device() - 1) - FIRST_DEVICE) as u32)
    }

    pub fn context(&self, handle: u64) -> Answer {
        self.contexts.get(handle).map(drop).ok_or(INVALID)
    }
}

pub fn handle_of(device: u32) -> u64 {
    FIRST_DEVICE + u64::from(device)
}

/// Answers a call that asks for a count or, with one, for at most that many handles.
///
/// # Safety
///
/// `out` is null, or has room for `count` handles.
unsafe fn list(count: Option<&mut u32>, out: *mut u64, handles: std::ops::Range<u64>) -> Answer {
    let (count, present) = (count.ok_or(INVALID)?, (handles.end - handles.start) as u32);
    let room = if out.is_null() { 0 } else { *count };
    *count = if *count == 0 { present } else { present.min(*count) };
    for (index, handle) in handles.take(room as usize).enumerate() {
        // SAFETY: the caller's promise.
        unsafe { out.add(index).write(handle) };
    }
    Ok(())
}

/// As `list`, for the one structure of its kind that a device has.
fn one<T>(count: Option<&mut u32>, first: Option<&mut T>, fill: impl FnOnce(&mut T)) -> Answer {
    let count = count.ok_or(INVALID)?;
    first.filter(|_| *count > 0).map(fill);
    *count = 1;
    Ok(())
}

pub extern "C" fn zeInit(_flags: u32) -> Code {
    enter("zeInit", |_| Ok(()))
}

pub unsafe extern "C" fn zeInitDrivers(count: Option<&mut u32>, out: *mut u64, _: usize) -> Code {
    // SAFETY: the caller has room for as many as it asks for.
    enter("zeInitDrivers", |_| unsafe { list(count, out, DRIVER_HANDLE..DRIVER_HANDLE + 1) })
}

pub unsafe extern "C" fn zeDriverGet(count: Option<&mut u32>, out: *mut u64) -> Code {
    // SAFETY: the caller has room for as many as it asks for.
    enter("zeDriverGet", |_| unsafe { list(count, out, DRIVER_HANDLE..DRIVER_HANDLE + 1) })
}

pub extern "C" fn zeDriverGetApiVersion(_driver: u64, out: Out<ze_api_version_t>) -> Code {
    enter("zeDriverGetApiVersion", |_| Ok(API_VERSION).map(|version| put(out, version)))
}

pub extern "C" fn zeDriverGetProperties(_: u64, out: Option<&mut ze_driver_properties_t>) -> Code {
    enter("zeDriverGetProperties", |_| {
        let out = out.ok_or(INVALID)?;
        // Version 1.3 and a build number, from which the SYCL runtime guesses at features.
        (out.uuid.id, out.driverVersion) = ([1; 16], 0x0103_9000);
        Ok(())
    })
}

pub extern "C" fn zeDriverGetExtensionProperties(_: u64, count: Out<u32>, _: usize) -> Code {
    enter("zeDriverGetExtensionProperties", |_| Ok(0).map(|none| put(count, none)))
}

pub extern "C" fn zeDriverGetExtensionFunctionAddress(_: u64, _: usize, out: Out<usize>) -> Code {
    put(out, 0);
    INVALID
}

pub unsafe extern "C" fn zeDeviceGet(_: u64, count: Option<&mut u32>, out: *mut u64) -> Code {
    // SAFETY: the caller has room for as many as it asks for.
    enter("zeDeviceGet", |it| unsafe { list(count, out, FIRST_DEVICE..it.first_sub_device()) })
}

pub unsafe extern "C" fn zeDeviceGetSubDevices(
    device: u64,
    count: Option<&mut u32>,
    out: *mut u64,
) -> Code {
    enter("zeDeviceGetSubDevices", |driver| {
        let first = driver.first_sub_device();
        let present = if device == first - 1 { SUB_DEVICE_COUNT } else { 0 };
        // SAFETY: the caller has room for as many as it asks for.
        unsafe { list(count, out, first..first + present) }
    })
}

pub extern "C" fn zeDeviceGetRootDevice(device: u64, out: Out<u64>) -> Code {
    enter("zeDeviceGetRootDevice", |driver| driver.device(device).map(|_| put(out, 0)))
}

pub unsafe extern "C" fn zeDeviceGetProperties(
    device: u64,
    out: Option<&mut ze_device_properties_t>,
) -> Code {
    enter("zeDeviceGetProperties", |driver| {
        let out = driver.device(device).and(out.ok_or(INVALID))?;
        // SAFETY: every extension starts with its type, and with the next extension.
        let kind = unsafe { out.pNext.cast::<ze_structure_type_t>().as_ref() };
        if kind == Some(&ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES)
            && driver.quirk != Quirk::UnknownPointers
        {
            let usable = driver.usable_bytes(driver.device(device)?) as u64;
            // SAFETY: the extension is of that type.
            unsafe {
                (*out.pNext.cast::<ze_device_usablemem_size_ext_properties_t>()).currUsableMemSize =
                    usable
            };
        }
        let part = device.checked_sub(driver.first_sub_device());
        *out = ze_device_properties_t {
            stype: out.stype,
            pNext: out.pNext,
            type_: ZE_DEVICE_TYPE_GPU,
            // Intel, and one of its Battlemage GPUs.
            vendorId: 0x8086,
            deviceId: 0xe20b,
            flags: part.map_or(0, |_| ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE.0),
            subdeviceId: part.unwrap_or(0) as u32,
            maxMemAllocSize: driver.machine.settings.device_bytes as u64,
            numThreadsPerEU: 1,
            numEUsPerSubslice: 1,
            numSubslicesPerSlice: 1,
            numSlices: 1,
            timerResolution: 1,
            uuid: ze_device_uuid_t {
                id: u128::from(u64::from(driver.machine.settings.first_uuid) + device)
                    .to_le_bytes(),
            },
            ..Default::default()
        };
        let name = "Level Zero stand-in".bytes();
        out.name.iter_mut().zip(name).for_each(|(place, letter)| *place = letter as c_char);
        Ok(())
    })
}

/// It runs no kernels, so the caller's zeros stand.
pub extern "C" fn zeDeviceGetComputeProperties(device: u64, _out: usize) -> Code {
    enter("zeDeviceGetComputeProperties", |driver| driver.device(device).map(drop))
}

/// As above.
pub extern "C" fn zeDeviceGetModuleProperties(device: u64, _out: usize) -> Code {
    enter("zeDeviceGetModuleProperties", |driver| driver.device(device).map(drop))
}

pub extern "C" fn zeDeviceGetMemoryProperties(
    device: u64,
    count: Option<&mut u32>,
    first: Option<&mut ze_device_memory_properties_t>,
) -> Code {
    enter("zeDeviceGetMemoryProperties", |driver| {
        driver.device(device)?;
        one(count, first, |memory| memory.totalSize = driver.machine.settings.device_bytes as u64)
    })
}

pub extern "C" fn zeDeviceGetMemoryAccessProperties(
    device: u64,
    out: Option<&mut ze_device_memory_access_properties_t>,
) -> Code {
    enter("zeDeviceGetMemoryAccessProperties", |driver| {
        let (out, both) =
            (driver.device(device).and(out.ok_or(INVALID))?, ZE_MEMORY_ACCESS_CAP_FLAG_RW.0);
        (out.hostAllocCapabilities, out.deviceAllocCapabilities) = (both, both);
        out.sharedSingleDeviceAllocCapabilities = both;
        (out.sharedCrossDeviceAllocCapabilities, out.sharedSystemAllocCapabilities) = (0, 0);
        Ok(())
    })
}

pub extern "C" fn zeDeviceGetCommandQueueGroupProperties(
    device: u64,
    count: Option<&mut u32>,
    first: Option<&mut ze_command_queue_group_properties_t>,
) -> Code {
    enter("zeDeviceGetCommandQueueGroupProperties", |driver| {
        driver.device(device)?;
        one(count, first, |group| {
            group.flags = ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE.0
                | ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY.0;
            (group.maxMemoryFillPatternSize, group.numQueues) = (0, 1);
        })
    })
}

pub extern "C" fn zeDeviceGetP2PProperties(
    device: u64,
    peer: u64,
    out: Option<&mut ze_device_p2p_properties_t>,
) -> Code {
    enter("zeDeviceGetP2PProperties", |driver| {
        driver.device(device).and(driver.device(peer))?;
        out.ok_or(INVALID).map(|out| out.flags = ZE_DEVICE_P2P_PROPERTY_FLAG_ACCESS.0)
    })
}

pub extern "C" fn zeDeviceCanAccessPeer(device: u64, peer: u64, out: Out<u8>) -> Code {
    enter("zeDeviceCanAccessPeer", |driver| {
        driver.device(device).and(driver.device(peer)).map(|_| put(out, 1))
    })
}

/// The SYCL runtime asks at each submission to a queue that profiles. Here no time passes.
pub extern "C" fn zeDeviceGetGlobalTimestamps(device: u64, host: Out<u64>, own: Out<u64>) -> Code {
    enter("zeDeviceGetGlobalTimestamps", |driver| {
        driver.device(device).map(|_| [host, own].into_iter().for_each(|out| put(out, 1)))
    })
}

pub extern "C" fn zeContextCreate(_driver: u64, _description: usize, out: Out<u64>) -> Code {
    enter("zeContextCreate", |driver| {
        put(out, driver.contexts.insert(Counted::new("contexts")));
        Ok(())
    })
}

pub extern "C" fn zeContextDestroy(context: u64) -> Code {
    enter("zeContextDestroy", |driver| driver.contexts.remove(context).map(drop).ok_or(INVALID))
}

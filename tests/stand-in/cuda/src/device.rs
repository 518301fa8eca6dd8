//! What the driver says of itself and its devices.

use std::ffi::{c_char, c_int};

use stand_in_core::{Answer, Code, Out, Quirk, put};

use crate::code::{self, INVALID_DEVICE, INVALID_VALUE, require};
use crate::quirk::HIDDEN_BYTES;
use crate::{Driver, enter};

const NAME: &[u8] = b"CUDA stand-in";

impl Driver {
    pub fn device(&self, device: c_int) -> Answer<u32> {
        let index = u32::try_from(device).ok();
        index.filter(|&index| index < self.machine.settings.device_count).ok_or(INVALID_DEVICE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(out: Out<c_int>) -> Code {
    enter("cuDriverGetVersion", |_| Ok(12_080).map(|version| put(out, version)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<c_int>) -> Code {
    enter("cuDeviceGetCount", |driver| {
        put(out, driver.machine.settings.device_count as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<c_int>, ordinal: c_int) -> Code {
    enter("cuDeviceGet", |driver| driver.device(ordinal).map(|_| put(out, ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(out: *mut c_char, room: c_int, device: c_int) -> Code {
    enter("cuDeviceGetName", |driver| {
        driver.device(device)?;
        require(!out.is_null() && room > 0, INVALID_VALUE)?;
        let len = NAME.len().min(room as usize - 1);
        // SAFETY: the caller has `room` bytes at `out`.
        unsafe {
            out.copy_from(NAME.as_ptr().cast(), len);
            out.add(len).write(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: c_int) -> Code {
    enter("cuDeviceGetUuid_v2", |driver| {
        let number = driver.machine.settings.first_uuid + driver.device(device)?;
        put(out, u128::from(number).to_be_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(out: Out<usize>, device: c_int) -> Code {
    enter("cuDeviceTotalMem_v2", |driver| {
        driver.device(device).map(|_| put(out, driver.machine.settings.device_bytes))
    })
}

/// It has unified addresses, managed memory, virtual memory, descriptors, pools and GPUDirect RDMA.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<c_int>, attribute: u32, device: c_int) -> Code {
    enter("cuDeviceGetAttribute", |driver| {
        let has_it = match attribute {
            18 => driver.quirk == Quirk::Integrated,
            41 | 83 | 102 | 103 | 115 => true,
            110 => driver.quirk != Quirk::NoRdma,
            128 => [Quirk::Fabric, Quirk::ForbiddenFabric].contains(&driver.quirk),
            _ => false,
        };
        let value = match attribute {
            // The major number of the compute capability.
            75 => 9,
            // The nearest NUMA node.
            134 if driver.quirk == Quirk::Numa => device,
            134 => -1,
            _ => has_it.into(),
        };
        driver.device(device).map(|_| put(out, value))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(out: Out<c_int>, device: c_int, peer: c_int) -> Code {
    enter("cuDeviceCanAccessPeer", |driver| {
        put(out, (driver.device(device)? != driver.device(peer)?).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Code {
    enter("cuMemGetInfo_v2", |driver| {
        let device = &driver.machine.devices[driver.current_device()? as usize];
        let held = device.total_bytes() - device.free_bytes().map_err(code::of)?.unwrap_or(0);
        let cached = if driver.quirk == Quirk::HiddenCache { HIDDEN_BYTES } else { 0 };
        put(free, driver.machine.settings.device_bytes.saturating_sub(held + cached));
        put(total, driver.machine.settings.device_bytes);
        Ok(())
    })
}

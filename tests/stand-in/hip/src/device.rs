//! What the runtime says of itself and its devices, and a thread's current device.

use std::cell::Cell;
use std::ffi::c_char;

use pageloom_hip_sys::*;
use stand_in_core::{Code, Out, Quirk, put};

use crate::behind::cu;
use crate::{enter, quirk, require};

thread_local! {
    static CURRENT: Cell<i32> = const { Cell::new(0) };
}

pub fn current() -> i32 {
    CURRENT.get()
}

#[unsafe(no_mangle)]
extern "C" fn hipRuntimeGetVersion(out: Out<i32>) -> Code {
    let (major, minor) = match quirk() {
        Quirk::Hip6 => (6, 3),
        Quirk::NullStreamPaging => (7, 1),
        Quirk::SummedAccess | Quirk::LateRelease | Quirk::LostWrites => (7, 2),
        Quirk::PeerGrants => (7, 14),
        _ => (7, 15),
    };
    put(out, major * 10_000_000 + minor * 100_000 + 26_000);
    0
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDeviceCount(out: *mut i32) -> Code {
    enter("hipGetDeviceCount", || cu!(cuDeviceGetCount(out)))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevice(out: Out<i32>) -> Code {
    put(out, current());
    0
}

#[unsafe(no_mangle)]
extern "C" fn hipSetDevice(device: i32) -> Code {
    enter("hipSetDevice", || {
        let mut count = 0i32;
        cu!(cuDeviceGetCount(&raw mut count))?;
        require((0..count).contains(&device), hipErrorInvalidDevice).map(|()| CURRENT.set(device))
    })
}

fn write(place: &mut [c_char], text: &str) {
    for (letter, byte) in place.iter_mut().zip(text.bytes()) {
        *letter = byte as c_char;
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetDevicePropertiesR0600(out: Out<hipDeviceProp_tR0600>, device: i32) -> Code {
    enter("hipGetDevicePropertiesR0600", || {
        let mut properties = hipDeviceProp_tR0600::default();
        cu!(cuDeviceTotalMem_v2(&raw mut properties.totalGlobalMem, device))?;
        cu!(cuDeviceGetUuid_v2(&raw mut properties.uuid, device))?;
        properties.integrated = (quirk() == Quirk::Integrated).into();
        write(&mut properties.name, "HIP stand-in");
        let architecture = match quirk() {
            Quirk::LostWrites => "gfx1201",
            Quirk::Rdna => "gfx1100",
            _ => "gfx942:sramecc+:xnack-",
        };
        write(&mut properties.gcnArchName, architecture);
        put(out, properties);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceGetAttribute(
    out: Out<i32>,
    attribute: hipDeviceAttribute_t,
    _device: i32,
) -> Code {
    enter("hipDeviceGetAttribute", || {
        require(
            attribute == hipDeviceAttributeVirtualMemoryManagementSupported,
            hipErrorInvalidValue,
        )?;
        put(out, 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceCanAccessPeer(out: *mut i32, device: i32, peer: i32) -> Code {
    enter("hipDeviceCanAccessPeer", || cu!(cuDeviceCanAccessPeer(out, device, peer)))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetInfo(free: *mut usize, total: *mut usize) -> Code {
    enter("hipMemGetInfo", || cu!(cuMemGetInfo_v2(free, total)))
}

#[unsafe(no_mangle)]
extern "C" fn hipDeviceSynchronize() -> Code {
    enter("hipDeviceSynchronize", || cu!(cuCtxSynchronize()))
}

#[unsafe(no_mangle)]
extern "C" fn hipThreadExchangeStreamCaptureMode(mode: *mut u32) -> Code {
    enter("hipThreadExchangeStreamCaptureMode", || cu!(cuThreadExchangeStreamCaptureMode(mode)))
}

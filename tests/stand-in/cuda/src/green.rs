//! Green contexts. Here one is a context like any other, and its resources mean nothing.

use std::ffi::{c_int, c_void};

use stand_in_core::{Code, Out, put};

use crate::code::{INVALID_VALUE, require};
use crate::enter;

/// `CU_GREEN_CTX_DEFAULT_STREAM`, which the driver insists on.
const DEFAULT_STREAM: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDevResource(device: c_int, _resource: *mut c_void, _kind: u32) -> Code {
    enter("cuDeviceGetDevResource", |driver| driver.device(device).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevResourceGenerateDesc(out: Out<u64>, _all: *mut c_void, count: u32) -> Code {
    enter("cuDevResourceGenerateDesc", |_| require(count > 0, INVALID_VALUE).map(|()| put(out, 1)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxCreate(out: Out<u64>, _resources: u64, device: c_int, flags: u32) -> Code {
    enter("cuGreenCtxCreate", |driver| {
        require(flags == DEFAULT_STREAM, INVALID_VALUE)?;
        driver.create_context(device).map(|context| put(out, context))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxFromGreenCtx(out: Out<u64>, green: u64) -> Code {
    enter("cuCtxFromGreenCtx", |driver| driver.device_of(green).map(|_| put(out, green)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxDestroy(green: u64) -> Code {
    enter("cuGreenCtxDestroy", |driver| driver.destroy_context(green))
}

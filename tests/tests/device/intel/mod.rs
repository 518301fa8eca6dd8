//! The tests that call Level Zero themselves.

pub mod application;
pub mod driver;
pub mod troubles;

use std::ptr::null_mut;
use std::sync::LazyLock;

use level_zero_sys::*;

// SAFETY: the backend has opened this library already.
static API: LazyLock<LevelZero> =
    LazyLock::new(|| unsafe { LevelZero::new("libze_loader.so.1") }.unwrap());

/// Calls the loader, and gives its code.
macro_rules! ze {
    ($($call:tt)*) => {
        // SAFETY: the tests pass live handles, and pointers to their own variables.
        unsafe { crate::intel::API.$($call)* }
    };
}
use ze;

/// Calls the loader, and asserts that it succeeds.
macro_rules! must {
    ($($call:tt)*) => {
        assert_eq!(crate::intel::ze!($($call)*), ZE_RESULT_SUCCESS, "{}", stringify!($($call)*))
    };
}
use must;

/// A context of the test's own, and the first GPU.
struct Context {
    handle: ze_context_handle_t,
    device: ze_device_handle_t,
}

impl Context {
    fn new() -> Self {
        let (mut driver, mut device, mut handle) = (null_mut(), null_mut(), null_mut());
        must!(zeInit(ZE_INIT_FLAG_GPU_ONLY.0));
        must!(zeDriverGet(&mut 1, &mut driver));
        must!(zeDeviceGet(driver, &mut 1, &mut device));
        let description =
            ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, ..Default::default() };
        must!(zeContextCreate(driver, &description, &mut handle));
        Self { handle, device }
    }

    /// It fails if someone else has destroyed the context.
    fn destroy(&self) {
        must!(zeContextDestroy(self.handle));
    }
}

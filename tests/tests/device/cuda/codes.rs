//! What becomes of the driver's result codes.

use pageloom::ErrorKind::{DeviceLost, Other};

use super::calls::stand_in;

/// Fails a call with `code`, both one whose error is built in place and one that polls.
fn errors_for(code: u32) -> [pageloom::Error; 2] {
    let device = pageloom::open_device(0).unwrap();
    let fence = device.create_stream().unwrap().record().unwrap();
    let waited = stand_in().failing("cuCtxSynchronize", 0, code, || device.synchronize());
    let asked = stand_in().failing("cuEventQuery", 0, code, || fence.has_passed().map(drop));
    [waited, asked].map(|result| result.unwrap().unwrap_err())
}

/// These are all after which `cuda.h` 13.2 wants the process restarted.
pub fn a_fatal_code_loses_the_device() {
    for code in [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911] {
        assert_eq!(errors_for(code).map(|error| error.kind()), [DeviceLost; 2], "{code}");
    }
}

pub fn a_code_of_a_newer_driver_is_kept() {
    for code in [11, 1000, 0x1_0000, 0x1_0258, u32::MAX] {
        let found = errors_for(code).map(|error| (error.kind(), error.code()));
        assert_eq!(found, [(Other, Some(code.into())); 2]);
    }
}

//! Finds the driver without a panic.
//!
//! `cudarc` looks each function up at its first call, and panics if the library or the function is
//! missing. So we open the same library first, and look up all that we will call.

use cudarc::driver::sys::CUdevice;
use libloading::Library;
use pageloom_hal::{Error, ErrorKind, Result};

use super::error::cu;
use crate::library::not_found;

/// The first and the last of the names that `cudarc` tries.
const LIBRARIES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// `cuStreamGetId` came with 12.0.
const OLDEST_VERSION: i32 = 12_000;

const FUNCTIONS: &[&str] = &[
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxSynchronize",
    "cuDeviceCanAccessPeer",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDevicePrimaryCtxRetain",
    "cuDeviceTotalMem_v2",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuInit",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemAllocManaged",
    "cuMemAlloc_v2",
    "cuMemCreate",
    "cuMemExportToShareableHandle",
    "cuMemFreeHost",
    "cuMemFree_v2",
    "cuMemGetAccess",
    "cuMemGetAllocationGranularity",
    "cuMemGetInfo_v2",
    "cuMemHostAlloc",
    "cuMemImportFromShareableHandle",
    "cuMemMap",
    "cuMemRelease",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuMemcpy2DAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamGetId",
    "cuStreamIsCapturing",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
];

/// Lets `cu!` refuse, at compile time, a function that `load` does not look up.
pub(super) const fn is_listed(name: &str) -> bool {
    const fn same(a: &[u8], b: &[u8]) -> bool {
        match (a, b) {
            ([x, a @ ..], [y, b @ ..]) => *x == *y && same(a, b),
            _ => a.is_empty() && b.is_empty(),
        }
    }
    let mut index = 0;
    while index < FUNCTIONS.len() && !same(FUNCTIONS[index].as_bytes(), name.as_bytes()) {
        index += 1;
    }
    index < FUNCTIONS.len()
}

/// Loads and initialises the driver, and returns its devices.
pub(super) fn load() -> Result<Vec<CUdevice>> {
    // Never closed: `cudarc` opens the same library again, and the driver cannot be unloaded.
    let library = Box::leak(Box::new(open_library()?));
    // SAFETY: the address is only tested for presence, never called.
    let lacks = |name: &&&str| unsafe { library.get::<*const ()>(name.as_bytes()) }.is_err();
    if let Some(name) = FUNCTIONS.iter().find(lacks) {
        return Err(too_old(format!("it lacks {name}")));
    }

    let (mut version, mut count) = (0, 0);
    // SAFETY: the functions exist, and each writes at most one integer.
    unsafe {
        cu!(cuInit(0))?;
        cu!(cuDriverGetVersion(&mut version))?;
        cu!(cuDeviceGetCount(&mut count))?;
    }
    if version < OLDEST_VERSION {
        return Err(too_old(format!("it is for CUDA {}.{}", version / 1000, version % 1000 / 10)));
    }
    if count <= 0 {
        return Err(Error::new(ErrorKind::DriverMissing, "the CUDA driver has no device"));
    }
    let device = |ordinal| {
        let mut device = 0;
        // SAFETY: the driver writes one integer.
        unsafe { cu!(cuDeviceGet(&mut device, ordinal)) }.map(|()| device)
    };
    (0..count).map(device).collect()
}

fn open_library() -> Result<Library> {
    // SAFETY: the driver's initialisers are sound to run, as in any program linked to it.
    let [first, last] = LIBRARIES.map(|name| move || unsafe { Library::new(name) });
    first().or_else(|_| last()).map_err(|error| not_found("CUDA driver", &error))
}

fn too_old(evidence: String) -> Error {
    let message = format!("the CUDA driver is too old: {evidence}, and 12.0 or later is needed");
    Error::new(ErrorKind::DriverMissing, message)
}

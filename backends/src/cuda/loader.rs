//! Finds the driver, and its functions.
//!
//! `cudarc` gives only the types. Its functions panic if the driver lacks one, and return a Rust
//! enum, for which a result code from a newer driver would be undefined behaviour.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUcontext, CUdevice, CUevent, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationProp, CUmemLocation, CUstream,
};
use libloading::Library;
use pageloom_hal::{Error, ErrorKind, Result};

use super::error::cu;
use crate::library::not_found;

/// Under `pageloom run`, the usual names lead to a shim whose calls come back to Pageloom. The real driver then has
/// this name.
pub(super) const BEHIND_THE_SHIM: &str = "libpageloom-cuda-driver.so";
/// The first and the last of the names that `cudarc` tries, so that its other users get this driver.
const LIBRARIES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// `cuStreamGetId` came with 12.0.
const OLDEST_VERSION: i32 = 12_000;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// The driver's functions. Each returns a `CUresult`.
        #[expect(non_snake_case, reason = "the names are the driver's")]
        pub(super) struct Functions {
            pub graphs: Option<GraphFunctions>,
            /// It came with CUDA 12.5.
            pub cuCtxRecordEvent: Option<unsafe extern "C" fn(CUcontext, CUevent) -> u32>,
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> u32,)*
        }

        fn look_up(library: &'static Library) -> Result<Functions> {
            let lacks = |name| too_old(format!("it lacks {name}"));
            Ok(Functions {
                graphs: GraphFunctions::look_up(library),
                // SAFETY: the signature is that of `cuda.h`, and the library is never closed.
                cuCtxRecordEvent: unsafe { library.get(b"cuCtxRecordEvent") }.ok().map(|it| *it),
                // SAFETY: the signature is that of `cuda.h`, and the library is never closed.
                $($name: *unsafe { library.get(stringify!($name).as_bytes()) }
                    .map_err(|_| lacks(stringify!($name)))?,)*
            })
        }
    };
}

// Addresses and handles of memory are `u64`. Any enum that the driver writes is `u32`.
functions! {
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxSynchronize();
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, u32, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
    cuDevicePrimaryCtxGetState(CUdevice, *mut u32, *mut c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDriverGetVersion(*mut c_int);
    cuEventCreate(*mut CUevent, u32);
    cuEventDestroy_v2(CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuInit(u32);
    cuMemAddressFree(u64, usize);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAllocManaged(*mut u64, usize, u32);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemCreate(*mut u64, usize, *const CUmemAllocationProp, u64);
    cuMemExportToShareableHandle(*mut c_void, u64, u32, u64);
    cuMemFreeHost(*mut c_void);
    cuMemFree_v2(u64);
    cuMemGetAccess(*mut u64, *const CUmemLocation, u64);
    cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemHostRegister_v2(*mut c_void, usize, u32);
    cuMemHostUnregister(*mut c_void);
    cuMemImportFromShareableHandle(*mut u64, *mut c_void, u32);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemRelease(u64);
    cuMemSetAccess(u64, usize, *const CUmemAccessDesc, usize);
    cuMemUnmap(u64, usize);
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, CUstream);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, CUstream);
    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamGetId(CUstream, *mut u64);
    cuStreamIsCapturing(CUstream, *mut u32);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, u32);
    cuThreadExchangeStreamCaptureMode(*mut u32);
}

type Pointer = *mut c_void;

/// The functions that follow a graph's life. A driver without graphs needs none of them.
pub(super) struct GraphFunctions {
    pub capture_info:
        unsafe extern "C" fn(CUstream, *mut u32, *mut u64, *mut Pointer, Pointer, Pointer) -> u32,
    pub create_object:
        unsafe extern "C" fn(*mut Pointer, Pointer, unsafe extern "C" fn(Pointer), u32, u32) -> u32,
    pub retain_object: unsafe extern "C" fn(Pointer, Pointer, u32, u32) -> u32,
}

impl GraphFunctions {
    fn look_up(library: &'static Library) -> Option<Self> {
        // SAFETY: the signatures are those of `cuda.h`, and the library is never closed.
        unsafe {
            Some(Self {
                capture_info: *library.get(b"cuStreamGetCaptureInfo_v2").ok()?,
                create_object: *library.get(b"cuUserObjectCreate").ok()?,
                retain_object: *library.get(b"cuGraphRetainUserObject").ok()?,
            })
        }
    }
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

#[inline]
pub(super) fn functions() -> &'static Functions {
    FUNCTIONS.get().expect("a CUDA backend exists only once the driver is loaded")
}

/// Loads and initialises the driver, and returns its devices.
pub(super) fn load() -> Result<Vec<CUdevice>> {
    let found = look_up(library()?)?;
    FUNCTIONS.get_or_init(|| found);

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

/// It is never closed, since the driver cannot be unloaded.
pub(super) fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    // SAFETY: the driver's initialisers are sound to run, as in any program linked to it.
    let open = |name| unsafe { Library::new(name) };
    let find =
        || open(BEHIND_THE_SHIM).or_else(|_| open(LIBRARIES[0])).or_else(|_| open(LIBRARIES[1]));
    LIBRARY
        .get_or_init(|| find().map_err(|error| not_found("CUDA driver", &error)))
        .as_ref()
        .map_err(Error::clone)
}

fn too_old(evidence: String) -> Error {
    let message = format!("the CUDA driver is too old: {evidence}, and 12.0 or later is needed");
    Error::new(ErrorKind::DriverMissing, message)
}

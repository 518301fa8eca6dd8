//! Unified Runtime's adapters, one for each vendor's driver, and the GPUs that each has.

use std::fmt;
use std::ptr::null_mut;

use pageloom_hal::Result;
use unified_runtime_sys::*;

use super::info::info;
use crate::call::call;
use crate::intel::{Handle, list};

/// It is never released.
pub(super) struct Adapter {
    pub(super) handle: Handle<ur_adapter_handle_t_>,
    backend: ur_backend_t,
    version: u32,
}

impl Adapter {
    /// One adapter for each driver. Level Zero's comes first, so that installing another leaves
    /// the numbers of Intel's GPUs as they are.
    pub(super) fn list(api: &UnifiedRuntime) -> Result<Vec<Self>> {
        let mut adapters = Vec::<Self>::new();
        // SAFETY: each call writes a count and at most that many handles, or one value of its type.
        unsafe {
            for it in list(null_mut(), |n, out| call!(api, urAdapterGet(*n, out, n)))? {
                let backend =
                    info!(api, urAdapterGetInfo(it, UR_ADAPTER_INFO_BACKEND), UR_BACKEND_UNKNOWN)?;
                // Only Level Zero has adapters that differ.
                let version = match backend {
                    UR_BACKEND_LEVEL_ZERO => {
                        info!(api, urAdapterGetInfo(it, UR_ADAPTER_INFO_VERSION), 0u32)?
                    }
                    _ => 0,
                };
                if adapters.iter().all(|known| known.backend != backend) {
                    adapters.push(Self { handle: Handle(it), backend, version });
                }
            }
        }
        adapters.sort_by_key(|adapter| !adapter.is_level_zero());
        Ok(adapters)
    }

    pub(super) fn is_level_zero(&self) -> bool {
        self.backend == UR_BACKEND_LEVEL_ZERO
    }

    pub(super) fn is_level_zero_v1(&self) -> bool {
        self.is_level_zero() && self.version == 1
    }

    pub(super) fn is_cuda(&self) -> bool {
        self.backend == UR_BACKEND_CUDA
    }

    /// Its GPUs, in groups that are to share a context. No group is empty.
    ///
    /// Level Zero's share one for each platform. Any other has a context to itself: the CUDA and
    /// HIP adapters set access for every device of a context, and fail if one is not a peer. It is
    /// left out unless it has virtual memory, since OpenCL lists the same GPUs again without it.
    pub(super) fn gpus(&self, api: &UnifiedRuntime) -> Result<Vec<Vec<ur_device_handle_t>>> {
        let (adapter, kind, mut groups) = (self.handle.0, UR_DEVICE_TYPE_GPU, Vec::new());
        // SAFETY: each call writes a count, and at most that many handles.
        unsafe {
            for of in list(null_mut(), |n, out| call!(api, urPlatformGet(adapter, *n, out, n)))? {
                let gpus =
                    list(null_mut(), |n, out| call!(api, urDeviceGet(of, kind, *n, out, n)))?;
                if self.is_level_zero() {
                    groups.extend((!gpus.is_empty()).then_some(gpus));
                    continue;
                }
                for gpu in gpus {
                    groups.extend(has_virtual_memory(api, gpu)?.then(|| vec![gpu]));
                }
            }
        }
        Ok(groups)
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.backend {
            UR_BACKEND_LEVEL_ZERO => f.write_str("Level Zero adapter"),
            UR_BACKEND_OPENCL => f.write_str("OpenCL adapter"),
            UR_BACKEND_CUDA => f.write_str("CUDA adapter"),
            UR_BACKEND_HIP => f.write_str("HIP adapter"),
            UR_BACKEND_NATIVE_CPU => f.write_str("CPU adapter"),
            other => write!(f, "adapter {}", other.0),
        }
    }
}

/// # Safety
///
/// `gpu` is a device of the runtime.
pub(super) unsafe fn has_virtual_memory(
    api: &UnifiedRuntime,
    gpu: ur_device_handle_t,
) -> Result<bool> {
    // SAFETY: the caller's promise, and the value is a flag.
    unsafe { info!(api, urDeviceGetInfo(gpu, UR_DEVICE_INFO_VIRTUAL_MEMORY_SUPPORT), 0u8) }
        .map(|has| has != 0)
}

//! The only exported functions, through which the loader asks for all the others.

use level_zero_sys::*;
use stand_in_core::{Code, guard};

use crate::device::*;
use crate::event::*;
use crate::list::*;
use crate::memory::*;
use crate::plain::*;
use crate::queue::*;
use crate::slots;

/// Each line has the exported name, the order of the table's slots, the prefix that the slots'
/// names lack, and the functions that go into it. The loader answers for an empty slot.
macro_rules! tables {
    ($($getter:ident($order:expr, $prefix:literal): $($function:ident),*;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $getter(version: ze_api_version_t, table: *mut *const ()) -> Code {
            let functions = [$((stringify!($function), $function as *const ())),*];
            // SAFETY: the loader passes the table of this name, for that version.
            unsafe { fill(version, table, $order, $prefix, &functions) }
        }
    )*};
}

/// # Safety
///
/// `table` has the slots of `order` that `version` has.
unsafe fn fill(
    version: ze_api_version_t,
    table: *mut *const (),
    order: &[&str],
    prefix: &str,
    functions: &[(&str, *const ())],
) -> Code {
    guard(ZE_RESULT_ERROR_UNKNOWN.0, || {
        crate::code::require(version.0 >= API_VERSION.0, ZE_RESULT_ERROR_UNSUPPORTED_VERSION)?;
        for &(name, function) in functions {
            let slot = order.iter().position(|&slot| Some(slot) == name.strip_prefix(prefix));
            // SAFETY: none of the functions is newer than the version that was checked above.
            unsafe { table.add(slot.ok_or(ZE_RESULT_ERROR_UNKNOWN.0)?).write(function) };
        }
        Ok(())
    })
}

tables! {
    zeGetGlobalProcAddrTable(slots::GLOBAL, "ze"): zeInit, zeInitDrivers;
    zeGetDriverProcAddrTable(slots::DRIVER, "zeDriver"):
        zeDriverGet, zeDriverGetApiVersion, zeDriverGetProperties, zeDriverGetExtensionProperties,
        zeDriverGetExtensionFunctionAddress;
    zeGetDeviceProcAddrTable(slots::DEVICE, "zeDevice"):
        zeDeviceGet, zeDeviceGetSubDevices, zeDeviceGetRootDevice, zeDeviceGetProperties,
        zeDeviceGetComputeProperties, zeDeviceGetModuleProperties, zeDeviceGetMemoryProperties,
        zeDeviceGetMemoryAccessProperties, zeDeviceGetCommandQueueGroupProperties,
        zeDeviceGetP2PProperties, zeDeviceCanAccessPeer, zeDeviceGetGlobalTimestamps;
    zeGetContextProcAddrTable(slots::CONTEXT, "zeContext"):
        zeContextCreate, zeContextDestroy, zeContextMakeMemoryResident, zeContextEvictMemory;
    zeGetCommandQueueProcAddrTable(slots::COMMAND_QUEUE, "zeCommandQueue"):
        zeCommandQueueCreate, zeCommandQueueDestroy, zeCommandQueueExecuteCommandLists,
        zeCommandQueueSynchronize;
    zeGetCommandListProcAddrTable(slots::COMMAND_LIST, "zeCommandList"):
        zeCommandListCreate, zeCommandListCreateImmediate, zeCommandListDestroy, zeCommandListClose,
        zeCommandListReset, zeCommandListIsImmediate, zeCommandListHostSynchronize,
        zeCommandListAppendBarrier, zeCommandListAppendMemoryCopy, zeCommandListAppendSignalEvent,
        zeCommandListAppendWaitOnEvents;
    zeGetFenceProcAddrTable(slots::FENCE, "zeFence"):
        zeFenceCreate, zeFenceDestroy, zeFenceHostSynchronize, zeFenceQueryStatus, zeFenceReset;
    zeGetEventPoolProcAddrTable(slots::EVENT_POOL, "zeEventPool"):
        zeEventPoolCreate, zeEventPoolDestroy;
    zeGetEventProcAddrTable(slots::EVENT, "zeEvent"):
        zeEventCreate, zeEventDestroy, zeEventHostSignal, zeEventHostSynchronize,
        zeEventQueryStatus, zeEventHostReset;
    zeGetMemProcAddrTable(slots::MEM, "zeMem"):
        zeMemAllocShared, zeMemAllocDevice, zeMemAllocHost, zeMemFree, zeMemFreeExt,
        zeMemGetAllocProperties, zeMemGetAddressRange;
    zeGetPhysicalMemProcAddrTable(slots::PHYSICAL_MEM, "zePhysicalMem"):
        zePhysicalMemCreate, zePhysicalMemDestroy, zePhysicalMemGetProperties;
    zeGetVirtualMemProcAddrTable(slots::VIRTUAL_MEM, "zeVirtualMem"):
        zeVirtualMemReserve, zeVirtualMemFree, zeVirtualMemQueryPageSize, zeVirtualMemMap,
        zeVirtualMemUnmap, zeVirtualMemSetAccessAttribute, zeVirtualMemGetAccessAttribute;
    // The loader refuses a driver that lacks these.
    zeGetImageProcAddrTable(&[], ""): ;
    zeGetKernelProcAddrTable(&[], ""): ;
    zeGetModuleProcAddrTable(&[], ""): ;
    zeGetModuleBuildLogProcAddrTable(&[], ""): ;
    zeGetSamplerProcAddrTable(&[], ""): ;
}

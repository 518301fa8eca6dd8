//! The runtime's access calls, and the trial that says whether a device's can be relied on.

use pageloom_hal::ErrorKind::{DeviceLost, OutOfMemory};
use pageloom_hal::{Access, Address, MemoryHandle, MemoryOptions, Result};
use unified_runtime_sys::*;

use super::devices::SyclRuntime;
use super::info::info;
use crate::call::call;
use crate::intel::{AccessCalls, Runtime};

const READ_WRITE: u32 = UR_VIRTUAL_MEM_ACCESS_FLAG_READ_WRITE.0;
const READ_ONLY: u32 = UR_VIRTUAL_MEM_ACCESS_FLAG_READ_ONLY.0;

/// No access is no flag, as in SYCL's own library. A map with none is one call to the driver.
fn flags(access: Access) -> u32 {
    match access {
        Access::None => 0,
        Access::Read => READ_ONLY,
        Access::ReadWrite => READ_WRITE,
    }
}

impl SyclRuntime {
    /// # Safety
    ///
    /// The range is vacant, and `memory` is a live handle of that size.
    pub(super) unsafe fn map_with(
        &self,
        device: u32,
        at: Address,
        size: usize,
        memory: MemoryHandle,
        access: Access,
    ) -> Result<()> {
        let (context, flags) = (self.context(device)?, flags(access));
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.api, urVirtualMemMap(context, at.0 as _, size, memory.0 as _, 0, flags))
        }
    }

    /// Whether the device keeps access for each mapping. A trial that could not be made, such as
    /// on a full device, is an error, and the next call makes it again.
    pub(super) fn keeps_access(&self, device: u32) -> Result<bool> {
        let gpu = self.gpu(device);
        // Intel's driver would hide the damage that the trial does: see `AccessTable`.
        if gpu.adapter.is_level_zero() {
            return Ok(false);
        }
        if let Some(&known) = gpu.keeps_access.get() {
            return Ok(known);
        }
        let found = match self.try_access(device) {
            Err(error) if matches!(error.kind(), OutOfMemory | DeviceLost) => return Err(error),
            found => found.unwrap_or(false),
        };
        Ok(*gpu.keeps_access.get_or_init(|| found))
    }

    /// Maps two pages side by side, and sees whether each reports the access that it was given.
    fn try_access(&self, device: u32) -> Result<bool> {
        let page = self.page_size(device, 1)?;
        let start = self.reserve(device, 2 * page)?;
        let (first, second) = (start, start + page);
        // SAFETY: the reservation is this call's own, has room for both pages, and sees no work.
        unsafe {
            let found = self.with_page(device, first, page, || {
                self.with_page(device, second, page, || {
                    for access in [Access::ReadWrite, Access::Read, Access::None] {
                        self.set(device, first, page, access)?;
                        let found = (self.get(device, first)?, self.get(device, second)?);
                        if found != (access, Access::None) {
                            return Ok(false);
                        }
                    }
                    Ok(true)
                })
            });
            self.free(device, start, 2 * page).and(found)
        }
    }

    /// Runs `trial` while a new page with no access stands at `at`.
    ///
    /// # Safety
    ///
    /// The range is reserved and vacant, and `trial` queues no work on it.
    unsafe fn with_page(
        &self,
        device: u32,
        at: Address,
        page: usize,
        trial: impl FnOnce() -> Result<bool>,
    ) -> Result<bool> {
        let memory = self.create(device, page, MemoryOptions::default())?;
        // SAFETY: the caller's promise. The memory is released only if it is not mapped.
        unsafe {
            let mapped = self.map_with(device, at, page, memory, Access::None);
            let is_mapped = mapped.is_ok();
            let found = mapped.and_then(|()| trial());
            if is_mapped {
                self.unmap(device, at, page)?;
            }
            self.release(device, memory).and(found)
        }
    }
}

// SAFETY: each method is the runtime's own call, in a context that has no other device.
unsafe impl AccessCalls for SyclRuntime {
    unsafe fn set(&self, device: u32, at: Address, size: usize, access: Access) -> Result<()> {
        let context = self.context(device)?;
        // SAFETY: the caller passes one whole mapping that no work touches.
        unsafe { call!(self.api, urVirtualMemSetAccess(context, at.0 as _, size, flags(access))) }
    }

    unsafe fn get(&self, device: u32, at: Address) -> Result<Access> {
        let (context, page) = (self.context(device)?, self.page_size(device, 1)?);
        let mode = UR_VIRTUAL_MEM_INFO_ACCESS_MODE;
        // SAFETY: the caller passes a mapping, which has at least one page. The value is flags.
        let found =
            unsafe { info!(self.api, urVirtualMemGetInfo(context, at.0 as _, page, mode), 0u32) }?;
        let has = |access: &Access| found & flags(*access) != 0;
        Ok([Access::ReadWrite, Access::Read].into_iter().find(has).unwrap_or(Access::None))
    }
}

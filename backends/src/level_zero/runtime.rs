//! Level Zero's calls for memory, command lists and events.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr::{from_mut, from_ref, null, null_mut};

use level_zero_sys::*;
use pageloom_hal::{
    Address, DeviceInfo, Error, ErrorKind, Location, MemoryHandle, MemoryKind, MemoryOptions,
    Result, StreamHandle,
};

use super::devices::LevelZeroRuntime;
use crate::call::{call, made};
use crate::intel::{Driver, EventHandle, Runtime, is_ready, lock};

const DESCRIPTOR: u32 = ZE_EXTERNAL_MEMORY_TYPE_FLAG_OPAQUE_FD.0;

fn not_duplicated(error: io::Error) -> Error {
    Error::new(ErrorKind::Other, format!("cannot duplicate the memory's descriptor: {error}"))
}

impl LevelZeroRuntime {
    /// # Safety
    ///
    /// `extension` is null, or points to a structure that extends the description of memory.
    unsafe fn create_with(
        &self,
        device: u32,
        size: usize,
        flags: ze_physical_mem_flags_t,
        extension: *const c_void,
    ) -> Result<MemoryHandle> {
        let (context, stype) = (self.context(device)?, ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC);
        let mut description = ze_physical_mem_desc_t { stype, pNext: extension, flags, size };
        // SAFETY: the driver reads the description and its extension, and writes one handle.
        let memory = made(|out| unsafe {
            call!(
                self.api,
                zePhysicalMemCreate(context, self.device(device), &mut description, out)
            )
        });
        Ok(MemoryHandle(memory? as u64))
    }
}

// SAFETY: each method is the driver's call of that meaning, in the device's context.
unsafe impl Runtime for LevelZeroRuntime {
    const NAME: &'static str = "level-zero";

    fn device_count(&self) -> u32 {
        self.devices.len() as u32
    }

    fn open(&self, device: u32) -> Result<DeviceInfo> {
        self.context(device).and_then(|_| self.describe(device))
    }

    fn intels_driver(&self, device: u32) -> Result<Option<Driver>> {
        self.handles(device).map(Some)
    }

    fn share_context(&self, device: u32, other: u32) -> bool {
        std::ptr::eq(self.driver(device), self.driver(other))
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        if self.roots[device as usize] != self.roots[peer as usize] {
            return Ok(false);
        }
        let (owner, accessor, mut can) = (self.device(device), self.device(peer), 0);
        // SAFETY: the driver writes one flag. It takes the accessing device first.
        unsafe { call!(self.api, zeDeviceCanAccessPeer(accessor, owner, &mut can)) }?;
        Ok(can != 0)
    }

    unsafe fn close(&mut self) {
        for driver in &self.drivers {
            // SAFETY: no work is queued, and no call follows.
            unsafe { std::mem::take(&mut *lock(&driver.events)).destroy(self.api) };
        }
    }

    fn page_size(&self, device: u32, size: usize) -> Result<usize> {
        let (context, handle, mut page) = (self.context(device)?, self.device(device), 0);
        // SAFETY: the driver writes one size.
        unsafe { call!(self.api, zeVirtualMemQueryPageSize(context, handle, size, &mut page)) }?;
        Ok(page)
    }

    fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        let context = self.context(device)?;
        // SAFETY: the driver chooses the addresses, and writes the first.
        made(|out| unsafe { call!(self.api, zeVirtualMemReserve(context, null(), size, out)) })
            .map(|start| Address(start as u64))
    }

    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes one whole, empty reservation.
        unsafe { call!(self.api, zeVirtualMemFree(self.context(device)?, address.0 as _, size)) }
    }

    fn create(&self, device: u32, size: usize, options: MemoryOptions) -> Result<MemoryHandle> {
        let stype = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC;
        let export = ze_external_memory_export_desc_t { stype, pNext: null(), flags: DESCRIPTOR };
        let extension = if options.exportable { from_ref(&export).cast() } else { null() };
        // No flag means the device, also to drivers that are older than the flags.
        let on_host = options.location == Location::Host;
        let flags = if on_host { ZE_PHYSICAL_MEM_FLAG_ALLOCATE_ON_HOST.0 } else { 0 };
        // SAFETY: the extension is null, or `export`.
        unsafe { self.create_with(device, size, flags, extension) }
    }

    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        // Locked throughout: as soon as the memory is gone, another thread can get its handle.
        let (context, mut exported) = (self.context(device)?, lock(&self.exported));
        // SAFETY: the caller passes a live handle that is mapped nowhere.
        unsafe { call!(self.api, zePhysicalMemDestroy(context, memory.0 as _)) }?;
        exported.remove(&memory);
        Ok(())
    }

    unsafe fn map(
        &self,
        device: u32,
        at: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        let (context, access) = (self.context(device)?, ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE);
        // SAFETY: the caller passes a vacant range, and a live handle of that size.
        unsafe {
            call!(self.api, zeVirtualMemMap(context, at.0 as _, size, memory.0 as _, 0, access))
        }
    }

    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes a vacant range, or one whole mapping that no work touches.
        unsafe { call!(self.api, zeVirtualMemUnmap(self.context(device)?, address.0 as _, size)) }
    }

    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        let (context, mut exported) = (self.context(device)?, lock(&self.exported));
        let first = match exported.entry(memory) {
            Entry::Occupied(first) => first.into_mut(),
            Entry::Vacant(place) => {
                let stype = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD;
                let mut export = ze_external_memory_export_fd_t {
                    stype,
                    pNext: null(),
                    flags: DESCRIPTOR,
                    fd: -1,
                };
                let mut properties = ze_physical_mem_properties_t {
                    stype: ZE_STRUCTURE_TYPE_PHYSICAL_MEM_PROPERTIES,
                    pNext: from_mut(&mut export).cast(),
                    ..Default::default()
                };
                // SAFETY: the caller passes a live handle, and the driver fills both structures.
                unsafe {
                    call!(
                        self.api,
                        zePhysicalMemGetProperties(context, memory.0 as _, &mut properties)
                    )
                }?;
                if export.fd < 0 {
                    return Err(Error::new(
                        ErrorKind::Unsupported,
                        "the driver gave no descriptor",
                    ));
                }
                // SAFETY: this is the first export, so the descriptor is new, and ours to close.
                place.insert(unsafe { OwnedFd::from_raw_fd(export.fd) })
            }
        };
        first.try_clone().map_err(not_duplicated)
    }

    unsafe fn import(
        &self,
        device: u32,
        from: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle> {
        let own = from.try_clone_to_owned().map_err(not_duplicated)?;
        let (stype, fd) = (ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD, own.as_raw_fd());
        let import = ze_external_memory_import_fd_t { stype, pNext: null(), flags: DESCRIPTOR, fd };
        // SAFETY: the extension is `import`.
        let memory = unsafe { self.create_with(device, size, 0, from_ref(&import).cast()) }?;
        // The driver keeps the number, and closes it when the memory is destroyed.
        let _ = own.into_raw_fd();
        Ok(memory)
    }

    fn allocate(&self, device: u32, kind: MemoryKind, size: usize, align: u32) -> Result<Address> {
        let (api, context, device) = (self.api, self.context(device)?, self.device(device));
        let (stype, align) = (ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC, align as usize);
        let own = &ze_device_mem_alloc_desc_t { stype, ..Default::default() };
        let stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC;
        let host = &ze_host_mem_alloc_desc_t { stype, ..Default::default() };
        // SAFETY: the driver reads the descriptions, and writes one address.
        let start = made(|out| unsafe {
            match kind {
                MemoryKind::Device => {
                    call!(api, zeMemAllocDevice(context, own, size, align, device, out))
                }
                MemoryKind::Host => call!(api, zeMemAllocHost(context, host, size, align, out)),
                MemoryKind::Shared => {
                    call!(api, zeMemAllocShared(context, own, host, size, align, device, out))
                }
                _ => Err(Error::new(ErrorKind::Unsupported, format!("Level Zero has no {kind}"))),
            }
        });
        Ok(Address(start?.expose_provenance() as u64))
    }

    unsafe fn deallocate(&self, device: u32, address: Address) -> Result<()> {
        // SAFETY: the caller passes a live allocation that no work touches.
        unsafe { call!(self.api, zeMemFree(self.context(device)?, address.0 as _)) }
    }

    fn create_queue(&self, device: u32) -> Result<StreamHandle> {
        let (context, handle) = (self.context(device)?, self.device(device));
        let description = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal: self.compute_ordinal(device)?,
            flags: ZE_COMMAND_QUEUE_FLAG_IN_ORDER.0,
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..Default::default()
        };
        // SAFETY: the driver reads the description, and writes one handle.
        let list = made(|out| unsafe {
            call!(self.api, zeCommandListCreateImmediate(context, handle, &description, out))
        });
        Ok(StreamHandle(list? as u64))
    }

    unsafe fn is_idle(&self, queue: StreamHandle) -> Result<bool> {
        // SAFETY: the caller passes a live list. With no time to wait, the call only asks.
        unsafe { call!(self.api, zeCommandListHostSynchronize(queue.0 as _, 0), is_ready) }
    }

    unsafe fn destroy_queue(&self, queue: StreamHandle) -> Result<()> {
        // SAFETY: the caller passes an idle list.
        unsafe { call!(self.api, zeCommandListDestroy(queue.0 as _)) }
    }

    unsafe fn copy(
        &self,
        queue: StreamHandle,
        to: *mut c_void,
        from: *const c_void,
        len: usize,
    ) -> Result<()> {
        let (list, signal, waits) = (queue.0 as _, null_mut(), null_mut());
        // SAFETY: the caller answers for the list and both ranges.
        unsafe {
            call!(self.api, zeCommandListAppendMemoryCopy(list, to, from, len, signal, 0, waits))
        }
    }

    unsafe fn barrier(
        &self,
        device: u32,
        queue: StreamHandle,
        after: Option<EventHandle>,
    ) -> Result<EventHandle> {
        let (pools, mut after) = (&self.driver(device).events, after.map(|event| event.0 as _));
        let (count, waits) = after.as_mut().map_or((0, null_mut()), |event| (1, from_mut(event)));
        // SAFETY: the pools are this context's. The caller answers for the list and for `after`.
        // A barrier with waits is ordered behind earlier work only because the list is in order.
        unsafe {
            let event = lock(pools).take(self.api, self.context(device)?)?;
            call!(self.api, zeCommandListAppendBarrier(queue.0 as _, event, count, waits))
                .inspect_err(|_| lock(pools).give_back(event))?;
            Ok(EventHandle(event as u64))
        }
    }

    unsafe fn is_signalled(&self, _device: u32, event: EventHandle, wait: bool) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        unsafe {
            match wait {
                true => {
                    call!(self.api, zeEventHostSynchronize(event.0 as _, u64::MAX)).map(|()| true)
                }
                false => call!(self.api, zeEventQueryStatus(event.0 as _), is_ready),
            }
        }
    }

    unsafe fn recycle(&self, device: u32, event: EventHandle) -> Result<()> {
        // SAFETY: the caller passes an event that nothing will signal or wait for.
        unsafe { call!(self.api, zeEventHostReset(event.0 as _)) }?;
        lock(&self.driver(device).events).give_back(event.0 as _);
        Ok(())
    }
}

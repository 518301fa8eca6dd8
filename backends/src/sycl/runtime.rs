//! Unified Runtime's calls for memory, queues and events.

use std::ffi::{c_char, c_void};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{from_ref, null, null_mut};
use std::sync::PoisonError;

use pageloom_hal::{
    Access, Address, Capabilities, DeviceInfo, Error, ErrorKind, MemoryHandle, MemoryKind,
    MemoryOptions, Result, StreamHandle,
};
use unified_runtime_sys::*;

use super::adapter::has_virtual_memory;
use super::devices::SyclRuntime;
use super::info::info;
use crate::call::{call, made, text};
use crate::intel::{AccessCalls, Driver, EventHandle, Runtime, level_zero};

fn no_descriptors() -> Error {
    Error::new(ErrorKind::Unsupported, "the SYCL runtime cannot share memory as a descriptor")
}

// SAFETY: each method is the runtime's call of that meaning, in the device's context.
unsafe impl Runtime for SyclRuntime {
    const NAME: &'static str = "sycl";

    fn device_count(&self) -> u32 {
        self.gpus.len() as u32
    }

    fn open(&self, device: u32) -> Result<DeviceInfo> {
        self.context(device)?;
        let (api, gpu, adapter) = (self.api, self.device(device), self.gpu(device).adapter);
        // SAFETY: each value has the type that the header gives for it.
        let (name, total, is_integrated, virtual_memory) = unsafe {
            (
                info!(api, urDeviceGetInfo(gpu, UR_DEVICE_INFO_NAME), [0 as c_char; 512])?,
                info!(api, urDeviceGetInfo(gpu, UR_DEVICE_INFO_GLOBAL_MEM_SIZE), 0u64)?,
                info!(api, urDeviceGetInfo(gpu, UR_DEVICE_INFO_HOST_UNIFIED_MEMORY), 0u8)? != 0,
                has_virtual_memory(api, gpu)?,
            )
        };
        let (mut name, mut claims) = (text(&name), Capabilities::default());
        claims.virtual_memory = virtual_memory;
        if !adapter.is_level_zero() {
            name += &format!(", {adapter}");
            // The runtime cannot be asked, so the probe in `Device::open` decides.
            claims.aliasing = true;
            // No trial can show a fault and leave the context usable. Only CUDA's is known to fault.
            claims.enforced_read_only =
                adapter.is_cuda() && self.keeps_access(device).is_ok_and(|keeps| keeps);
        }
        Ok(DeviceInfo::new(name, total as usize, claims).integrated(is_integrated))
    }

    fn intels_driver(&self, device: u32) -> Result<Option<Driver>> {
        if !self.gpu(device).adapter.is_level_zero() {
            return Ok(None);
        }
        let (api, gpu, mut native) = (self.api, self.device(device), [0; 3]);
        // SAFETY: the platform is a handle, and each other call writes one native handle.
        unsafe {
            let platform = info!(
                api,
                urDeviceGetInfo(gpu, UR_DEVICE_INFO_PLATFORM),
                null_mut::<ur_platform_handle_t_>()
            )?;
            call!(api, urPlatformGetNativeHandle(platform, &mut native[0]))?;
            call!(api, urContextGetNativeHandle(self.context(device)?, &mut native[1]))?;
            call!(api, urDeviceGetNativeHandle(gpu, &mut native[2]))?;
        }
        let [handle, context, device] = native;
        Ok(Some(Driver {
            api: level_zero()?,
            handle: handle as _,
            context: context as _,
            device: device as _,
        }))
    }

    fn driver_version(&self, device: u32) -> Option<String> {
        let (api, gpu, adapter) = (self.api, self.device(device), self.gpu(device).adapter);
        // SAFETY: the value is text.
        let version = unsafe {
            info!(api, urDeviceGetInfo(gpu, UR_DEVICE_INFO_DRIVER_VERSION), [0 as c_char; 512])
        };
        Some(format!("{}, through the {adapter}", text(&version.ok()?)))
    }

    fn free_bytes(&self, device: u32) -> Option<usize> {
        // The CUDA and HIP adapters answer for the thread's current device, whichever is asked
        // about. Asking for its page size makes this one current.
        if !self.gpu(device).adapter.is_level_zero() {
            self.page_size(device, 1).ok()?;
        }
        let (api, device) = (self.api, self.device(device));
        // SAFETY: the value has 64 bits. The call fails if the driver has no management interface.
        let free =
            unsafe { info!(api, urDeviceGetInfo(device, UR_DEVICE_INFO_GLOBAL_MEM_FREE), 0u64) };
        free.ok().map(|free| free as usize)
    }

    fn share_context(&self, device: u32, other: u32) -> bool {
        self.gpu(device).context == self.gpu(other).context
    }

    /// The runtime lists no sub-devices, so any two of its devices count as two GPUs.
    fn can_access_peer(&self, _device: u32, _peer: u32) -> Result<bool> {
        Ok(false)
    }

    unsafe fn close(&mut self) {
        if let Ok(wrapper) = self.context(0) {
            // SAFETY: no call follows. The wrapper does not own the application's context.
            let _ = unsafe { call!(self.api, urContextRelease(wrapper)) };
        }
    }

    fn page_size(&self, device: u32, size: usize) -> Result<usize> {
        let (context, device) = (self.context(device)?, self.device(device));
        let minimum = UR_VIRTUAL_MEM_GRANULARITY_INFO_MINIMUM;
        // SAFETY: the value is a size.
        unsafe {
            info!(self.api, urVirtualMemGranularityGetInfo(context, device, size, minimum), 0usize)
        }
    }

    fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        let context = self.context(device)?;
        // SAFETY: the driver chooses the addresses, and writes the first.
        made(|out| unsafe { call!(self.api, urVirtualMemReserve(context, null(), size, out)) })
            .map(|start| Address(start as u64))
    }

    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes one whole, empty reservation.
        unsafe { call!(self.api, urVirtualMemFree(self.context(device)?, address.0 as _, size)) }
    }

    /// No option applies: the device claims neither host pages nor export.
    fn create(&self, device: u32, size: usize, _: MemoryOptions) -> Result<MemoryHandle> {
        let (context, device) = (self.context(device)?, self.device(device));
        // SAFETY: the runtime writes one handle.
        made(|out| unsafe {
            call!(self.api, urPhysicalMemCreate(context, device, size, null(), out))
        })
        .map(|memory| MemoryHandle(memory as u64))
    }

    unsafe fn release(&self, _device: u32, memory: MemoryHandle) -> Result<()> {
        // SAFETY: the caller passes a live handle that is mapped nowhere.
        unsafe { call!(self.api, urPhysicalMemRelease(memory.0 as _)) }
    }

    unsafe fn map(
        &self,
        device: u32,
        at: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        let access = if self.keeps_access(device)? { Access::None } else { Access::ReadWrite };
        // SAFETY: the caller passes a vacant range, and a live handle of that size.
        unsafe { self.map_with(device, at, size, memory, access) }
    }

    fn access_calls(&self, device: u32) -> Result<Option<&dyn AccessCalls>> {
        Ok(self.keeps_access(device)?.then_some(self))
    }

    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        // SAFETY: the caller passes a vacant range, or one whole mapping that no work touches.
        unsafe { call!(self.api, urVirtualMemUnmap(self.context(device)?, address.0 as _, size)) }
    }

    unsafe fn export(&self, _device: u32, _memory: MemoryHandle) -> Result<OwnedFd> {
        Err(no_descriptors())
    }

    unsafe fn import(&self, _device: u32, _: BorrowedFd<'_>, _size: usize) -> Result<MemoryHandle> {
        Err(no_descriptors())
    }

    fn allocate(&self, device: u32, kind: MemoryKind, size: usize, align: u32) -> Result<Address> {
        let (api, context, device) = (self.api, self.context(device)?, self.device(device));
        let how = &ur_usm_desc_t { stype: UR_STRUCTURE_TYPE_USM_DESC, align, ..Default::default() };
        let pool = null_mut();
        // SAFETY: the runtime reads the description, and writes one address.
        let start = made(|out| unsafe {
            match kind {
                MemoryKind::Host => call!(api, urUSMHostAlloc(context, how, pool, size, out)),
                MemoryKind::Device => {
                    call!(api, urUSMDeviceAlloc(context, device, how, pool, size, out))
                }
                MemoryKind::Shared => {
                    call!(api, urUSMSharedAlloc(context, device, how, pool, size, out))
                }
                _ => Err(Error::new(ErrorKind::Unsupported, format!("SYCL has no {kind}"))),
            }
        });
        Ok(Address(start?.expose_provenance() as u64))
    }

    unsafe fn deallocate(&self, device: u32, address: Address) -> Result<()> {
        // SAFETY: the caller passes a live allocation that no work touches.
        unsafe { call!(self.api, urUSMFree(self.context(device)?, address.0 as _)) }
    }

    fn create_queue(&self, device: u32) -> Result<StreamHandle> {
        let properties = &self.queue_properties(device, true);
        let (context, device) = (self.context(device)?, self.device(device));
        // SAFETY: the runtime reads the properties, and writes one handle.
        made(|out| unsafe { call!(self.api, urQueueCreate(context, device, properties, out)) })
            .map(|queue| StreamHandle(queue as u64))
    }

    unsafe fn is_idle(&self, queue: StreamHandle) -> Result<bool> {
        // SAFETY: the caller passes a live queue, and the value is a flag.
        unsafe { info!(self.api, urQueueGetInfo(queue.0 as _, UR_QUEUE_INFO_EMPTY), 0u8) }
            .map(|empty| empty != 0)
    }

    unsafe fn destroy_queue(&self, queue: StreamHandle) -> Result<()> {
        // SAFETY: the caller passes a queue that it holds the one reference to. A failed release
        // has given that reference up too, so it must not be tried again.
        let _ = unsafe { call!(self.api, urQueueRelease(queue.0 as _)) };
        Ok(())
    }

    unsafe fn copy(
        &self,
        queue: StreamHandle,
        to: *mut c_void,
        from: *const c_void,
        len: usize,
    ) -> Result<()> {
        let (queue, blocking) = (queue.0 as _, false);
        let _may_reuse = self.event_reuse.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller answers for the queue and both ranges.
        unsafe {
            call!(
                self.api,
                urEnqueueUSMMemcpy(queue, blocking, to, from, len, 0, null(), null_mut())
            )?;
            call!(self.api, urQueueFlush(queue))
        }
    }

    unsafe fn barrier(
        &self,
        _device: u32,
        queue: StreamHandle,
        after: Option<EventHandle>,
    ) -> Result<EventHandle> {
        let (queue, after) = (queue.0 as _, after.map(|event| event.0 as ur_event_handle_t));
        let (count, waits) = after.as_ref().map_or((0, null()), |event| (1, from_ref(event)));
        let _may_reuse = self.event_reuse.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller answers for the queue and for `after`. The runtime writes one handle.
        unsafe {
            let event = made(|out| {
                call!(self.api, urEnqueueEventsWaitWithBarrier(queue, count, waits, out))
            })?;
            // A wrapper of a command queue batches its work, and the application's would overtake it.
            call!(self.api, urQueueFlush(queue)).map(|()| EventHandle(event as u64))
        }
    }

    unsafe fn is_signalled(&self, device: u32, event: EventHandle, wait: bool) -> Result<bool> {
        let (api, event, question) =
            (self.api, event.0 as _, UR_EVENT_INFO_COMMAND_EXECUTION_STATUS);
        // SAFETY: the caller passes a live event, and the value is a status.
        unsafe {
            if !wait {
                let status = info!(api, urEventGetInfo(event, question), UR_EVENT_STATUS_QUEUED)?;
                // The second Level Zero adapter calls an event complete when the driver's query
                // fails. Only a wait reports that failure.
                if status != UR_EVENT_STATUS_COMPLETE || !self.gpu(device).adapter.is_level_zero() {
                    return Ok(status == UR_EVENT_STATUS_COMPLETE);
                }
            }
            call!(api, urEventWait(1, &event)).map(|()| true)
        }
    }

    unsafe fn recycle(&self, device: u32, event: EventHandle) -> Result<()> {
        // The first Level Zero adapter of 2025.3 releases a finished barrier's event twice. If a
        // later command still lists the event, its end then marks whatever has reused it as
        // complete. So the event stays until ours is its only reference, and none is reused between
        // the two releases.
        let (api, event, count) = (self.api, event.0 as _, UR_EVENT_INFO_REFERENCE_COUNT);
        let lock = || self.event_reuse.write().unwrap_or_else(PoisonError::into_inner);
        let alone = self.gpu(device).adapter.is_level_zero_v1().then(lock);
        // SAFETY: the caller passes a live event, and the value has 32 bits.
        if alone.is_some() && unsafe { info!(api, urEventGetInfo(event, count), 0u32) }? > 1 {
            return Err(Error::new(ErrorKind::Other, "a later command still lists the event"));
        }
        // SAFETY: the caller passes an event that nothing will signal or wait for. As with a
        // queue, a release is never tried twice.
        let _ = unsafe { call!(api, urEventRelease(event)) };
        Ok(())
    }
}

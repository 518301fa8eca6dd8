//! The bare calls that each of the two runtimes supplies.

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};

use pageloom_hal::{
    Access, Address, DeviceInfo, MemoryHandle, MemoryKind, MemoryOptions, Result, StreamHandle,
};

use super::Driver;

/// The runtime's handle of an event, which is signalled once.
#[derive(Clone, Copy)]
pub struct EventHandle(pub(crate) u64);

/// What a mapping's own device may do with it. The methods have the conditions of the HAL's
/// `set_access` and `get_access`.
///
/// # Safety
///
/// Each method is the driver's own call, and acts on the one mapping.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait AccessCalls {
    unsafe fn set(&self, device: u32, at: Address, size: usize, access: Access) -> Result<()>;
    unsafe fn get(&self, device: u32, at: Address) -> Result<Access>;
}

/// Level Zero, or Unified Runtime over any driver. Every `device` is less than `device_count`.
///
/// An `unsafe` method has the conditions of the HAL's method of that name, unless it states its
/// own. Besides, a queue is never passed by two threads at once.
///
/// # Safety
///
/// Each method is the driver's own call: none does less, or touches more.
#[allow(clippy::missing_safety_doc)]
pub unsafe trait Runtime: Send + Sync + 'static {
    const NAME: &'static str;

    fn device_count(&self) -> u32;
    fn open(&self, device: u32) -> Result<DeviceInfo>;
    /// Intel's driver under `device`. It is `None` for another vendor's GPU.
    fn intels_driver(&self, device: u32) -> Result<Option<Driver>>;
    /// The runtime's own answer, where Intel's driver gives none.
    fn free_bytes(&self, _device: u32) -> Option<usize> {
        None
    }
    /// The version of another vendor's driver.
    fn driver_version(&self, _device: u32) -> Option<String> {
        None
    }
    /// Whether the two can use each other's events and addresses at all.
    fn share_context(&self, device: u32, other: u32) -> bool;
    /// Never true of two GPUs. Intel's driver imports a mapping for another GPU once, and keeps that
    /// import under the mapping's address after an unmap. So the peer would go on reading and
    /// writing a page that has moved, and is another block's by then.
    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool>;
    /// Gives back what the runtime still holds. It is the last call, and no work is queued.
    unsafe fn close(&mut self);

    fn page_size(&self, device: u32, size: usize) -> Result<usize>;
    /// The result may be misaligned.
    fn reserve(&self, device: u32, size: usize) -> Result<Address>;
    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()>;
    fn create(&self, device: u32, size: usize, options: MemoryOptions) -> Result<MemoryHandle>;
    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()>;
    /// On a device with [`access_calls`](Self::access_calls), it maps with no access. On any other
    /// it maps for reading and writing, and after a failure the driver may still list the mapping.
    unsafe fn map(&self, device: u32, at: Address, size: usize, memory: MemoryHandle)
    -> Result<()>;
    /// The driver's access calls, if it keeps access for each mapping. The answer never changes,
    /// and a device that has them has no peers.
    fn access_calls(&self, _device: u32) -> Result<Option<&dyn AccessCalls>> {
        Ok(None)
    }
    /// The range may also be vacant.
    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()>;
    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd>;
    unsafe fn import(&self, device: u32, from: BorrowedFd<'_>, size: usize)
    -> Result<MemoryHandle>;
    fn allocate(&self, device: u32, kind: MemoryKind, size: usize, align: u32) -> Result<Address>;
    unsafe fn deallocate(&self, device: u32, address: Address) -> Result<()>;

    /// Creates a queue that runs its work in order.
    fn create_queue(&self, device: u32) -> Result<StreamHandle>;
    /// Whether the work on a live queue has finished. It does not block.
    unsafe fn is_idle(&self, queue: StreamHandle) -> Result<bool>;
    /// Destroys a queue that is idle.
    unsafe fn destroy_queue(&self, queue: StreamHandle) -> Result<()>;
    /// Queues a copy. Either side may be the host's.
    unsafe fn copy(
        &self,
        queue: StreamHandle,
        to: *mut c_void,
        from: *const c_void,
        len: usize,
    ) -> Result<()>;
    /// Queues a barrier behind the queue's work and behind `after`, a live event of the same
    /// context. The barrier signals the event that this returns.
    unsafe fn barrier(
        &self,
        device: u32,
        queue: StreamHandle,
        after: Option<EventHandle>,
    ) -> Result<EventHandle>;
    /// Whether a live event was signalled. With `wait`, it blocks until it is.
    unsafe fn is_signalled(&self, device: u32, event: EventHandle, wait: bool) -> Result<bool>;
    /// Takes back an event that was signalled, and that no queue or thread waits for. After an
    /// error the event is still live, and is offered again later.
    unsafe fn recycle(&self, device: u32, event: EventHandle) -> Result<()>;
}

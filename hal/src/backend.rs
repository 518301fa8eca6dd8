//! The traits that a driver implements.
//!
//! No method has a default body: an enum that dispatches these traits would run the default, and
//! silently skip the backend's own.

use std::os::fd::{BorrowedFd, OwnedFd};

use crate::{
    Access, Address, BackendId, DeviceInfo, FenceHandle, Granularity, MemoryHandle, MemoryKind,
    MemoryOptions, Result, Rows, StreamHandle, StreamInfo,
};

/// A driver and its devices, which are numbered from zero.
///
/// These rules hold for every method of every backend trait:
///
/// - It can be called from any thread, and leaves that thread's driver state as it was.
/// - If it fails, nothing has changed.
/// - It opens no device but those that it is given.
///
/// # Safety
///
/// Safe code relies on what the methods of this trait and its subtraits promise.
pub unsafe trait Backend: Send + Sync + 'static {
    /// The name that `PAGELOOM_BACKEND` knows it by.
    fn name(&self) -> &'static str;

    /// Its identity. A clone, or a wrapper, has the id of the original.
    fn id(&self) -> BackendId;

    /// How many devices it has.
    fn device_count(&self) -> u32;

    /// Makes `device` ready for use, if it is not yet, and describes it.
    fn open(&self, device: u32) -> Result<DeviceInfo>;

    /// How much of the device's memory no process holds, if the driver can tell.
    fn free_bytes(&self, device: u32) -> Result<Option<usize>>;

    /// Whether `peer` can be given access to the memory of `device`.
    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool>;
}

/// Addresses, physical memory, and the mappings between them.
///
/// A size is *whole* when it is a positive multiple of the minimum granularity for that size.
/// `device` is always the device that the reservation or the memory was made for. None of these
/// calls waits for queued work.
///
/// # Safety
///
/// Reservations never overlap each other or other memory of the process, physical memory is
/// shared with nothing but its imports, and a mapping with access reaches exactly its physical memory.
pub unsafe trait VirtualMemoryBackend: Backend {
    /// The granularity of physical memory, or a reservation, of `size` bytes.
    fn granularity(&self, device: u32, size: usize) -> Result<Granularity>;

    /// Reserves `size` bytes of addresses, aligned to the recommended granularity for `size`.
    ///
    /// # Safety
    ///
    /// `size` is whole.
    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address>;

    /// Frees a reservation.
    ///
    /// # Safety
    ///
    /// The range is exactly one earlier `reserve`, and has no mapping in it.
    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()>;

    /// Creates physical memory, with unspecified contents. A driver may overcommit, and then
    /// report that it is out of memory from `map` or `set_access`.
    ///
    /// # Safety
    ///
    /// `size` is whole, and the device has the capabilities that `options` needs.
    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle>;

    /// Releases physical memory.
    ///
    /// # Safety
    ///
    /// `memory` came from `create` or `import`, was not released, and is mapped nowhere.
    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()>;

    /// Maps all of `memory` at `address`. Every device starts with [`Access::None`].
    ///
    /// # Safety
    ///
    /// - `memory` is alive, and `size` is its size.
    /// - The range lies in one reservation, overlaps no mapping, and starts at a multiple of the
    ///   minimum granularity for `size`.
    /// - `memory` is mapped nowhere else, unless the device has
    ///   [`aliasing`](crate::Capabilities::aliasing).
    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()>;

    /// Removes a mapping. Its addresses stay reserved, and its memory keeps its contents.
    ///
    /// # Safety
    ///
    /// The range is exactly one earlier `map`, and no queued work touches it.
    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()>;

    /// Sets what the device `accessor` may do with a mapping.
    ///
    /// # Safety
    ///
    /// - The range is exactly one earlier `map`.
    /// - `accessor` is `device`, or a peer that [can access](Backend::can_access_peer) it.
    /// - No queued work touches the range, unless a peer goes from `None` to the access that
    ///   `device` has, or back, and has no such work itself.
    unsafe fn set_access(
        &self,
        device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()>;

    /// What the device `accessor` may do with a mapping.
    ///
    /// # Safety
    ///
    /// `address` is the start of a mapping, and `accessor` is as for `set_access`.
    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access>;

    /// A new descriptor, close-on-exec, that keeps `memory` alive for another process to import.
    ///
    /// # Safety
    ///
    /// `memory` is alive, and was created [exportable](MemoryOptions::exportable).
    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd>;

    /// A handle of the memory behind `descriptor`, which may be closed afterwards.
    ///
    /// # Safety
    ///
    /// The device has [`export`](crate::Capabilities::export). `descriptor` came from `export` on
    /// this kind of backend and the same physical device, for memory of `size` bytes.
    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle>;
}

/// The driver's ordinary allocations, which need no virtual memory.
///
/// # Safety
///
/// An allocation overlaps no other memory of the process, and the device can read and write it.
/// So can the host, at the same address, unless it is [`MemoryKind::Device`].
pub unsafe trait PlainBackend: Backend {
    /// Allocates `size` bytes with unspecified contents, at a multiple of 256.
    ///
    /// # Safety
    ///
    /// `size` is from 1 to 2^46.
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address>;

    /// Frees an allocation. It may wait for the device's work, and may not.
    ///
    /// # Safety
    ///
    /// `address` is a live allocation of that device and kind, and no queued work touches it.
    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()>;
}

/// Streams, which run their work in order, and fences, which mark a point in a stream.
///
/// A handle is *valid* while it names a stream or fence of `device` that was not destroyed.
///
/// # Safety
///
/// A fence is reported as passed, and a wait for it ends, only when all work that was queued
/// before it was recorded has finished.
pub unsafe trait StreamBackend: Backend {
    /// Creates a stream that is ordered against no other.
    fn create_stream(&self, device: u32) -> Result<StreamHandle>;

    /// Destroys a stream. Its queued work still runs, and its fences still pass.
    ///
    /// # Safety
    ///
    /// `stream` is valid, and came from `create_stream`.
    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()>;

    /// Describes a stream, which may be the application's own.
    ///
    /// # Safety
    ///
    /// `stream` is valid.
    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo>;

    /// Whether work that is queued on `stream` now would go into a graph, or break its capture.
    ///
    /// # Safety
    ///
    /// `stream` is valid.
    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool>;

    /// Blocks until the work on `stream` has finished.
    ///
    /// # Safety
    ///
    /// `stream` is valid.
    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()>;

    /// Blocks until the work on every stream that was created or described has finished.
    fn synchronize_device(&self, device: u32) -> Result<()>;

    /// Creates a fence, which counts as passed until it is recorded.
    fn create_fence(&self, device: u32) -> Result<FenceHandle>;

    /// Destroys a fence. Streams that wait for it go on waiting.
    ///
    /// # Safety
    ///
    /// `fence` is valid, and no other thread is using it.
    unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()>;

    /// Moves `fence` to the end of `stream`. Streams that wait for it keep their earlier point.
    ///
    /// # Safety
    ///
    /// Both handles are valid, `stream` is not capturing, and no other thread is using `fence`.
    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()>;

    /// Whether `fence` has passed. It disturbs no capture.
    ///
    /// # Safety
    ///
    /// `fence` is valid.
    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool>;

    /// Blocks until `fence` has passed.
    ///
    /// # Safety
    ///
    /// `fence` is valid.
    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()>;

    /// Makes later work on `stream` wait for `fence`, and returns at once.
    ///
    /// # Safety
    ///
    /// `stream` is valid and not capturing. `fence` is valid for any device of this backend.
    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()>;
}

/// Copies, queued on a stream. A call may return before its copy has run, or only after.
///
/// # Safety
///
/// A copy touches only the bytes that it is given, in the order of its stream.
pub unsafe trait CopyBackend: StreamBackend {
    /// Copies packed bytes from the host into the rows `to`.
    ///
    /// # Safety
    ///
    /// `stream` is valid and `to` is not empty. Until the copy has run, `device` may write the
    /// rows, and `to.total_bytes()` bytes at `from` stay readable and unchanged.
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()>;

    /// Copies the rows `from` to the host, packed.
    ///
    /// # Safety
    ///
    /// `stream` is valid and `from` is not empty. Until the copy has run, `device` may read the
    /// rows, and `from.total_bytes()` bytes at `to` stay writable and otherwise unused.
    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()>;

    /// Copies `len` bytes between device addresses.
    ///
    /// # Safety
    ///
    /// `stream` is valid, `len` is not zero, and the ranges share no physical byte. Until the
    /// copy has run, `device` may read the one and write the other.
    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()>;
}

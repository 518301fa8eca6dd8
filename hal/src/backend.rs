//! The traits that a driver implements.
//!
//! A wrapper that leaves a method out runs the default, and silently skips the wrapped backend's
//! own. A test checks that `AnyBackend` forwards every method of this file.

#![expect(unused_variables, reason = "a default ignores the arguments that the docs name")]

use std::os::fd::{BorrowedFd, OwnedFd};

use crate::{
    Access, Address, BackendId, DeviceInfo, DriverInfo, Error, ErrorKind, FenceHandle, Granularity,
    MemoryHandle, MemoryKind, MemoryOptions, Result, Rows, StreamHandle, StreamInfo,
};

/// The default of a call that a capability guards.
fn unsupported<T>(backend: &(impl Backend + ?Sized), call: &str) -> Result<T> {
    let message = format!("the {} backend does not implement `{call}`", backend.name());
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// A driver and its devices, which are numbered from zero.
///
/// These rules hold for every method of every backend trait:
///
/// - It can be called from any thread, and leaves that thread's driver state as it was.
/// - If it fails, nothing has changed.
/// - It opens no device but those that it is given.
///
/// # Growth
///
/// No release adds a required method or a supertrait. A new method has a default: either one built
/// on the older methods, or [`ErrorKind::Unsupported`], with a new capability that guards it and
/// reads false. A backend that wraps another should forward every method, those with defaults too.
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

    /// The version and the known faults of the driver of an open `device`. By default there are none.
    fn describe_driver(&self, device: u32) -> Result<DriverInfo> {
        Ok(DriverInfo::default())
    }

    /// How much of the device's memory no process holds, if the driver can tell. By default it cannot.
    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        Ok(None)
    }

    /// How many more bytes of [host pages](crate::Location::Host) `device` can have before the host is
    /// short of memory, if the backend can tell. By default it cannot.
    fn free_host_bytes(&self, device: u32) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Whether `peer` can be given access to the memory of `device`. By default none can.
    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        Ok(false)
    }
}

/// Addresses, physical memory, and the mappings between them.
///
/// A size is *whole* when it is a positive multiple of the minimum granularity for that size.
/// `device` is always the device that the reservation or the memory was made for. None of these
/// calls waits for queued work, unless the device has [`unmap_waits`](crate::Capabilities::unmap_waits)
/// or [`map_waits`](crate::Capabilities::map_waits).
///
/// Each method but `check_pointer_query` returns [`ErrorKind::Unsupported`] by default. A backend that claims
/// [`export`](crate::Capabilities::export) implements `export` and `import`, and one that claims
/// [`virtual_memory`](crate::Capabilities::virtual_memory) all the others.
///
/// # Safety
///
/// Reservations never overlap each other or other memory of the process, physical memory is
/// shared with nothing but its imports, and a mapping with access reaches exactly its physical memory.
pub unsafe trait VirtualMemoryBackend: Backend {
    /// The granularity of physical memory, or a reservation, of `size` bytes.
    fn granularity(&self, device: u32, size: usize) -> Result<Granularity> {
        unsupported(self, "granularity")
    }

    /// Reserves `size` bytes of addresses, aligned to the recommended granularity for `size`. Too
    /// many are [`ErrorKind::OutOfAddressSpace`].
    ///
    /// # Safety
    ///
    /// `size` is whole.
    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        unsupported(self, "reserve")
    }

    /// Frees a reservation.
    ///
    /// # Safety
    ///
    /// The range is exactly one earlier `reserve`, and has no mapping in it.
    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        unsupported(self, "free")
    }

    /// Creates physical memory, with unspecified contents. Too much is [`ErrorKind::OutOfMemory`].
    /// A driver may overcommit, and then report that from `map` or `set_access`.
    ///
    /// # Safety
    ///
    /// `size` is whole, and the device has the capabilities that `options` needs.
    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        unsupported(self, "create")
    }

    /// Releases physical memory.
    ///
    /// # Safety
    ///
    /// `memory` came from `create` or `import`, was not released, and is mapped nowhere.
    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        unsupported(self, "release")
    }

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
    ) -> Result<()> {
        unsupported(self, "map")
    }

    /// Removes a mapping. Its addresses stay reserved, and its memory keeps its contents.
    ///
    /// # Safety
    ///
    /// The range is exactly one earlier `map`, and no queued work touches it.
    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        unsupported(self, "unmap")
    }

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
    ) -> Result<()> {
        unsupported(self, "set_access")
    }

    /// What the device `accessor` may do with a mapping.
    ///
    /// # Safety
    ///
    /// `address` is the start of a mapping, and `accessor` is as for `set_access`.
    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        unsupported(self, "get_access")
    }

    /// Checks that the driver's own pointer query knows a mapping for device memory. Libraries such as
    /// oneDNN refuse any other pointer. If it does not, the error is [`ErrorKind::Unsupported`], and
    /// says which drivers do. The default finds no fault.
    ///
    /// # Safety
    ///
    /// `address` is the start of a mapping of the device's own memory.
    unsafe fn check_pointer_query(&self, device: u32, address: Address) -> Result<()> {
        Ok(())
    }

    /// A new descriptor, close-on-exec, that keeps `memory` alive for another process to import.
    ///
    /// # Safety
    ///
    /// `memory` is alive, and was created [exportable](MemoryOptions::exportable).
    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        unsupported(self, "export")
    }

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
    ) -> Result<MemoryHandle> {
        unsupported(self, "import")
    }
}

/// The driver's ordinary allocations, which need no virtual memory.
///
/// All methods return [`ErrorKind::Unsupported`] by default, as `allocate` does for any kind of
/// memory that the device lacks.
///
/// # Safety
///
/// An allocation overlaps no other memory of the process, and the device can read and write it.
/// So can the host, at the same address, unless it is [`MemoryKind::Device`].
pub unsafe trait PlainBackend: Backend {
    /// Allocates `size` bytes with unspecified contents, at a multiple of 256. Too much is
    /// [`ErrorKind::OutOfMemory`].
    ///
    /// # Safety
    ///
    /// `size` is from 1 to 2^46.
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        unsupported(self, "allocate")
    }

    /// As `allocate` for [`MemoryKind::Host`], where the memory is only an end of this process's copies, and no forked
    /// child reads it. A driver may have a faster way to pin such memory.
    ///
    /// # Safety
    ///
    /// `size` is from 1 to 2^46.
    unsafe fn allocate_for_copies(&self, device: u32, size: usize) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe { self.allocate(device, MemoryKind::Host, size) }
    }

    /// Frees an allocation. It may wait for the device's work, and may not.
    ///
    /// # Safety
    ///
    /// `address` is a live allocation of that device and kind, and no queued work touches it.
    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        unsupported(self, "deallocate")
    }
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
    /// The default, for a driver that has no graphs, is that it never would.
    ///
    /// # Safety
    ///
    /// `stream` is valid.
    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        Ok(false)
    }

    /// Blocks until the work on `stream` has finished. The default waits for a new fence.
    ///
    /// # Safety
    ///
    /// `stream` is valid and not capturing.
    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        let fence = self.create_fence(device)?;
        // SAFETY: the caller answers for the stream, and no other thread knows the fence.
        unsafe {
            let recorded = self.record_fence(device, fence, stream);
            let waited = recorded.and_then(|()| self.wait_on_host(device, fence));
            waited.and(self.destroy_fence(device, fence))
        }
    }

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

    /// Moves `fence` behind the work on every stream that [`synchronize_device`] covers, and waits
    /// for none of that work. The default is [`Unsupported`](crate::ErrorKind::Unsupported): an
    /// allocator then synchronises the device where it needs such a fence.
    ///
    /// # Safety
    ///
    /// `fence` is valid, no other thread is using it, and no stream of `device` is capturing.
    ///
    /// [`synchronize_device`]: Self::synchronize_device
    unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        let message = format!("the {} backend has no fence for a whole device", self.name());
        Err(crate::Error::new(crate::ErrorKind::Unsupported, message))
    }

    /// Whether `fence` has passed. It disturbs no capture.
    ///
    /// # Safety
    ///
    /// `fence` is valid.
    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool>;

    /// As `query_fence`, for a fence that async code awaits, and that is asked about until it has passed. A backend
    /// whose work runs only when something drives it does so here.
    ///
    /// # Safety
    ///
    /// `fence` is valid.
    unsafe fn poll_awaited_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.query_fence(device, fence) }
    }

    /// Blocks until `fence` has passed.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported), if the fence's stream is capturing and the wait would break
    /// that capture. The refused call changes nothing.
    ///
    /// # Safety
    ///
    /// `fence` is valid.
    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()>;

    /// Makes later work on `stream` wait for `fence`, and returns at once.
    ///
    /// # Errors
    ///
    /// As [`wait_on_host`](Self::wait_on_host).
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

//! One type for every backend.

use std::os::fd::{BorrowedFd, OwnedFd};

use pageloom_hal::{
    Access, Address, Backend, BackendId, CopyBackend, DeviceInfo, DriverInfo, FenceHandle,
    Granularity, MemoryHandle, MemoryKind, MemoryOptions, PlainBackend, Result, Rows,
    StreamBackend, StreamHandle, StreamInfo, VirtualMemoryBackend,
};

#[cfg(feature = "cuda")]
use crate::CudaBackend;
#[cfg(feature = "hip")]
use crate::HipBackend;
use crate::HostBackend;
#[cfg(feature = "level-zero")]
use crate::LevelZeroBackend;
#[cfg(feature = "sycl")]
use crate::SyclBackend;

/// `enum_dispatch` cannot read a trait from another crate, so it reads these copies of the
/// signatures, which must precede the enum. The impls that it writes are for the real traits.
#[allow(dead_code, clippy::missing_safety_doc)]
mod signatures {
    use super::*;

    #[enum_dispatch::enum_dispatch]
    unsafe trait Backend {
        fn name(&self) -> &'static str;
        fn id(&self) -> BackendId;
        fn device_count(&self) -> u32;
        fn open(&self, device: u32) -> Result<DeviceInfo>;
        fn describe_driver(&self, device: u32) -> Result<DriverInfo>;
        fn free_bytes(&self, device: u32) -> Result<Option<usize>>;
        fn free_host_bytes(&self, device: u32) -> Result<Option<usize>>;
        fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool>;
    }

    #[enum_dispatch::enum_dispatch]
    unsafe trait VirtualMemoryBackend {
        fn granularity(&self, device: u32, size: usize) -> Result<Granularity>;
        unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address>;
        unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()>;
        unsafe fn create(
            &self,
            device: u32,
            size: usize,
            options: MemoryOptions,
        ) -> Result<MemoryHandle>;
        unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()>;
        unsafe fn map(
            &self,
            device: u32,
            address: Address,
            size: usize,
            memory: MemoryHandle,
        ) -> Result<()>;
        unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()>;
        unsafe fn set_access(
            &self,
            device: u32,
            address: Address,
            size: usize,
            accessor: u32,
            access: Access,
        ) -> Result<()>;
        unsafe fn get_access(&self, device: u32, address: Address, accessor: u32)
        -> Result<Access>;
        unsafe fn check_pointer_query(&self, device: u32, address: Address) -> Result<()>;
        unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd>;
        unsafe fn import(
            &self,
            device: u32,
            descriptor: BorrowedFd<'_>,
            size: usize,
        ) -> Result<MemoryHandle>;
    }

    #[enum_dispatch::enum_dispatch]
    unsafe trait PlainBackend {
        unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address>;
        unsafe fn allocate_for_copies(&self, device: u32, size: usize) -> Result<Address>;
        unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()>;
    }

    #[enum_dispatch::enum_dispatch]
    unsafe trait StreamBackend {
        fn create_stream(&self, device: u32) -> Result<StreamHandle>;
        unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()>;
        unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo>;
        unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool>;
        unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()>;
        fn synchronize_device(&self, device: u32) -> Result<()>;
        fn create_fence(&self, device: u32) -> Result<FenceHandle>;
        unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()>;
        unsafe fn record_fence(
            &self,
            device: u32,
            fence: FenceHandle,
            stream: StreamHandle,
        ) -> Result<()>;
        unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()>;
        unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool>;
        unsafe fn poll_awaited_fence(&self, device: u32, fence: FenceHandle) -> Result<bool>;
        unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()>;
        unsafe fn wait_on_stream(
            &self,
            device: u32,
            stream: StreamHandle,
            fence: FenceHandle,
        ) -> Result<()>;
    }

    #[enum_dispatch::enum_dispatch]
    unsafe trait CopyBackend {
        unsafe fn copy_to_device(
            &self,
            device: u32,
            stream: StreamHandle,
            to: Rows,
            from: *const u8,
        ) -> Result<()>;
        unsafe fn copy_to_host(
            &self,
            device: u32,
            stream: StreamHandle,
            to: *mut u8,
            from: Rows,
        ) -> Result<()>;
        unsafe fn copy_on_device(
            &self,
            device: u32,
            stream: StreamHandle,
            to: Address,
            from: Address,
            len: usize,
        ) -> Result<()>;
    }
}

/// Any backend that was compiled in. Clones are cheap, and share it.
#[enum_dispatch::enum_dispatch(
    Backend,
    VirtualMemoryBackend,
    StreamBackend,
    CopyBackend,
    PlainBackend
)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum AnyBackend {
    /// NVIDIA's driver.
    #[cfg(feature = "cuda")]
    Cuda(CudaBackend),
    /// AMD's runtime.
    #[cfg(feature = "hip")]
    Hip(HipBackend),
    /// Intel's driver.
    #[cfg(feature = "level-zero")]
    LevelZero(LevelZeroBackend),
    /// Intel's driver, through the runtime under SYCL.
    #[cfg(feature = "sycl")]
    Sycl(SyclBackend),
    /// The host's own memory.
    Host(HostBackend),
}

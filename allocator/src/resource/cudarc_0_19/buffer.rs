//! A typed block for cudarc's copies and kernel launches.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use pageloom_backends::AnyBackend;

use super::uses::OtherUses;
use crate::api::Allocation;
use crate::base::AllocatorBackend;

/// Elements that cudarc can copy, or pass to a kernel. Dropping the buffer frees it after all work that uses
/// it. The drop does not wait for that work.
///
/// A copy on a stream other than the buffer's own is ordered after all earlier uses, and before later ones.
/// Such a copy blocks the host if cudarc tracks no events, or if it runs on the per-thread default stream.
///
/// **Pass the buffer to `arg` only in a launch on its own stream**, since cudarc does not tell an argument
/// which stream it is for. On any other stream, pass the address from [`DevicePtrMut::device_ptr_mut`] or
/// [`DevicePtr::device_ptr`], and keep the guard until after the launch.
pub struct CudaBuffer<T, B: AllocatorBackend = AnyBackend> {
    /// Taken by the drop, while the stream is still alive.
    block: Option<Allocation<B>>,
    /// The block's address, stored here because a launch borrows its arguments.
    address: CUdeviceptr,
    len: usize,
    stream: Arc<CudaStream>,
    uses: OtherUses,
    elements: PhantomData<T>,
}

impl<T, B: AllocatorBackend> CudaBuffer<T, B> {
    pub(super) fn new(block: Allocation<B>, len: usize, stream: &Arc<CudaStream>) -> Self {
        let (address, stream, uses) = (block.address().0, Arc::clone(stream), OtherUses::default());
        Self { block: Some(block), address, len, stream, uses, elements: PhantomData }
    }
}

impl<T, B: AllocatorBackend> DeviceSlice<T> for CudaBuffer<T, B> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T, B: AllocatorBackend> DevicePtr<T> for CudaBuffer<T, B> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.uses.begin(&self.stream, stream))
    }
}

impl<T, B: AllocatorBackend> DevicePtrMut<T> for CudaBuffer<T, B> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        // `&mut self` proves that no guard borrows an event, so the events can be dropped.
        self.uses.join_into(&self.stream);
        self.device_ptr(stream)
    }
}

// SAFETY: the argument is the address of a block that stays borrowed, and so live, for the launch.
unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b CudaBuffer<T, B>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, buffer: &'b CudaBuffer<T, B>) -> &mut Self {
        // Wait for the uses on other streams. On the buffer's own stream, the guard has nothing to record.
        drop(buffer.uses.begin(&buffer.stream, &buffer.stream));
        self.arg(&buffer.address)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b mut CudaBuffer<T, B>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, buffer: &'b mut CudaBuffer<T, B>) -> &mut Self {
        buffer.uses.join_into(&buffer.stream);
        self.arg(&buffer.address)
    }
}

impl<T, B: AllocatorBackend> Drop for CudaBuffer<T, B> {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if block.stream().device().process().check().is_err() {
            // Dropping an event would call the driver, which is forbidden in a forked child and during exit.
            std::mem::forget(std::mem::take(&mut self.uses));
        } else if !self.uses.join_into(&self.stream) {
            tracing::warn!(?block, "a buffer was leaked: a use on another stream is not ordered");
            // A live block needs its stream.
            std::mem::forget((block, Arc::clone(&self.stream)));
        }
    }
}

impl<T, B: AllocatorBackend> fmt::Debug for CudaBuffer<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBuffer({} elements at {:#x})", self.len, self.address)
    }
}

//! A typed block for cudarc's copies and kernel launches.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use pageloom_backends::AnyBackend;
use pageloom_hal::{ErrorKind, Result};

use super::view::{Order, View, ViewMut, readable_by_cudarc};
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
    /// The drop takes it if it must be leaked.
    block: Option<Allocation<B>>,
    /// The block's address, stored here because a launch borrows its arguments.
    address: CUdeviceptr,
    len: usize,
    order: Order<B>,
    elements: PhantomData<T>,
}

impl<T, B: AllocatorBackend> CudaBuffer<T, B> {
    pub(super) fn new(block: Allocation<B>, len: usize, stream: &Arc<CudaStream>) -> Self {
        let (address, order) = (block.address().0, Order::new(block.stream(), stream));
        Self { block: Some(block), address, len, order, elements: PhantomData }
    }

    /// The elements `range`, for a copy or a kernel to read.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if `range` does not fit.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T, B>> {
        // SAFETY: the block is live while it is borrowed, and the drop joins the order first.
        unsafe { View::new(self.address, self.len, &self.order) }.slice(range)
    }

    /// As [`slice`](Self::slice), for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T, B>> {
        self.order.join()?;
        // SAFETY: a block is writable, and the view has the only borrow of it.
        self.slice(range).map(|view| unsafe { ViewMut::new(view) })
    }

    fn parts(&self) -> (&CUdeviceptr, usize, &Order<B>) {
        (&self.address, self.len, &self.order)
    }
}

readable_by_cudarc!(CudaBuffer<T, B>);

impl<T, B: AllocatorBackend> DevicePtrMut<T> for CudaBuffer<T, B> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        // No guard borrows an event now, so the events can go. cudarc's next call returns the driver's error.
        let _ = self.order.join();
        self.device_ptr(stream)
    }
}

// SAFETY: the argument is the address of a block that stays borrowed, and so live, for the launch.
unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b mut CudaBuffer<T, B>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, buffer: &'b mut CudaBuffer<T, B>) -> &mut Self {
        // As in `device_ptr_mut`.
        let _ = buffer.order.join();
        self.arg(&buffer.address)
    }
}

impl<T, B: AllocatorBackend> Drop for CudaBuffer<T, B> {
    fn drop(&mut self) {
        if let Err(error) = self.order.join()
            && error.kind() != ErrorKind::DeviceLost
        {
            tracing::warn!(%error, "a buffer was leaked");
            std::mem::forget(self.block.take());
        }
    }
}

impl<T, B: AllocatorBackend> fmt::Debug for CudaBuffer<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBuffer({} elements at {:#x})", self.len, self.address)
    }
}

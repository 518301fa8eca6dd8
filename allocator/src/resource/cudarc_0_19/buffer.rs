//! A block as cudarc's copies and launches take it.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use pageloom_backends::AnyBackend;

use super::visits::Visits;
use crate::api::Allocation;
use crate::base::AllocatorBackend;

/// Elements that cudarc can copy, and pass to a kernel. Dropping it frees them to Pageloom, behind
/// all work that uses them, and does not wait for that work.
///
/// A copy on another stream than its own is put behind all earlier uses, and before later ones.
/// Where cudarc tracks no events, or on the per-thread default stream, such a copy blocks the host.
///
/// **Permit it to `arg` only in a launch on its own stream:** cudarc does not tell an argument which
/// stream it is for. On any other, pass the address from [`DevicePtrMut::device_ptr_mut`] or
/// [`DevicePtr::device_ptr`], and keep the guard until after the launch.
pub struct CudaBuffer<T, B: AllocatorBackend = AnyBackend> {
    /// Taken by the drop, while the stream is still alive.
    block: Option<Allocation<B>>,
    /// A launch borrows its arguments.
    address: CUdeviceptr,
    len: usize,
    stream: Arc<CudaStream>,
    visits: Visits,
    elements: PhantomData<T>,
}

impl<T, B: AllocatorBackend> CudaBuffer<T, B> {
    pub(super) fn new(block: Allocation<B>, len: usize, stream: &Arc<CudaStream>) -> Self {
        let (address, stream, visits) = (block.address().0, Arc::clone(stream), Visits::default());
        Self { block: Some(block), address, len, stream, visits, elements: PhantomData }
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
        (self.address, self.visits.begin(&self.stream, stream))
    }
}

impl<T, B: AllocatorBackend> DevicePtrMut<T> for CudaBuffer<T, B> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        // No guard is left, so this is the time to let go of their events.
        self.visits.settle(&self.stream);
        self.device_ptr(stream)
    }
}

// SAFETY: the argument is the address of a block that stays borrowed, and so live, for the launch.
unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b CudaBuffer<T, B>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, buffer: &'b CudaBuffer<T, B>) -> &mut Self {
        // On its own stream the guard does nothing.
        drop(buffer.visits.begin(&buffer.stream, &buffer.stream));
        self.arg(&buffer.address)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b mut CudaBuffer<T, B>>
    for LaunchArgs<'a>
{
    fn arg(&mut self, buffer: &'b mut CudaBuffer<T, B>) -> &mut Self {
        buffer.visits.settle(&buffer.stream);
        self.arg(&buffer.address)
    }
}

impl<T, B: AllocatorBackend> Drop for CudaBuffer<T, B> {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if block.stream().device().process().check().is_err() {
            // The driver must not be called, and dropping an event would.
            std::mem::forget(std::mem::take(&mut self.visits));
        } else if !self.visits.settle(&self.stream) {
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

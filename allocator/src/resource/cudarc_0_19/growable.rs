//! A typed buffer that grows in place, for cudarc's copies and kernel launches.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::AnyBitPattern;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DeviceRepr, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use pageloom_backends::AnyBackend;
use pageloom_hal::{CopyBackend, ErrorKind, Result};

use super::view::{Order, View, ViewMut, bytes_of, readable_by_cudarc, writable_by_kernels};
use super::{bytes_for, wrap_stream};
use crate::api::Allocator;
use crate::base::AllocatorBackend;
use crate::growable::GrowableBuffer;

/// A [`GrowableBuffer`] of elements that cudarc can copy, or pass to a kernel. Lengths and ranges count elements. It
/// has the rules for streams of a [`CudaBuffer`](super::CudaBuffer).
///
/// A copy into it needs [`slice_mut`](Self::slice_mut), which refuses the pages that a fork shares. A kernel that
/// gets the whole buffer must not write those pages.
pub struct CudaGrowableBuffer<T, B: AllocatorBackend = AnyBackend> {
    /// It is leaked if a use on another stream could not be ordered.
    bytes: ManuallyDrop<GrowableBuffer<B>>,
    /// The buffer's address, stored here because a launch borrows its arguments.
    address: CUdeviceptr,
    len: usize,
    order: Order<B>,
    elements: PhantomData<T>,
}

impl<T: DeviceRepr + AnyBitPattern, B: AllocatorBackend> CudaGrowableBuffer<T, B> {
    /// An empty buffer that can grow to `capacity` elements, for work on `stream`.
    ///
    /// # Errors
    ///
    /// As for [`CudaAllocator::new`](super::CudaAllocator::new) and [`GrowableBuffer::new`].
    pub fn new(
        allocator: &Allocator<B>,
        capacity: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<Self> {
        let ours = wrap_stream(allocator.device(), stream)?;
        Ok(Self::over(GrowableBuffer::new(allocator, bytes_for::<T>(capacity)?, &ours)?, 0, stream))
    }

    fn over(bytes: GrowableBuffer<B>, len: usize, stream: &Arc<CudaStream>) -> Self {
        let (address, order) = (bytes.address().0, Order::new(bytes.stream(), stream));
        Self { bytes: ManuallyDrop::new(bytes), address, len, order, elements: PhantomData }
    }

    /// Sets the number of elements. New elements have unspecified values, and no element moves.
    ///
    /// # Errors
    ///
    /// As for [`GrowableBuffer::resize`].
    pub fn resize(&mut self, len: usize) -> Result<()> {
        self.order.join()?;
        self.bytes.resize(bytes_for::<T>(len)?)?;
        self.len = len;
        Ok(())
    }

    /// The elements `range`, for a copy or a kernel to read.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if `range` does not fit.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T, B>> {
        // SAFETY: every page up to the length is committed. A resize and the drop join the order first.
        unsafe { View::new(self.address, self.len, &self.order) }.slice(range)
    }

    /// As [`slice`](Self::slice), for writing. It also fails if `range` touches a page that a fork shares.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T, B>> {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        self.bytes.writable(bytes_of::<T>(range, self.len)?)?;
        self.order.join()?;
        // SAFETY: the elements are writable, and the view has the only borrow of them.
        self.slice(range).map(|view| unsafe { ViewMut::new(view) })
    }

    /// The untyped buffer, which tells its capacity and its committed and shared bytes.
    pub fn bytes(&self) -> &GrowableBuffer<B> {
        self.order.begin_on_its_own_stream();
        &self.bytes
    }
}

impl<T: DeviceRepr + AnyBitPattern, B: AllocatorBackend + CopyBackend> CudaGrowableBuffer<T, B> {
    /// A new buffer for work on `stream`, which starts with the first `len` elements of this one.
    ///
    /// # Errors
    ///
    /// As for [`GrowableBuffer::fork`], which also tells what the two buffers share.
    pub fn fork(&mut self, len: usize, stream: &Arc<CudaStream>) -> Result<Self> {
        let (end, ours) =
            (bytes_of::<T>(..len, self.len)?.end, wrap_stream(self.order.ours.device(), stream)?);
        self.order.join()?;
        Ok(Self::over(self.bytes.fork(end, &ours)?, len, stream))
    }
}

impl<T, B: AllocatorBackend> CudaGrowableBuffer<T, B> {
    fn parts(&self) -> (&CUdeviceptr, usize, &Order<B>) {
        (&self.address, self.len, &self.order)
    }
}

readable_by_cudarc!(CudaGrowableBuffer<T, B>);
writable_by_kernels!(CudaGrowableBuffer<T, B>);

impl<T, B: AllocatorBackend> Drop for CudaGrowableBuffer<T, B> {
    fn drop(&mut self) {
        match self.order.join() {
            Err(error) if error.kind() != ErrorKind::DeviceLost => {
                tracing::warn!(%error, "a buffer was leaked")
            }
            // SAFETY: the field is not used again.
            _ => unsafe { ManuallyDrop::drop(&mut self.bytes) },
        }
    }
}

impl<T, B: AllocatorBackend> fmt::Debug for CudaGrowableBuffer<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaGrowableBuffer({} elements at {:#x})", self.len, self.address)
    }
}

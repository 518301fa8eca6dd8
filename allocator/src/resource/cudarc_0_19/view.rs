//! Parts of a buffer, for cudarc's copies and kernel launches.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, CopyBackend, Error, Result, Stream};

use super::uses::OtherUses;
use crate::api::{PinnedBuffer, Source, Span, offsets};
use crate::base::AllocatorBackend;

/// What all views of one buffer have in common. Its owner frees the memory only after `join`.
pub(super) struct Order<B: AllocatorBackend> {
    pub ours: Stream<B>,
    /// The same stream, as cudarc knows it.
    pub theirs: Arc<CudaStream>,
    uses: OtherUses,
}

impl<B: AllocatorBackend> Order<B> {
    pub(super) fn new(ours: &Stream<B>, theirs: &Arc<CudaStream>) -> Self {
        Self { ours: ours.clone(), theirs: Arc::clone(theirs), uses: OtherUses::default() }
    }

    /// Orders `stream` after the earlier uses, and later uses after the guard's drop.
    pub(super) fn begin<'a>(&'a self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        self.uses.begin(&self.theirs, stream)
    }

    /// Orders the buffer's own stream after the earlier uses. On that stream, the guard has nothing to record.
    pub(super) fn begin_on_its_own_stream(&self) {
        drop(self.begin(&self.theirs));
    }

    /// Orders the buffer's own stream after all uses so far, and forgets them.
    pub(super) fn join(&mut self) -> Result<()> {
        if let Err(error) = self.ours.device().process().check() {
            // Dropping an event would call the driver, which is forbidden in a forked child and during exit.
            std::mem::forget(std::mem::take(&mut self.uses));
            return Err(error);
        }
        if self.uses.join_into(&self.theirs) {
            Ok(())
        } else {
            Err(Error::invalid("a use of the buffer on another stream could not be ordered"))
        }
    }
}

/// Some elements of a [`CudaBuffer`](super::CudaBuffer) or a [`CudaGrowableBuffer`](super::CudaGrowableBuffer), to be
/// read. It has its buffer's rules for streams. Ranges count elements.
pub struct View<'a, T, B: AllocatorBackend = AnyBackend> {
    address: CUdeviceptr,
    len: usize,
    order: &'a Order<B>,
    elements: PhantomData<&'a [T]>,
}

/// As [`View`], for elements that can be written too.
pub struct ViewMut<'a, T, B: AllocatorBackend = AnyBackend>(
    View<'a, T, B>,
    PhantomData<&'a mut [T]>,
);

/// The bytes of the elements `range`, among `len` elements.
pub(super) fn bytes_of<T>(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let range = offsets(range, len);
    if range.start > range.end || range.end > len {
        return Err(Error::invalid(format!("elements {range:?} are not within a buffer of {len}")));
    }
    Ok(range.start * size_of::<T>()..range.end * size_of::<T>())
}

impl<'a, T, B: AllocatorBackend> View<'a, T, B> {
    /// # Safety
    ///
    /// For `'a`, the `len` elements at `address` are mapped. They are freed only after `order` was joined.
    pub(super) unsafe fn new(address: CUdeviceptr, len: usize, order: &'a Order<B>) -> Self {
        Self { address, len, order, elements: PhantomData }
    }

    /// The elements `range` of this view.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` does not fit.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = offsets(range, self.len);
        let address = self.address + bytes_of::<T>(range.clone(), self.len)?.start as u64;
        Ok(Self { address, len: range.len(), ..*self })
    }

    /// The elements before `middle`, and the rest.
    pub fn split_at(&self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    fn span(&self) -> Span<'a, B> {
        self.order.begin_on_its_own_stream();
        Span {
            stream: &self.order.ours,
            address: Address(self.address),
            len: self.len * size_of::<T>(),
        }
    }
}

impl<'a, T, B: AllocatorBackend> ViewMut<'a, T, B> {
    /// # Safety
    ///
    /// The elements are writable, and nothing else borrows them.
    pub(super) unsafe fn new(view: View<'a, T, B>) -> Self {
        Self(view, PhantomData)
    }

    /// As [`View::slice`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T, B>> {
        self.0.slice(range)
    }

    /// As [`View::slice`], for writing.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T, B>> {
        Ok(ViewMut(self.0.slice(range)?, PhantomData))
    }

    /// The elements before `middle`, and the rest.
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        self.0
            .split_at(middle)
            .map(|(first, rest)| (Self(first, PhantomData), Self(rest, PhantomData)))
    }
}

impl<T: Pod, B: AllocatorBackend + CopyBackend> ViewMut<'_, T, B> {
    /// Queues a copy of the elements `range` of `source` to the view's start, on the buffer's stream. It does not block.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the range does not fit either side, or the stream is
    /// capturing.
    pub fn upload(
        &mut self,
        source: &PinnedBuffer<T, B>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let range = offsets(range, source.len());
        let (target, source) =
            (self.slice(..range.len())?, Source::of(source, bytes_of::<T>(range, source.len())?)?);
        // SAFETY: the view is writable, and lies on the device.
        unsafe { target.span().copy_from(&source) }
    }
}

/// Implements cudarc's traits for a type with the method `parts`, which gives its address, its length and its order.
macro_rules! readable_by_cudarc {
    ($type:ty) => {
        impl<T, B: AllocatorBackend> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.parts().1
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.parts().2.theirs
            }
        }

        impl<T, B: AllocatorBackend> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                (*self.parts().0, self.parts().2.begin(stream))
            }
        }

        // SAFETY: the argument is the address of elements that stay borrowed, and so mapped, for the launch.
        unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b $type>
            for LaunchArgs<'a>
        {
            fn arg(&mut self, elements: &'b $type) -> &mut Self {
                elements.parts().2.begin_on_its_own_stream();
                self.arg(elements.parts().0)
            }
        }
    };
}
pub(super) use readable_by_cudarc;

/// Lets a kernel write such a type.
macro_rules! writable_by_kernels {
    ($type:ty) => {
        // SAFETY: as for a shared reference.
        unsafe impl<'a, 'b: 'a, T, B: AllocatorBackend> PushKernelArg<&'b mut $type>
            for LaunchArgs<'a>
        {
            fn arg(&mut self, elements: &'b mut $type) -> &mut Self {
                self.arg(&*elements)
            }
        }
    };
}
pub(super) use writable_by_kernels;

impl<T, B: AllocatorBackend> View<'_, T, B> {
    fn parts(&self) -> (&CUdeviceptr, usize, &Order<B>) {
        (&self.address, self.len, self.order)
    }
}

impl<T, B: AllocatorBackend> ViewMut<'_, T, B> {
    fn parts(&self) -> (&CUdeviceptr, usize, &Order<B>) {
        self.0.parts()
    }
}

readable_by_cudarc!(View<'_, T, B>);
readable_by_cudarc!(ViewMut<'_, T, B>);
writable_by_kernels!(ViewMut<'_, T, B>);

impl<T, B: AllocatorBackend> DevicePtrMut<T> for ViewMut<'_, T, B> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.device_ptr(stream)
    }
}

impl<T, B: AllocatorBackend> fmt::Debug for View<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} elements at {:#x})", self.len, self.address)
    }
}

impl<T, B: AllocatorBackend> fmt::Debug for ViewMut<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ViewMut({} elements at {:#x})", self.0.len, self.0.address)
    }
}

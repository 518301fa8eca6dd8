//! Typed buffers for cudarc 0.19, whose memory is a [`Resource`]'s. It needs the feature
//! `cudarc-0-19`.
//!
//! ```no_run
//! use pageloom::resource::Resource;
//! use pageloom::resource::cudarc_0_19::CudaAllocator;
//!
//! let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
//! let allocator = CudaAllocator::new(Resource::current(&pageloom::open_device(0)?)?, &stream)?;
//!
//! let mut buffer = allocator.alloc_zeros::<f32>(3)?;
//! stream.memcpy_htod(&[1.0, 2.0], &mut buffer)?;
//! assert_eq!(stream.clone_dtoh(&buffer)?, [1.0, 2.0, 0.0]);
//! stream.memcpy_htod(&[3.0], &mut buffer.slice_mut(2..)?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod buffer;
mod growable;
mod uses;
mod view;

use std::sync::Arc;

use bytemuck::AnyBitPattern;
use cudarc::driver::{CudaStream, DeviceRepr, DriverError, ValidAsZeroBits};
use pageloom_backends::AnyBackend;
use pageloom_hal::{Device, Error, ErrorKind, Result, Stream, StreamHandle};

use super::{MemoryResource, Resource};
use crate::base::AllocatorBackend;
pub use buffer::CudaBuffer;
pub use growable::CudaGrowableBuffer;
pub use view::{View, ViewMut};

/// The handle of CUDA's per-thread default stream.
const PER_THREAD: usize = 2;

/// Makes [`CudaBuffer`]s from one resource, on one cudarc stream.
#[derive(Debug)]
pub struct CudaAllocator<B: AllocatorBackend = AnyBackend> {
    resource: Resource<B>,
    ours: Stream<B>,
    /// The same stream, as cudarc knows it.
    theirs: Arc<CudaStream>,
}

impl<B: AllocatorBackend> CudaAllocator<B> {
    /// Pairs `resource` with `stream`. This makes several driver calls, so keep the result.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] unless the resource's device is a CUDA device in the stream's context.
    /// The per-thread default stream is refused too, since a buffer can move to another thread.
    pub fn new(resource: impl MemoryResource<B>, stream: &Arc<CudaStream>) -> Result<Self> {
        let resource = Resource::new(resource);
        Ok(Self {
            ours: wrap_stream(resource.device(), stream)?,
            resource,
            theirs: Arc::clone(stream),
        })
    }

    /// The same stream, for Pageloom's own types.
    pub fn stream(&self) -> &Stream<B> {
        &self.ours
    }

    /// Allocates `len` elements with unspecified contents.
    ///
    /// # Errors
    ///
    /// As for [`Resource::allocate`].
    ///
    /// # Safety
    ///
    /// Either every bit pattern is a valid `T`, or no element is read while its bits are invalid. An element
    /// can have any bits before its first write, and after a write through an import or another mapping.
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<CudaBuffer<T, B>> {
        let block =
            self.resource.allocate_aligned(bytes_for::<T>(len)?, align_of::<T>(), &self.ours)?;
        Ok(CudaBuffer::new(block, len, &self.theirs))
    }

    /// Allocates `len` elements, and queues the work that sets them to zero.
    ///
    /// Any bits must be a valid `T`, since safe code can write a block's bytes through an import or
    /// another mapping. For a type such as `bool`, use [`alloc`](Self::alloc).
    ///
    /// ```compile_fail,E0277
    /// fn mask(allocator: &pageloom::resource::cudarc_0_19::CudaAllocator) {
    ///     let _ = allocator.alloc_zeros::<bool>(1);
    /// }
    /// ```
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits + AnyBitPattern>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T, B>> {
        // SAFETY: any bits are a valid `T`.
        let mut buffer = unsafe { self.alloc(len) }?;
        self.theirs.memset_zeros(&mut buffer).map_err(failure("cuMemsetD8Async"))?;
        Ok(buffer)
    }
}

impl<B: AllocatorBackend> Clone for CudaAllocator<B> {
    fn clone(&self) -> Self {
        Self {
            resource: self.resource.clone(),
            ours: self.ours.clone(),
            theirs: Arc::clone(&self.theirs),
        }
    }
}

fn bytes_for<T>(len: usize) -> Result<usize> {
    len.checked_mul(size_of::<T>()).ok_or_else(|| {
        let message = format!("cannot allocate {len} elements of {} bytes", size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

fn wrap_stream<B: AllocatorBackend>(
    device: &Device<B>,
    stream: &Arc<CudaStream>,
) -> Result<Stream<B>> {
    let handle = stream.cu_stream() as usize;
    if handle == PER_THREAD {
        return Err(Error::invalid("the per-thread default stream cannot own buffers"));
    }
    check_context(device, stream)?;
    // SAFETY: it is a stream of the device's context, and cudarc destroys it with its last `Arc`.
    unsafe { Stream::from_raw_owned(device, StreamHandle(handle as u64), Arc::clone(stream)) }
}

/// Checks that `stream` is in the device's context, so that the device's fences work on it. An event can be
/// recorded only in its own context, so recording one tests this for primary and adopted contexts alike.
fn check_context<B: AllocatorBackend>(device: &Device<B>, stream: &CudaStream) -> Result<()> {
    if device.backend().name() != "cuda" {
        return Err(Error::invalid(format!("cudarc cannot use the memory of {device}")));
    }
    let (context, probe) = (stream.context(), device.create_stream()?);
    let event = context.new_event(None).map_err(failure("cuEventCreate"))?;
    // SAFETY: `probe` is a CUDA stream, and outlives the wrapper, which only records this event.
    let wrapper = unsafe { context.wrap_borrowed_stream(probe.handle().0 as _) };
    event.record(&wrapper).map_err(|error| {
        let why = format!("the cudarc stream is not in the context of {device}");
        Error::driver(ErrorKind::InvalidArgument, "cuEventRecord", error.0 as i64, why)
    })
}

/// Keeps only the error's code, since formatting a `DriverError` calls the driver and can panic.
fn failure(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::driver(ErrorKind::Other, call, error.0 as i64, "reported by cudarc")
}

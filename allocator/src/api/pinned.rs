//! Host memory that a device copies from and to while the host goes on.

use std::mem::ManuallyDrop;
use std::ops::{Bound, RangeBounds};
use std::sync::Mutex;
use std::{fmt, slice};

use bytemuck::Pod;
use pageloom_backends::AnyBackend;
use pageloom_hal::{
    CopyBackend, Device, Error, ErrorKind, Fence, MemoryKind, PlainMemory, Result, Rows, Stream,
};

use super::{CopySource, Source, address_within, check_not_capturing, offsets};
use crate::base::{AllocatorBackend, lock_anyway};

/// Elements in the host's pinned memory. A copy from or to them is queued, and does not block the host. Their
/// slices wait for the copies that are still queued, and so does the drop. A copy's range is in bytes.
///
/// Pinning is slow, so keep the buffer and use it again.
///
/// ```
/// let device = pageloom::open_device(0)?;
/// let mut block = pageloom::Allocator::new(&device)?.allocate(4096, &device.create_stream()?)?;
/// let mut staging = pageloom::PinnedBuffer::<f32>::new(&device, 1024)?;
/// staging.as_mut_slice()?.fill(1.5);
/// block.copy_from(0, &staging, ..)?; // returns at once
///
/// staging.as_mut_slice()?.fill(0.0); // waits for that copy
/// staging.copy_from(0, &block, ..8)?;
/// assert_eq!(staging.as_slice()?[..3], [1.5, 1.5, 0.0]);
/// # Ok::<(), pageloom::Error>(())
/// ```
pub struct PinnedBuffer<T: Pod = u8, B: AllocatorBackend = AnyBackend> {
    /// It is leaked if a copy may yet run.
    memory: ManuallyDrop<PlainMemory<B>>,
    len: usize,
    pending: Pending<B>,
    elements: std::marker::PhantomData<T>,
}

/// The copies that may not have run yet.
pub struct Pending<B: AllocatorBackend> {
    device: Device<B>,
    /// A fence behind each copy, and whether that copy writes the buffer. A copy whose fence could not be recorded
    /// has none.
    copies: Mutex<Vec<(Option<Fence<B>>, bool)>>,
}

impl<B: AllocatorBackend> Pending<B> {
    /// Runs `copy`, which queues a read of the buffer on `stream`, behind the earlier writes.
    pub(super) fn queue(
        &self,
        stream: &Stream<B>,
        copy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.queue_as(false, stream, copy)
    }

    fn queue_as(
        &self,
        writes: bool,
        stream: &Stream<B>,
        copy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if stream.device() != &self.device {
            let (ours, theirs) = (&self.device, stream.device());
            return Err(Error::invalid(format!(
                "cannot copy on {theirs} with memory that was pinned for {ours}"
            )));
        }
        let mut copies = lock_anyway(&self.copies);
        copies.retain(|(fence, _)| {
            !fence.as_ref().is_some_and(|fence| fence.has_passed().unwrap_or(false))
        });
        for (fence, _) in copies.iter().filter(|(_, has_written)| writes || *has_written) {
            fence.as_ref().map_or_else(|| self.device.synchronize(), |fence| stream.wait(fence))?;
        }
        copy()?;
        copies.push((stream.record().ok(), writes));
        Ok(())
    }

    /// Blocks until the copies that write have run, or `all` of them.
    fn wait(&self, all: bool) -> Result<()> {
        self.device.process().check()?;
        let mut copies = lock_anyway(&self.copies);
        for (fence, _) in copies.iter().filter(|(_, writes)| all || *writes) {
            fence.as_ref().map_or_else(|| self.device.synchronize(), Fence::wait)?;
        }
        copies.retain(|(_, writes)| !(all || *writes));
        Ok(())
    }
}

impl<T: Pod, B: AllocatorBackend> PinnedBuffer<T, B> {
    /// Pins `len` elements for copies on `device`, and sets them to zero.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::OutOfMemory`] if the driver cannot pin that much.
    pub fn new(device: &Device<B>, len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 256, "a driver aligns its allocations to 256 bytes") };
        let too_many = || {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot pin {len} elements of {} bytes", size_of::<T>()),
            )
        };
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(too_many)?;
        let memory = ManuallyDrop::new(PlainMemory::new(device, MemoryKind::Host, bytes.max(1))?);
        let pending = Pending { device: device.clone(), copies: Mutex::default() };
        let buffer = Self { memory, len, pending, elements: std::marker::PhantomData };
        // SAFETY: the memory is the host's, and has room for the elements.
        unsafe { buffer.start().write_bytes(0, len) };
        Ok(buffer)
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for the copies into the buffer, and returns its elements.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.pending.wait(false)?;
        // SAFETY: any bits are a valid `T`. No copy writes them now, and a new one needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.start(), self.len) })
    }

    /// Waits for all copies from and into the buffer, and returns its elements.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.pending.wait(true)?;
        // SAFETY: any bits are a valid `T`. No copy uses them now, and a new one must borrow `self`.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.len) })
    }

    fn start(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.memory.address().0 as usize)
    }

    fn bytes_at(&self, range: std::ops::Range<usize>) -> Result<*mut u8> {
        let address = address_within(self.memory.address(), self.len * size_of::<T>(), range)?;
        Ok(std::ptr::with_exposed_provenance_mut(address.0 as usize))
    }
}

impl<T: Pod, B: AllocatorBackend + CopyBackend> PinnedBuffer<T, B> {
    /// Queues a copy of the bytes `range` of `source` to the byte `offset`, on the stream of `source`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if the range does not fit, `source` is not on this buffer's device, or its
    /// stream is capturing.
    pub fn copy_from(
        &mut self,
        offset: usize,
        source: &impl CopySource<B>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let source = Source::of(source, range)?;
        let to = self.bytes_at(source.placed_at(offset))?;
        let Source::Device(span) = source else {
            return Err(Error::invalid(
                "no stream copies between two pinned buffers: copy their slices",
            ));
        };
        check_not_capturing(span.stream, "copy")?;
        // SAFETY: the source is freed only after its stream's work. No slice of this buffer exists until the copy has run.
        let copy = || unsafe { span.stream.copy_to_host(to, Rows::one(span.address, span.len)) };
        self.pending.queue_as(true, span.stream, copy)
    }
}

impl<T: Pod, B: AllocatorBackend> CopySource<B> for PinnedBuffer<T, B> {
    fn source(&self, range: (Bound<usize>, Bound<usize>)) -> Result<Source<'_, B>> {
        let range = offsets(range, self.len * size_of::<T>());
        Ok(Source::Pinned {
            len: range.len(),
            start: self.bytes_at(range)?,
            pending: &self.pending,
        })
    }
}

impl<T: Pod, B: AllocatorBackend> Drop for PinnedBuffer<T, B> {
    fn drop(&mut self) {
        match self.pending.wait(true) {
            // SAFETY: the field is not used again.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.memory) },
            Err(error) if error.kind() == ErrorKind::DeviceLost => {}
            Err(error) => {
                tracing::warn!(%error, "a pinned buffer was leaked: a copy may still use it")
            }
        }
    }
}

impl<T: Pod, B: AllocatorBackend> fmt::Debug for PinnedBuffer<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} elements at {})", self.len, self.memory.address())
    }
}

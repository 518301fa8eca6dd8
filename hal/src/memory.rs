//! The owner of physical memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::log_drop;
use crate::{
    Bytes, Device, Error, ErrorKind, Location, MemoryHandle, MemoryOptions, Result,
    VirtualMemoryBackend,
};

/// Physical memory, which has no address until it is [mapped](crate::Reservation::map).
///
/// Clones share it. It is released when the last clone and the last mapping are gone.
pub struct PhysicalMemory<B: VirtualMemoryBackend>(Arc<Inner<B>>);

struct Inner<B: VirtualMemoryBackend> {
    device: Device<B>,
    handle: MemoryHandle,
    size: usize,
    granularity: usize,
    /// Kept only where the device cannot alias.
    mapped: AtomicBool,
    released: bool,
}

impl<B: VirtualMemoryBackend> PhysicalMemory<B> {
    /// Creates `size` bytes in the device's memory, with unspecified contents.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] unless `size` is a positive multiple of the granularity,
    /// and [`ErrorKind::OutOfMemory`] if the device has no room.
    pub fn new(device: &Device<B>, size: usize) -> Result<Self> {
        Self::with_options(device, size, MemoryOptions::default())
    }

    /// As [`new`](Self::new), with options.
    ///
    /// # Errors
    ///
    /// Also [`ErrorKind::Unsupported`] if the device lacks a capability that they need.
    pub fn with_options(device: &Device<B>, size: usize, options: MemoryOptions) -> Result<Self> {
        let granularity = device.check_whole("create", size)?;
        if options.location == Location::Host && !device.capabilities().host_pages {
            let message = format!("{device} cannot create pages in the host's memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if options.location == Location::Device && size > device.total_bytes() {
            let (size, total) = (Bytes(size), Bytes(device.total_bytes()));
            let message = format!("cannot create {size}: {device} has {total} in all");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        // SAFETY: the size and the capability were checked above.
        let handle = device.counted_call(|b, index| unsafe { b.create(index, size, options) })?;
        let (device, mapped) = (device.clone(), AtomicBool::new(false));
        Ok(Self(Arc::new(Inner { device, handle, size, granularity, mapped, released: false })))
    }

    /// The device that it was created for.
    pub fn device(&self) -> &Device<B> {
        &self.0.device
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The backend's handle, which this value still owns.
    pub fn handle(&self) -> MemoryHandle {
        self.0.handle
    }

    /// Releases it now. Dropping does the same, but cannot report.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] while a clone or a mapping is left; the last of them
    /// releases it. After the driver's own error, the memory is leaked.
    pub fn release(self) -> Result<()> {
        match Arc::into_inner(self.0) {
            Some(mut inner) => inner.release(),
            None => Err(Error::invalid("cannot release memory that is still mapped or shared")),
        }
    }

    pub(crate) fn granularity(&self) -> usize {
        self.0.granularity
    }

    /// Claims the right to map it once more.
    pub(crate) fn begin_mapping(&self) -> Result<()> {
        let device = self.device();
        if !device.capabilities().aliasing && self.0.mapped.swap(true, Ordering::Acquire) {
            let message = format!("the memory is already mapped, and {device} has no aliasing");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    pub(crate) fn end_mapping(&self) {
        self.0.mapped.store(false, Ordering::Release);
    }
}

impl<B: VirtualMemoryBackend> Inner<B> {
    fn release(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.released, true) {
            return Ok(());
        }
        // SAFETY: this is the first release, and every mapping holds a clone, so none is left.
        self.device.counted_call(|backend, index| unsafe { backend.release(index, self.handle) })
    }
}

impl<B: VirtualMemoryBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        log_drop("physical memory", self.release());
    }
}

impl<B: VirtualMemoryBackend> Clone for PhysicalMemory<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: VirtualMemoryBackend> fmt::Debug for PhysicalMemory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PhysicalMemory({} on {})", Bytes(self.size()), self.device())
    }
}

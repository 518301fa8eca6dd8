//! The owner of physical memory.

use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};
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
    options: MemoryOptions,
    /// Kept only where the device cannot alias.
    mapped: AtomicBool,
    released: bool,
    lifetime: Arc<()>,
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
        if options.exportable {
            check_export(device)?;
        }
        if options.location == Location::Device && size > device.total_bytes() {
            let (size, total) = (Bytes(size), Bytes(device.total_bytes()));
            let message = format!("cannot create {size}: {device} has {total} in all");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        // SAFETY: the size and the capability were checked above.
        let handle = device.paging_call(|b, index| unsafe { b.create(index, size, options) })?;
        Ok(Self::own(device, handle, size, granularity, options))
    }

    /// Opens memory that another process has [exported](Self::export). The descriptor may be
    /// closed afterwards.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device lacks the capability.
    ///
    /// # Safety
    ///
    /// `descriptor` was exported by the same kind of backend, on the same physical device, for
    /// memory of `size` bytes.
    pub unsafe fn import(
        device: &Device<B>,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<Self> {
        let granularity = device.check_whole("import", size)?;
        check_export(device)?;
        // SAFETY: the caller's promise, and the capability was checked above.
        let handle =
            device.counted_call(|b, index| unsafe { b.import(index, descriptor, size) })?;
        Ok(Self::own(device, handle, size, granularity, MemoryOptions::default()))
    }

    fn own(
        device: &Device<B>,
        handle: MemoryHandle,
        size: usize,
        granularity: usize,
        options: MemoryOptions,
    ) -> Self {
        let (device, mapped, released) = (device.clone(), AtomicBool::new(false), false);
        Self(Arc::new(Inner {
            device,
            handle,
            size,
            granularity,
            options,
            mapped,
            released,
            lifetime: Arc::default(),
        }))
    }

    /// A descriptor, close-on-exec, for another process to [import](Self::import). The memory
    /// lives until its descriptors are closed and its imports released too.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] unless it was created
    /// [exportable](MemoryOptions::exportable).
    pub fn export(&self) -> Result<OwnedFd> {
        if !self.0.options.exportable {
            return Err(Error::invalid("cannot export memory that was not created exportable"));
        }
        // SAFETY: we own the memory, and it is exportable.
        self.device().counted_call(|backend, index| unsafe { backend.export(index, self.0.handle) })
    }

    /// The device that it was created for.
    pub fn device(&self) -> &Device<B> {
        &self.0.device
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Where it was created. An import counts as the device's.
    pub fn location(&self) -> Location {
        self.0.options.location
    }

    /// The backend's handle, which this value still owns.
    pub fn handle(&self) -> MemoryHandle {
        self.0.handle
    }

    /// Whether this value has no clone and no mapping left.
    pub fn is_last_clone(&self) -> bool {
        self.holder_count() == 1
    }

    /// How many values and mappings hold this memory, this value included.
    pub fn holder_count(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// Identifies this memory without keeping it. The result can be upgraded until the memory is released.
    pub fn lifetime(&self) -> std::sync::Weak<()> {
        Arc::downgrade(&self.0.lifetime)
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

fn check_export<B: VirtualMemoryBackend>(device: &Device<B>) -> Result<()> {
    if device.capabilities().export {
        return Ok(());
    }
    let message =
        format!("{device} lacks the capability `export`, to share memory between processes");
    Err(Error::new(ErrorKind::Unsupported, message))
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

//! Pages on which a backend tries its driver out, before any `Device` exists.

use pageloom_hal::{Access, Address, Error, ErrorKind, MemoryHandle, Result, VirtualMemoryBackend};

/// A reservation, and pages that lie side by side from its start. The drop gives all of them back.
pub(crate) struct Trial<'a, B: VirtualMemoryBackend> {
    backend: &'a B,
    device: u32,
    start: Address,
    size: usize,
    pages: Vec<(Address, usize, MemoryHandle)>,
}

/// Whether `error` says nothing of a driver's faults, so that the trial must be made again later.
pub(crate) fn is_inconclusive(error: &Error) -> bool {
    use ErrorKind::{DeviceLost, OutOfAddressSpace, OutOfMemory};
    matches!(error.kind(), OutOfMemory | OutOfAddressSpace | DeviceLost)
}

impl<'a, B: VirtualMemoryBackend> Trial<'a, B> {
    /// # Safety
    ///
    /// `size` is whole.
    pub(crate) unsafe fn new(backend: &'a B, device: u32, size: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        let start = unsafe { backend.reserve(device, size) }?;
        Ok(Self { backend, device, start, size, pages: Vec::new() })
    }

    /// Takes `memory` over, and maps it behind the other pages.
    ///
    /// # Safety
    ///
    /// `memory` is new, and has `size` bytes. The reservation has room for them.
    pub(crate) unsafe fn add(&mut self, memory: MemoryHandle, size: usize) -> Result<()> {
        let address = self.pages.last().map_or(self.start, |&(last, size, _)| last + size);
        // SAFETY: the caller's promise. After a failed map, the memory is mapped nowhere.
        unsafe {
            if let Err(error) = self.backend.map(self.device, address, size, memory) {
                return self.backend.release(self.device, memory).and(Err(error));
            }
        }
        self.pages.push((address, size, memory));
        Ok(())
    }

    /// Gives the device access to each page.
    pub(crate) fn grant_access(&self) -> Result<()> {
        let Self { backend, device, .. } = *self;
        for &(address, size, _) in &self.pages {
            // SAFETY: the range is one whole mapping, which sees no work.
            unsafe { backend.set_access(device, address, size, device, Access::ReadWrite) }?;
        }
        Ok(())
    }

    /// Unmaps and releases each page, and keeps the reservation.
    pub(crate) fn release_pages(&mut self) -> Result<()> {
        while let Some(&(address, size, memory)) = self.pages.last() {
            // SAFETY: the range is one whole mapping, which sees no work.
            unsafe { self.backend.unmap(self.device, address, size) }?;
            self.pages.pop();
            // SAFETY: that was the memory's only mapping.
            unsafe { self.backend.release(self.device, memory) }?;
        }
        Ok(())
    }
}

impl<B: VirtualMemoryBackend> Drop for Trial<'_, B> {
    fn drop(&mut self) {
        // What the driver refuses to take back is leaked.
        if self.release_pages().is_ok() {
            // SAFETY: this is the range that was reserved, and it has no mapping left.
            let _ = unsafe { self.backend.free(self.device, self.start, self.size) };
        }
    }
}

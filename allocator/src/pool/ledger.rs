//! The count of physical memory, against the cap.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{Bytes, Device, Error, ErrorKind, PhysicalMemory, Result, VirtualMemoryBackend};

use crate::segment::PageSource;

/// Every page is created and released here. Pages are created under the pool's lock, but a
/// segment gives its own back without it.
pub(crate) struct Ledger<B> {
    pub device: Device<B>,
    pub cap_bytes: usize,
    held_bytes: AtomicUsize,
    peak_held_bytes: AtomicUsize,
    page_count: AtomicUsize,
}

impl<B: VirtualMemoryBackend> Ledger<B> {
    pub(crate) fn new(device: &Device<B>, cap_bytes: usize) -> Self {
        let [held_bytes, peak_held_bytes, page_count] = [0; 3].map(AtomicUsize::new);
        Self { device: device.clone(), cap_bytes, held_bytes, peak_held_bytes, page_count }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    pub(super) fn peak_held_bytes(&self) -> usize {
        self.peak_held_bytes.load(Relaxed)
    }

    pub(super) fn page_count(&self) -> usize {
        self.page_count.load(Relaxed)
    }

    /// How much more the cap allows.
    pub(super) fn room(&self) -> usize {
        self.cap_bytes.saturating_sub(self.held_bytes())
    }

    pub(super) fn reset_peak(&self) {
        self.peak_held_bytes.store(self.held_bytes(), Relaxed);
    }
}

impl<B: VirtualMemoryBackend> PageSource<B> for Ledger<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        if size > self.room() {
            let message = format!(
                "a page of {} would pass the cap of {}",
                Bytes(size),
                Bytes(self.cap_bytes)
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let page = PhysicalMemory::new(&self.device, size)?;
        self.peak_held_bytes.fetch_max(self.held_bytes.fetch_add(size, Relaxed) + size, Relaxed);
        self.page_count.fetch_add(1, Relaxed);
        Ok(page)
    }

    /// A page that the driver does not release still counts as held, since it is.
    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        let size = page.size();
        page.release()?;
        self.held_bytes.fetch_sub(size, Relaxed);
        self.page_count.fetch_sub(1, Relaxed);
        Ok(())
    }
}

//! Where a segment's pages come from.

use pageloom_hal::{Device, PhysicalMemory, Result, VirtualMemoryBackend};

pub(crate) trait PageSource<B: VirtualMemoryBackend>: Send + Sync {
    /// A page of `size` bytes that is mapped nowhere, and that no work uses.
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>>;

    /// Fails early if pages that total `size` bytes cannot fit, so that no page is taken in vain.
    fn check_room(&self, _size: usize) -> Result<()> {
        Ok(())
    }

    /// Takes back a page that the segment has unmapped.
    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()>;
}

/// The driver itself.
impl<B: VirtualMemoryBackend> PageSource<B> for Device<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        PhysicalMemory::new(self, size)
    }

    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        page.release()
    }
}

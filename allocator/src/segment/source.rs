//! Where a segment's pages come from.

use pageloom_hal::{Bytes, Device, Error, ErrorKind, PhysicalMemory, Result, VirtualMemoryBackend};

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

    /// An integrated GPU's free bytes leave out the page cache, and so are no limit.
    fn check_room(&self, size: usize) -> Result<()> {
        match self.free_bytes()? {
            Some(free) if size > free && !self.is_integrated() && self.overcommits() => {
                let message =
                    format!("cannot map {}: {self} has {} free", Bytes(size), Bytes(free));
                Err(Error::new(ErrorKind::OutOfMemory, message))
            }
            _ => Ok(()),
        }
    }

    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        page.release()
    }
}

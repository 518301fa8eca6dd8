//! The owner of one of the driver's ordinary allocations.

use std::fmt;

use crate::error::log_drop;
use crate::{Address, Bytes, Device, Error, ErrorKind, MemoryKind, PlainBackend, Result};

/// An ordinary allocation of the driver's, which needs no virtual memory.
///
/// Dropping it frees it at once, whatever work is queued.
pub struct PlainMemory<B: PlainBackend> {
    device: Device<B>,
    kind: MemoryKind,
    address: Address,
    size: usize,
    freed: bool,
}

impl<B: PlainBackend> PlainMemory<B> {
    /// Allocates `size` bytes with unspecified contents, at a multiple of 256.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if `size` is zero, [`ErrorKind::OutOfMemory`] if there is no
    /// room, and [`ErrorKind::Unsupported`] if the device has no memory of that kind.
    pub fn new(device: &Device<B>, kind: MemoryKind, size: usize) -> Result<Self> {
        // SAFETY: `with` checks the size.
        Self::with(device, kind, size, |b, index| unsafe { b.allocate(index, kind, size) })
    }

    /// As [`new`](Self::new) for [`MemoryKind::Host`], but faster on some drivers. The memory is only for copies: a
    /// kernel or a forked child may be unable to reach it.
    pub fn for_copies(device: &Device<B>, size: usize) -> Result<Self> {
        // SAFETY: `with` checks the size.
        Self::with(device, MemoryKind::Host, size, |b, index| unsafe {
            b.allocate_for_copies(index, size)
        })
    }

    fn with(
        device: &Device<B>,
        kind: MemoryKind,
        size: usize,
        allocate: impl FnOnce(&B, u32) -> Result<Address>,
    ) -> Result<Self> {
        if size == 0 {
            return Err(Error::invalid("cannot make a plain allocation of no bytes"));
        }
        // Drivers overcommit shared memory without bound, and then fail fatally.
        let most = if kind == MemoryKind::Host { 1 << 46 } else { device.total_bytes() };
        if size > most {
            let (size, most) = (Bytes(size), Bytes(most));
            let message = format!("cannot allocate {size}: {device} has at most {most} of {kind}");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        let address = device.counted_call(allocate)?;
        Ok(Self { device: device.clone(), kind, address, size, freed: false })
    }

    /// The device that it was allocated for.
    pub fn device(&self) -> &Device<B> {
        &self.device
    }

    /// Where it lies.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// Its first address. Unless it is [`MemoryKind::Device`], this is a pointer of the host's too.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Frees it. Dropping does the same, but cannot report.
    ///
    /// # Errors
    ///
    /// If the driver refuses, the memory is leaked.
    pub fn free(mut self) -> Result<()> {
        self.free_once()
    }

    fn free_once(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.freed, true) {
            return Ok(());
        }
        // SAFETY: this is the first free of what `new` allocated. Whoever queued work on it, in
        // `unsafe` code, promised to keep it until that work is done.
        self.device.counted_call(|b, index| unsafe { b.deallocate(index, self.kind, self.address) })
    }
}

impl<B: PlainBackend> Drop for PlainMemory<B> {
    fn drop(&mut self) {
        log_drop("a plain allocation", self.free_once());
    }
}

impl<B: PlainBackend> fmt::Debug for PlainMemory<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PlainMemory({} of {} at {})", Bytes(self.size), self.kind, self.address)
    }
}

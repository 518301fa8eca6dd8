//! The owner of a mapping.

use std::fmt;
use std::ops::Range;

use crate::error::log_drop;
use crate::peers::{Grant, PeerGroup};
use crate::{
    Access, Address, Bytes, CopyBackend, Device, Error, PhysicalMemory, Reservation, Result,
    VirtualMemoryBackend,
};

/// Physical memory at an address. It keeps both its memory and its reservation alive.
///
/// Dropping it unmaps at once, whatever work is queued.
pub struct Mapping<B: VirtualMemoryBackend> {
    /// Declared before the reservation, so that memory is released before addresses are freed.
    memory: PhysicalMemory<B>,
    reservation: Reservation<B>,
    offset: usize,
    /// The access of the memory's own device.
    access: Access,
    mapped: bool,
    group: Option<PeerGroup<B>>,
}

impl<B: VirtualMemoryBackend> Mapping<B> {
    pub(crate) fn new(
        reservation: Reservation<B>,
        offset: usize,
        memory: PhysicalMemory<B>,
    ) -> Self {
        Self { memory, reservation, offset, access: Access::None, mapped: true, group: None }
    }

    /// Its first address.
    pub fn address(&self) -> Address {
        self.reservation.address() + self.offset
    }

    /// Its size in bytes, which is that of its memory.
    pub fn size(&self) -> usize {
        self.memory.size()
    }

    /// The memory behind it.
    pub fn memory(&self) -> &PhysicalMemory<B> {
        &self.memory
    }

    /// Sets what `accessor`, its own device or a peer, may do with it.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `accessor` cannot reach this device's memory.
    pub fn set_access(&mut self, accessor: &Device<B>, access: Access) -> Result<()> {
        self.device().check_accessible_from(accessor)?;
        // SAFETY: the range is this one mapping, and the accessor was checked. Whoever queued
        // work on it, in `unsafe` code, promised to keep its access until that work is done.
        self.device().paging_call(|backend, index| unsafe {
            backend.set_access(index, self.address(), self.size(), accessor.index(), access)
        })?;
        if accessor == self.device() {
            self.access = access;
        }
        Ok(())
    }

    /// Gives every peer of `group`, present or later, the access that its own device has now.
    #[doc(hidden)]
    pub fn join(&mut self, group: &PeerGroup<B>) -> Result<()> {
        if self.group.is_some() || group.device() != self.device() {
            return Err(Error::invalid("a mapping can join one group of peers, of its own device"));
        }
        group.enter(Grant { address: self.address(), size: self.size(), access: self.access })?;
        self.group = Some(group.clone());
        Ok(())
    }

    /// Sets what its own device may do with it, and each peer of the group that it has joined.
    #[doc(hidden)]
    pub fn set_access_with_peers(&mut self, access: Access) -> Result<()> {
        self.set_access(&self.device().clone(), access)?;
        match &self.group {
            Some(group) => {
                group.enter(Grant { address: self.address(), size: self.size(), access })
            }
            None => Ok(()),
        }
    }

    /// What `accessor` may do with it, as the backend reports.
    pub fn access(&self, accessor: &Device<B>) -> Result<Access> {
        if !self.device().is_accessible_from(accessor)? {
            return Ok(Access::None);
        }
        // SAFETY: the address starts this mapping, and the accessor was checked.
        self.device()
            .call(|b, index| unsafe { b.get_access(index, self.address(), accessor.index()) })
    }

    pub(crate) fn check_pointer_query(&self) -> Result<()> {
        // SAFETY: the address starts this mapping, and each caller has made it of device memory.
        self.device().call(|b, index| unsafe { b.check_pointer_query(index, self.address()) })
    }

    /// Unmaps it. Dropping does the same, but cannot report.
    ///
    /// # Errors
    ///
    /// If the driver refuses, the memory and the reservation are leaked.
    pub fn unmap(mut self) -> Result<()> {
        self.unmap_or_leak()
    }

    /// Unmaps it, or hands it back, still usable, with the driver's error.
    pub fn try_unmap(mut self) -> Result<(), (Self, Error)> {
        self.unmap_in_place().map_err(|error| (self, error))
    }

    fn unmap_in_place(&mut self) -> Result<()> {
        if self.mapped {
            // SAFETY: the range is this one mapping. Whoever queued work on it, in `unsafe` code,
            // promised to keep it until that work is done.
            let unmap = || unsafe {
                self.device().counted_call(|b, index| b.unmap(index, self.address(), self.size()))
            };
            self.group.as_ref().map_or_else(unmap, |group| group.leave(self.address(), unmap))?;
            self.reservation.unclaim(self.offset, &self.memory);
            self.mapped = false;
        }
        Ok(())
    }

    fn unmap_or_leak(&mut self) -> Result<()> {
        self.unmap_in_place().inspect_err(|_| {
            // Neither may be given back to the driver while the mapping stands.
            std::mem::forget((self.memory.clone(), self.reservation.clone()));
            self.mapped = false;
        })
    }

    fn device(&self) -> &Device<B> {
        self.memory.device()
    }
}

impl<B: VirtualMemoryBackend + CopyBackend> Mapping<B> {
    /// Copies `bytes` to `offset`, and returns when the copy is done.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if they do not fit, or the mapping is
    /// not writable.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_copy(offset..offset.saturating_add(bytes.len()), Access::ReadWrite)?;
        // SAFETY: the range was checked, and `self` stays borrowed until the copy is done.
        unsafe { self.reservation.copy_stream()?.write(self.address() + offset, bytes) }
    }

    /// Copies the offsets `range` to the host.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` does not fit, or the
    /// mapping is not readable.
    pub fn read_to_vec(&self, range: Range<usize>) -> Result<Vec<u8>> {
        self.check_copy(range.clone(), Access::Read)?;
        // SAFETY: the range was checked, and `self` stays borrowed until the copy is done.
        unsafe {
            self.reservation.copy_stream()?.read_to_vec(self.address() + range.start, range.len())
        }
    }

    fn check_copy(&self, range: Range<usize>, needed: Access) -> Result<()> {
        let (size, access) = (self.size(), self.access);
        if range.start > range.end || range.end > size {
            return Err(Error::invalid(format!(
                "bytes {range:?} are not within a mapping of {size} bytes"
            )));
        }
        if access < needed {
            return Err(Error::invalid(format!(
                "the copy needs {needed:?} access, and the mapping has {access:?}"
            )));
        }
        Ok(())
    }
}

impl<B: VirtualMemoryBackend> Drop for Mapping<B> {
    fn drop(&mut self) {
        log_drop("a mapping", self.unmap_or_leak());
    }
}

impl<B: VirtualMemoryBackend> fmt::Debug for Mapping<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapping({} at {})", Bytes(self.size()), self.address())
    }
}

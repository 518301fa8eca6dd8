//! The owner of a range of addresses.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::device::Erased;
use crate::error::log_drop;
use crate::{
    Access, Address, Bytes, Device, Error, Mapping, PhysicalMemory, Result, Stream, StreamBackend,
    VirtualMemoryBackend,
};

/// A range of addresses, which costs no memory.
///
/// Clones share it. It is freed when the last clone and the last mapping in it are gone.
pub struct Reservation<B: VirtualMemoryBackend>(Arc<Inner<B>>);

struct Inner<B: VirtualMemoryBackend> {
    device: Device<B>,
    address: Address,
    size: usize,
    /// The start and end offset of each mapping, including those that could not be unmapped.
    mapped: Mutex<BTreeMap<usize, usize>>,
    /// Keeps the device's stream for blocking copies alive, from the first such copy on.
    copy_stream: Mutex<Option<Arc<Erased>>>,
}

impl<B: VirtualMemoryBackend> Reservation<B> {
    /// Reserves `size` bytes of addresses.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless `size` is a positive
    /// multiple of the granularity, and [`OutOfAddressSpace`](crate::ErrorKind::OutOfAddressSpace)
    /// if the driver refuses that many.
    pub fn new(device: &Device<B>, size: usize) -> Result<Self> {
        device.check_whole("reserve", size)?;
        // SAFETY: the size was checked above.
        let address =
            device.counted_call(|backend, index| unsafe { backend.reserve(index, size) })?;
        Ok(Self(Arc::new(Inner {
            device: device.clone(),
            address,
            size,
            mapped: Mutex::default(),
            copy_stream: Mutex::default(),
        })))
    }

    /// The device that it was reserved for.
    pub fn device(&self) -> &Device<B> {
        &self.0.device
    }

    /// Its first address.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Maps all of `memory` at `offset`, and gives its device `access`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `offset` is misaligned, the
    /// range is taken or does not fit, or `memory` is another device's.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `memory` is mapped already and the
    /// device has no aliasing. After any error, nothing has changed.
    pub fn map(
        &self,
        offset: usize,
        memory: &PhysicalMemory<B>,
        access: Access,
    ) -> Result<Mapping<B>> {
        self.device().process().check()?;
        self.claim(offset, memory)?;
        let (address, size) = (self.address() + offset, memory.size());
        // SAFETY: `claim` checked the range and the aliasing, and holds both for us.
        let mapped = self.device().paging_call(|backend, index| unsafe {
            backend.map(index, address, size, memory.handle())
        });
        if let Err(error) = mapped {
            self.unclaim(offset, memory);
            return Err(error);
        }
        let mut mapping = Mapping::new(self.clone(), offset, memory.clone());
        if access != Access::None {
            mapping.set_access(self.device(), access)?;
        }
        Ok(mapping)
    }

    /// Whether no mapping overlaps the offsets `range`. A mapping that the driver refused to
    /// unmap still counts.
    pub fn is_vacant(&self, range: Range<usize>) -> bool {
        self.device().process().check().is_ok() && overlap(&self.mapped(), range).is_none()
    }

    fn claim(&self, offset: usize, memory: &PhysicalMemory<B>) -> Result<()> {
        let refuse = |why: String| {
            let (size, offset) = (Bytes(memory.size()), Bytes(offset));
            Err(Error::invalid(format!("cannot map {size} at offset {offset}: {why}")))
        };
        if memory.device() != self.device() {
            let (theirs, ours) = (memory.device(), self.device());
            return refuse(format!("the memory is of {theirs}, the addresses of another, {ours}"));
        }
        if !offset.is_multiple_of(memory.granularity()) {
            return refuse(format!(
                "not a multiple of the {} granularity",
                Bytes(memory.granularity())
            ));
        }
        let Some(end) = offset.checked_add(memory.size()).filter(|&end| end <= self.size()) else {
            return refuse(format!("the reservation ends at {}", Bytes(self.size())));
        };
        let mut mapped = self.mapped();
        if let Some(start) = overlap(&mapped, offset..end) {
            return refuse(format!("it overlaps the mapping at offset {}", Bytes(start)));
        }
        memory.begin_mapping()?;
        mapped.insert(offset, end);
        Ok(())
    }

    pub(crate) fn unclaim(&self, offset: usize, memory: &PhysicalMemory<B>) {
        self.mapped().remove(&offset);
        memory.end_mapping();
    }

    fn mapped(&self) -> MutexGuard<'_, BTreeMap<usize, usize>> {
        self.0.mapped.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B: VirtualMemoryBackend + StreamBackend> Reservation<B> {
    /// The stream for blocking copies of memory that has no stream of its own. A device has one,
    /// which lives as long as any reservation that has asked for it. Nothing may make it wait.
    #[doc(hidden)]
    pub fn copy_stream(&self) -> Result<Stream<B>> {
        let mut shared = self.device().copy_stream()?;
        let found = shared.as_ref().and_then(|weak| weak.upgrade()?.downcast().ok());
        let stream = found.map_or_else(|| self.device().create_stream().map(Arc::new), Ok)?;
        let erased: Arc<Erased> = Arc::<Stream<B>>::clone(&stream);
        *shared = Some(Arc::downgrade(&erased));
        *self.0.copy_stream.lock().unwrap_or_else(PoisonError::into_inner) = Some(erased);
        Ok(Stream::clone(&stream))
    }
}

/// The start of a mapping that overlaps `range`.
fn overlap(mapped: &BTreeMap<usize, usize>, range: Range<usize>) -> Option<usize> {
    let (&start, &end) = mapped.range(..range.end).next_back()?;
    (end > range.start && !range.is_empty()).then_some(start)
}

impl<B: VirtualMemoryBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        // SAFETY: this is the range that was reserved. Every mapping holds a clone, so none is left.
        let freed =
            self.device.counted_call(|b, index| unsafe { b.free(index, self.address, self.size) });
        log_drop("a reservation", freed);
    }
}

impl<B: VirtualMemoryBackend> Clone for Reservation<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: VirtualMemoryBackend> fmt::Debug for Reservation<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reservation({} at {})", Bytes(self.size()), self.address())
    }
}

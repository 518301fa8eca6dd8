//! The record of reservations, physical memory and mappings, which checks every call against it.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{BorrowedFd, OwnedFd};

use pageloom_hal::{
    Access, Address, Bytes, Error, ErrorKind, Location, MemoryHandle, MemoryKind, MemoryOptions,
    Result,
};

use super::HostBuilder;
use super::os::{self, PageFile};
use super::tally::Tally;

pub(super) struct Pages {
    settings: HostBuilder,
    file: PageFile,
    held_bytes: Vec<usize>,
    pub tally: Option<Tally>,
    host_page_bytes: usize,
    reservations: BTreeMap<Address, usize>,
    memories: HashMap<MemoryHandle, Memory>,
    last_handle: u64,
    mappings: BTreeMap<Address, Mapping>,
    /// The size, kind and device of each plain allocation.
    plain: BTreeMap<Address, (usize, MemoryKind, u32)>,
}

enum Backing {
    /// This offset in the common file.
    Offset(u64),
    /// A file of its own, which other processes may have too.
    File(PageFile),
}

struct Memory {
    backing: Backing,
    size: usize,
    /// An import counts against nothing.
    charged: Option<Charged>,
    mapping_count: usize,
}

/// Whose size memory counts against.
#[derive(Clone, Copy)]
enum Charged {
    Device(u32),
    Host,
}

struct Mapping {
    size: usize,
    memory: MemoryHandle,
    /// For each device.
    access: Vec<Access>,
}

fn require(condition: bool, rule: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::invalid(rule)) }
}

const NO_SUCH_MEMORY: &str = "the handle names no physical memory";

impl Pages {
    pub(super) fn new(settings: &HostBuilder) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            file: PageFile::new()?,
            held_bytes: vec![0; settings.device_count as usize],
            tally: match &settings.shared_through {
                Some(file) => Some(Tally::open(file, settings.device_count)?),
                None => None,
            },
            host_page_bytes: 0,
            reservations: BTreeMap::new(),
            memories: HashMap::new(),
            last_handle: 0,
            mappings: BTreeMap::new(),
            plain: BTreeMap::new(),
        })
    }

    pub(super) fn free_bytes(&self, device: u32) -> usize {
        let of_others = self.tally.as_ref().map_or(0, |tally| tally.held_by_others(device));
        self.settings.device_bytes.saturating_sub(self.held_bytes[device as usize] + of_others)
    }

    /// Tells the other processes what this one holds of `device`, with `more` bytes that it is about to take.
    fn publish(&self, device: u32, more: usize) {
        if let Some(tally) = &self.tally {
            tally.set(device, self.held_bytes[device as usize].saturating_add(more));
        }
    }

    pub(super) fn free_host_bytes(&self) -> Option<usize> {
        self.settings.host_bytes.map(|bytes| bytes - self.host_page_bytes)
    }

    fn count_of(&mut self, charged: Charged) -> &mut usize {
        match charged {
            Charged::Device(device) => &mut self.held_bytes[device as usize],
            Charged::Host => &mut self.host_page_bytes,
        }
    }

    pub(super) fn reserve(&mut self, size: usize) -> Result<Address> {
        self.require_whole(size)?;
        let address = os::reserve(size, self.settings.granularity)?;
        self.reservations.insert(address, size);
        Ok(address)
    }

    pub(super) fn free(&mut self, address: Address, size: usize) -> Result<()> {
        require(
            self.reservations.get(&address) == Some(&size),
            "the range is not one reservation",
        )?;
        require(self.is_vacant(address, size), "the reservation still has a mapping")?;
        // SAFETY: the range is a reservation of ours, with nothing in it.
        unsafe { os::free(address, size) }?;
        self.reservations.remove(&address);
        Ok(())
    }

    pub(super) fn create(
        &mut self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        self.require_whole(size)?;
        let charged = Some(match options.location {
            Location::Device => {
                self.require_room(device, size).map(|()| Charged::Device(device))?
            }
            _ if self.free_host_bytes().is_none_or(|free| size <= free) => Charged::Host,
            _ => {
                return Err(Error::new(
                    ErrorKind::OutOfMemory,
                    "the host has no room for the page",
                ));
            }
        });
        let backing = match options.exportable {
            true => Backing::File(PageFile::sealed(size)?),
            false => Backing::Offset(self.file.append(size)?),
        };
        Ok(self.add(Memory { backing, size, charged, mapping_count: 0 }))
    }

    pub(super) fn export(&self, handle: MemoryHandle) -> Result<OwnedFd> {
        match self.memories.get(&handle).map(|memory| &memory.backing) {
            Some(Backing::File(file)) => file.export(),
            _ => Err(Error::invalid("the handle names no exportable memory")),
        }
    }

    pub(super) fn import(
        &mut self,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle> {
        self.require_whole(size)?;
        let backing = Backing::File(PageFile::import(descriptor, size)?);
        Ok(self.add(Memory { backing, size, charged: None, mapping_count: 0 }))
    }

    fn add(&mut self, memory: Memory) -> MemoryHandle {
        if let Some(charged) = memory.charged {
            *self.count_of(charged) += memory.size;
        }
        self.last_handle += 1;
        self.memories.insert(MemoryHandle(self.last_handle), memory);
        MemoryHandle(self.last_handle)
    }

    pub(super) fn allocate(
        &mut self,
        device: u32,
        kind: MemoryKind,
        size: usize,
    ) -> Result<Address> {
        let charge = if kind == MemoryKind::Device { size } else { 0 };
        self.require_room(device, charge)?;
        let address = os::allocate(size)?;
        self.held_bytes[device as usize] += charge;
        self.plain.insert(address, (size, kind, device));
        Ok(address)
    }

    /// # Safety
    ///
    /// As for `unmap`.
    pub(super) unsafe fn deallocate(&mut self, kind: MemoryKind, address: Address) -> Result<()> {
        let found = self.plain.get(&address).filter(|found| found.1 == kind);
        let &(size, _, device) = found
            .ok_or_else(|| Error::invalid("the address is no plain allocation of that kind"))?;
        // SAFETY: the range is an allocation of ours, and the caller answers for its users.
        unsafe { os::free(address, size) }?;
        self.plain.remove(&address);
        self.held_bytes[device as usize] -= if kind == MemoryKind::Device { size } else { 0 };
        self.publish(device, 0);
        Ok(())
    }

    pub(super) fn release(&mut self, handle: MemoryHandle) -> Result<()> {
        let memory = self.memories.get(&handle).ok_or_else(|| Error::invalid(NO_SUCH_MEMORY))?;
        require(memory.mapping_count == 0, "the memory is still mapped")?;
        if let Backing::Offset(offset) = memory.backing {
            self.file.discard(offset, memory.size)?;
        }
        if let Memory { charged: Some(charged), size, .. } = *memory {
            *self.count_of(charged) -= size;
            if let Charged::Device(device) = charged {
                self.publish(device, 0);
            }
        }
        self.memories.remove(&handle);
        Ok(())
    }

    pub(super) fn map(
        &mut self,
        address: Address,
        size: usize,
        handle: MemoryHandle,
    ) -> Result<()> {
        let reservation = self.reservations.range(..=address).next_back();
        let room =
            reservation.map_or(0, |(&start, &len)| (start + len).0.saturating_sub(address.0));
        require(size as u64 <= room, "the range is not within a reservation")?;
        require(
            address.0.is_multiple_of(self.settings.granularity as u64),
            "the address is misaligned",
        )?;
        require(self.is_vacant(address, size), "the range overlaps a mapping")?;
        let memory =
            self.memories.get_mut(&handle).ok_or_else(|| Error::invalid(NO_SUCH_MEMORY))?;
        require(memory.size == size, "memory must be mapped whole")?;
        if memory.mapping_count > 0 && !self.settings.aliasing {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the memory is already mapped, and aliasing is off",
            ));
        }
        let (file, offset) = match &memory.backing {
            Backing::Offset(offset) => (&self.file, *offset),
            Backing::File(file) => (file, 0),
        };
        // SAFETY: the range was just found to be a vacant part of a reservation.
        unsafe { file.map(address, size, offset) }?;
        memory.mapping_count += 1;
        let access = vec![Access::None; self.held_bytes.len()];
        self.mappings.insert(address, Mapping { size, memory: handle, access });
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing but queued work, which checks its addresses, uses the range.
    pub(super) unsafe fn unmap(&mut self, address: Address, size: usize) -> Result<()> {
        let handle = self.whole_mapping(address, size)?.memory;
        // SAFETY: the range is a mapping of ours, and the caller answers for its users.
        unsafe { os::unmap(address, size) }?;
        self.mappings.remove(&address);
        self.memories.entry(handle).and_modify(|memory| memory.mapping_count -= 1);
        Ok(())
    }

    /// # Safety
    ///
    /// As for `unmap`.
    pub(super) unsafe fn set_access(
        &mut self,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        let mapping = self.whole_mapping(address, size)?;
        let mut all = mapping.access.clone();
        all[accessor as usize] = access;
        // The devices share one process, so the page table gets the most that any may do.
        let most = all.iter().copied().max().unwrap_or(access);
        // SAFETY: the range is a mapping of ours, and the caller answers for its users.
        unsafe { os::protect(address, size, most) }?;
        mapping.access = all;
        Ok(())
    }

    pub(super) fn access(&self, address: Address, accessor: u32) -> Result<Access> {
        let (_, mapping) = self
            .mapping_around(address)
            .ok_or_else(|| Error::invalid("the address is not mapped"))?;
        Ok(mapping.access[accessor as usize])
    }

    /// Whether `device` has at least `needed` access to each of `len` bytes at `address`.
    pub(super) fn allows(
        &self,
        device: u32,
        mut address: Address,
        len: usize,
        needed: Access,
    ) -> bool {
        let end = address.0.saturating_add(len as u64);
        let plain = self.plain.range(..=address).next_back();
        if plain.is_some_and(|(&start, &(size, ..))| end <= (start + size).0) {
            return true;
        }
        while address.0 < end {
            match self.mapping_around(address) {
                Some((start, mapping)) if mapping.access[device as usize] >= needed => {
                    address = start + mapping.size
                }
                _ => return false,
            }
        }
        true
    }

    fn mapping_around(&self, address: Address) -> Option<(Address, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address < start + mapping.size).then_some((start, mapping))
    }

    fn whole_mapping(&mut self, address: Address, size: usize) -> Result<&mut Mapping> {
        let mapping = self.mappings.get_mut(&address).filter(|mapping| mapping.size == size);
        mapping.ok_or_else(|| Error::invalid("the range is not exactly one mapping"))
    }

    fn is_vacant(&self, address: Address, size: usize) -> bool {
        let last = self.mappings.range(..address + size).next_back();
        last.is_none_or(|(&start, mapping)| start + mapping.size <= address)
    }

    fn require_room(&self, device: u32, size: usize) -> Result<()> {
        // Each process writes before it reads, so two cannot both take the last bytes.
        self.publish(device, size.min(self.settings.device_bytes));
        if size <= self.free_bytes(device) {
            return Ok(());
        }
        self.publish(device, 0);
        let (size, free) = (Bytes(size), Bytes(self.free_bytes(device)));
        let message = format!("cannot create {size}: host device {device} has {free} free");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    fn require_whole(&self, size: usize) -> Result<()> {
        if !self.settings.virtual_memory {
            return Err(Error::new(ErrorKind::Unsupported, "virtual memory is switched off"));
        }
        let whole = size > 0 && size.is_multiple_of(self.settings.granularity);
        require(whole, "the size is not a positive multiple of the granularity")
    }
}

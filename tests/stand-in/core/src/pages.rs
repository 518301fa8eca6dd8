//! The host backend's addresses and memory, with the tables that a driver's rules are judged by.
//!
//! The host backend checks each call and each piece of queued work against its own record. So no
//! call here can be unsound, short of the application using an address that it has given back.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use pageloom_backends::HostBackend;
use pageloom_hal::{
    Access, Address, Error, ErrorKind, MemoryHandle, MemoryKind, MemoryOptions, PlainBackend,
    Result, VirtualMemoryBackend,
};

use crate::Counted;

/// Physical memory. It is released when no handle and no mapping holds it.
pub struct Memory {
    /// The device that it was made for.
    pub device: u32,
    /// Its size.
    pub size: usize,
    /// How it was made.
    pub options: MemoryOptions,
    /// What else a driver was asked for when it was made, in that driver's own terms.
    pub flags: AtomicU32,
    host: HostBackend,
    handle: MemoryHandle,
    _counted: Counted,
}

impl Memory {
    /// A new descriptor of it, if it is exportable.
    pub fn export(&self) -> Result<OwnedFd> {
        // SAFETY: the host backend checks the handle.
        unsafe { self.host.export(self.device, self.handle) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: every mapping holds the memory, so none is left. This fails only during exit.
        let _ = unsafe { self.host.release(self.device, self.handle) };
    }
}

/// All of one piece of memory, at an address.
pub struct Mapping {
    /// Its addresses.
    pub range: Range<u64>,
    /// What stands behind them.
    pub memory: Arc<Memory>,
    _counted: Counted,
}

struct Reservation {
    size: usize,
    /// The host backend's reservation, which has room to align this one.
    padded: (Address, usize),
    _counted: Counted,
}

struct Allocation {
    size: usize,
    kind: MemoryKind,
    device: u32,
    _counted: Counted,
}

/// Every reservation, mapping and plain allocation, by its first address.
pub struct Pages {
    host: HostBackend,
    address_bytes: usize,
    reservations: BTreeMap<u64, Reservation>,
    mappings: BTreeMap<u64, Mapping>,
    allocations: BTreeMap<u64, Allocation>,
}

/// The entry whose bytes include `address`, and those bytes.
fn around<T>(
    table: &BTreeMap<u64, T>,
    address: u64,
    size: fn(&T) -> usize,
) -> Option<(Range<u64>, &T)> {
    let (&start, entry) = table.range(..=address).next_back()?;
    Some((start..start + size(entry) as u64, entry)).filter(|found| address < found.0.end)
}

impl Pages {
    pub(crate) fn new(host: &HostBackend, address_bytes: usize) -> Self {
        let (reservations, mappings, allocations) = Default::default();
        Self { host: host.clone(), address_bytes, reservations, mappings, allocations }
    }

    /// Reserves addresses. `alignment` is a multiple of the granularity.
    pub fn reserve(&mut self, size: usize, alignment: usize) -> Result<u64> {
        let reserved: usize = self.reservations.values().map(|each| each.size).sum();
        if size > self.address_bytes - reserved {
            return Err(Error::new(ErrorKind::OutOfAddressSpace, "too few addresses are left"));
        }
        let padded_size = size.saturating_add(alignment);
        // SAFETY: the host backend checks the size.
        let padded = (unsafe { self.host.reserve(0, padded_size) }?, padded_size);
        let start = padded.0.0.next_multiple_of(alignment as u64);
        let reservation = Reservation { size, padded, _counted: Counted::new("reservations") };
        self.reservations.insert(start, reservation);
        Ok(start)
    }

    /// Frees exactly one reservation that has no mapping.
    pub fn free(&mut self, start: u64, size: usize) -> Result<()> {
        let found = self.reservations.get(&start).filter(|found| found.size == size);
        let (address, size) = found.ok_or_else(|| Error::invalid("no such reservation"))?.padded;
        // SAFETY: the host backend checks that it is empty.
        unsafe { self.host.free(0, address, size) }?;
        self.reservations.remove(&start);
        Ok(())
    }

    /// The reservation that includes `address`.
    pub fn reservation_around(&self, address: u64) -> Option<Range<u64>> {
        around(&self.reservations, address, |found| found.size).map(|found| found.0)
    }

    /// The range, if it is not empty and lies in one reservation.
    pub fn reserved(&self, start: u64, size: usize) -> Option<Range<u64>> {
        let end = start.checked_add(size as u64)?;
        (size > 0 && end <= self.reservation_around(start)?.end).then_some(start..end)
    }

    /// Creates physical memory.
    pub fn create(&self, device: u32, size: usize, options: MemoryOptions) -> Result<Arc<Memory>> {
        // SAFETY: the host backend checks the size.
        let handle = unsafe { self.host.create(device, size, options) }?;
        Ok(self.own(device, size, options, handle))
    }

    /// The memory behind a descriptor, which the caller keeps.
    pub fn import(&self, device: u32, descriptor: BorrowedFd<'_>) -> Result<Arc<Memory>> {
        let file = descriptor.try_clone_to_owned().and_then(|own| File::from(own).metadata());
        let size = file.map_err(|error| Error::invalid(error.to_string()))?.len() as usize;
        // SAFETY: the host backend checks that the descriptor is an export of its kind.
        let handle = unsafe { self.host.import(device, descriptor, size) }?;
        Ok(self.own(device, size, MemoryOptions::default(), handle))
    }

    fn own(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
        handle: MemoryHandle,
    ) -> Arc<Memory> {
        let (host, _counted) = (self.host.clone(), Counted::new("memories"));
        Arc::new(Memory { device, size, options, flags: 0.into(), host, handle, _counted })
    }

    /// Maps all of `memory` at vacant addresses, with no access.
    pub fn map(&mut self, start: u64, memory: &Arc<Memory>) -> Result<()> {
        let range = self.reserved(start, memory.size);
        let range = range.ok_or_else(|| Error::invalid("the range is not reserved"))?;
        // SAFETY: the host backend checks that the range is vacant.
        unsafe { self.host.map(memory.device, Address(start), memory.size, memory.handle) }?;
        let (memory, _counted) = (Arc::clone(memory), Counted::new("mappings"));
        self.mappings.insert(start, Mapping { range, memory, _counted });
        Ok(())
    }

    /// Removes the mapping that starts at `start`, and waits for nothing. Queued work that then
    /// touches it loses the device.
    pub fn unmap(&mut self, start: u64) -> Result<()> {
        // SAFETY: queued work checks its addresses when it runs.
        unsafe { self.host.unmap(0, Address(start), self.size_at(start)) }?;
        self.mappings.remove(&start);
        Ok(())
    }

    /// Sets what `device` may do with the mapping that starts at `start`.
    pub fn grant(&self, start: u64, device: u32, access: Access) -> Result<()> {
        // SAFETY: as in `unmap`.
        unsafe { self.host.set_access(0, Address(start), self.size_at(start), device, access) }
    }

    /// What `device` may do with the mapping that includes `address`.
    pub fn access(&self, address: u64, device: u32) -> Result<Access> {
        // SAFETY: the host backend checks that the address is mapped.
        unsafe { self.host.get_access(0, Address(address), device) }
    }

    fn size_at(&self, start: u64) -> usize {
        self.mappings.get(&start).map_or(0, |mapping| mapping.memory.size)
    }

    /// The mapping that includes `address`.
    pub fn mapping_around(&self, address: u64) -> Option<&Mapping> {
        around(&self.mappings, address, |found| found.memory.size).map(|found| found.1)
    }

    /// The mappings that overlap `range`, in order.
    pub fn mappings_in(&self, range: Range<u64>) -> impl Iterator<Item = &Mapping> {
        let first = self.mapping_around(range.start).map_or(range.start, |it| it.range.start);
        self.mappings.range(first..range.end).map(|(_, mapping)| mapping)
    }

    /// The start of each mapping in `range`, unless the range takes in only part of one.
    pub fn whole_mappings_in(&self, range: Range<u64>) -> Option<Vec<u64>> {
        let inside = |it: &Range<u64>| range.start <= it.start && it.end <= range.end;
        self.mappings_in(range.clone())
            .map(|it| inside(&it.range).then_some(it.range.start))
            .collect()
    }

    /// Makes a plain allocation, aligned to a page of the host.
    pub fn allocate(&mut self, device: u32, kind: MemoryKind, size: usize) -> Result<u64> {
        if size == 0 {
            return Err(Error::invalid("an allocation has at least one byte"));
        }
        // SAFETY: the host backend fails on a size that is too large.
        let start = unsafe { self.host.allocate(device, kind, size) }?.0;
        let _counted = Counted::new("allocations");
        self.allocations.insert(start, Allocation { size, kind, device, _counted });
        Ok(start)
    }

    /// Frees the plain allocation that starts at `start`, and waits for nothing.
    pub fn deallocate(&mut self, start: u64) -> Result<()> {
        let found = self.allocations.get(&start);
        let found = found.ok_or_else(|| Error::invalid("no such allocation"))?;
        // SAFETY: as in `unmap`.
        unsafe { self.host.deallocate(found.device, found.kind, Address(start)) }?;
        self.allocations.remove(&start);
        Ok(())
    }

    /// The bytes of the plain allocations in the memory of `device`.
    pub fn allocated_bytes(&self, device: u32) -> usize {
        let is_there = |it: &&Allocation| (it.device, it.kind) == (device, MemoryKind::Device);
        self.allocations.values().filter(is_there).map(|it| it.size).sum()
    }

    /// The bytes, kind and device of the plain allocation that includes `address`.
    pub fn allocation_around(&self, address: u64) -> Option<(Range<u64>, MemoryKind, u32)> {
        let (range, found) = around(&self.allocations, address, |found| found.size)?;
        Some((range, found.kind, found.device))
    }
}

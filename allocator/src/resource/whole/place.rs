//! Finds or makes the mapping of a new block.

use pageloom_hal::{
    Access, Address, Bytes, Error, ErrorKind, Mapping, MemoryOptions, PhysicalMemory, Reservation,
    Result, Stream,
};

use super::WholeResource;
use crate::base::{AllocatorBackend, Request};
use crate::engine::{Freed, Memory, OwnMapping};
use crate::resource::MemoryResource;
use crate::segment::PageSource;

impl<B: AllocatorBackend> WholeResource<B> {
    /// Allocates `len` bytes at `offset` in the caller's `reservation`. Free the block with
    /// [`deallocate_raw`](MemoryResource::deallocate_raw), with any alignment.
    ///
    /// If a freed block or a removed alias is still mapped there and cannot be reused, the call waits for its
    /// work. It fails instead during a capture, or where waits are
    /// [forbidden](crate::AllocatorBuilder::waits).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if `offset` is not a multiple of the granularity, or the block
    /// would overlap a live mapping or the reservation's end. Nothing has changed then.
    pub fn allocate_at(
        &self,
        reservation: &Reservation<B>,
        offset: usize,
        len: usize,
        stream: &Stream<B>,
    ) -> Result<Address> {
        let size = self.size_for(len, stream)?;
        let address = self.check_slice(reservation, offset, size)?;
        let is_there = |old: &OwnMapping<B>| old.range() == (address..address + size);
        let home = match self.reuse(stream, is_there)? {
            Some(home) => home,
            None => {
                self.vacate(reservation, offset, size)?;
                self.map_new(reservation.clone(), offset, size, false)?
            }
        };
        self.add_record(home, len, stream)
    }

    pub(super) fn place_anywhere(
        &self,
        request: Request,
        stream: &Stream<B>,
    ) -> Result<OwnMapping<B>> {
        let (size, alignment) = (self.size_for(request.len, stream)?, request.alignment as u64);
        let fits = |old: &OwnMapping<B>| {
            old.is_own
                && old.mapping.size() == size
                && old.mapping.address().0.is_multiple_of(alignment)
        };
        if let Some(home) = self.reuse(stream, fits)? {
            return Ok(home);
        }
        let padding = request.alignment.saturating_sub(self.device().granularity().recommended);
        let reservation = Reservation::new(self.device(), size + padding)?;
        let start = reservation.address().0;
        self.map_new(reservation, (start.next_multiple_of(alignment) - start) as usize, size, true)
    }

    fn size_for(&self, len: usize, stream: &Stream<B>) -> Result<usize> {
        self.0.allocator.check_stream(stream)?;
        let (device, unit) = (self.device(), self.device().granularity().recommended);
        if len > device.total_bytes() {
            let (len, total) = (Bytes(len), Bytes(device.total_bytes()));
            let message = format!("cannot allocate {len}: {device} has {total} in all");
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(len.max(1).next_multiple_of(unit))
    }

    /// The address of `size` bytes at `offset`, if the reservation has them.
    pub(super) fn check_slice(
        &self,
        reservation: &Reservation<B>,
        offset: usize,
        size: usize,
    ) -> Result<Address> {
        let unit = self.device().granularity().minimum;
        let why = if reservation.device() != self.device() {
            format!("the reservation is not one of {}", self.device())
        } else if !offset.is_multiple_of(unit) {
            format!("not a multiple of the {} granularity", Bytes(unit))
        } else if offset.checked_add(size).is_none_or(|end| end > reservation.size()) {
            format!("the reservation ends at {}", Bytes(reservation.size()))
        } else {
            return Ok(reservation.address() + offset);
        };
        Err(Error::invalid(format!(
            "cannot map {} at offset {}: {why}",
            Bytes(size),
            Bytes(offset)
        )))
    }

    /// Waits for the deferred mappings in a slice, and unmaps them. Fails if a live mapping overlaps the
    /// slice.
    pub(super) fn vacate(
        &self,
        reservation: &Reservation<B>,
        offset: usize,
        size: usize,
    ) -> Result<()> {
        let start = reservation.address() + offset;
        let overlaps =
            |old: &OwnMapping<B>| old.range().start < start + size && start < old.range().end;
        let table = self.table()?;
        let last = table.records.range(..start + size).next_back().map(|(&address, _)| address);
        let last =
            last.max(table.aliases.range(..start + size).next_back().map(|(&address, _)| address));
        let is_live = last.and_then(|address| table.placement(address)).is_some_and(overlaps);
        drop(table);
        if !is_live {
            let is_there = |freed: &Freed<B>| freed.mapping().is_some_and(overlaps);
            self.0.allocator.own_memory().drain_for("map over a freed block", is_there)?;
        }
        if reservation.is_vacant(offset..offset + size) {
            return Ok(());
        }
        let (size, offset) = (Bytes(size), Bytes(offset));
        Err(Error::invalid(format!(
            "cannot map {size} at offset {offset}: it overlaps a live mapping"
        )))
    }

    /// A freed block that `fits`, and that `stream` can use at once.
    fn reuse(
        &self,
        stream: &Stream<B>,
        fits: impl Fn(&OwnMapping<B>) -> bool,
    ) -> Result<Option<OwnMapping<B>>> {
        let allocator = &self.0.allocator;
        let fits = |freed: &Freed<B>| {
            freed.owner == self.0.id
                && !self.0.exportable
                && matches!(&freed.memory, Memory::Whole(old) if fits(old) && old.is_private())
        };
        let Some(Memory::Whole(mut home)) = allocator.own_memory().reuse(stream.id(), fits)? else {
            return Ok(None);
        };
        if let Err(error) = allocator.own_memory().count_live(home.mapping.size()) {
            // Work may still use it.
            std::mem::forget(home);
            return Err(error);
        }
        home.is_exposed = false;
        Ok(Some(home))
    }

    /// Maps `memory` for this device and for the allocator's peers.
    pub(super) fn map(
        &self,
        reservation: &Reservation<B>,
        offset: usize,
        memory: &PhysicalMemory<B>,
    ) -> Result<Mapping<B>> {
        let mut mapping = reservation.map(offset, memory, Access::ReadWrite)?;
        mapping.join(&self.0.allocator.engine().peers).map(|()| mapping)
    }

    fn map_new(
        &self,
        reservation: Reservation<B>,
        offset: usize,
        size: usize,
        is_own: bool,
    ) -> Result<OwnMapping<B>> {
        let (allocator, is_ours) = (&self.0.allocator, |freed: &Freed<B>| freed.owner == self.0.id);
        let is_a_block = |freed: &Freed<B>| is_ours(freed) && freed.size() > 0;
        if self.defers_too_much() {
            allocator.own_memory().release_complete(is_ours)?;
        }
        while self.defers_too_much() && allocator.own_memory().release_oldest(is_a_block)? {
            // A removed alias can still hold that block's memory, so release the aliases too.
            allocator.own_memory().release_complete(is_ours)?;
        }

        // A network library registers a block by the mechanism of an export, so it needs that capability.
        let options = MemoryOptions::default().registrable(self.device().capabilities().export);
        // Intel's driver reports a lack of memory only at the map, so the retries include the map.
        let mapping = allocator.own_memory().create(size, |ledger| {
            let memory = ledger.create(size, options.exportable(self.0.exportable))?;
            let mapped = self.map(&reservation, offset, &memory);
            // Report the map's error. Memory that is not released still counts as held.
            mapped.inspect_err(|_| drop(ledger.give_back(memory)))
        })?;
        Ok(OwnMapping::new(mapping, reservation, is_own))
    }
}

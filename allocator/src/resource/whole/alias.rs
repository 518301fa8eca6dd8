//! Second addresses of live blocks, in the caller's reservations.

use pageloom_hal::{Address, Bytes, Error, ErrorKind, Reservation, Result, Stream};

use super::WholeResource;
use crate::base::{AllocatorBackend, check_other_stream, no_such_block};
use crate::engine::{Freed, Memory, OwnMapping};
use crate::owners;
use crate::resource::MemoryResource;

impl<B: AllocatorBackend> WholeResource<B> {
    /// Maps the live block that starts at `block` once more, at `offset` in the caller's
    /// `reservation`, for work on `stream`. Returns the alias's address. From now on the block
    /// counts as used on `stream`, as after [`record_stream`](crate::Allocation::record_stream).
    ///
    /// If the block's [`Allocation`](crate::Allocation) is dropped, the block stays live until the alias is
    /// removed. The block's streams must live until then.
    ///
    /// If a freed block or a removed alias is still mapped there and cannot be reused, the call waits for its
    /// work, as [`allocate_at`](Self::allocate_at) does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device has no aliasing, which [`allocate_at`](Self::allocate_at)
    /// does not need. [`ErrorKind::InvalidArgument`] if no live block starts at `block`. Otherwise as for
    /// `allocate_at`.
    pub fn add_alias(
        &self,
        block: Address,
        reservation: &Reservation<B>,
        offset: usize,
        stream: &Stream<B>,
    ) -> Result<Address> {
        let (device, own_memory) = (self.device(), self.0.allocator.own_memory());
        check_other_stream(device, stream)?;
        if !device.capabilities().aliasing {
            let message = format!("{device} lacks the capability `aliasing`, to map memory twice");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let size = self.table()?.records.get(&block).map(|record| record.home.mapping.size());
        let size = size.ok_or_else(|| no_such_block(block))?;
        let address = self.check_slice(reservation, offset, size)?;

        let mut vacated = false;
        loop {
            let mut guard = self.table()?;
            let table = &mut *guard;
            let record = table.records.get_mut(&block).ok_or_else(|| no_such_block(block))?;
            let memory = record.home.mapping.memory();
            // Reusing a removed alias of this block needs no fence: its streams are among the block's.
            let is_same = |freed: &Freed<B>| {
                matches!(&freed.memory, Memory::Alias(OwnMapping { mapping, .. })
                    if (mapping.address(), mapping.memory().handle()) == (address, memory.handle()))
            };
            let alias = match own_memory.reuse_all(is_same)?.pop() {
                Some(alias) => alias,
                None if vacated => {
                    let mapping = self.map(reservation, offset, memory)?;
                    OwnMapping::new(mapping, reservation.clone(), false)
                }
                None => {
                    drop(guard);
                    self.vacate(reservation, offset, size)?;
                    vacated = true;
                    continue;
                }
            };
            record.aliases.push(alias);
            record.users.add(stream);
            table.aliases.insert(address, block);
            self.add_to_index(address, record.len);
            return Ok(address);
        }
    }

    /// Removes the alias of `len` bytes at `alias`, and does not wait. The alias stays mapped until the work
    /// that is queued on `stream` and on the block's other streams has finished.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] unless a live alias starts at `alias`, and `len` is its block's length
    /// or the size of its mapping. Nothing has changed then.
    pub fn remove_alias(&self, alias: Address, len: usize, stream: &Stream<B>) -> Result<()> {
        check_other_stream(self.device(), stream)?;
        let table = &mut *self.table()?;
        let record = table.aliases.get(&alias).and_then(|block| table.records.get_mut(block));
        let record =
            record.ok_or_else(|| Error::invalid(format!("no live alias starts at {alias}")))?;
        if len != record.len && len != record.home.mapping.size() {
            let (len, whole) = (Bytes(len), Bytes(record.len));
            return Err(Error::invalid(format!("the alias at {alias} has {whole}, not {len}")));
        }
        table.aliases.remove(&alias);
        owners::remove_block(alias);
        record.users.add(stream);
        for old in record.aliases.extract_if(.., |old| old.mapping.address() == alias) {
            record.users.free(vec![Memory::Alias(old)], self.0.id, &self.0.allocator);
        }
        let block = record.home.mapping.address();
        self.end_if_unreachable(table, block);
        Ok(())
    }
}

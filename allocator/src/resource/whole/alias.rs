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
    /// An alias keeps the block of a dropped [`Allocation`](crate::Allocation) live until it is
    /// removed, and the block's streams must live until then.
    ///
    /// If a freed block or a removed alias is pending there and cannot be revived, it waits for that,
    /// as [`allocate_at`](Self::allocate_at) does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device has no aliasing; [`allocate_at`](Self::allocate_at)
    /// works even there. Otherwise as for `allocate_at`, or if no live block starts at `block`.
    pub fn add_alias(
        &self,
        block: Address,
        reservation: &Reservation<B>,
        offset: usize,
        stream: &Stream<B>,
    ) -> Result<Address> {
        let (device, own_memory) = (self.device(), self.0.accounts.own_memory());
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
            // The streams that used it before are among the block's, so it needs no fence.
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

    /// Removes the alias of `len` bytes at `alias`, behind the work that is queued on `stream` and
    /// on the block's other streams. It does not wait for that work.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] unless that is exactly a live alias: `len` is its block's
    /// length, or the size of its mapping. Nothing has changed then.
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
            record.users.free(vec![Memory::Alias(old)], self.0.id, &self.0.accounts);
        }
        let block = record.home.mapping.address();
        self.end_if_unreachable(table, block);
        Ok(())
    }
}

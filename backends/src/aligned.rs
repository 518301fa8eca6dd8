//! Aligned reservations, from a driver that promises no alignment.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pageloom_hal::{Address, Result};

/// A device, and the first address of a reservation that a caller was given.
type Key = (u32, Address);

/// The driver's own range around each reservation that had to be padded.
#[derive(Default)]
pub(crate) struct PaddedReservations(Mutex<HashMap<Key, (Address, usize)>>);

impl PaddedReservations {
    /// Reserves `size` bytes at a multiple of `alignment`. `reserve` and `free` are the driver's calls, and
    /// `free` gets only a whole range from `reserve`.
    pub(crate) fn reserve(
        &self,
        device: u32,
        size: usize,
        alignment: usize,
        reserve: impl Fn(usize) -> Result<Address>,
        free: impl Fn(Address, usize) -> Result<()>,
    ) -> Result<Address> {
        let address = reserve(size)?;
        if address.0.is_multiple_of(alignment as u64) {
            return Ok(address);
        }
        free(address, size)?;
        let start = reserve(size + alignment)?;
        let address = Address(start.0.next_multiple_of(alignment as u64));
        self.table().insert((device, address), (start, size + alignment));
        Ok(address)
    }

    /// Passes `free` the driver's own range of a reservation.
    pub(crate) fn free(
        &self,
        device: u32,
        address: Address,
        size: usize,
        free: impl Fn(Address, usize) -> Result<()>,
    ) -> Result<()> {
        // Locked throughout: as soon as the range is free, another thread can get its addresses.
        let mut table = self.table();
        let (start, size) = table.get(&(device, address)).copied().unwrap_or((address, size));
        free(start, size)?;
        table.remove(&(device, address));
        Ok(())
    }

    fn table(&self) -> MutexGuard<'_, HashMap<Key, (Address, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

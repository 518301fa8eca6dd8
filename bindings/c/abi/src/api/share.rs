//! Sharing blocks between processes.

use std::ffi::{c_char, c_int, c_void};

use pageloom::hal::Access;
use pageloom::share::{Import, Ticket, export_in_place, send_in_place};
use pageloom::{Address, Error};

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, place, text};
use crate::state::devices::{on_its_device, setup_for_driver, state_of};
use crate::state::owned::{Held, Owned};
use crate::state::pools::PAGELOOM_ALLOCATOR;

/// A flag: the importer can only read.
pub const PAGELOOM_READ_ONLY: u32 = 0x0020001;
/// A flag of `pageloom_export`: the ticket is for one importer, and keeps the memory until it is
/// opened or withdrawn, after the free too. That suits a block that is sent through a queue.
pub const PAGELOOM_EXPORT_ONCE: u32 = 0x0040002;
/// A flag of `pageloom_export`: the block may be any in the allocator's pages, a tag's or a fixed
/// pool's too. An importer maps whole pages, so it can reach the block's neighbours. The call waits
/// for nothing. The ticket is good for any number of importers while the block is live or one of
/// them has it, and with `PAGELOOM_EXPORT_ONCE` it also keeps the block until it is first used.
/// A block that has other memory gives `PAGELOOM_UNSUPPORTED`, unless it is shareable.
pub const PAGELOOM_EXPORT_IN_PLACE: u32 = 0x0080004;
/// Every ticket fits into so many bytes, with its closing zero.
pub const PAGELOOM_TICKET_SIZE: usize = 256;

fn access(flags: u32) -> Access {
    if flags & PAGELOOM_READ_ONLY == 0 { Access::ReadWrite } else { Access::Read }
}

/// Waits for the work on the stream of a block of a shareable pool, and writes a text by which any
/// process of the same user can import it, until it is freed. For other blocks, see
/// `PAGELOOM_EXPORT_IN_PLACE`.
///
/// # Safety
///
/// `PAGELOOM_TICKET_SIZE` bytes can be written at `ticket`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_export(
    ptr: *mut c_void,
    flags: u32,
    ticket: *mut c_char,
) -> pageloom_status {
    forward!(pageloom_export(ptr, flags, ticket));
    guard(|| {
        let address = Address(ptr as u64);
        known_flags(flags, PAGELOOM_READ_ONLY | PAGELOOM_EXPORT_ONCE | PAGELOOM_EXPORT_IN_PLACE)?;
        // SAFETY: the caller's promise.
        let place = unsafe { place(ticket.cast::<[u8; PAGELOOM_TICKET_SIZE]>(), "ticket") }?;
        let (state, access) = (on_its_device(address, Ok)?, access(flags));
        let (is_in_place, is_once) =
            (flags & PAGELOOM_EXPORT_IN_PLACE != 0, flags & PAGELOOM_EXPORT_ONCE != 0);
        let made = match state.shareable_of(address) {
            Some(shareable) if is_in_place => shareable.export_in_place(address, access, is_once),
            Some(shareable) if is_once => shareable.export_once(address, access),
            Some(shareable) => shareable.export(address, access),
            None if is_in_place && is_once => send_in_place(&state.allocator, address, access),
            None if is_in_place => export_in_place(&state.allocator, address, access),
            None => Err(Error::invalid(format!(
                "no block of a shareable pool starts at {address}: another block is exported in place"
            ))),
        }?;
        let made = made.to_string();
        place.write([0; PAGELOOM_TICKET_SIZE])[..made.len()].copy_from_slice(made.as_bytes());
        Ok(())
    })
}

/// Says that nobody will open a ticket that was made with `PAGELOOM_EXPORT_ONCE`, so that it stops
/// keeping its block. The exporter or any other process can say so, and it waits for nothing.
///
/// # Safety
///
/// `ticket` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_withdraw(ticket: *const c_char) -> pageloom_status {
    forward!(pageloom_withdraw(ticket));
    // SAFETY: the caller's promise.
    guard(|| unsafe { text(ticket, "ticket") }?.parse().map(|it: Ticket| it.withdraw()))
}

/// Gives this process's number for the device that a ticket's block is on, which need not be the
/// exporter's. It is -1 if the driver gives the device no UUID. It fails if this process cannot
/// see that device.
///
/// # Safety
///
/// `ticket` is a C string, and `device` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_ticket_device(
    ticket: *const c_char,
    device: *mut c_int,
) -> pageloom_status {
    forward!(pageloom_ticket_device(ticket, device));
    guard(|| {
        // SAFETY: the caller's promise.
        let (ticket, device): (Ticket, _) =
            unsafe { (text(ticket, "ticket")?.parse()?, place(device, "device")?) };
        let index = ticket.device_index(&setup_for_driver()?.choice()?.backend)?;
        device.write(index.map_or(-1, |index| index as c_int));
        Ok(())
    })
}

/// Maps another process's block on `device`, which `pageloom_ticket_device` gives. `flags` is
/// 0 or `PAGELOOM_READ_ONLY`, which a read-only ticket needs. Each import is ended by a free, which
/// waits for the device. A signal ends the wait for an exporter that does not answer, with
/// `PAGELOOM_INTERRUPTED`. After any failure the ticket is as good as before.
///
/// # Safety
///
/// `ticket` is a C string, and `ptr` and `size` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_import(
    ticket: *const c_char,
    device: c_int,
    flags: u32,
    ptr: *mut *mut c_void,
    size: *mut usize,
) -> pageloom_status {
    forward!(pageloom_import(ticket, device, flags, ptr, size));
    guard(|| {
        // SAFETY: the caller's promise.
        let (ticket, ptr, size) =
            unsafe { (text(ticket, "ticket")?.parse()?, place(ptr, "ptr")?, place(size, "size")?) };
        let (access, state) = (access(known_flags(flags, PAGELOOM_READ_ONLY)?), state_of(device)?);
        let import = Import::open(&state.allocator, &ticket, access)?;
        size.write(import.len());
        let address = state.owned.add(Owned::new(Held::Import(import), PAGELOOM_ALLOCATOR));
        ptr.write(address.0 as *mut c_void);
        Ok(())
    })
}

/// Waits for the device, and copies an ordinary block into a new one that can be exported, and whose
/// free waits for the device. The copy of a tag's block keeps the tag awake.
///
/// # Safety
///
/// The block stays live during the call, and `shareable` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_copy_to_shareable(
    ptr: *mut c_void,
    shareable: *mut *mut c_void,
) -> pageloom_status {
    forward!(pageloom_copy_to_shareable(ptr, shareable));
    guard(|| {
        // SAFETY: the caller's promise.
        let (address, result) = (Address(ptr as u64), unsafe { place(shareable, "shareable") }?);
        // SAFETY: the caller's promise.
        let copy = on_its_device(address, |state| unsafe { state.copy(address) })?;
        result.write(copy.0 as *mut c_void);
        Ok(())
    })
}

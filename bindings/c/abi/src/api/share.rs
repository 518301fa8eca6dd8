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

/// A flag of `pageloom_export` and `pageloom_import`: the importer can only read.
pub const PAGELOOM_READ_ONLY: u32 = 0x0020001;
/// A flag of `pageloom_export`: the ticket is for one importer. It keeps the memory alive until it is
/// imported or withdrawn, even if the block is freed first. Use it for a block that is sent through a
/// queue.
pub const PAGELOOM_EXPORT_ONCE: u32 = 0x0040002;
/// A flag of `pageloom_export`: exports any block in the allocator's pages, including a block of a tag or
/// of a fixed pool. A block of a shareable pool is accepted too, and any other gives
/// `PAGELOOM_UNSUPPORTED`. An importer maps whole pages, so it can reach the block's neighbours. The
/// export does not wait.
///
/// Any number of importers can use the ticket, for as long as the block is live or an importer maps it.
/// With `PAGELOOM_EXPORT_ONCE`, the ticket also keeps the block alive until its first import.
pub const PAGELOOM_EXPORT_IN_PLACE: u32 = 0x0080004;
/// The size of a buffer that holds any ticket, including its terminating zero.
pub const PAGELOOM_TICKET_SIZE: usize = 256;

fn access(flags: u32) -> Access {
    if flags & PAGELOOM_READ_ONLY == 0 { Access::ReadWrite } else { Access::Read }
}

/// Exports a block of a shareable pool, after waiting for the work on the block's stream. It writes a
/// ticket: a C string with which any process of the same user can import the block, until the block is
/// freed. For other blocks, see `PAGELOOM_EXPORT_IN_PLACE`.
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
                "no block of a shareable pool starts at {address}: any other block must be \
                 exported in place"
            ))),
        }?;
        let made = made.to_string();
        place.write([0; PAGELOOM_TICKET_SIZE])[..made.len()].copy_from_slice(made.as_bytes());
        Ok(())
    })
}

/// Withdraws a ticket that was made with `PAGELOOM_EXPORT_ONCE` and that nobody will import, so that it
/// stops keeping its block alive. Any process can withdraw a ticket. The call does not wait.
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

/// Writes this process's number for the device that a ticket's block is on. The exporter may use another
/// number for that device. The result is -1 if the driver gives the device no UUID. The call fails if
/// this process cannot see the device.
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

/// Maps another process's block on `device`. Get `device` from `pageloom_ticket_device`. `flags` is 0 or
/// `PAGELOOM_READ_ONLY`, and a read-only ticket needs that flag. Free each import like a block. That free
/// waits for the device.
///
/// The call waits for the exporter to answer. A signal ends the wait with `PAGELOOM_INTERRUPTED`. A
/// failed import does not use up the ticket.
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

/// Waits for the device, and copies an ordinary block, or a tag's, into a new block that can be exported.
/// Freeing the copy waits for the device. If the original is under a tag, that tag cannot sleep while the
/// copy is live.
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

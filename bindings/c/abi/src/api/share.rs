//! Sharing blocks between processes.

use std::ffi::{c_char, c_int, c_void};

use pageloom::hal::Access;
use pageloom::share::{Import, Ticket};
use pageloom::{Address, Error};

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, place, text};
use crate::state::devices::{on_its_device, setup_for_driver, state_of};
use crate::state::owned::{Held, Owned};
use crate::state::pools::PAGELOOM_ALLOCATOR;

/// A flag: the importer can only read.
pub const PAGELOOM_READ_ONLY: u32 = 1;
/// A flag of `pageloom_export`: the ticket is for one importer, and keeps the memory until then,
/// after the free too. That suits a block that is sent through a queue.
pub const PAGELOOM_EXPORT_ONCE: u32 = 2;
/// Every ticket fits into so many bytes, with its closing zero.
pub const PAGELOOM_TICKET_SIZE: usize = 256;

fn access(flags: u32) -> Access {
    if flags & PAGELOOM_READ_ONLY == 0 { Access::ReadWrite } else { Access::Read }
}

/// Waits for the work on the stream of a block of a shareable pool, and writes a text by which any
/// process of the same user can import it, until it is freed.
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
        known_flags(flags, PAGELOOM_READ_ONLY | PAGELOOM_EXPORT_ONCE)?;
        // SAFETY: the caller's promise.
        let place = unsafe { place(ticket.cast::<[u8; PAGELOOM_TICKET_SIZE]>(), "ticket") }?;
        let shareable = on_its_device(address, |state| Ok(state.shareable_of(address)))?;
        let shareable = shareable.ok_or_else(|| {
            Error::invalid(format!("no block of a shareable pool starts at {address}"))
        })?;
        let made = match flags & PAGELOOM_EXPORT_ONCE {
            0 => shareable.export(address, access(flags)),
            _ => shareable.export_once(address, access(flags)),
        }?;
        let made = made.to_string();
        place.write([0; PAGELOOM_TICKET_SIZE])[..made.len()].copy_from_slice(made.as_bytes());
        Ok(())
    })
}

/// Gives this process's number for the device that a ticket's block is on, which need not be the
/// exporter's. It is -1 for an older ticket, which names no device. It fails if this process cannot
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
/// waits for the device.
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

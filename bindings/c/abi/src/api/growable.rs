//! Buffers that grow in place.

#![expect(clippy::not_unsafe_ptr_arg_deref, reason = "a buffer's pointer is only looked up")]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pageloom::{Address, Error, GrowableBuffer, Result};

use super::forward::forward;
use super::status::{guard, pageloom_status, place, write_prefix};
use crate::state::cache::StreamLifetime;
use crate::state::device::DeviceState;
use crate::state::devices::{on_its_device, state_of};
use crate::state::owned::{Held, Owned};
use crate::state::pools::PAGELOOM_ALLOCATOR;
use crate::state::process::lock;

/// A growable buffer's sizes. Later releases may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pageloom_growable_info {
    /// The size that it was last resized to.
    pub size: usize,
    /// The size of its pages.
    pub page_size: usize,
    /// The bytes of all pages that are committed.
    pub committed_bytes: usize,
    /// The part of `committed_bytes` that a fork has shared. These bytes must not be written.
    pub shared_bytes: usize,
}

/// Creates an empty buffer for work on `stream`. It can grow to `capacity` bytes without changing its
/// address. A `page_size` of 0 selects the default. Free the buffer, and record it on other streams, as
/// you would a block.
///
/// # Safety
///
/// As for `pageloom_malloc`, and `ptr` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_growable_create(
    capacity: usize,
    page_size: usize,
    device: c_int,
    stream: *mut c_void,
    ptr: *mut *mut c_void,
) -> pageloom_status {
    forward!(pageloom_growable_create(capacity, page_size, device, stream, ptr));
    guard(|| {
        let state = state_of(device)?;
        // SAFETY: the caller's promise.
        let (ptr, stream) =
            unsafe { (place(ptr, "ptr")?, state.streams.get(stream, StreamLifetime::Current)?) };
        let buffer = match page_size {
            0 => GrowableBuffer::new(&state.allocator, capacity, &stream),
            _ => GrowableBuffer::with_page_bytes(&state.allocator, capacity, page_size, &stream),
        }?;
        ptr.write(hand_out(state, buffer));
        Ok(())
    })
}

/// Creates a buffer for work on `stream` that starts with the first `size` bytes of the buffer at `ptr`,
/// its parent. The fork sees what the work already queued on the parent's streams writes. It has the
/// parent's device, capacity and page size. Each buffer can be resized, forked or freed independently.
///
/// The pages that lie wholly within `size` are shared, and the rest is copied. Neither buffer may write
/// to a shared page, or be resized to end inside one. On a device without aliasing all bytes are copied,
/// and `shared_bytes` stays 0.
///
/// # Safety
///
/// `stream` is as for `pageloom_malloc`, and `forked` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_growable_fork(
    ptr: *mut c_void,
    size: usize,
    stream: *mut c_void,
    forked: *mut *mut c_void,
) -> pageloom_status {
    forward!(pageloom_growable_fork(ptr, size, stream, forked));
    guard(|| {
        let (state, parent) = find(ptr)?;
        // SAFETY: the caller's promise.
        let (forked, stream) = unsafe {
            (place(forked, "forked")?, state.streams.get(stream, StreamLifetime::Current)?)
        };
        let buffer = lock(&parent).fork(size, &stream)?;
        forked.write(hand_out(state, buffer));
        Ok(())
    })
}

fn hand_out(state: &DeviceState, buffer: GrowableBuffer) -> *mut c_void {
    let (address, capacity) = (buffer.address(), buffer.capacity_bytes());
    let held = Held::Growable(Arc::new(Mutex::new(buffer)), address, capacity);
    state.owned.add(Owned::new(held, PAGELOOM_ALLOCATOR)).0 as *mut c_void
}

fn find(ptr: *mut c_void) -> Result<(&'static DeviceState, Arc<Mutex<GrowableBuffer>>)> {
    let address = Address(ptr as u64);
    let none = || Error::invalid(format!("no growable buffer starts at {address}"));
    on_its_device(address, |state| Ok((state, state.owned.growable(address).ok_or_else(none)?)))
}

fn with_buffer(
    ptr: *mut c_void,
    action: impl FnOnce(&mut GrowableBuffer) -> Result<()>,
) -> pageloom_status {
    guard(|| action(&mut lock(&find(ptr)?.1)))
}

fn range(offset: usize, size: usize) -> Range<usize> {
    offset..offset.saturating_add(size)
}

/// Resizes a buffer. Growing commits the bytes from the old size up to `size`. Otherwise every page
/// beyond `size` is decommitted.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_growable_resize(ptr: *mut c_void, size: usize) -> pageloom_status {
    forward!(pageloom_growable_resize(ptr, size));
    with_buffer(ptr, |buffer| buffer.resize(size))
}

/// Commits the pages that cover `size` bytes at `offset`. Pages that are already committed keep their
/// contents.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_growable_commit(
    ptr: *mut c_void,
    offset: usize,
    size: usize,
) -> pageloom_status {
    forward!(pageloom_growable_commit(ptr, offset, size));
    with_buffer(ptr, |buffer| buffer.commit(range(offset, size)))
}

/// Decommits each page that lies wholly within `size` bytes at `offset`. Work that is already queued on
/// the buffer's streams can still use those pages.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_growable_decommit(
    ptr: *mut c_void,
    offset: usize,
    size: usize,
) -> pageloom_status {
    forward!(pageloom_growable_decommit(ptr, offset, size));
    with_buffer(ptr, |buffer| buffer.decommit(range(offset, size)))
}

/// Writes a buffer's sizes to `info`. Pass `sizeof *info` as `info_size`.
///
/// # Safety
///
/// `info_size` bytes can be written at `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_growable_get_info(
    ptr: *mut c_void,
    info: *mut pageloom_growable_info,
    info_size: usize,
) -> pageloom_status {
    forward!(pageloom_growable_get_info(ptr, info, info_size));
    with_buffer(ptr, |buffer| {
        let now = pageloom_growable_info {
            size: buffer.len(),
            page_size: buffer.page_bytes(),
            committed_bytes: buffer.committed_bytes(),
            shared_bytes: buffer.shared_bytes(),
        };
        // SAFETY: the caller's promise. All fields have the same size, so there is no padding.
        unsafe { write_prefix(info, info_size, &now) }
    })
}

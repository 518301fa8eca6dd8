//! Buffers that grow in place.

#![expect(clippy::not_unsafe_ptr_arg_deref, reason = "a buffer's pointer is only looked up")]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pageloom::{Address, Error, GrowableBuffer, Result};

use super::forward::forward;
use super::status::{guard, pageloom_status, place, write_prefix};
use crate::state::cache::StreamLifetime;
use crate::state::devices::{on_its_device, state_of};
use crate::state::owned::{Held, Owned};
use crate::state::pools::PAGELOOM_ALLOCATOR;
use crate::state::process::lock;

/// A growable buffer's figures. Later releases may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pageloom_growable_info {
    /// The size that it was last resized to.
    pub size: usize,
    /// The size of its pages.
    pub page_size: usize,
    /// The bytes of all pages that are committed.
    pub committed_bytes: usize,
}

/// Reserves an empty buffer that can grow to `capacity` bytes at one address, for work on `stream`.
/// A `page_size` of 0 chooses one. It is freed, and recorded on other streams, as a block is.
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
        let address = buffer.address();
        let held = Held::Growable(Arc::new(Mutex::new(buffer)), address, capacity);
        ptr.write(state.owned.add(Owned::new(held, PAGELOOM_ALLOCATOR)).0 as *mut c_void);
        Ok(())
    })
}

fn with_buffer(
    ptr: *mut c_void,
    action: impl FnOnce(&mut GrowableBuffer) -> Result<()>,
) -> pageloom_status {
    let address = Address(ptr as u64);
    guard(|| {
        let buffer = on_its_device(address, |state| Ok(state.owned.growable(address)))?;
        let none = || Error::invalid(format!("no growable buffer starts at {address}"));
        action(&mut lock(&*buffer.ok_or_else(none)?))
    })
}

fn range(offset: usize, size: usize) -> Range<usize> {
    offset..offset.saturating_add(size)
}

/// Commits the bytes from the buffer's size up to `size`, or gives back every page beyond `size`.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_growable_resize(ptr: *mut c_void, size: usize) -> pageloom_status {
    forward!(pageloom_growable_resize(ptr, size));
    with_buffer(ptr, |buffer| buffer.resize(size))
}

/// Puts a page behind each of `size` bytes at `offset`. Committed pages keep their contents.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_growable_commit(
    ptr: *mut c_void,
    offset: usize,
    size: usize,
) -> pageloom_status {
    forward!(pageloom_growable_commit(ptr, offset, size));
    with_buffer(ptr, |buffer| buffer.commit(range(offset, size)))
}

/// Gives back each page that lies wholly within `size` bytes at `offset`, behind the work that is
/// queued on the buffer's streams now.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_growable_decommit(
    ptr: *mut c_void,
    offset: usize,
    size: usize,
) -> pageloom_status {
    forward!(pageloom_growable_decommit(ptr, offset, size));
    with_buffer(ptr, |buffer| buffer.decommit(range(offset, size)))
}

/// Gives a buffer's figures. Pass `sizeof *info` as `info_size`.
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
        let (size, page_size) = (buffer.len(), buffer.page_bytes());
        let now =
            pageloom_growable_info { size, page_size, committed_bytes: buffer.committed_bytes() };
        // SAFETY: the caller's promise, and all fields have one size.
        unsafe { write_prefix(info, info_size, &now) }
    })
}

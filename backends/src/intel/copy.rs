//! Copies. Rows are copied one by one: the driver's region copy has pitches of only 32 bits.

use std::ffi::c_void;

use pageloom_hal::{Address, CopyBackend, Result, Rows, StreamHandle};

use super::queues::unknown;
use super::{Intel, Runtime};

fn pointer(address: Address) -> *mut c_void {
    address.0 as *mut c_void
}

/// Each row's address on the device, and in the packed bytes at `host`.
fn pairs(rows: Rows, host: *const u8) -> impl Iterator<Item = (*mut c_void, *mut c_void)> {
    let packed = (0..).map(move |row| host.wrapping_add(row * rows.row_bytes).cast_mut().cast());
    rows.starts().map(pointer).zip(packed)
}

impl<R: Runtime> Intel<R> {
    /// Queues a copy of `len` bytes for each destination and source.
    ///
    /// # Safety
    ///
    /// Until the copies have run, `device` may write each destination and read each source.
    unsafe fn copy_each(
        &self,
        device: u32,
        stream: StreamHandle,
        len: usize,
        copies: impl IntoIterator<Item = (*mut c_void, *mut c_void)>,
    ) -> Result<()> {
        let (queue, mut queued) = (self.queue(device, stream)?, 0);
        // SAFETY: `with` passes a live queue and keeps other threads out, and the caller answers
        // for the ranges.
        let result = queue.with(|handle| unsafe {
            queue.link.follow()?;
            for (to, from) in copies {
                self.0.runtime.copy(handle, to, from, len)?;
                queued += 1;
            }
            queue.link.lead()
        });
        result.ok_or_else(|| unknown(stream))?.inspect_err(|_| {
            // After an error the caller may free its buffer, so no row may still be on its way.
            if queued > 0 {
                let _ = self.0.drain_own(&queue);
            }
        })
    }
}

// SAFETY: each method queues the driver's copies of exactly the given bytes, on an in-order queue.
unsafe impl<R: Runtime> CopyBackend for Intel<R> {
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()> {
        // SAFETY: the caller answers for the rows, and for as many packed bytes at `from`.
        unsafe { self.copy_each(device, stream, to.row_bytes, pairs(to, from)) }
    }

    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()> {
        let copies = pairs(from, to).map(|(row, packed)| (packed, row));
        // SAFETY: the caller answers for the rows, and for as many packed bytes at `to`.
        unsafe { self.copy_each(device, stream, from.row_bytes, copies) }
    }

    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller answers for both ranges.
        unsafe { self.copy_each(device, stream, len, [(pointer(to), pointer(from))]) }
    }
}

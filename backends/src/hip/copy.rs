//! Copies. Each row is a copy of its own, since the runtime does not promise that the rows of one copy can lie
//! in several mappings.

use std::ffi::c_void;

use pageloom_hal::{Address, CopyBackend, Result, Rows, StreamHandle};
use pageloom_hip_sys::*;

use super::error::hip;
use super::stream::raw;
use super::{HipBackend, beside_captures};

impl HipBackend {
    /// Queues a copy for each of `rows`. `ends` gets a row's place in the packed bytes and its address, and
    /// returns the copy's destination and source.
    ///
    /// # Safety
    ///
    /// `stream` is valid, and each copy's ends are as `CopyBackend` asks.
    unsafe fn copy_rows(
        &self,
        device: u32,
        stream: StreamHandle,
        rows: Rows,
        kind: hipMemcpyKind,
        ends: impl Fn(usize, Address) -> (*mut c_void, *const c_void),
    ) -> Result<()> {
        self.on_device(device, || {
            for (index, address) in rows.starts().enumerate() {
                let (to, from) = ends(index * rows.row_bytes, address);
                // SAFETY: the caller's promise.
                let queued =
                    unsafe { hip!(hipMemcpyAsync(to, from, rows.row_bytes, kind, raw(stream))) };
                if queued.is_err() && index > 0 {
                    // After an error the caller may free its buffer, so no row may still be on its way.
                    // SAFETY: the stream has just taken a row.
                    let _ = beside_captures(|| unsafe { hip!(hipStreamSynchronize(raw(stream))) });
                }
                queued?;
            }
            Ok(())
        })
    }
}

// SAFETY: each method queues the runtime's copies of exactly the given bytes on the given stream.
unsafe impl CopyBackend for HipBackend {
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()> {
        let ends = |packed, row: Address| (row.0 as _, from.wrapping_add(packed).cast());
        // SAFETY: the caller answers for the stream, the rows, and as many packed bytes at `from`.
        unsafe { self.copy_rows(device, stream, to, hipMemcpyHostToDevice, ends) }
    }

    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()> {
        let ends = |packed, row: Address| (to.wrapping_add(packed).cast(), row.0 as _);
        // SAFETY: the caller answers for the stream, the rows, and as many packed bytes at `to`.
        unsafe { self.copy_rows(device, stream, from, hipMemcpyDeviceToHost, ends) }
    }

    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        let ends = |_, _| (to.0 as _, from.0 as _);
        // SAFETY: the caller answers for the stream and both ranges.
        unsafe { self.copy_rows(device, stream, Rows::one(to, len), hipMemcpyDeviceToDevice, ends) }
    }
}

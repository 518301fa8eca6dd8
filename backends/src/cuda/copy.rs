//! Copies.

use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype, CUstream};
use pageloom_hal::{Address, CopyBackend, Result, Rows, StreamHandle};

use super::CudaBackend;
use super::context::beside_captures;
use super::error::{INVALID_VALUE, cu};
use super::stream::raw;

/// Queues `rows` with one call of `together` if the driver takes that, or else with a call of `row`
/// for each, which gets the row's place in the packed bytes and its address.
fn copy_rows(
    rows: Rows,
    stream: CUstream,
    together: impl FnOnce() -> Result<()>,
    row: impl Fn(usize, Address) -> Result<()>,
) -> Result<()> {
    // The driver's largest pitch is just under 2 GiB, and it may refuse rows in several mappings.
    if rows.count > 1 && rows.stride <= 1 << 30 {
        match together() {
            Err(error) if error.code() == Some(INVALID_VALUE) => {}
            queued => return queued,
        }
    }
    rows.starts().enumerate().try_for_each(|(index, at)| {
        row(index * rows.row_bytes, at).inspect_err(|_| {
            // After an error the caller may free its buffer, so no row may still be on its way.
            if index > 0 {
                // SAFETY: the stream has just taken a row.
                let _ = beside_captures(|| unsafe { cu!(cuStreamSynchronize(stream)) });
            }
        })
    })
}

/// A copy of `rows` to themselves. The caller replaces one side with the host's.
fn two_dimensional(rows: Rows) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: ptr::null(),
        srcDevice: rows.address.0,
        srcArray: ptr::null_mut(),
        srcPitch: rows.stride,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: rows.address.0,
        dstArray: ptr::null_mut(),
        dstPitch: rows.stride,
        WidthInBytes: rows.row_bytes,
        Height: rows.count,
    }
}

// SAFETY: each method queues the driver's copy of exactly the given bytes on the given stream.
unsafe impl CopyBackend for CudaBackend {
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()> {
        let (stream, len) = (raw(stream), to.row_bytes);
        let copy = CUDA_MEMCPY2D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: from.cast(),
            srcPitch: len,
            ..two_dimensional(to)
        };
        // SAFETY: the caller answers for the stream, the rows, and as many packed bytes at `from`.
        self.in_context(device, || unsafe {
            let together = || cu!(cuMemcpy2DAsync_v2(&copy, stream));
            copy_rows(to, stream, together, |packed, at| {
                cu!(cuMemcpyHtoDAsync_v2(at.0, from.add(packed).cast(), len, stream))
            })
        })
    }

    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()> {
        let (stream, len) = (raw(stream), from.row_bytes);
        let copy = CUDA_MEMCPY2D {
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            dstHost: to.cast(),
            dstPitch: len,
            ..two_dimensional(from)
        };
        // SAFETY: the caller answers for the stream, the rows, and as many packed bytes at `to`.
        self.in_context(device, || unsafe {
            let together = || cu!(cuMemcpy2DAsync_v2(&copy, stream));
            copy_rows(from, stream, together, |packed, at| {
                cu!(cuMemcpyDtoHAsync_v2(to.add(packed).cast(), at.0, len, stream))
            })
        })
    }

    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller answers for the stream and both ranges.
        self.in_context(device, || unsafe {
            cu!(cuMemcpyDtoDAsync_v2(to.0, from.0, len, raw(stream)))
        })
    }
}

//! Copies.

use std::ptr;

use cudarc::driver::sys::{CUDA_MEMCPY2D, CUmemorytype};
use pageloom_hal::{Address, CopyBackend, Result, Rows, StreamHandle};

use super::CudaBackend;
use super::error::cu;
use super::stream::raw;

/// Whether one two-dimensional copy can do it. The driver's largest pitch is just under 2 GiB.
fn fits_one_call(rows: Rows) -> bool {
    rows.count > 1 && rows.stride <= 1 << 30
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
            if fits_one_call(to) {
                return cu!(cuMemcpy2DAsync_v2(&copy, stream));
            }
            (to.starts().enumerate()).try_for_each(|(row, at)| {
                cu!(cuMemcpyHtoDAsync_v2(at.0, from.add(row * len).cast(), len, stream))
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
            if fits_one_call(from) {
                return cu!(cuMemcpy2DAsync_v2(&copy, stream));
            }
            (from.starts().enumerate()).try_for_each(|(row, at)| {
                cu!(cuMemcpyDtoHAsync_v2(to.add(row * len).cast(), at.0, len, stream))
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

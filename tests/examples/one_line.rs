//! Calls the driver by name, as a crate that is linked to it does. `test_stream_ordered.py` runs it with a cap of 64 MiB.

pageloom_abi::serve_cuda_allocations!();

unsafe extern "C" {
    fn cuMemAllocAsync(out: *mut u64, size: usize, stream: u64) -> u32;
    fn cuMemFreeAsync(address: u64, stream: u64) -> u32;
}

fn main() -> pageloom::Result<()> {
    let device = pageloom::open_gpu(0)?;
    let (allocator, stream) = (pageloom::Allocator::shared(&device)?, device.create_stream()?);
    let (mut address, handle) = (0, stream.handle().0);
    // SAFETY: the stream is alive, and no work uses the block.
    unsafe {
        assert_eq!(cuMemAllocAsync(&mut address, 40 << 20, handle), 0);
        assert_eq!(allocator.stats().live_bytes, 40 << 20);
        assert_eq!(cuMemAllocAsync(&mut 0, 40 << 20, handle), 2);
        assert_eq!(cuMemFreeAsync(address, handle), 0);
    }
    assert_eq!(allocator.stats().live_bytes, 0);
    Ok(())
}

//! Stream order against real kernels, on CUDA's own backend, on SYCL's adapter for it and behind HIP's stand-in.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::time::Duration;

use cudarc::driver::sys;
use pageloom::hal::StreamHandle;
use pageloom::{Address, Allocation, Allocator, Device, GrowableBuffer, Result, Stream};
use pageloom_tests::MIB;

crate::tests![
    an_unordered_stream_does_lose_to_the_long_kernel,
    the_same_stream_takes_pages_that_a_kernel_still_writes,
    another_stream_takes_pages_that_a_kernel_still_writes,
    another_stream_gets_other_pages_while_there_is_room,
    record_stream_keeps_a_block_from_its_own_stream,
    kernels_read_the_forks_of_a_buffer,
];

/// Those that need the CUDA backend itself.
pub mod native {
    use super::*;

    crate::tests![the_default_streams_can_be_used, a_miss_leaves_another_streams_capture_intact];
}

const LONG: Duration = Duration::from_millis(300);
const BLOCK: usize = 32 * MIB;
const OLD: u8 = 0xaa;
const NEW: u8 = 0x55;

/// Calls the driver, and asserts that it succeeds.
macro_rules! must {
    ($call:expr) => {
        // SAFETY: the tests pass live handles, and pointers to their own variables.
        assert_eq!(unsafe { $call } as u32, 0, "{}", stringify!($call))
    };
}

/// The `CUstream` that a stream's work runs on.
fn cuda_stream(stream: &Stream) -> sys::CUstream {
    let (handle, mut native) = (stream.handle().0, 0u64);
    if !crate::adapters::is_cuda(stream.device()) {
        return handle as _;
    }
    // SAFETY: the backend has opened this library already.
    let runtime = unsafe { libloading::Library::new("libur_loader.so.0") }.unwrap();
    assert_eq!(
        crate::raw::call!(&runtime, urQueueGetNativeHandle(handle, 0u64, &raw mut native)),
        0
    );
    native as _
}

struct Kernel(sys::CUfunction);

impl Kernel {
    /// The kernel that fills.
    fn load(device: &Device) -> Self {
        Self::from_source(device, concat!(include_str!("slow_fill.ptx"), "\0"), c"slow_fill")
    }

    /// Makes the primary context current, as an application does, and loads the kernel `name`.
    fn from_source(device: &Device, source: &str, name: &CStr) -> Self {
        let (mut context, mut module, mut function) =
            (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        must!(sys::cuDevicePrimaryCtxRetain(&mut context, device.index() as i32));
        must!(sys::cuCtxSetCurrent(context));
        must!(sys::cuModuleLoadData(&mut module, source.as_ptr().cast()));
        must!(sys::cuModuleGetFunction(&mut function, module, name.as_ptr()));
        Self(function)
    }

    /// Queues a kernel that keeps writing `byte` all over a range for `time`. It takes few
    /// multiprocessors, so that others run beside it.
    fn fill_range(&self, stream: &Stream, address: Address, len: usize, byte: u8, time: Duration) {
        self.launch(stream, address, len, byte, time.as_nanos() as u64);
    }

    /// Both kernels take a range of words, the value of a word, and one argument of their own.
    fn launch(&self, stream: &Stream, address: Address, len: usize, byte: u8, mut last: u64) {
        let (mut words, mut count) = (address.0, len as u64 / 4);
        let mut value = u32::from_le_bytes([byte; 4]);
        let mut arguments: [*mut c_void; 4] = [
            (&raw mut words).cast(),
            (&raw mut count).cast(),
            (&raw mut value).cast(),
            (&raw mut last).cast(),
        ];
        let (stream, arguments) = (cuda_stream(stream), arguments.as_mut_ptr());
        must!(sys::cuLaunchKernel(
            self.0,
            8,
            1,
            1,
            256,
            1,
            1,
            0,
            stream,
            arguments,
            ptr::null_mut()
        ));
    }

    fn fill(&self, block: &Allocation, byte: u8, time: Duration) {
        self.fill_range(block.stream(), block.address(), block.len(), byte, time);
    }
}

/// Waits for the whole device, and checks every byte.
#[track_caller]
fn assert_all(block: &Allocation, byte: u8) {
    block.stream().device().synchronize().unwrap();
    let wrong =
        block.read_to_vec(0..block.len()).unwrap().iter().filter(|&&found| found != byte).count();
    assert_eq!(wrong, 0, "bytes of {block:?} are not {byte:#x}");
}

/// Without this, the other tests could pass because the kernels never overlap.
fn an_unordered_stream_does_lose_to_the_long_kernel(device: &Device) -> Result<()> {
    let (kernel, other) = (Kernel::load(device), device.create_stream()?);
    let block = Allocator::new(device)?.allocate(BLOCK, &device.create_stream()?)?;
    kernel.fill(&block, OLD, LONG);
    kernel.fill_range(&other, block.address(), BLOCK, NEW, Duration::ZERO);
    assert_all(&block, OLD);
    Ok(())
}

/// Frees two blocks that kernels still write, and asks `taker` for their pages as one block.
fn take_over(device: &Device, writer: &Stream, taker: &Stream, cap: usize) -> Result<()> {
    let kernel = Kernel::load(device);
    for aliasing in [true, false] {
        let allocator = Allocator::builder(device).cap_bytes(cap).aliasing(aliasing).build()?;
        let [first, witness, second] = [(); 3].map(|()| allocator.allocate(BLOCK, writer).unwrap());
        kernel.fill(&first, OLD, LONG);
        kernel.fill(&second, OLD, LONG);
        // SAFETY: the blocks are distinct, and are freed in this stream's order.
        unsafe { writer.copy_on_device(witness.address(), second.address(), BLOCK) }?;
        let writing = writer.record()?;
        drop((first, second));

        let whole = allocator.allocate(2 * BLOCK, taker)?;
        let (stats, at_cap) = (allocator.stats(), cap == 3 * BLOCK);
        assert_eq!(writing.has_passed()?, at_cap && !aliasing, "only an unmap waits on the host");
        assert_eq!(stats.held_bytes, if at_cap { 3 * BLOCK } else { 5 * BLOCK });
        assert_eq!(stats.device_wait_count > 0, at_cap && aliasing && taker != writer);
        kernel.fill(&whole, NEW, Duration::ZERO);
        assert_all(&whole, NEW);
        assert_all(&witness, OLD);
    }
    Ok(())
}

fn the_same_stream_takes_pages_that_a_kernel_still_writes(device: &Device) -> Result<()> {
    let stream = device.create_stream()?;
    take_over(device, &stream, &stream, 3 * BLOCK)
}

fn another_stream_takes_pages_that_a_kernel_still_writes(device: &Device) -> Result<()> {
    take_over(device, &device.create_stream()?, &device.create_stream()?, 3 * BLOCK)
}

fn another_stream_gets_other_pages_while_there_is_room(device: &Device) -> Result<()> {
    take_over(device, &device.create_stream()?, &device.create_stream()?, 9 * BLOCK)
}

fn record_stream_keeps_a_block_from_its_own_stream(device: &Device) -> Result<()> {
    let (kernel, own, other) =
        (Kernel::load(device), device.create_stream()?, device.create_stream()?);
    for cap in [BLOCK, 2 * BLOCK] {
        let allocator = Allocator::builder(device).cap_bytes(cap).build()?;
        let block = allocator.allocate(BLOCK, &own)?;
        kernel.fill_range(&other, block.address(), BLOCK, OLD, LONG);
        block.free_on(&other)?;
        let next = allocator.allocate(BLOCK, &own)?;
        kernel.fill(&next, NEW, Duration::ZERO);
        assert_all(&next, NEW);
    }
    Ok(())
}

fn the_default_streams_can_be_used(device: &Device) -> Result<()> {
    // SAFETY: the null, legacy and per-thread streams are never destroyed.
    let [null, legacy, per_thread] =
        [0, 1, 2].map(|handle| unsafe { Stream::from_raw_static(device, StreamHandle(handle)) });
    let (null, per_thread) = (null?, per_thread?);
    assert_eq!((null == legacy?, null.is_durable(), per_thread.is_durable()), (true, true, false));
    // SAFETY: as above.
    let elsewhere = || unsafe { Stream::from_raw_static(device, StreamHandle(2)) };
    assert_ne!(std::thread::scope(|scope| scope.spawn(elsewhere).join()).unwrap()?, per_thread);
    take_over(device, &null, &device.create_stream()?, 3 * BLOCK)?;
    take_over(device, &per_thread, &device.create_stream()?, 3 * BLOCK)
}

fn a_miss_leaves_another_streams_capture_intact(device: &Device) -> Result<()> {
    let (kernel, capturing, other) =
        (Kernel::load(device), device.create_stream()?, device.create_stream()?);
    let allocator = Allocator::new(device)?;
    let output = allocator.allocate(BLOCK, &capturing)?;
    drop(allocator.allocate(BLOCK, &capturing)?);

    let (raw, mut graph, mut nodes) = (capturing.handle().0 as sys::CUstream, ptr::null_mut(), 0);
    must!(sys::cuStreamBeginCapture_v2(
        raw,
        sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
    ));
    // SAFETY: the stream outlives the wrapper.
    let wrapped = unsafe { Stream::from_raw(device, capturing.handle()) }?;
    let pool = pageloom::FixedPool::new(&allocator);
    drop(pool.allocate(BLOCK, &wrapped)?);
    kernel.fill(&output, NEW, Duration::ZERO);
    for blocks in 1..4 {
        drop(allocator.allocate(blocks * BLOCK, &other)?);
    }
    allocator.trim()?;
    must!(sys::cuStreamEndCapture(raw, &mut graph));
    must!(sys::cuGraphGetNodes(graph, ptr::null_mut(), &mut nodes));
    must!(sys::cuGraphDestroy(graph));
    assert_eq!(nodes, 1);
    Ok(())
}

fn kernels_read_the_forks_of_a_buffer(device: &Device) -> Result<()> {
    // The prefix ends inside a page, so each fork copies some of it.
    const PREFIX: usize = BLOCK + MIB;
    const TAIL: usize = 8 * MIB;
    let source = concat!(include_str!("count_words.ptx"), "\0");
    let (filler, counter) =
        (Kernel::load(device), Kernel::from_source(device, source, c"count_words"));
    let (allocator, own) = (Allocator::new(device)?, device.create_stream()?);
    let mut prompt = GrowableBuffer::new(&allocator, 2 * BLOCK, &own)?;
    prompt.resize(PREFIX)?;
    // A fork that did not wait for both of these would count the wrong byte.
    filler.fill_range(&own, prompt.address(), PREFIX, OLD, LONG);
    filler.fill_range(&own, prompt.address(), PREFIX, NEW, Duration::ZERO);

    let mut all_totals = Vec::new();
    for number in 0..8 {
        let stream = device.create_stream()?;
        let (mut fork, mut totals) =
            (prompt.fork(PREFIX, &stream)?, allocator.allocate(8, &stream)?);
        assert_eq!(fork.shared_bytes() == BLOCK, device.capabilities().enforced_read_only);
        fork.resize(PREFIX + TAIL)?;
        filler.fill_range(&stream, fork.address() + PREFIX, TAIL, number, Duration::ZERO);
        totals.fill(0..8, 0)?;
        counter.launch(&stream, fork.address(), fork.len(), NEW, totals.address().0);
        counter.launch(&stream, fork.address(), fork.len(), number, totals.address().0 + 4);
        // The fork is dropped here, while its kernels are still queued.
        all_totals.push(totals);
    }
    drop(prompt);
    allocator.trim()?;
    let expected = [PREFIX, TAIL].map(|len| (len as u32 / 4).to_le_bytes()).concat();
    for totals in all_totals {
        assert_eq!(totals.read_to_vec(0..8)?, expected);
    }
    Ok(())
}

//! The rules and the bugs of HIP's runtime, on its stand-in.

use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;
use pageloom::backends::BackendKind;
use pageloom::hal::{Access, PhysicalMemory, Reservation, StreamHandle};
use pageloom::{Allocator, Device, ErrorKind, GrowableBuffer, Result, Stream};
use pageloom_abi::*;
use pageloom_tests::{MIB, assert_signed, scatter, sign};

use crate::child::{Trouble, trouble};
use crate::stand_in::StandIn;

crate::tests![
    an_applications_stream_is_adopted,
    a_failure_is_not_left_as_the_threads_last_error,
    a_fence_leaves_its_streams_capture_intact,
    a_fence_outlives_its_stream,
    a_fence_of_a_stream_that_the_application_destroys_is_still_asked,
    a_poll_leaves_the_applications_last_error,
    no_request_and_no_free_unmaps_while_the_device_has_room,
    nothing_is_unmapped_where_waits_are_forbidden,
    nothing_is_unmapped_during_a_capture,
    a_request_does_without_the_pages_of_a_stream_that_captures,
];

pub const TROUBLES: &[Trouble] = &[
    trouble!(hip_6_is_too_old, 0, STAND_IN_QUIRK = "hip-6"),
    trouble!(
        a_set_access_that_adds_sizes_up_means_plain_allocations,
        1,
        STAND_IN_QUIRK = "summed-access"
    ),
    trouble!(so_does_memory_that_comes_back_late, 1, STAND_IN_QUIRK = "late-release"),
    trouble!(so_does_a_gpu_that_loses_writes, 1, STAND_IN_QUIRK = "lost-writes"),
    trouble!(so_do_two_gpus_whose_peer_grants_corrupt, 1, STAND_IN_QUIRK = "peer-grants"),
    trouble!(rdna_gets_no_aliases, 0, STAND_IN_QUIRK = "rdna"),
    trouble!(a_map_that_waits_cannot_keep_waits_off, 0, STAND_IN_QUIRK = "null-stream-paging"),
    trouble!(
        a_set_access_that_fails_on_a_full_gpu_is_out_of_memory,
        0,
        STAND_IN_QUIRK = "early-exhaustion"
    ),
];

// SAFETY: the backend has opened this library already.
static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libamdhip64.so.7") }.unwrap());

/// Calls the runtime, and asserts that it succeeds.
macro_rules! must {
    ($($call:tt)*) => { assert_eq!(crate::raw::call!(&LIBRARY, $($call)*), 0, "{}", stringify!($($call)*)) };
}

/// Runs `work`, and fails if it unmaps anything.
fn without_an_unmap(device: &Device, work: impl FnOnce()) {
    assert!(
        StandIn::under(device).unwrap().failing("hipMemUnmap", 0, 999, work).is_none(),
        "it has unmapped"
    );
}

fn an_applications_stream_is_adopted(device: &Device) -> Result<()> {
    let mut handle = 0u64;
    must!(hipStreamCreateWithFlags(&raw mut handle, 0u32));
    // SAFETY: the stream outlives both wrappers, and the default streams are never destroyed.
    let [own, again, null, legacy, per_thread] = [handle, handle, 0, 1, 2]
        .map(|it| unsafe { Stream::from_raw(device, StreamHandle(it)) }.unwrap());
    assert!(own == again && own != null && null == legacy && per_thread.is_per_thread());
    let mut block = Allocator::new(device)?.allocate(3 * MIB, &own)?;
    sign(&mut block, 1);
    assert_signed(&block, 1);
    drop(block);
    must!(hipStreamDestroy(handle));
    Ok(())
}

fn a_failure_is_not_left_as_the_threads_last_error(device: &Device) -> Result<()> {
    let stand_in = StandIn::under(device).unwrap();
    let refusal = stand_in.failing("hipMemCreate", 0, 2, || PhysicalMemory::new(device, 2 * MIB));
    assert_eq!(refusal.unwrap().unwrap_err().kind(), ErrorKind::OutOfMemory);
    must!(hipGetLastError());
    Ok(())
}

fn a_fence_leaves_its_streams_capture_intact(device: &Device) -> Result<()> {
    let stream = device.create_stream()?;
    let fence = stream.record()?;
    must!(hipStreamBeginCapture(stream.handle().0, 0u32));
    assert!(!fence.has_passed()? && fence.wait().is_err());
    must!(hipStreamEndCapture(stream.handle().0, 0usize));
    fence.wait()
}

fn a_fence_outlives_its_stream(device: &Device) -> Result<()> {
    let stream = device.create_stream()?;
    let fences = [stream.record()?, stream.record()?, stream.record()?];
    drop(stream);
    // This stream may get the same handle.
    let other = device.create_stream()?;
    must!(hipStreamBeginCapture(other.handle().0, 0u32));
    let has_passed = || assert!(fences[0].has_passed().unwrap());
    let query = StandIn::under(device).unwrap().failing("hipEventQuery", 0, 999, has_passed);
    assert!(query.is_none(), "the runtime was asked about a destroyed stream's event");
    must!(hipStreamEndCapture(other.handle().0, 0usize));
    fences[1].wait().and(other.wait(&fences[2]))
}

/// The runtime forgets the stream first, and only then waits for the stream's work.
fn a_fence_of_a_stream_that_the_application_destroys_is_still_asked(device: &Device) -> Result<()> {
    let mut handle = 0u64;
    must!(hipStreamCreateWithFlags(&raw mut handle, 0u32));
    // SAFETY: the stream outlives its wrapper.
    let fence = unsafe { Stream::from_raw(device, StreamHandle(handle)) }?.record()?;
    must!(hipStreamDestroy(handle));
    let (stand_in, not_ready) = (StandIn::under(device).unwrap(), 600);
    assert!(!stand_in.failing("hipEventQuery", 0, not_ready, || fence.has_passed()).unwrap()?);
    device.create_stream()?.wait(&fence)?;
    assert!(fence.has_passed()?);
    Ok(())
}

fn a_poll_leaves_the_applications_last_error(device: &Device) -> Result<()> {
    let stream = device.create_stream()?;
    let fence = stream.record()?;
    let failure = crate::raw::call!(&LIBRARY, hipEventDestroy(0u64));
    let (stand_in, not_ready) = (StandIn::under(device).unwrap(), 600);
    let polled = stand_in.failing("hipEventQuery", 0, not_ready, || fence.has_passed());
    assert!(failure != 0 && !polled.unwrap()?);
    assert_eq!(crate::raw::call!(&LIBRARY, hipGetLastError()), failure);
    Ok(())
}

/// Another device would release the idle large pages for the small blocks.
fn no_request_and_no_free_unmaps_while_the_device_has_room(device: &Device) -> Result<()> {
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    drop(allocator.allocate(512 * MIB, &stream)?);
    without_an_unmap(device, || {
        stream.synchronize().unwrap();
        let blocks: Vec<_> =
            (0..40).map(|_| allocator.allocate(10 * MIB, &stream).unwrap()).collect();
        drop(blocks);
    });
    assert_eq!(allocator.trim()?, 912 * MIB);
    Ok(())
}

/// Leaves `allocator`, whose cap is 128 MiB, with a freed buffer and with idle pages that are too large for
/// a small block. Returns whether such a block then fits.
fn small_block_fits_after<T>(
    allocator: &Allocator,
    stream: &Stream,
    begin: impl FnOnce() -> T,
) -> bool {
    let mut buffer = GrowableBuffer::new(allocator, 64 * MIB, stream).unwrap();
    buffer.resize(64 * MIB).unwrap();
    drop((allocator.allocate(64 * MIB, stream).unwrap(), buffer));
    stream.synchronize().unwrap();
    let _begun = begin();
    allocator.allocate(MIB, stream).is_ok()
}

fn nothing_is_unmapped_where_waits_are_forbidden(device: &Device) -> Result<()> {
    let (capped, stream) =
        (|| Allocator::builder(device).cap_bytes(128 * MIB), device.create_stream()?);
    assert!(small_block_fits_after(&capped().build()?, &stream, || ()));
    if !device.capabilities().map_waits {
        let allocator = capped().waits(false).build()?;
        without_an_unmap(device, || assert!(!small_block_fits_after(&allocator, &stream, || ())));
        without_an_unmap(device, || assert_eq!(allocator.trim().unwrap(), 0));
    }
    Ok(())
}

fn nothing_is_unmapped_during_a_capture(device: &Device) -> Result<()> {
    let (allocator, stream) =
        (Allocator::builder(device).cap_bytes(128 * MIB).build()?, device.create_stream()?);
    let begin = || (allocator.announce_capture().unwrap(), allocator.trim().unwrap());
    without_an_unmap(device, || assert!(!small_block_fits_after(&allocator, &stream, begin)));
    allocator.allocate(MIB, &stream).map(drop)
}

/// HIP cannot wait for the fence behind a capturing stream's idle pages until the capture ends.
fn a_request_does_without_the_pages_of_a_stream_that_captures(device: &Device) -> Result<()> {
    let (stand_in, not_ready) = (StandIn::under(device).unwrap(), 600);
    for cap in [512 * MIB, 1024 * MIB] {
        let (allocator, mut handle) = (Allocator::builder(device).cap_bytes(cap).build()?, 0u64);
        must!(hipStreamCreateWithFlags(&raw mut handle, 0u32));
        // SAFETY: the stream outlives its wrapper and its block.
        let capturing = unsafe { Stream::from_raw(device, StreamHandle(handle)) }?;
        let (other, kept) = (device.create_stream()?, allocator.allocate(MIB, &capturing)?);
        drop(allocator.allocate(448 * MIB, &capturing)?);
        // The announcement records a fence behind the free. The capture itself is not announced.
        let announce = || allocator.announce_capture().map(drop);
        stand_in.failing("hipEventQuery", 0, not_ready, announce).unwrap()?;
        drop(kept);
        must!(hipStreamBeginCapture(handle, 0u32));
        let refusal = allocator.allocate(448 * MIB, &other).err().map(|error| error.kind());
        assert_eq!(refusal, (cap == 512 * MIB).then_some(ErrorKind::OutOfMemory));
        allocator.trim()?;
        must!(hipStreamEndCapture(handle, 0usize));
        drop((allocator.allocate(448 * MIB, &other)?, allocator, capturing));
        must!(hipStreamDestroy(handle));
    }
    Ok(())
}

fn hip_6_is_too_old() {
    let refusal = BackendKind::Hip.load().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::DriverMissing);
    assert!(refusal.to_string().contains("it is HIP 6.3, and HIP 7.1 or later"), "{refusal}");
}

fn gets_plain_allocations(fault: &str) {
    let device = pageloom::open_device(0).unwrap();
    assert!(device.why_no_virtual_memory().unwrap().contains(fault));
    assert!(device.driver().unwrap().faults[0].contains(fault));
    let mut block = Allocator::new(&device)
        .unwrap()
        .allocate(3 * MIB, &device.create_stream().unwrap())
        .unwrap();
    sign(&mut block, 1);
    assert_signed(&block, 1);
    assert_eq!(StandIn::under(&device).unwrap().pages(), [0; 3]);
}

fn a_set_access_that_adds_sizes_up_means_plain_allocations() {
    gets_plain_allocations("pages of different sizes");
}

fn so_does_memory_that_comes_back_late() {
    gets_plain_allocations("only when its addresses are freed");
}

fn so_does_a_gpu_that_loses_writes() {
    gets_plain_allocations("lose writes");
}

fn so_do_two_gpus_whose_peer_grants_corrupt() {
    gets_plain_allocations("another GPU gets access");
}

fn rdna_gets_no_aliases() {
    let device = pageloom::open_device(0).unwrap();
    let allocator = Allocator::builder(&device).cap_bytes(64 * MIB).build().unwrap();
    let stream = device.create_stream().unwrap();
    let _kept = scatter(&allocator, &stream, 8, 8 * MIB);
    let _whole = allocator.allocate(32 * MIB, &stream).unwrap();
    assert!(!device.capabilities().aliasing && allocator.stats().moved_page_count > 0);
}

fn a_map_that_waits_cannot_keep_waits_off() {
    let device = pageloom::open_device(0).unwrap();
    let refusal = Allocator::builder(&device).waits(false).build().unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::Unsupported && refusal.to_string().contains("waits=false")
    );
    // This runtime ignores the alignment of a reservation too.
    let memory = PhysicalMemory::new(&device, 2 * MIB).unwrap();
    let mapping =
        Reservation::new(&device, 2 * MIB).unwrap().map(0, &memory, Access::ReadWrite).unwrap();
    assert_eq!(mapping.address().0 % (2 * MIB as u64), 0);
}

fn a_set_access_that_fails_on_a_full_gpu_is_out_of_memory() {
    let mut block = null_mut();
    // SAFETY: the null handle is always a stream, and the call writes one pointer.
    let mut allocate = |size| unsafe {
        pageloom_allocate(PAGELOOM_ALLOCATOR, size, 0, 0, null_mut(), 0, &mut block)
    };
    assert_eq!([allocate(7 << 30), allocate(5 << 30)], [PAGELOOM_OUT_OF_MEMORY, PAGELOOM_OK]);
}

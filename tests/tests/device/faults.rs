//! What a backend does when its driver fails or is late, by a stand-in's own counts.

use pageloom::hal::{Access, Backend, PhysicalMemory, Reservation, Rows};
use pageloom::{Allocator, Device, ErrorKind, ExpandableSegment, Result};
use pageloom_tests::{MIB, assert_signed, scatter, sign};

use crate::stand_in::StandIn;

crate::tests![
    the_stand_in_counts_what_is_alive,
    the_stand_in_runs_work_late,
    out_of_memory_at_each_call_of_a_map_is_rolled_back,
    a_full_device_is_rolled_back,
    an_allocator_survives_out_of_memory_at_each_call,
    a_failed_row_leaves_no_copy_on_its_way,
    a_lost_device_is_reported,
    a_failure_of_any_other_call_is_reported_and_leaks_nothing,
    an_event_is_not_reused_while_a_stream_waits_for_it,
];

const PAGE: usize = 2 * MIB;

/// The names and codes of the driver under a device.
struct Driver {
    stand_in: StandIn,
    /// What it takes to put a new page at an address.
    paging_calls: &'static [&'static str],
    /// What else a block, two streams and a fence need.
    other_calls: &'static [&'static str],
    upload_call: &'static str,
    wait_call: &'static str,
    out_of_memory: u32,
    device_lost: u32,
}

fn driver(device: &Device) -> Driver {
    let stand_in = StandIn::under(device).unwrap();
    match device.backend().name() {
        "cuda" => Driver {
            stand_in,
            paging_calls: &["cuMemCreate", "cuMemMap", "cuMemSetAccess"],
            other_calls: &[
                "cuMemAddressReserve",
                "cuStreamCreate",
                "cuStreamGetId",
                "cuEventCreate",
                "cuEventRecord",
                "cuStreamWaitEvent",
            ],
            upload_call: "cuMemcpyHtoDAsync_v2",
            wait_call: "cuEventSynchronize",
            out_of_memory: 2,
            device_lost: 700,
        },
        "hip" => Driver {
            stand_in,
            paging_calls: &["hipMemCreate", "hipMemMap", "hipMemSetAccess"],
            other_calls: &[
                "hipMemAddressReserve",
                "hipStreamCreateWithFlags",
                "hipStreamGetId",
                "hipEventCreateWithFlags",
                "hipEventRecord",
                "hipStreamWaitEvent",
            ],
            upload_call: "hipMemcpyAsync",
            wait_call: "hipEventSynchronize",
            out_of_memory: 2,
            device_lost: 700,
        },
        _ if crate::adapters::is_other(device) => Driver {
            stand_in,
            paging_calls: &["urPhysicalMemCreate", "urVirtualMemMap", "urVirtualMemSetAccess"],
            other_calls: &[
                "urVirtualMemReserve",
                "urQueueCreate",
                "urEnqueueEventsWaitWithBarrier",
            ],
            upload_call: "urEnqueueUSMMemcpy",
            wait_call: "urEventWait",
            out_of_memory: unified_runtime_sys::UR_RESULT_ERROR_OUT_OF_HOST_MEMORY.0,
            device_lost: unified_runtime_sys::UR_RESULT_ERROR_DEVICE_LOST.0,
        },
        _ => Driver {
            stand_in,
            paging_calls: &["zePhysicalMemCreate", "zeVirtualMemMap"],
            other_calls: match device.backend().name() {
                // The SYCL runtime keeps its lists for reuse, and its adapters differ in their calls.
                "sycl" => &["zeVirtualMemReserve", "zeVirtualMemQueryPageSize"],
                _ => &[
                    "zeVirtualMemReserve",
                    "zeVirtualMemQueryPageSize",
                    "zeCommandListCreateImmediate",
                    "zeCommandListAppendBarrier",
                ],
            },
            upload_call: "zeCommandListAppendMemoryCopy",
            wait_call: "zeEventHostSynchronize",
            out_of_memory: 0x7000_0003,
            device_lost: 0x7000_0001,
        },
    }
}

/// Without this, every check of the counts could pass because they never move.
fn the_stand_in_counts_what_is_alive(device: &Device) -> Result<()> {
    let stand_in = driver(device).stand_in;
    let before = stand_in.pages();
    let memory = PhysicalMemory::new(device, PAGE)?;
    let _mapping = Reservation::new(device, PAGE)?.map(0, &memory, Access::ReadWrite)?;
    assert_eq!(stand_in.pages(), before.map(|count| count + 1));
    Ok(())
}

fn the_stand_in_runs_work_late(device: &Device) -> Result<()> {
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    let mut block = allocator.allocate(PAGE, &stream)?;
    block.write(0, b"warp")?;
    let (other, rows) = (device.create_stream()?, Rows::one(block.address(), 4));
    let fence = driver(device).stand_in.paused(|| -> Result<_> {
        // SAFETY: the source is static, and the block outlives the wait below.
        unsafe { other.copy_to_device(rows, b"weft".as_ptr()) }?;
        let fence = other.record()?;
        assert_eq!((&block.read_to_vec(0..4)?[..], fence.has_passed()?), (&b"warp"[..], false));
        Ok(fence)
    })?;
    assert!((0..100_000).any(|_| fence.has_passed().unwrap()), "polling never lets the work run");
    assert_eq!(block.read_to_vec(0..4)?, b"weft");
    Ok(())
}

fn out_of_memory_at_each_call_of_a_map_is_rolled_back(device: &Device) -> Result<()> {
    let Driver { stand_in, paging_calls, out_of_memory, .. } = driver(device);
    let mut segment =
        ExpandableSegment::builder(device).page_bytes(PAGE).capacity_bytes(8 * PAGE).build()?;
    segment.map(2 * PAGE..3 * PAGE)?;
    segment.write(2 * PAGE, b"kept")?;
    let before = (stand_in.pages(), segment.mapped_runs());
    for (call, skip) in paging_calls.iter().flat_map(|call| (0..4).map(move |skip| (call, skip))) {
        let mapped = stand_in.failing(call, skip, out_of_memory, || segment.map(0..5 * PAGE));
        assert_eq!(mapped.unwrap().unwrap_err().kind(), ErrorKind::OutOfMemory, "{call} {skip}");
        assert_eq!((stand_in.pages(), segment.mapped_runs()), before, "{call} {skip}");
    }
    segment.map(0..5 * PAGE)?;
    assert_eq!(segment.read_to_vec(2 * PAGE..2 * PAGE + 4)?, b"kept");
    Ok(())
}

/// Nothing is injected.
fn a_full_device_is_rolled_back(device: &Device) -> Result<()> {
    let (stand_in, eighth) = (driver(device).stand_in, device.total_bytes() / 8);
    let segment = || ExpandableSegment::builder(device).page_bytes(eighth).build();
    let (mut first, mut second) = (segment()?, segment()?);
    first.map(0..5 * eighth)?;
    let before = stand_in.pages();

    let error = second.map(0..5 * eighth).unwrap_err();
    assert_eq!((error.kind(), stand_in.pages()), (ErrorKind::OutOfMemory, before));
    let expected = ["cuMemCreate", "hipMemCreate", "urPhysicalMemCreate"];
    // Level Zero can overcommit, so its free bytes decide.
    assert!(error.call().map_or(device.overcommits(), |call| expected.contains(&call)), "{error}");
    assert_eq!(second.map(0..2 * eighth)?.len(), 2 * eighth);
    Ok(())
}

fn an_allocator_survives_out_of_memory_at_each_call(device: &Device) -> Result<()> {
    let Driver { stand_in, paging_calls, out_of_memory, .. } = driver(device);
    let before = stand_in.pages();
    for call in paging_calls {
        for skip in 0.. {
            let allocator = Allocator::builder(device).page_bytes(PAGE).build()?;
            let stream = device.create_stream()?;
            let mut kept = scatter(&allocator, &stream, 4, 2 * PAGE);
            sign(&mut kept[0], 1);
            // It takes both idle pages and new ones.
            let miss = || allocator.allocate(7 * PAGE, &stream);
            let Some(outcome) = stand_in.failing(call, skip, out_of_memory, miss) else {
                assert!(skip > 0, "{call} was never called");
                break;
            };
            let mut block = outcome.or_else(|error| {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{call} {skip}");
                miss()
            })?;
            sign(&mut block, 2);
            assert_signed(&kept[0], 1);
            assert_signed(&block, 2);
            allocator.audit()?;
        }
        assert_eq!(stand_in.pages(), before, "{call}");
    }
    Ok(())
}

fn a_failed_row_leaves_no_copy_on_its_way(device: &Device) -> Result<()> {
    let Driver { stand_in, upload_call, out_of_memory, .. } = driver(device);
    let mut segment =
        ExpandableSegment::builder(device).page_bytes(PAGE).capacity_bytes(2 * PAGE).build()?;
    segment.map(0..2 * PAGE)?;
    let rows = Rows { address: segment.address(), row_bytes: 4, stride: PAGE, count: 2 };
    let (stream, mut bytes) = (device.create_stream()?, *b"warpweft");
    // SAFETY: the rows are mapped, and the bytes outlive the stream's work.
    let upload = || unsafe { stream.copy_to_device(rows, bytes.as_ptr()) };
    let copied = stand_in.paused(|| stand_in.failing(upload_call, 1, out_of_memory, upload));
    bytes.fill(0);
    std::hint::black_box(&bytes);
    stream.synchronize()?;
    assert_eq!(copied.unwrap().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(segment.read_to_vec(0..4)?, b"warp");
    Ok(())
}

fn a_lost_device_is_reported(device: &Device) -> Result<()> {
    let Driver { stand_in, wait_call, device_lost, .. } = driver(device);
    let stream = device.create_stream()?;
    let waited = stand_in.paused(|| {
        let fence = stream.record().unwrap();
        stand_in.failing(wait_call, 0, device_lost, || fence.wait())
    });
    assert_eq!(waited.unwrap().unwrap_err().kind(), ErrorKind::DeviceLost);
    Ok(())
}

/// The harness checks the counts.
fn a_failure_of_any_other_call_is_reported_and_leaks_nothing(device: &Device) -> Result<()> {
    let Driver { stand_in, other_calls, device_lost, .. } = driver(device);
    let work = || {
        let (first, second) = (device.create_stream()?, device.create_stream()?);
        let memory = PhysicalMemory::new(device, PAGE)?;
        let _mapping = Reservation::new(device, PAGE)?.map(0, &memory, Access::ReadWrite)?;
        second.wait(&first.record()?)
    };
    for call in other_calls {
        let outcomes = (0..).map_while(|skip| stand_in.failing(call, skip, device_lost, work));
        let kinds: Vec<_> =
            stand_in.paused(|| outcomes.map(|outcome| Some(outcome.err()?.kind())).collect());
        let reported = kinds.iter().all(|&kind| kind == Some(ErrorKind::DeviceLost));
        assert!(reported && !kinds.is_empty(), "{call}: {kinds:?}");
    }
    work()
}

/// On Intel's driver an event is a flag, and the second stream would miss it after a reset.
fn an_event_is_not_reused_while_a_stream_waits_for_it(device: &Device) -> Result<()> {
    let (stand_in, first, second) =
        (driver(device).stand_in, device.create_stream()?, device.create_stream()?);
    let misuses = stand_in.count(c"misuses");
    stand_in.paused(|| {
        let fence = first.record()?;
        second.wait(&fence)?;
        fence.wait()?;
        drop(fence);
        (0..1000).try_for_each(|_| first.record()?.wait())?;
        assert_eq!(stand_in.count(c"misuses"), misuses);
        second.synchronize()
    })
}

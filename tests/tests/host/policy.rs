//! What the allocator holds, and what it leaves bounded.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use pageloom::Allocator;
use pageloom::backends::HostBackend;
use pageloom::hal::Device;
use pageloom_tests::{Call, MIB, Rig, scatter};

thread_local! {
    static HEAP_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is the system allocator's.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_ALLOCATIONS.set(HEAP_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

#[test]
fn a_hit_and_its_free_use_no_heap() {
    let device = Device::open(HostBackend::builder().build().unwrap(), 0).unwrap();
    let (allocator, stream) = (Allocator::new(&device).unwrap(), device.create_stream().unwrap());
    let round = || {
        drop([9, 5000, 3 * MIB, 70 * MIB].map(|len| allocator.allocate(len, &stream).unwrap()));
        HEAP_ALLOCATIONS.get()
    };
    let (before, warm) = (HEAP_ALLOCATIONS.get(), round());
    assert!(warm > before);
    assert_eq!(round(), warm);
}

#[test]
fn small_blocks_pin_no_large_pages() {
    let rig = Rig::new(true);
    let allocator = Allocator::builder(&rig.device).page_bytes(32 * MIB).build().unwrap();
    let stream = rig.device.create_stream().unwrap();
    let both = |_| [64 * MIB, 1000].map(|len| allocator.allocate(len, &stream).unwrap());
    let pairs: Vec<_> = (0..8).map(both).collect();
    let _small: Vec<_> = pairs.into_iter().map(|[_large, small]| small).collect();
    allocator.trim().unwrap();
    assert_eq!(allocator.stats().held_bytes, 2 * MIB);
}

#[test]
fn sizes_that_only_grow_hold_little_more_than_is_live() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, stream) =
            (Allocator::new(&rig.device).unwrap(), rig.device.create_stream().unwrap());
        let mut block = allocator.allocate(MIB, &stream).unwrap();
        while block.len() < 4096 * MIB {
            block = allocator.allocate(block.len() + block.len() / 7, &stream).unwrap();
        }
        let stats = allocator.stats();
        assert!(
            stats.peak_held_bytes < stats.peak_live_bytes + stats.peak_live_bytes / 40,
            "{stats:?}"
        );
    }
}

#[test]
fn what_every_other_block_has_freed_fits_one_block() {
    for (aliasing, size) in [(true, 16 * MIB), (false, 6 * MIB)] {
        let rig = Rig::new(aliasing);
        let allocator = Allocator::builder(&rig.device).cap_bytes(400 * size).build().unwrap();
        let stream = rig.device.create_stream().unwrap();
        let _kept = scatter(&allocator, &stream, 400, size);
        assert_eq!(allocator.allocate(200 * size, &stream).unwrap().len(), 200 * size);
    }
}

#[test]
fn a_stream_with_one_tiny_block_takes_one_granule() {
    let rig = Rig::new(true);
    let allocator = Allocator::new(&rig.device).unwrap();
    let streams: Vec<_> = (0..200).map(|_| rig.device.create_stream().unwrap()).collect();
    let _blocks: Vec<_> = streams.iter().map(|it| allocator.allocate(4096, it).unwrap()).collect();
    assert_eq!(allocator.stats().held_bytes, 200 * 2 * MIB);
}

#[test]
fn streams_that_are_used_once_leave_no_page_and_few_arenas() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(1024).build().unwrap();
    let streams: Vec<_> = (0..300).map(|_| rig.device.create_stream().unwrap()).collect();
    for stream in &streams {
        drop([100, 64 * MIB].map(|len| allocator.allocate(len, stream).unwrap()));
    }
    // An arena keeps its stream alive.
    drop(streams);
    assert!(rig.spy.outstanding().streams <= 2, "{:?}", rig.spy.outstanding());
    assert_eq!(allocator.stats().peak_held_bytes, 66 * MIB);
}

#[test]
fn spare_mappings_are_bounded() {
    let rig = Rig::new(true);
    let (allocator, stream) = (
        rig.allocator(128).max_spare_mappings(40).build().unwrap(),
        rig.device.create_stream().unwrap(),
    );
    for count in [4, 8, 16, 32, 64, 16] {
        let _kept = scatter(&allocator, &stream, count, 128 * MIB / count);
        drop(allocator.allocate(64 * MIB, &stream).unwrap());
        assert_eq!(allocator.stats().spare_mapping_count, 32);
    }
}

#[test]
fn slack_grows_while_moves_do_not_die_down() {
    let held_after_many_moves = |max_slack| {
        let rig = Rig::new(true);
        let allocator =
            rig.allocator(1024).max_spare_mappings(0).max_slack(max_slack).build().unwrap();
        let stream = rig.device.create_stream().unwrap();
        for count in [4, 8].repeat(600) {
            let _kept = scatter(&allocator, &stream, count, 128 * MIB / count);
            drop(allocator.allocate(64 * MIB, &stream).unwrap());
        }
        allocator.stats().peak_held_bytes / MIB
    };
    assert_eq!([0.01, 0.6].map(held_after_many_moves), [128, 192]);
}

#[test]
fn streams_that_are_gone_are_forgotten() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(1024).build().unwrap();
    for _ in 0..300 {
        let stream = rig.device.create_stream().unwrap();
        drop([100, 8 * MIB].map(|len| allocator.allocate(len, &stream).unwrap()));
    }
    let (outstanding, stats) = (rig.spy.outstanding(), allocator.stats());
    assert_eq!(
        (outstanding.streams, stats.peak_held_bytes, stats.peak_live_bytes),
        (2, 10 * MIB, 8 * MIB + 100)
    );
}

#[test]
fn the_largest_slack_is_no_overflow() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).slack(f64::MAX).max_slack(f64::MAX).build().unwrap();
    let block = allocator.allocate(8 * MIB, &rig.device.create_stream().unwrap());
    assert_eq!(block.unwrap().len(), 8 * MIB);
}

#[test]
fn the_time_in_the_drivers_memory_calls_is_counted() {
    let (rig, pause) = (Rig::new(true), std::time::Duration::from_millis(20));
    let (allocator, stream) =
        (rig.allocator(64).build().unwrap(), rig.device.create_stream().unwrap());
    rig.spy.set_hook(move |call| {
        if matches!(call, Call::Create { .. } | Call::Release) {
            std::thread::sleep(pause);
        }
        Ok(())
    });
    let spent = || std::time::Duration::from_nanos(allocator.stats().driver_nanoseconds);
    drop(allocator.allocate(4 * MIB, &stream).unwrap());
    let after_a_miss = spent();
    drop(allocator.allocate(4 * MIB, &stream).unwrap());
    assert!(after_a_miss >= 2 * pause && spent() == after_a_miss);
    allocator.trim().unwrap();
    assert!(spent() >= after_a_miss + 2 * pause);
}

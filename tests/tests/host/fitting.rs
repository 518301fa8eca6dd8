//! Jobs under the default settings whose earlier phases must not cost the later ones memory or calls.

use pageloom::backends::HostBackend;
use pageloom::hal::Stream;
use pageloom::resource::MemoryResource;
use pageloom::{Allocation, Allocator, Contents, FixedPool, Tag};
use pageloom_tests::{Call, MIB, Rig, Spy, sleep};

const GIB: usize = 1024 * MIB;

fn on_a_device_of(bytes: usize) -> (Rig, Allocator<Spy>, Stream<Spy>) {
    let rig = Rig::with(HostBackend::builder().device_bytes(bytes));
    let (allocator, stream) =
        (Allocator::new(&rig.device).unwrap(), rig.device.create_stream().unwrap());
    (rig, allocator, stream)
}

fn keep_every(step: usize, blocks: Vec<Allocation<Spy>>) -> Vec<Allocation<Spy>> {
    blocks.into_iter().step_by(step).collect()
}

#[test]
fn blocks_that_come_after_two_trims_keep_no_large_pages() {
    let (_rig, allocator, stream) = on_a_device_of(32 * GIB);
    for _ in 0..2 {
        drop(allocator.allocate(15_000 * MIB, &stream).unwrap());
        allocator.trim().unwrap();
    }
    let kept =
        keep_every(10, (0..1240).map(|_| allocator.allocate(12 * MIB, &stream).unwrap()).collect());
    allocator.trim().unwrap();
    assert_eq!(allocator.stats().held_bytes, kept.len() * 12 * MIB);
    allocator.allocate(30 * GIB, &stream).unwrap();
}

#[test]
fn a_wake_gives_each_block_pages_of_the_size_that_it_had() {
    let (_rig, allocator, stream) = on_a_device_of(8 * GIB);
    let tag = Tag::new(&allocator);
    let blocks = (0..1800).map(|_| tag.allocate(4 * MIB, &stream).unwrap()).collect();
    sleep(&tag, Contents::Drop).and_then(|()| tag.wake()).unwrap();
    let kept = keep_every(16, blocks);
    allocator.trim().unwrap();
    assert_eq!(allocator.stats().held_bytes, kept.len() * 4 * MIB);
    allocator.allocate(7 * GIB, &stream).unwrap();
}

#[test]
fn small_results_between_scratch_blocks_keep_none_of_another_streams_large_pages() {
    let (rig, allocator, stream) = on_a_device_of(6400 * MIB);
    drop(allocator.allocate(1950 * MIB, &rig.device.create_stream().unwrap()).unwrap());
    let pair = |_| [20 * MIB, MIB + 50_000].map(|len| allocator.allocate(len, &stream).unwrap());
    let pairs: Vec<_> = (0..92).map(pair).collect();
    let results: Vec<_> = pairs.into_iter().map(|[_scratch, result]| result).collect();
    // Each result lies in two pages at most.
    allocator.allocate(6400 * MIB - results.len() * 4 * MIB, &stream).unwrap();
}

#[test]
fn streams_that_each_keep_a_small_block_keep_one_small_page_each() {
    let (rig, allocator, _) = on_a_device_of(8 * GIB);
    let task = |_| {
        let stream = rig.device.create_stream().unwrap();
        drop(allocator.allocate(2 * GIB, &stream).unwrap());
        allocator.allocate(1_500_000, &stream).unwrap()
    };
    let kept: Vec<_> = (0..500).map(task).collect();
    let in_small_pages = 2 * GIB + kept.len() * 2 * MIB;
    assert!(
        allocator.stats().peak_held_bytes <= in_small_pages + in_small_pages / 4,
        "{:?}",
        allocator.stats()
    );
}

#[test]
fn the_pages_of_a_transient_stream_serve_the_next() {
    let (rig, allocator, _) = on_a_device_of(4 * GIB);
    for _ in 0..15 {
        let owner = rig.device.create_stream().unwrap();
        // SAFETY: the owner lives until the request has returned.
        let transient = unsafe { Stream::from_raw_transient(&rig.device, owner.handle()) }.unwrap();
        drop(allocator.allocate(270 * MIB, &transient).unwrap());
        owner.synchronize().unwrap();
    }
    assert_eq!(allocator.stats().peak_held_bytes, 272 * MIB);
}

#[test]
fn the_pages_of_an_ended_threads_default_stream_serve_the_next() {
    let (rig, allocator, _) = on_a_device_of(16 * GIB);
    let allocate = || {
        // SAFETY: on the host backend any handle is a stream.
        let stream = unsafe { Stream::from_raw_static(&rig.device, Spy::PER_THREAD) }.unwrap();
        allocator.allocate(64 * MIB, &stream).unwrap()
    };
    for _ in 0..200 {
        drop(std::thread::scope(|scope| scope.spawn(allocate).join().unwrap()));
        rig.device.synchronize().unwrap();
    }
    assert_eq!(allocator.stats().peak_held_bytes, 64 * MIB);
}

#[test]
fn the_page_of_a_dropped_pool_serves_the_next_pool() {
    for reclaims in [true, false] {
        let (_rig, allocator, stream) = on_a_device_of(4 * GIB);
        for _ in 0..600 {
            drop(FixedPool::new(&allocator).allocate(4096, &stream).unwrap());
            if reclaims {
                allocator.reclaim().unwrap();
            }
        }
        assert_eq!(allocator.stats().peak_held_bytes, 2 * MIB);
    }
}

#[test]
fn a_job_that_repeats_itself_near_the_devices_end_stops_calling_the_driver() {
    let (rig, allocator, stream) = on_a_device_of(20 * GIB);
    let calls_of_a_pass = |_| {
        drop((0..875).map(|_| allocator.allocate(20 * MIB, &stream).unwrap()).collect::<Vec<_>>());
        let (mut dice, mut live) = (fastrand::Rng::with_seed(0), Vec::<Allocation<Spy>>::new());
        for _ in 0..40 {
            let len = dice.usize(3000..6000) * MIB;
            while live.iter().map(Allocation::len).sum::<usize>() + len > 17_500 * MIB {
                live.remove(dice.usize(..live.len()));
            }
            live.push(allocator.allocate(len, &stream).unwrap());
        }
        rig.spy
            .take_calls()
            .iter()
            .filter(|call| matches!(call, Call::Map | Call::Unmap { .. }))
            .count()
    };
    let calls: Vec<_> = (0..8).map(calls_of_a_pass).collect();
    assert_eq!(calls[6..], [0, 0], "{calls:?}");
}

#[test]
fn no_request_and_no_free_waits_while_the_device_has_room() {
    let (rig, allocator, _) = on_a_device_of(8 * GIB);
    let stream = rig.held_stream();
    drop(allocator.allocate(6 * GIB, &stream).unwrap());
    let work = stream.record().unwrap();
    let _small = allocator.allocate(3 * MIB, &stream).unwrap();
    // This block reaches into the soft headroom, and so its free looks for pages to release.
    drop(allocator.allocate(8 * GIB - 128 * MIB, &stream).unwrap());
    assert!(!work.has_passed().unwrap());
    assert_eq!(allocator.stats().host_wait_count, 0);
}

/// The driver calls for each of `count` items, where `item` keeps what it returns.
fn calls_for_each<T>(
    count: usize,
    item: impl Fn(&Rig, &Allocator<Spy>, &Stream<Spy>) -> T,
) -> usize {
    let (rig, allocator, stream) = on_a_device_of(64 * GIB);
    let _kept: Vec<_> = (0..count).map(|_| item(&rig, &allocator, &stream)).collect();
    rig.spy.take_calls().len() / count
}

#[test]
fn an_item_costs_no_more_driver_calls_among_ten_times_as_many() {
    fn check<T>(item: impl Fn(&Rig, &Allocator<Spy>, &Stream<Spy>) -> T + Copy) {
        let [few, many] = [50, 500].map(|count| calls_for_each(count, item));
        assert!(many <= few + 1, "{few} calls each among 50, and {many} among 500");
    }
    check(|_, allocator, stream| {
        let (pool, _capture) = (FixedPool::new(allocator), allocator.announce_capture().unwrap());
        drop(pool.allocate(4096, stream).unwrap());
        pool
    });
    check(|rig, allocator, _| {
        let owner = rig.device.create_stream().unwrap();
        // SAFETY: the owner lives until the request has returned.
        let transient = unsafe { Stream::from_raw_transient(&rig.device, owner.handle()) }.unwrap();
        drop(allocator.allocate(4096, &transient).unwrap());
    });
    check(|_, allocator, stream| {
        let tag = Tag::new(allocator);
        let block = tag.allocate(4096, stream).unwrap();
        sleep(&tag, Contents::Drop).unwrap();
        (block, tag.id(), tag)
    });
}

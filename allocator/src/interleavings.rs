//! Small races, under schedules that `shuttle` chooses at each of the allocator's locks.

use pageloom_backends::HostBackend;
use shuttle::thread;

use crate::resource::{MemoryResource, Resource, WholeResource};
use crate::{Allocation, Allocator, Contents, Device, GrowableBuffer, Stream, Tag};

const MIB: usize = 1 << 20;
const SCHEDULES: usize = 500;

type Host = HostBackend;

/// Runs `race` under many schedules, with aliasing and without. Nothing may be left of it.
fn explore(cap_mib: usize, race: fn(&Allocator<Host>, [Stream<Host>; 2])) {
    for aliasing in [true, false] {
        let host = HostBackend::builder().aliasing(aliasing).build().unwrap();
        let device = Device::open(host, 0).unwrap();
        let schedule = move || {
            let allocator = Allocator::builder(&device).cap_bytes(cap_mib * MIB).build().unwrap();
            let streams = [(); 2].map(|()| device.create_stream().unwrap());
            streams.iter().for_each(|stream| device.backend().hold(stream.handle()));
            race(&allocator, streams);
            allocator.trim().unwrap();
            assert_eq!((allocator.stats().live_bytes, allocator.stats().held_bytes), (0, 0));
        };
        let mut config = shuttle::Config::new();
        config.stack_size = MIB;
        let scheduler = shuttle::scheduler::RandomScheduler::new_from_seed(1, SCHEDULES);
        shuttle::Runner::new(scheduler, config).run(schedule);
    }
}

fn marked(mut block: Allocation<Host>, mark: u8) -> Allocation<Host> {
    [0, block.len() - 1].into_iter().for_each(|offset| block.write(offset, &[mark]).unwrap());
    block
}

fn check(block: &Allocation<Host>, mark: u8) {
    for offset in [0, block.len() - 1] {
        assert_eq!(block.read_to_vec(offset..offset + 1).unwrap(), [mark]);
    }
}

fn churn(allocator: &Allocator<Host>, stream: &Stream<Host>, mark: u8) {
    for len in [2 * MIB, 4 * MIB, 100] {
        check(&marked(allocator.allocate(len, stream).unwrap(), mark), mark);
    }
}

#[test]
fn two_streams_hand_pages_round_while_a_third_thread_trims() {
    explore(12, |allocator, [first, second]| {
        thread::scope(|scope| {
            scope.spawn(|| churn(allocator, &first, 1));
            scope.spawn(|| churn(allocator, &second, 2));
            allocator.trim().unwrap();
        });
        assert!((4 * MIB..=8 * MIB).contains(&allocator.stats().peak_live_bytes));
    });
}

#[test]
fn of_two_frees_of_one_address_exactly_one_succeeds() {
    explore(8, |allocator, [stream, _]| {
        let address = allocator.allocate_raw(100, 512, &stream).unwrap();
        // SAFETY: the block has no work, and nothing else is allocated that could get its address.
        let free = || unsafe { allocator.free_raw(address) }.is_ok();
        let (one, other) = thread::scope(|scope| {
            let other = scope.spawn(free);
            (free(), other.join().unwrap())
        });
        assert_ne!(one, other);
    });
}

#[test]
fn a_tag_sleeps_while_its_block_is_freed_and_others_allocate() {
    explore(16, |allocator, [first, second]| {
        let tag = Tag::new(allocator);
        let [kept, freed] = [1, 2].map(|mark| marked(tag.allocate(2 * MIB, &first).unwrap(), mark));
        thread::scope(|scope| {
            scope.spawn(move || drop(freed));
            scope.spawn(|| churn(allocator, &second, 3));
            // SAFETY: the other threads touch no block of the tag.
            unsafe { tag.sleep(Contents::Save) }.and_then(|()| tag.wake()).unwrap();
        });
        check(&kept, 1);
    });
}

#[test]
fn lent_memory_comes_and_goes_beside_the_lanes() {
    explore(16, |allocator, [first, second]| {
        thread::scope(|scope| {
            scope.spawn(|| churn(allocator, &first, 1));
            scope.spawn(|| {
                let whole = Resource::new(WholeResource::under(allocator));
                check(&marked(whole.allocate(2 * MIB, &first).unwrap(), 2), 2);
            });
            let mut buffer = GrowableBuffer::new(allocator, 8 * MIB, &second).unwrap();
            [4 * MIB, 0, 2 * MIB].into_iter().for_each(|len| buffer.resize(len).unwrap());
            buffer.write(0, b"weft").unwrap();
        });
    });
}

#[test]
fn two_misses_at_the_cap_that_both_fit_both_succeed() {
    explore(16, |allocator, [first, second]| {
        // Every other page is idle, so each request needs pages that the other can take too.
        let blocks = [(); 8].map(|()| allocator.allocate(2 * MIB, &first).unwrap());
        let _kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        let (one, other) = thread::scope(|scope| {
            let other = scope.spawn(|| marked(allocator.allocate(4 * MIB, &second).unwrap(), 2));
            (marked(allocator.allocate(4 * MIB, &first).unwrap(), 1), other.join().unwrap())
        });
        check(&one, 1);
        check(&other, 2);
    });
}

#[test]
fn a_block_that_hops_between_two_lanes_is_not_counted_twice() {
    explore(8, |allocator, streams| {
        let third = allocator.device().create_stream().unwrap();
        drop(streams.each_ref().map(|stream| allocator.allocate(4 * MIB, stream).unwrap()));
        thread::scope(|scope| {
            scope.spawn(|| {
                for stream in streams.iter().cycle().take(6) {
                    check(&marked(allocator.allocate(4 * MIB, stream).unwrap(), 1), 1);
                }
            });
            check(&marked(allocator.allocate(4 * MIB, &third).unwrap(), 2), 2);
        });
    });
}

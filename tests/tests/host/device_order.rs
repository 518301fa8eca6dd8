//! The setting `device_order`: a free stays behind the work of streams that nobody has recorded.

use pageloom::resource::{PoolResource, Resource, WholeResource};
use pageloom::{Allocation, Allocator, Stream};
use pageloom_tests::{Call, MIB, Rig, Spy};

/// A block that was freed on an idle stream, while a held stream has yet to copy it to `result`.
struct Freed {
    result: Allocation<Spy>,
    own: Stream<Spy>,
    allocator: Allocator<Spy>,
    rig: Rig,
}

impl Freed {
    fn of(
        aliasing: bool,
        cap_mib: usize,
        pool: impl Fn(&Allocator<Spy>) -> Resource<Spy>,
    ) -> (Self, Resource<Spy>) {
        let rig = Rig::new(aliasing);
        let allocator = rig.allocator(cap_mib).device_order(true).build().unwrap();
        let (own, pool) = (rig.device.create_stream().unwrap(), pool(&allocator));
        let result = allocator.allocate(8 * MIB, &rig.held_stream()).unwrap();
        let mut block = pool.allocate(8 * MIB, &own).unwrap();
        block.write(0, &vec![7; 8 * MIB]).unwrap();
        // SAFETY: device order keeps the block for this copy.
        unsafe { result.stream().copy_on_device(result.address(), block.address(), 8 * MIB) }
            .unwrap();
        (Self { result, own, allocator, rig }, pool)
    }

    fn new(aliasing: bool, cap_mib: usize) -> Self {
        Self::of(aliasing, cap_mib, |allocator| Resource::new(allocator.clone())).0
    }

    fn write_on_a_third_stream(&self, pool: &Resource<Spy>) {
        let mut other = pool.allocate(8 * MIB, &self.rig.device.create_stream().unwrap()).unwrap();
        other.write(0, &vec![9; 8 * MIB]).unwrap();
    }

    #[track_caller]
    fn assert_arrives(&self) {
        assert!(self.result.read_to_vec(0..8 * MIB).unwrap().iter().all(|&byte| byte == 7));
    }
}

#[test]
fn another_stream_gets_no_byte_that_queued_work_still_reads() {
    for (aliasing, cap_mib) in [(true, 64), (true, 16), (false, 64), (false, 16)] {
        let freed = Freed::new(aliasing, cap_mib);
        freed.write_on_a_third_stream(&Resource::new(freed.allocator.clone()));
        freed.assert_arrives();
    }
}

#[test]
fn neither_a_trim_nor_a_move_unmaps_what_queued_work_still_reads() {
    let trimmed = Freed::new(true, 64);
    assert_eq!(trimmed.allocator.trim().unwrap(), 8 * MIB);
    trimmed.assert_arrives();

    let moved = Freed::new(false, 28);
    let blocks = [8, 2].map(|mib| moved.allocator.allocate(mib * MIB, &moved.own).unwrap());
    let [first, _kept] = blocks;
    drop(first);
    let _larger = moved.allocator.allocate(18 * MIB, &moved.own).unwrap();
    moved.assert_arrives();
}

#[test]
fn the_devices_other_pools_keep_the_order_too() {
    type MakePool = fn(&Allocator<Spy>) -> Resource<Spy>;
    let pools: [MakePool; 2] = [
        |allocator| Resource::new(WholeResource::under(allocator)),
        |allocator| Resource::new(PoolResource::builder(allocator.clone()).build().unwrap()),
    ];
    for pool in pools {
        let (freed, pool) = Freed::of(true, 256, pool);
        freed.write_on_a_third_stream(&pool);
        freed.assert_arrives();
    }
}

#[test]
fn streams_share_pages_once_the_device_has_finished_its_work() {
    let freed = Freed::new(true, 64);
    freed.rig.host.resume(freed.result.stream().handle());
    freed.write_on_a_third_stream(&Resource::new(freed.allocator.clone()));
    assert_eq!(freed.allocator.stats().held_bytes, 16 * MIB);
    assert!(!freed.rig.spy.take_calls().contains(&Call::SynchronizeDevice));
}

/// The spy panics at a device fence during a capture.
#[test]
fn no_device_fence_breaks_a_capture() {
    let freed = Freed::new(true, 64);
    let (pool, capturing) = (Resource::new(freed.allocator.clone()), freed.rig.held_stream());
    freed.rig.spy.set_capturing(capturing.handle(), true);
    let on_the_capturing_stream = freed.allocator.allocate(8 * MIB, &capturing).unwrap();
    freed.write_on_a_third_stream(&pool);
    drop(on_the_capturing_stream);
    freed.rig.spy.set_capturing(capturing.handle(), false);

    let capture = freed.allocator.announce_capture().unwrap();
    freed.rig.spy.set_capturing(capturing.handle(), true);
    drop(freed.allocator.allocate(24 * MIB, &freed.own).unwrap());
    freed.rig.spy.set_capturing(capturing.handle(), false);
    drop(capture);
    freed.assert_arrives();
}

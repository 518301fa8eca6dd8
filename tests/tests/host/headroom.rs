//! The soft headroom, which live blocks may have and idle pages may not.

use pageloom::backends::HostBackend;
use pageloom::hal::PhysicalMemory;
use pageloom::{Allocation, Allocator, Stream};
use pageloom_tests::{Call, MIB, Rig, Spy};

const DEVICE_MIB: usize = 512;
const HEADROOM_MIB: usize = DEVICE_MIB / 16;

fn rig() -> Rig {
    Rig::with(HostBackend::builder().device_bytes(DEVICE_MIB * MIB))
}

fn free_mib(rig: &Rig) -> usize {
    rig.device.free_bytes().unwrap().unwrap() / MIB
}

fn fill(allocator: &Allocator<Spy>, stream: &Stream<Spy>) -> Vec<Allocation<Spy>> {
    std::iter::from_fn(|| allocator.allocate(4 * MIB, stream).ok()).collect()
}

#[test]
fn live_blocks_get_all_of_the_device_and_their_frees_give_the_headroom_back() {
    for (settings, left_mib) in [
        ("", HEADROOM_MIB),
        ("soft_headroom=100MiB", 100),
        ("soft_headroom=0", 0),
        ("soft_headroom=0GiB", 0),
    ] {
        let rig = rig();
        let _other_process = PhysicalMemory::new(&rig.device, 64 * MIB).unwrap();
        let allocator =
            Allocator::builder(&rig.device).configure(settings).unwrap().build().unwrap();
        let mut blocks = fill(&allocator, &rig.device.create_stream().unwrap());
        assert_eq!(free_mib(&rig), 0);
        blocks.truncate(blocks.len() / 2);
        assert_eq!(free_mib(&rig), left_mib, "{settings}");
    }
}

#[test]
fn pages_that_work_still_uses_go_with_a_later_request_and_no_free_blocks_on_them() {
    let rig = rig();
    let (allocator, stream) = (Allocator::new(&rig.device).unwrap(), rig.held_stream());
    let mut blocks = fill(&allocator, &stream);
    rig.spy.take_calls();
    blocks.truncate(blocks.len() / 2);
    let calls = rig.spy.take_calls();
    assert!(!calls.iter().any(|call| matches!(call, Call::WaitOnHost | Call::Unmap { .. })));
    rig.device.synchronize().unwrap();
    rig.host.resume(stream.handle());
    let _output = allocator.allocate(2 * MIB, &stream).unwrap();
    assert_eq!(free_mib(&rig), HEADROOM_MIB);
}

#[test]
fn a_job_whose_steps_fill_the_device_soon_keeps_its_pages() {
    let rig = rig();
    let (allocator, stream) =
        (Allocator::new(&rig.device).unwrap(), rig.device.create_stream().unwrap());
    let steps_that_give_back = |count| {
        let gives_back = |_: &_| {
            drop(fill(&allocator, &stream));
            free_mib(&rig) > 0
        };
        (0..count).filter(gives_back).count()
    };
    assert!((1..10).contains(&steps_that_give_back(32)));
    assert_eq!(steps_that_give_back(8), 0);
    allocator.trim().unwrap();
    assert_eq!(steps_that_give_back(1), 1);
}

#[test]
fn no_slack_grows_into_the_headroom() {
    let rig = rig();
    let allocator = Allocator::builder(&rig.device).slack(2.0).build().unwrap();
    let streams = [0; 3].map(|_| rig.device.create_stream().unwrap());
    for stream in &streams {
        drop((0..50).map(|_| allocator.allocate(4 * MIB, stream).unwrap()).collect::<Vec<_>>());
    }
    let held_mib = allocator.stats().peak_held_bytes / MIB;
    assert!((400..=DEVICE_MIB - HEADROOM_MIB).contains(&held_mib), "{held_mib}");
}

//! Driver calls that fail: the first, then the second, and so on to the last.

use pageloom::backends::HostBackend;
use pageloom::hal::{Access, Device, PhysicalMemory, VirtualMemoryBackend};
use pageloom::{Allocator, ErrorKind, ExpandableSegment};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, assert_signed, scatter, sign};

const PAGE: usize = 2 * MIB;

/// A segment with a peer, and with its second page mapped and written.
fn segment(rig: &Rig) -> ExpandableSegment<Spy> {
    let mut segment = ExpandableSegment::new(&rig.device).unwrap();
    segment.add_peer(&Device::open(rig.spy.clone(), 1).unwrap()).unwrap();
    segment.map(PAGE..2 * PAGE).unwrap();
    segment.write(PAGE, b"kept").unwrap();
    segment
}

#[test]
fn a_failure_at_each_call_of_a_map_leaves_the_segment_as_it_was() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let mut segment = segment(&rig);
    let (runs, outstanding) = (segment.mapped_runs(), rig.spy.outstanding());
    let mut failed_calls = Vec::new();
    for failing in 0.. {
        rig.spy.take_calls();
        rig.spy.fail(ErrorKind::OutOfMemory, move |number, _| number == failing);
        let Err(error) = segment.map(0..4 * PAGE) else { break };
        failed_calls.push(rig.spy.take_calls()[failing]);
        assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(Spy::INJECTED)));
        assert_eq!(
            (segment.mapped_runs(), rig.spy.outstanding()),
            (runs.clone(), outstanding.clone())
        );
        assert_eq!(segment.read_to_vec(PAGE..PAGE + 4).unwrap(), b"kept");
    }
    assert_eq!(
        failed_calls,
        [Call::Create { size: PAGE }, Call::Map, Call::SetAccess, Call::SetAccess].repeat(3)
    );
    assert_eq!(segment.mapped_bytes(), 4 * PAGE);
}

#[test]
fn a_peer_that_cannot_be_added_gets_no_page() {
    let rig = Rig::with(HostBackend::builder().device_count(3));
    let (mut segment, peer) = (segment(&rig), Device::open(rig.spy.clone(), 2).unwrap());
    segment.map(0..3 * PAGE).unwrap();
    let access = |segment: &ExpandableSegment<Spy>, accessor| {
        [0, 1, 2].map(|page| {
            // SAFETY: each address starts a mapping.
            unsafe { rig.host.get_access(0, segment.address() + page * PAGE, accessor) }.unwrap()
        })
    };
    rig.spy.fail(ErrorKind::Other, |number, _| number == 2);
    segment.add_peer(&peer).unwrap_err();
    assert_eq!(
        (access(&segment, 1), access(&segment, 2)),
        ([Access::ReadWrite; 3], [Access::None; 3])
    );
    segment.add_peer(&peer).unwrap();
    assert_eq!(access(&segment, 2), [Access::ReadWrite; 3]);
}

#[test]
fn a_segment_is_unmapped_then_released_then_freed() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let segment = segment(&rig);
    let unmap = Call::Unmap { address: segment.address() + PAGE, size: PAGE };
    rig.spy.take_calls();
    drop(segment);
    assert_eq!(rig.spy.take_calls(), [unmap, Call::Release, Call::Free]);
}

#[test]
fn what_cannot_be_unmapped_is_neither_released_nor_freed() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let mut segment = segment(&rig);
    rig.spy.set_hook(|call| {
        if matches!(call, Call::Unmap { .. }) { panic!("a backend's bug") } else { Ok(()) }
    });
    segment.unmap(0..4 * PAGE).unwrap_err();
    assert_eq!(segment.read_to_vec(PAGE..PAGE + 4).unwrap(), b"kept");
    rig.spy.take_calls();
    drop(segment);
    assert!(matches!(rig.spy.take_calls()[..], [Call::Unmap { .. }]));
}

#[test]
fn a_failure_at_each_call_of_a_miss_or_a_trim_harms_no_block() {
    for (aliasing, for_good) in [(true, false), (true, true), (false, false), (false, true)] {
        for failing in 0.. {
            let rig = Rig::new(aliasing);
            let (allocator, streams) =
                (rig.allocator(64).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
            let mut kept = scatter(&allocator, &streams[0], 4, 4 * MIB);
            (0..).zip(&mut kept).for_each(|(tag, block)| sign(block, tag));

            rig.spy.take_calls();
            rig.spy.fail(ErrorKind::Other, move |number, _| {
                number == failing || (for_good && number > failing)
            });
            let errors = [
                allocator.allocate(12 * MIB, &streams[0]).err(),
                allocator.allocate(56 * MIB, &streams[1]).err(),
                allocator.trim().err(),
            ];
            let reached = rig.spy.take_calls().len() > failing;
            rig.spy.clear_hook();
            assert!(
                errors
                    .iter()
                    .flatten()
                    .all(|error| error.code() == Some(Spy::INJECTED) || for_good),
                "{errors:?}"
            );

            let mut next = allocator.allocate(8 * MIB, &streams[1]).unwrap();
            sign(&mut next, 9);
            (0..).zip(&kept).for_each(|(tag, block)| assert_signed(block, tag));
            allocator.audit().unwrap();
            drop((kept, next));
            if let Err(error) = allocator.trim() {
                assert!(
                    for_good && error.to_string().contains("leaked"),
                    "only a failed rollback leaks: {error}"
                );
            }
            assert_eq!(
                allocator.stats().page_count,
                rig.spy.outstanding().memories,
                "what has leaked is counted"
            );
            if !reached {
                assert!(failing > 100 && errors.iter().all(Option::is_none));
                drop((allocator, streams));
                assert_eq!(rig.spy.outstanding(), Outstanding::default());
                break;
            }
        }
    }
}

#[test]
fn a_full_device_is_met_as_a_cap_is() {
    for aliasing in [true, false] {
        let rig = Rig::with(HostBackend::builder().aliasing(aliasing).device_bytes(64 * MIB));
        let _another_users = PhysicalMemory::new(&rig.device, 30 * MIB).unwrap();
        let (allocator, streams) =
            (Allocator::new(&rig.device).unwrap(), [rig.held_stream(), rig.held_stream()]);
        let _kept = scatter(&allocator, &streams[0], 4, 8 * MIB);

        let error = allocator.allocate(20 * MIB, &streams[1]).unwrap_err();
        assert_eq!(
            (error.kind(), allocator.stats().held_bytes),
            (ErrorKind::OutOfMemory, 32 * MIB)
        );
        assert!(error.to_string().contains("2 MiB of 64 MiB free"), "{error}");
        assert_eq!(allocator.allocate(18 * MIB, &streams[1]).unwrap().len(), 18 * MIB);
    }
}

#[test]
fn segments_shrink_and_chain_when_addresses_are_scarce() {
    for aliasing in [true, false] {
        let rig = Rig::with(HostBackend::builder().aliasing(aliasing).device_bytes(1024 * MIB));
        let spy = rig.spy.clone();
        rig.spy.fail(ErrorKind::OutOfAddressSpace, move |_, call| {
            matches!(call, Call::Reserve { size } if size > 300 * MIB || spy.outstanding().reserved_bytes + size > 2048 * MIB)
        });
        let allocator = Allocator::new(&rig.device).unwrap();
        let streams: Vec<_> = (0..8).map(|_| rig.device.create_stream().unwrap()).collect();
        for len in [100 * MIB, MIB, 120 * MIB, 7 * MIB] {
            let blocks: Vec<_> =
                streams.iter().map(|stream| allocator.allocate(len, stream).unwrap()).collect();
            assert_eq!(allocator.stats().live_bytes, blocks.len() * len);
        }
        let error = allocator.allocate(400 * MIB, &streams[0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfAddressSpace, "{error}");
        allocator.audit().unwrap();
        rig.spy.clear_hook();
    }
}

#[test]
fn a_miss_goes_on_from_what_is_idle_after_a_move_ran_out_of_memory() {
    let rig = Rig::new(false);
    let (allocator, stream) =
        (rig.allocator(18).build().unwrap(), rig.device.create_stream().unwrap());
    let small = allocator.allocate(100, &stream).unwrap();
    let _kept = scatter(&allocator, &stream, 8, 2 * MIB);
    drop(small);
    let first = std::sync::atomic::AtomicBool::new(true);
    rig.spy.fail(ErrorKind::OutOfMemory, move |_, call| {
        call == Call::Map && first.swap(false, std::sync::atomic::Ordering::Relaxed)
    });
    let mut block = allocator.allocate(6 * MIB, &stream).unwrap();
    sign(&mut block, 1);
    assert_signed(&block, 1);
    allocator.audit().unwrap();
}

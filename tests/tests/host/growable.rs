//! A growable buffer, with work held back on its streams.

use pageloom::{ErrorKind, GrowableBuffer};
use pageloom_tests::{Call, MIB, Outstanding, Rig};

fn unmaps(rig: &Rig) -> usize {
    rig.spy.take_calls().iter().filter(|call| matches!(call, Call::Unmap { .. })).count()
}

#[test]
fn pages_go_back_only_when_every_stream_has_passed() {
    let rig = Rig::new(false);
    let (allocator, own, other) =
        (rig.allocator(64).build().unwrap(), rig.held_stream(), rig.held_stream());
    let mut buffer = GrowableBuffer::new(&allocator, 64 * MIB, &own).unwrap();
    buffer.resize(8 * MIB).unwrap();
    buffer.record_stream(&other).unwrap();
    rig.spy.take_calls();
    drop(buffer);
    let mut blocks = Vec::new();
    for (stream, expected) in [(&own, 0), (&other, 4)] {
        rig.host.resume(stream.handle());
        blocks.push(allocator.allocate(8 * MIB, &own).unwrap());
        assert_eq!(unmaps(&rig), expected);
    }
    assert_eq!(allocator.stats().held_bytes, 16 * MIB);
    drop((blocks, allocator, own, other));
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
}

#[test]
fn a_page_on_its_way_out_comes_back_with_no_driver_call() {
    let rig = Rig::new(false);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    let mut buffer = GrowableBuffer::new(&allocator, 64 * MIB, &stream).unwrap();
    buffer.resize(8 * MIB).unwrap();
    buffer.resize(0).unwrap();
    assert_eq!((allocator.stats().live_bytes, allocator.stats().deferred_bytes), (0, 8 * MIB));
    let calls = rig.device.driver_calls();
    buffer.resize(5 * MIB).unwrap();
    assert_eq!((rig.device.driver_calls(), allocator.stats().live_bytes), (calls, 6 * MIB));

    assert_eq!(buffer.resize(10 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((buffer.len(), buffer.committed_bytes()), (5 * MIB, 6 * MIB));
    assert_eq!(allocator.stats().live_bytes, 6 * MIB);
}

#[test]
fn a_capacity_that_is_no_multiple_of_the_page_is_kept_to() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    let mut buffer = GrowableBuffer::new(&allocator, 3 * MIB, &stream).unwrap();
    buffer.resize(3 * MIB).unwrap();
    assert!(buffer.commit(0..3 * MIB + 1).is_err() && buffer.decommit(0..usize::MAX).is_err());
    assert_eq!(pageloom::owner_of(buffer.address() + MIB).unwrap().len, 3 * MIB);
    buffer.resize(2 * MIB).unwrap();
    assert_eq!(buffer.committed_bytes(), 2 * MIB);
}

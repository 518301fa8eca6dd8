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

#[test]
fn a_resize_to_its_length_gives_back_what_was_committed_beyond() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let mut buffer = GrowableBuffer::new(&allocator, 64 * MIB, &stream).unwrap();
    buffer.commit(0..8 * MIB).unwrap();
    buffer.resize(0).unwrap();
    assert_eq!(buffer.committed_bytes(), 0);
}

#[test]
fn no_copy_reaches_beyond_the_capacity() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let mut buffer = GrowableBuffer::new(&allocator, 100, &stream).unwrap();
    buffer.resize(100).unwrap();
    let read = buffer.read_to_vec(98..101).map(drop);
    for result in [buffer.write(5000, b"weft"), buffer.fill(99..101, 1), read] {
        assert!(result.unwrap_err().to_string().contains("capacity of 100 B"));
    }
}

#[test]
fn a_resize_beyond_the_cap_or_the_device_takes_no_page() {
    for (device_mib, cap_mib) in [(1024, 64), (64, 1024)] {
        let rig =
            Rig::with(pageloom::backends::HostBackend::builder().device_bytes(device_mib * MIB));
        let (allocator, stream) = (rig.allocator(cap_mib).build().unwrap(), rig.held_stream());
        let _kept = allocator.allocate(16 * MIB, &stream).unwrap();
        drop(allocator.allocate(16 * MIB, &stream).unwrap());
        let mut buffer = GrowableBuffer::new(&allocator, 1024 * MIB, &stream).unwrap();
        let figures = |it: pageloom::Stats| (it.held_bytes, it.peak_live_bytes, it.created_count);
        let before = figures(allocator.stats());

        let message = buffer.resize(50 * MIB).unwrap_err().to_string();
        assert!(message.contains("50 MiB") && message.contains("16 MiB is live"), "{message}");
        assert_eq!(figures(allocator.stats()), before);
        buffer.resize(48 * MIB).unwrap();
    }
}

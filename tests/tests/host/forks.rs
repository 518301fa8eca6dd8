//! Forks of a growable buffer, with work held back on their streams.

use pageloom::backends::HostBackend;
use pageloom::hal::{Access, Device, Stream, VirtualMemoryBackend};
use pageloom::{Allocator, ErrorKind, GrowableBuffer, Result};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy};

/// Two whole pages, and half of a third.
const LEN: usize = 5 * MIB;

/// A buffer of `LEN` ones, whose fill is still queued on a held stream.
fn parent(allocator: &Allocator<Spy>, stream: &Stream<Spy>) -> GrowableBuffer<Spy> {
    let mut buffer = GrowableBuffer::new(allocator, 64 * MIB, stream).unwrap();
    buffer.resize(LEN).and_then(|()| buffer.fill(0..LEN, 1)).unwrap();
    buffer
}

#[track_caller]
fn assert_all(buffer: &GrowableBuffer<Spy>, range: std::ops::Range<usize>, byte: u8) {
    assert!(buffer.read_to_vec(range.clone()).unwrap() == vec![byte; range.len()]);
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
        "{error}"
    );
}

fn live_and_held_mib(allocator: &Allocator<Spy>) -> (usize, usize) {
    (allocator.stats().live_bytes / MIB, allocator.stats().held_bytes / MIB)
}

#[test]
fn a_fork_has_what_was_queued_before_it_and_nothing_later() {
    for (aliasing, parent_is_first) in [(true, true), (true, false), (false, true), (false, false)]
    {
        let rig = Rig::new(aliasing);
        let (allocator, own) = (rig.allocator(64).build().unwrap(), rig.held_stream());
        let (mut parent, before) = (parent(&allocator, &own), own.record().unwrap());
        let fork = parent.fork(LEN, &rig.held_stream()).unwrap();
        // Only a fork that makes pages read-only waits on the host.
        assert_eq!(before.has_passed().unwrap(), aliasing);
        let between = own.record().unwrap();
        drop(parent.fork(LEN, &own).unwrap());
        assert!(!between.has_passed().unwrap(), "a later fork has waited on the host");
        if parent_is_first {
            parent.write(LEN - 4, b"late").unwrap();
            drop(parent);
            allocator.trim().unwrap();
        }
        assert_all(&fork, 0..LEN, 1);
    }
}

#[test]
fn a_fork_keeps_the_order_of_recorded_streams() {
    for (is_transient, writes_again) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let rig = Rig::new(true);
        let (allocator, own, other) =
            (rig.allocator(64).build().unwrap(), rig.held_stream(), rig.held_stream());
        let mut parent = parent(&allocator, &own);
        // SAFETY: the stream outlives the wrapper.
        let transient = unsafe { Stream::from_raw_transient(&rig.device, other.handle()) }.unwrap();
        parent.record_stream(if is_transient { &transient } else { &other }).unwrap();
        own.synchronize().unwrap();
        // SAFETY: the bytes are committed, and the buffer was recorded on this stream.
        unsafe { other.fill(parent.address(), LEN, 2) }.unwrap();
        let fork = parent.fork(LEN, &rig.held_stream()).unwrap();
        if writes_again {
            // SAFETY: as above, and the last page is not shared.
            unsafe { other.write(parent.address() + (LEN - 4), b"late") }.unwrap();
        }
        assert_all(&fork, 0..LEN, 2);
    }
}

#[test]
fn the_host_orders_a_fork_of_a_stream_that_takes_no_fence() {
    let rig = Rig::new(true);
    let (allocator, own) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let mut parent = parent(&allocator, &own);
    parent.fill(0..LEN, 2).unwrap();
    rig.spy.fail(ErrorKind::Unsupported, |_, call| matches!(call, Call::Record { .. }));
    let fork = parent.fork(LEN, &rig.held_stream()).unwrap();
    rig.spy.clear_hook();
    assert_all(&fork, 0..LEN, 2);
}

#[test]
fn shared_pages_count_once_and_go_with_their_last_user() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let rig = Rig::new(true);
        let (allocator, own) = (rig.allocator(10).build().unwrap(), rig.held_stream());
        let mut first = parent(&allocator, &own);
        let mut second = first.fork(LEN, &rig.held_stream()).unwrap();
        let third = second.fork(LEN, &rig.held_stream()).unwrap();
        assert_eq!((third.committed_bytes(), third.shared_bytes()), (6 * MIB, 4 * MIB));
        assert_eq!(live_and_held_mib(&allocator), (10, 10));
        let mut buffers = [first, second, third].map(Some);
        for (index, left) in order.into_iter().zip([8, 6, 0]) {
            buffers[index] = None;
            allocator.trim().unwrap();
            assert_eq!(live_and_held_mib(&allocator), (left, left));
            buffers.iter().flatten().for_each(|buffer| assert_all(buffer, 0..LEN, 1));
        }
        drop((allocator, own));
        assert_eq!(rig.spy.outstanding(), Outstanding::default());
    }
}

#[test]
fn a_shared_page_is_not_reused_while_an_earlier_users_work_reads_it() {
    let rig = Rig::new(true);
    let (allocator, own, slow) =
        (rig.allocator(10).build().unwrap(), rig.held_stream(), rig.held_stream());
    let witness = allocator.allocate(2 * MIB, &slow).unwrap();
    let mut parent = parent(&allocator, &own);
    let fork = parent.fork(4 * MIB, &slow).unwrap();
    // SAFETY: both are freed in this stream's order.
    unsafe { slow.copy_on_device(witness.address(), fork.address(), 2 * MIB) }.unwrap();
    drop(fork);
    drop(parent);
    own.synchronize().unwrap();
    drop(allocator.allocate(2 * MIB, &own).unwrap());
    assert_eq!(live_and_held_mib(&allocator), (2, 8), "the fork's stream has not passed");

    allocator.allocate(8 * MIB, &own).unwrap().write(0, &vec![9; 8 * MIB]).unwrap();
    assert!(witness.read_to_vec(0..2 * MIB).unwrap() == vec![1; 2 * MIB]);
}

#[test]
fn nobody_writes_a_shared_page_and_a_fork_maps_it_read_only() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let (mut parent, block) =
        (parent(&allocator, &stream), allocator.allocate(4, &stream).unwrap());
    let mut fork = parent.fork(LEN, &stream).unwrap();
    allocator.add_peer(&Device::open(rig.spy.clone(), 1).unwrap()).unwrap();
    for (offset, access) in [(2 * MIB, Access::Read), (4 * MIB, Access::ReadWrite)] {
        // SAFETY: a mapping starts there, and both devices are peers.
        let of =
            |device| unsafe { rig.spy.get_access(0, fork.address() + offset, device) }.unwrap();
        assert_eq!([of(0), of(1)], [access; 2]);
    }
    for (byte, buffer) in [(2, &mut parent), (3, &mut fork)] {
        assert_refused(buffer.write(4 * MIB - 1, b"ab"), "shared the page at offset 2097152");
        assert_refused(buffer.fill(0..1, 0), "shared");
        assert_refused(buffer.copy_from(9, &block, 0..4), "shared");
        assert_refused(buffer.resize(3 * MIB), "fork the buffer at that length");
        assert_eq!((buffer.len(), buffer.committed_bytes()), (LEN, 6 * MIB));
        buffer.fill(4 * MIB..LEN, byte).unwrap();
    }
    for (byte, buffer) in [(2, &parent), (3, &fork)] {
        assert_all(buffer, 0..4 * MIB, 1);
        assert_all(buffer, 4 * MIB..LEN, byte);
    }
}

#[test]
fn a_shared_page_that_was_given_back_returns_as_a_page_of_its_own() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let mut parent = parent(&allocator, &stream);
    let [mut first, mut second] = [(); 2].map(|()| parent.fork(LEN, &stream).unwrap());
    for (byte, buffer) in [(2, &mut parent), (3, &mut first)] {
        buffer.resize(2 * MIB).and_then(|()| buffer.resize(LEN)).unwrap();
        buffer.write(2 * MIB, &[byte; 8]).unwrap();
        assert_eq!(buffer.shared_bytes(), 2 * MIB);
    }
    assert_all(&second, 0..LEN, 1);
    // The last user's mapping is read-only, so it cannot be revived either.
    second.resize(2 * MIB).and_then(|()| second.resize(LEN)).unwrap();
    second.write(2 * MIB, &[4; 8]).unwrap();
    allocator.trim().unwrap();
    assert_eq!(live_and_held_mib(&allocator), (14, 14));
}

#[test]
fn a_fork_has_the_holes_of_its_parent_and_nothing_past_its_length() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
        let mut parent = parent(&allocator, &stream);
        parent.decommit(0..2 * MIB).and_then(|()| parent.commit(20 * MIB..21 * MIB)).unwrap();
        for (len, committed, shared) in [(0, 0, 0), (3 * MIB, 2, 0), (LEN, 4, 2), (3 * MIB, 2, 0)] {
            let fork = parent.fork(len, &stream).unwrap();
            let shared = if aliasing { shared * MIB } else { 0 };
            assert_eq!(
                (fork.len(), fork.committed_bytes(), fork.shared_bytes()),
                (len, committed * MIB, shared)
            );
            assert_all(&fork, len.min(2 * MIB)..len, 1);
        }
    }
}

#[test]
fn a_refused_fork_leaves_its_parent_as_it_was() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let (allocator, own, other) =
        (rig.allocator(6).waits(false).build().unwrap(), rig.held_stream(), rig.held_stream());
    let mut parent = parent(&allocator, &own);
    let far = Device::open(rig.spy.clone(), 1).unwrap().create_stream().unwrap();
    assert_refused(parent.fork(LEN + 1, &own), "cannot fork 5242881 bytes");
    assert_refused(parent.fork(LEN, &far), "device 1");
    assert_eq!(parent.fork(LEN, &own).unwrap_err().kind(), ErrorKind::OutOfMemory);
    for capturing in [&own, &other] {
        rig.spy.set_capturing(capturing.handle(), true);
        assert_refused(parent.fork(4 * MIB, &other), "capturing");
        rig.spy.set_capturing(capturing.handle(), false);
    }
    // SAFETY: the stream outlives the wrapper.
    let transient = unsafe { Stream::from_raw_transient(&rig.device, other.handle()) }.unwrap();
    parent.record_stream(&transient).unwrap();
    allocator.set_cap_bytes(10 * MIB).unwrap();
    assert_refused(parent.fork(4 * MIB, &own), "`waits` forbids");
    own.synchronize().and_then(|()| allocator.trim()).unwrap();
    assert_eq!((parent.shared_bytes(), live_and_held_mib(&allocator)), (0, (6, 6)));
    parent.write(0, b"mine").unwrap();
}

#[test]
fn a_fork_whose_driver_call_fails_leaks_nothing() {
    let fails_at = |aliasing, failing| {
        let rig = Rig::new(aliasing);
        let (allocator, own, other) =
            (rig.allocator(64).build().unwrap(), rig.held_stream(), rig.held_stream());
        let mut parent = parent(&allocator, &own);
        rig.spy.fail(ErrorKind::Other, move |number, _| number == failing);
        let has_failed = parent.fork(LEN, &other).inspect(|_| rig.spy.clear_hook()).is_err();
        rig.spy.clear_hook();
        other.synchronize().and_then(|()| allocator.trim()).unwrap();
        assert_eq!(parent.shared_bytes() > 0, aliasing && !has_failed);
        assert_eq!(live_and_held_mib(&allocator), (6, 6), "call {failing}");
        assert_all(&parent, 0..LEN, 1);
        drop((parent, allocator, own, other));
        assert_eq!(rig.spy.outstanding(), Outstanding::default(), "call {failing}");
        has_failed
    };
    for aliasing in [true, false] {
        assert!((0..40).filter(|&failing| fails_at(aliasing, failing)).count() >= 10);
    }
}

#[test]
fn work_that_writes_a_shared_page_through_the_parent_faults() {
    let rig = Rig::new(true);
    let (allocator, own) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let mut parent = parent(&allocator, &own);
    let fork = parent.fork(LEN, &own).unwrap();
    assert_all(&fork, 0..LEN, 1);
    // SAFETY: the host backend checks the access when the work runs.
    let written = unsafe { own.write(parent.address(), &[2]) };
    assert_eq!(written.unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn a_fork_that_may_not_wait_for_its_parent_is_a_copy() {
    let rig = Rig::new(true);
    let (allocator, own) = (rig.allocator(64).waits(false).build().unwrap(), rig.held_stream());
    let mut parent = parent(&allocator, &own);
    let fork = parent.fork(LEN, &own).unwrap();
    assert_eq!((parent.shared_bytes(), fork.shared_bytes()), (0, 0));
    parent.fill(0..LEN, 2).unwrap();
    assert_all(&fork, 0..LEN, 1);
}

#[test]
fn forks_that_need_no_new_page_do_not_keep_the_dropped_ones_mapped() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(64).build().unwrap(), rig.device.create_stream().unwrap());
    let mut prompt = GrowableBuffer::new(&allocator, 64 * MIB, &stream).unwrap();
    prompt.resize(8 * MIB).unwrap();
    for _ in 0..100 {
        drop(prompt.fork(8 * MIB, &stream).unwrap());
    }
    assert_eq!(rig.spy.outstanding().mappings.len(), 2 * 4);
}

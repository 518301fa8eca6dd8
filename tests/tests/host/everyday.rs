//! Fills, copies between blocks, blocking copies and awaited fences, with work held back.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use pageloom::backends::HostBackend;
use pageloom::hal::{Access, Device, PhysicalMemory, Reservation};
use pageloom::{
    Allocator, Contents, ErrorKind, ExpandableSegment, GrowableBuffer, PinnedBuffer, Tag,
};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, eventually, sleep};

#[test]
fn a_fill_is_queued_and_sets_only_its_range() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    let mut block = allocator.allocate(3 * MIB, &stream).unwrap();
    let mut expected = vec![0; 3 * MIB];
    let before = stream.record().unwrap();
    for (byte, range) in (250..=255).zip([0..3 * MIB, 1..1, 7..8, 9..265, 301..558, 999..MIB + 6]) {
        block.fill(range.clone(), byte).unwrap();
        expected[range].fill(byte);
    }
    assert!(!before.has_passed().unwrap(), "a fill has waited for the stream");
    assert!(block.read_to_vec(0..3 * MIB).unwrap() == expected);
}

#[test]
fn a_copy_between_streams_keeps_the_order_of_both() {
    let rig = Rig::new(true);
    let (allocator, from, to) =
        (rig.allocator(8).build().unwrap(), rig.held_stream(), rig.held_stream());
    let mut source = allocator.allocate(MIB, &from).unwrap();
    let mut target = allocator.allocate(MIB, &to).unwrap();
    let mut buffer = GrowableBuffer::new(&allocator, 4 * MIB, &to).unwrap();
    buffer.resize(MIB).unwrap();
    for (byte, reader_is_first) in [(1, true), (2, false)] {
        source.fill(0..MIB, byte).unwrap();
        target.copy_from(5, &source, 100..104).unwrap();
        buffer.copy_from(5, &source, 100..104).unwrap();
        if !reader_is_first {
            let address = source.address();
            drop(source);
            source = allocator.allocate(MIB, &from).unwrap();
            assert_eq!(source.address(), address);
            source.write(100, b"late").unwrap();
        }
        assert_eq!(target.read_to_vec(5..9).unwrap(), [byte; 4]);
        assert_eq!(buffer.read_to_vec(5..9).unwrap(), [byte; 4]);
    }
}

#[test]
fn a_copy_whose_source_stream_cannot_wait_is_over_when_it_returns() {
    let rig = Rig::new(true);
    let (allocator, from, to) =
        (rig.allocator(8).build().unwrap(), rig.held_stream(), rig.held_stream());
    let [mut source, mut target] = [&from, &to].map(|it| allocator.allocate(4, it).unwrap());
    source.write(0, b"warp").unwrap();
    let handle = from.handle();
    rig.spy.fail(
        ErrorKind::Other,
        move |_, call| matches!(call, Call::WaitOnStream { stream, .. } if stream == handle),
    );
    target.copy_from(0, &source, 0..4).unwrap();
    source.write(0, b"late").unwrap();
    assert_eq!(target.read_to_vec(0..4).unwrap(), b"warp");
}

#[test]
fn a_fill_or_copy_that_cannot_be_safe_is_refused() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let (allocator, own, other) =
        (rig.allocator(8).build().unwrap(), rig.held_stream(), rig.held_stream());
    let [mut block, source] = [&own, &other].map(|it| allocator.allocate(4, it).unwrap());
    block.write(0, b"kept").unwrap();
    let peer = Device::open(rig.spy.clone(), 1).unwrap();
    let far = Allocator::new(&peer).unwrap().allocate(4, &peer.create_stream().unwrap()).unwrap();
    let tag = Tag::new(&allocator);
    let mut asleep = tag.allocate(4, &own).unwrap();
    sleep(&tag, Contents::Drop).unwrap();

    let mut refusals = vec![
        (block.fill(0..5, 0), "not within"),
        (block.copy_from(1, &source, 0..4), "not within"),
        (block.copy_from(usize::MAX, &source, 0..4), "not within"),
        (block.copy_from(0, &source, 2..5), "not within"),
        (block.copy_from(0, &far, 0..4), "of another"),
        (block.copy_from(0, &asleep, 0..4), "asleep"),
        (asleep.fill(0..4, 0), "asleep"),
    ];
    rig.spy.set_capturing(other.handle(), true);
    refusals.push((block.copy_from(0, &source, 0..4), "capturing"));
    rig.spy.set_capturing(own.handle(), true);
    refusals.push((block.fill(0..4, 0), "capturing"));
    rig.spy.set_capturing(own.handle(), false);
    for (result, cause) in refusals {
        let error = result.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(block.read_to_vec(0..4).unwrap(), b"kept");
}

#[test]
fn blocking_copies_share_one_stream_that_goes_with_their_memory() {
    let Rig { device, spy, .. } = Rig::new(true);
    let memory = PhysicalMemory::new(&device, 2 * MIB).unwrap();
    let mut mapping =
        Reservation::new(&device, 2 * MIB).unwrap().map(0, &memory, Access::ReadWrite).unwrap();
    let mut segment = ExpandableSegment::new(&device).unwrap();
    segment.map(0..1).unwrap();
    // The host backend numbers its streams in turn.
    let next_stream = || device.create_stream().unwrap().id();
    let before = next_stream();
    for byte in 0..4 {
        mapping.write(0, &[byte]).and(segment.write(0, &[byte])).unwrap();
        assert_eq!(mapping.read_to_vec(0..1).unwrap(), segment.read_to_vec(0..1).unwrap());
    }
    assert_eq!(next_stream(), before + 2);
    drop((mapping, memory, segment));
    assert_eq!(spy.outstanding(), Outstanding::default());
}

/// A waker that sends its number.
fn waker(number: u32, woken: &mpsc::Sender<u32>) -> Waker {
    struct Sends(u32, mpsc::Sender<u32>);
    impl Wake for Sends {
        fn wake(self: Arc<Self>) {
            let _ = self.1.send(self.0);
        }
    }
    Arc::new(Sends(number, woken.clone())).into()
}

#[test]
fn an_awaited_fence_wakes_its_latest_task_with_its_result() {
    for result in [Ok(()), Err(ErrorKind::DeviceLost)] {
        let rig = Rig::new(true);
        let (stream, (sender, woken)) = (rig.held_stream(), mpsc::channel());
        let fence = stream.record().unwrap();
        let mut task = pin!(async { fence.await.map_err(|error| error.kind()) });
        let mut poll =
            |number| task.as_mut().poll(&mut Context::from_waker(&waker(number, &sender)));
        assert_eq!([poll(1), poll(2)], [Poll::Pending; 2]);
        match result {
            Ok(()) => rig.host.resume(stream.handle()),
            Err(kind) => rig.spy.set_hook(move |_| Err(Spy::injected(kind))),
        }
        let first_woken = woken.recv_timeout(std::time::Duration::from_secs(60));
        assert_eq!((first_woken, poll(3)), (Ok(2), Poll::Ready(result)));
    }
}

#[test]
fn one_thread_serves_all_fences_and_a_dropped_future_blocks_nothing() {
    fn can_be_spawned<F: Future + Send + 'static>(future: F) -> F {
        future
    }
    let (rig, context) = (Rig::new(true), &mut Context::from_waker(Waker::noop()));
    let future = |stream: &pageloom::Stream<Spy>| {
        Box::pin(can_be_spawned(stream.record().unwrap().into_future()))
    };
    assert!(future(&rig.device.create_stream().unwrap()).as_mut().poll(context).is_ready());

    let (held, askers) = (rig.held_stream(), Arc::new(Mutex::new(Vec::new())));
    let mut futures: Vec<_> = (0..20).map(|_| future(&held)).collect();
    assert!(futures.iter_mut().all(|future| future.as_mut().poll(context).is_pending()));
    let seen = Arc::clone(&askers);
    rig.spy.set_hook(move |call| {
        assert_ne!(call, Call::WaitOnHost, "a driver's wait may spin");
        seen.lock().unwrap().push(std::thread::current().id());
        Ok(())
    });
    eventually(|| askers.lock().unwrap().len() >= 60);
    assert!(askers.lock().unwrap().windows(2).all(|pair| pair[0] == pair[1]));
    drop(futures);
    assert_eq!(rig.spy.outstanding().fences, 0);
}

#[test]
fn an_upload_from_pinned_memory_is_queued_and_a_slice_waits_for_it() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    let (mut block, mut pinned) =
        (allocator.allocate(16, &stream).unwrap(), PinnedBuffer::new(&rig.device, 4).unwrap());
    pinned.as_mut_slice().unwrap().copy_from_slice(&[1u32, 2, 3, 4]);
    let before = stream.record().unwrap();
    block.copy_from(0, &pinned, ..).unwrap();
    assert!(!before.has_passed().unwrap(), "the upload has blocked");
    pinned.as_mut_slice().unwrap().fill(9);
    block.copy_within(12.., 0).unwrap();
    pinned.copy_from(4, &block, ..8).unwrap();
    assert_eq!(pinned.as_slice().unwrap(), [9, 4, 2, 9]);
    assert_eq!(pinned.copy_from(12, &block, ..8).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_long_write_and_a_long_read_keep_every_element() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(32).build().unwrap(), rig.held_stream());
    let words: Vec<u32> = (0..5 * MIB as u32 + 3).collect();
    let (mut block, mut back) =
        (allocator.allocate(21 * MIB, &stream).unwrap(), vec![0u32; words.len()]);
    block.write_from(8, &words).and_then(|()| block.read_into(8, &mut back)).unwrap();
    assert!(back == words);
}

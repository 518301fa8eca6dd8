//! Stream order, a case at a time, with work held back.

use std::sync::mpsc;
use std::time::Duration;

use pageloom::ErrorKind;
use pageloom::hal::{Rows, Stream, StreamBackend, StreamHandle};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, scatter};

fn count(calls: &[Call], wanted: impl Fn(&Call) -> bool) -> usize {
    calls.iter().filter(|call| wanted(call)).count()
}

fn records(rig: &Rig) -> usize {
    count(&rig.spy.take_calls(), |call| matches!(call, Call::Record { .. }))
}

#[test]
fn hits_and_frees_record_no_fence_even_after_another_streams_miss() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, [own, other]) =
            (rig.allocator(64).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
        drop(allocator.allocate(4 * MIB, &own).unwrap());
        let _missed = allocator.allocate(4 * MIB, &other).unwrap();
        assert_eq!(records(&rig), 1);
        for _ in 0..100 {
            drop(allocator.allocate(4 * MIB, &own).unwrap());
        }
        assert_eq!(rig.spy.take_calls(), []);
    }
}

#[test]
fn a_stream_that_may_be_destroyed_gets_a_fence_with_its_last_free() {
    let rig = Rig::new(true);
    let (allocator, handle) = (rig.allocator(64).build().unwrap(), StreamHandle(77));
    // SAFETY: any handle is a stream of the host backend.
    let stream = unsafe { Stream::from_raw(&rig.device, handle) }.unwrap();
    let mut blocks = [4 * MIB; 2].map(|len| allocator.allocate(len, &stream).ok());
    rig.spy.take_calls();
    blocks[0] = None;
    assert_eq!(records(&rig), 0, "a live block keeps the stream alive");
    blocks[1] = None;
    assert_eq!(records(&rig), 1);

    rig.spy.fail(ErrorKind::Other, move |_, call| {
        matches!(call, Call::SynchronizeDevice)
            || matches!(call, Call::Record { stream, .. } if stream == handle)
    });
    let _taken = allocator.allocate(8 * MIB, &rig.held_stream()).unwrap();
    assert_eq!((allocator.stats().held_bytes, records(&rig)), (8 * MIB, 0));
}

#[test]
fn another_stream_grows_rather_than_waits_and_takes_what_has_passed() {
    let rig = Rig::new(true);
    let (allocator, [a, b]) =
        (rig.allocator(64).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
    let address = allocator.allocate(8 * MIB, &a).unwrap().address();
    let _early = allocator.allocate(8 * MIB, &b).unwrap();
    assert_eq!(allocator.stats().held_bytes, 16 * MIB);
    rig.host.resume(a.handle());
    assert_eq!(allocator.allocate(8 * MIB, &b).unwrap().address(), address);
    assert_eq!(allocator.stats().device_wait_count, 0);
}

#[test]
fn far_ahead_at_the_cap_with_aliasing_the_host_never_waits() {
    let rig = Rig::new(true);
    let (allocator, streams) =
        (rig.allocator(32).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
    for stream in streams.iter().cycle().take(500) {
        let _kept = scatter(&allocator, stream, 4, 8 * MIB);
        let _rest = [14 * MIB, 100].map(|len| allocator.allocate(len, stream).unwrap());
    }
    let stats = allocator.stats();
    assert_eq!((stats.host_wait_count, stats.device_wait_count >= 499), (0, true));
    assert!(rig.spy.outstanding().fences <= 2 * 130, "fences pile up");
}

#[test]
fn the_host_waits_only_to_unmap_and_holds_no_lock_meanwhile() {
    let rig = Rig::new(false);
    let (allocator, stream) = (rig.allocator(16).build().unwrap(), rig.held_stream());
    let _kept = scatter(&allocator, &stream, 4, 4 * MIB);
    let (other, (answer, answers)) = (allocator.clone(), mpsc::channel());
    rig.spy.set_hook(move |call| {
        if call == Call::WaitOnHost {
            let (other, (done, is_done)) = (other.clone(), mpsc::channel());
            std::thread::spawn(move || done.send(other.stats()).is_ok());
            answer.send(is_done.recv_timeout(Duration::from_secs(60)).is_ok()).unwrap();
        }
        Ok(())
    });
    let _whole = allocator.allocate(8 * MIB, &stream).unwrap();
    rig.spy.clear_hook();
    assert_eq!(answers.try_iter().collect::<Vec<_>>(), [true]);
}

#[test]
fn forbidden_waits_end_in_out_of_memory_until_the_fence_passes() {
    let rig = Rig::new(true);
    let (allocator, [a, b]) =
        (rig.allocator(8).waits(false).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
    drop(allocator.allocate(8 * MIB, &a).unwrap());
    let error = allocator.allocate(8 * MIB, &b).unwrap_err();
    assert!(error.to_string().contains("8 MiB waits on a fence"), "{error}");
    assert_eq!(allocator.trim().unwrap(), 0);
    rig.host.resume(a.handle());
    let _taken = allocator.allocate(8 * MIB, &b).unwrap();
    assert_eq!(
        count(&rig.spy.take_calls(), |call| matches!(
            call,
            Call::WaitOnHost | Call::WaitOnStream { .. }
        )),
        0
    );
}

#[test]
fn a_slow_copy_on_a_recorded_stream_stays_intact() {
    for cap in [4, 64] {
        let rig = Rig::new(true);
        let (allocator, own, slow) = (
            rig.allocator(cap).build().unwrap(),
            rig.device.create_stream().unwrap(),
            rig.held_stream(),
        );
        let (mut block, mut copied) = (allocator.allocate(4 * MIB, &own).unwrap(), [0; 3]);
        block.write(0, b"old").unwrap();
        // SAFETY: the stream is recorded next, and is synchronised before `copied` is read.
        unsafe { slow.copy_to_host(copied.as_mut_ptr(), Rows::one(block.address(), 3)) }.unwrap();
        block.record_stream(&slow).unwrap();
        drop(block);
        assert_eq!((allocator.stats().live_bytes, allocator.stats().deferred_bytes), (0, 4 * MIB));

        allocator.allocate(4 * MIB, &own).unwrap().write(0, b"new").unwrap();
        slow.synchronize().unwrap();
        assert_eq!((&copied, allocator.stats().host_wait_count), (b"old", u64::from(cap == 4)));
    }
}

#[test]
fn a_destroyed_streams_pages_are_taken_behind_its_fence() {
    let rig = Rig::new(true);
    let (allocator, handle) =
        (rig.allocator(8).build().unwrap(), rig.host.create_stream(0).unwrap());
    rig.host.hold(handle);
    // SAFETY: the stream is destroyed after its block is freed and its wrapper dropped.
    unsafe {
        drop(allocator.allocate(8 * MIB, &Stream::from_raw(&rig.device, handle).unwrap()).unwrap());
        rig.host.destroy_stream(0, handle).unwrap();
    }
    let taker = rig.device.create_stream().unwrap();
    let _block = allocator.allocate(8 * MIB, &taker).unwrap();
    assert!(!taker.record().unwrap().has_passed().unwrap());
}

#[test]
fn a_free_on_another_thread_than_a_per_thread_streams_waits_for_the_device() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(8).build().unwrap();
    // SAFETY: on the host backend any handle is a stream.
    let per_thread = unsafe { Stream::from_raw_static(&rig.device, Spy::PER_THREAD) }.unwrap();
    let block = allocator.allocate(8 * MIB, &per_thread).unwrap();
    rig.spy.take_calls();
    std::thread::spawn(move || drop(block)).join().unwrap();
    let _taken = allocator.allocate(8 * MIB, &rig.held_stream()).unwrap();
    let calls = rig.spy.take_calls();
    let [Call::RecordDevice { fence }, .., Call::WaitOnStream { fence: awaited, .. }] = calls[..]
    else {
        panic!("{calls:?}");
    };
    assert_eq!(fence, awaited);
}

#[test]
fn a_capturing_stream_gets_no_fence_and_no_wait() {
    let rig = Rig::new(true);
    let (allocator, [capturing, other]) =
        (rig.allocator(8).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
    drop(allocator.allocate(8 * MIB, &capturing).unwrap());
    rig.spy.set_capturing(capturing.handle(), true);
    rig.spy.take_calls();
    assert_eq!(allocator.allocate(8 * MIB, &other).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(rig.spy.take_calls(), []);
    rig.spy.set_capturing(capturing.handle(), false);
    assert_eq!(allocator.allocate(8 * MIB, &other).unwrap().len(), 8 * MIB);
}

#[test]
fn the_last_drop_waits_for_queued_work() {
    let rig = Rig::new(true);
    let stream = rig.held_stream();
    let block = rig.allocator(8).build().unwrap().allocate(MIB, &stream).unwrap();
    // SAFETY: the block is freed in the stream's order.
    unsafe { stream.copy_to_device(Rows::one(block.address(), 4), b"late".as_ptr()) }.unwrap();
    drop(block);
    stream.synchronize().expect("the copy ran while its page was mapped");
    drop(stream);
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
}

#[test]
fn the_device_is_not_synchronised_while_a_stream_that_refused_a_fence_captures() {
    for is_borrowed in [false, true] {
        let rig = Rig::new(true);
        let (allocator, own, other) =
            (rig.allocator(8).build().unwrap(), rig.held_stream(), rig.held_stream());
        // SAFETY: on the host backend any handle is a stream.
        let borrowed = unsafe { Stream::from_raw(&rig.device, StreamHandle(77)) }.unwrap();
        let capturing = if is_borrowed { &borrowed } else { &other };
        let block =
            allocator.allocate(8 * MIB, if is_borrowed { capturing } else { &own }).unwrap();
        rig.spy.set_capturing(capturing.handle(), true);
        block.free_on(capturing).unwrap();

        assert_eq!(allocator.trim().unwrap(), 0);
        assert_eq!(allocator.allocate(8 * MIB, &own).unwrap_err().kind(), ErrorKind::OutOfMemory);
        rig.spy.set_capturing(capturing.handle(), false);
        // It takes a fence now, so the device need not be synchronised afterwards either.
        assert_eq!(allocator.allocate(8 * MIB, capturing).unwrap().len(), 8 * MIB);
        assert!(!rig.spy.take_calls().contains(&Call::SynchronizeDevice));
    }
}

#[test]
fn a_fence_that_a_capture_swallowed_is_not_used() {
    let rig = Rig::new(true);
    let stream = rig.held_stream();
    let (spy, handle) = (rig.spy.clone(), stream.handle());
    rig.spy.set_hook(move |call| {
        spy.set_capturing(handle, matches!(call, Call::Record { .. }));
        Ok(())
    });
    assert!(stream.record().unwrap_err().to_string().contains("capturing"));
    rig.spy.clear_hook();
}

#[test]
fn a_request_that_cannot_fit_fails_although_another_stream_keeps_freeing() {
    let rig = Rig::new(false);
    let (allocator, [own, busy]) =
        (rig.allocator(8).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
    // Two small blocks pin a page each, so 6 MiB never fit.
    let _pins = [&own, &busy].map(|stream| allocator.allocate(1, stream).unwrap());
    let other = allocator.clone();
    let side = rig.held_stream();
    let _outlive_the_hook = (side.clone(), busy.clone());
    let defer_a_block = move || {
        if let Ok(mut block) = other.allocate(1, &busy) {
            block.record_stream(&side).unwrap();
        }
    };
    defer_a_block();
    rig.spy.set_hook(move |call| {
        if call == Call::WaitOnHost {
            defer_a_block();
        }
        Ok(())
    });
    assert_eq!(allocator.allocate(6 * MIB, &own).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(allocator.stats().host_wait_count > 1);
    rig.spy.clear_hook();
}

#[test]
fn among_very_many_streams_a_miss_learns_of_each_free_and_of_its_work() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(2 * 200).build().unwrap();
    let streams: Vec<_> = (0..200).map(|_| rig.held_stream()).collect();
    let mut blocks: Vec<_> =
        streams.iter().map(|it| allocator.allocate(2 * MIB, it).unwrap()).collect();
    assert!(allocator.allocate(MIB, &streams[0]).is_err());
    blocks.drain(50..150);
    assert_eq!(allocator.stats().live_bytes, 100 * 2 * MIB);
    let _large = allocator.allocate(200 * MIB, &streams[0]).unwrap();
    assert_eq!(allocator.stats().device_wait_count, 100);
    allocator.audit().unwrap();
}

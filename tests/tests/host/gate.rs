//! Waits, and calls on other threads' streams: where they are forbidden, and during captures.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use pageloom::backends::HostBackend;
use pageloom::hal::{Device, Reservation, Stream, StreamBackend};
use pageloom::resource::{MemoryResource, PlainResource, PoolResource, Resource, WholeResource};
use pageloom::{Allocator, Capture, ErrorKind, FixedPool, GrowableBuffer, Result};
use pageloom_tests::{Call, MIB, Rig, Spy};

fn waits(rig: &Rig) -> Vec<Call> {
    let mut calls = rig.spy.take_calls();
    calls.retain(|call| {
        matches!(call, Call::WaitOnHost | Call::WaitOnStream { .. } | Call::SynchronizeDevice)
    });
    calls
}

/// Runs `work`. During the first backend call that `chosen` accepts, another thread announces a capture. Fails if the
/// announcement returns before that backend call does.
fn announce_inside(
    rig: &Rig,
    allocator: &Allocator<Spy>,
    chosen: fn(Call) -> bool,
    work: impl FnOnce() -> Result<()>,
) {
    let (announcer, returned) = (Arc::new(Mutex::new(None)), Arc::new(AtomicBool::new(false)));
    let (other, thread, flag) = (allocator.clone(), Arc::clone(&announcer), Arc::clone(&returned));
    // The hook cannot call `allocator`, whose driver lock may be held. A second allocator shares the device's gate.
    let onlooker = rig.allocator(8).build().unwrap();
    rig.spy.set_hook(move |call| {
        if chosen(call) && thread.lock().unwrap().is_none() {
            let (announcing, has_returned) = (other.clone(), Arc::clone(&flag));
            *thread.lock().unwrap() = Some(std::thread::spawn(move || {
                announcing
                    .announce_capture()
                    .inspect(|_| has_returned.store(true, Ordering::SeqCst))
            }));
            // The gate is closed once it refuses this thread's own wait.
            while onlooker.synchronize().is_ok() {}
            (0..1000).for_each(|_| std::thread::yield_now());
            assert!(!flag.load(Ordering::SeqCst), "a capture began during the wait");
        }
        Ok(())
    });
    // The hook's panic would be this call's error.
    work().unwrap();
    rig.spy.clear_hook();
    drop(announcer.lock().unwrap().take().unwrap().join().unwrap().unwrap());
    assert!(returned.load(Ordering::SeqCst));
}

#[test]
fn an_announcement_returns_only_after_the_wait_that_is_under_way() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    drop(FixedPool::new(&allocator).allocate(8 * MIB, &stream).unwrap());
    let _busy = stream.record().unwrap();
    announce_inside(
        &rig,
        &allocator,
        |call| call == Call::WaitOnHost,
        || allocator.trim().map(drop),
    );
}

/// An allocator whose cap is full of idle pages that are too large for a small block.
fn full_of_large_idle_pages(rig: &Rig, stream: &Stream<Spy>) -> Result<Allocator<Spy>> {
    let allocator = Allocator::builder(&rig.device).cap_bytes(64 * MIB).build()?;
    drop(allocator.allocate(64 * MIB, stream)?);
    allocator.synchronize()?;
    Ok(allocator)
}

#[test]
fn an_announcement_returns_only_after_an_unmap_that_waits() -> Result<()> {
    for is_a_trim in [true, false] {
        let rig = Rig::new(true).with_unmaps_that_wait();
        let stream = rig.device.create_stream()?;
        let allocator = full_of_large_idle_pages(&rig, &stream)?;
        let unmap = || match is_a_trim {
            true => allocator.trim().map(drop),
            false => allocator.allocate(MIB, &stream).map(drop),
        };
        announce_inside(&rig, &allocator, |call| matches!(call, Call::Unmap { .. }), unmap);
    }
    Ok(())
}

#[test]
fn a_capture_that_begins_during_a_request_stops_its_unmaps_that_wait() -> Result<()> {
    struct Announcer(Allocator<Spy>, Sender<Capture<Spy>>);
    impl Drop for Announcer {
        fn drop(&mut self) {
            self.1.send(self.0.announce_capture().unwrap()).unwrap();
        }
    }
    let rig = Rig::new(true).with_unmaps_that_wait();
    let stream = rig.device.create_stream()?;
    let (allocator, other) = (full_of_large_idle_pages(&rig, &stream)?, rig.allocator(8).build()?);
    // The request drops this value after its search has begun.
    let (sender, captures) = channel();
    allocator.drop_behind_all_work(Announcer(other.clone(), sender), None);
    other.synchronize()?;
    rig.spy.take_calls();

    let refusal = allocator.allocate(MIB, &stream).err().map(|error| error.kind());
    assert!(!rig.spy.take_calls().iter().any(|call| matches!(call, Call::Unmap { .. })));
    assert_eq!(refusal, Some(ErrorKind::OutOfMemory));
    drop(captures.try_recv().unwrap());
    allocator.allocate(MIB, &stream).map(drop)
}

#[test]
fn during_an_announced_capture_a_miss_touches_no_other_stream_and_still_gets_its_pages() {
    let rig = Rig::new(true);
    let (allocator, [own, other, third]) =
        (rig.allocator(16).build().unwrap(), [(); 3].map(|()| rig.held_stream()));
    let used_twice = allocator.allocate(8 * MIB, &other).unwrap();
    drop(allocator.allocate(8 * MIB, &other).unwrap());
    let _capture = allocator.announce_capture().unwrap();
    rig.host.resume(other.handle());
    used_twice.free_on(&third).unwrap();
    rig.spy.take_calls();

    let _block = allocator.allocate(8 * MIB, &own).unwrap();
    assert_eq!(allocator.allocate(8 * MIB, &own).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(rig.spy.take_calls().iter().all(|call| *call == Call::Query));
}

#[test]
fn no_wait_for_a_device_breaks_a_capture_on_its_peer() -> Result<()> {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let (allocator, peer) = (rig.allocator(8).build()?, Device::open(rig.spy.clone(), 1)?);
    allocator.add_peer(&peer)?;
    let capture = Allocator::new(&peer)?.announce_capture()?;
    let refusal = allocator.synchronize().unwrap_err().to_string();
    assert!(refusal.contains("device 1 while a graph is being captured"), "{refusal}");
    assert_eq!(waits(&rig), []);
    drop(capture);
    allocator.synchronize()?;
    assert_eq!(waits(&rig), [Call::SynchronizeDevice; 2]);
    Ok(())
}

#[test]
fn the_users_own_wait_releases_what_forbidden_waits_would_leave() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).waits(false).build()?, rig.held_stream());
    drop(FixedPool::new(&allocator).allocate(8 * MIB, &stream)?);
    drop(Resource::new(PlainResource::under(&allocator)).allocate(8 * MIB, &stream)?);
    allocator.trim()?;
    assert_eq!((allocator.stats().held_bytes, waits(&rig)), (16 * MIB, vec![]));
    allocator.synchronize()?;
    allocator.trim()?;
    assert_eq!(allocator.stats().held_bytes, 0);
    Ok(())
}

#[test]
fn a_commit_or_a_placement_that_must_wait_says_why_it_may_not() -> Result<()> {
    for (allows_waits, cause) in [(false, "`waits` forbids"), (true, "being captured")] {
        let rig = Rig::new(true);
        let allocator = rig.allocator(64).waits(allows_waits).build()?;
        let (own, other) = (rig.held_stream(), rig.held_stream());
        let mut buffer = GrowableBuffer::new(&allocator, 8 * MIB, &own)?;
        buffer.resize(2 * MIB).and_then(|()| buffer.record_stream(&other))?;
        buffer.resize(0)?;
        let (whole, place) =
            (WholeResource::under(&allocator), Reservation::new(&rig.device, 4 * MIB)?);
        let block = Resource::new(whole.clone()).allocate(2 * MIB, &own)?;
        let old = whole.allocate_at(&place, 0, 4 * MIB, &other)?;
        // SAFETY: the block is this test's, and has no work.
        unsafe { whole.deallocate_raw(old, 4 * MIB, 512, &other) }?;

        let capture = allows_waits.then(|| allocator.announce_capture()).transpose()?;
        for refusal in [
            buffer.resize(2 * MIB).unwrap_err(),
            whole.allocate_at(&place, 0, 2 * MIB, &own).unwrap_err(),
            whole.add_alias(block.address(), &place, 2 * MIB, &own).unwrap_err(),
        ] {
            assert!(refusal.to_string().contains(cause), "{refusal}");
        }
        assert_eq!((waits(&rig), buffer.len()), (vec![], 0));
        drop(capture);
        [&own, &other].into_iter().for_each(|stream| rig.host.resume(stream.handle()));
        buffer.resize(2 * MIB)?;
    }
    Ok(())
}

#[test]
fn a_pool_with_no_setting_waits_only_where_its_devices_allocators_may() -> Result<()> {
    for allows_waits in [true, false] {
        let rig = Rig::new(true);
        let allocator = rig.allocator(64).waits(allows_waits).build()?;
        let pool = PoolResource::builder(allocator.clone()).max_bytes(4 * MIB).build()?;
        drop(pool.allocate(4 * MIB, &rig.held_stream())?);
        let second = pool.allocate(4 * MIB, &rig.held_stream());
        assert_eq!((second.is_ok(), !waits(&rig).is_empty()), (allows_waits, allows_waits));
    }
    Ok(())
}

/// The spy ends the process if a destroyed stream is asked whether it is capturing.
#[test]
fn a_transient_stream_is_not_touched_once_its_owner_may_have_destroyed_it() -> Result<()> {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, handle) = (rig.allocator(16).build()?, rig.host.create_stream(0)?);
        rig.host.hold(handle);
        let resources: [Resource<Spy>; 3] = [
            Resource::new(allocator.clone()),
            Resource::new(FixedPool::new(&allocator)),
            Resource::new(WholeResource::under(&allocator)),
        ];
        // SAFETY: the stream is destroyed after the last call that passes it in.
        let stream = unsafe { Stream::from_raw_transient(&rig.device, handle) }?;
        let blocks = resources.map(|it| [(); 2].map(|()| it.allocate(2 * MIB, &stream).unwrap()));
        let mut lasting = allocator.allocate(4 * MIB, &rig.held_stream())?;
        lasting.record_stream(&stream)?;
        let work = stream.record()?;
        // SAFETY: as above.
        unsafe { rig.host.destroy_stream(0, handle) }?;

        allocator.trim()?;
        drop((blocks, lasting));
        let _all = allocator.allocate(16 * MIB, &rig.device.create_stream()?)?;
        assert!(work.has_passed()?);
    }
    Ok(())
}

#[test]
fn a_transient_streams_block_waits_for_every_stream_that_it_was_recorded_on() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, owner) = (rig.allocator(16).build()?, rig.held_stream());
    // SAFETY: the owner outlives every use.
    let own = unsafe { Stream::from_raw_transient(&rig.device, owner.handle()) }?;
    let (pool, others) =
        (Resource::new(FixedPool::new(&allocator)), [(); 2].map(|()| rig.held_stream()));
    let (mut block, work) = (pool.allocate(2 * MIB, &own)?, others[0].record()?);
    others.iter().try_for_each(|other| block.record_stream(other))?;
    let address = block.address();
    drop(block);
    rig.host.resume(others[1].handle());
    assert_eq!((pool.allocate(2 * MIB, &own)?.address(), work.has_passed()?), (address, true));
    Ok(())
}

//! The pool over any upstream.

use std::collections::HashSet;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use pageloom::hal::MemoryKind;
use pageloom::resource::{
    CallbackAdaptor, LimitAdaptor, MemoryResource, PlainResource, PoolResource, Resource,
    StatisticsAdaptor,
};
use pageloom::{ErrorKind, Result};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, assert_signed, sign};

use super::{assert_refused, free, host_waits};

fn plain(rig: &Rig) -> PlainResource<Spy> {
    PlainResource::new(&rig.device, MemoryKind::Device)
}

fn full_grown(rig: &Rig, bytes: usize) -> Result<PoolResource<Spy>> {
    PoolResource::builder(plain(rig)).initial_bytes(bytes).max_bytes(bytes).build()
}

#[test]
fn it_returns_its_upstream_and_has_its_kind() -> Result<()> {
    let rig = Rig::new(true);
    let upstream = Resource::new(PlainResource::new(&rig.device, MemoryKind::Host));
    let pool = PoolResource::new(upstream.clone())?;
    assert_eq!((pool.upstream(), pool.kind()), (&upstream, MemoryKind::Host));
    assert_ne!(pool.id(), upstream.id());
    Ok(())
}

#[test]
fn a_freed_block_is_allocated_again_with_no_driver_call() -> Result<()> {
    let rig = Rig::new(true);
    let (pool, stream) = (PoolResource::new(plain(&rig))?, rig.held_stream());
    let address = pool.allocate_raw(1000, 512, &stream)?;
    assert_eq!(pool.stats().live_bytes, 1000);
    rig.spy.take_calls();
    free(&pool, address, 1000, &stream)?;
    assert_eq!(pool.stats().live_bytes, 0);
    assert_eq!(pool.allocate(1000, &stream)?.address(), address);
    assert_eq!(rig.spy.take_calls(), []);
    Ok(())
}

#[test]
fn it_lives_until_the_last_clone_and_the_last_block_are_gone() -> Result<()> {
    let rig = Rig::new(true);
    let (pool, stream) = (PoolResource::new(plain(&rig))?, rig.held_stream());
    let (clone, mut block) = (pool.clone(), pool.allocate(MIB, &stream)?);
    drop(pool);
    assert_eq!(clone.stats().live_bytes, MIB);
    drop(clone);
    sign(&mut block, 1);
    assert_signed(&block, 1);
    assert_eq!(rig.spy.outstanding().plain, 1);

    let work = stream.record()?;
    drop(block);
    assert!(work.has_passed()?, "the memory went back before the work on it was done");
    drop((work, stream));
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
    Ok(())
}

#[test]
fn handles_are_equal_exactly_when_they_share_a_pool() -> Result<()> {
    let upstream = plain(&Rig::new(true));
    let (one, other) = (PoolResource::new(upstream.clone())?, PoolResource::new(upstream)?);
    assert_eq!(one, one.clone());
    assert_ne!(one, other);
    let handles = [one.clone(), one, other].map(Resource::new);
    assert_eq!((handles[0] == handles[1], handles[0] == handles[2]), (true, false));
    assert_eq!(HashSet::from(handles).len(), 2);
    Ok(())
}

#[test]
fn its_size_is_what_it_has_from_the_upstream() -> Result<()> {
    let rig = Rig::new(true);
    let (upstream, stream) = (StatisticsAdaptor::new(plain(&rig)), rig.device.create_stream()?);
    let builder = PoolResource::builder(upstream.clone()).max_bytes(MIB).max_bytes(8 * MIB);
    let pool = builder.initial_bytes(MIB - 1).build()?;
    let sizes = || [pool.pool_size(), upstream.usage().live_bytes];
    assert_eq!(sizes(), [MIB; 2]);
    let first = pool.allocate(MIB, &stream)?;
    assert_eq!(sizes(), [MIB; 2]);
    let second = pool.allocate(7 * MIB, &stream)?;
    assert_refused(pool.allocate(1, &stream), ErrorKind::OutOfMemory, "a cap of 8 MiB");
    assert_eq!(sizes(), [8 * MIB; 2]);
    drop(second);
    pool.drain()?;
    assert_eq!(sizes(), [MIB; 2]);
    drop(first);
    pool.drain()?;
    assert_eq!((sizes(), rig.spy.outstanding().plain), ([0; 2], 0));
    Ok(())
}

#[test]
fn an_initial_size_that_cannot_be_had_is_refused() {
    let rig = Rig::new(true);
    let above = PoolResource::builder(plain(&rig)).initial_bytes(2 * MIB).max_bytes(MIB);
    assert_refused(above.build(), ErrorKind::InvalidArgument, "above its maximum, 1 MiB");
    let limited = PoolResource::builder(LimitAdaptor::new(plain(&rig), MIB));
    assert_refused(limited.initial_bytes(2 * MIB).build(), ErrorKind::OutOfMemory, "limit");
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
}

#[test]
fn another_stream_takes_freed_memory_only_once_its_fence_has_passed() -> Result<()> {
    let rig = Rig::new(true);
    let (pool, first) = (PoolResource::new(plain(&rig))?, rig.held_stream());
    let (second, address) = (rig.held_stream(), pool.allocate(4 * MIB, &first)?.address());
    let early = pool.allocate(4 * MIB, &second)?;
    assert_ne!(early.address(), address);
    rig.host.resume(first.handle());
    assert_eq!(pool.allocate(4 * MIB, &second)?.address(), address);
    assert_eq!((pool.pool_size(), pool.stats().device_wait_count), (8 * MIB, 0));
    Ok(())
}

#[test]
fn at_its_maximum_the_taking_stream_waits_on_the_device() -> Result<()> {
    let rig = Rig::new(true);
    let (pool, first) = (full_grown(&rig, 4 * MIB)?, rig.held_stream());
    let (block, work) = (pool.allocate(4 * MIB, &first)?, first.record()?);
    let (address, second) = (block.address(), rig.device.create_stream()?);
    drop(block);
    rig.spy.take_calls();
    assert_eq!(pool.allocate(4 * MIB, &second)?.address(), address);
    assert_eq!((host_waits(&rig), work.has_passed()?), (0, false));
    second.synchronize()?;
    assert!(work.has_passed()?);
    Ok(())
}

#[test]
fn it_gives_idle_blocks_back_before_it_fails() -> Result<()> {
    for is_its_own_maximum in [true, false] {
        let rig = Rig::new(true);
        let [most, limit] = if is_its_own_maximum { [8, 64] } else { [64, 8] };
        let upstream = LimitAdaptor::new(plain(&rig), limit * MIB);
        let pool = PoolResource::builder(upstream.clone()).max_bytes(most * MIB).build()?;
        let stream = rig.held_stream();
        let mut kept = pool.allocate(2 * MIB, &stream)?;
        sign(&mut kept, 1);
        let idle = [(); 3].map(|()| pool.allocate(2 * MIB, &stream).unwrap());
        let work = stream.record()?;
        drop(idle);

        let _large = pool.allocate(6 * MIB, &stream)?;
        assert!(work.has_passed()?);
        assert_eq!((upstream.live_bytes(), rig.spy.outstanding().plain), (8 * MIB, 2));
        assert_refused(pool.allocate(1, &stream), ErrorKind::OutOfMemory, "8 MiB is live");
        assert_signed(&kept, 1);
    }
    Ok(())
}

#[test]
fn it_frees_nothing_to_the_driver_during_a_capture() -> Result<()> {
    let rig = Rig::new(true);
    let (pool, stream) = (full_grown(&rig, 2 * MIB)?, rig.device.create_stream()?);
    drop(pool.allocate(MIB, &stream)?);
    // A second stream makes the pool put a fence behind that free.
    drop(pool.allocate(MIB, &rig.device.create_stream()?)?);
    rig.spy.set_capturing(stream.handle(), true);
    pool.drain()?;
    assert!(!rig.spy.take_calls().contains(&Call::Deallocate));
    rig.spy.set_capturing(stream.handle(), false);
    pool.drain()?;
    assert_eq!(pool.pool_size(), 0);
    Ok(())
}

#[test]
fn a_failure_of_the_upstream_changes_nothing() -> Result<()> {
    let rig = Rig::new(true);
    let (pool, stream) = (PoolResource::new(plain(&rig))?, rig.device.create_stream()?);
    for kind in [ErrorKind::OutOfMemory, ErrorKind::Other] {
        rig.spy.fail(kind, |_, call| matches!(call, Call::Allocate { .. }));
        assert_refused(pool.allocate(100, &stream), kind, "injected");
        assert_eq!(pool.pool_size(), 0);
    }
    // It settles for what it needs, when the upstream has no room for its usual step.
    rig.spy.fail(ErrorKind::OutOfMemory, |_, call| call == Call::Allocate { size: 2 * MIB });
    let _block = pool.allocate(100, &stream)?;
    assert_eq!(pool.pool_size(), 4096);
    Ok(())
}

/// The driver's call of one thread stands still until a second thread has found no room.
#[test]
fn a_request_waits_for_memory_that_is_on_its_way_in_or_out() -> Result<()> {
    for grows in [true, false] {
        let rig = Rig::new(true);
        let builder = PoolResource::builder(LimitAdaptor::new(plain(&rig), 2 * MIB));
        let pool = builder.initial_bytes(if grows { 0 } else { MIB }).max_bytes(MIB).build()?;
        let (first, second) = (rig.device.create_stream()?, rig.device.create_stream()?);
        let (other, (sender, askers)) = (Mutex::new(Some((pool.clone(), second))), channel());
        rig.spy.set_hook(move |call| {
            let is_it = matches!(call, Call::Allocate { .. } | Call::Deallocate);
            if let Some((pool, stream)) = is_it.then(|| other.lock().unwrap().take()).flatten() {
                let (watched, misses) = (pool.clone(), pool.stats().miss_count);
                let asker = std::thread::spawn(move || pool.allocate(100, &stream).map(drop));
                while watched.stats().miss_count == misses && !asker.is_finished() {
                    std::thread::yield_now();
                }
                sender.send(asker).unwrap();
            }
            Ok(())
        });
        if grows {
            pool.allocate(100, &first)?;
        } else {
            pool.drain()?;
        }
        askers.try_recv().expect("the driver was not called").join().unwrap()?;
        assert_eq!(pool.pool_size(), MIB);
    }
    Ok(())
}

#[test]
fn an_upstream_that_calls_back_into_the_pool_does_not_wait_for_itself() -> Result<()> {
    let rig = Rig::new(true);
    let (stream, (sender, answers)) = (rig.device.create_stream()?, channel());
    let slot = Arc::new(Mutex::new(None::<PoolResource<Spy>>));
    let (inner, inner_stream) = (Arc::clone(&slot), stream.clone());
    let upstream = CallbackAdaptor::new(LimitAdaptor::new(plain(&rig), 0), move |_| {
        if let Some(pool) = inner.lock().unwrap().take() {
            sender.send(pool.allocate(100, &inner_stream).map(drop)).unwrap();
        }
        false
    });
    let pool = PoolResource::builder(upstream).max_bytes(MIB).build()?;
    *slot.lock().unwrap() = Some(pool.clone());
    assert_refused(pool.allocate(100, &stream), ErrorKind::OutOfMemory, "limit of 0 B");
    assert_refused(answers.try_recv().unwrap(), ErrorKind::OutOfMemory, "cap of 1 MiB");
    Ok(())
}

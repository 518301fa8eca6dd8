//! The pool manager, and each device's current resource.

use std::collections::HashSet;
use std::sync::Barrier;

use pageloom::backends::HostBackend;
use pageloom::hal::{Device, MemoryKind};
use pageloom::resource::{
    LimitAdaptor, MemoryResource, PlainResource, PoolDescriptor, PoolManager, Resource,
};
use pageloom::{Allocator, ErrorKind, Result};
use pageloom_tests::{MIB, Rig};

use super::assert_refused;

const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

#[test]
fn each_context_device_and_kind_gets_a_default_on_first_use() -> Result<()> {
    let (rig, manager) = (Rig::with(HostBackend::builder().device_count(2)), PoolManager::new());
    let mut pools = HashSet::new();
    for device in [rig.device.clone(), Device::open(rig.spy.clone(), 1)?, Rig::new(true).device] {
        for kind in KINDS {
            let descriptor = PoolDescriptor::new(&device, kind);
            assert_eq!(manager.get(descriptor), None);
            let pool = manager.get_or_default(&device, kind)?;
            assert_eq!((pool.device(), pool.kind()), (&device, kind));
            assert_eq!(pool.id() == Allocator::shared(&device)?.id(), kind == MemoryKind::Device);
            assert_eq!(manager.get(descriptor), Some(pool.clone()));
            assert!(pools.insert(pool.id()));
        }
    }
    let (pinned, stream) = (manager.get_or_default(&rig.device, KINDS[1])?, rig.held_stream());
    let _blocks = [(); 10].map(|()| pinned.allocate(100, &stream).unwrap());
    assert_eq!(rig.spy.outstanding().plain, 1);
    Ok(())
}

#[test]
fn a_duplicate_is_refused_and_the_first_stays() -> Result<()> {
    let (rig, manager) = (Rig::new(true), PoolManager::new());
    let plain = |kind| Resource::new(PlainResource::new(&rig.device, kind));
    let added = plain(MemoryKind::Host);
    manager.add(added.clone())?;
    for first in [added, manager.get_or_default(&rig.device, MemoryKind::Shared)?] {
        let (kind, cause) = (first.kind(), format!("a pool of {} already", first.kind()));
        assert_refused(manager.add(plain(kind)), ErrorKind::InvalidArgument, &cause);
        assert_eq!(manager.get_or_default(&rig.device, kind)?, first);
    }
    Ok(())
}

#[test]
fn threads_that_race_agree_on_one_pool() {
    for kind in KINDS.repeat(10) {
        let (rig, manager, start) = (Rig::new(true), PoolManager::new(), Barrier::new(4));
        let race = |adds: bool| {
            let own = Resource::new(PlainResource::new(&rig.device, kind));
            start.wait();
            if adds && manager.add(own.clone()).is_ok() {
                return own;
            }
            manager.get_or_default(&rig.device, kind).unwrap()
        };
        let pools = std::thread::scope(|scope| {
            let threads = [false, true, false, true].map(|adds| scope.spawn(move || race(adds)));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(HashSet::from(pools).len(), 1);
    }
}

#[test]
fn each_device_has_a_current_resource() -> Result<()> {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let (default, stream) = (Resource::current(&rig.device)?, rig.held_stream());
    assert_eq!(default.id(), Allocator::shared(&rig.device)?.id());
    let limit = LimitAdaptor::new(default.clone(), MIB);
    let limited = Resource::new(limit.clone());
    assert_eq!(limited.make_current(), None);
    assert_ne!(Resource::current(&Device::open(rig.spy.clone(), 1)?)?, limited);

    let device = rig.device.clone();
    let elsewhere = std::thread::spawn(move || Resource::current(&device)).join().unwrap()?;
    let block = elsewhere.allocate(100, &stream)?;
    assert_eq!(default.make_current(), Some(limited.clone()));
    assert_eq!(limit.live_bytes(), 100);
    drop(block);
    assert_eq!(limit.live_bytes(), 0);

    limited.make_current();
    assert_eq!(Resource::reset_current(&rig.device), Some(limited));
    assert_eq!(Resource::current(&rig.device)?, default);
    Ok(())
}

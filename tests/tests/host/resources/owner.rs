//! From an address to its block.

use pageloom::backends::HostBackend;
use pageloom::hal::{Backend, Device, MemoryKind, Reservation};
use pageloom::resource::{
    LimitAdaptor, MemoryResource, PlainResource, PoolResource, Resource, ResourceId, WholeResource,
};
use pageloom::{Address, Allocation, Allocator, FixedPool, Result, owner_of};
use pageloom_tests::{MIB, Rig, Spy, scatter};

use super::{PAGE, free};

#[track_caller]
fn assert_owned(block: &Allocation<Spy>, pool: ResourceId) {
    for offset in (0..block.len()).step_by(MIB / 2).chain([block.len().max(1) - 1]) {
        let found = owner_of(block.address() + offset).map(|it| (it.pool, it.base, it.len));
        assert_eq!(found, Some((pool, block.address(), block.len())), "at {offset}");
    }
}

#[test]
fn it_names_the_pool_the_device_and_the_kind_of_every_block() -> Result<()> {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let device = Device::open(rig.spy.clone(), 1)?;
    let (allocator, stream) = (Allocator::new(&device)?, device.create_stream()?);
    let plain = |kind| PlainResource::new(&device, kind);
    for (resource, kind) in [
        (Resource::new(allocator.clone()), MemoryKind::Device),
        (Resource::new(FixedPool::new(&allocator)), MemoryKind::Device),
        (Resource::new(WholeResource::under(&allocator)), MemoryKind::Device),
        (Resource::new(plain(MemoryKind::Host)), MemoryKind::Host),
        (Resource::new(PoolResource::new(plain(MemoryKind::Shared))?), MemoryKind::Shared),
    ] {
        let blocks = [0, 1, 5000, 5 * MIB].map(|len| resource.allocate(len, &stream).unwrap());
        for block in &blocks {
            assert_owned(block, resource.id());
            let owner = owner_of(block.address()).unwrap();
            assert_eq!((owner.backend, owner.device, owner.kind), (rig.host.id(), 1, kind));
        }
    }
    let on_the_stack = Address(&raw const rig as u64);
    assert_eq!([Address(0), on_the_stack, Address(u64::MAX)].map(owner_of), [None; 3]);
    Ok(())
}

#[test]
fn an_alias_is_a_block_until_it_is_removed() -> Result<()> {
    let rig = Rig::new(true);
    let (whole, stream) = (WholeResource::under(&rig.allocator(8).build()?), rig.held_stream());
    let addresses = Reservation::new(&rig.device, 2 * PAGE)?;
    let block = whole.allocate_at(&addresses, 0, 1000, &stream)?;
    let alias = whole.add_alias(block, &addresses, PAGE, &stream)?;
    let bases = || [block + 999, alias + 999].map(|inside| owner_of(inside).map(|it| it.base));
    assert_eq!((bases(), owner_of(alias + 1000)), ([Some(block), Some(alias)], None));
    whole.remove_alias(alias, 1000, &stream)?;
    assert_eq!(bases(), [Some(block), None]);
    free(&whole, block, 1000, &stream)?;
    assert_eq!(bases(), [None; 2]);
    Ok(())
}

#[test]
fn a_block_on_moved_pages_is_found_only_where_it_is_now() -> Result<()> {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, first) = (rig.allocator(32).build()?, rig.device.create_stream()?);
        let kept = scatter(&allocator, &first, 8, 4 * MIB);
        let hole = Address(kept[0].address().0 - 1);
        // With aliasing the second stream takes over the view that the first has left.
        for stream in [&first, &rig.device.create_stream()?, &first] {
            let block = allocator.allocate(16 * MIB - 1, stream)?;
            assert!(allocator.stats().moved_page_count > 0);
            kept.iter().chain([&block]).for_each(|block| assert_owned(block, allocator.id()));
            assert_eq!([hole, block.address() + block.len()].map(owner_of), [None; 2]);
            let address = block.address();
            drop(block);
            assert_eq!(owner_of(address), None);
        }
    }
    Ok(())
}

#[test]
fn in_nested_pools_the_innermost_block_is_the_answer() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build()?, rig.device.create_stream()?);
    let outer = PoolResource::builder(allocator.clone()).initial_bytes(8 * MIB).build()?;
    let inner = PoolResource::new(LimitAdaptor::new(outer.clone(), 8 * MIB))?;
    let (block, beside) = (inner.allocate(100, &stream)?, outer.allocate(100, &stream)?);
    assert_owned(&block, inner.id());
    assert_owned(&beside, outer.id());

    let address = block.address();
    let pool = || owner_of(address).map(|owner| owner.pool);
    drop(block);
    assert_eq!(pool(), Some(outer.id()));
    inner.drain()?;
    assert_eq!(pool(), Some(allocator.id()));
    drop(beside);
    outer.drain()?;
    assert_ne!(pool(), Some(allocator.id()));
    Ok(())
}

#[test]
fn every_live_block_is_found_while_pages_change_hands() -> Result<()> {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let allocator = rig.allocator(160).build()?;
        let pool = PoolResource::new(allocator.clone())?;
        let resources = [Resource::new(allocator.clone()), Resource::new(pool)];
        let streams = [(); 3].map(|()| rig.device.create_stream().unwrap());
        let (mut live, mut state) = ([const { None }; 12], 1u64);
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        for step in 0..500 {
            let (slot, resource) = (below(live.len()), &resources[below(2)]);
            let len = below(6 * MIB) >> (6 * below(3));
            live[slot] = Some((resource.allocate(len, &streams[below(3)])?, resource.id()));
            if step % 50 == 49 {
                resource.drain()?;
            }
            live.iter().flatten().for_each(|(block, pool)| assert_owned(block, *pool));
        }
        assert!(allocator.stats().moved_page_count > 0);
    }
    Ok(())
}

//! One cap over moving, fixed, whole and plain memory.

use pageloom::resource::{PlainResource, PoolResource, Resource, WholeResource};
use pageloom::{Allocator, ErrorKind, FixedPool, Result};
use pageloom_tests::{MIB, Rig, Spy, assert_signed, sign};

use super::{assert_refused, host_waits};

fn kinds(allocator: &Allocator<Spy>) -> [Resource<Spy>; 4] {
    [
        Resource::new(allocator.clone()),
        Resource::new(WholeResource::under(allocator)),
        Resource::new(PlainResource::under(allocator)),
        Resource::new(FixedPool::new(allocator)),
    ]
}

#[test]
fn all_kinds_count_against_one_cap() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(20).build()?, rig.held_stream());
    let pool = Resource::new(PoolResource::new(PlainResource::under(&allocator))?);
    let all: Vec<_> = kinds(&allocator).into_iter().chain([pool]).collect();
    let _blocks: Vec<_> = all.iter().map(|one| one.allocate(4 * MIB, &stream).unwrap()).collect();
    for resource in &all {
        assert_refused(resource.allocate(1, &stream), ErrorKind::OutOfMemory, "cap of 20 MiB");
    }
    let stats = allocator.stats();
    assert_eq!([stats.live_bytes, stats.held_bytes, stats.peak_held_bytes], [20 * MIB; 3]);
    allocator.audit()
}

#[test]
fn what_one_kind_has_freed_makes_way_for_any_other_behind_its_work() -> Result<()> {
    // A fixed pool keeps what it has freed.
    for (giver, taker) in (0..3).flat_map(|giver| (0..4).map(move |taker| (giver, taker))) {
        let rig = Rig::new(true);
        let (allocator, first) = (rig.allocator(8).build()?, rig.held_stream());
        let (kinds, second) = (kinds(&allocator), rig.device.create_stream()?);
        let (block, work) = (kinds[giver].allocate(8 * MIB, &first)?, first.record()?);
        drop(block);
        sign(&mut kinds[taker].allocate(8 * MIB, &second)?, 1);
        assert!(work.has_passed()?, "from {giver} to {taker}");
        assert_eq!(allocator.stats().peak_held_bytes, 8 * MIB);
    }
    Ok(())
}

#[test]
fn a_free_that_is_ready_comes_before_a_wait_for_pages() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, running) = (rig.allocator(8).build()?, rig.device.create_stream()?);
    let ([moving, whole, plain, _], held) = (kinds(&allocator), rig.held_stream());
    drop((moving.allocate(4 * MIB, &held)?, whole.allocate(4 * MIB, &running)?));
    let _block = plain.allocate(4 * MIB, &running)?;
    assert_eq!((host_waits(&rig), allocator.stats().held_bytes), (0, 8 * MIB));
    Ok(())
}

#[test]
fn the_cap_can_be_lowered_and_raised() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(16).build()?, rig.held_stream());
    let [moving, whole, ..] = kinds(&allocator);
    let mut live = moving.allocate(4 * MIB, &stream)?;
    sign(&mut live, 1);
    drop((moving.allocate(4 * MIB, &stream)?, whole.allocate(4 * MIB, &stream)?));
    let figures = || (allocator.stats().cap_bytes, allocator.stats().held_bytes);

    allocator.set_cap_bytes(12 * MIB)?;
    assert_eq!(figures(), (12 * MIB, 12 * MIB));
    allocator.set_cap_bytes(2 * MIB)?;
    assert_eq!(figures(), (2 * MIB, 4 * MIB));
    for resource in [&moving, &whole] {
        assert_refused(resource.allocate(1, &stream), ErrorKind::OutOfMemory, "cap of 2 MiB");
    }
    assert_signed(&live, 1);

    allocator.set_cap_bytes(usize::MAX)?;
    let _large = moving.allocate(32 * MIB, &stream)?;
    assert_eq!(figures(), (rig.device.total_bytes(), 36 * MIB));
    allocator.audit()
}

#[test]
fn a_lowered_cap_holds_once_the_live_blocks_are_freed() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build()?, rig.held_stream());
    let fill =
        || std::iter::from_fn(|| allocator.allocate(4 * MIB, &stream).ok()).collect::<Vec<_>>();
    let before = fill();
    allocator.set_cap_bytes(16 * MIB)?;
    drop(before);
    assert_eq!(fill().len(), 4);
    rig.host.resume(stream.handle());
    assert_eq!((fill().len(), allocator.stats().held_bytes), (4, 16 * MIB));
    Ok(())
}

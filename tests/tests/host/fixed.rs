//! Fixed pools: what a captured graph needs of its memory.

use pageloom::resource::MemoryResource;
use pageloom::{ErrorKind, FixedPool};
use pageloom_tests::{Call, MIB, Outstanding, Rig, assert_signed, scatter, sign};

#[test]
fn freed_blocks_keep_their_pages_while_other_pages_move() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, stream) =
            (rig.allocator(64).build().unwrap(), rig.device.create_stream().unwrap());
        let pool = FixedPool::new(&allocator);
        let mut temporaries = [100, 5 * MIB].map(|len| pool.allocate(len, &stream).unwrap());
        temporaries.iter_mut().for_each(|block| sign(block, 1));
        let (addresses, mappings) =
            (temporaries.map(|block| block.address()), rig.spy.outstanding().mappings);

        for round in 0..100 {
            let _kept = scatter(&allocator, &stream, 8, (2 + round % 5) * MIB);
            sign(&mut allocator.allocate(24 * MIB, &stream).unwrap(), 2);
        }
        assert!(allocator.stats().moved_page_count > 0);
        allocator.trim().unwrap();
        assert_eq!(rig.spy.outstanding().mappings, mappings);
        let again = [100, 5 * MIB].map(|len| pool.allocate(len, &stream).unwrap());
        again.iter().for_each(|block| assert_signed(block, 1));
        assert_eq!(again.map(|block| block.address()), addresses);
        allocator.audit().unwrap();
    }
}

#[test]
fn pages_leave_a_dropped_pool_only_behind_all_work_of_the_device() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    let (pool, replays) = (FixedPool::new(&allocator), rig.held_stream());
    let output = pool.allocate(2 * MIB, &stream).unwrap();
    drop(pool.allocate(6 * MIB, &stream).unwrap());
    assert_eq!(allocator.allocate(MIB, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);

    let replay = replays.record().unwrap();
    drop(pool);
    let capture = allocator.announce_capture().unwrap();
    rig.spy.set_capturing(stream.handle(), true);
    assert_eq!(allocator.allocate(MIB, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
    rig.spy.set_capturing(stream.handle(), false);
    drop(capture);
    let block = allocator.allocate(6 * MIB, &stream).unwrap();
    stream.synchronize().unwrap();
    assert!(replay.has_passed().unwrap());
    drop(replay);

    let replay = replays.record().unwrap();
    drop(output);
    let _rest = allocator.allocate(2 * MIB, &stream).unwrap();
    stream.synchronize().unwrap();
    assert!(replay.has_passed().unwrap());
    drop((replay, replays));
    drop((block, _rest, allocator, stream));
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
}

#[test]
fn reclaimed_pages_serve_the_next_pool_and_none_is_released() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(256).build().unwrap(), rig.held_stream());
    let held = [(); 8].map(|()| {
        drop(FixedPool::new(&allocator).allocate(8 * MIB, &stream).unwrap());
        allocator.reclaim().unwrap();
        allocator.stats().held_bytes
    });
    assert_eq!(held, [8 * MIB; 8]);

    rig.spy.take_calls();
    allocator.reclaim().unwrap();
    assert!(!rig.spy.take_calls().contains(&Call::SynchronizeDevice));
}

#[test]
fn a_capturing_stream_allocates_and_reaches_the_cap_with_no_fence_and_no_wait() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    let pool = FixedPool::new(&allocator);
    rig.spy.set_capturing(stream.handle(), true);
    (1..=8).for_each(|size| drop(pool.allocate(size * MIB, &stream).unwrap()));
    let _live = pool.allocate(MIB, &stream).unwrap();
    assert_eq!(pool.allocate(8 * MIB, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
    let is_memory = |call: &Call| {
        matches!(call, Call::Reserve { .. } | Call::Create { .. } | Call::Map | Call::SetAccess)
    };
    assert!(
        rig.spy
            .take_calls()
            .iter()
            .skip_while(|call| !matches!(call, Call::Reserve { size } if *size > 1 << 30))
            .all(is_memory)
    );
    rig.spy.set_capturing(stream.handle(), false);
}

#[test]
fn a_pool_takes_no_page_that_earlier_work_may_use() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let (pool, address) =
        (FixedPool::new(&allocator), allocator.allocate(4 * MIB, &stream).unwrap().address());
    let early = pool.allocate(4 * MIB, &stream).unwrap();
    assert_ne!(early.address(), address);
    rig.host.resume(stream.handle());
    assert_eq!(pool.allocate(4 * MIB, &stream).unwrap().address(), address);
}

#[test]
fn a_block_that_is_freed_into_a_pool_stays_until_the_pool_is_gone() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(8).build().unwrap(), rig.device.create_stream().unwrap());
    let (pool, input) =
        (FixedPool::new(&allocator), allocator.allocate_raw(8 * MIB, 512, &stream).unwrap());
    // SAFETY: the block is ours, and has no work.
    assert_eq!(unsafe { pool.free_raw(input) }.unwrap(), 8 * MIB);
    assert_eq!((allocator.stats().live_bytes, allocator.stats().deferred_bytes), (0, 8 * MIB));
    assert_eq!(allocator.allocate(MIB, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(pool);
    assert_eq!(allocator.allocate(8 * MIB, &stream).unwrap().address(), input);
}

#[test]
fn a_fixed_pools_block_stays_for_its_keeper_after_its_own_pool_is_gone() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).build().unwrap(), rig.held_stream());
    let (keeper, owner) = (FixedPool::new(&allocator), FixedPool::new(&allocator));
    let kept = owner.allocate_raw(8 * MIB, 512, &stream).unwrap();
    // SAFETY: the block is ours, and has no work.
    unsafe { keeper.free_raw(kept) }.unwrap();
    assert_ne!(owner.allocate(8 * MIB, &stream).unwrap().address(), kept);
    let held_without = |pool| {
        drop::<FixedPool<_>>(pool);
        allocator.trim().map(|_| allocator.stats().held_bytes).unwrap()
    };
    assert_eq!([owner, keeper].map(held_without), [8 * MIB, 0]);
}

#[test]
fn a_free_into_a_pool_keeps_no_other_page_from_other_streams() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).build().unwrap();
    let [first, second] = [(); 2].map(|()| rig.device.create_stream().unwrap());
    let blocks = [48 * MIB, 512].map(|len| allocator.allocate_raw(len, 512, &first).unwrap());
    let _missed = allocator.allocate(512, &second).unwrap();
    let keeper = FixedPool::new(&allocator);
    // SAFETY: the blocks are ours, and have no work.
    unsafe { FixedPool::new(&allocator).free_raw(blocks[0]).and(keeper.free_raw(blocks[1])) }
        .unwrap();
    assert_eq!(allocator.allocate(48 * MIB, &second).unwrap().address(), blocks[0]);
}

#[test]
fn a_wait_between_captures_lets_the_next_pool_have_the_last_ones_pages() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(8).build().unwrap(), rig.held_stream());
    for _ in 0..3 {
        let (pool, capture) = (FixedPool::new(&allocator), allocator.announce_capture().unwrap());
        drop(pool.allocate(8 * MIB, &stream).unwrap());
        drop((capture, pool));
        allocator.synchronize().unwrap();
    }
    assert_eq!(allocator.stats().created_bytes, 8 * MIB as u64);
}

#[test]
fn captures_of_growing_size_hold_little_more_than_the_largest_and_keep_their_addresses() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(4096).build().unwrap(), rig.held_stream());
    let (pool, mut graphs) = (FixedPool::new(&allocator), Vec::new());
    for batch in 1..=20 {
        let scratch = pool.allocate(batch * 8 * MIB, &stream).unwrap();
        graphs.push((scratch.address(), scratch.len(), pool.allocate(MIB / 2, &stream).unwrap()));
    }
    let mappings = rig.spy.outstanding().mappings;
    assert!(allocator.stats().held_bytes <= 200 * MIB, "{:?}", allocator.stats());
    allocator.trim().unwrap();
    assert_eq!(rig.spy.outstanding().mappings, mappings);

    // The largest scratch block lay in a view, and a restored state has it there again.
    let (address, len, _) = graphs[19];
    pool.allocate_raw_at(address, len, &stream).unwrap();
    assert!(pool.allocate_raw_at(graphs[18].0, graphs[18].1, &stream).is_err());
    allocator.audit().unwrap();
    // SAFETY: the block is ours, and has no work.
    assert_eq!(unsafe { allocator.free_raw(address) }.unwrap(), len);
    drop((graphs, pool));
    allocator.trim().unwrap();
    assert_eq!(rig.spy.outstanding().mappings.len(), 0);
}

#[test]
fn an_earlier_state_can_be_restored() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(8).build().unwrap(), rig.device.create_stream().unwrap());
    let pool = FixedPool::new(&allocator);
    let blocks = [1000, 3 * MIB, 1].map(|len| (pool.allocate_raw(len, 512, &stream).unwrap(), len));
    let live = || {
        let extents = allocator.layout().unwrap().into_iter();
        extents
            .filter(|extent| extent.pool == pool.id())
            .flat_map(|extent| extent.blocks)
            .collect::<Vec<_>>()
    };
    let before = live();
    assert_eq!(before.len(), 3);
    let free_all = || {
        for (address, len) in blocks {
            // SAFETY: the blocks are ours, and have no work.
            assert_eq!(unsafe { allocator.free_raw(address) }.unwrap(), len);
        }
    };
    free_all();
    assert_eq!(live(), []);
    blocks
        .iter()
        .rev()
        .for_each(|&(address, len)| pool.allocate_raw_at(address, len, &stream).unwrap());
    assert_eq!(live(), before);
    let taken = pool.allocate_raw_at(blocks[1].0 + 512, 512, &stream).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::InvalidArgument);
    allocator.audit().unwrap();
    free_all();
}

//! Tags that sleep and wake.

use pageloom::backends::HostBackend;
use pageloom::hal::{Backend, Device, Rows, Stream, StreamHandle};
use pageloom::resource::MemoryResource;
use pageloom::{Allocation, Allocator, Contents, ErrorKind, FixedPool, Tag};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, assert_signed, scatter, sign, sleep};

fn signed(tag: &Tag<Spy>, rig: &Rig, lens: &[usize]) -> Vec<Allocation<Spy>> {
    let stream = rig.held_stream();
    let mut blocks: Vec<_> = lens.iter().map(|&len| tag.allocate(len, &stream).unwrap()).collect();
    (0..).zip(&mut blocks).for_each(|(number, block)| sign(block, number));
    blocks
}

#[test]
fn the_driver_gets_every_byte_back_after_the_queued_work() {
    let rig = Rig::new(true);
    let (allocator, stream) = (Allocator::new(&rig.device).unwrap(), rig.held_stream());
    let (tag, free) = (Tag::new(&allocator), || rig.host.free_bytes(0).unwrap());
    let before = free();
    let block = tag.allocate(256 * MIB, &stream).unwrap();
    // SAFETY: the block is live, and the bytes are static.
    unsafe { stream.copy_to_device(Rows::one(block.address() + 255 * MIB, 4), b"late".as_ptr()) }
        .unwrap();

    sleep(&tag, Contents::Save).unwrap();
    assert_eq!((free(), rig.spy.outstanding().mappings.len()), (before, 0));
    assert!(block.read_to_vec(0..1).unwrap_err().to_string().contains("asleep"));
    assert!(tag.allocate(1, &stream).unwrap_err().to_string().contains("asleep"));
    tag.wake().unwrap();
    assert_eq!(block.read_to_vec(255 * MIB..255 * MIB + 4).unwrap(), b"late");

    assert_eq!(rig.spy.outstanding().plain, 2, "both pieces of the saved copy are kept");
    tag.drain().unwrap();
    assert_eq!(rig.spy.outstanding().plain, 0);
}

#[test]
fn a_saved_copy_goes_at_a_sleep_that_drops_it_and_when_its_tag_is_empty() {
    let rig = Rig::new(true);
    let (tag, pinned) =
        (Tag::new(&Allocator::new(&rig.device).unwrap()), || rig.spy.outstanding().plain);
    let blocks = signed(&tag, &rig, &[4 * MIB]);
    for (contents, count) in [(Contents::Save, 1), (Contents::Drop, 0), (Contents::Save, 1)] {
        tag.wake().and_then(|()| sleep(&tag, contents)).unwrap();
        assert_eq!(pinned(), count);
    }
    tag.drain().unwrap();
    assert_eq!(pinned(), 1, "a sleeping block needs its copy");
    drop(blocks);
    tag.drain().unwrap();
    assert_eq!(pinned(), 0);
}

/// Its blocks cross the borders between the pieces of the saved copy, and between the batches of a wake.
#[test]
fn a_large_tag_keeps_every_byte_whichever_call_fails() {
    // With this lag, a copy runs only when it is waited for.
    let (rig, lens) = (
        Rig::with(HostBackend::builder().lag(1 << 40)),
        [100 * MIB + 512, 3 * MIB, 70 * MIB, 90 * MIB + 4096, 512],
    );
    let tag = Tag::new(&Allocator::new(&rig.device).unwrap());
    let mut blocks = signed(&tag, &rig, &lens);
    let places = |len: usize| (0..len - 8).step_by(MIB).chain([len - 8]);
    let word = |number: usize, offset: usize| (number << 40 | offset).to_le_bytes();
    for (number, block) in blocks.iter_mut().enumerate() {
        for offset in places(block.len()) {
            block.write(offset, &word(number, offset)).unwrap();
        }
    }
    let kinds: [fn(Call) -> bool; 3] = [
        |call| call == Call::WaitOnHost,
        |call| matches!(call, Call::Unmap { .. }),
        |call| matches!(call, Call::Create { .. }),
    ];
    for (is_wanted, skip) in kinds.into_iter().zip([1, 9, 14]) {
        let count = std::sync::atomic::AtomicUsize::new(skip);
        rig.spy.set_hook(move |call| {
            match is_wanted(call) && count.fetch_sub(1, std::sync::atomic::Ordering::Relaxed) == 0 {
                true => Err(Spy::injected(pageloom::ErrorKind::Other)),
                false => Ok(()),
            }
        });
        sleep(&tag, Contents::Save).or_else(|_| sleep(&tag, Contents::Save)).unwrap();
        assert_eq!(rig.spy.outstanding().mappings.len(), 0);
        tag.wake().or_else(|_| tag.wake()).unwrap();
        for (number, block) in blocks.iter().enumerate() {
            assert!(places(block.len()).all(
                |offset| block.read_to_vec(offset..offset + 8).unwrap() == word(number, offset)
            ));
        }
    }
}

#[test]
fn sleep_sleep_free_wake_wake() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let allocator = rig.allocator(64).build().unwrap();
        let tag = Tag::new(&allocator);
        let mut blocks = signed(&tag, &rig, &[4 * MIB, 20 * MIB, 6 * MIB]);
        sleep(&tag, Contents::Save).unwrap();
        sleep(&tag, Contents::Drop).unwrap();
        let freed = blocks.remove(1).address();
        tag.wake().unwrap();
        tag.wake().unwrap();

        [0, 2].into_iter().zip(&blocks).for_each(|(number, block)| assert_signed(block, number));
        assert_eq!((allocator.stats().held_bytes, pageloom::owner_of(freed)), (10 * MIB, None));
        allocator.audit().unwrap();
        drop((blocks, tag, allocator));
        assert_eq!(rig.spy.outstanding(), Outstanding::default());
    }
}

#[test]
fn tags_share_no_page_and_wake_one_by_one() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).build().unwrap();
    let tags = [Tag::new(&allocator), Tag::new(&allocator)];
    let blocks = tags.each_ref().map(|tag| signed(tag, &rig, &[100, 3 * MIB]));
    for (asleep, awake) in [(0, 1), (1, 0)] {
        sleep(&tags[asleep], Contents::Save).unwrap();
        tags[awake].wake().unwrap();
        assert_eq!((allocator.stats().held_bytes, tags[asleep].is_asleep()), (6 * MIB, true));
        (0..).zip(&blocks[awake]).for_each(|(number, block)| assert_signed(block, number));
    }
}

#[test]
fn spare_mappings_go_with_the_pages() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(16).build().unwrap(), rig.device.create_stream().unwrap());
    let kept = scatter(&allocator, &stream, 4, 4 * MIB);
    drop((allocator.allocate(8 * MIB, &stream).unwrap(), kept));
    assert_eq!(allocator.stats().spare_mapping_count, 4);

    let tag = Tag::new(&allocator);
    let _block = tag.allocate(16 * MIB, &stream).unwrap();
    sleep(&tag, Contents::Drop).unwrap();
    assert_eq!((rig.spy.outstanding().mappings.len(), rig.spy.outstanding().memories), (0, 0));
}

#[test]
fn a_failure_at_each_call_of_a_wake_leaves_the_tag_wholly_asleep() {
    for (aliasing, kind) in [(true, ErrorKind::Other), (false, ErrorKind::OutOfMemory)] {
        let rig = Rig::new(aliasing);
        let allocator = rig.allocator(64).build().unwrap();
        let tag = Tag::new(&allocator);
        let blocks = signed(&tag, &rig, &[100, 7 * MIB]);
        sleep(&tag, Contents::Save).unwrap();
        let asleep = rig.spy.outstanding();
        let mut failures = 0;
        while tag.is_asleep() {
            assert_eq!((rig.spy.outstanding().memories, allocator.stats().held_bytes), (0, 0));
            assert_eq!(rig.spy.outstanding().mappings, asleep.mappings);
            rig.spy.fail_from(kind, failures);
            failures += usize::from(tag.wake().is_err());
            rig.spy.clear_hook();
            allocator.audit().unwrap();
        }
        assert!(failures >= 15, "{failures}");
        (0..).zip(&blocks).for_each(|(number, block)| assert_signed(block, number));
    }
}

#[test]
fn a_tag_that_is_dropped_asleep_gives_its_addresses_back() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).build().unwrap();
    let tag = Tag::new(&allocator);
    let blocks = signed(&tag, &rig, &[100, 7 * MIB]);
    sleep(&tag, Contents::Save).unwrap();
    drop((tag, blocks));
    allocator.trim().unwrap();
    assert_eq!((allocator.stats().reserved_bytes, rig.spy.outstanding().plain), (0, 0));
}

#[test]
fn a_refusal_gives_its_reason() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).build().unwrap();
    let refusal = |tag: &Tag<Spy>| sleep(tag, Contents::Save).unwrap_err().to_string();
    let tag = Tag::new(&allocator);
    let blocks = signed(&tag, &rig, &[MIB]);
    let registration = tag.keep_awake("a network card has it").unwrap();
    assert!(refusal(&tag).contains("a network card has it"));
    drop(registration);
    let capture = allocator.announce_capture().unwrap();
    assert!(refusal(&tag).contains("being captured"));
    drop(capture);
    assert_signed(&blocks[0], 0);
    sleep(&tag, Contents::Save).unwrap();

    let host = HostBackend::builder().virtual_memory(false).build().unwrap();
    let plain = Allocator::new(&Device::open_plain(host, 0).unwrap()).unwrap();
    let error = sleep(&Tag::new(&plain), Contents::Drop).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("virtual_memory"));
}

#[test]
fn a_free_during_a_capture_that_has_ended_holds_nothing_up() {
    for is_announced in [true, false] {
        let rig = Rig::new(true);
        let (allocator, handle) = (rig.allocator(64).build().unwrap(), StreamHandle(77));
        let tag = Tag::new(&allocator);
        // SAFETY: any handle is a stream of the host backend.
        let stream = unsafe { Stream::from_raw(&rig.device, handle) }.unwrap();
        let block = allocator.allocate(4 * MIB, &stream).unwrap();
        let capture = is_announced.then(|| allocator.announce_capture().unwrap());
        rig.spy.set_capturing(handle, true);
        assert!(allocator.synchronize().unwrap_err().to_string().contains("being captured"));
        drop(block);
        rig.spy.set_capturing(handle, false);
        drop(capture);

        sleep(&tag, Contents::Save).and_then(|()| tag.wake()).unwrap();
        assert_eq!(allocator.trim().unwrap(), 4 * MIB);
    }
}

#[test]
fn a_fixed_pool_sleeps_with_its_tag_and_wakes_with_its_idle_pages() -> pageloom::Result<()> {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, stream) = (rig.allocator(64).build()?, rig.device.create_stream()?);
        let tag = Tag::new(&allocator);
        let (pool, other) = (FixedPool::under(&tag), FixedPool::new(&allocator));
        let _awake = other.allocate(2 * MIB, &stream)?;
        // The gaps would serve the last block through a view, which a sleep could not restore.
        let mut blocks: Vec<_> = (0..6).map(|_| pool.allocate(4 * MIB, &stream).unwrap()).collect();
        (0..).zip(&mut blocks).for_each(|(number, block)| sign(block, number));
        let (temporary, its_bytes) = (blocks[1].address(), blocks[1].read_to_vec(0..64)?);
        let mut kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        kept.push(pool.allocate(12 * MIB, &stream)?);
        sign(&mut kept[3], 6);
        let held = allocator.stats().held_bytes;
        assert_eq!(tag.page_bytes(), held - 2 * MIB);

        sleep(&tag, Contents::Save)?;
        allocator.trim()?;
        assert_eq!(allocator.stats().held_bytes, 2 * MIB);
        assert!(pool.allocate(1, &stream).unwrap_err().to_string().contains("asleep"));
        tag.wake()?;
        assert_eq!(allocator.stats().held_bytes, held);
        (0..).step_by(2).zip(&kept).for_each(|(number, block)| assert_signed(block, number));
        // SAFETY: the pool keeps the pages of its freed blocks mapped.
        assert_eq!(unsafe { stream.read_to_vec(temporary, 64) }?, its_bytes);
        allocator.audit()?;

        sleep(&tag, Contents::Drop)?;
        drop((kept, pool));
        tag.wake()?;
        assert_eq!((tag.page_bytes(), allocator.stats().held_bytes), (0, 2 * MIB));
    }
    Ok(())
}

#[test]
fn discarded_blocks_take_no_host_memory() -> pageloom::Result<()> {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).build()?;
    let tag = Tag::new(&allocator);
    let blocks = signed(&tag, &rig, &[5 * MIB, 3 * MIB]);
    let [first, second] = [blocks[0].address(), blocks[1].address()];
    // SAFETY: nothing uses the blocks until the wake.
    unsafe { tag.sleep_discarding(Contents::Save, &[first, second + 512]) }?;
    tag.wake()?;
    assert_eq!(blocks[0].read_to_vec(0..64)?, [0; 64]);
    assert_signed(&blocks[1], 1);

    tag.drain()?;
    // SAFETY: as above.
    unsafe { tag.sleep_discarding(Contents::Save, &[first, second]) }?;
    assert_eq!(rig.spy.outstanding().plain, 0);
    Ok(())
}

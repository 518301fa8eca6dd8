use pageloom::hal::Location;
use pageloom::{Allocator, Device, ErrorKind, Result, Stats, Tag};
use pageloom_tests::{MIB, assert_signed, bring_home, move_to, scatter, sign};

crate::tests![
    a_hit_makes_no_driver_call,
    blocks_are_aligned_and_distinct,
    scattered_pages_serve_one_block,
    a_repeated_move_is_free_with_aliasing,
    pages_pass_between_streams_with_no_driver_call,
    small_and_large_requests_share_the_cap,
    out_of_memory_changes_nothing_and_says_why,
    trim_gives_idle_pages_back,
    a_block_outlives_its_allocator,
    threads_share_an_allocator,
    spilled_blocks_come_home_and_a_tag_moves,
];

fn capped(device: &Device, mib: usize) -> Result<Allocator> {
    Allocator::builder(device).cap_bytes(mib * MIB).build()
}

fn a_hit_makes_no_driver_call(device: &Device) -> Result<()> {
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    let round = || {
        let blocks =
            [100, MIB, 3 * MIB, 40 * MIB].map(|len| allocator.allocate(len, &stream).unwrap());
        blocks.each_ref().map(|block| block.address())
    };
    round();
    let (addresses, calls, misses) = (round(), device.driver_calls(), allocator.stats().miss_count);
    assert_eq!(
        (round(), device.driver_calls(), allocator.stats().miss_count),
        (addresses, calls, misses)
    );
    Ok(())
}

fn blocks_are_aligned_and_distinct(device: &Device) -> Result<()> {
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    let mut blocks = Vec::new();
    for len in [0, 1, 513, 3 * MIB + 1] {
        for alignment in [1, 512, 4096, 2 * MIB, 16 * MIB] {
            let block = allocator.allocate_aligned(len, alignment, &stream)?;
            assert_eq!((block.address().0 % alignment.max(512) as u64, block.len()), (0, len));
            blocks.push(block);
        }
    }
    blocks.sort_by_key(|block| block.address());
    assert!(
        blocks.windows(2).all(|pair| pair[0].address() + pair[0].len().max(1) <= pair[1].address())
    );
    for alignment in [0, 3, 1 << 31] {
        assert_eq!(
            allocator.allocate_aligned(1, alignment, &stream).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
    allocator.audit()
}

fn scattered_pages_serve_one_block(device: &Device) -> Result<()> {
    let (allocator, stream) = (capped(device, 64)?, device.create_stream()?);
    let mut kept = scatter(&allocator, &stream, 8, 8 * MIB);
    (0..).zip(&mut kept).for_each(|(tag, block)| sign(block, tag));

    let mut whole = allocator.allocate(32 * MIB, &stream)?;
    sign(&mut whole, 9);
    (0..).zip(&kept).for_each(|(tag, block)| assert_signed(block, tag));
    assert_signed(&whole, 9);
    let stats = allocator.stats();
    assert_eq!((stats.live_bytes, stats.peak_held_bytes), (64 * MIB, 64 * MIB));
    assert!(stats.moved_page_count > 0);
    allocator.audit()
}

fn a_repeated_move_is_free_with_aliasing(device: &Device) -> Result<()> {
    let (allocator, stream) = (capped(device, 64)?, device.create_stream()?);
    let round = || {
        let _kept = scatter(&allocator, &stream, 8, 8 * MIB);
        drop(allocator.allocate(32 * MIB, &stream).unwrap());
        device.driver_calls()
    };
    let (first, second) = (round(), round());
    let aliasing = device.capabilities().aliasing;
    assert_eq!(allocator.stats().spare_mapping_count > 0, aliasing);
    assert!(first == second || !aliasing, "the second round made {} calls", second - first);
    Ok(())
}

fn pages_pass_between_streams_with_no_driver_call(device: &Device) -> Result<()> {
    let (allocator, streams) =
        (capped(device, 64)?, [device.create_stream()?, device.create_stream()?]);
    drop(allocator.allocate(64 * MIB, &streams[0])?);
    let calls = device.driver_calls();
    for (tag, stream) in (0..).zip(streams.iter().cycle().take(5)) {
        let mut block = allocator.allocate(64 * MIB, stream)?;
        sign(&mut block, tag);
        assert_signed(&block, tag);
    }
    assert_eq!((device.driver_calls(), allocator.stats().peak_live_bytes), (calls, 64 * MIB));
    Ok(())
}

fn small_and_large_requests_share_the_cap(device: &Device) -> Result<()> {
    let (allocator, stream) = (capped(device, 128)?, device.create_stream()?);
    for len in [128 * MIB, MIB / 2, 32 * MIB, MIB, 128 * MIB] {
        let blocks: Result<Vec<_>> =
            (0..128 * MIB / len).map(|_| allocator.allocate(len, &stream)).collect();
        assert_eq!(allocator.stats().live_bytes, 128 * MIB, "{:?}", blocks.as_ref().err());
    }
    allocator.audit()
}

fn out_of_memory_changes_nothing_and_says_why(device: &Device) -> Result<()> {
    let (allocator, stream) = (capped(device, 64)?, device.create_stream()?);
    let _kept = scatter(&allocator, &stream, 6, 8 * MIB);
    let (before, calls) = (allocator.stats(), device.driver_calls());
    for len in [41 * MIB, 65 * MIB, usize::MAX] {
        let error = allocator.allocate(len, &stream).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        for part in [
            "24 MiB is live",
            "48 MiB is held under a cap of 64 MiB",
            "waits on a fence",
            "The device has",
        ] {
            assert!(error.to_string().contains(part), "{error}");
        }
    }
    let figures = |stats: Stats| {
        (stats.live_bytes, stats.peak_live_bytes, stats.held_bytes, stats.peak_held_bytes)
    };
    assert_eq!((figures(allocator.stats()), device.driver_calls()), (figures(before), calls));
    assert_eq!(allocator.allocate(40 * MIB, &stream)?.len(), 40 * MIB);
    Ok(())
}

fn trim_gives_idle_pages_back(device: &Device) -> Result<()> {
    let (allocator, stream) = (capped(device, 64)?, device.create_stream()?);
    let mut kept = scatter(&allocator, &stream, 8, 8 * MIB);
    drop(allocator.allocate(32 * MIB, &stream)?);
    sign(&mut kept[0], 1);
    let free_before = device.free_bytes()?;

    assert_eq!(allocator.trim()?, 32 * MIB);
    assert_signed(&kept[0], 1);
    assert_eq!(
        (allocator.stats().held_bytes, allocator.stats().spare_mapping_count),
        (32 * MIB, 0)
    );
    assert!(device.free_bytes()? >= free_before.map(|free| free + 32 * MIB));

    drop(kept);
    assert_eq!(allocator.trim()?, 32 * MIB);
    allocator.reset_peaks();
    let stats = allocator.stats();
    assert_eq!(
        (stats.peak_held_bytes, stats.peak_live_bytes, stats.page_count, stats.reserved_bytes),
        (0, 0, 0, 0)
    );
    Ok(())
}

fn a_block_outlives_its_allocator(device: &Device) -> Result<()> {
    let mut block = Allocator::new(device)?.allocate(5 * MIB, &device.create_stream()?)?;
    sign(&mut block, 1);
    assert_signed(&block, 1);
    assert_eq!(block.write(5 * MIB, b"a").unwrap_err().kind(), ErrorKind::InvalidArgument);
    Ok(())
}

fn threads_share_an_allocator(device: &Device) -> Result<()> {
    let (allocator, shared) = (capped(device, 256)?, device.create_stream()?);
    let work = |thread: u64| {
        let own = device.create_stream().unwrap();
        let mut live = std::collections::VecDeque::new();
        for step in 0..150 {
            let (tag, stream) = (thread << 16 | step, if step % 3 == 0 { &shared } else { &own });
            let len = 8 + (tag.wrapping_mul(0x9e37_79b9) % (1 << (12 + step % 12))) as usize;
            let mut block = allocator.allocate(len, stream).unwrap();
            sign(&mut block, tag);
            live.push_back((block, tag));
            if let Some((block, tag)) = (live.len() > 4).then(|| live.pop_front()).flatten() {
                assert_signed(&block, tag);
            }
            if step % 50 == thread {
                allocator.trim().unwrap();
            }
        }
        live
    };
    let left = std::thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|thread| scope.spawn(move || work(thread)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(allocator.stats().live_block_count, 16);
    left.into_iter().flatten().for_each(|(block, tag)| assert_signed(&block, tag));
    assert_eq!(allocator.stats().live_bytes, 0);
    allocator.audit()
}

fn spilled_blocks_come_home_and_a_tag_moves(device: &Device) -> Result<()> {
    let built =
        Allocator::builder(device).configure("cap=64MiB,spill=64MiB")?.spill_quietly().build();
    if !device.capabilities().host_pages || device.is_integrated() {
        assert_eq!(built.unwrap_err().kind(), ErrorKind::Unsupported);
        return Ok(());
    }
    let (allocator, stream) = (built?, device.create_stream()?);
    let (tag, batch) = (Tag::on_host(&allocator)?, allocator.allocate(56 * MIB, &stream)?);
    let mut blocks = [allocator.allocate(20 * MIB, &stream)?, tag.allocate(9 * MIB, &stream)?];
    (0..).zip(&mut blocks).for_each(|(number, block)| sign(block, number));
    let on_host = || {
        (0..).zip(&blocks).for_each(|(number, block)| assert_signed(block, number));
        allocator.stats().live_host_bytes / MIB
    };
    assert_eq!(on_host(), 12 + 9);
    drop(batch);
    assert_eq!((bring_home(&allocator)?, on_host()), (0, 9));
    move_to(&tag, Location::Device)?;
    assert_eq!(on_host(), 0);
    move_to(&tag, Location::Host)?;
    assert_eq!(on_host(), 9);
    Ok(())
}

//! Blocks on host pages: those that spill, and those of host tags.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pageloom::backends::HostBackend;
use pageloom::hal::{Access, Location, PhysicalMemory};
use pageloom::resource::{MemoryResource, PoolResource, Resource, WholeResource};
use pageloom::share::{ShareableResource, export_in_place};
use pageloom::{Allocator, Contents, ErrorKind, FixedPool, GrowableBuffer, Tag, without_spill};
use pageloom_tests::{
    Call, MIB, Outstanding, Rig, Spy, assert_signed, bring_home, eventually, move_to, scatter,
    sign, sleep,
};

fn spilling(rig: &Rig, cap_mib: usize, spill_mib: usize) -> Allocator<Spy> {
    rig.allocator(cap_mib)
        .headroom_bytes(0)
        .spill_bytes(spill_mib * MIB)
        .spill_quietly()
        .build()
        .unwrap()
}

fn creates(rig: &Rig) -> usize {
    rig.spy.take_calls().iter().filter(|call| matches!(call, Call::Create { .. })).count()
}

#[test]
fn only_what_no_idle_page_and_no_wait_can_hold_spills() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, busy, own) = (spilling(&rig, 40, 64), rig.held_stream(), rig.held_stream());
        let _kept = scatter(&allocator, &busy, 8, 4 * MIB);
        let mut block = allocator.allocate(31 * MIB, &own).unwrap();
        sign(&mut block, 1);
        assert_signed(&block, 1);
        let stats = allocator.stats();
        assert_eq!((stats.held_bytes, stats.held_host_bytes), (40 * MIB, 8 * MIB));
        assert_eq!(
            (stats.spilled_bytes, stats.spill_count, stats.live_bytes),
            (7 * MIB, 1, 47 * MIB)
        );
        drop(block);
        let stats = allocator.stats();
        assert_eq!((stats.spilled_bytes, stats.peak_spilled_bytes), (0, 7 * MIB));
        allocator.reset_peaks();
        assert_eq!(allocator.stats().peak_spilled_bytes, 0);
    }
}

#[test]
fn a_full_device_spills_as_a_cap_does() {
    let rig = Rig::with(HostBackend::builder().device_bytes(32 * MIB));
    let _other_process = PhysicalMemory::new(&rig.device, 8 * MIB).unwrap();
    let (allocator, stream) = (spilling(&rig, 32, 64), rig.held_stream());
    let _block = allocator.allocate(30 * MIB, &stream).unwrap();
    assert_eq!(allocator.stats().spilled_bytes, 6 * MIB);
}

#[test]
fn a_device_that_has_less_than_the_cap_or_than_it_reports_still_gives_what_it_has() {
    for reports_too_much in [false, true] {
        let rig = Rig::with(HostBackend::builder().device_bytes(32 * MIB));
        let (device, _context) = (rig.device.clone(), PhysicalMemory::new(&rig.device, 2 * MIB));
        let (allocator, stream) = (spilling(&rig, 32, 20), rig.held_stream());
        let _live = allocator.allocate(8 * MIB, &stream).unwrap();
        let has_refused = AtomicBool::new(!reports_too_much);
        rig.spy.fail(ErrorKind::OutOfMemory, move |_, call| {
            let is_the_last = device.free_bytes().unwrap() == Some(2 * MIB);
            is_the_last && matches!(call, Call::Create { .. }) && !has_refused.swap(true, Relaxed)
        });
        let _block = allocator.allocate(26 * MIB, &stream).unwrap();
        assert!((4 * MIB..=6 * MIB).contains(&allocator.stats().spilled_bytes));
        rig.spy.clear_hook();
    }
}

#[test]
fn a_freed_spilled_block_serves_its_stream_again_with_no_wait() {
    let rig = Rig::new(true);
    let builder = rig.allocator(8).spill_bytes(8 * MIB).spill_quietly().waits(false);
    let (allocator, stream) = (builder.build().unwrap(), rig.held_stream());
    let [first, second] = [0; 2].map(|_| allocator.allocate(16 * MIB, &stream).unwrap().address());
    assert_eq!(first, second);
}

#[test]
fn the_idle_host_pages_of_a_sleeping_tag_serve_others() {
    for is_freed_before in [true, false] {
        let rig = Rig::new(true);
        let (allocator, stream) = (spilling(&rig, 8, 8), rig.held_stream());
        let tag = Tag::new(&allocator);
        let block = Some(tag.allocate(16 * MIB, &stream).unwrap()).filter(|_| !is_freed_before);
        sleep(&tag, Contents::Drop).unwrap();
        drop(block);
        allocator.allocate(16 * MIB, &stream).unwrap();
    }
}

#[test]
fn a_host_that_is_short_gets_the_idle_pages_of_host_tags() {
    let rig = Rig::with(HostBackend::builder().host_bytes(32 * MIB));
    let (allocator, streams) = (spilling(&rig, 20, 20), [rig.held_stream(), rig.held_stream()]);
    let (on_host, other) = (Tag::on_host(&allocator).unwrap(), Tag::new(&allocator));
    streams.iter().for_each(|stream| drop(on_host.allocate(20 * MIB, stream).unwrap()));
    let block = other.allocate(20 * MIB, &streams[0]).unwrap();
    move_to(&other, Location::Host).unwrap();
    drop(block);
    allocator.allocate(40 * MIB, &streams[1]).unwrap();
}

#[test]
fn small_blocks_share_host_pages() {
    let rig = Rig::new(true);
    let (allocator, stream) = (spilling(&rig, 4, 2), rig.held_stream());
    let _full = allocator.allocate(4 * MIB, &stream).unwrap();
    let blocks: Vec<_> = (0..512).map(|_| allocator.allocate(4096, &stream).unwrap()).collect();
    assert_eq!(allocator.stats().spilled_bytes, blocks.len() * 4096);
}

#[test]
fn past_the_setting_or_the_hosts_memory_it_is_out_of_memory_and_nothing_changes() {
    for (host_mib, cause) in [(64, "under spill=16 MiB"), (8, "the host can spare 2 MiB")] {
        let rig = Rig::with(HostBackend::builder().host_bytes(host_mib * MIB));
        let (allocator, stream) = (spilling(&rig, 16, 16), rig.held_stream());
        let _block = allocator.allocate(22 * MIB, &stream).unwrap();
        let before = allocator.stats();
        for len in [if host_mib == 8 { 4 * MIB } else { 11 * MIB }, usize::MAX] {
            let error = allocator.allocate(len, &stream).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert!(len == usize::MAX || error.to_string().contains(cause), "{error}");
        }
        let after = allocator.stats();
        assert_eq!((after.live_bytes, after.held_host_bytes), (before.live_bytes, 6 * MIB));
        allocator.allocate(2 * MIB, &stream).unwrap();
    }
}

#[test]
fn an_idle_host_page_serves_no_request_that_fits_and_is_kept_for_the_next_spill() {
    let rig = Rig::new(true);
    let (allocator, stream) = (spilling(&rig, 32, 32), rig.held_stream());
    let step = |mib: usize| {
        let blocks: Vec<_> =
            (0..mib / 4).map(|_| allocator.allocate(4 * MIB, &stream).unwrap()).collect();
        let spilled = allocator.stats().spilled_bytes;
        drop(blocks);
        spilled / MIB
    };
    assert_eq!([48, 32, 20].map(step), [16, 0, 0]);
    rig.spy.take_calls();
    assert_eq!((step(32), rig.spy.take_calls()), (0, Vec::new()));
    assert_eq!((step(48), creates(&rig)), (16, 0));

    assert_eq!(allocator.trim().unwrap(), 32 * MIB);
    assert_eq!((step(48), creates(&rig), allocator.stats().held_host_bytes), (16, 16, 16 * MIB));
    drop((allocator, stream));
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
}

#[test]
fn the_same_spill_again_calls_no_driver_while_its_stream_is_busy() {
    let rig = Rig::new(true);
    let (allocator, stream) = (spilling(&rig, 32, 32), rig.held_stream());
    let _kept = scatter(&allocator, &stream, 8, 4 * MIB);
    let steps = [24; 3].map(|mib| {
        rig.spy.take_calls();
        let _block = allocator.allocate(mib * MIB, &stream).unwrap();
        let is_slow = |call: &Call| matches!(call, Call::Map | Call::WaitOnHost);
        (allocator.stats().spilled_bytes / MIB, rig.spy.take_calls().iter().any(is_slow))
    });
    assert_eq!(steps, [(8, true), (8, false), (8, false)]);
}

#[test]
fn the_device_pages_of_a_freed_spill_serve_other_requests() {
    let rig = Rig::new(true);
    let builder =
        Allocator::builder(&rig.device).configure("cap=200MiB,headroom=0,spill=64MiB").unwrap();
    let (allocator, stream) = (builder.spill_quietly().build().unwrap(), rig.held_stream());
    drop(allocator.allocate(220 * MIB, &stream).unwrap());
    let _blocks = [4 * MIB; 50].map(|len| allocator.allocate(len, &stream).unwrap());
    assert_eq!((allocator.stats().spilled_bytes, allocator.stats().spill_count), (0, 1));
    allocator.audit().unwrap();
}

#[test]
fn pages_are_made_ahead_on_another_thread() {
    let (rig, this) = (Rig::new(true), std::thread::current().id());
    rig.spy.set_hook(move |call| match call {
        Call::Create { .. } if std::thread::current().id() == this => {
            Err(Spy::injected(ErrorKind::Other))
        }
        _ => Ok(()),
    });
    let builder = rig.allocator(0).configure("spill=32MiB,spill_ahead=16MiB").unwrap();
    let (allocator, stream) = (builder.spill_quietly().build().unwrap(), rig.held_stream());
    eventually(|| allocator.stats().held_host_bytes == 16 * MIB);
    let block = allocator.allocate(16 * MIB, &stream).unwrap();
    assert!(allocator.allocate(MIB, &stream).is_err());
    drop((block, allocator, stream));
    assert_eq!(rig.spy.outstanding(), Outstanding::default());
}

#[test]
fn blocks_for_graphs_other_processes_and_pools_never_spill() {
    let rig = Rig::new(true);
    let (allocator, stream) = (spilling(&rig, 8, 64), rig.held_stream());
    let resources = [
        Resource::new(FixedPool::new(&allocator)),
        Resource::new(FixedPool::over(allocator.clone()).unwrap()),
        Resource::new(PoolResource::new(allocator.clone()).unwrap()),
        Resource::new(WholeResource::under(&allocator)),
        Resource::new(ShareableResource::under(&allocator).unwrap()),
    ];
    let mut errors = Vec::from(resources.map(|it| it.allocate(12 * MIB, &stream).unwrap_err()));
    errors.push(
        GrowableBuffer::new(&allocator, 16 * MIB, &stream).unwrap().resize(12 * MIB).unwrap_err(),
    );
    errors.push(without_spill(|| allocator.allocate(12 * MIB, &stream)).unwrap_err());
    rig.spy.set_capturing(stream.handle(), true);
    errors.push(allocator.allocate(12 * MIB, &stream).unwrap_err());
    rig.spy.set_capturing(stream.handle(), false);
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::OutOfMemory), "{errors:?}");
    assert_eq!(allocator.stats().held_host_bytes, 0);
    allocator.allocate(12 * MIB, &stream).unwrap();
}

#[test]
fn a_spilled_block_is_exported_only_once_it_is_home() {
    let rig = Rig::new(true);
    let allocator =
        rig.allocator(8).exportable(true).spill_bytes(8 * MIB).spill_quietly().build().unwrap();
    let stream = rig.held_stream();
    let [first, second] = [0; 2].map(|_| allocator.allocate(6 * MIB, &stream).unwrap());
    let export = || export_in_place(&allocator, second.address(), Access::ReadWrite);
    assert!(export().unwrap_err().to_string().contains("bring it home"));
    drop(first);
    assert_eq!(bring_home(&allocator).unwrap(), 0);
    export().unwrap();
}

#[test]
fn blocks_come_home_as_far_as_there_is_room() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, stream) = (spilling(&rig, 16, 32), rig.held_stream());
        let [first, second] = [0; 2].map(|_| allocator.allocate(8 * MIB, &stream).unwrap());
        let mut blocks = [12 * MIB, 100].map(|len| allocator.allocate(len, &stream).unwrap());
        (0..).zip(&mut blocks).for_each(|(number, block)| sign(block, number));
        assert_eq!(bring_home(&allocator).unwrap(), 12 * MIB + 100);
        drop(first);
        assert_eq!(bring_home(&allocator).unwrap(), 4 * MIB + 100);
        drop(second);
        assert_eq!(bring_home(&allocator).unwrap(), 0);
        (0..).zip(&blocks).for_each(|(number, block)| assert_signed(block, number));
        assert!(allocator.stats().peak_held_bytes <= 16 * MIB);
        rig.spy.take_calls();
        assert_eq!((bring_home(&allocator).unwrap(), rig.spy.take_calls()), (0, Vec::new()));
    }
}

#[test]
fn a_page_that_cannot_be_mapped_again_stops_requests_until_it_is() {
    for on_device in [0, 2 * MIB] {
        let rig = Rig::new(true);
        let (allocator, stream) = (spilling(&rig, 4, 4), rig.held_stream());
        let first = allocator.allocate(4 * MIB - on_device, &stream).unwrap();
        let mut second = allocator.allocate(on_device + 2 * MIB, &stream).unwrap();
        sign(&mut second, 1);
        drop(first);
        let (address, is_unmapped) = (second.address() + on_device, AtomicBool::new(false));
        rig.spy.fail(ErrorKind::Other, move |_, call| {
            let is_now = call == Call::Unmap { address, size: 2 * MIB };
            is_unmapped.fetch_or(is_now, Relaxed) && call == Call::Map
        });
        for error in
            [bring_home(&allocator).unwrap_err(), allocator.allocate(MIB, &stream).unwrap_err()]
        {
            assert!(error.to_string().contains("has its bytes but no mapping"), "{error}");
        }
        rig.spy.clear_hook();
        assert_eq!(bring_home(&allocator).unwrap(), 0);
        assert_signed(&second, 1);
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_with_the_reason() {
    let usual = HostBackend::builder;
    for (host, settings, cause) in [
        (usual().host_bytes(0), "spill=1GiB", "lacks the capability `host_pages`"),
        (usual(), "spill=1GiB,guard=true", "guard=true"),
        (usual(), "spill=1MiB", "less than a page"),
        (usual(), "spill_ahead=1GiB", "more than spill=0"),
    ] {
        let builder = Allocator::builder(&Rig::with(host).device).configure(settings).unwrap();
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let allocator = Allocator::new(&Rig::with(usual().host_bytes(0)).device).unwrap();
    let errors =
        [Tag::on_host(&allocator).map(drop), move_to(&Tag::new(&allocator), Location::Host)];
    assert_eq!(errors.map(|it| it.unwrap_err().kind()), [ErrorKind::Unsupported; 2]);
}

#[test]
fn a_host_tag_needs_neither_the_cap_nor_spill_and_its_hits_call_no_driver() {
    let rig = Rig::with(HostBackend::builder().host_bytes(32 * MIB));
    let (allocator, stream) = (rig.allocator(4).build().unwrap(), rig.held_stream());
    let tag = Tag::on_host(&allocator).unwrap();
    let round = || [100, 20 * MIB].map(|len| tag.allocate(len, &stream).unwrap());
    round();
    rig.spy.take_calls();
    let mut blocks = round();
    assert_eq!(rig.spy.take_calls(), []);
    sign(&mut blocks[1], 1);
    let stats = allocator.stats();
    assert_eq!(
        (stats.live_host_bytes, stats.spilled_bytes, stats.held_bytes),
        (20 * MIB + 100, 0, 0)
    );
    let error = tag.allocate(12 * MIB, &stream).unwrap_err();
    assert!(
        error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("on the host"),
        "{error}"
    );
    assert_eq!(tag.allocate(usize::MAX, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);

    assert_eq!(move_to(&tag, Location::Device).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((tag.location(), allocator.stats().held_bytes), (Location::Host, 0));
    assert_signed(&blocks[1], 1);
    drop(blocks);
    allocator.trim().unwrap();
    assert_eq!(allocator.stats().held_host_bytes, 0);
}

#[test]
fn a_tag_moves_to_the_host_and_back_but_for_its_fixed_pools() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let (allocator, stream) = (Allocator::new(&rig.device).unwrap(), rig.held_stream());
        let tag = Tag::new(&allocator);
        let _of_a_graph = FixedPool::under(&tag).allocate(2 * MIB, &stream).unwrap();
        let mut blocks =
            Vec::from([100, 600 * MIB, 9 * MIB].map(|len| tag.allocate(len, &stream).unwrap()));
        blocks.pop();
        (0..).zip(&mut blocks).for_each(|(number, block)| sign(block, number));

        move_to(&tag, Location::Host).unwrap();
        blocks.push(tag.allocate(3 * MIB, &stream).unwrap());
        sign(&mut blocks[2], 2);
        let stats = allocator.stats();
        assert_eq!((stats.held_bytes, stats.live_host_bytes), (2 * MIB, 603 * MIB + 100));
        (0..).zip(&blocks).for_each(|(number, block)| assert_signed(block, number));

        let reason = tag.keep_awake("it is registered").unwrap();
        assert!(
            move_to(&tag, Location::Device).unwrap_err().to_string().contains("cannot move: it is")
        );
        drop(reason);
        move_to(&tag, Location::Device).unwrap();
        assert_eq!((allocator.stats().held_host_bytes, tag.location()), (0, Location::Device));
        (0..).zip(&blocks).for_each(|(number, block)| assert_signed(block, number));
        allocator.audit().unwrap();
    }
}

#[test]
fn host_pages_stay_during_a_sleep_and_go_with_their_tag() {
    let rig = Rig::new(true);
    let (allocator, stream) = (spilling(&rig, 4, 8), rig.held_stream());
    let (tag, on_host) = (Tag::new(&allocator), Tag::on_host(&allocator).unwrap());
    let mut block = tag.allocate(8 * MIB, &stream).unwrap();
    let cold = on_host.allocate_raw(6 * MIB, 512, &stream).unwrap();
    sign(&mut block, 1);
    [&tag, &on_host].into_iter().for_each(|tag| sleep(tag, Contents::Save).unwrap());
    let stats = allocator.stats();
    assert_eq!(
        (stats.held_bytes, stats.sleeping_bytes, stats.held_host_bytes),
        (0, 4 * MIB, 10 * MIB)
    );
    tag.wake().unwrap();
    assert_signed(&block, 1);

    // SAFETY: the block is ours, and has no work.
    unsafe { allocator.free_raw(cold) }.unwrap();
    drop(on_host);
    allocator.trim().unwrap();
    assert_eq!(allocator.stats().held_host_bytes, 4 * MIB);
}

#[test]
fn a_job_that_spills_leaves_other_libraries_room_to_start() {
    let rig = Rig::with(HostBackend::builder().device_bytes(64 * MIB));
    let allocator = Allocator::builder(&rig.device).spill_bytes(64 * MIB).build().unwrap();
    let _block = allocator.allocate(80 * MIB, &rig.held_stream()).unwrap();
    assert_eq!(rig.device.free_bytes().unwrap(), Some(4 * MIB));
}

#[test]
fn a_tag_that_is_kept_awake_is_not_brought_home() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(8).spill_bytes(64 * MIB).build().unwrap();
    let (tag, stream) = (Tag::new(&allocator), rig.held_stream());
    let filler = allocator.allocate(8 * MIB, &stream).unwrap();
    let _block = tag.allocate(4 * MIB, &stream).unwrap();
    drop(filler);
    let awake = tag.keep_awake("a network card has its pages").unwrap();
    assert_eq!(bring_home(&allocator).unwrap(), 4 * MIB);
    drop(awake);
    assert_eq!(bring_home(&allocator).unwrap(), 0);
}

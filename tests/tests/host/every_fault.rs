//! A workload of every feature, with each of its driver calls failed in turn: once, twice in a row,
//! and for good. The last two fail the rollback as well.

use pageloom::hal::{Access, Error, Location, Reservation, Result};
use pageloom::resource::{MemoryResource, PlainResource, Resource, WholeResource};
use pageloom::share::{Import, ShareableResource};
use pageloom::{Allocation, Allocator, Contents, ErrorKind, GrowableBuffer, Stream, Tag};
use pageloom_tests::{
    Call, MIB, Rig, Spy, assert_signed, bring_home, eventually, move_to, scatter, sign, sleep,
};

/// What is live, and signed, before anything fails.
struct Bystanders {
    blocks: Vec<Allocation<Spy>>,
    tag: Tag<Spy>,
    buffer: GrowableBuffer<Spy>,
}

impl Bystanders {
    fn new(allocator: &Allocator<Spy>, stream: &Stream<Spy>) -> Self {
        let (tag, mut blocks) = (Tag::new(allocator), scatter(allocator, stream, 4, 4 * MIB));
        blocks.extend([100, 3 * MIB].map(|len| tag.allocate(len, stream).unwrap()));
        (0..).zip(&mut blocks).for_each(|(number, block)| sign(block, number));
        let mut buffer = GrowableBuffer::new(allocator, 64 * MIB, stream).unwrap();
        buffer.resize(MIB).and_then(|()| buffer.write(0, b"kept")).unwrap();
        Self { blocks, tag, buffer }
    }

    fn add_a_spilled_block(&mut self, allocator: &Allocator<Spy>, stream: &Stream<Spy>) {
        let _batch = allocator.allocate(26 * MIB, stream).unwrap();
        let mut block = allocator.allocate(7 * MIB, stream).unwrap();
        assert_eq!(allocator.stats().spilled_bytes, 5 * MIB);
        sign(&mut block, self.blocks.len() as u64);
        self.blocks.push(block);
    }
}

/// Each step goes ahead whatever became of those before.
fn workload(
    allocator: &Allocator<Spy>,
    streams: &[Stream<Spy>; 2],
    all: &mut Bystanders,
) -> Vec<Error> {
    let ([own, other], device) = (streams, allocator.device());
    let alias = || {
        let (whole, reservation) =
            (WholeResource::under(allocator), Reservation::new(device, 8 * MIB)?);
        let block = Resource::new(whole.clone()).allocate(2 * MIB, own)?;
        match whole.add_alias(block.address(), &reservation, 2 * MIB, own) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            alias => whole.remove_alias(alias?, 2 * MIB, own).and_then(|()| whole.drain()),
        }
    };
    let export = || {
        let shareable = ShareableResource::under(allocator)?;
        let block = Resource::new(shareable.clone()).allocate(MIB, other)?;
        let ticket = shareable.export(block.address(), Access::ReadWrite)?;
        Import::open(allocator, &ticket, Access::ReadWrite).map(drop)
    };
    let results = [
        allocator.allocate(12 * MIB, own).and_then(|block| block.free_on(other)),
        allocator.allocate(24 * MIB, other).map(drop),
        all.buffer.resize(6 * MIB),
        all.buffer.resize(MIB),
        alias(),
        Resource::new(PlainResource::under(allocator)).allocate(MIB, own).map(drop),
        sleep(&all.tag, Contents::Save),
        all.tag.wake(),
        allocator.trim().map(drop),
        export(),
    ];
    results.into_iter().filter_map(Result::err).collect()
}

fn workload_on_host(
    allocator: &Allocator<Spy>,
    [own, other]: &[Stream<Spy>; 2],
    all: &Bystanders,
) -> Vec<Error> {
    let results = [
        allocator
            .allocate(30 * MIB, other)
            .and_then(|_large| allocator.allocate(100, own))
            .map(drop),
        move_to(&all.tag, Location::Host),
        all.tag.allocate(5 * MIB, other).map(drop),
        bring_home(allocator).map(drop),
        move_to(&all.tag, Location::Device),
        allocator.trim().map(drop),
    ];
    results.into_iter().filter_map(Result::err).collect()
}

#[derive(Clone, Copy, Debug)]
struct Case {
    aliasing: bool,
    has_host_pages: bool,
}

/// Says whether the call `first` was reached.
fn survives(case: Case, kind: ErrorKind, first: usize, count: usize) -> bool {
    let Case { aliasing, has_host_pages } = case;
    let rig = Rig::new(aliasing);
    let spill = if has_host_pages { 24 * MIB } else { 0 };
    let allocator = rig.allocator(44).spill_bytes(spill).spill_quietly().build().unwrap();
    let streams = [rig.held_stream(), rig.held_stream()];
    let mut all = Bystanders::new(&allocator, &streams[0]);
    has_host_pages.then(|| all.add_a_spilled_block(&allocator, &streams[0]));
    rig.spy.take_calls();
    rig.spy.fail(kind, move |number, _| number >= first && number - first < count);
    let errors = match has_host_pages {
        true => workload_on_host(&allocator, &streams, &all),
        false => workload(&allocator, &streams, &mut all),
    };
    rig.spy.clear_hook();
    let calls = rig.spy.take_calls();
    let case = format!("{:?}, call {first} and {count} in all, {case:?}", calls.get(first));
    assert!(first < calls.len() || errors.is_empty(), "{case}: {errors:?}");

    all.tag.wake().expect(&case);
    sign(&mut allocator.allocate(8 * MIB, &streams[1]).expect(&case), 9);
    all.buffer.resize(3 * MIB).expect(&case);
    let assert_whole = || (0..).zip(&all.blocks).for_each(|(number, it)| assert_signed(it, number));
    assert_whole();
    assert_eq!(all.buffer.read_to_vec(0..4).unwrap(), b"kept", "{case}");
    allocator.audit().unwrap();
    let failed = || calls.iter().skip(first).take(count);
    // Pages that a copy may yet write are leaked too.
    let may_leak = failed()
        .any(|it| matches!(it, Call::Unmap { .. } | Call::Release | Call::Deallocate))
        || (has_host_pages && failed().any(|call| *call == Call::SynchronizeDevice));
    if has_host_pages && !may_leak {
        move_to(&all.tag, Location::Device).expect(&case);
        assert_eq!(bring_home(&allocator).expect(&case), 0, "{case}");
        assert_whole();
    }

    drop(all);
    // The exporter's thread lets go of its block by itself.
    eventually(|| {
        let _ = allocator.trim();
        let (stats, free) = (allocator.stats(), rig.device.free_bytes().unwrap().unwrap());
        let on_host = rig.spy.outstanding().on_host.values().sum();
        let counts = (stats.live_bytes, stats.deferred_bytes, stats.held_host_bytes);
        assert_eq!(counts, (0, 0, on_host), "{case}");
        stats.held_bytes == rig.device.total_bytes() - free && (may_leak || stats.held_bytes == 0)
    });
    first < calls.len()
}

#[test]
fn no_byte_changes_a_leak_is_counted_and_the_next_request_works_with_aliasing() {
    fail_each_call(true);
}

#[test]
fn no_byte_changes_a_leak_is_counted_and_the_next_request_works_without_aliasing() {
    fail_each_call(false);
}

fn fail_each_call(aliasing: bool) {
    let mut runs = 0;
    for has_host_pages in [false, true] {
        let case = Case { aliasing, has_host_pages };
        for (kind, count) in [
            (ErrorKind::OutOfMemory, 1),
            (ErrorKind::Other, 1),
            (ErrorKind::Other, 2),
            (ErrorKind::Other, usize::MAX),
        ] {
            let reached = (0..).take_while(|&first| survives(case, kind, first, count)).count();
            assert!(reached > 150, "the workload has only {reached} calls");
            runs += reached;
        }
    }
    println!("{runs} runs, each with a fault");
}

//! A workload of every feature, with each of its driver calls failed in turn: once, twice in a row,
//! and for good. The last two fail the rollback as well.

use pageloom::hal::{Access, Error, Reservation, Result};
use pageloom::resource::{MemoryResource, PlainResource, Resource, WholeResource};
use pageloom::share::{Import, ShareableResource};
use pageloom::{Allocation, Allocator, Contents, ErrorKind, GrowableBuffer, Stream, Tag};
use pageloom_tests::{Call, MIB, Rig, Spy, assert_signed, eventually, scatter, sign, sleep};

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

/// Says whether the call `first` was reached.
fn survives(aliasing: bool, kind: ErrorKind, first: usize, count: usize) -> bool {
    let rig = Rig::new(aliasing);
    let (allocator, streams) =
        (rig.allocator(44).build().unwrap(), [rig.held_stream(), rig.held_stream()]);
    let mut all = Bystanders::new(&allocator, &streams[0]);
    rig.spy.take_calls();
    rig.spy.fail(kind, move |number, _| number >= first && number - first < count);
    let errors = workload(&allocator, &streams, &mut all);
    rig.spy.clear_hook();
    let calls = rig.spy.take_calls();
    let case =
        format!("{:?}, call {first} and {count} in all, aliasing {aliasing}", calls.get(first));
    assert!(first < calls.len() || errors.is_empty(), "{case}: {errors:?}");

    all.tag.wake().expect(&case);
    sign(&mut allocator.allocate(8 * MIB, &streams[1]).expect(&case), 9);
    all.buffer.resize(3 * MIB).expect(&case);
    (0..).zip(&all.blocks).for_each(|(number, block)| assert_signed(block, number));
    assert_eq!(all.buffer.read_to_vec(0..4).unwrap(), b"kept", "{case}");
    allocator.audit().unwrap();

    drop(all);
    // The exporter's thread lets go of its block by itself.
    eventually(|| {
        let _ = allocator.trim();
        let (stats, free) = (allocator.stats(), rig.device.free_bytes().unwrap().unwrap());
        let failed = calls.iter().skip(first).take(count);
        let may_leak = failed
            .into_iter()
            .any(|call| matches!(call, Call::Unmap { .. } | Call::Release | Call::Deallocate));
        assert_eq!((stats.live_bytes, stats.deferred_bytes), (0, 0), "{case}");
        stats.held_bytes == rig.device.total_bytes() - free && (may_leak || stats.held_bytes == 0)
    });
    first < calls.len()
}

#[test]
fn no_byte_changes_a_leak_is_counted_and_the_next_request_works() {
    let mut runs = 0;
    for aliasing in [true, false] {
        for (kind, count) in [
            (ErrorKind::OutOfMemory, 1),
            (ErrorKind::Other, 1),
            (ErrorKind::Other, 2),
            (ErrorKind::Other, usize::MAX),
        ] {
            let reached = (0..).take_while(|&first| survives(aliasing, kind, first, count)).count();
            assert!(reached > 150, "the workload has only {reached} calls");
            runs += reached;
        }
    }
    println!("{runs} runs, each with a fault");
}

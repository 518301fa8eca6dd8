//! What an out-of-memory error says.

use pageloom::{Allocator, Contents, FixedPool, Stream, Tag};
use pageloom_tests::{MIB, Rig, Spy, scatter, sleep};

#[track_caller]
fn assert_says(allocator: &Allocator<Spy>, stream: &Stream<Spy>, mib: usize, parts: &[&str]) {
    let message = allocator.allocate(mib * MIB, stream).unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn every_held_byte_is_accounted_for() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).waits(false).build().unwrap(), rig.held_stream());
    let (tag, pool) = (Tag::new(&allocator), FixedPool::new(&allocator));
    let _asleep = tag.allocate(12 * MIB, &stream).unwrap();
    sleep(&tag, Contents::Drop).unwrap();
    let _halves = scatter(&allocator, &stream, 6, MIB);
    drop(pool.allocate(8 * MIB, &stream).unwrap());
    let [busy, done] = [rig.held_stream(), rig.device.create_stream().unwrap()];
    drop([(10, &busy), (4, &done)].map(|(mib, on)| allocator.allocate(mib * MIB, on).unwrap()));
    let parts = "28 MiB is held under a cap of 64 MiB, of which 3 MiB is live, 3 MiB is free in pages \
                 with live blocks, 8 MiB is free in fixed pools, 10 MiB waits on a fence, 4 MiB is idle.";
    assert_says(&allocator, &stream, 50, &[parts, "12 MiB is asleep", "synchronise the device"]);
    assert_says(&allocator, &stream, 62, &["too little of the cap"]);
}

#[test]
fn the_advice_is_for_the_largest_cause() {
    for (page_mib, cure) in [(8, "page_size=2MiB"), (2, "under a tag")] {
        let rig = Rig::new(true);
        let allocator = rig.allocator(48).page_bytes(page_mib * MIB).build().unwrap();
        let stream = rig.device.create_stream().unwrap();
        let _kept = scatter(&allocator, &stream, 32, 3 * MIB / 2);
        assert_says(&allocator, &stream, 20, &[cure]);
    }
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(16).build().unwrap(), rig.held_stream());
    let pool = FixedPool::new(&allocator);
    drop(pool.allocate(12 * MIB, &stream).unwrap());
    assert_says(&allocator, &stream, 8, &["drop the graphs"]);
}

#[test]
fn live_bytes_that_grow_from_step_to_step_are_named_as_a_leak() {
    let rig = Rig::new(true);
    let message_after = |steps: usize, scratch_mib: usize, keeps_results: bool| {
        let (allocator, stream) = (rig.allocator(512).build().unwrap(), rig.held_stream());
        let mut results = Vec::new();
        for _ in 0..steps {
            drop(allocator.allocate(scratch_mib * MIB, &stream).unwrap());
            results.push(allocator.allocate(2 * MIB, &stream).unwrap());
            if !keeps_results {
                results.clear();
            }
        }
        allocator.allocate(600 * MIB, &stream).unwrap_err().to_string()
    };
    let message = message_after(128, 64, true);
    assert!(message.contains("a leak: their low points rose from 32 MiB to 224 MiB"), "{message}");
    // The second job is a forward pass, which keeps about as much as it frees.
    for message in [message_after(128, 64, false), message_after(128, 2, true)] {
        assert!(!message.contains("leak"), "{message}");
    }
}

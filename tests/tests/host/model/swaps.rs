//! Swaps for a neighbour, at any point among requests, frees, trims, spills, sleeps, moves and failed calls.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pageloom::hal::Location;
use pageloom::resource::MemoryResource;
use pageloom::{Allocation, Contents, ErrorKind, FixedPool, Tag};
use pageloom_tests::{Call, MIB, Rig, Spy, bring_home, move_to, sleep};

/// A block, whether it is the tag's, and the word that it has in each MiB and at its end.
struct Block(Allocation<Spy>, bool, [u8; 8]);

impl Block {
    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.0.len() - 16).step_by(MIB).chain([self.0.len() - 8])
    }
}

/// Returns how many steps ended with a swapped page in an alias's reach.
fn run(seed: u64) -> usize {
    let (rig, mut random) = (Rig::new(!seed.is_multiple_of(4)), fastrand::Rng::with_seed(seed));
    let builder =
        rig.allocator(48).max_slack(0.0).spill_bytes(random.usize(..2) * 16 * MIB).spill_quietly();
    let allocator = builder.device_order(random.bool()).build().unwrap();
    // SAFETY: this thread does all of the work.
    unsafe { allocator.take_turns() };
    let (tag, fixed, streams) =
        (Tag::new(&allocator), FixedPool::new(&allocator), [rig.held_stream(), rig.held_stream()]);
    let (mut blocks, mut count) = (Vec::<Block>::new(), 0);
    for _ in 0..150 {
        match random.usize(..24) {
            kind @ 0..9 => {
                let (len, stream) = (
                    random.usize(64..[MIB, 5 * MIB, 14 * MIB][kind % 3]),
                    &streams[random.usize(..2)],
                );
                let made = match kind {
                    0 => fixed.allocate(len, stream),
                    1 | 2 => tag.allocate(len, stream),
                    _ => allocator.allocate(len, stream),
                };
                let Ok(made) = made else { continue };
                let mut block = Block(made, kind == 1 || kind == 2, random.u64(..).to_le_bytes());
                for place in block.places() {
                    block.0.write(place, &block.2).unwrap();
                }
                blocks.push(block);
            }
            9..15 if !blocks.is_empty() => drop(blocks.swap_remove(random.usize(..blocks.len()))),
            15..20 => {
                let (out, bytes, calls_left) = (
                    random.bool(),
                    random.usize(..40 * MIB),
                    AtomicUsize::new(random.usize(..120)),
                );
                rig.spy.set_hook(move |call| {
                    let can_fail = matches!(
                        call,
                        Call::Create { .. }
                            | Call::Map
                            | Call::SetAccess
                            | Call::CopyOnDevice
                            | Call::Record { .. }
                    );
                    if can_fail && calls_left.fetch_sub(1, Relaxed) == 0 {
                        Err(Spy::injected(ErrorKind::Other))
                    } else {
                        Ok(())
                    }
                });
                // SAFETY: as above. A call that fails must lose no byte either.
                let _ = unsafe { allocator.swap(out, bytes) };
                rig.spy.set_hook(|_| Ok(()));
            }
            20 => _ = if tag.is_asleep() { tag.wake() } else { sleep(&tag, Contents::Save) },
            21 => _ = move_to(&tag, if random.bool() { Location::Host } else { Location::Device }),
            22 => _ = bring_home(&allocator).unwrap(),
            _ => _ = allocator.trim().unwrap(),
        }
        allocator.audit().unwrap();
        let stats = allocator.stats();
        count += usize::from(
            stats.spare_mapping_count > 0 && stats.live_host_bytes > stats.spilled_bytes,
        );
        for block in blocks.iter().filter(|block| !(block.1 && tag.is_asleep())) {
            assert!(
                block
                    .places()
                    .all(|place| block.0.read_to_vec(place..place + 8).unwrap() == block.2),
                "seed {seed}"
            );
        }
    }
    drop((blocks, fixed));
    tag.drain().and_then(|()| allocator.synchronize()).and_then(|()| allocator.trim()).unwrap();
    assert_eq!(
        (allocator.stats().held_bytes, rig.spy.outstanding().mappings.len()),
        (0, 0),
        "seed {seed}"
    );
    count
}

#[test]
fn a_later_swap_maps_each_host_page_once() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(48).build().unwrap();
    // SAFETY: this thread does all of the work.
    unsafe { allocator.take_turns() };
    let _block = allocator.allocate(8 * MIB, &rig.held_stream()).unwrap();
    let maps_of_a_swap = |out| {
        rig.spy.take_calls();
        // SAFETY: as above.
        unsafe { allocator.swap(out, 8 * MIB) }.unwrap();
        rig.spy.take_calls().iter().filter(|call| **call == Call::Map).count()
    };
    assert_eq!([true, false, true].map(maps_of_a_swap), [8, 8, 4]);
}

#[test]
fn no_byte_changes_and_the_records_stay_right() {
    assert!((0..24).map(run).sum::<usize>() > 100);
}

//! What a handle adds to a hit, and what a pointer lookup costs. It needs no GPU.
//!
//! Each figure is the best of many short rounds, which other load on the machine disturbs least.

use std::hint::black_box;
use std::time::Instant;

use pageloom::backends::HostBackend;
use pageloom::resource::{MemoryResource, Resource};
use pageloom::{Address, Allocation, Allocator, Device, Result, Stream};

const ROUNDS: usize = 100;
const BLOCKS: usize = 100_000;
const DISPATCH_TARGET_NANOSECONDS: f64 = 10.0;
const LOOKUP_TARGET_NANOSECONDS: f64 = 200.0;

/// The nanoseconds of one step, over one round.
fn round(steps: usize, mut step: impl FnMut(usize)) -> f64 {
    let start = Instant::now();
    (0..steps).for_each(&mut step);
    start.elapsed().as_secs_f64() * 1e9 / steps as f64
}

/// The rounds take turns, so that both sides meet the same load.
fn compare(name: &str, direct: impl Fn(), through_handle: impl Fn()) -> bool {
    let (mut before, mut after) = (f64::MAX, f64::MAX);
    for _ in 0..10 * ROUNDS {
        before = before.min(round(10_000, |_| direct()));
        after = after.min(round(10_000, |_| through_handle()));
    }
    let added = after - before;
    println!("{name}: {before:.1} ns direct, {after:.1} ns through a handle, {added:+.1} ns");
    added <= DISPATCH_TARGET_NANOSECONDS
}

fn raw_pair(resource: &impl MemoryResource, stream: &Stream) {
    let address = resource.allocate_raw(black_box(4096), 512, stream).unwrap();
    // SAFETY: the block is ours, and has no work.
    unsafe { resource.deallocate_raw(address, 4096, 512, stream) }.unwrap();
}

fn dispatch(device: &Device) -> Result<bool> {
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    let handle = Resource::new(allocator.clone());
    // It keeps the page from falling idle, so that no free records a fence.
    let _neighbour = allocator.allocate(512, &stream)?;
    let owned = compare(
        "allocate and drop",
        || drop(black_box(&allocator).allocate(black_box(4096), &stream).unwrap()),
        || drop(black_box(&handle).allocate(black_box(4096), &stream).unwrap()),
    );
    let raw = compare(
        "allocate_raw and deallocate_raw",
        || raw_pair(black_box(&allocator), &stream),
        || raw_pair(black_box(&handle), &stream),
    );
    Ok(owned && raw)
}

/// A xorshift generator: the same numbers in each run.
fn random_below(state: &mut u64, bound: usize) -> usize {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    *state ^= *state << 17;
    (*state % bound as u64) as usize
}

/// Looks up a random address in each block, in random order. Blocks have from 256 bytes to 256 KiB,
/// and one in a hundred has up to 8 MiB.
fn lookup(device: &Device, stream_count: usize) -> Result<bool> {
    let (allocator, state) = (Allocator::new(device)?, &mut 0x2545_f491_4f6c_dd1d);
    let streams = (0..stream_count).map(|_| device.create_stream()).collect::<Result<Vec<_>>>()?;
    let allocate = |index| {
        let least = if index % 100 == 0 { 4 << 20 } else { 256 << random_below(state, 10) };
        let len = least + random_below(state, least);
        allocator.allocate(len, &streams[random_below(state, stream_count)])
    };
    let mut blocks: Vec<Allocation> = (0..BLOCKS).map(allocate).collect::<Result<_>>()?;
    (1..BLOCKS).for_each(|index| blocks.swap(index, random_below(state, index + 1)));
    let inside = |block: &Allocation| block.address() + random_below(state, block.len());
    let addresses: Vec<Address> = blocks.iter().map(inside).collect();
    for (block, &address) in blocks.iter().zip(&addresses) {
        assert_eq!(pageloom::owner_of(address).map(|owner| owner.base), Some(block.address()));
    }

    // A pass over all blocks outlasts a time slice. So it is cut into parts, each with its own best.
    let mut parts: Vec<_> = addresses.chunks(BLOCKS / 20).map(|part| (part, f64::MAX)).collect();
    for _ in 0..ROUNDS {
        for (part, best) in &mut parts {
            let find = |index: usize| _ = black_box(pageloom::owner_of(part[index]));
            *best = best.min(round(part.len(), find));
        }
    }
    let best = parts.iter().map(|(_, best)| best).sum::<f64>() / parts.len() as f64;
    println!("owner_of among {BLOCKS} blocks on {stream_count} stream(s): {best:.1} ns");
    Ok(best <= LOOKUP_TARGET_NANOSECONDS)
}

fn main() -> Result<()> {
    let device: Device = Device::open(HostBackend::builder().build()?.into(), 0)?;
    if [dispatch(&device)?, lookup(&device, 1)?, lookup(&device, 8)?] == [true; 3] {
        return Ok(());
    }
    eprintln!(
        "over a target: {DISPATCH_TARGET_NANOSECONDS} ns for a handle, \
         {LOOKUP_TARGET_NANOSECONDS} ns for a lookup"
    );
    Ok(())
}

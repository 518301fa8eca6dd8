//! The hit path beside the `offset-allocator` crate, the miss path, and growth with size.
//! It needs no GPU. Each figure is for one event: an allocation or a free.

use divan::counter::ItemsCount;
use divan::{Bencher, black_box};
use pageloom::backends::HostBackend;
use pageloom::{Allocator, Device, Stream};

const MIB: usize = 1 << 20;
const STEPS: usize = 4096;

fn main() {
    divan::main();
}

fn host() -> (Allocator<HostBackend>, impl Fn() -> Stream<HostBackend>) {
    let host = HostBackend::builder().device_bytes(1 << 40).build().unwrap();
    let device = Device::open(host, 0).unwrap();
    (Allocator::new(&device).unwrap(), move || device.create_stream().unwrap())
}

/// Keeps `live` blocks, and replaces one at random in each step. Sizes are even on a log scale.
struct Churn<T> {
    blocks: Vec<Option<T>>,
    /// The place and the size of each step, round and round.
    steps: Vec<(u32, u32)>,
    next: usize,
}

impl<T> Churn<T> {
    fn new(live: usize, allocate: impl FnMut((usize, usize)) -> T) -> Self {
        let mut dice = fastrand::Rng::with_seed(1);
        let mut step = |_| (dice.u32(..live as u32), (512.0 * 2048f64.powf(dice.f64())) as u32);
        let steps: Vec<_> = (0..live.next_multiple_of(STEPS) * 4).map(&mut step).collect();
        let sizes = steps.iter().map(|&(_, len)| len as usize).enumerate().take(live);
        Self { blocks: sizes.map(allocate).map(Some).collect(), steps, next: 0 }
    }

    fn round(&mut self, mut replace: impl FnMut(usize, Option<T>, usize) -> T) {
        for &(place, len) in &self.steps[self.next..][..STEPS] {
            let block = &mut self.blocks[place as usize];
            *block = Some(replace(place as usize, block.take(), len as usize));
        }
        self.next = (self.next + STEPS) % self.steps.len();
    }
}

/// A round of churn on `streams`, once it has warmed up.
fn warm_round(
    allocator: &Allocator<HostBackend>,
    streams: &[Stream<HostBackend>],
    live: usize,
) -> impl FnMut() {
    let allocate = |(place, len)| allocator.allocate(len, &streams[place % streams.len()]).unwrap();
    let mut churn = Churn::new(live, allocate);
    let mut round = move || {
        churn.round(|place, old, len| {
            drop(old);
            allocate((place, len))
        });
    };
    (0..300).for_each(|_| round());
    round
}

#[divan::bench(args = [100, 1_000, 10_000, 100_000])]
fn hit_with_live_blocks(bencher: Bencher, live: usize) {
    let (allocator, stream) = host();
    bencher.counter(ItemsCount::new(2 * STEPS)).bench_local(warm_round(
        &allocator,
        &[stream()],
        live,
    ));
}

/// It has no streams, no lock and no table of addresses. Its unit here is 512 bytes.
#[divan::bench(args = [100, 1_000, 10_000, 100_000])]
fn offset_allocator_with_live_blocks(bencher: Bencher, live: usize) {
    let mut heap = offset_allocator::Allocator::<u32>::with_max_allocs(u32::MAX, 1 << 19);
    let mut churn = Churn::new(live, |(_, len)| heap.allocate(len.div_ceil(512) as u32).unwrap());
    bencher.counter(ItemsCount::new(2 * STEPS)).bench_local(|| {
        churn.round(|_, old, len| {
            old.into_iter().for_each(|old| heap.free(old));
            heap.allocate(len.div_ceil(512) as u32).unwrap()
        });
    });
}

#[divan::bench(args = [1, 10, 100])]
fn hit_with_streams(bencher: Bencher, count: usize) {
    let (allocator, stream) = host();
    let streams: Vec<_> = (0..count).map(|_| stream()).collect();
    bencher
        .counter(ItemsCount::new(2 * STEPS))
        .bench_local(warm_round(&allocator, &streams, 1_000));
}

/// Two streams take turns with one block, whose pages change hands each time.
#[divan::bench(args = [16, 256, 4096])]
fn miss_with_mebibytes(bencher: Bencher, size: usize) {
    let (allocator, stream) = host();
    let streams = [stream(), stream()];
    let turn = |stream| drop(black_box(allocator.allocate(size * MIB, stream).unwrap()));
    bencher.counter(ItemsCount::new(4usize)).bench_local(|| streams.iter().for_each(turn));
}

/// A block whose four pages lie apart, and come back to their alias each time, while `count` other
/// pages are idle between live blocks.
#[divan::bench(args = [80, 800, 8_000])]
fn miss_with_idle_pages(bencher: Bencher, count: usize) {
    let (default, stream) = host();
    let allocator =
        Allocator::builder(default.device()).page_bytes(2 * MIB).slack(0.0).build().unwrap();
    let stream = stream();
    let blocks: Vec<_> =
        (0..2 * count).map(|_| allocator.allocate(2 * MIB, &stream).unwrap()).collect();
    let _live: Vec<_> = blocks.into_iter().step_by(2).collect();
    let miss = || drop(black_box(allocator.allocate(8 * MIB, &stream).unwrap()));
    miss();
    bencher.counter(ItemsCount::new(2usize)).bench_local(miss);
}

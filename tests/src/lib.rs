//! What the tests share.

mod spy;

use pageloom::backends::{HostBackend, HostBuilder};
use pageloom::hal::{Device, Stream};
use pageloom::{Allocation, Allocator, AllocatorBackend, AllocatorBuilder};

pub use spy::{Call, Outstanding, Spy};

// The Rust samples of docs/ are tested here, since a published crate cannot include those files.
#[cfg(doctest)]
mod docs {
    #[doc = include_str!("../../docs/design/adding-a-backend.md")]
    struct AddingABackend;
    #[doc = include_str!("../../docs/guides/any-program.md")]
    struct AnyProgram;
    #[doc = include_str!("../../docs/guides/graphs.md")]
    struct Graphs;
    #[doc = include_str!("../../docs/guides/growable-buffers.md")]
    struct GrowableBuffers;
    #[doc = include_str!("../../docs/guides/streams.md")]
    struct Streams;
    #[doc = include_str!("../../docs/reference/cuda.md")]
    struct Cuda;
    #[doc = include_str!("../../docs/reference/level-zero.md")]
    struct LevelZero;
    #[doc = include_str!("../../docs/reference/resources.md")]
    struct Resources;
    #[doc = include_str!("../../docs/reference/sycl.md")]
    struct Sycl;
    #[doc = include_str!("../../docs/start/rust.md")]
    struct QuickStart;
}

/// A mebibyte.
pub const MIB: usize = 1 << 20;

/// A watched device of the host backend.
pub struct Rig {
    /// The backend behind the spy.
    pub host: HostBackend,
    /// Sees, and can fail, every call.
    pub spy: Spy,
    /// Device 0.
    pub device: Device<Spy>,
}

impl Rig {
    /// With the default settings, but for aliasing.
    pub fn new(aliasing: bool) -> Self {
        Self::with(HostBackend::builder().aliasing(aliasing))
    }

    /// With any settings.
    pub fn with(settings: HostBuilder) -> Self {
        let host = settings.build().unwrap();
        let spy = Spy::new(&host);
        Self { device: Device::open(spy.clone(), 0).unwrap(), host, spy }
    }

    /// The same rig, with a device that claims the capability `unmap_waits`.
    pub fn with_unmaps_that_wait(mut self) -> Self {
        self.spy.unmap_waits = true;
        Self { device: Device::open(self.spy.clone(), 0).unwrap(), ..self }
    }

    /// An allocator with pages of 2 MiB, so that a test can count them.
    pub fn allocator(&self, cap_mib: usize) -> AllocatorBuilder<Spy> {
        Allocator::builder(&self.device).cap_bytes(cap_mib * MIB).page_bytes(2 * MIB)
    }

    /// A stream whose work is held back.
    pub fn held_stream(&self) -> Stream<Spy> {
        let stream = self.device.create_stream().unwrap();
        self.host.hold(stream.handle());
        stream
    }
}

/// Allocates `count` blocks of `len` bytes and frees every other one, the first included. What is
/// idle is then scattered between the blocks that this returns.
pub fn scatter<B: AllocatorBackend>(
    allocator: &Allocator<B>,
    stream: &Stream<B>,
    count: usize,
    len: usize,
) -> Vec<Allocation<B>> {
    let blocks: Vec<_> = (0..count).map(|_| allocator.allocate(len, stream).unwrap()).collect();
    blocks.into_iter().skip(1).step_by(2).collect()
}

/// The offsets at which `sign` writes: each MiB, and the end.
fn signed_offsets(len: usize) -> impl Iterator<Item = usize> {
    (0..len.saturating_sub(16)).step_by(MIB).chain(len.checked_sub(8))
}

fn signature(tag: u64, offset: usize) -> [u8; 8] {
    (tag << 40 | offset as u64).to_le_bytes()
}

/// Writes `tag` all over a block.
pub fn sign<B: AllocatorBackend + pageloom::hal::CopyBackend>(block: &mut Allocation<B>, tag: u64) {
    signed_offsets(block.len())
        .for_each(|offset| block.write(offset, &signature(tag, offset)).unwrap());
}

/// Asserts that a block holds what `sign` wrote.
#[track_caller]
pub fn assert_signed<B: AllocatorBackend + pageloom::hal::CopyBackend>(
    block: &Allocation<B>,
    tag: u64,
) {
    for offset in signed_offsets(block.len()) {
        assert_eq!(
            block.read_to_vec(offset..offset + 8).unwrap(),
            signature(tag, offset),
            "{block:?} at {offset}"
        );
    }
}

/// Waits until another thread or process has made `holds` true.
#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let nap = |_| {
        std::thread::sleep(std::time::Duration::from_millis(2));
        holds()
    };
    assert!((0..30_000).any(nap), "it did not happen within a minute");
}

/// Puts a tag to sleep, for a test that keeps off its blocks until the wake.
pub fn sleep<B: AllocatorBackend + pageloom::hal::CopyBackend>(
    tag: &pageloom::Tag<B>,
    contents: pageloom::Contents,
) -> pageloom::Result<()> {
    // SAFETY: the caller's promise. A test that breaks it fails, on the host backend too.
    unsafe { tag.sleep(contents) }
}

/// Brings spilled blocks home, for a test that has no other thread on the device.
pub fn bring_home<B: AllocatorBackend + pageloom::hal::CopyBackend>(
    allocator: &Allocator<B>,
) -> pageloom::Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { allocator.bring_home() }
}

/// Moves a tag, for a test that has no other thread on it.
pub fn move_to<B: AllocatorBackend + pageloom::hal::CopyBackend>(
    tag: &pageloom::Tag<B>,
    location: pageloom::hal::Location,
) -> pageloom::Result<()> {
    // SAFETY: the caller's promise.
    unsafe { tag.move_to(location) }
}

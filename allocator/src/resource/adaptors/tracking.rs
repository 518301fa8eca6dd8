//! The list of blocks that were not freed.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Bytes, Result, Stream};

use super::relay::{Relay, Relayed};
use crate::base::AllocatorBackend;
use crate::resource::MemoryResource;

/// Lists the blocks that were not freed, and where they were allocated. Clones share it.
///
/// Each raw block that is left when the last clone is dropped is logged as a warning.
pub struct TrackingAdaptor<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

/// A block that was not freed. It displays as one line, followed by its backtrace if it has one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrackedBlock {
    /// Its first address.
    pub address: Address,
    /// The bytes that were asked for.
    pub len: usize,
    /// The [id](Stream::id) of the stream that it was allocated on.
    pub stream: u64,
    /// Where the block was allocated, if `RUST_LIB_BACKTRACE` or `RUST_BACKTRACE` is set. Backtraces are
    /// slow.
    pub backtrace: Arc<Backtrace>,
}

struct Inner<B: AllocatorBackend> {
    relay: Relay<B, Origin>,
}

#[derive(Clone)]
struct Origin {
    stream: u64,
    backtrace: Arc<Backtrace>,
}

super::adaptor!(TrackingAdaptor);

impl<B: AllocatorBackend> TrackingAdaptor<B> {
    /// Tracks what is allocated from `upstream` through it.
    pub fn new(upstream: impl MemoryResource<B>) -> Self {
        Self(Arc::new(Inner { relay: Relay::new(upstream) }))
    }

    /// Its blocks that were not freed, in order of address. A forked child has none.
    pub fn live_blocks(&self) -> Vec<TrackedBlock> {
        self.0.live_blocks()
    }
}

impl<B: AllocatorBackend> Inner<B> {
    fn live_blocks(&self) -> Vec<TrackedBlock> {
        let describe = |(&address, block): (&Address, &Relayed<Origin>)| {
            let Origin { stream, backtrace } = block.note.clone();
            TrackedBlock { address, len: block.len, stream, backtrace }
        };
        let mut blocks: Vec<_> =
            self.relay.live().map(|live| live.iter().map(describe).collect()).unwrap_or_default();
        blocks.sort_by_key(|block| block.address);
        blocks
    }

    fn allocate(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        let origin = || Ok(Origin { stream: stream.id(), backtrace: Backtrace::capture().into() });
        self.relay.allocate(len, alignment, stream, origin)
    }

    unsafe fn deallocate(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        // SAFETY: the caller of `deallocate_raw` promised it.
        unsafe { self.relay.deallocate(address, stream) }.map(drop)
    }
}

impl<B: AllocatorBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        for block in self.live_blocks() {
            tracing::warn!(%block, "a block was leaked");
        }
    }
}

impl fmt::Display for TrackedBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {} on stream {:#x}", Bytes(self.len), self.address, self.stream)?;
        if self.backtrace.status() == BacktraceStatus::Captured {
            write!(f, ", allocated at\n{}", self.backtrace)?;
        }
        Ok(())
    }
}

//! A trace of every request.

use std::io::{self, Write};
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Result, Stream};

use super::relay::Relay;
use crate::base::AllocatorBackend;
use crate::resource::{MemoryResource, TraceWriter};

/// Writes each allocation, free and failure to a trace that `pageloom replay` reads. Clones share it.
///
/// A failure to write the trace does not fail the request: see [`TraceWriter`]. If the upstream refuses a
/// free, the trace shows the block as freed and allocated again.
pub struct LogAdaptor<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

struct Inner<B: AllocatorBackend> {
    /// A block's note is the id of its stream.
    relay: Relay<B, u64>,
    trace: TraceWriter,
}

super::adaptor!(LogAdaptor);

impl<B: AllocatorBackend> LogAdaptor<B> {
    /// Forwards requests to `upstream`, and logs them to `output`.
    pub fn new(upstream: impl MemoryResource<B>, output: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Inner { relay: Relay::new(upstream), trace: TraceWriter::new(output) }))
    }

    /// As [`TraceWriter::flush`].
    pub fn flush(&self) -> io::Result<()> {
        self.0.trace.flush()
    }
}

impl<B: AllocatorBackend> Inner<B> {
    fn allocate(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        (self.relay.allocate(len, alignment, stream, || Ok(stream.id())))
            .inspect(|&address| self.trace.allocated(address, len, stream.id()))
            .inspect_err(|_| self.trace.failed(len, stream.id()))
    }

    unsafe fn deallocate(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        let block = self.relay.take(address, stream)?;
        self.trace.freed(address, block.len, stream.id());
        // SAFETY: the caller of `deallocate_raw` promised it.
        let freed = unsafe { self.relay.free(address, &block, stream) };
        freed.inspect_err(|_| self.trace.allocated(address, block.len, block.note))
    }
}

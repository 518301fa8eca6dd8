//! A limit on live bytes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Bytes, Error, ErrorKind, Result, Stream};

use super::relay::Relay;
use crate::base::AllocatorBackend;
use crate::resource::MemoryResource;

/// Fails a request as [out of memory](ErrorKind::OutOfMemory) if the live bytes would exceed a limit. It
/// counts the requested bytes, not those that the upstream holds. Clones share it.
pub struct LimitAdaptor<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

struct Inner<B: AllocatorBackend> {
    relay: Relay<B>,
    limit_bytes: usize,
    /// Includes the requests that the upstream is still working on.
    live_bytes: AtomicUsize,
}

super::adaptor!(LimitAdaptor);

impl<B: AllocatorBackend> LimitAdaptor<B> {
    /// Limits the live bytes that are allocated from `upstream` through this adaptor to `limit_bytes`.
    pub fn new(upstream: impl MemoryResource<B>, limit_bytes: usize) -> Self {
        let (relay, live_bytes) = (Relay::new(upstream), AtomicUsize::new(0));
        Self(Arc::new(Inner { relay, limit_bytes, live_bytes }))
    }

    /// The most that may be live.
    pub fn limit_bytes(&self) -> usize {
        self.0.limit_bytes
    }

    /// The bytes of its blocks that were not freed.
    pub fn live_bytes(&self) -> usize {
        self.0.live_bytes.load(Relaxed)
    }
}

impl<B: AllocatorBackend> Inner<B> {
    fn allocate(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        let within = |live: usize| live.checked_add(len).filter(|&live| live <= self.limit_bytes);
        self.live_bytes.fetch_update(Relaxed, Relaxed, within).map_err(|live| {
            let (len, live, limit) = (Bytes(len), Bytes(live), Bytes(self.limit_bytes));
            let message = format!(
                "out of memory: cannot allocate {len}: {live} is live under a limit of {limit}"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        let block = self.relay.allocate(len, alignment, stream, || Ok(()));
        block.inspect_err(|_| _ = self.live_bytes.fetch_sub(len, Relaxed))
    }

    unsafe fn deallocate(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        // SAFETY: the caller of `deallocate_raw` promised it.
        let block = unsafe { self.relay.deallocate(address, stream) }?;
        self.live_bytes.fetch_sub(block.len, Relaxed);
        Ok(())
    }
}

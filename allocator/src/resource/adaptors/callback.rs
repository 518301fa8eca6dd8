//! A last chance before running out of memory.

use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Error, ErrorKind, Result, Stream};

use super::relay::Relay;
use crate::base::AllocatorBackend;
use crate::resource::MemoryResource;

/// Runs a callback when its upstream is [out of memory](ErrorKind::OutOfMemory), and tries again for as long
/// as the callback returns `true`. Other errors are returned at once. Clones share it.
///
/// The callback runs on the requesting thread with none of Pageloom's locks held, so it may free and
/// allocate. Several threads may run it at once.
///
/// If the adaptor is the upstream of a [pool](crate::resource::PoolResource), the callback must not wait for
/// another thread's request to that pool. A request that finds no room waits for the pool's calls to its
/// upstream, so the two would deadlock.
pub struct CallbackAdaptor<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

/// A request that ran out of memory.
#[derive(Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The bytes that were asked for.
    pub len: usize,
    /// What the caller gets unless there is a retry.
    pub error: Error,
    /// How often this request was retried already.
    pub retry_count: usize,
}

struct Inner<B: AllocatorBackend> {
    relay: Relay<B>,
    should_retry: Box<dyn Fn(&Failure) -> bool + Send + Sync>,
}

super::adaptor!(CallbackAdaptor);

impl<B: AllocatorBackend> CallbackAdaptor<B> {
    /// Asks `should_retry` whenever `upstream` is out of memory.
    pub fn new(
        upstream: impl MemoryResource<B>,
        should_retry: impl Fn(&Failure) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Inner { relay: Relay::new(upstream), should_retry: Box::new(should_retry) }))
    }
}

impl<B: AllocatorBackend> Inner<B> {
    fn allocate(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        let mut retry_count = 0;
        loop {
            let failure = match self.relay.allocate(len, alignment, stream, || Ok(())) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    Failure { len, error, retry_count }
                }
                result => return result,
            };
            if !(self.should_retry)(&failure) {
                return Err(failure.error);
            }
            retry_count += 1;
        }
    }

    unsafe fn deallocate(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        // SAFETY: the caller of `deallocate_raw` promised it.
        unsafe { self.relay.deallocate(address, stream) }.map(drop)
    }
}

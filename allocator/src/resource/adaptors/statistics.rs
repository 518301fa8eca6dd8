//! Counts of bytes and blocks, in total and for each scope.

use std::collections::BTreeMap;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Result, Stream};

use super::relay::Relay;
use crate::base::{AllocatorBackend, Mutex};
use crate::resource::MemoryResource;

/// Counts the blocks that are allocated through it, in total and in [scopes](Self::scope). Clones share it.
///
/// ```
/// use pageloom::resource::{Resource, StatisticsAdaptor};
///
/// let device = pageloom::open_device(0)?;
/// let statistics = StatisticsAdaptor::new(pageloom::Allocator::new(&device)?);
/// let (resource, stream) = (Resource::new(statistics.clone()), device.create_stream()?);
///
/// let _weights = resource.allocate(5000, &stream)?;
/// let step = statistics.scope();
/// drop(resource.allocate(300, &stream)?);
/// assert_eq!((step.usage().peak_live_bytes, statistics.usage().peak_live_bytes), (300, 5300));
/// # Ok::<(), pageloom::Error>(())
/// ```
pub struct StatisticsAdaptor<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

/// Counts the blocks that any thread allocates while it is open. Dropping it closes it.
#[derive(Debug)]
#[must_use = "a scope counts only until it is dropped"]
pub struct StatisticsScope<B: AllocatorBackend = AnyBackend> {
    adaptor: StatisticsAdaptor<B>,
    number: u64,
}

/// Figures of the blocks that were allocated in one scope. Bytes are those that were asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The bytes of the blocks that were not freed.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: usize,
    /// The bytes of all blocks, freed or not.
    pub total_bytes: u64,
    /// How many blocks were not freed.
    pub live_block_count: usize,
    /// The most that `live_block_count` has been.
    pub peak_live_block_count: usize,
    /// How many blocks there were, freed or not.
    pub total_block_count: u64,
}

struct Inner<B: AllocatorBackend> {
    /// A block's note is the number of the last scope that was opened before it.
    relay: Relay<B, u64>,
    scopes: Mutex<Scopes>,
}

struct Scopes {
    /// The open scopes, by number. Scope 0 has the adaptor's totals.
    open: BTreeMap<u64, Usage>,
    last: u64,
}

super::adaptor!(StatisticsAdaptor);

impl<B: AllocatorBackend> StatisticsAdaptor<B> {
    /// Counts what is allocated from `upstream` through it.
    pub fn new(upstream: impl MemoryResource<B>) -> Self {
        let scopes = Mutex::new(Scopes { open: [(0, Usage::default())].into(), last: 0 });
        Self(Arc::new(Inner { relay: Relay::new(upstream), scopes }))
    }

    /// The figures since the adaptor was made. In a forked child they are zero.
    pub fn usage(&self) -> Usage {
        self.0.usage(0)
    }

    /// Opens a scope. Scopes can nest or overlap. A block counts in every scope that is open when the block
    /// is allocated. A scope ignores the free of a block that is older than the scope.
    pub fn scope(&self) -> StatisticsScope<B> {
        let number = self.0.relay.lock(&self.0.scopes).map_or(0, |mut scopes| {
            scopes.last += 1;
            let number = scopes.last;
            scopes.open.insert(number, Usage::default());
            number
        });
        StatisticsScope { adaptor: self.clone(), number }
    }
}

impl<B: AllocatorBackend> StatisticsScope<B> {
    /// The figures since it was opened.
    pub fn usage(&self) -> Usage {
        self.adaptor.0.usage(self.number)
    }
}

impl<B: AllocatorBackend> Drop for StatisticsScope<B> {
    fn drop(&mut self) {
        let Inner { relay, scopes } = &*self.adaptor.0;
        if let Ok(mut scopes) = relay.lock(scopes) {
            scopes.open.remove(&self.number);
        }
    }
}

impl<B: AllocatorBackend> Inner<B> {
    fn usage(&self, number: u64) -> Usage {
        let scopes = self.relay.lock(&self.scopes).ok();
        scopes.and_then(|scopes| scopes.open.get(&number).copied()).unwrap_or_default()
    }

    fn allocate(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.relay.allocate(len, alignment, stream, || {
            let mut scopes = self.relay.lock(&self.scopes)?;
            for usage in scopes.open.values_mut() {
                usage.add(len);
            }
            Ok(scopes.last)
        })
    }

    unsafe fn deallocate(&self, address: Address, stream: &Stream<B>) -> Result<()> {
        // SAFETY: the caller of `deallocate_raw` promised it.
        let block = unsafe { self.relay.deallocate(address, stream) }?;
        for (_, usage) in self.relay.lock(&self.scopes)?.open.range_mut(..=block.note) {
            usage.live_bytes -= block.len;
            usage.live_block_count -= 1;
        }
        Ok(())
    }
}

impl Usage {
    fn add(&mut self, len: usize) {
        self.live_bytes += len;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.total_bytes = self.total_bytes.saturating_add(len as u64);
        self.live_block_count += 1;
        self.peak_live_block_count = self.peak_live_block_count.max(self.live_block_count);
        self.total_block_count += 1;
    }
}

//! The blocks, buffers and imports that the application refers to by address, but that are not raw blocks
//! of the allocator.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use pageloom::share::{Import, ShareableResource};
use pageloom::{Address, Allocation, Allocator, GrowableBuffer, KeepAwake, Result, Stream};

use super::pools::{Pool, pageloom_pool};
use super::process::lock;

pub(crate) enum Held {
    Block(Allocation),
    /// A buffer has a lock of its own, since a commit can wait.
    Growable(Arc<Mutex<GrowableBuffer>>, Address, usize),
    Import(Import),
}

pub(crate) struct Owned {
    pub held: Held,
    pub pool: pageloom_pool,
    /// For a block of a custom pool, the allocator that owns the pool's chunks. It is dropped after
    /// `held`.
    pub chunks: Option<Arc<Allocator>>,
    /// The resource that can export the block.
    pub shareable: Option<ShareableResource>,
    /// Never read: while it exists, the block's tag cannot sleep.
    #[expect(dead_code)]
    pub keeps_awake: Option<KeepAwake>,
    /// The block is a copy of one whose streams are unknown, so its free waits for the device.
    pub waits_for_device: bool,
    /// The block is a custom pool's chunk, so a free by address must not find it.
    pub is_chunk: bool,
}

impl Owned {
    pub(crate) fn new(held: Held, pool: pageloom_pool) -> Self {
        Self {
            held,
            pool,
            chunks: None,
            shareable: None,
            keeps_awake: None,
            waits_for_device: false,
            is_chunk: false,
        }
    }

    pub(crate) fn in_pool(block: Allocation, pool: &Pool) -> Self {
        let chunks = pool.custom().map(|custom| Arc::clone(&custom.chunks));
        Self {
            chunks,
            shareable: pool.shareable().cloned(),
            ..Self::new(Held::Block(block), pool.id())
        }
    }

    fn address(&self) -> Address {
        match &self.held {
            Held::Block(block) => block.address(),
            Held::Growable(_, address, _) => *address,
            Held::Import(import) => import.address(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match &self.held {
            Held::Block(block) => block.len(),
            Held::Growable(.., capacity) => *capacity,
            Held::Import(import) => import.len(),
        }
    }
}

/// One device's entries. No entry is dropped under the lock, since a drop can wait or call a user's
/// upstream.
#[derive(Default)]
pub(crate) struct Table {
    /// An address has several entries if it was imported twice, or starts a chunk and its first block.
    all: Mutex<HashMap<Address, Vec<Owned>>>,
    count: AtomicUsize,
}

impl Table {
    pub(crate) fn add(&self, owned: Owned) -> Address {
        let address = owned.address();
        lock(&self.all).entry(address).or_default().push(owned);
        self.count.fetch_add(1, Ordering::Release);
        address
    }

    pub(crate) fn with<T>(
        &self,
        address: Address,
        action: impl FnOnce(&mut Owned) -> T,
    ) -> Option<T> {
        if self.count.load(Ordering::Acquire) == 0 {
            return None;
        }
        lock(&self.all).get_mut(&address)?.last_mut().map(action)
    }

    pub(crate) fn remove(&self, address: Address) -> Option<Owned> {
        if self.count.load(Ordering::Acquire) == 0 {
            return None;
        }
        let mut all = lock(&self.all);
        let owned = all.get_mut(&address)?.pop_if(|owned| !owned.is_chunk)?;
        if all[&address].is_empty() {
            all.remove(&address);
        }
        self.count.fetch_sub(1, Ordering::Release);
        Some(owned)
    }

    pub(crate) fn growable(&self, address: Address) -> Option<Arc<Mutex<GrowableBuffer>>> {
        self.with(address, |owned| match &owned.held {
            Held::Growable(buffer, ..) => Some(Arc::clone(buffer)),
            _ => None,
        })?
    }

    pub(crate) fn record_stream(&self, address: Address, stream: &Stream) -> Option<Result<()>> {
        if let Some(buffer) = self.growable(address) {
            return Some(lock(&buffer).record_stream(stream));
        }
        self.with(address, |owned| match &mut owned.held {
            Held::Block(block) => block.record_stream(stream),
            // Freeing an import waits for every stream anyway.
            _ => Ok(()),
        })
    }

    /// The address, length, pool and stream of each block, except those of custom pools.
    pub(crate) fn blocks(&self) -> Vec<(Address, usize, pageloom_pool, Stream)> {
        let describe = |owned: &Owned| match &owned.held {
            Held::Block(block) if owned.chunks.is_none() => {
                Some((block.address(), block.len(), owned.pool, block.stream().clone()))
            }
            _ => None,
        };
        lock(&self.all).values().flatten().filter_map(describe).collect()
    }
}

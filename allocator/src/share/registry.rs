//! The blocks and tickets that this process has exported.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use pageloom_hal::Result;

use super::message::Refusal;
use crate::base::{Mutex, MutexGuard, PerProcess, lock};

/// An exported block of any backend. Its memory is not reused while this lives.
pub(super) trait Exported: Send + Sync {
    fn number(&self) -> u64;
    fn place(&self) -> Result<Place>;
    /// Makes a sleep save the block's bytes, even if the sleep drops the tag's other contents.
    fn claim_for_a_ticket(self: Arc<Self>) -> Claim;
    /// Keeps the block's pages where they are, so that an importer can map them.
    fn claim_for_an_import(self: Arc<Self>) -> Result<Claim, Refusal>;
    /// The offsets of the page around `offset` in the block's segment, and a function that exports the page.
    fn page(&self, offset: usize) -> Result<(Range<usize>, Export)>;
    /// The offsets and the lifetime of each of the block's pages, if they can serve later blocks too.
    fn reusable_pages(&self) -> Result<Vec<(Range<usize>, Weak<()>)>> {
        Ok(Vec::new())
    }
}

/// A claim on a block, which lasts until it is dropped.
pub(super) type Claim = Box<dyn Send>;

pub(super) type Export = Box<dyn FnOnce() -> Result<OwnedFd>>;

/// Where a block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    /// Identifies the segment. No other segment has this number while the block is held.
    pub segment: u64,
    pub segment_size: usize,
    pub offset: usize,
    pub len: usize,
}

/// The exporter's record of a ticket that keeps its block.
pub(super) struct TicketRecord {
    pub block: Arc<dyn Exported>,
    /// Set for a *sent* ticket, which keeps its block only until it is opened or withdrawn.
    pub sent: Option<Claim>,
}

/// Never drop a reference to a block under this registry's lock, since that drop can call the driver.
#[derive(Default)]
pub(super) struct Registry {
    /// Names the socket, once the thread runs.
    pub exporter: Option<u128>,
    /// The tickets that keep their blocks, by number.
    pub keeping: HashMap<u64, TicketRecord>,
    /// The blocks that were exported in place, by number. An entry does not keep its block.
    in_place: HashMap<u64, Weak<dyn Exported>>,
}

pub(super) fn registry() -> Result<MutexGuard<'static, Registry>> {
    static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();
    lock(REGISTRY.get())
}

/// Removes the record of the ticket `number`, if there is one and it is `wanted`.
pub(super) fn end_ticket(number: u64, wanted: impl FnOnce(&TicketRecord) -> bool) {
    let Ok(mut registry) = registry() else { return };
    if registry.keeping.get(&number).is_some_and(wanted) {
        let ended = registry.keeping.remove(&number);
        drop(registry);
        drop(ended);
    }
}

impl Registry {
    pub(super) fn add_in_place(&mut self, block: &Arc<dyn Exported>) {
        if self.in_place.len() == self.in_place.capacity() {
            self.in_place.retain(|_, block| block.strong_count() > 0);
            // Leave room for the map to double before the next sweep, so that sweeps take amortised constant
            // time.
            self.in_place.reserve(self.in_place.len());
        }
        self.in_place.insert(block.number(), Arc::downgrade(block));
    }

    pub(super) fn find(&self, ticket: u64, block: u64) -> Option<Arc<dyn Exported>> {
        match self.keeping.get(&ticket) {
            Some(record) => Some(Arc::clone(&record.block)),
            None => self.in_place.get(&block)?.upgrade(),
        }
    }
}

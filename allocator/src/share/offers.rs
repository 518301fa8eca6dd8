//! The blocks that importers may take from this process.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use pageloom_hal::Result;

use super::message::Refusal;
use crate::base::{Mutex, MutexGuard, PerProcess, lock};

/// A block of any backend. Its memory stays while this lives.
pub(super) trait Exported: Send + Sync {
    fn number(&self) -> u64;
    fn place(&self) -> Result<Place>;
    /// Keeps the block's bytes through a sleep that drops its tag's contents.
    fn claim_for_a_ticket(self: Arc<Self>) -> Claim;
    /// Keeps the block's pages where they are, so that an importer can map them.
    fn claim_for_an_import(self: Arc<Self>) -> Result<Claim, Refusal>;
    /// The offsets in the segment of the page around `offset`, and what exports it.
    fn page(&self, offset: usize) -> Result<(Range<usize>, Export)>;
}

/// It holds until it is dropped.
pub(super) type Claim = Box<dyn Send>;

pub(super) type Export = Box<dyn FnOnce() -> Result<OwnedFd>>;

/// Where a block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    /// No other segment has this name while the block is held.
    pub segment: u64,
    pub segment_size: usize,
    pub offset: usize,
    pub len: usize,
}

/// A ticket that keeps its block.
pub(super) struct Offer {
    pub block: Arc<dyn Exported>,
    /// It is there if the ticket was sent, and so ends when it is opened.
    pub sent: Option<Claim>,
}

/// Nothing that keeps a block may be dropped under its lock, since that can call the driver.
#[derive(Default)]
pub(super) struct Offers {
    /// Names the socket, once the thread runs.
    pub exporter: Option<u128>,
    /// By the offer's number in the ticket.
    pub keeping: HashMap<u64, Offer>,
    /// Each block that was exported in place, by its number, for as long as anything keeps it.
    in_place: HashMap<u64, Weak<dyn Exported>>,
}

pub(super) fn offers() -> Result<MutexGuard<'static, Offers>> {
    static OFFERS: PerProcess<Mutex<Offers>> = PerProcess::new();
    lock(OFFERS.get())
}

/// Ends the offer `number`, if there is one and it is `wanted`.
pub(super) fn end_offer(number: u64, wanted: impl FnOnce(&Offer) -> bool) {
    let Ok(mut offers) = offers() else { return };
    if offers.keeping.get(&number).is_some_and(wanted) {
        let ended = offers.keeping.remove(&number);
        drop(offers);
        drop(ended);
    }
}

impl Offers {
    pub(super) fn add_in_place(&mut self, block: &Arc<dyn Exported>) {
        if self.in_place.len() == self.in_place.capacity() {
            self.in_place.retain(|_, block| block.strong_count() > 0);
            // At least as many entries again come before the next sweep.
            self.in_place.reserve(self.in_place.len());
        }
        self.in_place.insert(block.number(), Arc::downgrade(block));
    }

    pub(super) fn find(&self, offer: u64, block: u64) -> Option<Arc<dyn Exported>> {
        match self.keeping.get(&offer) {
            Some(offer) => Some(Arc::clone(&offer.block)),
            None => self.in_place.get(&block)?.upgrade(),
        }
    }
}

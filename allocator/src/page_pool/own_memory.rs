//! Memory that was lent and is freed, until its streams have passed the free.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom_hal::{Address, Mapping, PlainMemory, ProcessGuard, Reservation, Result};

use crate::AllocatorBackend;
use crate::base::sync::{Mutex, MutexGuard, lock};
use crate::order::pending::Deferred;
use crate::order::point::Marker;
use crate::page_pool::Ledger;
use crate::resource::ResourceId;
use crate::segment::PageSource;

/// One mapping of a whole resource.
pub(crate) struct Placement<B: AllocatorBackend> {
    pub mapping: Mapping<B>,
    pub reservation: Reservation<B>,
    /// The reservation was made for this mapping, and is not a caller's.
    pub is_own: bool,
    /// A caller was given its memory, and may have mapped it anywhere.
    pub is_exposed: bool,
}

impl<B: AllocatorBackend> Placement<B> {
    pub(crate) fn new(mapping: Mapping<B>, reservation: Reservation<B>, is_own: bool) -> Self {
        Self { mapping, reservation, is_own, is_exposed: false }
    }

    /// Whether no caller can reach its memory, so that another block may have it.
    pub(crate) fn is_private(&self) -> bool {
        !self.is_exposed || self.mapping.memory().is_last_clone()
    }

    pub(crate) fn range(&self) -> Range<Address> {
        self.mapping.address()..self.mapping.address() + self.mapping.size()
    }
}

pub(crate) enum Loan<B: AllocatorBackend> {
    Plain(PlainMemory<B>),
    Whole(Placement<B>),
    /// A page of a growable buffer. Nobody counts on reviving it, so it goes as soon as it can.
    Page(Placement<B>),
    /// A second address of memory that is counted where its first is.
    Alias(Placement<B>),
}

pub(crate) struct Pending<B: AllocatorBackend> {
    pub loan: Loan<B>,
    pub owner: ResourceId,
    /// The id of the stream that all its markers are on, if there is only one.
    pub stream: Option<u64>,
}

impl<B: AllocatorBackend> Pending<B> {
    pub(crate) fn placement(&self) -> Option<&Placement<B>> {
        match &self.loan {
            Loan::Plain(_) => None,
            Loan::Whole(placement) | Loan::Page(placement) | Loan::Alias(placement) => {
                Some(placement)
            }
        }
    }

    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.loan, Loan::Plain(_))
    }

    fn is_page(&self) -> bool {
        matches!(self.loan, Loan::Page(_))
    }

    pub(crate) fn size(&self) -> usize {
        match &self.loan {
            Loan::Plain(memory) => memory.size(),
            Loan::Whole(placement) | Loan::Page(placement) => placement.mapping.size(),
            Loan::Alias(_) => 0,
        }
    }
}

/// An allocator has one, for all resources under its cap.
pub(crate) struct Loans<B: AllocatorBackend> {
    queue: Mutex<Queue<B>>,
    ledger: Arc<Ledger<B>>,
    process: ProcessGuard,
    /// False only if the queue has no `Loan::Page`.
    may_have_pages: AtomicBool,
}

type Queue<B> = Deferred<Pending<B>, B>;

impl<B: AllocatorBackend> Loans<B> {
    pub(crate) fn new(ledger: &Arc<Ledger<B>>) -> Self {
        let queue = Mutex::new(Deferred::new());
        let (process, may_have_pages) = (ledger.device.process(), AtomicBool::new(false));
        Self { queue, ledger: Arc::clone(ledger), process, may_have_pages }
    }

    fn queue(&self) -> Result<MutexGuard<'_, Queue<B>>> {
        self.process.check()?;
        lock(&self.queue)
    }

    /// Takes over what was lent, and live until now.
    pub(crate) fn push(&self, pending: Pending<B>, markers: Vec<Marker<B>>) {
        match self.queue() {
            Ok(mut queue) => {
                self.ledger.end_loan(pending.size());
                self.may_have_pages.fetch_or(pending.is_page(), Ordering::Relaxed);
                queue.push(pending, markers);
            }
            Err(_) => std::mem::forget(pending),
        }
    }

    /// Takes back the oldest that `fits` and that the stream `id` can use at once. One that was
    /// freed on that stream comes first, since it needs no question to the driver.
    pub(crate) fn revive(
        &self,
        id: u64,
        fits: impl Fn(&Pending<B>) -> bool,
    ) -> Result<Option<Loan<B>>> {
        let queue = &mut self.queue()?;
        let found = queue
            .take_first(|entry| entry.item.stream == Some(id) && fits(&entry.item))
            .or_else(|| {
                queue.take_first(|entry| fits(&entry.item) && entry.has_passed().unwrap_or(false))
            });
        Ok(found.map(|entry| entry.item.loan))
    }

    /// Takes back a removed alias that `fits`, passed or not.
    pub(crate) fn revive_alias(
        &self,
        fits: impl Fn(&Placement<B>) -> bool,
    ) -> Result<Option<Placement<B>>> {
        let found = self
            .queue()?
            .take_first(|entry| matches!(&entry.item.loan, Loan::Alias(old) if fits(old)));
        Ok(match found.map(|entry| entry.item.loan) {
            Some(Loan::Alias(alias)) => Some(alias),
            _ => None,
        })
    }

    /// Takes back the pages that are `wanted`, passed or not.
    pub(crate) fn revive_pages(
        &self,
        wanted: impl Fn(&Pending<B>) -> bool,
    ) -> Result<Vec<Placement<B>>> {
        let pages = self.queue()?.take_all(|pending| pending.is_page() && wanted(pending));
        let placement = |pending: Pending<B>| match pending.loan {
            Loan::Page(placement) => Some(placement),
            _ => None,
        };
        Ok(pages.into_iter().filter_map(placement).collect())
    }

    /// Gives back the pages whose streams have passed, so that new memory takes their place.
    #[inline]
    pub(crate) fn finish_ready_pages(&self) -> Result<()> {
        if self.may_have_pages.load(Ordering::Relaxed) {
            if let Err(error) = self.finish_ready(Pending::is_page) {
                // The request that asked may well be served without them.
                tracing::warn!(%error, "a growable buffer's page was not given back");
            }
            let queue = self.queue()?;
            let any = queue.iter().any(|entry| entry.item.is_page());
            self.may_have_pages.store(any, Ordering::Relaxed);
        }
        Ok(())
    }

    pub(crate) fn pending_bytes(&self, wanted: impl Fn(&Pending<B>) -> bool) -> usize {
        let sizes = |queue: MutexGuard<'_, Queue<B>>| {
            queue
                .iter()
                .map(|entry| &entry.item)
                .filter(|item| wanted(item))
                .map(Pending::size)
                .sum()
        };
        self.queue().map_or(0, sizes)
    }

    /// Gives back all that is `wanted` and that its streams have passed, and says whether there was
    /// any. What the driver refuses stays counted as held, and does not keep the rest. A mapping is
    /// tried again the next time.
    pub(crate) fn finish_ready(&self, wanted: impl Fn(&Pending<B>) -> bool) -> Result<bool> {
        let mut queue = self.queue()?;
        let (passed, mut result) = queue.take_passed(None, wanted);
        let (any, mut plain) = (!passed.is_empty(), Vec::new());
        for pending in passed {
            let is_counted = pending.size() > 0;
            let (placement, again): (_, fn(_) -> _) = match pending.loan {
                Loan::Plain(memory) => {
                    plain.push(memory);
                    continue;
                }
                Loan::Whole(placement) => (placement, Loan::Whole),
                Loan::Page(placement) => (placement, Loan::Page),
                Loan::Alias(placement) => (placement, Loan::Alias),
            };
            let memory = is_counted.then(|| placement.mapping.memory().clone());
            result = result.and(match placement.mapping.try_unmap() {
                Ok(()) => memory.map_or(Ok(()), |memory| self.ledger.give_back(memory)),
                Err((mapping, error)) => {
                    let loan = again(Placement { mapping, ..placement });
                    queue.push(Pending { loan, ..pending }, Vec::new());
                    Err(error)
                }
            });
        }
        // The driver's free may wait for the whole device.
        drop(queue);
        for memory in plain {
            let size = memory.size();
            result = result.and(memory.free().map(|()| self.ledger.refund(size)));
        }
        let released = self.ledger.release_held_elsewhere();
        result.and(released).map(|released| any || released)
    }

    /// Waits for the oldest that is `wanted`, with no lock held, and gives back what is ready then.
    /// Says whether there was one.
    pub(crate) fn finish_oldest(&self, wanted: impl Fn(&Pending<B>) -> bool) -> Result<bool> {
        let queue = self.queue()?;
        let oldest = queue.iter().find(|entry| wanted(&entry.item));
        let Some(markers) = oldest.map(|entry| entry.markers.clone()) else { return Ok(false) };
        drop(queue);
        markers.iter().try_for_each(Marker::wait)?;
        self.finish_ready(wanted).map(|_| true)
    }

    /// Waits for all that is `wanted`, and gives it back.
    pub(crate) fn drain(&self, wanted: impl Fn(&Pending<B>) -> bool) -> Result<()> {
        let queue = self.queue()?;
        let entries = queue.iter().filter(|entry| wanted(&entry.item));
        let markers: Vec<_> = entries.flat_map(|entry| entry.markers.clone()).collect();
        drop(queue);
        markers.iter().try_for_each(Marker::wait)?;
        self.finish_ready(wanted).map(drop)
    }
}

impl<B: AllocatorBackend> Drop for Loans<B> {
    fn drop(&mut self) {
        let Err(error) = self.drain(|_| true) else { return };
        // Work may still use what is left.
        let queue = self.queue.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        std::mem::forget(std::mem::replace(queue, Deferred::new()));
        if self.process.check().is_ok() {
            tracing::warn!(%error, "freed memory was leaked");
        }
    }
}

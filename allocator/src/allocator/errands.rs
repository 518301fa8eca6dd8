//! What the pool asks to be done without its lock, and the memory that it lends.

use pageloom_hal::{Device, ErrorKind, PhysicalMemory, Result};

use super::Allocator;
use crate::order::point::Marker;
use crate::page_pool::own_memory::Loans;
use crate::page_pool::upstream_calls::Ended;
use crate::page_pool::{Attempt, Errand, Ledger, Pool, Tries};
use crate::segment::PageSource;
use crate::{Allocation, AllocatorBackend};

impl<B: AllocatorBackend> Allocator<B> {
    /// Repeats `attempt`, which needs `size` bytes, and runs its errands in between.
    pub(super) fn until_done<T>(
        &self,
        size: usize,
        mut attempt: impl FnMut(&mut Pool<B>, &Tries) -> Result<Attempt<T, B>>,
    ) -> Result<T> {
        let (mut tries, trips, mut seen) = (Tries::default(), &self.0.trips, Ended::default());
        self.0.loans.finish_ready_pages()?;
        loop {
            let mut pool = self.pool()?;
            if std::mem::replace(&mut seen, trips.ended()).releases != seen.releases {
                // The upstream has more room than when it refused.
                tries.refusal = None;
            }
            let outcome = attempt(&mut pool, &tries);
            let _trip = match outcome {
                Ok(Attempt::Needs(Errand::Grow { .. })) => Some(trips.begin_growth()),
                Ok(Attempt::Needs(Errand::Release(_))) => Some(trips.begin_release()),
                _ => None,
            };
            drop(pool);
            match outcome {
                Ok(Attempt::Done(value)) => return Ok(value),
                Ok(Attempt::Needs(Errand::Wait(_))) if self.finish_ready_loans()? => {}
                Ok(Attempt::Needs(Errand::Wait(markers))) => {
                    markers.iter().try_for_each(Marker::wait)?;
                    tries.wait_count += 1;
                }
                Ok(Attempt::Needs(Errand::Grow { least, most })) => match self.grow(least, most) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        tries.refusal = Some(error)
                    }
                    result => result?,
                },
                Ok(Attempt::Needs(Errand::Release(chunks))) => _ = self.release_chunks(chunks)?,
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                Err(_) if self.finish_a_loan(size)? => tries.refusal = None,
                Err(_) if size <= self.0.ledger.cap_bytes() && trips.wait_past(seen) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives back freed loans that are ready, or else waits for the oldest, unless `size` bytes
    /// would not fit even without any. Says whether it did.
    fn finish_a_loan(&self, size: usize) -> Result<bool> {
        let stats = self.pool()?.stats()?;
        if (stats.live_bytes - stats.sleeping_bytes).saturating_add(size) > stats.cap_bytes {
            return Ok(false);
        }
        Ok(self.finish_ready_loans()?
            || (self.may_synchronize()? && self.0.loans.finish_oldest(|_| true)?))
    }

    fn finish_ready_loans(&self) -> Result<bool> {
        let may_synchronize = self.may_synchronize()?;
        self.0.loans.finish_ready(|pending| may_synchronize || !pending.is_plain())
    }

    /// Gets a chunk from the upstream. The ledger was charged `most`.
    fn grow(&self, least: usize, most: usize) -> Result<()> {
        if let Some(upstream) = &self.0.upstream {
            let chunk = upstream.take(least, most, &self.0.ledger)?;
            self.pool()?.add_chunk(chunk);
        }
        Ok(())
    }

    pub(crate) fn add_first_chunk(&self, bytes: usize) -> Result<()> {
        self.0.ledger.charge(bytes)?;
        self.grow(bytes, bytes)
    }

    pub(super) fn release_chunks(&self, chunks: Vec<Allocation<B>>) -> Result<usize> {
        let upstream = self.0.upstream.as_ref().filter(|_| !chunks.is_empty());
        upstream.map_or(Ok(0), |upstream| upstream.give_back(chunks, &self.0.ledger))
    }

    /// Makes room for `size` bytes that `create` charges to the ledger. They count as live.
    pub(crate) fn lend<T>(
        &self,
        size: usize,
        create: impl Fn(&Ledger<B>) -> Result<T>,
    ) -> Result<T> {
        self.until_done(size, |pool, tries| pool.lend(size, tries, &create))
    }

    /// Counts a freed loan as live again.
    pub(crate) fn renew_loan(&self, size: usize) -> Result<()> {
        self.pool()?.count_loan(size)
    }

    pub(crate) fn peers(&self) -> Result<Vec<Device<B>>> {
        Ok(self.pool()?.peers().to_vec())
    }

    pub(crate) fn loans(&self) -> &Loans<B> {
        &self.0.loans
    }

    /// Whether the host may wait for the whole device, as a driver's free does.
    pub(crate) fn may_synchronize(&self) -> Result<bool> {
        self.pool()?.may_synchronize()
    }
}

impl<B: AllocatorBackend> PageSource<B> for Allocator<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        self.until_done(size, |pool, tries| pool.lend_page(size, tries))
    }

    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        self.0.ledger.end_loan(page.size());
        self.0.ledger.give_back(page)
    }
}

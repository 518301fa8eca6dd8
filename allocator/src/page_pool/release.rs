//! Taking idle pages out of the lanes: for the driver, or for what is lent.

use pageloom_hal::{ErrorKind, PhysicalMemory, Result};

use super::survey::{Piece, Readiness, page_bytes};
use super::world::World;
use super::{Attempt, Ledger, Tries};
use crate::AllocatorBackend;
use crate::segment::PageSource;

impl<B: AllocatorBackend> World<'_, B> {
    /// Unmaps an idle page whose fence has passed, everywhere. If that fails, it stays at home.
    pub(super) fn evict_page(&mut self, piece: &Piece) -> Result<PhysicalMemory<B>> {
        debug_assert!(piece.is_page && piece.readiness == Readiness::Passed);
        self.store.views.forget_page(piece.page.start, &mut self.store.addresses)?;
        let memory = self.store.addresses.detach(piece.page.start)?;
        self.lanes[piece.lane].arena(piece.class).take(piece.page.start..piece.page.end);
        Ok(memory)
    }

    /// Unmaps views that nothing uses, until `keep` spare mappings are left.
    pub(super) fn evict_views(&mut self, keep: usize) -> Result<()> {
        let in_use = |view| self.lanes.iter().any(|lane| lane.uses_view(view));
        self.store.views.evict(keep, in_use, &mut self.store.addresses)
    }

    fn release(&mut self, piece: &Piece) -> Result<()> {
        let memory = self.evict_page(piece)?;
        self.store.ledger.give_back(memory).map_err(|error| error.context("a page was leaked"))
    }

    fn passed_pages(&self) -> Vec<Piece> {
        let mut pieces = self.survey(None);
        // The pages of a chunk leave only all together.
        pieces.retain(|piece| piece.readiness == Readiness::Passed && piece.page.group == 0);
        pieces
    }

    /// Gives back every page, view and segment that nothing uses, and returns the pages' bytes.
    /// One that the driver refuses does not keep the others.
    pub(super) fn release_idle_pages(&mut self) -> Result<usize> {
        self.store.addresses.retry_stuck();
        let mut result = self.evict_views(0);
        let pages = self.passed_pages();
        for piece in pages.iter().rev() {
            result = result.and(self.release(piece));
        }
        // The driver would hand the same addresses out again.
        if !self.store.policy.settings.guard {
            self.store.addresses.free_empty_segments();
        }
        result.map(|()| page_bytes(&pages))
    }

    /// A page of `size` bytes for a segment: an idle one, or a new one in place of idle ones.
    pub(super) fn lend_page(
        &mut self,
        size: usize,
        tries: &Tries,
    ) -> Result<Attempt<PhysicalMemory<B>, B>> {
        self.refresh(None)?;
        let Some(piece) = self.passed_pages().into_iter().rfind(|piece| piece.size() == size)
        else {
            return self.lend(size, tries, |ledger| ledger.take(size));
        };
        let page = self.evict_page(&piece)?;
        self.count_loan(size);
        Ok(Attempt::Done(page))
    }

    /// Makes room for `size` bytes that `create` charges, and counts them as live.
    pub(super) fn lend<T>(
        &mut self,
        size: usize,
        tries: &Tries,
        create: impl Fn(&Ledger<B>) -> Result<T>,
    ) -> Result<Attempt<T, B>> {
        self.with_room(size, tries, |world| {
            create(&world.store.ledger).inspect(|_| world.count_loan(size))
        })
    }

    /// Releases idle pages until `create` can charge `size` bytes, and stay within the budget.
    pub(super) fn with_room<T>(
        &mut self,
        size: usize,
        tries: &Tries,
        create: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<Attempt<T, B>> {
        self.refresh(None)?;
        let budget = self.store.policy.budget(self.bytes_in_use().saturating_add(size)).total;
        let (mut idle, mut refusal) = (self.passed_pages(), None);
        while self.room() + page_bytes(&idle) >= size {
            let within_budget = self.store.ledger.held_bytes() + size <= budget;
            if self.room() >= size && (within_budget || idle.is_empty()) {
                match create(self) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => refusal = Some(error),
                    result => return result.map(Attempt::Done),
                }
            }
            let Some(piece) = idle.pop() else { break };
            self.release(&piece)?;
        }
        let could_fit = self.could_fit(size);
        let mut make_room = || self.release_chunks().or_else(|| self.wait_on_host(None, tries));
        let errand = if could_fit { make_room() } else { None };
        errand.map(Attempt::Needs).ok_or_else(|| self.out_of_memory(size, refusal))
    }
}

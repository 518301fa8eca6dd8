//! Taking idle pages out of the lanes: for the driver, or for a segment.

use pageloom_hal::{ErrorKind, PhysicalMemory, Result};

use super::Attempt;
use super::survey::{Piece, Readiness, page_bytes};
use super::world::World;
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
        pieces.retain(|piece| piece.readiness == Readiness::Passed);
        pieces
    }

    /// Gives back every page, view and segment that nothing uses, and returns the pages' bytes.
    /// One that the driver refuses does not keep the others.
    pub(super) fn release_idle_pages(&mut self) -> Result<usize> {
        let mut result = self.evict_views(0);
        let pages = self.passed_pages();
        for piece in pages.iter().rev() {
            result = result.and(self.release(piece));
        }
        self.store.addresses.free_empty_segments();
        result.map(|()| page_bytes(&pages))
    }

    /// A page of `size` bytes for a segment: an idle one, or a new one in place of idle ones.
    pub(super) fn lend(&mut self, size: usize) -> Result<Attempt<PhysicalMemory<B>, B>> {
        self.refresh(None)?;
        let mut idle = self.passed_pages();
        if let Some(piece) = idle.iter().rfind(|piece| piece.size() == size) {
            return self.evict_page(piece).map(Attempt::Done);
        }
        let mut refusal = None;
        while self.room() + page_bytes(&idle) >= size {
            if self.room() >= size {
                match self.store.ledger.take(size) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => refusal = Some(error),
                    result => return result.map(Attempt::Done),
                }
            }
            let Some(piece) = idle.pop() else { break };
            self.release(&piece)?;
        }
        self.wait_on_host(None).ok_or_else(|| self.out_of_memory(size, refusal))
    }
}

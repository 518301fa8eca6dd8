//! The debug mode, in which each block has pages of its own between unmapped ones.

use pageloom_hal::Result;

use super::Pool;
use super::miss::{Miss, Step};
use crate::AllocatorBackend;
use crate::base::sync::{Mutex, lock};
use crate::lane::{Class, Place, Placed};
use crate::mapper::Zone;
use crate::order::point::Marker;

impl<B: AllocatorBackend> Miss<'_, '_, B> {
    /// Puts the block at the end of a new page. Pages go up through the addresses, so that those of
    /// a freed block stay unmapped for as long as possible.
    pub(super) fn place_guarded(&mut self) -> Step {
        self.world.refresh(Some(self.own))?;
        self.world.release_idle_pages()?;
        let gap = self.world.store.policy.settings.granule;
        let size = self.request.padded().next_multiple_of(gap);
        if size > self.world.room() {
            return Ok(None);
        }
        let store = &mut *self.world.store;
        let ahead = store.addresses.holes(Zone::Large).find_map(|hole| {
            let start = store.next_guarded.max(hole.start + gap);
            (start + size + gap <= hole.end).then_some(start)
        });
        let start = match ahead {
            Some(start) => start,
            None => store.addresses.find_hole(Zone::Large, size + 2 * gap)?.start + gap,
        };
        store.next_guarded = start + size;
        self.create_pages(Class::Large, start, &[size])?;

        let address = (start + size - self.request.size()) & !(self.request.alignment - 1);
        let arena = self.world.lanes[self.own].arena(Class::Large);
        let block = arena.claim(address..address + self.request.size());
        Ok(block.map(|block| Placed { place: Place::Home(Class::Large, block), address }))
    }
}

impl<B: AllocatorBackend> Pool<B> {
    /// Waits for the work before each free, and unmaps the blocks. What cannot be waited for now, as
    /// during a capture, is unmapped by a later request or free.
    #[cold]
    pub(crate) fn unmap_freed_blocks(pool: &Mutex<Self>) {
        let unmap = || -> Result<_> {
            let markers = lock(pool)?.markers_behind_frees()?;
            markers.iter().try_for_each(Marker::wait)?;
            lock(pool)?.trim()
        };
        if let Err(error) = unmap() {
            tracing::warn!(%error, "a freed block is still mapped");
        }
    }
}

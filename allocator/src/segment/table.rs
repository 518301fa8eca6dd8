//! Changes to a segment's table, a page at a time. The allocator uses them with pages of any size.

use std::ops::Range;

use pageloom_hal::{
    Access, Device, Error, Mapping, PeerGroup, PhysicalMemory, Reservation, Result,
    VirtualMemoryBackend,
};

use super::ExpandableSegment;

impl<B: VirtualMemoryBackend> ExpandableSegment<B> {
    /// Lets `peer` read and write every page, whether mapped before or after.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `peer` cannot reach this device's memory, or the driver's
    /// error. The peer then has no access.
    pub fn add_peer(&mut self, peer: &Device<B>) -> Result<()> {
        self.peers.add(peer).map(drop)
    }

    /// Gives access to all peers of `group`, including later ones. The segment must have no pages yet.
    pub(crate) fn with_peers(mut self, group: &PeerGroup<B>) -> Self {
        self.peers = group.clone();
        self
    }

    /// The offsets of each page, in order.
    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.table.iter().map(|(&offset, page)| offset..offset + page.size())
    }

    /// The offsets of each page that lies wholly within `range`.
    pub(crate) fn pages_within(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let pages = self.table.range(range.clone()).map(|(&at, page)| at..at + page.size());
        pages.filter(|page| page.end <= range.end).collect()
    }

    pub(crate) fn reservation(&self) -> &Reservation<B> {
        &self.reservation
    }

    /// Takes the page at `offset` out of the table, still mapped.
    pub(crate) fn take_out(&mut self, offset: usize) -> Option<Mapping<B>> {
        self.table.remove(&offset)
    }

    /// Sets what the device and its peers may do with the page at `offset`.
    pub(crate) fn set_access(&mut self, offset: usize, access: Access) -> Result<()> {
        let page =
            self.table.get_mut(&offset).ok_or_else(|| Error::invalid("no page starts there"))?;
        page.set_access_with_peers(access)
    }

    /// Undoes `take_out`, and returns the page's offsets.
    pub(crate) fn put_back(&mut self, mapping: Mapping<B>) -> Range<usize> {
        let slot = self.offsets_of(&mapping);
        self.table.insert(slot.start, mapping);
        slot
    }

    /// Takes the page at `offset` out of the table, and leaves it to `retry_stuck`.
    pub(crate) fn set_stuck(&mut self, offset: usize) {
        self.stuck.extend(self.table.remove(&offset));
    }

    pub(crate) fn page_at(&self, offset: usize) -> Option<&PhysicalMemory<B>> {
        self.table.get(&offset).map(Mapping::memory)
    }

    pub(crate) fn page_around(&self, offset: usize) -> Option<&Mapping<B>> {
        let (start, page) = self.table.range(..=offset).next_back()?;
        (offset - start < page.size()).then_some(page)
    }

    /// The addresses of the mappings that the driver has refused to unmap.
    pub(crate) fn stuck_addresses(&self) -> impl Iterator<Item = Range<usize>> {
        let start = |mapping: &Mapping<B>| mapping.address().0 as usize;
        self.stuck.iter().map(move |mapping| start(mapping)..start(mapping) + mapping.size())
    }

    /// Maps a page from the source at each of the vacant `slots`. After an error, all are vacant again.
    pub(crate) fn fill(&mut self, slots: &[Range<usize>]) -> Result<()> {
        for (done, slot) in slots.iter().enumerate() {
            if let Err(error) =
                self.source.take(slot.len()).and_then(|page| self.attach(slot.start, page))
            {
                for slot in slots[..done].iter().rev() {
                    self.roll_back(slot.start);
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// Maps `page` at `offset`, for this device and its peers. On failure the page goes back to the source.
    pub(crate) fn attach(&mut self, offset: usize, page: PhysicalMemory<B>) -> Result<()> {
        self.retry_stuck();
        let mut mapping = match self.reservation.map(offset, &page, Access::None) {
            Ok(mapping) => mapping,
            Err(error) => {
                // The caller reports the earlier error. A page that is not released still counts as held.
                let _ = self.source.give_back(page);
                return Err(error);
            }
        };
        drop(page);
        let granted = mapping.set_access(self.device(), Access::ReadWrite);
        let granted = granted.and_then(|()| mapping.join(&self.peers));
        match granted {
            Ok(()) => _ = self.table.insert(offset, mapping),
            Err(_) => self.discard(mapping),
        }
        granted
    }

    /// Unmaps the page at `offset`, and returns it. On failure the page stays mapped and in the table.
    pub(crate) fn detach(&mut self, offset: usize) -> Result<PhysicalMemory<B>> {
        let mapping =
            self.table.remove(&offset).ok_or_else(|| Error::invalid("no page starts there"))?;
        let page = mapping.memory().clone();
        mapping.try_unmap().map(|()| page).map_err(|(mapping, error)| {
            self.table.insert(offset, mapping);
            error
        })
    }

    /// Unmaps the page at `offset`, and gives it to the source.
    pub(crate) fn vacate(&mut self, offset: usize) -> Result<()> {
        let page = self.detach(offset)?;
        self.source.give_back(page)
    }

    /// Removes a page that was never used. If the unmap fails, the page moves from the table to `stuck`.
    pub(crate) fn roll_back(&mut self, offset: usize) {
        if let Some(mapping) = self.table.remove(&offset) {
            self.discard(mapping);
        }
    }

    fn discard(&mut self, mapping: Mapping<B>) {
        let page = mapping.memory().clone();
        match mapping.try_unmap() {
            // The caller reports the earlier error. A page that is not released still counts as held.
            Ok(()) => _ = self.source.give_back(page),
            Err((mapping, _)) => self.stuck.push(mapping),
        }
    }

    /// Tries again to unmap the `stuck` mappings.
    pub(crate) fn retry_stuck(&mut self) {
        for mapping in std::mem::take(&mut self.stuck) {
            self.discard(mapping);
        }
    }

    fn offsets_of(&self, mapping: &Mapping<B>) -> Range<usize> {
        let offset = (mapping.address().0 - self.address().0) as usize;
        offset..offset + mapping.size()
    }
}

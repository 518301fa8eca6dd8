//! Views: pages whose homes are apart, mapped once more side by side.
//!
//! A block in a view always starts in its first page, so it uses a prefix of the view. Therefore
//! once a page's last use has passed, so has that of the view's addresses from this page on.

use std::ops::Range;

use pageloom_hal::{Result, VirtualMemoryBackend};

use crate::mapper::{Addresses, Zone};

pub(crate) struct View {
    pub address: usize,
    pub size: usize,
    /// The home of each page, in the view's order.
    pub homes: Vec<Range<usize>>,
    last_used: u64,
}

#[derive(Default)]
pub(crate) struct Views {
    /// Oldest first. A request takes the first that it can use, so a new view changes no choice
    /// that was made before it, and a job that repeats itself needs no further ones.
    views: Vec<View>,
    clock: u64,
}

impl Views {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &View> {
        self.views.iter()
    }

    pub(crate) fn mark_used(&mut self, address: usize) {
        self.clock += 1;
        let clock = self.clock;
        self.views
            .iter_mut()
            .filter(|view| view.address == address)
            .for_each(|view| view.last_used = clock);
    }

    /// Maps the pages at `homes` side by side, all or none.
    pub(crate) fn create<B: VirtualMemoryBackend>(
        &mut self,
        homes: Vec<Range<usize>>,
        addresses: &mut Addresses<B>,
    ) -> Result<usize> {
        let size = homes.iter().map(Range::len).sum();
        let address = addresses.find_hole(Zone::Views, size)?.start;
        let mut slots: Vec<Range<usize>> = Vec::new();
        for home in &homes {
            let start = slots.last().map_or(address, |slot| slot.end);
            if let Err(error) =
                addresses.page_at(home.start).and_then(|page| addresses.attach(start, page))
            {
                slots.into_iter().for_each(|slot| addresses.roll_back(slot));
                return Err(error);
            }
            slots.push(start..start + home.len());
        }
        self.views.push(View { address, size, homes, last_used: self.clock });
        Ok(address)
    }

    /// Unmaps every spare mapping of the page at `home`, whose last use has passed.
    pub(crate) fn forget_page<B: VirtualMemoryBackend>(
        &mut self,
        home: usize,
        addresses: &mut Addresses<B>,
    ) -> Result<()> {
        let shortened = self.views.iter_mut().try_for_each(|view| {
            let index = view.homes.iter().position(|page| page.start == home);
            index.map_or(Ok(()), |index| view.truncate(index, addresses))
        });
        self.views.retain(|view| !view.homes.is_empty());
        shortened
    }

    /// Unmaps views that are not `in_use`, least recently used first, until `keep` mappings are left.
    pub(crate) fn evict<B: VirtualMemoryBackend>(
        &mut self,
        keep: usize,
        in_use: impl Fn(usize) -> bool,
        addresses: &mut Addresses<B>,
    ) -> Result<()> {
        if addresses.mapping_count(Zone::Views) <= keep {
            return Ok(());
        }
        let mut unused: Vec<_> =
            self.views.iter_mut().filter(|view| !in_use(view.address)).collect();
        unused.sort_by_key(|view| view.last_used);
        let evicted = unused.into_iter().try_for_each(|view| {
            if addresses.mapping_count(Zone::Views) <= keep {
                Ok(())
            } else {
                view.truncate(0, addresses)
            }
        });
        self.views.retain(|view| !view.homes.is_empty());
        evicted
    }
}

impl View {
    /// Unmaps from the end until `page_count` pages are left.
    fn truncate<B: VirtualMemoryBackend>(
        &mut self,
        page_count: usize,
        addresses: &mut Addresses<B>,
    ) -> Result<()> {
        while let Some(last) = self.homes[page_count..].last() {
            addresses.detach(self.address + self.size - last.len())?;
            self.size -= last.len();
            self.homes.pop();
        }
        Ok(())
    }
}

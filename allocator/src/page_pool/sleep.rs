//! A tag's pages, on their way to the driver and back.
//!
//! A sleeping lane keeps its pages on paper, and their slots are set aside. Which of them have
//! memory behind them stands in the segments alone, so a step that fails can simply be taken again.

use std::ops::Range;

use pageloom_hal::Result;

use super::world::World;
use super::{Attempt, Pool, Tries};
use crate::AllocatorBackend;
use crate::fit::Page;
use crate::lane::{Class, Domain};
use crate::plan::policy::LARGEST_PAGE;
use crate::segment::{PageSource, runs};

/// A wake makes pages of up to this part of a lane. Few large ones come back sooner than many small.
const WOKEN_PAGES: usize = 64;

impl<B: AllocatorBackend> Pool<B> {
    /// While a tag is asleep, it serves no request, and no page leaves it or joins it.
    pub(crate) fn set_asleep(&mut self, tag: Domain, asleep: bool) -> Result<()> {
        self.with_world(|world| {
            if asleep {
                // Nobody sleeps during a capture.
                world.forget_captures();
                world.refresh(None)?;
            }
            world.store.sleeping.retain(|sleeping| *sleeping != tag);
            world.store.sleeping.extend(asleep.then_some(tag));
            let lanes = world.lanes.iter_mut().filter(|lane| lane.lane.domain == tag);
            lanes.for_each(|lane| lane.asleep = asleep);
            let in_use = world.bytes_in_use();
            world.store.policy.note_in_use(in_use);
            Ok(())
        })
    }

    /// The addresses of the tag's pages that a block lies in, in runs.
    pub(crate) fn runs_in_use(&mut self, tag: Domain) -> Result<Vec<Range<usize>>> {
        self.with_world(|world| {
            let lanes = world.lanes.iter().filter(|lane| lane.lane.domain == tag);
            let mut used = Vec::new();
            for (_, arena) in lanes.flat_map(|lane| lane.arenas()) {
                let idle = arena.free_blocks().flat_map(|(_, idle)| idle);
                let mut idle: Vec<_> = idle.map(|page| page.start).collect();
                idle.sort_unstable();
                let pages = arena.pages().iter().map(Page::range);
                used.extend(pages.filter(|page| idle.binary_search(&page.start).is_err()));
            }
            used.sort_by_key(|page| page.start);
            Ok(runs(used))
        })
    }

    /// Gives the memory of a sleeping tag to the driver. No work uses it. A page that the driver
    /// refuses does not keep the others.
    pub(crate) fn release_sleeping(&mut self, tag: Domain) -> Result<()> {
        self.with_world(|world| {
            let pages = world.pages_of(tag, true);
            let released = pages.into_iter().map(|page| world.release_sleeper(page));
            let result = released.fold(Ok(()), Result::and);
            world.forget_idle_sleepers();
            result
        })
    }

    /// The bytes that `refill` needs at most.
    pub(crate) fn missing_bytes(&mut self, tag: Domain) -> Result<usize> {
        self.with_world(|world| {
            world.store.addresses.retry_stuck();
            world.forget_idle_sleepers();
            Ok(world.pages_of(tag, false).iter().map(Range::len).sum())
        })
    }

    /// Puts memory behind each page of a sleeping tag that has none, or behind none of them.
    pub(crate) fn refill(
        &mut self,
        tag: Domain,
        size: usize,
        tries: &Tries,
    ) -> Result<Attempt<(), B>> {
        self.with_world(|world| world.with_room(size, tries, |world| world.refill(tag)))
    }
}

impl<B: AllocatorBackend> World<'_, B> {
    /// The tag's pages that have memory, or those that have none.
    fn pages_of(&mut self, tag: Domain, with_memory: bool) -> Vec<Range<usize>> {
        let lanes = self.lanes.iter().filter(|lane| lane.lane.domain == tag);
        let pages = lanes.flat_map(|lane| lane.arenas()).flat_map(|(_, arena)| arena.pages());
        let addresses = &mut self.store.addresses;
        pages
            .filter(|page| addresses.has_page_at(page.start) == with_memory)
            .map(Page::range)
            .collect()
    }

    fn release_sleeper(&mut self, page: Range<usize>) -> Result<()> {
        self.store.views.forget_page(page.start, &mut self.store.addresses)?;
        let memory = self.store.addresses.detach(page.start)?;
        self.store.addresses.set_aside(page, true);
        self.store.ledger.give_back(memory).map_err(|error| error.context("a page was leaked"))
    }

    /// Frees the slots of sleeping pages whose last block is gone.
    pub(super) fn forget_idle_sleepers(&mut self) {
        let addresses = &mut self.store.addresses;
        for lane in self.lanes.iter_mut().filter(|lane| lane.asleep) {
            for class in [Class::Small, Class::Large] {
                let arena = lane.arena(class);
                let idle = arena.free_blocks().flat_map(|(_, idle)| idle).map(Page::range);
                for page in idle.collect::<Vec<_>>() {
                    if !addresses.has_page_at(page.start) {
                        addresses.set_aside(page.clone(), false);
                        arena.take(page);
                    }
                }
            }
        }
    }

    fn refill(&mut self, tag: Domain) -> Result<()> {
        self.join_sleepers(tag);
        let (pages, addresses) = (self.pages_of(tag, false), &mut self.store.addresses);
        for (done, page) in pages.iter().enumerate() {
            if let Err(error) = addresses.fill(std::slice::from_ref(page)) {
                pages[..done].iter().rev().for_each(|page| addresses.roll_back(page.clone()));
                return Err(error);
            }
        }
        pages.into_iter().for_each(|page| addresses.set_aside(page, false));
        Ok(())
    }

    fn join_sleepers(&mut self, tag: Domain) {
        let before = self.pages_of(tag, false);
        let store = &mut *self.store;
        for lane in self.lanes.iter_mut().filter(|lane| lane.lane.domain == tag) {
            let usual = (lane.page_bytes() / WOKEN_PAGES).min(LARGEST_PAGE);
            let most = store.policy.settings.page_bytes.unwrap_or(usual);
            lane.arena(Class::Large)
                .join_pages(most, |page| !store.addresses.has_page_at(page.start));
        }
        for (pages, is_aside) in [(before, false), (self.pages_of(tag, false), true)] {
            pages.into_iter().for_each(|page| self.store.addresses.set_aside(page, is_aside));
        }
    }
}

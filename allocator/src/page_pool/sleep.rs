//! A tag's pages, on their way to the driver and back.
//!
//! A sleeping lane keeps its pages on paper, so their addresses stay taken. Which of them have
//! memory behind them stands in the segments alone, so a step that fails can simply be taken again.
//! Host pages take none of the device's memory, and stay as they are.

use std::ops::Range;

use pageloom_hal::Result;

use super::lanes::Lanes;
use super::mover::Mover;
use super::{PagePool, retry};
use crate::base::{AllocatorBackend, ResourceId, Tier};
use crate::plan::{LARGEST_PAGE, LaneId};
use crate::segment::runs;

/// A wake makes pages of up to this part of a lane. Few large ones come back sooner than many small.
const WOKEN_PAGES: usize = 64;

pub(crate) struct TagPages<'a, B: AllocatorBackend> {
    pub(super) pool: &'a PagePool<B>,
    pub(super) tag: ResourceId,
}

impl<B: AllocatorBackend> TagPages<'_, B> {
    /// While a tag is asleep, it serves no request, and no page leaves it or joins it.
    pub(crate) fn set_asleep(&self, asleep: bool) -> Result<()> {
        // With the mapper lock, no miss has taken any of the tag's pages.
        let _mover = asleep.then(|| self.pool.mover()).transpose()?;
        let mut lanes = self.pool.lanes()?;
        if asleep {
            lanes.refresh(None, None, false)?;
        }
        lanes.sleeping.retain(|sleeping| *sleeping != self.tag);
        lanes.sleeping.extend(asleep.then_some(self.tag));
        lanes.each(|lane| {
            if lane.lane.pool.tag == Some(self.tag) {
                (lane.is_asleep, lane.has_no_work) = (asleep, false);
            }
            Ok(())
        })
    }

    pub(super) fn lanes(&self, lanes: &Lanes<B>) -> Vec<LaneId> {
        let own = lanes.all.values().filter(|lane| lane.pool.tag == Some(self.tag));
        own.map(|lane| lane.id).collect()
    }

    pub(crate) fn bytes(&self) -> Result<usize> {
        let lanes = self.pool.lanes()?;
        Ok(self.lanes(&lanes).iter().map(|id| lanes.shelf.lanes[id].page_bytes).sum())
    }

    /// Whether another process maps one of the tag's blocks.
    pub(crate) fn are_imported(&self) -> Result<bool> {
        self.pool.hear_importers();
        let lanes = self.pool.lanes()?;
        let is_imported = |id| lanes.all[id].lock().is_ok_and(|lane| lane.import_count > 0);
        Ok(self.lanes(&lanes).iter().any(is_imported))
    }

    /// The tag's blocks that have an unopened ticket.
    pub(crate) fn sent_blocks(&self) -> Result<Vec<Range<usize>>> {
        let (lanes, mut sent) = (self.pool.lanes()?, Vec::new());
        for id in self.lanes(&lanes) {
            sent.extend(lanes.all[&id].lock()?.sent.values().cloned());
        }
        Ok(sent)
    }

    /// The homes of the device pages of each of the tag's lanes, with whether a block lies in them.
    fn pages(&self, lanes: &mut Lanes<B>) -> Result<Vec<(LaneId, Range<usize>, bool)>> {
        let mut all = Vec::new();
        for id in self.lanes(lanes) {
            all.extend(
                lanes.pages_of(id, Tier::Device)?.into_iter().map(|(page, used)| (id, page, used)),
            );
        }
        all.sort_by_key(|(_, page, _)| page.start);
        Ok(all)
    }

    /// The runs of the tag's pages that a block lies in, or that a graph may use.
    pub(crate) fn runs_in_use(&self) -> Result<Vec<Range<usize>>> {
        let mut lanes = self.pool.lanes()?;
        let mut pages = self.pages(&mut lanes)?;
        pages.retain(|(lane, _, is_used)| *is_used || lanes.all[lane].pool.is_fixed());
        Ok(runs(pages.into_iter().map(|(_, page, _)| page)))
    }

    /// Gives the memory of a sleeping tag, which no work uses, to the driver. A page that the driver
    /// refuses does not keep the others.
    pub(crate) fn release(&self) -> Result<()> {
        let mut mover = self.pool.mover()?;
        let mut lanes = self.pool.lanes()?;
        let own = self.lanes(&lanes);
        own.into_iter().try_for_each(|id| lanes.with(id, |lane| lane.has_no_work = true))?;
        let (pages, mut result) = (self.pages(&mut lanes)?, Ok(()));
        drop(lanes);
        for (_, page, _) in pages {
            if mover.mapper.page_at(page.start).is_ok() {
                let released =
                    mover.unmap_everywhere(page.start, None).and_then(|it| mover.give_back(it));
                result = result.and(released);
            }
        }
        result.and(mover.forget_idle_sleepers())
    }

    /// Puts memory behind each page of a sleeping tag that has none, or behind none of them.
    pub(crate) fn refill(&self) -> Result<()> {
        let size = self.missing(&mut self.pool.mover()?)?.iter().map(Range::len).sum();
        retry(self.pool, size, None, |_| {
            let mut mover = self.pool.mover()?;
            let missing = self.missing(&mut mover)?;
            mover.with_room(missing.iter().map(Range::len).sum(), |mover| {
                mover.mapper.create(&missing, Tier::Device)
            })
        })
    }

    /// The homes of the pages that need memory, after neighbours were joined into larger ones.
    fn missing(&self, mover: &mut Mover<B>) -> Result<Vec<Range<usize>>> {
        mover.mapper.retry_stuck();
        mover.forget_idle_sleepers()?;
        let mut lanes = self.pool.lanes()?;
        let mut pages = self.pages(&mut lanes)?;
        pages.retain(|(_, page, _)| mover.mapper.page_at(page.start).is_err());
        let (shelf, page_bytes) = (&lanes.shelf, lanes.policy.settings.page_bytes);
        pages.dedup_by(|(lane, high, high_is_used), (low_lane, low, low_is_used)| {
            let usual = (shelf.lanes[lane].page_bytes / WOKEN_PAGES).min(LARGEST_PAGE);
            let joins = (*lane, high.start) == (*low_lane, low.end)
                && *high_is_used
                && *low_is_used
                && high.end - low.start <= page_bytes.unwrap_or(usual)
                && lanes.all[lane]
                    .lock()
                    .is_ok_and(|lane| lane.blocks.is_in_the_large_heap(low.start..high.end));
            low.end = if joins { high.end } else { low.end };
            joins
        });
        pages.iter().for_each(|(_, page, _)| lanes.shelf.join_pages(page.clone()));
        Ok(pages.into_iter().map(|(_, page, _)| page).collect())
    }
}

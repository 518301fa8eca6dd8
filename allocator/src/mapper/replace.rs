//! Puts another page, with the same bytes, in the place of a live one.

use std::ops::Range;

use pageloom_hal::{
    Address, CopyBackend, Error, PhysicalMemory, Result, StreamBackend, VirtualMemoryBackend,
};

use super::Mapper;
use crate::base::Tier;
use crate::segment::{ExpandableSegment, PageSource};

/// New pages, side by side in a segment of their own. The drop gives back those that are left.
pub(crate) struct Staged<B: VirtualMemoryBackend> {
    segment: ExpandableSegment<B>,
    /// The offset of each, and the home that it is for.
    pages: Vec<(usize, Range<usize>)>,
}

impl<B: VirtualMemoryBackend> Mapper<B> {
    /// Makes a page of `tier` for each of `homes` in turn. The first failure ends that, and is returned
    /// beside the pages before it.
    pub(crate) fn stage(
        &self,
        homes: &[Range<usize>],
        tier: Tier,
    ) -> Result<(Staged<B>, Result<()>)> {
        let device = &self.ledger.device;
        let builder = ExpandableSegment::builder(device).source(device, self.ledger.clone());
        let size = homes.iter().map(Range::len).sum::<usize>().max(self.granule);
        let segment = builder.page_bytes(self.granule).capacity_bytes(size).build()?;
        let (mut staged, mut offset) = (Staged { segment, pages: Vec::new() }, 0);
        let result = homes.iter().try_for_each(|home| {
            staged.segment.attach(offset, self.ledger.take_in(tier, home.len())?)?;
            staged.pages.push((offset, home.clone()));
            offset += home.len();
            Ok(())
        });
        Ok((staged, result))
    }

    /// Maps `new` at `home`, from which `old` was just unmapped. If that fails, `old` goes back there,
    /// now or in [`restore`](Self::restore).
    pub(crate) fn swap(
        &mut self,
        home: usize,
        old: PhysicalMemory<B>,
        new: PhysicalMemory<B>,
    ) -> Result<()> {
        if let Err(error) = self.attach(home, new) {
            self.displaced = Some((home, old));
            return self.restore().and(Err(error));
        }
        // The bytes have moved. A page that the driver does not release stays counted.
        let _ = self.ledger.give_back(old);
        Ok(())
    }

    pub(crate) fn has_a_displaced_page(&self) -> bool {
        self.displaced.is_some() || self.vacated.is_some()
    }

    /// Unmaps a live block's `slot`, until [`restore`](Self::restore) shows there what is at `home` then.
    pub(crate) fn vacate(&mut self, slot: usize, home: usize) -> Result<()> {
        self.detach(slot).map(|_| self.vacated = Some((slot, home)))
    }

    /// Maps the displaced page at its home and in its slot again, if it lacks either.
    pub(crate) fn restore(&mut self) -> Result<()> {
        let cure = |address: usize| {
            move |error: Error| {
                error.context(format_args!(
                    "the page at {address:#x} has its bytes but no mapping: repeat the call that \
                     moves it before any work touches it"
                ))
            }
        };
        if let Some((home, page)) = self.displaced.clone() {
            self.attach(home, page).map_err(cure(home))?;
            self.displaced = None;
        }
        if let Some((slot, home)) = self.vacated {
            self.page_at(home).and_then(|page| self.attach(slot, page)).map_err(cure(slot))?;
            self.vacated = None;
        }
        Ok(())
    }
}

impl<B: VirtualMemoryBackend + StreamBackend + CopyBackend> Staged<B> {
    /// Gives each page the bytes at its home.
    ///
    /// # Safety
    ///
    /// The homes are mapped, and no work writes them. They stay mapped until the device was synchronised.
    pub(crate) unsafe fn fill(self) -> Result<Self> {
        let stream = self.segment.device().create_stream()?;
        let queued = self.pages.iter().try_for_each(|(offset, home)| {
            let (to, from) = (self.segment.address() + *offset, Address(home.start as u64));
            // SAFETY: the caller answers for the home, and the page is new and stays mapped below.
            unsafe { stream.copy_on_device(to, from, home.len()) }
        });
        if let Err(error) = stream.synchronize() {
            if self.segment.device().synchronize().is_err() {
                // A copy may yet run.
                std::mem::forget(self);
            }
            return Err(error);
        }
        queued.map(|()| self)
    }

    /// Unmaps the last page, and returns it with the index of its home.
    pub(crate) fn pop(&mut self) -> Option<Result<(usize, PhysicalMemory<B>)>> {
        let (offset, _) = self.pages.pop()?;
        Some(self.segment.detach(offset).map(|page| (self.pages.len(), page)))
    }
}

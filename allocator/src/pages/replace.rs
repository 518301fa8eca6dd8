//! Puts other memory, with the same bytes, behind live pages.

use std::collections::HashMap;

use pageloom_hal::{
    Address, CopyBackend, PhysicalMemory, Result, StreamBackend, VirtualMemoryBackend,
};

use super::{Mapper, Page};
use crate::segment::{ExpandableSegment, PageSource};

impl<B: VirtualMemoryBackend> Mapper<B> {
    pub(crate) fn has_a_displaced_page(&self) -> bool {
        !self.displaced.is_empty()
    }

    /// Maps the page again that a failed replacement has left without a mapping, if there is one.
    pub(crate) fn restore_the_displaced_page(&mut self) -> Result<()> {
        while let Some((address, page)) = self.displaced.last().cloned() {
            self.attach(address, page).map_err(|error| {
                error.context(format_args!(
                    "the page at {address:#x} has its bytes but no mapping: repeat the call that \
                     moves it before any work touches it"
                ))
            })?;
            self.displaced.pop();
        }
        Ok(())
    }

    /// Maps `new` at `home`, and at `alias` if there is one. After an error, both still have the same page.
    fn exchange(
        &mut self,
        home: usize,
        alias: Option<usize>,
        new: PhysicalMemory<B>,
    ) -> Result<()> {
        let old = match alias.map_or(Ok(()), |alias| self.detach(alias).map(drop)) {
            Ok(()) => self.page_around(home)?.1,
            Err(error) => return self.ledger.give_back(new).and(Err(error)),
        };
        let result = match self.detach(home).map(drop) {
            Ok(()) => {
                self.attach(home, new).inspect_err(|_| self.displaced.push((home, old.clone())))
            }
            Err(error) => self.ledger.give_back(new).and(Err(error)),
        };
        let current = if result.is_ok() {
            // The bytes have moved. A page that the driver does not release stays counted.
            let _ = self.ledger.give_back(old);
            self.page_around(home)?.1
        } else {
            old
        };
        self.displaced.extend(alias.map(|alias| (alias, current)));
        self.restore_the_displaced_page().and(result)
    }
}

impl<B: VirtualMemoryBackend + StreamBackend + CopyBackend> Mapper<B> {
    /// Gives each of `pages` the backing that it names. If there is no room for all, none changes. After
    /// any other failure, each page has its old memory or its new, with the same bytes. `in_aliases` has the
    /// second address of each page that a block uses through an alias, by its home.
    ///
    /// # Safety
    ///
    /// No work touches `pages` during the call.
    pub(crate) unsafe fn replace(
        &mut self,
        pages: &[Page],
        in_aliases: &HashMap<usize, usize>,
    ) -> Result<()> {
        // The new pages get their bytes in a segment of their own, whose drop releases those that are left.
        let device = self.ledger.device.clone();
        let size = pages.iter().map(|(range, _)| range.len()).sum::<usize>().max(self.granule);
        let builder = ExpandableSegment::builder(&device).source(&device, self.ledger.clone());
        let mut staging = builder.page_bytes(self.granule).capacity_bytes(size).build()?;
        let (mut offsets, mut end) = (Vec::new(), 0);
        for (range, backing) in pages {
            staging.attach(end, self.ledger.take_for(*backing, range.len())?)?;
            offsets.push(end);
            end += range.len();
        }

        // The copies have a stream of their own, so this waits for no other work.
        let stream = device.create_stream()?;
        let queued = pages.iter().zip(&offsets).try_for_each(|((range, _), &offset)| {
            let (to, from) = (staging.address() + offset, Address(range.start as u64));
            // SAFETY: the caller answers for the old page, and the new one stays mapped until the wait.
            unsafe { stream.copy_on_device(to, from, range.len()) }
        });
        if let Err(error) = stream.synchronize() {
            if device.synchronize().is_err() {
                // A copy may yet run.
                std::mem::forget(staging);
            }
            return Err(error);
        }
        queued?;

        for ((range, _), offset) in pages.iter().zip(offsets) {
            self.exchange(
                range.start,
                in_aliases.get(&range.start).copied(),
                staging.detach(offset)?,
            )?;
        }
        Ok(())
    }
}

//! Puts other memory, with the same bytes, behind live pages.

use std::collections::{HashMap, VecDeque};

use pageloom_hal::{
    Address, CopyBackend, PhysicalMemory, Result, Stream, StreamBackend, VirtualMemoryBackend,
};

use super::{Mapper, Page};
use crate::segment::{ExpandableSegment, PageSource};

/// The new pages of a replacement, at the addresses where they get their bytes.
struct NewPages<B: VirtualMemoryBackend> {
    /// Its drop releases the pages that are left in it.
    staging: ExpandableSegment<B>,
    pages: VecDeque<NewPage<B>>,
}

enum NewPage<B: VirtualMemoryBackend> {
    Staged {
        offset: usize,
    },
    /// A swap page that has a mapping of its own.
    InItsWindow(PhysicalMemory<B>),
}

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
        let device = self.ledger.device.clone();
        let size = pages.iter().map(|(range, _)| range.len()).sum::<usize>().max(self.granule);
        let builder = ExpandableSegment::builder(&device).source(&device, self.ledger.clone());
        let staging = builder.page_bytes(self.granule).capacity_bytes(size).build()?;
        let mut new = NewPages { staging, pages: VecDeque::new() };
        // The copies have a stream of their own, so no wait is for other work.
        let stream = device.create_stream()?;
        // SAFETY: the caller's promise. After an error, `new` is kept until the copies have run.
        let result = unsafe { self.copy_and_exchange(pages, in_aliases, &mut new, &stream) };
        if result.is_err() && stream.synchronize().is_err() && device.synchronize().is_err() {
            // A copy may yet run.
            std::mem::forget(new);
            return result;
        }
        for page in new.pages {
            if let NewPage::InItsWindow(memory) = page {
                // The first error is the one to report.
                let _ = self.ledger.give_back(memory);
            }
        }
        result
    }

    /// Each page is exchanged as soon as its own copy has run, so the driver's calls overlap the later copies.
    ///
    /// # Safety
    ///
    /// No work touches `pages` during the call. After an error, `new` lives until the work on `stream` has run.
    unsafe fn copy_and_exchange(
        &mut self,
        pages: &[Page],
        in_aliases: &HashMap<usize, usize>,
        new: &mut NewPages<B>,
        stream: &Stream<B>,
    ) -> Result<()> {
        let (mut copied, mut offset) = (Vec::new(), 0);
        for (range, backing) in pages {
            let memory = self.ledger.take_for(*backing, range.len())?;
            let target = if let Some(window) = self.ledger.host.window_of(&memory) {
                new.pages.push_back(NewPage::InItsWindow(memory));
                window
            } else {
                new.staging.attach(offset, memory)?;
                new.pages.push_back(NewPage::Staged { offset });
                new.staging.address() + offset
            };
            offset += range.len();
            // SAFETY: the caller answers for the old page, and the new one stays mapped until the copy has run.
            unsafe { stream.copy_on_device(target, Address(range.start as u64), range.len()) }?;
            copied.push((range.start, stream.record()?));
        }
        for (home, fence) in copied {
            fence.wait()?;
            let memory = match new.pages.pop_front() {
                Some(NewPage::Staged { offset }) => new.staging.detach(offset)?,
                Some(NewPage::InItsWindow(memory)) => memory,
                None => break,
            };
            self.exchange(home, in_aliases.get(&home).copied(), memory)?;
        }
        Ok(())
    }
}

//! The heaps: which requests each serves, and the size of its pages.
//!
//! A driver call costs the same for a page of any size, so large blocks want large pages. A live block
//! keeps the pages that it begins and ends in, so small blocks want small ones. A block therefore uses
//! pages of its own heap, or smaller ones, and never larger ones.

use std::ops::Range;

use crate::base::{Chunking, Settings, UNIT};

/// A row of the table. A later row never has smaller pages.
pub(crate) type Heap = usize;

pub(crate) const HEAP_COUNT: usize = 4;
/// Small blocks have a heap of their own, so that they do not split the free blocks of the next one.
pub(crate) const SMALL: Heap = 0;
pub(crate) const MEDIUM: Heap = 1;

const MIB: usize = 1 << 20;
/// Each heap's smallest request, the size of its pages, and that size without aliasing. A block that is
/// moved then lies apart from the others, and wastes part of its first and last pages.
const ROWS: [(usize, usize, usize); HEAP_COUNT] = [
    (0, 2 * MIB, 2 * MIB),
    (MIB + 1, 2 * MIB, 2 * MIB),
    (64 * MIB, 16 * MIB, 4 * MIB),
    (512 * MIB, 64 * MIB, 16 * MIB),
];

/// No device is slowed by this many pages, so a small cap needs no large ones.
const HARMLESS_PAGE_COUNT: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Table([(usize, usize); HEAP_COUNT]);

impl Table {
    pub(crate) fn new(settings: &Settings) -> Self {
        let mut rows = ROWS.map(|(smallest, page, without_aliasing)| {
            (smallest, if settings.aliasing { page } else { without_aliasing })
        });
        let for_the_cap = 1 << (settings.cap_bytes / HARMLESS_PAGE_COUNT).max(1).ilog2();
        let least_page = settings.efficient_page_bytes.unwrap_or(0).min(for_the_cap);
        for (heap, (smallest, page)) in rows.iter_mut().enumerate() {
            if heap != SMALL {
                *page = least_page.max(*page);
            }
            *page = match (settings.chunks, settings.page_bytes) {
                // A chunk has no pages, so any free block of it can change arenas.
                (Some(_), _) => UNIT,
                (None, Some(bytes)) if heap != SMALL => bytes,
                _ => page.next_multiple_of(settings.granule),
            };
            // Heaps with one page size would only split what is free.
            if heap > MEDIUM && (settings.chunks.is_some() || settings.page_bytes.is_some()) {
                *smallest = usize::MAX;
            }
        }
        if matches!(settings.chunks, Some(Chunking::Growing | Chunking::Unsplit)) {
            rows[MEDIUM].0 = 0;
        }
        Self(rows)
    }

    /// The same pages, for an arena in which `only` serves every request.
    pub(crate) fn with_one_heap(mut self, only: Heap) -> Self {
        for (heap, (smallest, _)) in self.0.iter_mut().enumerate() {
            *smallest = if heap <= only { 0 } else { usize::MAX };
        }
        self
    }

    /// The heap for a block of `size` bytes.
    #[inline]
    pub(crate) fn heap_for(&self, size: usize) -> Heap {
        self.0[1..].iter().filter(|(smallest, _)| size.min(usize::MAX - 1) >= *smallest).count()
    }

    #[inline]
    pub(crate) fn page_bytes(&self, heap: Heap) -> usize {
        self.0[heap].1
    }

    /// The heap that pages of `heap` join when a block of `request` gets them: the last one up to
    /// `request` that has pages of their size.
    pub(crate) fn heap_with_pages_of(&self, heap: Heap, request: Heap) -> Heap {
        (0..=request)
            .rfind(|&other| self.page_bytes(other) == self.page_bytes(heap))
            .unwrap_or(heap)
    }

    /// Each page in a `run` of whole pages of `heap`.
    pub(crate) fn pages_in(
        &self,
        run: Range<usize>,
        heap: Heap,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = self.page_bytes(heap);
        run.step_by(size).map(move |start| start..start + size)
    }

    /// `size`, rounded up to whole pages of `heap`.
    pub(crate) fn round_up(&self, size: usize, heap: Heap) -> usize {
        size.next_multiple_of(self.page_bytes(heap))
    }

    pub(crate) fn round_down(&self, size: usize, heap: Heap) -> usize {
        size - size % self.page_bytes(heap)
    }
}

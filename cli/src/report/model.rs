//! Models of PyTorch's caching allocator, with its default settings and with expandable segments.
//!
//! They follow its documented behaviour and its source, for streams that are never behind. Each stream
//! has a small and a large pool, and a request gets the best fit in its own. Where memory runs out, all
//! that is free goes back to the driver, and the request is tried once more.

use std::collections::{BTreeMap, BTreeSet};

use crate::trace::{Action, Event};

const MIB: usize = 1 << 20;
/// Every block is a multiple of this.
const UNIT: usize = 512;
const LARGEST_SMALL: usize = MIB;
/// The segment for a small request, and the page of a small pool that expands.
const SMALL_SEGMENT: usize = 2 * MIB;
/// The segment for a request under `OWN_SEGMENT_FROM`, and the page of a large pool that expands.
const LARGE_SEGMENT: usize = 20 * MIB;
const OWN_SEGMENT_FROM: usize = 10 * MIB;
/// The addresses of a pool that expands have no end that a job could reach.
const END: usize = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Live,
    Free,
    Unmapped,
}

/// One stream's small or large pool. Spans are neighbours only within a segment.
#[derive(Default)]
struct Pool {
    /// The end and the state of each span, by its start.
    spans: BTreeMap<usize, (usize, State)>,
    /// By size and start.
    free: BTreeSet<(usize, usize)>,
    unmapped: BTreeSet<usize>,
    /// The size of each segment of a pool that does not expand, by its start.
    segments: BTreeMap<usize, usize>,
}

pub struct Model {
    is_expandable: bool,
    cap_bytes: usize,
    pub held_bytes: usize,
    /// How often all that was free has gone back to the driver.
    pub flush_count: usize,
    /// Two for each stream, the small one first.
    pools: Vec<Pool>,
    /// Those that may have something to give back.
    caching: BTreeSet<usize>,
    /// The pool and the start of each slot's block.
    blocks: Vec<(usize, usize)>,
}

impl Model {
    pub fn new(is_expandable: bool, cap_bytes: usize) -> Self {
        let (held_bytes, flush_count, pools, caching, blocks) = Default::default();
        Self { is_expandable, cap_bytes, held_bytes, flush_count, pools, caching, blocks }
    }

    /// Says whether it had room.
    pub fn play(&mut self, event: &Event) -> bool {
        let slot = event.slot as usize;
        if event.len == 0 {
            return true;
        }
        if event.action != Action::Allocate {
            self.free(self.blocks[slot]);
            return true;
        }
        self.blocks.resize(self.blocks.len().max(slot + 1), (0, 0));
        self.allocate(event.len, event.stream).map(|block| self.blocks[slot] = block).is_some()
    }

    /// Allocates a block and frees it. Says whether it had room.
    pub fn request(&mut self, len: usize, stream: u16) -> bool {
        len == 0 || self.allocate(len, stream).map(|block| self.free(block)).is_some()
    }

    fn allocate(&mut self, len: usize, stream: u16) -> Option<(usize, usize)> {
        let size = len
            .checked_next_multiple_of(UNIT)
            .filter(|&size| size <= self.cap_bytes.min(END / 2))?;
        let index = 2 * usize::from(stream) + usize::from(size > LARGEST_SMALL);
        if self.pools.len() <= index {
            self.pools.resize_with(index + 1, Pool::default);
        }
        let start =
            self.pools[index].best_fit(size).or_else(|| self.grow(index, size)).or_else(|| {
                self.give_back();
                self.grow(index, size)
            })?;
        let pool = &mut self.pools[index];
        let end = pool.remove(start).0;
        let smallest_rest =
            if size <= LARGEST_SMALL || self.is_expandable { UNIT } else { LARGEST_SMALL + 1 };
        let split = if end - start - size >= smallest_rest { start + size } else { end };
        pool.insert(start, split, State::Live);
        pool.insert(split, end, State::Free);
        Some((index, start))
    }

    fn free(&mut self, (index, start): (usize, usize)) {
        let end = self.pools[index].remove(start).0;
        self.pools[index].merge(start, end, State::Free);
        self.caching.insert(index);
    }

    /// Gets memory for `size` bytes, if the cap has room, and returns the free span that has it.
    fn grow(&mut self, index: usize, size: usize) -> Option<usize> {
        let (pool, room) = (&mut self.pools[index], self.cap_bytes - self.held_bytes);
        let (start, bytes) = match self.is_expandable {
            true => pool.map(size, page_of(index), room)?,
            false => pool.add_segment(segment_for(size), room)?,
        };
        self.held_bytes += bytes;
        Some(start)
    }

    fn give_back(&mut self) {
        self.flush_count += 1;
        for index in std::mem::take(&mut self.caching) {
            let pool = &mut self.pools[index];
            for (size, start) in pool.free.range((SMALL_SEGMENT, 0)..).copied().collect::<Vec<_>>()
            {
                self.held_bytes -= match self.is_expandable {
                    true => pool.unmap_within(start, page_of(index)),
                    false => pool.release_if_whole(start, size),
                };
            }
        }
    }
}

fn page_of(pool_index: usize) -> usize {
    [SMALL_SEGMENT, LARGE_SEGMENT][pool_index % 2]
}

fn segment_for(size: usize) -> usize {
    if size > LARGEST_SMALL && size < OWN_SEGMENT_FROM {
        LARGE_SEGMENT
    } else {
        size.next_multiple_of(SMALL_SEGMENT)
    }
}

impl Pool {
    fn insert(&mut self, start: usize, end: usize, state: State) {
        if start < end {
            self.spans.insert(start, (end, state));
            match state {
                State::Live => {}
                State::Free => _ = self.free.insert((end - start, start)),
                State::Unmapped => _ = self.unmapped.insert(start),
            }
        }
    }

    fn remove(&mut self, start: usize) -> (usize, State) {
        let (end, state) = self.spans.remove(&start).expect("a span starts there");
        match state {
            State::Live => false,
            State::Free => self.free.remove(&(end - start, start)),
            State::Unmapped => self.unmapped.remove(&start),
        };
        (end, state)
    }

    /// The start of the span in `state` that ends at `address`.
    fn before(&self, address: usize, state: State) -> Option<usize> {
        let (&start, &span) = self.spans.range(..address).next_back()?;
        (span == (address, state)).then_some(start)
    }

    /// The end of the span in `state` that starts at `address`.
    fn after(&self, address: usize, state: State) -> Option<usize> {
        self.spans.get(&address).filter(|span| span.1 == state).map(|span| span.0)
    }

    /// Adds a span, joined with its neighbours in the same state.
    fn merge(&mut self, start: usize, end: usize, state: State) {
        let low = self.before(start, state).inspect(|&low| _ = self.remove(low));
        let high = self.after(end, state).inspect(|_| _ = self.remove(end));
        self.insert(low.unwrap_or(start), high.unwrap_or(end), state);
    }

    /// A span that could grow into unmapped addresses counts as that much larger.
    fn best_fit(&self, size: usize) -> Option<usize> {
        let reach = |&(size, start): &(usize, usize)| {
            self.after(start + size, State::Unmapped).map_or(size, |end| end - start)
        };
        let mut fits = self.free.range((size, 0)..).peekable();
        let mut best = fits.next()?;
        while let Some(next) = fits.next_if(|next| reach(next) < reach(best)) {
            best = next;
        }
        Some(best.1)
    }

    fn add_segment(&mut self, size: usize, room: usize) -> Option<(usize, usize)> {
        // The gap keeps spans of two segments apart.
        let start = self.segments.last_key_value().map_or(0, |(start, size)| start + size + UNIT);
        (size <= room).then(|| {
            self.segments.insert(start, size);
            self.insert(start, start + size, State::Free);
            (start, size)
        })
    }

    fn release_if_whole(&mut self, start: usize, size: usize) -> usize {
        if self.segments.get(&start) != Some(&size) {
            return 0;
        }
        self.segments.remove(&start);
        self.remove(start);
        size
    }

    /// Maps pages at the lowest addresses where free and unmapped spans come to `size` bytes. Returns the
    /// start of those, and the bytes of the new pages.
    fn map(&mut self, size: usize, page: usize, room: usize) -> Option<(usize, usize)> {
        if self.spans.is_empty() {
            self.insert(0, END, State::Unmapped);
        }
        let spans_for = |start: usize| self.spans.range(start..start + size);
        let starts =
            self.unmapped.iter().map(|&hole| self.before(hole, State::Free).unwrap_or(hole));
        let start =
            { starts }.find(|&start| spans_for(start).all(|(_, span)| span.1 != State::Live))?;
        let top = (start + size).next_multiple_of(page);
        let holes = spans_for(start).filter(|(_, span)| span.1 == State::Unmapped);
        let holes: Vec<_> = holes.map(|(&hole, span)| (hole, span.0.min(top))).collect();
        let bytes = Some(holes.iter().map(|(hole, end)| end - hole).sum())
            .filter(|&bytes| bytes <= room)?;
        for (hole, end) in holes {
            let old_end = self.remove(hole).0;
            self.insert(end, old_end, State::Unmapped);
            self.merge(hole, end, State::Free);
        }
        Some((start, bytes))
    }

    /// Unmaps the pages that lie wholly in the free span at `start`, and returns their bytes.
    fn unmap_within(&mut self, start: usize, page: usize) -> usize {
        let end = self.spans[&start].0;
        let (low, high) = (start.next_multiple_of(page), end / page * page);
        if low >= high {
            return 0;
        }
        self.remove(start);
        self.insert(start, low, State::Free);
        self.insert(high, end, State::Free);
        self.merge(low, high, State::Unmapped);
        high - low
    }
}

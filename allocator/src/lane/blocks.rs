//! Where a lane's blocks lie: in its two heaps, or in views.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use crate::base::{Class, Request};
use crate::fit::{Block, Heap, LiveBlock, UNIT};

/// What a lane needs, with its address, in order to free a block.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    /// At its pages' home addresses.
    Home(Class, Block),
    /// At the start of a view.
    View,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub place: Place,
    pub address: usize,
}

pub(crate) struct Blocks {
    heaps: [Heap; 2],
    largest_small: usize,
    /// A block takes all of the free block that it lies in, which is kept as a view's homes are.
    pub is_unsplit: bool,
    /// Each view that a live or pending block lies in, by its address.
    views: BTreeMap<usize, InView>,
    /// The addresses inside the large pages that are to be cut before a block ends in them. A block
    /// begins where a page or another block ends, so its start needs no check. Pages that the lane
    /// has lost may still be listed.
    to_cut: RangeSet<usize>,
}

/// What a search of one heap comes to.
#[derive(Clone, Copy)]
pub(crate) enum Found {
    Block(Placed),
    /// The block that fits best would end at this address, in a page that is to be cut first.
    PageToCut(usize),
}

impl Found {
    pub(crate) fn block(self) -> Option<Placed> {
        let Self::Block(placed) = self else { return None };
        Some(placed)
    }
}

struct InView {
    /// The homes of the block's pages count as used, so that a page is in use through one address.
    homes: Vec<Block>,
    live: Option<LiveBlock>,
}

impl Blocks {
    pub(super) fn new(largest_small: usize, is_unsplit: bool) -> Self {
        let (views, to_cut) = Default::default();
        Self { heaps: [Heap::new(), Heap::new()], largest_small, is_unsplit, views, to_cut }
    }

    #[inline]
    pub(crate) fn class_of(&self, size: usize) -> Class {
        if size <= self.largest_small { Class::Small } else { Class::Large }
    }

    #[inline]
    pub(crate) fn heap(&mut self, class: Class) -> &mut Heap {
        &mut self.heaps[class as usize]
    }

    /// The runs of addresses that the lane has pages at.
    pub(crate) fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.heaps.iter().flat_map(Heap::runs)
    }

    pub(crate) fn is_in_the_large_heap(&self, range: Range<usize>) -> bool {
        self.heaps[Class::Large as usize].has_all_of(range)
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.heaps.iter().map(Heap::bytes).sum()
    }

    /// Takes a free block that fits well. That takes constant time, but for a look at `to_cut`.
    #[inline(always)]
    pub(super) fn hit(&mut self, request: Request) -> Option<Placed> {
        let class = self.class_of(request.padded());
        if request.alignment != UNIT
            || (class == Class::Large && (self.is_unsplit || !self.to_cut.is_empty()))
        {
            return self.search(class, request)?.block();
        }
        let (block, address) = self.heap(class).allocate(request.size())?;
        Some(Placed { place: Place::Home(class, block), address })
    }

    /// Takes a free block from the heap `class`, if any there fits.
    pub(crate) fn search(&mut self, class: Class, request: Request) -> Option<Found> {
        let (size, alignment, padded) = (request.size(), request.alignment, request.padded());
        if self.is_unsplit {
            let (block, start) = self.heap(class).allocate_whole(padded)?;
            return Some(Found::Block(
                self.enter_view(start.next_multiple_of(alignment), vec![block]),
            ));
        }
        let (block, address) = self.heap(class).allocate_aligned(size, alignment, padded)?;
        if class == Class::Large && self.to_cut.contains(&(address + size)) {
            self.heap(class).free(block);
            return Some(Found::PageToCut(address + size));
        }
        Some(Found::Block(Placed { place: Place::Home(class, block), address }))
    }

    /// Makes `pages` the only ones in `range` that are to be cut.
    pub(crate) fn set_to_cut(
        &mut self,
        range: Range<usize>,
        pages: impl Iterator<Item = Range<usize>>,
    ) {
        self.to_cut.remove(range);
        self.to_cut.extend(pages.map(|page| page.start + 1..page.end));
    }

    /// Lets blocks end in the page around `address`, which cannot be cut now. Otherwise each hit that
    /// wants it would be a miss.
    pub(crate) fn leave_uncut(&mut self, address: usize) {
        self.to_cut.get(&address).cloned().into_iter().for_each(|page| self.to_cut.remove(page));
    }

    /// Takes the block at `address`, if all of it is free in one heap.
    pub(crate) fn claim(&mut self, address: usize, request: Request) -> Option<Placed> {
        let range = address..address.checked_add(request.size())?;
        Class::ALL.into_iter().find_map(|class| {
            let block = self.heap(class).claim(range.clone())?;
            Some(Placed { place: Place::Home(class, block), address })
        })
    }

    pub(crate) fn enter_view(&mut self, address: usize, homes: Vec<Block>) -> Placed {
        self.views.insert(address, InView { homes, live: None });
        Placed { place: Place::View, address }
    }

    pub(super) fn leave_view(&mut self, address: usize) -> Vec<Block> {
        self.views.remove(&address).map(|view| view.homes).unwrap_or_default()
    }

    /// Each run of pages in the view at `address`, if a block lies there: its address in the view, and
    /// its home.
    pub(super) fn runs_in_view(
        &self,
        mut address: usize,
    ) -> Option<impl Iterator<Item = (usize, Range<usize>)>> {
        let homes = self.views.get(&address)?.homes.iter();
        Some(homes.map(move |&home| {
            let home = self.heaps[Class::Large as usize].range_of(home);
            address += home.len();
            (address - home.len(), home)
        }))
    }

    /// The view that a block uses the page at `home` through, if any, and the page's slot there.
    pub(crate) fn slot_of(&self, home: usize) -> Option<(usize, usize)> {
        self.views.keys().find_map(|&view| {
            let (at, run) = self.runs_in_view(view)?.find(|(_, run)| run.contains(&home))?;
            Some((view, at + home - run.start))
        })
    }

    /// Lets the block be found by its address.
    #[inline(always)]
    pub(super) fn enter(&mut self, Placed { place, address }: Placed, len: usize, raw: bool) {
        match place {
            Place::Home(class, block) => self.heap(class).enter(block, len, raw),
            Place::View => self.set_in_view(address, Some(LiveBlock { start: address, len, raw })),
        }
    }

    #[inline(always)]
    pub(super) fn leave(&mut self, Placed { place, address }: Placed) {
        match place {
            Place::Home(class, block) => self.heap(class).leave(block),
            Place::View => self.set_in_view(address, None),
        }
    }

    #[cold]
    fn set_in_view(&mut self, address: usize, live: Option<LiveBlock>) {
        self.views.entry(address).and_modify(|view| view.live = live);
    }

    /// The live block around `address`.
    pub(super) fn find(&self, address: usize) -> Option<(Place, LiveBlock)> {
        let at_home = |class| {
            let (block, live) = self.heaps[class as usize].live_block(address)?;
            Some((Place::Home(class, block), live))
        };
        at_home(Class::Small)
            .or_else(|| at_home(Class::Large))
            .or_else(|| self.find_in_a_view(address))
    }

    fn find_in_a_view(&self, address: usize) -> Option<(Place, LiveBlock)> {
        let live = self.views.range(..=address).next_back()?.1.live?;
        (address - live.start < live.len.max(1)).then_some((Place::View, live))
    }

    /// As `find`, for a block that starts at `address`. PyTorch's frees take this path, since they
    /// have no size.
    #[inline(never)]
    fn find_from(&self, address: usize) -> Option<(Place, LiveBlock)> {
        let at_home = |class| {
            let (block, live) = self.heaps[class as usize].live_block_from(address)?;
            Some((Place::Home(class, block), live))
        };
        Class::ALL.into_iter().find_map(at_home).or_else(|| self.find_in_a_view(address))
    }

    /// The raw block that starts at `address`, and its length. A right `size` finds it sooner.
    #[inline(always)]
    pub(super) fn find_raw(&self, address: usize, size: usize) -> Option<(Placed, usize)> {
        let class = self.class_of(size);
        let (place, live) = match self.heaps[class as usize].guess_live_block(address, size) {
            Some((block, live)) => (Place::Home(class, block), live),
            None => self.find_from(address)?,
        };
        (live.raw && live.start == address).then_some((Placed { place, address }, live.len))
    }

    pub(crate) fn live(&self) -> impl Iterator<Item = LiveBlock> {
        let at_home = self.heaps.iter().flat_map(Heap::live_blocks);
        at_home.chain(self.views.values().filter_map(|view| view.live))
    }

    /// The runs of addresses at which the lane's pages are in use or idle. A page that a view uses
    /// is shown there, and not at home.
    pub(super) fn extents(&self) -> Vec<(Range<usize>, Class)> {
        let [small, large] = &self.heaps;
        let (mut extents, mut at_home) = (Vec::new(), large.runs().collect::<RangeSet<_>>());
        for (&address, view) in &self.views {
            let homes = view.homes.iter().map(|&home| large.range_of(home));
            homes.clone().for_each(|home| at_home.remove(home));
            let size: usize = homes.map(|home| home.len()).sum();
            extents.push((address..address + size, Class::Large));
        }
        extents.extend(at_home.into_iter().map(|run| (run, Class::Large)));
        extents.extend(small.runs().map(|run| (run, Class::Small)));
        extents
    }
}

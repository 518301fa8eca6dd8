//! Views: pages whose homes are apart, mapped once more side by side.
//!
//! A block in a view always starts in its first page, so it uses a prefix of the view. Therefore
//! once a page's last use has passed, so has that of the view's addresses from this page on.

use std::collections::BTreeMap;
use std::ops::Range;

use super::space::side_by_side;
use super::{LaneFacts, LaneId, Piece, Placement, Site};

pub(crate) struct View {
    pub address: usize,
    /// The home of each page, in the view's order. A slot that a cut has left vacant has its size
    /// and starts at 0, where no page is, so no block reaches it.
    homes: Vec<Range<usize>>,
    /// How much of the view a request may have: nothing while the view is being unmapped.
    usable_bytes: usize,
    /// The lane and the epoch of its last use. That epoch has no end while a block lies there.
    last_use: (LaneId, u64),
    last_entered: u64,
}

impl View {
    /// The homes of the pages that are mapped in the view.
    pub(crate) fn homes(&self) -> impl Iterator<Item = &Range<usize>> {
        self.homes.iter().filter(|home| home.start != 0)
    }

    /// A block of `size` bytes at the view's start, if each home that it needs has an `idle` page.
    pub(crate) fn placement(
        &self,
        size: usize,
        idle: impl Fn(&Range<usize>) -> Option<Piece>,
    ) -> Option<Placement> {
        let mut missing = Some(size).filter(|&size| size <= self.usable_bytes)?;
        let is_needed = |home: &&Range<usize>| {
            let before = missing;
            missing = missing.saturating_sub(home.len());
            before > 0
        };
        let take = self.homes.iter().take_while(is_needed).map(idle);
        let (take, site) = (take.collect::<Option<_>>()?, Site::OldView(self.address));
        Some(Placement { take, site, ..Placement::default() })
    }
}

#[derive(Default)]
pub(crate) struct Views {
    /// Oldest first. A request takes the first that it can use, so a new view changes no choice
    /// that was made before it, and a job that repeats itself needs no further ones.
    all: Vec<View>,
    mapping_count: usize,
    clock: u64,
}

impl Views {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &View> {
        self.all.iter()
    }

    fn get_mut(&mut self, address: usize) -> Option<&mut View> {
        self.all.iter_mut().find(|view| view.address == address)
    }

    pub(crate) fn mapping_count(&self) -> usize {
        self.mapping_count
    }

    pub(super) fn add(&mut self, address: usize, homes: Vec<Range<usize>>) {
        let usable_bytes = homes.iter().map(Range::len).sum();
        self.mapping_count += homes.len();
        self.all.push(View { address, homes, usable_bytes, last_use: (0, 0), last_entered: 0 });
    }

    pub(crate) fn enter(&mut self, address: usize, lane: LaneId) {
        self.clock += 1;
        let clock = self.clock;
        if let Some(view) = self.get_mut(address) {
            (view.last_use, view.last_entered) = ((lane, u64::MAX), clock);
        }
    }

    pub(crate) fn leave(&mut self, address: usize, epoch: u64) {
        self.get_mut(address).into_iter().for_each(|view| view.last_use.1 = epoch);
    }

    /// Each view that has the page at `home`, with that page's index in it.
    pub(crate) fn showing(&self, home: usize) -> impl Iterator<Item = (usize, usize)> {
        let index_in = move |view: &View| view.homes.iter().position(|page| page.start == home);
        self.iter().filter_map(move |view| Some((view.address, index_in(view)?)))
    }

    /// The addresses of each slot of the view at `address`, and whether a page is mapped there.
    pub(crate) fn slots(&self, address: usize) -> Vec<(Range<usize>, bool)> {
        let view = self.iter().find(|view| view.address == address);
        let homes = view.map_or(&[][..], |view| &view.homes).iter();
        let slots = side_by_side(address, homes.clone().map(Range::len));
        slots.into_iter().zip(homes.map(|home| home.start != 0)).collect()
    }

    /// Notes that one page of a view was unmapped.
    pub(crate) fn vacate_slot(&mut self, address: usize, index: usize) {
        let Some(view) = self.get_mut(address) else { return };
        view.homes[index] = 0..view.homes[index].len();
        self.mapping_count -= 1;
    }

    /// Notes that the pages at `homes` were mapped in a vacant slot, which they fill.
    pub(crate) fn fill_slot(&mut self, address: usize, index: usize, homes: &[Range<usize>]) {
        let Some(view) = self.get_mut(address) else { return };
        view.homes.splice(index..=index, homes.iter().cloned());
        self.mapping_count += homes.len();
    }

    /// Keeps requests out of the least recently entered view that no block and no queued work uses,
    /// until that view is shortened. Returns its address.
    pub(crate) fn close_one(&mut self, lanes: &BTreeMap<LaneId, LaneFacts>) -> Option<usize> {
        let has_passed = |(lane, epoch)| lanes.get(&lane).is_none_or(|lane| epoch <= lane.passed);
        let unused = self.all.iter_mut().filter(|view| has_passed(view.last_use));
        let view = unused.min_by_key(|view| view.last_entered)?;
        view.usable_bytes = 0;
        Some(view.address)
    }

    /// Notes that the last `slot_count` slots of a view were unmapped.
    pub(crate) fn shorten(&mut self, address: usize, slot_count: usize) {
        let Some(view) = self.get_mut(address) else { return };
        let before = view.homes().count();
        view.homes.truncate(view.homes.len() - slot_count);
        view.usable_bytes = view.homes.iter().map(Range::len).sum();
        let unmapped = before - view.homes().count();
        self.mapping_count -= unmapped;
        self.all.retain(|view| !view.homes.is_empty());
    }
}

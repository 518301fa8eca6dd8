//! Where a plan's new pages and its alias are mapped.

use std::ops::Range;

use super::arena::{ArenaId, group};
use super::state::State;
use crate::base::AllocatorBackend;
use crate::heap::FreeBlock;
use crate::pages::{ALIASES, Backing, Page, Space, Zone};
use crate::policy::{Ask, Heap, Plan, SMALL, Site, Table};

/// These addresses are occupied until the plan has been carried out or given up.
#[derive(Default)]
pub(super) struct Addresses {
    /// The runs of new pages, in the order of the block's bytes.
    pub new_runs: Vec<(Range<usize>, Heap, Backing)>,
    pub alias: Option<Range<usize>>,
}

/// What a plan needs in order to find its addresses.
pub(super) struct Needs<'a> {
    pub ask: &'a Ask<'a>,
    pub plan: &'a Plan,
    pub alignment: usize,
    /// That of the pages in `Plan::create`.
    pub backing: Backing,
    pub is_guarded: bool,
    /// The driver has no more addresses, so a segment of any zone will do.
    pub any_zone: bool,
}

/// No segment of this zone has this many vacant addresses side by side.
pub(super) struct Shortage(pub Zone, pub usize);

impl Addresses {
    pub(super) fn occupy(space: &mut Space, needs: &Needs) -> Result<Self, Shortage> {
        let mut addresses = Self::default();
        let result = addresses.add_all(space, needs);
        if result.is_err() {
            addresses.vacate(space);
        }
        result.map(|()| addresses)
    }

    fn add_all(&mut self, space: &mut Space, needs: &Needs) -> Result<(), Shortage> {
        let Needs { ask: Ask { table, tail, .. }, plan, backing, .. } = *needs;
        let granule = table.page_bytes(SMALL);
        let find = |space: &mut Space, zone: Zone, size: usize, alignment: usize| {
            let zones = Some(zone).filter(|_| !needs.any_zone);
            let found = if needs.is_guarded {
                space.find_fresh(zones, size, alignment)
            } else {
                space.find(zones, size, alignment)
            };
            found.ok_or(Shortage(zone, size + alignment))
        };
        // Where the runs must lie side by side, this is the address of the next one.
        let mut next = match plan.site {
            Site::Tail => Some(tail.end),
            Site::SingleUse { on_host } => {
                let size = plan.create.iter().map(|(_, bytes)| bytes).sum::<usize>() + on_host;
                let alignment = needs.alignment.max(granule);
                // A guarded block has a vacant page, at least, on each side.
                let (zone, margin) =
                    if needs.is_guarded { (SMALL, alignment) } else { (ALIASES, 0) };
                Some(find(space, zone, size + 2 * margin, alignment)?.start + margin)
            }
            Site::Home | Site::CachedAlias(_) | Site::NewAlias => None,
        };
        let mut runs: Vec<_> =
            plan.create.iter().map(|&(heap, size)| (size, heap, backing)).collect();
        if let Site::SingleUse { on_host } = plan.site {
            runs.push((on_host, SMALL, Backing::Spill));
        }
        for (size, heap, backing) in runs.into_iter().filter(|(size, ..)| *size > 0) {
            let range = match next {
                Some(start) => start..start + size,
                None => find(space, heap, size, table.page_bytes(heap))?,
            };
            next = next.map(|_| range.end);
            space.occupy(range.clone());
            self.new_runs.push((range, heap, backing));
        }
        if plan.site == Site::NewAlias {
            let taken = plan.take.iter().map(|run| run.range.len());
            let size = taken.chain(plan.create.iter().map(|(_, bytes)| *bytes)).sum();
            let range = find(space, ALIASES, size, granule)?;
            space.occupy(range.clone());
            self.alias = Some(range);
        }
        Ok(())
    }

    pub(super) fn vacate(&self, space: &mut Space) {
        for range in self.new_runs.iter().map(|(range, ..)| range).chain(&self.alias) {
            space.vacate(range.clone());
        }
    }

    pub(super) fn new_pages(&self, table: &Table) -> Vec<Page> {
        let mut pages = Vec::new();
        for (range, heap, backing) in &self.new_runs {
            pages.extend(table.pages_in(range.clone(), *heap).map(|page| (page, *backing)));
        }
        pages
    }
}

/// The longest free block of `arena` in `heap` that new pages can extend to `size` bytes.
pub(super) fn find_tail<B: AllocatorBackend>(
    state: &State<B>,
    arena: ArenaId,
    heap: Heap,
    size: usize,
) -> Option<FreeBlock> {
    let tails = state.space.holes(Some(heap)).filter_map(|hole| {
        let tail = state.blocks.free_block_before(hole.start, group(arena, heap))?;
        let growth = state.arenas[arena].table.round_up(size.checked_sub(tail.range.len())?, heap);
        (growth <= hole.len()).then_some(tail)
    });
    tails.max_by_key(|tail| tail.range.len())
}

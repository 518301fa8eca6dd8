//! The idle pages of one moment, as the planner sees them, and the claims on them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::arena::{Arena, ArenaId, Phase, ungroup};
use super::state::{State, idle_pages};
use crate::base::AllocatorBackend;
use crate::heap::{Block, FreeBlock};
use crate::pages::Alias;
use crate::policy::{Ask, Heap, Plan, Readiness, Run, SMALL, Site, Table};
use crate::stream::SyncPoint;

/// It is true only until the state lock is released.
pub(super) struct Idle {
    /// In order of address.
    pub runs: Vec<Run>,
    /// The free block that each run lies in, with its arena. `Run::source` is the index.
    sources: Vec<(ArenaId, FreeBlock)>,
}

/// Idle pages that a plan has taken. They are not free, so nobody else gets them while no lock is held.
#[must_use]
pub(super) struct Claim {
    pub block: Block,
    /// The arena that they are idle in, and the epoch of their last use there.
    pub arena: ArenaId,
    pub epoch: u64,
}

impl Claim {
    pub(super) fn new<B: AllocatorBackend>(
        state: &mut State<B>,
        free: &FreeBlock,
        range: Range<usize>,
    ) -> Self {
        let block = state.blocks.take(free, range);
        let arena = ungroup(state.blocks.group_of(block)).0;
        state.arenas[arena].pin_count += 1;
        Self { block, arena, epoch: free.epoch }
    }

    /// Ends the claim. The caller now answers for the block.
    pub(super) fn into_block<B: AllocatorBackend>(self, state: &mut State<B>) -> Block {
        state.arenas[self.arena].pin_count -= 1;
        self.block
    }

    /// Makes the pages idle again, where they were.
    pub(super) fn undo<B: AllocatorBackend>(self, state: &mut State<B>) {
        state.make_free(self.block, self.epoch);
        state.arenas[self.arena].pin_count -= 1;
    }
}

impl Idle {
    /// The idle pages of the listed arenas that are `wanted`, as ready as they are for another stream.
    pub(super) fn of_listed<B: AllocatorBackend>(
        state: &State<B>,
        wanted: impl Fn(&Arena<B>) -> bool,
    ) -> Self {
        Self::of(
            state,
            state.arenas.listed().iter().copied().filter(|&id| wanted(&state.arenas[id])),
        )
    }

    pub(super) fn of<B: AllocatorBackend>(
        state: &State<B>,
        arenas: impl Iterator<Item = ArenaId>,
    ) -> Self {
        let (mut runs, mut sources) = (Vec::new(), Vec::new());
        for id in arenas {
            let arena = &state.arenas[id];
            for (range, heap, free) in idle_pages(&state.blocks, id, arena) {
                let (to_use, to_unmap) = match arena.timeline.point(free.epoch) {
                    _ if arena.is_open_and_fixed() => (Readiness::Never, Readiness::Never),
                    _ if arena.timeline.is_complete(free.epoch) => (Readiness::Now, Readiness::Now),
                    Some(point) if point.has_a_fence() => {
                        (Readiness::AfterStreamWait, Readiness::AfterHostWait)
                    }
                    Some(_) => (Readiness::AfterHostWait, Readiness::AfterHostWait),
                    None => (Readiness::Never, Readiness::Never),
                };
                let starts_chunk = free.starts_chunk && range.start == free.range.start;
                runs.push(Run {
                    range,
                    heap,
                    to_use,
                    to_unmap,
                    starts_chunk,
                    source: sources.len(),
                });
                sources.push((id, free));
            }
        }
        runs.sort_unstable_by_key(|run| run.range.start);
        Self { runs, sources }
    }

    /// The idle pages that can serve no request, and so are only there to be released.
    pub(super) fn to_discard<B: AllocatorBackend>(state: &State<B>) -> Self {
        let mut idle = Self::of_listed(state, Arena::discards_its_pages);
        for run in std::mem::take(&mut idle.runs) {
            let arena = &state.arenas[idle.arena_of(&run)];
            if arena.pool.spills && arena.phase == Phase::Awake && !arena.is_closed {
                // Its host pages may serve the next spill.
                idle.runs.extend(
                    state.host_pages.gaps(&run.range).map(|range| Run { range, ..run.clone() }),
                );
            } else {
                idle.runs.push(run);
            }
        }
        idle
    }

    /// The idle pages that a request of the arena `own` for `heap` may take or release.
    pub(super) fn for_a_request<B: AllocatorBackend>(
        state: &State<B>,
        own: ArenaId,
        heap: Heap,
        has_device_order: bool,
    ) -> Self {
        let asker = &state.arenas[own];
        let is_offered = |arena: &Arena<B>| match asker.is_on_host && !asker.is_single_use {
            true => arena.pool == asker.pool,
            false => arena.shares_its_pages(),
        };
        let others = state
            .arenas
            .listed()
            .iter()
            .copied()
            .filter(|&id| id != own && is_offered(&state.arenas[id]));
        let mut idle = Self::of(
            state,
            others.chain((!asker.is_single_use && !asker.is_swapped).then_some(own)),
        );
        for run in &mut idle.runs {
            // PyTorch never reuses a small block's memory for a larger block, or the other way round.
            // Programs have come to rely on that, so under device order such pages count as another stream's.
            let changes_kind = (run.heap == SMALL) != (heap == SMALL) && !asker.pool.is_fixed();
            if idle.sources[run.source].0 == own && !(has_device_order && changes_kind) {
                run.to_use = Readiness::Now;
            } else if asker.pool.is_fixed() {
                // A wait on this stream would not hold back a graph that is replayed on another.
                run.to_use = run.to_unmap;
            }
        }
        idle
    }

    pub(super) fn bytes(&self) -> usize {
        self.runs.iter().map(|run| run.range.len()).sum()
    }

    fn arena_of(&self, run: &Run) -> ArenaId {
        self.sources[run.source].0
    }

    /// The sync point that `run` waits for, if it has one.
    pub(super) fn point_of<'a, B: AllocatorBackend>(
        &self,
        state: &'a State<B>,
        run: &Run,
    ) -> Option<&'a SyncPoint<B>> {
        let (arena, free) = &self.sources[run.source];
        state.arenas[*arena].timeline.point(free.epoch)
    }

    /// The sync points that `runs` wait for: the latest of each arena.
    pub(super) fn points_of<'a, B: AllocatorBackend>(
        &self,
        state: &State<B>,
        runs: impl Iterator<Item = &'a Run>,
    ) -> Vec<SyncPoint<B>> {
        let mut latest = BTreeMap::new();
        for run in runs {
            let (arena, free) = &self.sources[run.source];
            let epoch = latest.entry(*arena).or_insert(free.epoch);
            *epoch = free.epoch.max(*epoch);
        }
        latest
            .into_iter()
            .filter_map(|(arena, epoch)| state.arenas[arena].timeline.point(epoch).cloned())
            .collect()
    }

    pub(super) fn claim<B: AllocatorBackend>(
        &self,
        state: &mut State<B>,
        runs: &[Run],
    ) -> Vec<Claim> {
        runs.iter()
            .map(|run| Claim::new(state, &self.sources[run.source].1, run.range.clone()))
            .collect()
    }

    /// A cached alias that can serve `ask` after `wait`.
    pub(super) fn cached_alias<B: AllocatorBackend>(
        &self,
        state: &State<B>,
        ask: &Ask,
        wait: Readiness,
    ) -> Option<Plan> {
        let (size, page) = (ask.size - ask.padding, ask.table.page_bytes(ask.heap));
        let is_usable = |run: &Run| run.to_use <= wait && ask.table.page_bytes(run.heap) <= page;
        for run in self.runs.iter().filter(|run| is_usable(run)) {
            for (address, alias) in state.aliases.starting_in(&run.range) {
                if alias.size >= size
                    && let Some(take) = self.pages_in_alias(alias, size, ask.table, is_usable)
                    && take.iter().map(|run| run.range.len()).sum::<usize>() - size
                        <= ask.most_waste()
                {
                    return Some(Plan {
                        take,
                        site: Site::CachedAlias(address),
                        ..Plan::default()
                    });
                }
            }
        }
        None
    }

    /// The pages behind the first `size` bytes of `alias`, if all of them are idle and usable.
    pub(super) fn pages_in_alias(
        &self,
        alias: &Alias,
        mut size: usize,
        table: &Table,
        is_usable: impl Fn(&Run) -> bool,
    ) -> Option<Vec<Run>> {
        let mut pages = Vec::new();
        for homes in &alias.runs {
            let mut start = homes.start;
            while start < homes.end {
                let run = self.runs.get(self.runs.partition_point(|run| run.range.end <= start))?;
                if run.range.start > start || !is_usable(run) {
                    return None;
                }
                let end = homes.end.min(run.range.end).min(start + table.round_up(size, run.heap));
                pages.push(Run { range: start..end, ..run.clone() });
                if end - start >= size {
                    return Some(pages);
                }
                (size, start) = (size - (end - start), end);
            }
        }
        None
    }
}

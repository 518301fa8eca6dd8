//! A lane's part of the allocator's layout.

use std::ops::Range;

use pageloom_hal::Address;

use super::{Class, Locked};
use crate::fit::Page;
use crate::{AllocatorBackend, Extent};

impl<B: AllocatorBackend> Locked<'_, B> {
    pub(crate) fn extents(&self) -> Vec<Extent<B>> {
        let mut blocks: Vec<_> = self.tenants().map(|block| (block.start, block.len)).collect();
        blocks.sort_unstable();
        let extent = |range: Range<usize>, class| {
            let first = blocks.partition_point(|&(start, _)| start < range.start);
            let within = blocks[first..].iter().take_while(|(start, _)| *start < range.end);
            Extent {
                address: Address(range.start as u64),
                size: range.len(),
                pool: self.lane.domain.id,
                stream: self.lane.stream.clone(),
                is_for_small_blocks: class == Class::Small,
                blocks: within.map(|&(start, len)| (Address(start as u64), len)).collect(),
            }
        };

        // A page that a view uses is shown there, and not at home.
        let (mut extents, mut away) = (Vec::new(), Vec::new());
        for (&view, stitched) in &self.stitched {
            let homes =
                stitched.homes.iter().map(|&home| self.arenas[Class::Large as usize].range(home));
            away.extend(homes.clone());
            extents.push(extent(
                view..view + homes.map(|home| home.len()).sum::<usize>(),
                Class::Large,
            ));
        }
        for (class, arena) in self.arenas() {
            let is_at_home = |page: &&Page| !away.iter().any(|home| home.contains(&page.start));
            let pages: Vec<_> = arena.pages().iter().filter(is_at_home).collect();
            let runs = pages.chunk_by(|low, high| low.adjoins(high));
            extents.extend(runs.map(|run| extent(run[0].start..run[run.len() - 1].end, class)));
        }
        extents
    }
}

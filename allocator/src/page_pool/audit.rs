//! The invariants of all the pool's records, for tests.

use std::ops::Range;

use pageloom_hal::Result;

use super::{Pool, Store};
use crate::AllocatorBackend;
use crate::fit::{Arena, Page};
use crate::mapper::Zone;

impl<B: AllocatorBackend> Pool<B> {
    pub(crate) fn audit(&mut self) -> Result<()> {
        self.with_world(|world| {
            let arenas =
                || world.lanes.iter().flat_map(|lane| lane.arenas()).map(|(_, arena)| arena);
            arenas().for_each(Arena::audit);
            let mut pages: Vec<_> = arenas().flat_map(Arena::pages).map(Page::range).collect();
            pages.sort_by_key(|page| page.start);
            let Store { addresses, chunks, views, stats, .. } = &*world.store;
            let holes: Vec<_> = addresses.holes(Zone::Large).collect();
            let is_offered =
                |page: &Range<usize>| holes.iter().any(|hole| hole.contains(&page.start));
            assert!(!pages.iter().any(is_offered), "a page's slot counts as vacant");
            let homes = [addresses.homes(), chunks.homes()].concat();
            let asleep =
                world.lanes.iter().filter(|lane| lane.asleep).flat_map(|lane| lane.arenas());
            let asleep: Vec<_> =
                asleep.flat_map(|(_, arena)| arena.pages()).map(Page::range).collect();
            pages.retain(|page| !asleep.contains(page) || homes.contains(page));
            assert_eq!(pages, homes, "each page is in exactly one arena");
            let spare: Vec<_> = views.iter().flat_map(|view| &view.homes).collect();
            assert!(
                spare.iter().all(|home| pages.contains(home)),
                "a view shows a page that is gone"
            );
            assert_eq!(spare.len(), addresses.mapping_count(Zone::Views));
            for lane in &world.lanes {
                let extents = lane.extents();
                assert_eq!(
                    extents.iter().map(|extent| extent.size).sum::<usize>(),
                    lane.page_bytes()
                );
                assert_eq!(
                    extents.iter().map(|extent| extent.blocks.len()).sum::<usize>(),
                    lane.live_block_count
                );
                assert_eq!(lane.tenants().map(|block| block.len).sum::<usize>(), lane.live_bytes);
            }
            assert!(world.live_bytes() <= stats.peak_live_bytes);
            Ok(())
        })
    }
}

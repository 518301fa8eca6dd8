//! The invariants of an allocator's records, for tests in which no other thread uses it.

use std::ops::Range;

use pageloom_hal::Result;
use rangemap::RangeSet;

use super::Engine;
use super::arena::{IN_ALIAS, Phase, ungroup};
use super::state::idle_pages;
use crate::base::AllocatorBackend;
use crate::pages::Backing;
use crate::policy::HEAP_COUNT;

pub(crate) fn audit<B: AllocatorBackend>(engine: &Engine<B>) -> Result<()> {
    let mut driver = engine.driver()?;
    let state = driver.state()?;
    let blocks = state.blocks.audit();
    let (mut expected, mut host_pages) = (Vec::new(), RangeSet::new());
    for (id, arena) in state.arenas.iter() {
        assert_eq!(arena.pin_count, 0);
        let has_idle_pages = idle_pages(&state.blocks, id, arena).next().is_some();
        assert!(
            state.arenas.listed().contains(&id) || !has_idle_pages || arena.is_open_and_fixed()
        );
        let live: Vec<_> = state
            .blocks
            .live_blocks()
            .filter(|live| ungroup(state.blocks.group_of(live.block)).0 == id)
            .collect();
        assert_eq!(
            (arena.live_block_count, arena.live_bytes),
            (live.len(), live.iter().map(|live| live.len).sum())
        );
        let on_host =
            live.iter().map(|live| state.bytes_on_host(live.start..live.start + live.len));
        assert_eq!(arena.live_host_bytes, on_host.sum());

        for heap in 0..HEAP_COUNT {
            let of_heap = blocks.iter().filter(|(_, group, _)| ungroup(*group) == (id, heap));
            assert_eq!(arena.pages[heap], of_heap.map(|(range, ..)| range.clone()).collect());
            assert_eq!(arena.page_bytes[heap], arena.pages[heap].iter().map(Range::len).sum());
            let page_bytes = arena.table.page_bytes(heap);
            for run in arena.pages[heap].iter().filter(|_| engine.upstream.is_none()) {
                for (page, backing) in driver.mapper.pages_in(run.clone(), page_bytes) {
                    assert!(
                        page.end <= run.end && page.start.is_multiple_of(page_bytes),
                        "a page is cut"
                    );
                    assert!(
                        page.len() == page_bytes || arena.is_single_use,
                        "a page is in the wrong heap"
                    );
                    match backing {
                        None => assert!(arena.phase == Phase::Asleep, "a page has no memory"),
                        Some(Backing::Device) => expected.push(page),
                        Some(Backing::Spill | Backing::Host | Backing::Swap) => {
                            assert!(arena.can_have_host_pages());
                            host_pages.insert(page.clone());
                            let in_an_alias = state.place_in_an_alias(page.start);
                            host_pages
                                .extend(in_an_alias.map(|(_, start)| start..start + page.len()));
                            expected.push(page);
                        }
                    }
                }
            }
        }
    }
    assert_eq!(state.host_pages, host_pages);

    for (range, ..) in blocks.iter().filter(|(_, group, _)| ungroup(*group).1 == IN_ALIAS) {
        let homes = &state.aliases.get(range.start).expect("a block's alias is mapped").homes;
        assert!(
            homes.iter().map(|&home| state.blocks.range_of(home).len()).sum::<usize>()
                >= range.len()
        );
    }
    for (mut address, alias) in state.aliases.iter() {
        for home in &alias.pages {
            let (there, at_home) =
                (driver.mapper.page_around(address)?.1, driver.mapper.page_around(home.start)?.1);
            assert!(
                there.handle() == at_home.handle(),
                "an alias shows another page than its records say"
            );
            expected.push(address..address + home.len());
            address += home.len();
        }
    }
    let mut mappings: Vec<_> = driver.mapper.mappings().collect();
    mappings.sort_by_key(|mapping| mapping.start);
    expected.sort_by_key(|mapping| mapping.start);
    assert_eq!(mappings, expected, "the segments have other mappings than the records");

    let mut taken: RangeSet<_> = state
        .arenas
        .iter()
        .flat_map(|(_, arena)| arena.pages.iter().flat_map(RangeSet::iter))
        .cloned()
        .collect();
    taken.extend(expected.into_iter().chain(driver.mapper.stuck()));
    let vacant: RangeSet<_> =
        state.space.segments().flat_map(|usable| taken.gaps(usable)).collect();
    assert_eq!(
        vacant,
        state.space.holes(None).cloned().collect(),
        "addresses were lost, or are used twice"
    );
    assert!(state.stats.live_bytes <= state.stats.peak_live_bytes);
    Ok(())
}

use std::ops::Range;

use super::Readiness::{AfterHostWait, AfterStreamWait, Now};
use super::*;
use crate::base::Settings;

const MIB: usize = 1 << 20;
const LARGE: Heap = 2;
const HUGE: Heap = 3;

fn settings() -> Settings {
    let device =
        pageloom_hal::Device::open(pageloom_backends::HostBackend::builder().build().unwrap(), 0);
    Settings::default_for(&device.unwrap(), pageloom_hal::MemoryKind::Device)
}

fn run(mib: Range<usize>, heap: Heap, to_use: Readiness, to_unmap: Readiness) -> Run {
    Run {
        range: mib.start * MIB..mib.end * MIB,
        heap,
        to_use,
        to_unmap,
        starts_chunk: false,
        source: 0,
    }
}

fn ready(mib: Range<usize>, heap: Heap) -> Run {
    run(mib, heap, Now, Now)
}

/// A request for `mib`, while 1 GiB is held. The budget and the limit leave `room_mib` each.
fn ask(table: &Table, mib: usize, room_mib: [usize; 2]) -> Ask<'_> {
    let [budget, limit] = room_mib.map(|room| (1024 + room) * MIB);
    let ask = Ask::for_room(table, mib * MIB, 1024 * MIB, budget, limit);
    Ask { heap: table.heap_for(mib * MIB), may_alias: true, longest_wait: AfterHostWait, ..ask }
}

/// The plan's site, and the MiB that it takes, releases and creates.
fn outline(ask: &Ask, runs: &[Run]) -> Option<(Site, [usize; 3])> {
    let plan = plan(ask, runs, |_| None)?;
    let [taken, released] = [&plan.take, &plan.release]
        .map(|runs| runs.iter().map(|run| run.range.len()).sum::<usize>());
    let created: usize = plan.create.iter().map(|(_, bytes)| bytes).sum();
    Some((plan.site, [taken, released, created].map(|bytes| bytes / MIB)))
}

#[test]
fn the_table_gives_larger_blocks_larger_pages() {
    let page_mib = |settings: &Settings| {
        let table = Table::new(settings);
        [MIB, MIB + 512, 64 * MIB - 512, 64 * MIB, 512 * MIB]
            .map(|size| table.page_bytes(table.heap_for(size)) / MIB)
    };
    assert_eq!(page_mib(&settings()), [2, 2, 2, 16, 64]);
    assert_eq!(page_mib(&Settings { aliasing: false, ..settings() }), [2, 2, 2, 4, 16]);
    assert_eq!(page_mib(&Settings { page_bytes: Some(6 * MIB), ..settings() }), [2, 6, 6, 6, 6]);
    assert_eq!(page_mib(&Settings { granule: 32 * MIB, ..settings() }), [32, 32, 32, 32, 64]);
}

#[test]
fn pages_are_created_within_the_budget_then_taken_in_place_and_then_aliased() {
    let table = Table::new(&settings());
    let (whole, scattered) = ([ready(0..8, MEDIUM)], [ready(0..4, MEDIUM), ready(8..10, MEDIUM)]);
    assert_eq!(outline(&ask(&table, 8, [8, 8]), &whole), Some((Site::Home, [0, 0, 8])));
    assert_eq!(outline(&ask(&table, 8, [6, 8]), &whole), Some((Site::Home, [8, 0, 0])));
    assert_eq!(outline(&ask(&table, 8, [6, 8]), &scattered), Some((Site::NewAlias, [6, 0, 2])));
    assert_eq!(outline(&ask(&table, 8, [0, 0]), &scattered), None);
}

#[test]
fn without_aliasing_idle_pages_make_way_for_new_ones() {
    let table = Table::new(&settings());
    let ask = Ask { may_alias: false, ..ask(&table, 8, [2, 2]) };
    assert_eq!(
        outline(&ask, &[ready(0..4, MEDIUM), ready(8..10, MEDIUM)]),
        Some((Site::Home, [0, 6, 8]))
    );
}

#[test]
fn a_small_block_never_gets_a_large_page_and_a_large_block_gets_small_ones() {
    let table = Table::new(&settings());
    let released =
        plan(&ask(&table, 4, [0, 0]), &[ready(0..64, LARGE), ready(64..128, HUGE)], |_| None)
            .unwrap();
    assert_eq!((released.take, released.release), (vec![], vec![ready(48..64, LARGE)]));
    assert_eq!(
        outline(&ask(&table, 64, [0, 0]), &[ready(0..64, MEDIUM)]),
        Some((Site::Home, [64, 0, 0]))
    );
}

#[test]
fn at_the_limit_the_rest_of_a_large_block_gets_small_pages() {
    let table = Table::new(&settings());
    assert_eq!(
        outline(&ask(&table, 514, [0, 64]), &[ready(0..512, HUGE)]),
        Some((Site::NewAlias, [512, 0, 64]))
    );
    assert_eq!(
        outline(&ask(&table, 514, [0, 2]), &[ready(0..512, HUGE)]),
        Some((Site::NewAlias, [512, 0, 2]))
    );
}

#[test]
fn nothing_waits_while_there_is_room_and_the_device_waits_before_the_host() {
    let table = Table::new(&settings());
    let runs = [
        run(0..8, MEDIUM, AfterHostWait, AfterHostWait),
        run(16..26, MEDIUM, AfterStreamWait, AfterHostWait),
    ];
    assert_eq!(outline(&ask(&table, 8, [0, 8]), &runs), Some((Site::Home, [0, 0, 8])));
    assert_eq!(
        plan(&ask(&table, 8, [0, 0]), &runs, |_| None).unwrap().take[0].to_use,
        AfterStreamWait
    );
    assert_eq!(outline(&Ask { longest_wait: Now, ..ask(&table, 8, [0, 0]) }, &runs), None);
}

#[test]
fn a_spill_gets_all_that_the_device_has_left() {
    let table = Table::new(&settings());
    let spill = |host_mib| {
        plan_single_use(&ask(&table, 100, [0, 6]), &[ready(0..16, LARGE)], host_mib * MIB)
    };
    assert_eq!(spill(78).unwrap().site, Site::SingleUse { on_host: 78 * MIB });
    assert_eq!(spill(76), None);
}

#[test]
fn the_slack_doubles_with_the_calls_up_to_its_maximum_and_a_trim_resets_it() {
    let (gib, mut budget) =
        (1024 * MIB, Budget::new(&Settings { slack: 0.125, max_slack: 0.75, ..settings() }));
    budget.note_in_use(8 * gib);
    let after = [7999, 1, 8000, 8000].map(|calls| {
        budget.note_calls(calls);
        (budget.bytes(0, usize::MAX) / gib, budget.is_at_max_slack())
    });
    assert_eq!(after, [(9, false), (10, false), (12, false), (14, true)]);
    assert_eq!([10, 4].map(|soft_limit| budget.bytes(0, soft_limit * gib) / gib), [10, 8]);
    budget.reset();
    assert_eq!(budget.bytes(16 * gib, usize::MAX), 18 * gib);
}

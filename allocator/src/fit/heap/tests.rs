use proptest::prelude::*;

use super::super::UNIT;
use super::*;

fn give(heap: &mut Heap, range: Range<usize>, group: u32) {
    let block = heap.add(range, group);
    heap.free(block);
}

fn heap_of(units: Range<usize>) -> Heap {
    let mut heap = Heap::new();
    give(&mut heap, units.start * UNIT..units.end * UNIT, 0);
    heap
}

#[test]
fn an_exact_fit_is_found_in_its_own_class() {
    let mut heap = heap_of(8..1009);
    assert_eq!(heap.allocate(1002 * UNIT), None);
    assert_eq!(heap.allocate(1001 * UNIT).map(|(_, start)| start), Some(8 * UNIT));
}

#[test]
fn a_thorough_search_finds_what_a_hit_passes_over() {
    let mut heap = heap_of(8..1009);
    (1..=SCAN).for_each(|n| give(&mut heap, n * 2000 * UNIT..(n * 2000 + 1000) * UNIT, 0));
    let size = 1001 * UNIT;
    assert_eq!(heap.allocate(size), None);
    assert_eq!(heap.allocate_aligned(size, UNIT, size).map(|(_, start)| start), Some(8 * UNIT));
}

#[test]
fn no_block_spans_two_groups() {
    let mut heap = heap_of(8..16);
    give(&mut heap, 16 * UNIT..24 * UNIT, 1);
    assert_eq!(heap.allocate(9 * UNIT), None);
    assert_eq!(heap.runs().map(|run| run.len()).collect::<Vec<_>>(), [16 * UNIT]);
}

/// The model: the state of each unit.
const UNITS: usize = 600;

fn longest_free_run(model: &[State]) -> usize {
    model.split(|&state| state != State::Free).map(<[_]>::len).max().unwrap_or(0)
}

proptest! {
    #[test]
    fn random_operations_agree_with_a_table_of_units(
        operations in prop::collection::vec((0..6, 1..UNITS, 1..90usize), 1..300),
    ) {
        let (mut heap, mut model, mut used) = (Heap::new(), vec![State::Gap; UNITS], Vec::new());
        let mut reported = BTreeMap::new();
        for (operation, at, len) in operations {
            let run_of = |state| at..at + model[at..].iter().take(len).take_while(|&&s| s == state).count();
            let bytes = |units: &Range<usize>| units.start * UNIT..units.end * UNIT;
            let (gap, free) = (run_of(State::Gap), run_of(State::Free));
            let mut placed = None;
            match operation {
                0 if !gap.is_empty() => {
                    give(&mut heap, bytes(&gap), 0);
                    model[gap].fill(State::Free);
                }
                1 if !free.is_empty() && len % 2 == 0 => {
                    let block = heap.claim(bytes(&free)).unwrap();
                    heap.remove(block);
                    model[free].fill(State::Gap);
                }
                1 if !free.is_empty() => placed = Some((heap.claim(bytes(&free)).unwrap(), free)),
                2 => placed = heap.allocate(len * UNIT).map(|(block, start)| (block, start / UNIT..start / UNIT + len)),
                3 => match heap.allocate_aligned(len * UNIT, 4 * UNIT, (len + 3) * UNIT) {
                    Some((block, start)) => {
                        prop_assert_eq!(start % (4 * UNIT), 0);
                        placed = Some((block, start / UNIT..start / UNIT + len));
                    }
                    None => prop_assert!(longest_free_run(&model) < len + 3),
                },
                4 | 5 if !used.is_empty() => {
                    let (block, units): (_, Range<usize>) = used.swap_remove(at % used.len());
                    heap.leave(block);
                    prop_assert_eq!(heap.free(block).0, bytes(&units));
                    model[units].fill(State::Free);
                }
                _ => {}
            }
            if let Some((block, units)) = placed {
                prop_assert!(model[units.clone()].iter().all(|&state| state == State::Free));
                model[units.clone()].fill(State::Used);
                heap.enter(block, units.len() * UNIT - 1, false);
                used.push((block, units));
            }
            let around = used.iter().find(|(_, units)| units.contains(&at));
            prop_assert_eq!(
                heap.live_block(at * UNIT + len).map(|(block, live)| (block, live.start, live.len)),
                around.map(|(block, units)| (*block, units.start * UNIT, units.len() * UNIT - 1))
            );
            let count = |state| model.iter().filter(|&&s| s == state).count() * UNIT;
            let mut free = heap.audit();
            prop_assert_eq!(heap.bytes(), count(State::Free) + count(State::Used));
            prop_assert_eq!(free.iter().map(Range::len).sum::<usize>(), count(State::Free));
            if len % 5 == 0 {
                let changes = heap.take_changes(4 * UNIT);
                prop_assert!(changes.gone.iter().all(|start| reported.remove(start).is_some()));
                reported.extend(changes.new.into_iter().map(|block| (block.range.start, block.range)));
                free.retain(|block| block.len() >= 4 * UNIT);
                prop_assert_eq!(reported.values().cloned().collect::<Vec<_>>(), free);
            }
        }
    }
}

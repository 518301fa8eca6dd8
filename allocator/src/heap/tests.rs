use std::ops::Range;

use proptest::prelude::*;

use super::blocks::{SCAN, State};
use super::{Block, Blocks};
use crate::base::UNIT;

fn bytes(units: &Range<usize>) -> Range<usize> {
    units.start * UNIT..units.end * UNIT
}

fn give(blocks: &mut Blocks, units: Range<usize>, epoch: u64) {
    let block = blocks.add(bytes(&units), 0, false);
    blocks.free(block, epoch);
}

fn blocks_of(units: Range<usize>) -> Blocks {
    let mut blocks = Blocks::new();
    give(&mut blocks, units, 0);
    blocks
}

#[test]
fn an_exact_fit_is_found_in_its_own_class() {
    let mut blocks = blocks_of(8..1009);
    assert_eq!(blocks.allocate(0, 1002 * UNIT), None);
    let block = blocks.allocate(0, 1001 * UNIT).unwrap();
    assert_eq!(blocks.range_of(block), bytes(&(8..1009)));
}

#[test]
fn the_best_fit_finds_what_a_hit_passes_over() {
    let mut blocks = blocks_of(8..1009);
    for number in 1..=SCAN {
        give(&mut blocks, number * 2000..number * 2000 + 1000, 0);
    }
    let size = 1001 * UNIT;
    assert_eq!(blocks.allocate(0, size), None);
    assert_eq!(blocks.best_fit(0, (size, size), UNIT).map(|(_, start)| start), Some(8 * UNIT));
}

#[test]
fn no_block_spans_two_groups_or_two_chunks() {
    for (group, starts_chunk, fits) in [(0, false, true), (1, false, false), (0, true, false)] {
        let mut blocks = blocks_of(8..16);
        let neighbour = blocks.add(bytes(&(16..24)), group, starts_chunk);
        blocks.free(neighbour, 0);
        assert_eq!(blocks.allocate(0, 9 * UNIT).is_some(), fits);
    }
}

/// The model has the state of each unit, and the epoch of its last free.
const UNITS: usize = 600;

fn longest_free_run(model: &[State]) -> usize {
    model.split(|&state| state != State::Free).map(<[_]>::len).max().unwrap_or(0)
}

fn take(blocks: &mut Blocks, units: &Range<usize>) -> Block {
    let free = blocks.free_blocks(0, UNIT).find(|free| free.range.contains(&(units.start * UNIT)));
    blocks.take(&free.unwrap(), bytes(units))
}

proptest! {
    #[test]
    fn random_operations_agree_with_a_table_of_units(
        operations in prop::collection::vec((0..6, 1..UNITS, 1..90usize, 0..50u64), 1..300),
    ) {
        let (mut blocks, mut used) = (Blocks::new(), Vec::new());
        let (mut model, mut epochs) = (vec![State::Gap; UNITS], vec![0; UNITS]);
        for (operation, at, len, epoch) in operations {
            let run_of = |state| at..at + model[at..].iter().take(len).take_while(|&&s| s == state).count();
            let (gap, free) = (run_of(State::Gap), run_of(State::Free));
            let mut placed = None;
            match operation {
                0 if !gap.is_empty() => {
                    give(&mut blocks, gap.clone(), epoch);
                    model[gap.clone()].fill(State::Free);
                    epochs[gap].fill(epoch);
                }
                1 if !free.is_empty() && len % 2 == 0 => {
                    let block = take(&mut blocks, &free);
                    blocks.remove(block);
                    model[free].fill(State::Gap);
                }
                1 if !free.is_empty() => placed = Some(take(&mut blocks, &free)),
                2 => placed = blocks.allocate(0, len * UNIT),
                3 => match blocks.best_fit(0, (len * UNIT, (len + 3) * UNIT), 4 * UNIT) {
                    Some((free, start)) => {
                        prop_assert_eq!(start % (4 * UNIT), 0);
                        placed = Some(blocks.take(&free, start..start + len * UNIT));
                    }
                    None => prop_assert!(longest_free_run(&model) < len + 3),
                },
                4 | 5 if !used.is_empty() => {
                    let (block, units): (_, Range<usize>) = used.swap_remove(at % used.len());
                    prop_assert_eq!(blocks.leave(block), units.len() * UNIT - 1);
                    blocks.free(block, epoch);
                    model[units.clone()].fill(State::Free);
                    epochs[units].fill(epoch);
                }
                _ => {}
            }
            if let Some(block) = placed {
                let units = blocks.range_of(block).start / UNIT..blocks.range_of(block).end / UNIT;
                prop_assert!(model[units.clone()].iter().all(|&state| state == State::Free));
                model[units.clone()].fill(State::Used);
                blocks.enter(block, units.len() * UNIT - 1, false);
                used.push((block, units));
            }
            let around = used.iter().find(|(_, units)| units.contains(&at));
            prop_assert_eq!(
                blocks.live_block_around(at * UNIT + len).map(|live| (live.block, live.start, live.len)),
                around.map(|(block, units)| (*block, units.start * UNIT, units.len() * UNIT - 1))
            );
            let mut found = vec![State::Gap; UNITS];
            for (range, _, is_free) in blocks.audit() {
                found[range.start / UNIT..range.end / UNIT].fill(if is_free { State::Free } else { State::Used });
            }
            prop_assert_eq!(&found, &model);
            for free in blocks.free_blocks(0, UNIT) {
                let latest = epochs[free.range.start / UNIT..free.range.end / UNIT].iter().max();
                prop_assert!(Some(&free.epoch) >= latest, "a free block has forgotten a use");
            }
        }
    }
}

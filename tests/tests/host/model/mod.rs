//! Random operations on several held-back streams, against a model of who may touch which byte.
//!
//! The seed is fixed. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` try others, and more. The kernel
//! chooses the segments' addresses, so a case that fails may need several runs to fail again.

mod order;
mod pools;
mod run;
mod swaps;

use std::cell::Cell;

use pageloom_tests::MIB;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use pools::Kind;
use run::{Operation, POOLS, Run, STREAMS, Setup};

fn setup(aliasing: bool) -> impl Strategy<Value = Setup> {
    let sizes = (
        prop::sample::select(vec![48, 96, 4096]),
        prop::sample::select(vec![Some(2), Some(2), Some(8), None]),
        prop::sample::select(vec![0, 12, 1000]),
        prop::sample::select(vec![0, 0, 16, 64]),
    );
    let choices = [0.3, 0.85, 0.3, 0.25].map(prop::bool::weighted);
    (sizes, 1..=STREAMS, choices).prop_map(
        move |(
            (cap_mib, page_mib, max_spares, spill_mib),
            streams,
            [borrowed, waits, device_order, has_hips_rules],
        )| Setup {
            aliasing,
            cap_mib,
            spill_mib,
            page_mib,
            max_spares,
            streams,
            borrowed,
            waits,
            device_order,
            has_hips_rules,
        },
    )
}

fn len() -> impl Strategy<Value = usize> {
    prop_oneof![1 => 0..5000usize, 2 => 0..MIB, 4 => MIB..7 * MIB, 3 => (1..12usize).prop_map(|pages| pages * 2 * MIB), 1 => MIB..40 * MIB]
}

fn allocate(pool: impl Strategy<Value = Option<usize>>) -> impl Strategy<Value = Operation> {
    let alignment = prop_oneof![12 => Just(512usize), 1 => Just(64 << 10), 1 => Just(4 * MIB)];
    (pool, any::<bool>(), 0..STREAMS, len(), alignment).prop_map(
        |(pool, raw, stream, len, alignment)| Operation::Allocate {
            pool,
            raw,
            stream,
            len,
            alignment,
        },
    )
}

fn ordinary_operation() -> impl Strategy<Value = Operation> {
    let (stream, block) = (0..STREAMS, 0..1000usize);
    prop_oneof![
        20 => allocate(Just(None)),
        17 => block.clone().prop_map(|block| Operation::Free { block }),
        4 => (block, stream.clone()).prop_map(|(block, stream)| Operation::UseOn { block, stream }),
        6 => (stream.clone(), 1..40u64).prop_map(|(stream, count)| Operation::Advance { stream, count }),
        1 => stream.prop_map(|stream| Operation::Replace { stream }),
        1 => Just(Operation::Trim),
        1 => Just(Operation::BringHome),
        1 => Just(Operation::FailNextRecord),
    ]
}

fn any_operation() -> impl Strategy<Value = Operation> {
    let (pool, block) = (0..POOLS, 0..1000usize);
    let kind = prop::sample::select(vec![
        Kind::Fixed,
        Kind::Fixed,
        Kind::Custom,
        Kind::Cutting,
        Kind::Tag,
    ]);
    prop_oneof![
        50 => ordinary_operation(),
        12 => allocate(pool.clone().prop_map(Some)),
        5 => block.clone().prop_map(|block| Operation::Free { block }),
        8 => (block.clone(), pool.clone()).prop_map(|(block, keeper)| Operation::FreeInto { block, keeper }),
        2 => block.prop_map(|block| Operation::FreeWrongly { block }),
        6 => (pool.clone(), kind).prop_map(|(pool, kind)| Operation::Open { pool, kind }),
        3 => pool.clone().prop_map(|pool| Operation::MoveTag { pool }),
        3 => pool.prop_map(|pool| Operation::SleepOrWake { pool }),
        2 => (0..20 * MIB).prop_map(|len| Operation::Resize { len }),
        1 => prop::sample::select(vec![24, 48, 96]).prop_map(|mib| Operation::SetCap { mib }),
        1 => (0..STREAMS).prop_map(|stream| Operation::BeginCapture { stream }),
        4 => Just(Operation::EndCapture),
        1 => Just(Operation::Synchronize),
    ]
}

fn check(aliasing: bool, operation: impl Strategy<Value = Operation>) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(u64::from(aliasing));
    }
    let totals: [Cell<u64>; 4] = Default::default();
    let cases = (setup(aliasing), prop::collection::vec(operation, 0..250));
    let result = TestRunner::new(config).run(&cases, |(setup, operations)| {
        let mut run = Run::new(setup);
        operations.into_iter().for_each(|operation| run.apply(operation));
        let stats = run.finish();
        for (total, count) in totals.iter().zip([
            stats.moved_page_count,
            stats.device_wait_count,
            stats.host_wait_count,
            stats.spill_count,
        ]) {
            total.set(total.get() + count);
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(
        totals.iter().all(|total| total.get() > 0),
        "the cases never moved, waited or spilled: {totals:?}"
    );
}

#[test]
fn random_operations_keep_stream_order_with_aliasing() {
    check(true, ordinary_operation());
}

#[test]
fn random_operations_keep_stream_order_without_aliasing() {
    check(false, ordinary_operation());
}

#[test]
fn pools_tags_buffers_and_captures_keep_stream_order_with_aliasing() {
    check(true, any_operation());
}

#[test]
fn pools_tags_buffers_and_captures_keep_stream_order_without_aliasing() {
    check(false, any_operation());
}

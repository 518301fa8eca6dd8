//! `pageloom generate`, as a user runs it.

use std::collections::{HashMap, HashSet};

use crate::common::{Run, pageloom, replay};

const KINDS: [&str; 18] = [
    "growing",
    "long-lived",
    "phases",
    "producer-consumer",
    "many-blocks --blocks 3000",
    "eviction",
    "offload",
    "kept-outputs",
    "serving",
    "kv-cache",
    "dataframe",
    "task-streams",
    "short-streams",
    "tiny-streams",
    "token-budget",
    "ragged",
    "decode",
    "chat",
];

fn generate(flags: &str) -> Run {
    let arguments: Vec<_> = ["generate"].into_iter().chain(flags.split_whitespace()).collect();
    pageloom("host", &arguments, "")
}

/// Whether each row allocates, with its pointer, size and stream.
fn rows(trace: &str) -> impl Iterator<Item = (bool, &str, u64, &str)> {
    trace.lines().skip(1).map(|line| {
        let fields: Vec<_> = line.split(',').collect();
        (fields[2] == "allocate", fields[3], fields[4].parse().unwrap(), fields[5])
    })
}

#[test]
fn every_kind_replays_and_comes_near_its_peak() {
    for kind in KINDS {
        for (peak, bytes) in [("1MiB", 1 << 20), ("2GiB", 2 << 30)] {
            let trace = generate(&format!("{kind} --events 12000 --peak {peak} --streams 3"));
            let run = replay("-", "--json", trace.stdout);
            let report = run.json();
            assert_eq!((run.status, &*run.stderr), (0, ""), "{kind}");
            assert_eq!((&report["events"], &report["streams"]), (&12000.into(), &3.into()));
            let live = report["peak_live_bytes"].as_u64().unwrap();
            assert!((bytes / 10 * 8..=bytes).contains(&live), "{kind}: {live} of {bytes}");
        }
    }
}

#[test]
fn the_seed_alone_decides_the_file() {
    for kind in KINDS {
        let [first, again, other] =
            [7, 7, 8].map(|seed| generate(&format!("{kind} --events 4000 --seed {seed}")).stdout);
        assert!(first == again && first != other, "{kind}");
    }
}

#[test]
fn growing_sizes_only_grow() {
    let trace = generate("growing --events 2000").stdout;
    let sizes: Vec<_> = rows(&trace).filter(|row| row.0).map(|row| row.2).collect();
    assert!(sizes.len() > 1000 && sizes.is_sorted_by(|earlier, later| earlier < later));
}

#[test]
fn many_blocks_keeps_100_000_live() {
    let (trace, mut live, mut most) = (generate("many-blocks").stdout, 0, 0);
    for (allocates, ..) in rows(&trace) {
        live += if allocates { 1 } else { -1 };
        most = most.max(live);
    }
    assert_eq!((most, live), (100_000, 100_000));
}

#[test]
fn consumers_free_what_producers_allocate() {
    let (trace, mut owners) = (generate("producer-consumer --events 2000").stdout, HashMap::new());
    let handed_over = rows(&trace)
        .filter(|&(_, pointer, _, stream)| *owners.entry(pointer).or_insert(stream) != stream);
    assert!(handed_over.count() > 400);
}

#[test]
fn after_an_eviction_or_an_offload_one_block_fills_the_peak() {
    for kind in ["eviction", "offload"] {
        let (trace, mut live) = (generate(&format!("{kind} --events 20000")).stdout, 0);
        let fills = rows(&trace).filter(|&(allocates, _, size, _)| {
            live = if allocates { live + size } else { live - size };
            allocates && size > 4 << 30 && live == 16 << 30
        });
        assert!(fills.count() >= 2, "{kind}");
    }
}

#[test]
fn the_kinds_for_many_streams_have_them_by_default() {
    for (kind, count) in [("task-streams", 64), ("tiny-streams", 512), ("short-streams", 2048)] {
        let trace = generate(&format!("{kind} --events 20000")).stdout;
        assert_eq!(rows(&trace).map(|row| row.3).collect::<HashSet<_>>().len(), count, "{kind}");
    }
}

#[test]
fn the_small_blocks_of_thousands_of_streams_pin_no_large_pages() {
    let trace = generate("task-streams --streams 3000 --events 70000").stdout;
    // Without this setting, the streams' misses would raise the budget, and hide what is pinned.
    let report = replay("-", "--json --conf max_slack=0", trace).json();
    let bytes = |key: &str| report[key].as_u64().unwrap();
    assert!(bytes("peak_held_bytes") < bytes("peak_live_bytes") + 3000 * (2 << 20), "{report}");
}

#[test]
fn a_trace_that_fills_the_device_needs_few_driver_calls() {
    for (kind, device) in [("token-budget", 66), ("ragged", 66), ("decode", 66)] {
        let trace = generate(&format!("{kind} --events 20000 --peak 64GiB")).stdout;
        let report =
            replay("-", &format!("--json --passes 2 --device-size {device}GiB"), trace).json();
        let calls = [0, 1].map(|pass| report["passes"][pass]["driver_calls"].as_u64().unwrap());
        assert!(calls[0] + calls[1] <= 1500 * 64, "{kind}: {calls:?}");
    }
}

#[test]
fn flags_that_do_not_fit_the_kind_are_refused() {
    let cases = [
        ("phases --blocks 5", "--blocks is for many-blocks"),
        ("many-blocks --events 50", "100000 blocks need"),
        ("producer-consumer --streams 1", "--streams 2 or more"),
        ("growing --peak 1000", "at least 1 MiB"),
    ];
    for (flags, cause) in cases {
        let run = generate(flags);
        assert_eq!((run.status, &*run.stdout), (2, ""));
        assert!(run.stderr.contains(cause), "{cause:?} is not in {}", run.stderr);
    }
}

//! `pageloom replay` and `pageloom devices`.

use crate::common::{pageloom, replay};

const TRACES: [&str; 2] = [
    concat!(env!("CARGO_MANIFEST_DIR"), "/../traces/resnet_fixed.csv.gz"),
    concat!(env!("CARGO_MANIFEST_DIR"), "/../traces/streams_serving.csv.gz"),
];

const TWO_STREAMS: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.0,allocate,0xa00,8388608,0x10
1,00:00:00.1,free,0xa00,8388608,0x10
1,00:00:00.2,allocate,0xa00,8388608,0x20
";

#[test]
fn devices_lists_every_backend() {
    let run = pageloom("host", &["devices"], "");
    assert_eq!(run.status, 0);
    for part in [
        "cuda:",
        "host:\n  device 0: Host memory, 64 GiB",
        "2 MiB minimum",
        "aliasing yes",
        "chosen: host",
    ] {
        assert!(run.stdout.contains(part), "{part:?} is not in {}", run.stdout);
    }
}

#[test]
fn json_has_the_promised_keys() {
    let report = replay("-", "--json --passes 2", TWO_STREAMS).json();
    assert_eq!((&report["backend"], &report["events"]), (&"host".into(), &3.into()));
    assert_eq!(
        (&report["peak_live_bytes"], &report["peak_held_bytes"]),
        (&8388608.into(), &8388608.into())
    );
    let passes = report["passes"].as_array().unwrap();
    assert!(passes.iter().all(|pass| pass["seconds"].as_f64() > Some(0.0)));
    // One reservation, and a create, a map and a set-access for each of four pages.
    assert_eq!(
        passes.iter().map(|pass| pass["driver_calls"].as_u64().unwrap()).collect::<Vec<_>>(),
        [13, 0]
    );
}

#[test]
fn lag_costs_memory_or_a_wait() {
    let figures = |flags| {
        let report = replay("-", flags, TWO_STREAMS).json();
        (
            report["peak_held_bytes"].as_u64().unwrap() >> 20,
            report["passes"][0]["device_waits"].as_u64().unwrap(),
        )
    };
    assert_eq!(
        ["--json --lag 0", "--json --lag 2", "--json --lag 2 --cap 1x"].map(figures),
        [(8, 0), (16, 0), (8, 1)]
    );
}

#[test]
fn the_shipped_traces_verify_under_a_cap_with_lagging_streams() {
    for (trace, aliasing) in
        TRACES.into_iter().flat_map(|trace| [(trace, ""), (trace, "--no-aliasing")])
    {
        let run = replay(
            trace,
            &format!("--json --verify --lag 200 --cap 1.1x --passes 2 {aliasing}"),
            "",
        );
        let report = run.json();
        assert_eq!((run.status, &report["verified"]), (0, &true.into()), "{}", run.stderr);
        assert_eq!(report["aliasing"], aliasing.is_empty());
    }
}

#[test]
fn a_replay_always_gives_the_same_result() {
    let figures = |()| {
        let report = replay(TRACES[1], "--json --lag 50", "").json();
        (report["peak_held_bytes"].clone(), report["passes"][0]["driver_calls"].clone())
    };
    let [first, second] = [(); 2].map(figures);
    assert_eq!(first, second);
}

#[test]
fn out_of_memory_is_status_1_with_the_line() {
    let run = replay("-", "--cap 4MiB --json", TWO_STREAMS);
    assert_eq!(run.status, 1);
    assert!(run.stderr.contains("line 2: out of memory"), "{}", run.stderr);
    assert!(run.json()["error"].as_str().unwrap().contains("cap of 4 MiB"));
}

#[test]
fn bad_input_is_status_2_with_the_cause() {
    let cases = [
        (replay("-", "", TWO_STREAMS.replace("free", "lose")), "line 3: Action \"lose\""),
        (replay("missing.csv", "", ""), "missing.csv: No such file"),
        (replay("-", "--cap 1.02", TWO_STREAMS), "write 1.02x"),
        (replay("-", "--passes 0", TWO_STREAMS), "--passes"),
        (replay("-", "--device 3", TWO_STREAMS), "no host device 3"),
        (replay("-", "--backend metal", TWO_STREAMS), "unknown backend \"metal\""),
        (pageloom("metal", &["replay", "-"], TWO_STREAMS), "PAGELOOM_BACKEND: unknown backend"),
    ];
    for (run, cause) in cases {
        assert_eq!((run.status, &*run.stdout), (2, ""));
        assert!(run.stderr.contains(cause), "{cause:?} is not in {}", run.stderr);
    }
}

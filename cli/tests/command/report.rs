//! `pageloom report`, as a user runs it. `python/test_report.py` opens its pages in a browser.

use std::fs;

use crate::common::{pageloom, replay};

const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.0,allocate,0xa00,8388608,0
1,00:00:00.1,allocate failure,(nil),25165824,0
";

fn path(name: &str) -> String {
    format!("{}/report-{name}", env!("CARGO_TARGET_TMPDIR"))
}

fn figures(file: &str, flags: &str, input: &str) -> serde_json::Value {
    let arguments = ["report", file, "--json"].into_iter().chain(flags.split_whitespace());
    pageloom("host", &arguments.collect::<Vec<_>>(), input).json()
}

#[test]
fn a_failed_request_gets_the_cap_that_serves_it_and_no_backend_is_needed() {
    let run = pageloom("cuda", &["report", "-", "-o", &path("failed.html")], LOG);
    assert_eq!(run.status, 0, "{}", run.stderr);
    let verdict = "At row 3 of the file the job asked for 24 MiB in vain, with 8 MiB live.";
    assert!(run.stdout.contains(verdict) && run.stdout.contains("32 MiB under Pageloom"));
    assert!(fs::read_to_string(path("failed.html")).unwrap().contains(verdict));

    let granted = LOG.replace(" failure,(nil)", ",0xb00");
    assert_eq!(["--cap 32MiB", "--cap 30MiB"].map(|cap| replay("-", cap, &granted).status), [0, 1]);
}

#[test]
fn a_job_larger_than_the_default_device_has_a_report() {
    let log = LOG.replace("8388608", "137438953472");
    assert_eq!(figures("-", "", &log)["pageloom"]["smallest_cap_bytes"], 128u64 << 30);
}

/// The ratios are what PyTorch 2.11 held on an H200, in `benchmarks/run peers`.
#[test]
fn the_models_hold_what_pytorch_held_and_the_smallest_cap_lasts_three_passes() {
    for (name, ratios) in [("resnet_fixed", [1.220, 1.008]), ("streams_serving", [11.519, 6.928])] {
        let file = format!("{}/../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"));
        let all = figures(&file, "", "");
        for (key, ratio) in ["pytorch_default", "pytorch_expandable"].into_iter().zip(ratios) {
            let on_a_gpu = ratio * all["peak_live_bytes"].as_f64().unwrap();
            let error = all[key]["peak_held_bytes"].as_f64().unwrap() / on_a_gpu - 1.0;
            assert!(error.abs() < 0.002, "{name}, {key}: {error}");
        }
        assert!(all["leak"].is_null(), "{name}");
        let cap = all["pageloom"]["smallest_cap_bytes"].as_u64().unwrap();
        let status = |cap| replay(&file, &format!("--passes 3 --cap {cap}"), "").status;
        assert_eq!([cap, cap - (2 << 20)].map(status), [0, 1], "{name}");
    }
}

#[test]
fn the_verdict_names_the_default_allocator_where_that_needs_the_least() {
    // The default allocator keeps results of this size out of the segments of the scratch blocks.
    let row =
        |action, number: usize, len: usize| format!("{action},{:#x},{len},0\n", 512 * (number + 1));
    let mut trace = String::from("Action,Pointer,Size,Stream\n");
    trace.extend((0..100).map(|at| row("allocate", at, [20 << 20, 1_100_000][at % 2])));
    trace.extend((0..100).step_by(2).map(|at| row("free", at, 20 << 20)));
    trace += &row("allocate", 100, 1 << 30);
    assert_eq!(figures("-", "", &trace)["verdict"], "default_is_enough");
}

#[test]
fn the_verdict_names_the_cheapest_cure_that_fits() {
    let file = format!("{}/../traces/streams_serving.csv.gz", env!("CARGO_MANIFEST_DIR"));
    for (flags, verdict) in [
        ("", "pageloom_needs_less"),
        ("--memory 3x", "fits_as_it_is"),
        ("--memory 1.3x", "expandable_is_enough"),
        ("--memory 1.05x", "only_pageloom_fits"),
        ("--memory 0.9x", "nothing_fits"),
    ] {
        let all = figures(&file, flags, "");
        assert_eq!(all["verdict"], verdict, "{flags}");
        assert_eq!(all["spill_bytes"].is_u64(), verdict == "nothing_fits", "{flags}");
    }
}

#[test]
fn a_job_that_would_fail_earlier_under_pageloom_is_told_so() {
    let arguments = ["report", "-", "-o", &path("earlier.html"), "--memory", "6MiB"];
    let said = pageloom("host", &arguments, LOG).stdout;
    assert!(said.contains("it would have failed earlier, at row 2 of the file"), "{said}");
}

#[test]
fn a_refusal_leaves_the_files_as_they_were() {
    let log = path("own.csv");
    fs::write(&log, LOG).unwrap();
    let cases = [
        ([&log[..], "-o", &log], "", "it is the trace itself"),
        (["-", "-o", &log], "no log", "none of its 1 line(s)"),
        (["-", "-o", &log], &LOG.replace("8388608", "1125899906842624"), "limit of 4 TiB"),
        (["-", "-o", &path("missing/page.html")], LOG, "page.html: No such file"),
        (["-", "--snapshot-device", "0"], LOG, "--snapshot-device is for snapshots"),
    ];
    for (arguments, input, cause) in cases {
        let run = pageloom("host", &[&["report"][..], &arguments].concat(), input);
        assert_eq!((run.status, &*run.stdout), (2, ""));
        assert!(run.stderr.contains(cause), "{cause:?} is not in {}", run.stderr);
        assert_eq!(fs::read_to_string(&log).unwrap(), LOG);
    }
}

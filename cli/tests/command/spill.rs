//! Spill, as `replay` and `report` show it.

use crate::common::{pageloom, replay};

const MIB: u64 = 1 << 20;

/// Steps that each take and free a block of `usual` MiB. In the second, `extra` MiB more are live,
/// and `is_kept` says whether those outlive it.
fn log(step_count: usize, usual: u64, extra: u64, is_kept: bool) -> String {
    let row = |action, at, mib| format!("1,00:00:00.0,{action},{at},{},0\n", mib * MIB);
    let mut log = String::from("Thread,Time,Action,Pointer,Size,Stream\n");
    for step in 0..step_count {
        log += &row("allocate", "0xa00", usual);
        if step == 1 {
            log += &row("allocate", "0xb00", extra);
            log.extend((!is_kept).then(|| row("free", "0xb00", extra)));
        }
        log += &row("free", "0xa00", usual);
    }
    log
}

#[test]
fn the_first_spill_is_reported_once_and_so_are_blocks_that_outlive_their_step() {
    for is_kept in [false, true] {
        let flags = "--cap 64MiB --conf spill=1GiB --verify --json";
        let run = replay("-", flags, log(40, 60, 10, is_kept));
        assert_eq!(run.json()["peak_spilled_bytes"], 6 * MIB);
        let lines: Vec<_> = run.stderr.lines().collect();
        assert_eq!(lines.len(), 1 + usize::from(is_kept), "{lines:?}");
        assert!(
            ["10 MiB does not fit", "6 MiB of it", "spill=1 GiB"]
                .iter()
                .all(|it| lines[0].contains(it))
        );
        assert!(
            !is_kept || (lines[1].contains("6 MiB of them") && lines[1].contains("bring_home"))
        );
    }
    let run = replay("-", "--conf spill=1GiB --json", log(4, 60, 10, false));
    assert_eq!((&run.json()["peak_spilled_bytes"], &*run.stderr), (&0.into(), ""));
}

#[test]
fn a_report_gives_the_spill_that_completes_and_its_share_of_the_events() {
    let (log, page) =
        (log(4, 60, 10, false), format!("{}/spill.html", env!("CARGO_TARGET_TMPDIR")));
    let report = |memory| pageloom("host", &["report", "-", "-o", &page, "--memory", memory], &log);
    assert!(!report("70MiB").stdout.contains("spill="));
    let (run, advice) =
        (report("64MiB"), "spill=6MiB, and has bytes on the host for 1 of its 10 events (10.00%)");
    assert!(run.stdout.contains(advice) && run.stderr.is_empty(), "{}{}", run.stdout, run.stderr);
    assert!(std::fs::read_to_string(&page).unwrap().contains(advice));
    let status = |spill| replay("-", &format!("--cap 64MiB --conf spill={spill}"), &log).status;
    assert_eq!(["6MiB", "4MiB"].map(status), [0, 1]);
}

#[test]
fn a_failed_request_counts_towards_the_spill() {
    let log = log(1, 60, 0, false) + "1,00:00:00.0,allocate failure,(nil),83886080,0\n";
    let page = format!("{}/spill-failed.html", env!("CARGO_TARGET_TMPDIR"));
    let said = pageloom("host", &["report", "-", "-o", &page, "--memory", "64MiB"], log).stdout;
    for words in ["needs 16 MiB more", "spill=16MiB", "1 of its 3 events", "would need more"] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn the_shipped_traces_complete_in_nine_tenths_of_their_live_bytes() {
    for name in ["resnet_fixed", "streams_serving"] {
        let file = format!("{}/../traces/{name}.csv.gz", env!("CARGO_MANIFEST_DIR"));
        let report = replay(&file, "--cap 0.9x --conf spill=8GiB --verify --json", "").json();
        let bytes = |key: &str| report[key].as_f64().unwrap();
        assert_eq!(report["verified"], true, "{report}");
        assert!((0.1..0.15).contains(&(bytes("peak_spilled_bytes") / bytes("peak_live_bytes"))));
    }
}

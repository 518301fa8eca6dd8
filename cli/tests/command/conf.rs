//! `--conf`, as a user gives it to `replay` and `report`.

use crate::common::{pageloom, replay};

const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.0,allocate,0xa00,3145728,0
";

#[test]
fn a_replay_follows_each_setting() {
    let held =
        |flags| replay("-", &format!("--json {flags}"), LOG).json()["peak_held_bytes"].as_u64();
    assert_eq!(["", "--conf page_size=32MiB"].map(held), [Some(4 << 20), Some(32 << 20)]);
    let report = replay("-", "--json --conf aliasing=FALSE --conf slack=2%,cap=8MiB", LOG).json();
    assert_eq!((&report["aliasing"], &report["cap_bytes"]), (&false.into(), &(8 << 20).into()));
}

#[test]
fn a_report_follows_the_settings_and_names_them() {
    let page = format!("{}/conf.html", env!("CARGO_TARGET_TMPDIR"));
    let arguments = ["report", "-", "--json", "-o", &page, "--conf", "page_size=32MiB"];
    assert_eq!(pageloom("host", &arguments, LOG).json()["pageloom"]["peak_held_bytes"], 32 << 20);
    assert!(std::fs::read_to_string(page).unwrap().contains("<code>page_size=32MiB</code>"));
}

#[test]
fn a_setting_that_is_wrong_or_would_be_ignored_is_refused() {
    for (arguments, cause) in [
        ("replay - --conf pages=2", "the known keys are cap"),
        ("replay - --conf page_size=3MiB", "multiple of 2 MiB"),
        ("replay - --cap 2x --conf cap=1GiB", "--cap sets that too"),
        ("replay - --no-aliasing --conf aliasing=true", "--no-aliasing sets that too"),
        ("report - --conf spill=1GiB", "finds the spill by itself"),
        ("report - --conf cap=1GiB", "finds the caps by itself"),
    ] {
        let run = pageloom("host", &arguments.split(' ').collect::<Vec<_>>(), LOG);
        assert_eq!((run.status, &*run.stdout), (2, ""), "{arguments}");
        assert!(run.stderr.contains(cause), "{cause:?} is not in {}", run.stderr);
    }
}

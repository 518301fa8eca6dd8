//! `pageloom report`, as a user runs it. `python/test_report.py` opens its pages in a browser.

mod common;

use std::fs;

use common::{pageloom, replay};

const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.0,allocate,0xa00,8388608,0
1,00:00:00.1,allocate failure,(nil),25165824,0
";

fn path(name: &str) -> String {
    format!("{}/report-{name}", env!("CARGO_TARGET_TMPDIR"))
}

#[test]
fn a_failed_request_gets_the_cap_that_serves_it_and_no_backend_is_needed() {
    let run = pageloom("cuda", &["report", "-", "-o", &path("failed.html")], LOG);
    assert_eq!(run.status, 0, "{}", run.stderr);
    let verdict =
        "At line 3 the job asked for 24 MiB, with 8 MiB live. Pageloom serves it within 32 MiB.";
    assert!(run.stdout.contains("smallest cap  8 MiB") && run.stdout.contains(verdict));
    assert!(fs::read_to_string(path("failed.html")).unwrap().contains(verdict));

    let granted = LOG.replace(" failure,(nil)", ",0xb00");
    assert_eq!(["--cap 32MiB", "--cap 30MiB"].map(|cap| replay("-", cap, &granted).status), [0, 1]);
}

#[test]
fn a_job_larger_than_the_default_device_has_a_report() {
    let log = LOG.replace("8388608", "137438953472");
    let run = pageloom("host", &["report", "-", "-o", &path("large.html")], log);
    assert!(run.stdout.contains("smallest cap  128 GiB"), "{}{}", run.stdout, run.stderr);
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

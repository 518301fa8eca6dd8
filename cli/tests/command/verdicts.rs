//! The verdicts of `pageloom report`.

use serde_json::{Value, json};

use crate::common::pageloom;

const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;

/// A profiler's trace. Each step has a block and its bytes, which are negative for a free.
/// Block 0 stands for a request that has failed.
struct Profile {
    gpu: &'static str,
    device_type: u8,
    device_bytes: i64,
    live_before: i64,
    /// What the job's allocator holds beyond the peak of its live bytes.
    cached: i64,
}

const A10: Profile = Profile {
    gpu: "NVIDIA A10",
    device_type: 1,
    device_bytes: 22 * GIB,
    live_before: 0,
    cached: 0,
};

impl Profile {
    fn of(&self, steps: &[(i64, i64)]) -> String {
        let (mut events, mut live, mut peak) = (Vec::new(), self.live_before, 0);
        for (time, &(block, bytes)) in steps.iter().enumerate() {
            live += if block == 0 { 0 } else { bytes };
            peak = peak.max(live);
            let name = if block == 0 { "[OutOfMemory]" } else { "[memory]" };
            events.push(json!({"name": name, "ts": time, "args": {
                "Device Type": self.device_type, "Device Id": 0, "Addr": block << 36, "Bytes": bytes,
                "Total Allocated": live, "Total Reserved": peak + self.cached,
            }}));
        }
        let gpu = json!({"id": 0, "name": self.gpu, "totalGlobalMem": self.device_bytes});
        json!({"deviceProperties": [gpu], "traceEvents": events}).to_string()
    }
}

/// The report's JSON, and its words.
fn report(trace: &str, flags: &str) -> (Value, String) {
    let run = |more: &[&str]| {
        let words = ["report", "-"].into_iter().chain(flags.split_whitespace());
        pageloom("host", &words.chain(more.iter().copied()).collect::<Vec<_>>(), trace)
    };
    (run(&["--json"]).json(), run(&["-o", "/dev/null"]).stdout)
}

/// Every other block is freed, and then one block asks for most of what they had.
fn scattered() -> Vec<(i64, i64)> {
    let blocks = (1..=200).map(|block| (block, 16 * MIB));
    let frees = (1..=200).step_by(2).map(|block| (block, -16 * MIB));
    blocks.chain(frees).chain([(0, 1400 * MIB)]).collect()
}

#[test]
fn the_devices_size_bounds_what_the_job_may_have() {
    let (figures, words) = report(&A10.of(&[(1, 14 * GIB), (2, 6 * GIB), (0, 5 * GIB)]), "");
    assert_eq!(
        (&figures["verdict"], &figures["memory_bytes"]),
        (&json!("nothing_fits"), &json!(22 * GIB))
    );
    assert!(words.contains("needs 3 GiB more") && words.contains("at most 22 GiB"), "{words}");

    let (figures, _) = report(&A10.of(&[(1, 3 * MIB), (2, 30 * MIB)]), "");
    assert_eq!(figures["verdict"], "fits_as_it_is");
}

#[test]
fn a_job_that_failed_on_a_mostly_empty_device_is_not_told_that_it_fits() {
    let (figures, _) = report(&A10.of(&[(1, 2 * GIB), (0, GIB)]), "");
    assert_eq!(figures["pytorch_default"]["fits"], false);
    assert_eq!(figures["verdict"], "nothing_fits");
}

#[test]
fn a_job_that_no_allocator_improves_needs_no_cure() {
    let (figures, words) = report("id,lower,upper,size\na,0,9,67108864\nb,1,9,67108864\n", "");
    assert_eq!(figures["verdict"], "default_is_enough");
    assert!(words.starts_with("You need no cure"), "{words}");
}

#[test]
fn no_model_needs_more_than_it_holds_or_fails_a_job_that_ran() {
    let sizes = [4, 4, 4, 16, 16].repeat(40).into_iter().chain([300]);
    let steps: Vec<_> = (1..).zip(sizes.map(|size| size * MIB)).collect();
    let (figures, _) =
        report(&Profile { live_before: 2000 * MIB, ..A10 }.of(&steps), "--memory 4200MiB");
    assert_eq!(figures["verdict"], "fits_as_it_is");
    for key in ["pytorch_default", "pytorch_expandable", "pageloom"] {
        assert!(figures[key]["needed_bytes"].as_u64() <= figures[key]["peak_held_bytes"].as_u64());
    }

    // The model needs a segment of 14 MiB for each block.
    let steps: Vec<_> = (1..=100).map(|block| (block, 12 * MIB + 512)).collect();
    let (figures, words) = report(&A10.of(&steps), "--memory 1210MiB");
    assert_eq!(figures["verdict"], "fits_as_it_is");
    assert!(words.contains("really held 1.17 GiB, which is far from the 1.37 GiB"), "{words}");
}

#[test]
fn a_model_that_is_far_below_what_the_job_held_is_called_rough() {
    let words = |cached| report(&Profile { cached, ..A10 }.of(&[(1, GIB)]), "").1;
    assert!(words(GIB).contains("rough") && !words(2 * MIB).contains("rough"));
}

#[test]
fn pageloom_is_advised_with_its_cost_but_not_where_it_cannot_serve_pytorch() {
    let small = Profile { device_bytes: 3400 * MIB, ..A10 };
    let (figures, words) = report(&small.of(&scattered()), "");
    assert_eq!(figures["verdict"], "only_pageloom_fits");
    let calls = figures["pageloom"]["driver_calls"][0].as_f64().unwrap();
    assert!(calls > 1600.0 && words.contains(&format!("about {:.2} s", calls * 20e-6)), "{words}");

    for (gpu, device_type, verdict, parts) in [
        ("AMD Instinct MI210", 1, "only_pageloom_fits", ["AMD", "check --full"]),
        ("", 6, "only_pageloom_fits", ["AMD", "check --full"]),
        ("", 12, "only_pageloom_fits", ["Intel", "check --full"]),
        ("", 13, "nothing_fits", ["Apple", "it is no cure"]),
    ] {
        let (figures, words) = report(&Profile { gpu, device_type, ..small }.of(&scattered()), "");
        assert_eq!(figures["verdict"], verdict);
        assert!(parts.iter().all(|part| words.contains(part)), "{words}");
    }
}

#[test]
fn a_tight_fit_under_pytorch_is_told_its_cost() {
    let rows = "id,lower,upper,size\na,0,1,104857600\nb,1,2,209715200\n";
    assert!(report(rows, "--memory 250MiB").1.contains("empties its cache 1 time to fit"));
    assert!(!report(rows, "--memory 350MiB").1.contains("empties"));
}

#[test]
fn a_file_with_no_events_gets_no_advice() {
    for empty in ["id,lower,upper,size\n", "Thread,Time,Action,Pointer,Size,Stream\n"] {
        let (figures, words) = report(empty, "--memory 1GiB");
        assert_eq!(figures["verdict"], "no_events");
        assert!(!words.contains("Pageloom") && !words.contains("expandable"), "{words}");
    }
}

#[test]
fn a_leak_is_told_first_and_gets_no_spill() {
    let job = |first_leak: i64, kept_steps: i64| {
        let mut rows = format!("id,lower,upper,size\nweights,0,9999,{}\n", 4 * GIB);
        for step in 1..400 {
            let end = if step < first_leak { 2 * step + 2 } else { 2 * (step + kept_steps) };
            rows += &format!("scratch,{},{},{GIB}\n", 2 * step, 2 * step + 2);
            rows += &format!("result,{},{end},{}\n", 2 * step + 1, 8 * MIB);
        }
        report(&rows, "--memory 6GiB")
    };
    for first_leak in [1, 100] {
        let (figures, words) = job(first_leak, 1000);
        assert!(words.starts_with("Live bytes grow from step to step"), "{words}");
        assert!(words.contains("more blocks of 8 MiB each") && !words.contains("spill"), "{words}");
        assert!(figures["leak"]["to_bytes"].as_i64().unwrap() > 5 * GIB);
    }
    // A cache that fills and then stays level is no leak.
    assert_eq!(job(1, 100).0["leak"], Value::Null);
}

#[test]
fn the_advised_spill_covers_the_headroom_that_spill_leaves_on_the_device() {
    let trace = Profile { device_bytes: 8 * GIB, ..A10 }.of(&[(1, 7 * GIB), (0, 2 * GIB)]);
    assert_eq!(report(&trace, "").0["spill_bytes"], GIB + 8 * GIB / 16);
    assert_eq!(report(&trace, "--memory 8GiB").0["spill_bytes"], GIB);
}

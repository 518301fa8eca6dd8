use crate::trace::rmm::tests::gzip;
use crate::trace::{Limits, Trace};

fn event(micros: u32, address: u64, bytes: i64, allocated: i64, kind: u8) -> String {
    format!(
        r#"{{"ph": "i", "name": "[memory]", "ts": {micros}.5, "args": {{"Total Reserved": 4096,
        "Total Allocated": {allocated}, "Bytes": {bytes}, "Addr": {address}, "Device Id": 0,
        "Device Type": {kind}}}}}"#
    )
}

fn profile(events: &[String]) -> String {
    let other = r#"{"args": {"name": "x", "Bytes": "many"}, "ts": "", "name": "aten::\"mm"}"#;
    format!(
        r#"{{"schemaVersion": 1, "traceEvents": [{other}, {}], "traceName": "t"}}"#,
        events.join(",")
    )
}

/// 1,000 bytes are live at its start, of which it frees 300. A second thread's event comes last.
pub fn sample() -> String {
    profile(&[
        event(1, 16, 500, 1500, 1),
        event(2, 99, 9000, 9000, 0),
        event(4, 32, -300, 1400, 1),
        event(3, 48, 200, 1700, 1),
    ])
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    Trace::read(bytes.as_ref(), None, &Limits::STATED)
}

fn sizes(trace: &Trace) -> Vec<usize> {
    trace.recorded().iter().map(|event| event.len).collect()
}

#[test]
fn what_was_live_before_counts_and_events_are_in_order_of_time() {
    let trace = read(sample()).unwrap();
    assert_eq!((sizes(&trace), trace.peak_live_bytes), (vec![700, 300, 500, 200, 300], 1700));
    assert_eq!((trace.event_count(), &*trace.job_held), (3, &[(0, 4096)][..]));
    assert!(trace.notes().all(|note| !note.contains("add up")));
}

#[test]
fn each_spelling_and_each_vendor_gives_the_same_trace() {
    let clean = sample();
    let utf16: Vec<_> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_be_bytes).collect();
    let sorted = serde_json::from_str::<serde_json::Value>(&clean).unwrap();
    let texts = [
        format!("\u{feff}\n {clean}\n"),
        clean.replace('\n', "\r\n"),
        clean.replace(": ", "\t:"),
        clean.replace("Type\": 1", "Type\": 6"),
        clean.replace("Type\": 1", "Type\": 12"),
        clean.replace("500,", "500.0,"),
        sorted.to_string(),
        format!("{sorted:#}"),
    ];
    let in_latin_1 =
        clean.replace("aten", "#").bytes().map(|it| if it == b'#' { 0xe9 } else { it }).collect();
    for bytes in
        texts.map(String::into_bytes).into_iter().chain([utf16, gzip(&clean, 6), in_latin_1])
    {
        assert_eq!(read(&bytes).unwrap().events, read(&clean).unwrap().events);
    }
}

#[test]
fn a_name_that_the_profiler_did_not_escape_is_skipped_and_counted() {
    let names = [
        r#"{"bias": "none", "r": 8}(4): build"#,
        r#"f("a", "b")"#,
        r"C:\users\app\models\net.py(9): forward",
    ];
    // The padding puts the name at each place near the end of the input's buffer.
    for (name, padding) in
        names.iter().flat_map(|name| [0, 65_380, 65_420, 65_460].map(|it| (name, it)))
    {
        let lines = "\n".repeat(padding);
        let loose =
            format!("[{lines}\n{{\"ph\": \"X\", \"name\": \"{name}\", \"pid\": 1,\n\"ts\": 1}},\n");
        let trace = read(sample().replacen('[', &loose, 1)).unwrap();
        assert_eq!(trace.events, read(sample()).unwrap().events, "{name}");
        assert!(trace.notes().any(|note| note.starts_with("skipped 1 name(s)")), "{name}");
    }
    let damaged = sample().replacen("\"[memory]\",", "\"[memory]\" \"cat\": \"\",", 1);
    assert!(read(damaged).unwrap_err().contains("the JSON is damaged"));
    assert!(read(sample()).unwrap().notes().all(|note| !note.contains("name(s)")));
}

#[test]
fn a_free_that_was_not_seen_and_a_request_that_failed_are_told() {
    let failed = event(3, 0, 7000, 0, 1).replace("[memory]", "[OutOfMemory]");
    let trace =
        read(profile(&[event(1, 16, 500, 500, 1), event(2, 16, 200, 200, 1), failed])).unwrap();
    assert_eq!((sizes(&trace), trace.peak_live_bytes), (vec![500, 500, 200], 500));
    assert_eq!(trace.last_failed_request.map(|it| (it.len, it.live_bytes)), Some((7000, 200)));
    assert!(trace.notes().any(|note| note.contains("1 block(s) were freed unseen")));
}

#[test]
fn what_cannot_serve_is_named_with_how_to_record_what_can() {
    let viewer =
        format!("<!DOCTYPE html><html><script>import \"MemoryViz.js\"\n{}", "A".repeat(2 << 20));
    for (text, cause) in [
        (
            r#"{"traceEvents": [{"name": "aten::mm", "ts": 1}]}"#,
            "record it with profile_memory=True",
        ),
        (&profile(&[event(1, 16, 8, 8, 0)]), "of the CPU alone"),
        (&sample().replace("\"Addr\"", "\"Other\""), "\"Addr\" is missing or not valid at line 3"),
        (&sample()[..300], "the JSON is cut off"),
        (&sample().replace("}],", "},],"), "the JSON is damaged: trailing comma"),
        (r#"{"a": 1}"#, "neither a profiler's traceEvents nor"),
        (
            &viewer,
            "memory viewer, and not the snapshot that it shows. To record a trace, call torch",
        ),
        (
            "[[0, 5], [[0, 8], [8, 8]]]",
            "memory timeline, which has sums and no blocks. To record a trace, call export_",
        ),
        ("<html><head><title>GPU Memory Timeline HTML</title>", "memory timeline"),
        ("\n\tGPU_0_bfc\x12\x04", "TensorFlow's allocator"),
        (r#"{"memoryProfilePerAllocator": {}}"#, "TensorFlow's allocator"),
        (
            "[  7][10:00:00:0][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
            "rmm.enable_logging",
        ),
    ] {
        let said = read(text).unwrap_err();
        assert!(said.contains(cause), "{cause:?} is not in {said:?}");
    }
}

#[test]
fn a_log_that_starts_like_json_or_names_another_allocator_is_still_a_log() {
    for start in ["{\"level\": \"info\"}\n", "[INFO] ", "[1]\n", "bfc_allocator.cc: ready\n"] {
        let log = format!("{start}Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0xa0,5,0\n");
        assert_eq!(read(log).unwrap().peak_live_bytes, 5);
    }
}

pub const INTERVALS: &str = "id,lower,upper,size\nb,4,9,30\na,0,4,20\nnone,3,3,99\nc,2,5,1\n";

#[test]
fn an_interval_ends_just_before_its_upper_bound() {
    let clean = read(INTERVALS).unwrap();
    assert_eq!((sizes(&clean), clean.peak_live_bytes), (vec![20, 1, 20, 30, 1, 30], 31));
    let reversed =
        INTERVALS.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(";") + "\r");
    for text in [
        format!("\u{feff}{}", INTERVALS.replace('\n', "\r\n")),
        INTERVALS.replace(',', " , ").to_uppercase(),
        INTERVALS.replace(',', "\t") + "\n\t\t\n",
        INTERVALS.replace(',', "  "),
        reversed.collect(),
        INTERVALS.replace(",4,", ",4.0,"),
        INTERVALS.replace("b,", "sum,"),
        format!("{INTERVALS}Total,,,150\n"),
        format!("{INTERVALS}TOTAL,0,9,150\n"),
        format!("{INTERVALS},9,21,150\n"),
    ] {
        assert_eq!(read(text).unwrap().events, clean.events);
    }
    assert_eq!(sizes(&read(format!("Buffers of one step\n\n{INTERVALS}")).unwrap()), sizes(&clean));
    assert_eq!(read(format!("{INTERVALS}all,9,10,150\n")).unwrap().peak_live_bytes, 150);
    for (row, cause) in
        [("d,5,2,8", "line 6: lower, 5, is above"), ("d,5", "line 6: upper \"\" is not")]
    {
        let said = read(format!("{INTERVALS}{row}")).unwrap_err();
        assert!(said.starts_with(cause), "{said}");
    }
}

#[test]
fn each_limit_holds_for_these_readers_too() {
    let nested = format!("{{\"segments\": {}", "[".repeat(9));
    let padded = format!("{{\"traceEvents\": [{}]}}", " ".repeat(1 << 17));
    let blank = format!("id,lower,upper,size{}", "\n".repeat(1 << 17));
    let limits = Limits { events: 2, nesting: 8, gap_bytes: 1 << 16, ..Limits::STATED };
    for (text, limits, cause) in [
        (&*sample(), &limits, "over the limit of 2 events"),
        (INTERVALS, &limits, "line 3: over the limit of 2 events"),
        (&nested, &limits, "over the limit of 8 nested"),
        (&padded, &limits, "with no allocation or free"),
        (&blank, &limits, "with no allocation or free"),
        (&sample(), &Limits { lines: 2, ..Limits::STATED }, "2 trace events of any kind"),
        (&sample(), &Limits { data_bytes: 64, ..Limits::STATED }, "of RAM"),
        (&sample(), &Limits { live_blocks: 3, ..Limits::STATED }, "3 live blocks"),
    ] {
        let said = Trace::read(text.as_bytes(), None, limits).unwrap_err();
        assert!(said.contains(cause), "{cause:?} is not in {said:?}");
    }
}

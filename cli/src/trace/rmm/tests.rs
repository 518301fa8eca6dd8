use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::trace::{Action, FailedRequest, Limits, Skipped, Trace};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const ROWS: &str = "71,10:00:00.000000,allocate,0xa0,1048576,0
71,10:00:00.250000,allocate,0xb0,50,0x7f0
71,10:00:00.500000,free,0xa0,1048576,(nil)
71,10:00:01.000000,allocate,0xa0,512000,0x1
";

fn read_bytes(bytes: impl AsRef<[u8]>) -> Result<Trace, String> {
    Trace::read(bytes.as_ref(), None, &Limits::STATED)
}

fn read(rows: &str) -> Result<Trace, String> {
    read_bytes(format!("{HEADER}{rows}"))
}

/// What a replay depends on.
fn events(trace: &Trace) -> Vec<(Action, usize, u32, u16)> {
    trace.events.iter().map(|event| (event.action, event.len, event.slot, event.stream)).collect()
}

#[track_caller]
fn assert_is_clean(bytes: impl AsRef<[u8]>, skipped: Skipped) {
    let text = String::from_utf8_lossy(bytes.as_ref());
    let trace = read_bytes(&bytes).unwrap_or_else(|cause| panic!("{cause} in {text:?}"));
    assert_eq!(
        (events(&trace), trace.skipped),
        (events(&read(ROWS).unwrap()), skipped),
        "{text:?}"
    );
}

pub fn gzip(bytes: impl AsRef<[u8]>, level: u32) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(level));
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// The clean log in other spellings, none of which has a line to skip.
pub fn spellings() -> Vec<Vec<u8>> {
    let clean = format!("{HEADER}{ROWS}");
    let each_line = |change: &dyn Fn(&str) -> String| {
        clean.lines().map(|line| change(line) + "\n").collect::<String>()
    };
    let sized = |large: &str, round: &str| clean.replace("1048576", large).replace("512000", round);
    let in_semicolons = |large: &str, round: &str| {
        clean.replace(',', ";").replace("1048576", large).replace("512000", round)
    };
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace(',', ";").replace('.', ","),
        clean.replace(',', "\t"),
        clean.replace(',', "|"),
        clean.replace(',', "   "),
        clean.replace(',', " , "),
        clean.replace(',', "\u{a0},"),
        clean.replace("free", "\"deallocate\""),
        clean.replace(",0x7f0", ",7f0").replace(",0\n", ",0.0\n"),
        clean.replace("10:00:0", "170000000"),
        clean.replace("10:00:0", "yesterday"),
        clean.replace(",0xa0", ",=\"0xa0\"").replace(",0xb0", ",'0xb0"),
        clean.to_uppercase(),
        clean.to_lowercase(),
        format!("\u{feff}{clean}\n,,,,,\n\"\",\"\"\n"),
        format!("{clean}\0\0\0\0"),
        clean.trim_end().to_owned(),
        ROWS.to_owned(),
        ROWS.replace(',', ";"),
        ROWS[5..].to_owned(),
        each_line(&|line| format!("\"{}\"", line.replace(',', "\",\""))),
        each_line(&|line| format!("\"{line}\";;")),
        each_line(&|line| format!(",{line},,")),
        each_line(&|line| format!("\t{}", line.replace(',', "\t"))),
        each_line(&|line| format!("2026-01-02 03:04:05,678 INFO {line}")),
        each_line(&|line| line.rsplit(',').collect::<Vec<_>>().join(",")),
        each_line(&|line| line.splitn(3, ',').last().unwrap().into()),
        sized("1048576.00", "512000.0"),
        sized("\"1,048,576\"", "\"512,000\""),
        sized("\"1,048,576.00\"", "\"5,12,000\""),
        sized("1.048576E+06", "5.120000e5"),
        in_semicolons("1.048.576", "512.000"),
        in_semicolons("1 048 576,00", "512\u{202f}000"),
        in_semicolons("1'048'576", "512000,000"),
    ];
    let utf16 = |encode: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(encode).collect()
    };
    let others = [
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [gzip(HEADER, 6), gzip(ROWS, 0)].concat(),
    ];
    texts.into_iter().map(String::into_bytes).chain(others).collect()
}

#[test]
fn blocks_left_live_get_a_closing_free() {
    let trace = read(ROWS).unwrap();
    let events: Vec<_> =
        trace.events.iter().map(|e| (e.action, e.len, e.slot, e.stream, e.line)).collect();
    let (allocate, free) = (Action::Allocate, Action::Free);
    let expected = [
        (allocate, 1048576, 0, 0, 2),
        (allocate, 50, 1, 1, 3),
        (free, 1048576, 0, 0, 4),
        (allocate, 512000, 0, 0, 5),
        (free, 50, 1, 1, 3),
        (free, 512000, 0, 0, 5),
    ];
    assert_eq!(events, expected);
    assert_eq!((trace.peak_live_bytes, trace.peak_position), (1048626, 2));
    assert_eq!((trace.recorded().len(), trace.slot_count, trace.stream_count), (4, 2, 2));
}

#[test]
fn other_spellings_give_the_same_trace() {
    for bytes in spellings() {
        assert_is_clean(bytes, Skipped::default());
    }
}

#[test]
fn other_output_is_counted_wherever_it_is() {
    let others = [
        "Allocations of the night run",
        "sep=;",
        "26/01/02 INFO Executor: task 3, stage 1, free, memory is low, retrying, soon",
        "Trying to allocate 0x7f00 on stream 3",
        "an \"unclosed quote, and \u{1b}[31mcolour",
        "1,2,3,4,5,6",
        "ate,0xc0,512,0",
    ];
    let lines: Vec<_> = HEADER.lines().chain(ROWS.lines()).collect();
    for (other, place) in others.iter().flat_map(|other| (0..=5).map(move |place| (other, place))) {
        let text = [&lines[..place], &[other], &lines[place..]].concat().join("\n") + "\n";
        assert_is_clean(text, Skipped { other_lines: 1, ..Skipped::default() });
    }
}

#[test]
fn output_that_runs_into_a_row_does_not_hide_it() {
    let rows = ROWS.replace("71,10:00:00.25", "[Stage 1, (3 + 4) / 7]71,10:00:00.25");
    assert_is_clean(format!("{HEADER}{rows}{HEADER}"), Skipped::default());
}

#[test]
fn a_last_row_is_skipped_wherever_it_is_cut() {
    let row = "71,10:00:02.000000,free,0xb0,50,0x7f0";
    // The row that stops after the stream's first 0 is whole, on the default stream.
    for len in (1..row.len()).filter(|&len| len != row.len() - "x7f0".len()) {
        let text = format!("{HEADER}{ROWS}{}", &row[..len]);
        assert_is_clean(text, Skipped { cut_rows: 1, ..Skipped::default() });
    }
    let killed = format!("{HEADER}{ROWS}71,10:00:02.0,free,0xb,,\nKilled\n");
    assert_is_clean(killed, Skipped { cut_rows: 1, other_lines: 1, ..Skipped::default() });
    assert_eq!(read(&format!("{ROWS}{row}")).unwrap().recorded().len(), 5);
}

#[test]
fn gzip_that_is_cut_anywhere_is_read_up_to_the_cut() {
    // As the C library records: a packed member, and then a stored one for each row.
    let rows: Vec<_> = (1..=60).map(|n| format!("1,0,allocate,{n:#x},{n}00,0x1234\n")).collect();
    let mut members = vec![gzip(HEADER, 0), gzip(rows[..50].concat(), 1)];
    members.extend(rows[50..].iter().map(|row| gzip(row, 0)));
    let (file, whole) = (members.concat(), read(&rows.concat()).unwrap());
    let ends: Vec<_> = (1..=members.len()).map(|count| members[..count].concat().len()).collect();
    for len in ends[0]..=file.len() {
        let trace = read_bytes(&file[..len]).unwrap_or_else(|cause| panic!("{len}: {cause}"));
        let whole_members = ends.iter().filter(|&&end| end <= len).count();
        let at_least = if whole_members < 2 { 0 } else { 48 + whole_members };
        assert!(trace.recorded().len() >= at_least, "{len}");
        assert!(whole.recorded().starts_with(trace.recorded()), "{len}");
        let says_so = trace.notes().any(|note| note.contains("gzip data is cut off"));
        assert_eq!(says_so, !ends.contains(&len), "{len}");
    }
}

#[test]
fn gzip_with_a_wrong_checksum_is_an_error() {
    let mut file = gzip(format!("{HEADER}{ROWS}"), 0);
    let digit = file.windows(3).position(|text| text == b",50").unwrap() + 1;
    file[digit] = b'6';
    assert!(read_bytes(file).unwrap_err().contains("checksum"));
}

#[test]
fn the_per_thread_stream_is_one_for_each_thread() {
    let trace =
        read("5,0,allocate,0xa0,1,0x2\n6,0,allocate,0xb0,1,0x2\n6.0,0,free,0xa0,1,0x2\n").unwrap();
    assert_eq!((trace.stream_count, trace.events[2].action), (2, Action::FreeElsewhere));
}

#[test]
fn rows_that_are_skipped_are_counted() {
    let rows = "1,0,allocate failure,(nil),9,0\n1,0,allocate,0x0,0,0\n1,0,free,0xc0,8,0\n";
    let counts = Skipped {
        failed_allocations: 1,
        null_pointers: 1,
        unmatched_frees: 1,
        ..Skipped::default()
    };
    let text = format!("{HEADER}{ROWS}{rows}");
    assert_is_clean(&text, counts);
    assert_is_clean(text.replace(',', " "), counts);
    let request = FailedRequest { position: 4, line: 6, len: 9, stream: 0, live_bytes: 512050 };
    assert_eq!(read_bytes(text).unwrap().last_failed_request, Some(request));
}

#[test]
fn times_go_on_past_midnight_and_never_back() {
    let seconds = |times: [&str; 3]| {
        let rows = (1..).zip(times).map(|(n, time)| format!("1,{time},allocate,{n:#x},1,0\n"));
        let trace = read(&rows.collect::<String>()).unwrap();
        [0, 1, 2].map(|index| trace.events[index].seconds)
    };
    assert_eq!(seconds(["23:59:59.5", "00:00:01.0", "00:00:00.9"]), [0.0, 1.5, 1.5]);
    assert_eq!(seconds(["59:59.5", "?", "00:02.0"]), [0.0, 0.0, 2.5]);
    assert_eq!(seconds(["1700000000.25", "1700000001", "1700090000.25"]), [0.0, 0.75, 90_000.0]);
    assert_eq!(seconds(["0.5", "0.6", "0.7"]), [0.0; 3]);
}

#[test]
fn an_error_names_the_line_and_the_cause() {
    let cases = [
        ("1,0,allocate,0xb0,1,0", "line 6: 0xb0 is allocated again, but is still live from line 3"),
        ("1,0,free,0xb0,51,0", "line 6: 0xb0 is freed with 51 bytes, but line 3 allocated 50"),
        ("1,0,free,0xb0,50,0\n1,0,free,0xb0,50,0", "line 7: 0xb0 was already freed on line 6"),
        ("1,0,grow,0xc0,1,0", "line 6: Action \"grow\" is not allocate, free or allocate failure"),
        ("1,0,allocate,zz,1,0", "line 6: Pointer \"zz\" is not a hexadecimal number"),
        ("1,0,allocate,0xc0,1,5.5E+11", "line 6: Stream \"5.5E+11\" is not a hexadecimal number"),
        ("1,0,allocate,0xc0,-1,0", "line 6: Size \"-1\" is not a whole number of bytes"),
        ("1,0,allocate,0xc0,1.5,0", "line 6: Size \"1.5\" is not a whole number of bytes"),
        ("1,0,allocate,0xc0,lots,0", "line 6: Size \"lots\" is not a whole number of bytes"),
        ("1,0,allocate,0xc0,,0", "line 6: Size is empty"),
        ("1,0,allocate,0xc0,1.07E+09,0", "line 6: Size \"1.07E+09\" was rounded by a spreadsheet"),
        ("1,0,allocate,0xc0,512.000,0", "line 6: Size \"512.000\" has either three decimals or"),
        ("1,0,allocate,0xc0,1,024,0", "line 6: it has more than the header's 6 fields"),
        ("1,0,allocate,0xc0,18446744073709551615,0", "line 6: the live bytes no longer fit"),
        ("\n1,0,allocate\n1,0,free,0xb0,50,0", "line 7: the row stops short"),
    ];
    for (row, message) in cases {
        let cause = read(&format!("{ROWS}{row}\n")).unwrap_err();
        assert!(cause.starts_with(message), "{cause}");
    }
    let files: [(&[u8], _); 5] = [
        (b"", "it is empty"),
        (b"a,b\n1,2\n", "none of its 2 line(s) is the header"),
        (b"title\nThread,Time,Action,Pointer,Stream\n", "line 2: the header has no Size column"),
        (b"PK\x03\x04", "it is a zip archive"),
        (b"\x1f\x8b\x08", "the gzip data is cut off"),
    ];
    for (bytes, message) in files {
        let cause = read_bytes(bytes).unwrap_err();
        assert!(cause.starts_with(message), "{cause}");
    }
}

#[test]
fn each_limit_admits_its_own_figure_and_no_more() {
    let text = format!("{HEADER}{ROWS}");
    type Setter = fn(&mut Limits, usize);
    let cases: [(Setter, usize, &str); 7] = [
        (|limits, n| limits.unpacked_bytes = n as u64, text.len(), "in a file, unpacked"),
        (|limits, n| limits.gap_bytes = n as u64, HEADER.len(), "with no allocation or free"),
        (|limits, n| limits.line_bytes = n, 43, "line 5: over the limit of 42 B in a line"),
        (|limits, n| limits.lines = n as u32, 5, "line 5: over the limit of 4 lines"),
        (|limits, n| limits.events = n, 4, "line 5: over the limit of 3 events"),
        (|limits, n| limits.live_blocks = n, 2, "line 3: over the limit of 1 live blocks"),
        (|limits, n| limits.streams = n as u16, 2, "line 3: over the limit of 1 streams"),
    ];
    for (set, figure, message) in cases {
        let [at, under] = [figure, figure - 1].map(|figure| {
            let mut limits = Limits::STATED;
            set(&mut limits, figure);
            Trace::read(&gzip(&text, 6)[..], None, &limits).err()
        });
        assert_eq!(at, None);
        assert!(under.as_ref().is_some_and(|cause| cause.contains(message)), "{under:?}");
    }
}

#[test]
fn endless_input_is_refused() {
    let cause = Trace::read(std::io::repeat(b'a'), None, &Limits::STATED).unwrap_err();
    assert_eq!(cause, "line 1: over the limit of 1 MiB in a line");
}

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const ROWS: &str = "1,0,allocate,0xa0,100,0\n1,0,allocate,0xb0,50,0x7\n1,0,free,0xa0,100,(nil)\n1,0,allocate,0xa0,20,0x1\n";

fn read(rows: &str) -> Result<Trace, String> {
    Trace::from_reader(format!("{HEADER}{rows}").as_bytes())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn blocks_left_live_get_a_closing_free() {
    let trace = read(ROWS).unwrap();
    let events: Vec<_> =
        trace.events.iter().map(|e| (e.action, e.len, e.slot, e.stream, e.line)).collect();
    let (allocate, free) = (Action::Allocate, Action::Free);
    let expected = [
        (allocate, 100, 0, 0, 2),
        (allocate, 50, 1, 1, 3),
        (free, 100, 0, 0, 4),
        (allocate, 20, 0, 0, 5),
        (free, 50, 1, 1, 3),
        (free, 20, 0, 0, 5),
    ];
    assert_eq!(events, expected);
    assert_eq!((trace.peak_live_bytes, trace.slot_count, trace.stream_count), (150, 2, 2));
}

#[test]
fn other_spellings_give_the_same_trace() {
    let clean = format!("{HEADER}{ROWS}");
    let spellings = [
        clean.replace('\n', "\r\n"),
        clean.replace(',', ";"),
        clean.replace(',', "\t"),
        clean.replace(',', " , "),
        clean.replace("free", "\"deallocate\""),
        clean.to_uppercase(),
        format!("\u{feff}{clean}\n,,,,,\n"),
        clean.trim_end().to_owned(),
    ];
    for text in spellings {
        assert_eq!(Trace::from_reader(text.as_bytes()), read(ROWS), "{text:?}");
    }
}

#[test]
fn joined_gzip_files_are_read_to_the_end() {
    let joined = [gzip(HEADER), gzip(ROWS)].concat();
    assert_eq!(Trace::from_reader(&joined[..]), read(ROWS));
    let cut = Trace::from_reader(&joined[..joined.len() - 12]).unwrap_err();
    assert!(cut.contains("cannot read on"), "{cut}");
}

#[test]
fn the_per_thread_stream_is_one_for_each_thread() {
    let trace =
        read("5,0,allocate,0xa0,1,0x2\n6,0,allocate,0xb0,1,0x2\n6,0,free,0xa0,1,0x2\n").unwrap();
    assert_eq!((trace.stream_count, trace.events[2].action), (2, Action::FreeElsewhere));
}

#[test]
fn what_is_skipped_is_counted() {
    let trace =
        read("1,0,allocate failure,(nil),9,0\n1,0,allocate,0x0,0,0\n1,0,free,0xc0,8,0\n").unwrap();
    assert_eq!(
        trace.skipped,
        Skipped { failed_allocations: 1, null_pointers: 1, unmatched_frees: 1 }
    );
    assert_eq!(trace.events, []);
}

#[test]
fn an_error_names_the_line_and_the_cause() {
    let cases = [
        ("1,0,allocate,0xb0,1,0", "line 6: 0xb0 is allocated again, but is still live from line 3"),
        ("1,0,free,0xb0,51,0", "line 6: 0xb0 is freed with 51 bytes, but line 3 allocated 50"),
        ("1,0,free,0xb0,50,0\n1,0,free,0xb0,50,0", "line 7: 0xb0 was already freed on line 6"),
        ("1,0,grow,0xc0,1,0", "line 6: Action \"grow\" is not allocate, free or allocate failure"),
        ("1,0,allocate,zz,1,0", "line 6: Pointer \"zz\" is not a hexadecimal number"),
        ("1,0,allocate,0xc0,-1,0", "line 6: Size \"-1\" is not a whole number of bytes"),
        (
            "1,0,allocate,0xc0,18446744073709551615,0",
            "line 6: the live bytes no longer fit in 64 bits",
        ),
        ("\n1,0,allocate", "line 7: it has 3 of the header's 6 fields"),
    ];
    for (row, message) in cases {
        assert_eq!(read(&format!("{ROWS}{row}\n")).unwrap_err(), message);
    }
    assert!(
        Trace::from_reader(ROWS.as_bytes())
            .unwrap_err()
            .starts_with("line 1: the header has no Action")
    );
    assert!(Trace::from_reader(&b""[..]).unwrap_err().starts_with("it is empty"));
}

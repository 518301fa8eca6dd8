//! Reads the columns of RMM's allocation log: `Thread,Time,Action,Pointer,Size,Stream`.

use std::io::{BufRead, BufReader, Read};

use super::Trace;
use super::builder::{Builder, StreamName};

pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";

/// A real row has under 100 bytes.
const LONGEST_LINE: u64 = 1 << 20;

/// CUDA's names for the legacy default stream, which is also 0, and for each thread's own.
const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

/// Where each column stands.
struct Columns {
    separator: char,
    count: usize,
    thread: Option<usize>,
    action: usize,
    pointer: usize,
    size: usize,
    stream: usize,
}

pub fn read(input: impl Read) -> Result<Trace, String> {
    let (mut input, mut bytes) = (BufReader::new(input), Vec::new());
    let (mut columns, mut builder) = (None, Builder::default());
    for line in 1..=u32::MAX {
        bytes.clear();
        let at_line = |cause: String| format!("line {line}: {cause}");
        let len = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes);
        match len.map_err(|error| at_line(format!("cannot read on: {error}")))? as u64 {
            0 if columns.is_none() => {
                return Err(format!("it is empty; a trace starts with {HEADER}"));
            }
            0 => return Ok(builder.finish()),
            LONGEST_LINE => {
                return Err(at_line("it is over 1 MiB long, so this is not a trace".into()));
            }
            _ => {}
        }
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        match &columns {
            _ if text.chars().all(|c| SEPARATORS.contains(&c)) => {}
            None => columns = Some(Columns::find(text).map_err(at_line)?),
            Some(columns) => columns.read_row(text, line, &mut builder).map_err(at_line)?,
        }
    }
    Err(format!("it has over {} lines", u32::MAX))
}

const SEPARATORS: [char; 3] = [',', ';', '\t'];

/// No field of this format can hold a separator, so quotes only need to be taken off.
fn fields(text: &str, separator: char) -> Vec<&str> {
    text.split(separator).map(|field| field.trim().trim_matches('"').trim()).collect()
}

impl Columns {
    fn find(header: &str) -> Result<Self, String> {
        let separator = header.chars().find(|c| SEPARATORS.contains(c)).unwrap_or(',');
        let names = fields(header, separator);
        let find = |name: &str| names.iter().position(|found| found.eq_ignore_ascii_case(name));
        let need = |name| {
            find(name).ok_or_else(|| format!("the header has no {name} column; expected {HEADER}"))
        };
        let (action, pointer, size, stream) =
            (need("Action")?, need("Pointer")?, need("Size")?, need("Stream")?);
        let thread = find("Thread");
        let count = 1 + action.max(pointer).max(size).max(stream).max(thread.unwrap_or(0));
        Ok(Self { separator, count, thread, action, pointer, size, stream })
    }

    fn read_row(&self, text: &str, line: u32, builder: &mut Builder) -> Result<(), String> {
        let row = fields(text, self.separator);
        if row.len() < self.count {
            return Err(format!("it has {} of the header's {} fields", row.len(), self.count));
        }
        let is = |name: &str| row[self.action].eq_ignore_ascii_case(name);
        let apply = if is("allocate") {
            Builder::allocate
        } else if is("free") || is("deallocate") {
            Builder::free
        } else if is("allocate failure") {
            builder.trace.skipped.failed_allocations += 1;
            return Ok(());
        } else {
            return Err(format!(
                "Action {} is not allocate, free or allocate failure",
                quoted(row[self.action])
            ));
        };
        let pointer = hexadecimal("Pointer", row[self.pointer])?;
        let size = row[self.size];
        let len = size
            .parse()
            .map_err(|_| format!("Size {} is not a whole number of bytes", quoted(size)))?;
        let stream = self.stream(&row)?;
        if pointer == 0 {
            builder.trace.skipped.null_pointers += 1;
            return Ok(());
        }
        apply(builder, line, pointer, len, stream)
    }

    fn stream(&self, row: &[&str]) -> Result<StreamName, String> {
        Ok(match (hexadecimal("Stream", row[self.stream])?, self.thread) {
            (LEGACY_STREAM, _) => (0, None),
            (PER_THREAD_STREAM, Some(column)) => {
                (PER_THREAD_STREAM, Some(hexadecimal("Thread", row[column])?))
            }
            (handle, _) => (handle, None),
        })
    }
}

fn hexadecimal(column: &str, field: &str) -> Result<u64, String> {
    if field.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let digits = field.strip_prefix("0x").or_else(|| field.strip_prefix("0X")).unwrap_or(field);
    u64::from_str_radix(digits, 16)
        .map_err(|_| format!("{column} {} is not a hexadecimal number", quoted(field)))
}

/// The start of a field, safe to print.
fn quoted(field: &str) -> String {
    format!("{:?}", field.chars().take(40).collect::<String>())
}

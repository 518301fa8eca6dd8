//! Reads RMM's allocation log, as RMM writes it and as people pass it on.

mod clock;
mod columns;
pub(super) mod numbers;

use super::builder::{Builder, Record, StreamName};
use super::limits::Limits;
use super::lines::Lines;
use super::{Input, Kind, Trace, foreign};
use clock::Clock;
use columns::{Columns, Line, Row, Verb};
use numbers::{Sizes, hexadecimal};

pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";

/// CUDA's names for the legacy default stream, which is also 0, and for each thread's own.
const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

struct Reader<'a> {
    builder: Builder<'a>,
    /// From the header or, if the log has none, from its first row.
    columns: Option<Columns>,
    sizes: Sizes,
    clock: Clock,
    /// The line of a row that stops short. That is an error if any row follows.
    short_row: Option<u32>,
}

pub fn read(input: Input, limits: &Limits) -> Result<Trace, String> {
    let mut lines = Lines::new(input, limits);
    let mut reader = Reader {
        builder: Builder::new(limits, Kind::Log),
        columns: None,
        sizes: Sizes::default(),
        clock: Clock::default(),
        short_row: None,
    };
    let read = reader.read_all(&mut lines);
    if let Some(what) = foreign::name(lines.input().head()).filter(|_| reader.columns.is_none()) {
        return Err(what);
    }
    read?;

    let mut trace = reader.builder.finish();
    if reader.columns.is_none() {
        return Err(match trace.skipped.other_lines {
            0 => format!("it is empty; a log starts with {HEADER}"),
            count => format!(
                "none of its {count} line(s) is the header {HEADER} or such a row, \
                 and it is no snapshot, profiler trace or table of intervals"
            ),
        });
    }
    trace.skipped.cut_rows = reader.short_row.is_some().into();
    if lines.input().is_cut_off() {
        let line = lines.number();
        trace.remarks.push(format!("the gzip data is cut off; read up to the cut, at line {line}"));
    }
    Ok(trace)
}

pub(super) fn at_line(line: u32) -> impl Fn(String) -> String {
    move |cause| format!("line {line}: {cause}")
}

impl Reader<'_> {
    fn read_all(&mut self, lines: &mut Lines) -> Result<(), String> {
        while lines.advance().map_err(|cause| at_line(lines.number())(cause))? {
            let is_a_row = self.read_line(lines)?;
            lines.check_gap(is_a_row).map_err(at_line(lines.number()))?;
        }
        Ok(())
    }

    /// Returns whether it was a row.
    fn read_line(&mut self, lines: &Lines) -> Result<bool, String> {
        let (text, line) = (lines.text(), lines.number());
        let row = match columns::classify(text, &mut self.columns).map_err(at_line(line))? {
            Line::Empty | Line::Header => return Ok(false),
            Line::Row(row) => Some(row).filter(|row| !self.may_be_cut(row, lines)),
            Line::ShortRow => None,
            // A row begins with the number of its thread.
            Line::Other
                if !lines.is_ended() && self.columns.is_some() && text[0].is_ascii_digit() =>
            {
                self.short_row.get_or_insert(line);
                return Ok(false);
            }
            Line::Other => {
                self.builder.trace.skipped.other_lines += 1;
                return Ok(false);
            }
        };
        if let Some(short) = self.short_row {
            return Err(format!("line {short}: the row stops short, and is not the last one"));
        }
        match row {
            Some(row) => self.apply(&row, line).map_err(at_line(line))?,
            None => self.short_row = Some(line),
        }
        Ok(true)
    }

    /// A last line may only have lost its line ending. Or its stream may have lost digits.
    fn may_be_cut(&self, row: &Row, lines: &Lines) -> bool {
        if lines.is_ended() {
            return false;
        }
        let Ok(stream @ (handle, _)) = stream(row) else { return true };
        let is_start_of = |known: u64| {
            (1..=16).any(|digits| known != handle && known.unbounded_shr(4 * digits) == handle)
        };
        lines.input().is_cut_off()
            || self.builder.streams().all(|known| known != stream)
                && self.builder.streams().any(|(known, _)| is_start_of(known))
    }

    fn apply(&mut self, row: &Row, line: u32) -> Result<(), String> {
        let pointer = match row.verb {
            Verb::Fail => 0,
            _ => hexadecimal("Pointer", row.pointer)?,
        };
        let (len, stream) = (self.sizes.parse(row.size, row.separator)?, stream(row)?);
        let record = Record { line, seconds: self.clock.read(row.time), pointer, len, stream };
        match row.verb {
            Verb::Fail => self.builder.fail(record),
            _ if pointer == 0 => self.builder.trace.skipped.null_pointers += 1,
            Verb::Allocate => self.builder.allocate(record)?,
            Verb::Free => self.builder.free(record)?,
        }
        Ok(())
    }
}

fn stream(row: &Row) -> Result<StreamName, String> {
    Ok(match hexadecimal("Stream", row.stream)? {
        LEGACY_STREAM => (0, None),
        PER_THREAD_STREAM if !row.thread.is_empty() => {
            (PER_THREAD_STREAM, Some(numbers::thread(row.thread)?))
        }
        handle => (handle, None),
    })
}

#[cfg(test)]
pub(super) mod tests;

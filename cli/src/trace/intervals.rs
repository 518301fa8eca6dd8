//! Reads rows of `id,lower,upper,size`, as the benchmarks of static planners have them.

use super::builder::{Builder, Record};
use super::fields::{Fields, SEPARATORS};
use super::limits::{Limits, over, reserve_sparingly};
use super::lines::Lines;
use super::rmm::at_line;
use super::rmm::numbers::Sizes;
use super::{Input, Kind, Trace, quoted};

/// Where the columns stand. Any others, the id too, are not read.
#[derive(Clone, Copy)]
pub struct Columns {
    separator: u8,
    lower: usize,
    upper: usize,
    size: usize,
}

/// A block, which is live from `lower` until just before `upper`.
struct Interval {
    lower: i64,
    upper: i64,
    len: usize,
    line: u32,
}

impl Columns {
    /// If the first line of `head` that is not empty is such a header.
    pub fn at_start_of(head: &[u8]) -> Option<Self> {
        Self::in_header(head.trim_ascii_start().split(|byte| b"\r\n".contains(byte)).next()?)
    }

    fn in_header(line: &[u8]) -> Option<Self> {
        SEPARATORS.into_iter().find_map(|separator| {
            let names = Fields::split(line, separator);
            let find = |name: &str| {
                names.all().iter().position(|it| it.eq_ignore_ascii_case(name.as_bytes()))
            };
            Some(Self {
                separator,
                lower: find("lower")?,
                upper: find("upper")?,
                size: find("size")?,
            })
        })
    }

    fn read(self, text: &[u8], line: u32, sizes: &mut Sizes) -> Result<Interval, String> {
        let fields = Fields::split(text, self.separator);
        let time = |name, column| {
            let field = fields.get(column);
            let number = str::from_utf8(field).ok().and_then(|text| text.parse().ok());
            number.ok_or_else(|| format!("{name} {} is not a whole number", quoted(field)))
        };
        let (lower, upper) = (time("lower", self.lower)?, time("upper", self.upper)?);
        if lower > upper {
            return Err(format!("lower, {lower}, is above upper, {upper}"));
        }
        Ok(Interval {
            lower,
            upper,
            len: sizes.parse(fields.get(self.size), self.separator)?,
            line,
        })
    }
}

pub fn read(input: Input, columns: Columns, limits: &Limits) -> Result<Trace, String> {
    let (mut lines, mut builder) =
        (Lines::new(input, limits), Builder::new(limits, Kind::Intervals));
    let (mut all, mut sizes) = (Vec::new(), Sizes::default());
    while lines.advance().map_err(|cause| at_line(lines.number())(cause))? {
        let (text, at, count) = (lines.text(), at_line(lines.number()), all.len());
        let is_blank = text.iter().all(|byte| SEPARATORS.contains(byte) || *byte == b'"');
        match (!is_blank).then(|| columns.read(text, lines.number(), &mut sizes)) {
            Some(Ok(interval)) if interval.lower == interval.upper => {
                builder.trace.skipped.empty_intervals += 1
            }
            Some(Ok(_)) if 2 * all.len() >= limits.events => {
                return Err(at(over(limits.events, "events")));
            }
            Some(Ok(interval)) => {
                reserve_sparingly(&mut all, 1);
                all.push(interval);
            }
            Some(Err(cause)) if Columns::in_header(text).is_none() => return Err(at(cause)),
            _ => {}
        }
        lines.check_gap(all.len() > count).map_err(at)?;
    }
    if lines.input().is_cut_off() {
        // The rows are in no order of time, so a part of them is no part of the job.
        return Err(at_line(lines.number())("the gzip data is cut off".into()));
    }

    all.sort_by_key(|interval| interval.lower);
    let mut ends: Vec<_> = (0..all.len() as u32).collect();
    ends.sort_by_key(|&index| all[index as usize].upper);
    let record = |index: usize| {
        let Interval { len, line, .. } = all[index];
        Record { line, seconds: 0.0, pointer: index as u64, len, stream: (0, None) }
    };
    let mut starts = (0..all.len()).peekable();
    for end in ends.into_iter().map(|index| index as usize) {
        while let Some(start) = starts.next_if(|&start| all[start].lower < all[end].upper) {
            builder.allocate(record(start)).map_err(at_line(all[start].line))?;
        }
        builder.free(record(end)).map_err(at_line(all[end].line))?;
    }
    Ok(builder.finish())
}

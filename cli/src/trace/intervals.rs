//! Reads rows of `id,lower,upper,size`, as the benchmarks of static planners have them.

use super::builder::{Builder, Record};
use super::fields::{Fields, SEPARATORS};
use super::limits::{Limits, over, reserve_sparingly};
use super::lines::Lines;
use super::rmm::at_line;
use super::rmm::numbers::Sizes;
use super::{Input, Kind, Trace, quoted};

/// A title and empty rows above the header may take this many lines.
const MOST_TITLE_LINES: usize = 100;
const LABELS_OF_TOTALS: [&str; 5] = ["total", "totals", "grand total", "subtotal", "sum"];

/// Where the columns stand. Any others are read only to find a row of totals.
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
    /// If one of the first lines of `head` is such a header.
    pub fn near_start_of(head: &[u8]) -> Option<Self> {
        let lines = head.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
        lines.take(MOST_TITLE_LINES).find_map(Self::in_header)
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
        let mut time = |name, column| {
            let field = fields.get(column);
            let digits = field.strip_prefix(b"-");
            let number = sizes.parse(digits.unwrap_or(field), self.separator).ok();
            let number = number.and_then(|number| i64::try_from(number).ok());
            let number = number.map(|number| if digits.is_some() { -number } else { number });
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

    /// Whether the row holds the sums of the rows above it. A label alone does not show that, since an
    /// operation can be named "sum". Nor does the size alone, since a block can be as large as all others.
    fn are_totals(self, text: &[u8], above: &Sums, sizes: &mut Sizes) -> bool {
        let fields = Fields::split(text, self.separator);
        let is_labelled = fields.all().iter().any(|field| {
            let label = field.strip_suffix(b":").unwrap_or(field);
            LABELS_OF_TOTALS.iter().any(|word| label.eq_ignore_ascii_case(word.as_bytes()))
        });
        let [lower, upper, len] = [self.lower, self.upper, self.size].map(|column| {
            sizes.parse(fields.get(column), self.separator).ok().map(|it| it as i128)
        });
        if is_labelled {
            return len == Some(above.len) || [lower, upper, len].contains(&None);
        }
        let has_summed_times =
            lower.is_none_or(|it| it == above.lower) && upper.is_none_or(|it| it == above.upper);
        above.row_count > 1 && len == Some(above.len) && has_summed_times
    }
}

/// Of the rows so far.
#[derive(Default)]
struct Sums {
    row_count: usize,
    lower: i128,
    upper: i128,
    len: i128,
}

impl Sums {
    fn add(&mut self, interval: &Interval) {
        self.row_count += 1;
        self.lower += i128::from(interval.lower);
        self.upper += i128::from(interval.upper);
        self.len += interval.len as i128;
    }
}

pub fn read(input: Input, columns: Columns, limits: &Limits) -> Result<Trace, String> {
    let (mut lines, mut builder) =
        (Lines::new(input, limits), Builder::new(limits, Kind::Intervals));
    let (mut all, mut sizes, mut sums) = (Vec::new(), Sizes::default(), Sums::default());
    let mut is_below_the_header = false;
    while lines.advance().map_err(|cause| at_line(lines.number())(cause))? {
        let (text, at, count) = (lines.text(), at_line(lines.number()), all.len());
        let skipped = &mut builder.trace.skipped;
        if text.iter().all(|byte| SEPARATORS.contains(byte) || *byte == b'"') {
            // An empty row.
        } else if !is_below_the_header {
            is_below_the_header = Columns::in_header(text).is_some();
            skipped.other_lines += u64::from(!is_below_the_header);
        } else if columns.are_totals(text, &sums, &mut sizes) {
            skipped.rows_of_totals += 1;
        } else {
            match columns.read(text, lines.number(), &mut sizes) {
                Ok(_) if 2 * all.len() >= limits.events => {
                    return Err(at(over(limits.events, "events")));
                }
                Ok(interval) => {
                    sums.add(&interval);
                    if interval.lower == interval.upper {
                        skipped.empty_intervals += 1;
                    } else {
                        reserve_sparingly(&mut all, 1);
                        all.push(interval);
                    }
                }
                Err(_) if Columns::in_header(text).is_some() => {}
                Err(cause) => return Err(at(cause)),
            }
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

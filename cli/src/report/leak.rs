//! Live bytes that grow from step to step, and the code that allocates them.

use std::collections::BTreeMap;
use std::fmt;

use pageloom::hal::Bytes;
use pageloom::{LowPoint, Trend};

use super::blocks::{live_after, own_frames, site};
use super::words::{counted, plain, within_the_file};
use crate::trace::{Action, Snapshot, Trace};

/// The line that allocates is often in a helper, so this many of its callers are named too.
const SHOWN_CALLERS: usize = 2;

pub struct Leak {
    /// The live bytes at an early and at a late low point.
    pub low_bytes: [usize; 2],
    places: [String; 2],
    /// The line of code that has added the most between them, with its callers, if the file has stacks.
    pub line: Option<String>,
    /// What that line, or else the blocks of one size, have added: their bytes, and their count.
    added: (usize, usize),
}

impl Leak {
    pub fn of(trace: &Trace) -> Option<Self> {
        // The frees after the last allocation are the end of the job, and no step.
        let end = trace.recorded().iter().rposition(|it| it.action == Action::Allocate)?;
        let (mut trend, mut live_bytes) = (Trend::default(), 0);
        for event in &trace.events[..end] {
            if event.action == Action::Allocate {
                live_bytes += event.len;
            } else {
                live_bytes -= event.len;
                trend.note_free(event.len, live_bytes);
            }
        }
        let lows = trend.growth()?;
        let [first, last] = lows.map(|low| index_of(trace, low));
        let indices = [first?, last?];
        let (line, added) = largest_source(trace, indices)?;
        Some(Self {
            low_bytes: lows.map(|low| low.live_bytes),
            places: indices.map(|index| within_the_file(trace, trace.events[index].line)),
            line,
            added,
        })
    }

    pub fn headline(&self) -> String {
        let [first, last] = self.low_bytes;
        format!(
            "Live bytes grow from step to step, by at least {} in all: this looks like a leak.",
            Bytes(last - first)
        )
    }
}

/// The index of the free that reached a low point.
fn index_of(trace: &Trace, low: LowPoint) -> Option<usize> {
    let mut frees =
        (0..trace.events.len()).filter(|&it| trace.events[it].action != Action::Allocate);
    frees.nth(low.free_count as usize - 1)
}

/// The line of code whose live bytes have grown the most between two events, with the bytes and the
/// blocks that it has added. Blocks without a stack are grouped by their size.
fn largest_source(trace: &Trace, indices: [usize; 2]) -> Option<(Option<String>, (usize, usize))> {
    let (mut sources, mut lines) = (BTreeMap::<_, [(usize, usize); 2]>::new(), BTreeMap::new());
    for (moment, index) in indices.into_iter().enumerate() {
        for block in live_after(trace, index + 1) {
            let len = trace.events[block as usize].len;
            let line = trace.snapshot.as_ref().and_then(|snapshot| {
                let stack = snapshot.stack_id(block as usize);
                lines.entry(stack).or_insert_with(|| line_of(snapshot, stack)).clone()
            });
            let (bytes, count) = &mut sources.entry(line.ok_or(len)).or_default()[moment];
            *bytes += len;
            *count += 1;
        }
    }
    let added = sources.into_iter().map(|(source, [before, after])| {
        (source, (after.0.saturating_sub(before.0), after.1.saturating_sub(before.1)))
    });
    let (source, added) = added.max_by_key(|(_, added)| *added)?;
    Some((source.ok(), added))
}

fn line_of(snapshot: &Snapshot, stack: usize) -> Option<String> {
    let callers = own_frames(snapshot, stack).skip(1).take(SHOWN_CALLERS);
    let frames = std::iter::once(site(snapshot, stack)?).chain(callers);
    let places: Vec<_> =
        frames.map(|it| format!("{}:{} in {}", it.filename, it.line, it.name)).collect();
    Some(plain(&places.join(", called from ")))
}

impl fmt::Display for Leak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([first, last], [start, end]) = (self.low_bytes.map(Bytes), &self.places);
        write!(f, "Their low points rise steadily from {first} at {start} to {last} at {end}. ")?;
        let (bytes, count) = self.added;
        if let Some(line) = &self.line {
            write!(f, "The line that adds the most is {line}, with {}", Bytes(bytes))?;
            if count > 0 {
                write!(f, " in {}", counted(count, "more block"))?;
            }
            write!(f, ". ")?;
        } else {
            // A size that occurs once is a buffer which is replaced by larger ones.
            if count > 1 {
                write!(
                    f,
                    "The job keeps {} of {} each. ",
                    counted(count, "more block"),
                    Bytes(bytes / count)
                )?;
            }
            write!(f, "A PyTorch snapshot with stacks would name the line. ")?;
        }
        write!(
            f,
            "No allocator cures a leak. If the file holds only one forward pass, or a cache that is meant \
             to grow, this growth is no fault."
        )
    }
}

//! The blocks that are live at the peak, and the code that asked for them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use pageloom::hal::Bytes;

use super::words::{count, counted, plain, within_the_file};
use crate::trace::{Action, Frame, Snapshot, Trace};

const SHOWN_BLOCKS: usize = 12;
const SHOWN_SITES: usize = 8;
const SHOWN_FRAMES: usize = 400;

pub struct Peak {
    /// The event that allocated each block.
    live: Vec<u32>,
    /// The few that are listed, the largest first, each with the count of blocks that have its
    /// size and stack.
    pub largest: Vec<(usize, usize)>,
}

/// How many blocks, and their bytes.
type Tally = (usize, usize);

impl Peak {
    pub fn of(trace: &Trace) -> Self {
        let mut live = live_after(trace, trace.peak_position);
        let likeness = |&index: &u32| {
            let stack = trace.snapshot.as_ref().map(|snapshot| snapshot.stack_id(index as usize));
            (Reverse(trace.events[index as usize].len), stack)
        };
        live.sort_unstable_by_key(|index| (likeness(index), *index));
        let alike = live.chunk_by(|one, other| likeness(one) == likeness(other));
        let largest = alike.take(SHOWN_BLOCKS).map(|run| (run[0] as usize, run.len())).collect();
        Self { live, largest }
    }

    pub fn block_count(&self) -> usize {
        self.live.len()
    }

    pub fn render_largest(&self, trace: &Trace) -> Markup {
        html! {
            table #blocks {
                thead { tr {
                    @for title in ["#", "Size", "Like it", "Of live"] { th.number { (title) } }
                    th { @if trace.snapshot.is_some() { "Allocated at" } @else { "Where in the trace" } }
                } }
                tbody { @for (rank, &(index, alike)) in (1..).zip(&self.largest) {
                    @let event = trace.events[index];
                    @let place = html! { (within_the_file(trace, event.line)) };
                    tr id={ "block-" (rank) } {
                        td.number { (rank) }
                        td.number title={ (count(event.len)) " bytes" } { (Bytes(event.len)) }
                        td.number { @if alike > 1 { (count(alike - 1)) " more" } }
                        td.number { (percent(alike * event.len, trace.peak_live_bytes)) }
                        td { (render_stack(trace, index).unwrap_or(place)) }
                    }
                } }
            }
        }
    }

    /// All live bytes, by the line that asked for them. `None` if no block has frames.
    pub fn render_sites(&self, trace: &Trace) -> Option<Markup> {
        let snapshot = trace.snapshot.as_ref()?;
        let add = |sum: &mut Tally, (blocks, bytes)| *sum = (sum.0 + blocks, sum.1 + bytes);
        let mut stacks = BTreeMap::new();
        for index in self.live.iter().map(|&index| index as usize) {
            add(stacks.entry(snapshot.stack_id(index)).or_default(), (1, trace.events[index].len));
        }
        let mut sites = BTreeMap::new();
        for (stack, tally) in stacks {
            add(sites.entry(site(snapshot, stack)).or_default(), tally);
        }
        sites.keys().flatten().next()?;
        let mut sites: Vec<_> = sites.into_iter().collect();
        sites.sort_by_key(|&(_, (_, bytes))| Reverse(bytes));
        let (shown, others) = sites.split_at(sites.len().min(SHOWN_SITES));
        let mut rest = Tally::default();
        others.iter().for_each(|&(_, tally)| add(&mut rest, tally));

        let row = |(blocks, bytes): Tally, what: Markup| {
            let share = percent(bytes, trace.peak_live_bytes);
            html! { tr {
                td.number { (Bytes(bytes)) }
                td.number { (share) }
                td.bar { div style={ "width:" (share) } {} }
                td.number { (count(blocks)) }
                td { (what) }
            } }
        };
        Some(html! {
            table #sites {
                thead { tr {
                    th.number { "Size" } th.number { "Of live" } th.bar {} th.number { "Blocks" }
                    th { "Allocated at" }
                } }
                tbody {
                    @for (site, tally) in shown {
                        @let site = site.as_ref().map(render_frame);
                        (row(*tally, site.unwrap_or(html! { "no stack was recorded" })))
                    }
                    @if !others.is_empty() {
                        (row(rest, html! { (counted(others.len(), "other place")) }))
                    }
                }
            }
        })
    }
}

/// The event that allocated each block which is live after `event_count` events.
pub fn live_after(trace: &Trace, event_count: usize) -> Vec<u32> {
    let mut slots = vec![None; trace.slot_count];
    for (index, event) in (0u32..).zip(&trace.events[..event_count]) {
        slots[event.slot as usize] = (event.action == Action::Allocate).then_some(index);
    }
    slots.into_iter().flatten().collect()
}

fn percent(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

fn is_python(frame: &Frame) -> bool {
    frame.filename.ends_with(".py") || frame.filename.starts_with('<')
}

/// The frames of the job's own Python, the innermost first.
pub fn own_frames(snapshot: &Snapshot, stack: usize) -> impl Iterator<Item = Frame<'_>> {
    let is_of_a_library = |frame: &Frame| {
        ["-packages/", "/lib/python3", "/torch/", "/torchinductor_", "<frozen "]
            .iter()
            .any(|part| frame.filename.contains(part))
    };
    let frames = snapshot.frames(stack).take(SHOWN_FRAMES);
    frames.filter(move |frame| is_python(frame) && !is_of_a_library(frame))
}

/// The innermost frame of the job's own Python, or else of any Python, or else of any code.
pub fn site(snapshot: &Snapshot, stack: usize) -> Option<Frame<'_>> {
    let frames = || snapshot.frames(stack).take(SHOWN_FRAMES);
    (own_frames(snapshot, stack).next())
        .or_else(|| frames().find(is_python))
        .or_else(|| frames().next())
}

fn render_stack(trace: &Trace, event: usize) -> Option<Markup> {
    let snapshot = trace.snapshot.as_ref()?;
    let stack = snapshot.stack_id(event);
    let site = site(snapshot, stack)?;
    let hidden = snapshot.frames(stack).skip(SHOWN_FRAMES).count();
    Some(html! {
        details {
            summary { (render_frame(&site)) }
            ol {
                @for frame in snapshot.frames(stack).take(SHOWN_FRAMES) {
                    li.native[!is_python(&frame)] { (render_frame(&frame)) }
                }
                @if hidden > 0 { li.native { "and " (count(hidden)) " more" } }
            }
        }
    })
}

fn render_frame(frame: &Frame) -> Markup {
    html! {
        code { (plain(&frame.name)) }
        @if !matches!(&*frame.filename, "" | "??") {
            " " span.file { (plain(&frame.filename)) @if frame.line > 0 { ":" (frame.line) } }
        }
    }
}

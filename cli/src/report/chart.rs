//! Live and held bytes over time, as SVG.

use maud::{Markup, html};
use pageloom::hal::Bytes;

use super::study::Need;
use super::words::count;
use crate::trace::{Action, Event, Trace};

/// The plot has one column for each unit of its width.
const WIDTH: usize = 1000;
const HEIGHT: f64 = 280.0;
/// Room for the labels.
const LEFT: usize = 64;
const RIGHT: usize = 16;
const ABOVE: usize = 22;
const BELOW: usize = 26;

#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    Seconds,
    Events,
}

/// The least and the most that something was, in each column.
type Columns = Vec<(usize, usize)>;

struct Plot<'a> {
    events: &'a [Event],
    axis: Axis,
    /// In the axis's unit.
    span: f64,
    top_bytes: f64,
}

pub fn has_times(trace: &Trace) -> bool {
    trace.recorded().last().is_some_and(|last| last.seconds > 0.0)
}

pub fn render(trace: &Trace, needs: &[Need], axis: Axis) -> Markup {
    let events = trace.recorded();
    let job_held = &trace.job_held[..];
    let failure = trace.last_failed_request;
    let most = needs
        .iter()
        .flat_map(|need| &need.held)
        .chain(job_held)
        .map(|step| step.1)
        .fold(1 << 20, usize::max);
    let span = match axis {
        Axis::Seconds => events.last().map_or(1.0, |last| last.seconds.into()),
        Axis::Events => events.len().max(1) as f64,
    };
    let plot = Plot { events, axis, span, top_bytes: most as f64 * 1.04 };
    let live = plot.columns(events.iter().enumerate().scan(0, |live, (index, event)| {
        *live =
            if event.action == Action::Allocate { *live + event.len } else { *live - event.len };
        Some((index, *live))
    }));
    let line = |steps: &[(usize, usize)]| {
        plot.outline(&plot.columns(steps.iter().copied()), |range| range.1)
    };
    let area = |edge| format!("{}V{HEIGHT}H0z", plot.outline(&live, edge));
    let byte_step = (most / 6 + 1).next_power_of_two();
    let (peak_x, peak_y) =
        (plot.x(trace.peak_position.saturating_sub(1)), plot.y(trace.peak_live_bytes));

    let (width, height) = (LEFT + WIDTH + RIGHT, ABOVE + HEIGHT as usize + BELOW);
    let view_box = format!("-{LEFT} -{ABOVE} {width} {height}");

    html! {
        svg.chart.by-time[axis == Axis::Seconds].by-event[axis == Axis::Events]
            viewBox=(view_box)
            role="img" aria-label="Live and held bytes over the course of the job"
        {
            @for bytes in (0..=most).step_by(byte_step) {
                path.grid d={ "M0 " (plot.y(bytes)) "H" (WIDTH) } {}
                text.end x="-8" y=(plot.y(bytes)) dy="4" { (Bytes(bytes)) }
            }
            @for (x, label) in plot.ticks() {
                path.grid d={ "M" (x) " " (HEIGHT) "v5" } {}
                text.(anchor(x)) x=(x) y=(HEIGHT + 19.0) { (label) }
            }
            path.live-most d=(area(|range| range.1)) {}
            path.live d=(area(|range| range.0)) {}
            @match job_held {
                [] => {}
                [(0, _), ..] => path.job-held d=(line(job_held)) {}
                [.., (_, bytes)] => circle.job-held cx=(WIDTH) cy=(plot.y(*bytes)) r="4" {}
            }
            @for need in needs { path.held.(need.contender.key()) d=(line(&need.held)) {} }
            path.marker d={ "M" (peak_x) " " (peak_y) "V" (HEIGHT) } {}
            circle.peak cx=(peak_x) cy=(peak_y) r="3.5" { title { "The peak" } }
            @if let Some(request) = failure {
                @let x = plot.x(request.position);
                path.marker.failure d={ "M" (x) " -4V" (HEIGHT) } {}
                text.failure.(anchor(x)) x=(x) y="-9" { "out of memory" }
            }
        }
    }
}

/// Keeps a label that is near an edge inside the picture.
fn anchor(x: usize) -> &'static str {
    match x {
        ..30 => "start",
        x if x > WIDTH - 30 => "end",
        _ => "middle",
    }
}

impl Plot<'_> {
    fn x(&self, event: usize) -> usize {
        let along = match self.axis {
            Axis::Seconds => self.events.get(event).map_or(self.span, |event| event.seconds.into()),
            Axis::Events => event as f64,
        };
        ((along / self.span * WIDTH as f64) as usize).min(WIDTH - 1)
    }

    fn y(&self, bytes: usize) -> f64 {
        ((1.0 - bytes as f64 / self.top_bytes) * HEIGHT * 10.0).round() / 10.0
    }

    /// However many steps fall into a column, its highest is kept, so no peak is lost.
    fn columns(&self, steps: impl Iterator<Item = (usize, usize)>) -> Columns {
        let (mut columns, mut present) = (Columns::new(), 0);
        for (event, bytes) in steps {
            let x = self.x(event);
            if x >= columns.len() {
                columns.resize(x, (present, present));
                columns.push((bytes, bytes));
            }
            columns[x] = (columns[x].0.min(bytes), columns[x].1.max(bytes));
            present = bytes;
        }
        columns.resize(WIDTH, (present, present));
        columns
    }

    fn outline(&self, columns: &Columns, edge: fn((usize, usize)) -> usize) -> String {
        let heights: Vec<_> = columns.iter().map(|&range| self.y(edge(range))).collect();
        let runs = heights.chunk_by(|left, right| left == right);
        format!("M0 {}", heights[0])
            + &runs.map(|run| format!("V{}h{}", run[0], run.len())).collect::<String>()
    }

    /// At round numbers, five to ten of them.
    fn ticks(&self) -> impl Iterator<Item = (usize, String)> {
        let least =
            if self.axis == Axis::Events { (self.span / 9.0).max(1.0) } else { self.span / 9.0 };
        let power = 10f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|m| m * power).into_iter().find(|&step| step >= least);
        let step = step.unwrap_or(10.0 * power);
        let decimals = (-step.log10() - 1e-9).ceil().max(0.0) as usize;
        (0..=(self.span / step) as usize).map(move |n| {
            let along = n as f64 * step;
            let label = match self.axis {
                Axis::Seconds => format!("{along:.decimals$} s"),
                Axis::Events => count(along.round() as usize),
            };
            ((along / self.span * WIDTH as f64) as usize, label)
        })
    }
}

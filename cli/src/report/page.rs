//! The page. It has no script and loads nothing, and `maud` escapes every text that goes in.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use pageloom::hal::Bytes;

use super::chart::{self, Axis};
use super::study::{Comparison, Study};
use super::verdict::{Answer, HOW_TO_RECORD, Verdict};
use super::words::{count, counted, plain};
use crate::trace::{Kind, Trace, peak_of};

pub fn render(name: &str, trace: &Trace, study: &Study, verdict: &Verdict) -> Markup {
    let name = plain(name);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (name) " · Pageloom report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { (name) }
                    p {
                        @match trace.kind {
                            Kind::Log => "Allocation log",
                            Kind::Snapshot => "PyTorch snapshot",
                            Kind::Profile => "PyTorch profiler trace",
                            Kind::Intervals => "Intervals",
                        }
                        @if let Some(device) = trace.device { " of device " (device) }
                        " · " (counted(trace.event_count(), "event"))
                        " on " (counted(trace.stream_count, "stream"))
                    }
                }
                @if let Some(leak) = &study.leak {
                    div #leak { strong { (leak.headline()) } " " (leak) }
                }
                div #verdict .fits[study.comparison.is_some() && verdict.answer != Answer::NothingFits] {
                    strong { (verdict.headline) } " " (verdict.reasons.join(" "))
                    @if verdict.answer == Answer::NoHistory { pre { (HOW_TO_RECORD) } }
                    @if let Some(spill) = study.comparison.as_ref().and_then(|it| it.spill.as_ref()) {
                        p #spill { (spill) }
                    }
                }
                (as_recorded(trace, study))
                @if let Some(comparison) = &study.comparison {
                    (needs(trace, comparison))
                    (course(trace, comparison))
                    @if study.peak.block_count() > 0 { (pages(comparison)) }
                }
                @if study.peak.block_count() > 0 { (blocks(trace, study)) }
                (notes(trace, study))
            }
        }
    }
}

fn size(bytes: usize) -> Markup {
    html! { data value=(bytes) title={ (count(bytes)) " bytes" } { (Bytes(bytes)) } }
}

/// What the job's allocator held has no ratio: it may be the cache of far more than the file's events.
fn as_recorded(trace: &Trace, study: &Study) -> Markup {
    let figure = |id: &str, label: &str, bytes: usize, remark: &str| {
        html! { div id=(id) { dt { (label) } dd { (size(bytes)) } dd.remark { (remark) } } }
    };
    let live = if trace.lacks_history { "Live at the snapshot" } else { "Live at the peak" };
    let remark = match trace.job_held.first() {
        Some((0, _)) if !trace.lacks_history => "as recorded, with any cache from before",
        _ => "at its end",
    };
    html! {
        dl {
            (figure("live", live, trace.peak_live_bytes, &format!("in {}", counted(study.peak.block_count(), "block"))))
            @if let Some(bytes) = peak_of(&trace.job_held) {
                (figure("job-held", "The job held", bytes, remark))
            }
            @if let Some(memory) = study.comparison.as_ref().and_then(|it| it.memory) {
                (figure("memory", "It may have", memory.bytes, if memory.is_a_bound { "at most" } else { "for its allocator" }))
            }
        }
    }
}

fn needs(trace: &Trace, comparison: &Comparison) -> Markup {
    let live = trace.peak_live_bytes;
    let cell = |class: &str, bytes: usize| {
        html! { td.number.(class) {
            (size(bytes))
            @if live > 0 { span.remark { (format!("{:.3}", bytes as f64 / live as f64)) " × live" } }
        } }
    };
    html! {
        table #needs {
            thead { tr {
                th { "Allocator" }
                th.number { "Holds with no cap" }
                th.number { "Smallest cap" }
                @if comparison.memory.is_some() { th.number { "Fits" } }
            } }
            tbody { @for need in &comparison.needs {
                tr id=(need.contender.key()) {
                    td {
                        span.(need.contender.key()).key { (need.contender.name()) }
                        span.remark { @if need.contender.is_a_model() { "a model" } @else { "replayed" } }
                    }
                    (cell("peak-held", need.peak_held_bytes))
                    (cell("cap", need.smallest_cap_bytes))
                    @if let Some(fits) = need.fits { td.number.fits { @if fits { "yes" } @else { "no" } } }
                }
            } }
        }
    }
}

fn course(trace: &Trace, comparison: &Comparison) -> Markup {
    let has_times = chart::has_times(trace);
    html! {
        section #course {
            div.heading {
                h2 { "Memory over time" }
                ul.legend {
                    li.live { "live" }
                    @for need in &comparison.needs { li.held.(need.contender.key()) { (need.contender.name()) } }
                    @match trace.job_held.first() {
                        Some((0, _)) => li.job-held { "the job held" }
                        Some(_) => li.job-held { "the job held at its end" }
                        None => {}
                    }
                }
                @if has_times {
                    div.switch {
                        label { input #by-event type="radio" name="axis" checked; "by event" }
                        label { input #by-time type="radio" name="axis"; "by the clock" }
                    }
                } @else {
                    div.switch { "by event" }
                }
            }
            @if has_times { (chart::render(trace, &comparison.needs, Axis::Seconds)) }
            (chart::render(trace, &comparison.needs, Axis::Events))
        }
    }
}

fn pages(Comparison { map, .. }: &Comparison) -> Markup {
    html! {
        section {
            div.heading {
                h2 { "Pageloom's pages at the peak" }
                ul.legend {
                    li.live { "live" }
                    li.listed { "listed below" }
                    li.idle { "idle" }
                }
                div.switch { (Bytes(map.held_bytes)) " in squares of " (Bytes(map.square_bytes)) }
            }
            (map.render())
        }
    }
}

fn blocks(trace: &Trace, Study { peak, .. }: &Study) -> Markup {
    html! {
        @if let Some(sites) = peak.render_sites(trace) {
            section { h2 { "Where the live bytes come from" } (sites) }
        }
        section { h2 { "The largest live blocks" } (peak.render_largest(trace)) }
    }
}

fn notes(trace: &Trace, study: &Study) -> Markup {
    html! {
        footer {
            ul #notes { @for note in trace.notes() { li { (note) } } }
            p {
                "Live bytes were asked for and not yet freed; held bytes are all physical memory. "
                @if study.comparison.is_some() {
                    "In the chart, the paler blue is memory that came and went within one column. "
                    "PyTorch's two allocators are models, written from its source. "
                    "Pageloom's figures come from replays with no GPU and "
                    @if study.settings.is_empty() { "default settings" }
                    @else { "the settings " code { (plain(&study.settings)) } }
                    ". All three start with no cache, on streams that are never behind. Pageloom's cap "
                    "holds for three passes. They leave out the driver's context and whatever else "
                    "bypasses the allocator, and what a job that failed would have asked for next. "
                }
                "Made by pageloom " (env!("CARGO_PKG_VERSION")) "."
            }
        }
    }
}

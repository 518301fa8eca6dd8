//! The answer to "should I switch?", with the cure that costs the user least first.

use pageloom::hal::Bytes;

use super::contender::{Contender, Stop};
use super::study::{Comparison, Study};
use super::words::within_the_file;
use crate::trace::{FailedRequest, Trace};

/// Below this part of the memory, a saving is within what a model can tell, and no reason to switch.
const SMALLEST_GAIN: f64 = 0.02;

pub const HOW_TO_RECORD: &str = "torch.cuda.memory._record_memory_history()
try:
    train()
finally:
    torch.cuda.memory._dump_snapshot(\"snapshot.pickle\")";

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    NoHistory,
    FitsAsItIs,
    /// The job's memory is not known.
    DefaultIsEnough,
    ExpandableIsEnough,
    /// The job's memory is not known.
    PageloomNeedsLess,
    OnlyPageloomFits,
    NothingFits,
}

pub struct Verdict {
    pub answer: Answer,
    pub headline: String,
    pub reasons: Vec<String>,
}

impl Verdict {
    pub fn on(trace: &Trace, study: &Study) -> Self {
        let Some(comparison) = &study.comparison else {
            return Self {
                answer: Answer::NoHistory,
                headline: "This snapshot has no history, so it cannot tell what another allocator would hold.".into(),
                reasons: vec!["It has the blocks of one moment, beside the cache of the whole job. Record a history:".into()],
            };
        };
        let (answer, headline) = answer(comparison);
        let reasons = [
            trace.last_failed_request.map(|request| the_request(trace, request)),
            the_needs(trace, comparison),
            an_earlier_stop(trace, comparison),
            (trace.was_expandable == Some(true))
                .then(|| "The job had expandable segments already.".into()),
        ];
        Self { answer, headline, reasons: reasons.into_iter().flatten().collect() }
    }
}

fn answer(comparison: &Comparison) -> (Answer, String) {
    let [default, expandable, pageloom] = Contender::ALL.map(|it| comparison.of_one(it));
    let needs = expandable.needed_bytes.zip(pageloom.needed_bytes);
    let Some((by_expandable, by_pageloom)) = needs else {
        return (Answer::NothingFits, "Nothing fits: no device has that much.".into());
    };
    let gain = by_expandable.saturating_sub(by_pageloom);
    let saves_little_over =
        |bytes: usize| bytes.saturating_sub(by_pageloom) as f64 <= SMALLEST_GAIN * bytes as f64;
    let is_enough = "expandable_segments:True is enough";
    match (comparison.memory_bytes, [default, expandable, pageloom].map(|it| it.fits == Some(true)))
    {
        (None, _) if saves_little_over(by_expandable) => (
            Answer::ExpandableIsEnough,
            format!("{is_enough}: Pageloom would save little or nothing more."),
        ),
        (None, _) if default.needed_bytes.is_some_and(saves_little_over) => (
            Answer::DefaultIsEnough,
            "PyTorch's default allocator is enough: Pageloom would save little or nothing more."
                .into(),
        ),
        (None, _) => {
            let (gain, percent) = (Bytes(gain), 100.0 * gain as f64 / by_expandable as f64);
            let headline =
                format!("Pageloom needs {gain} less than expandable segments, or {percent:.0}%.");
            (Answer::PageloomNeedsLess, headline)
        }
        (_, [true, true, _]) => {
            (Answer::FitsAsItIs, format!("The job fits as it is, and {is_enough} too."))
        }
        (_, [true, ..]) => {
            (Answer::FitsAsItIs, "The job fits under PyTorch's default allocator.".into())
        }
        (_, [_, true, _]) => {
            (Answer::ExpandableIsEnough, format!("{is_enough}: the job fits with it."))
        }
        (_, [.., true]) => (Answer::OnlyPageloomFits, "Only Pageloom fits.".into()),
        (Some(memory), _) => {
            let least = comparison.needs.iter().filter_map(|it| it.needed_bytes).min().unwrap_or(0);
            let headline = match least.saturating_sub(memory) {
                0 => "Nothing fits, by a narrow margin.".into(),
                missing => format!("Nothing fits: the job needs {} more.", Bytes(missing)),
            };
            (Answer::NothingFits, headline)
        }
    }
}

fn the_request(
    trace: &Trace,
    FailedRequest { len, live_bytes, line, .. }: FailedRequest,
) -> String {
    let (len, live, place) = (Bytes(len), Bytes(live_bytes), within_the_file(trace, line));
    format!("At {place} the job asked for {len} in vain, with {live} live.")
}

fn the_needs(trace: &Trace, comparison: &Comparison) -> Option<String> {
    let [default, expandable, pageloom] =
        Contender::ALL.map(|it| comparison.of_one(it).needed_bytes.map(Bytes));
    let start = match trace.last_failed_request {
        Some(_) => "To serve that too, it needs",
        None => "It needs",
    };
    let end = match comparison.memory_bytes {
        Some(bytes) => format!("It has {}.", Bytes(bytes)),
        None => "The file does not say how much it may have: --memory does.".into(),
    };
    Some(format!(
        "{start} {} under PyTorch's default, {} with expandable segments, and {} under Pageloom. {end}",
        default?, expandable?, pageloom?
    ))
}

/// A job that Pageloom cannot even take as far as its own allocator did.
fn an_earlier_stop(trace: &Trace, comparison: &Comparison) -> Option<String> {
    let (Stop::Event(index), request) = (comparison.stop?, trace.last_failed_request?) else {
        return None;
    };
    let place = within_the_file(trace, trace.events[index].line);
    (index < request.position)
        .then(|| format!("Under Pageloom it would have failed earlier, at {place}."))
}

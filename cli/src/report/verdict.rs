//! The answer to "should I switch?", with the cure that costs the user least first.

use pageloom::hal::Bytes;

use super::contender::{Contender, Stop};
use super::study::{Comparison, Need, Study};
use super::words::within_the_file;
use crate::trace::{FailedRequest, Trace};

/// Below this part of the memory, a saving is within what a model can tell, and no reason to switch.
const SMALLEST_GAIN: f64 = 0.02;
/// The verdict says so if a model misses what the job really held by more than this part.
const LARGEST_MODEL_ERROR: f64 = 0.1;

pub const HOW_TO_RECORD: &str = "torch.cuda.memory._record_memory_history()
try:
    train()
finally:
    torch.cuda.memory._dump_snapshot(\"snapshot.pickle\")";

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    NoEvents,
    NoHistory,
    FitsAsItIs,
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
        let Some(comparison) = &study.comparison else { return Self::without_a_comparison(trace) };
        let (answer, headline) = match comparison.memory {
            Some(memory) => answer_within(memory.bytes, trace, comparison),
            None => answer_by_needs(trace, comparison),
        };
        let reasons = [
            trace.last_failed_request.map(|request| the_request(trace, request)),
            the_needs(trace, comparison),
            an_earlier_stop(trace, comparison),
            (trace.was_expandable == Some(true))
                .then(|| "The job had expandable segments already.".into()),
            a_distant_model(trace, comparison),
            trace.unserved_device.map(|device| {
                format!("The job ran on {device}. Pageloom cannot serve PyTorch there, so it is no cure.")
            }),
            trace.untried_device.map(|device| {
                format!(
                    "The job ran on {device}. Pageloom's figure is for NVIDIA's driver, and Pageloom has not \
                     run on such a GPU yet: try `pageloom check --full` there first."
                )
            }),
            the_cost(answer, trace, comparison),
        ];
        Self { answer, headline, reasons: reasons.into_iter().flatten().collect() }
    }

    fn without_a_comparison(trace: &Trace) -> Self {
        let (answer, headline, reason) = if trace.lacks_history {
            (
                Answer::NoHistory,
                "This snapshot has no history, so it cannot tell what another allocator would hold.",
                "It has the blocks of one moment, beside the cache of the whole job. Record a history:",
            )
        } else {
            (
                Answer::NoEvents,
                "This file allocates no memory, so there is nothing to judge.",
                "Record the job from before its first allocation.",
            )
        };
        Self { answer, headline: headline.into(), reasons: vec![reason.into()] }
    }
}

/// The allocators that the job could use, the cheapest change first.
fn choices<'a>(trace: &Trace, comparison: &'a Comparison) -> &'a [Need] {
    let count = if trace.unserved_device.is_some() { 2 } else { 3 };
    &comparison.needs[..count]
}

fn answer_within(memory_bytes: usize, trace: &Trace, comparison: &Comparison) -> (Answer, String) {
    if comparison.of_one(Contender::of_the_job(trace)).fits == Some(true) {
        return (Answer::FitsAsItIs, "The job fits as it is, and needs no cure.".into());
    }
    let choices = choices(trace, comparison);
    if let Some(need) = choices.iter().find(|need| need.fits == Some(true)) {
        let (answer, headline) = match need.contender {
            Contender::Default => {
                (Answer::DefaultIsEnough, "The job fits under PyTorch's default allocator.")
            }
            Contender::Expandable => (
                Answer::ExpandableIsEnough,
                "expandable_segments:True is enough: the job fits with it.",
            ),
            Contender::Pageloom => (Answer::OnlyPageloomFits, "Only Pageloom fits."),
        };
        return (answer, headline.into());
    }
    let headline = match choices.iter().filter_map(|need| need.needed_bytes).min() {
        None => "Nothing fits: no device has that much.".into(),
        Some(least) if least <= memory_bytes => "Nothing fits, by a narrow margin.".into(),
        Some(least) => format!("Nothing fits: the job needs {} more.", Bytes(least - memory_bytes)),
    };
    (Answer::NothingFits, headline)
}

/// For a job whose memory is not known: the cheapest allocator that needs about as little as the best.
fn answer_by_needs(trace: &Trace, comparison: &Comparison) -> (Answer, String) {
    let needs: Option<Vec<_>> =
        choices(trace, comparison).iter().map(|it| it.needed_bytes).collect();
    let Some(needs) = needs else {
        return (Answer::NothingFits, "Nothing fits: no device has that much.".into());
    };
    let least = *needs.iter().min().unwrap_or(&0);
    let is_enough = |bytes: usize| (bytes - least) as f64 <= SMALLEST_GAIN * bytes as f64;
    let (default, expandable) = (needs[0], needs[1]);
    if is_enough(expandable) && (trace.was_expandable == Some(true) || !is_enough(default)) {
        let headline = "expandable_segments:True is enough: no other allocator needs much less.";
        return (Answer::ExpandableIsEnough, headline.into());
    }
    if is_enough(default) {
        let headline = match trace.last_failed_request {
            Some(_) => {
                "No allocator needs much less than PyTorch's default: the job must use less memory."
            }
            None => "You need no cure: no allocator needs much less than PyTorch's default.",
        };
        return (Answer::DefaultIsEnough, headline.into());
    }
    let better = default.min(expandable);
    let (gain, percent) = (Bytes(better - least), 100.0 * (better - least) as f64 / better as f64);
    let headline =
        format!("Pageloom needs {gain} less than PyTorch's better mode, or {percent:.0}%.");
    (Answer::PageloomNeedsLess, headline)
}

fn the_request(
    trace: &Trace,
    FailedRequest { len, live_bytes, line, .. }: FailedRequest,
) -> String {
    let (len, live, place) = (Bytes(len), Bytes(live_bytes), within_the_file(trace, line));
    format!(
        "At {place} the job asked for {len} in vain, with {live} live. Its later requests may need more."
    )
}

fn the_needs(trace: &Trace, comparison: &Comparison) -> Option<String> {
    let [default, expandable, pageloom] =
        Contender::ALL.map(|it| comparison.of_one(it).needed_bytes.map(Bytes));
    let start = match trace.last_failed_request {
        Some(_) => "To serve that too, it needs",
        None => "It needs",
    };
    let end = match comparison.memory {
        Some(memory) if memory.is_a_bound => format!("It has at most {}.", Bytes(memory.bytes)),
        Some(memory) => format!("It has {}.", Bytes(memory.bytes)),
        None => "The file does not say how much it may have: give that with --memory.".into(),
    };
    Some(format!(
        "{start} {} under PyTorch's default, {} with expandable segments, and {} under Pageloom. {end}",
        default?, expandable?, pageloom?
    ))
}

/// A job that Pageloom cannot even take as far as its own allocator did.
fn an_earlier_stop(trace: &Trace, comparison: &Comparison) -> Option<String> {
    let stop = comparison.of_one(Contender::Pageloom).cost.as_ref()?.replay.stop?;
    let (Stop::Event(index), request) = (stop, trace.last_failed_request?) else {
        return None;
    };
    let place = within_the_file(trace, trace.events[index].line);
    (index < request.position)
        .then(|| format!("Under Pageloom it would have failed earlier, at {place}."))
}

/// The model of the job's own allocator, if it is far from what the job really held.
fn a_distant_model(trace: &Trace, comparison: &Comparison) -> Option<String> {
    let (real, own) =
        (trace.recorded_peak_bytes()?, comparison.of_one(Contender::of_the_job(trace)));
    // A job at its limit empties its cache, and then holds less than a model with no cap.
    let (least, most) = (own.modelled_cap_bytes, own.peak_held_bytes);
    let nearest = real.clamp(least.min(most), most);
    (nearest.abs_diff(real) as f64 > LARGEST_MODEL_ERROR * real as f64).then(|| {
        format!(
            "The job really held {}, which is far from the {} of the model of its allocator, so take the \
             models' figures as rough. The job may have had a cache from before the file, more streams, or \
             other settings.",
            Bytes(real),
            Bytes(nearest),
        )
    })
}

/// What the advised allocator pays in time.
fn the_cost(answer: Answer, trace: &Trace, comparison: &Comparison) -> Option<String> {
    let advised = match answer {
        Answer::FitsAsItIs => Contender::of_the_job(trace),
        Answer::DefaultIsEnough => Contender::Default,
        Answer::ExpandableIsEnough => Contender::Expandable,
        Answer::PageloomNeedsLess | Answer::OnlyPageloomFits => Contender::Pageloom,
        Answer::NoEvents | Answer::NoHistory | Answer::NothingFits => return None,
    };
    let cost = comparison.of_one(advised).cost.as_ref()?;
    cost.is_worth_telling().then(|| cost.to_string())
}

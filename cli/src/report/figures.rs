//! A report's figures, as text and as JSON.

use std::fmt::Write;

use pageloom::hal::Bytes;
use serde_json::{Value, json};

use super::contender::Contender;
use super::study::Study;
use super::verdict::{Answer, HOW_TO_RECORD, Verdict};
use crate::trace::{Trace, peak_of};

pub fn text(trace: &Trace, study: &Study, verdict: &Verdict) -> String {
    let mut text = String::new();
    if let Some(leak) = &study.leak {
        text += &format!("{}\n{leak}\n\n", leak.headline());
    }
    text += &format!("{}\n{}\n", verdict.headline, verdict.reasons.join(" "));
    if verdict.answer == Answer::NoHistory {
        text += &format!("\n{HOW_TO_RECORD}\n");
    }
    let Some(comparison) = &study.comparison else {
        return format!("{text}\nlive  {}", Bytes(trace.peak_live_bytes));
    };
    text.extend(comparison.spill.iter().map(|spill| format!("{spill}\n")));
    let _ = write!(
        text,
        "\npeak live  {}\n{:31}{:>12}{:>14}",
        Bytes(trace.peak_live_bytes),
        "",
        "held, no cap",
        "smallest cap"
    );
    for need in &comparison.needs {
        let name = format!(
            "{}{}",
            need.contender.name(),
            if need.contender.is_a_model() { " (a model)" } else { "" }
        );
        let [held, cap] =
            [need.peak_held_bytes, need.smallest_cap_bytes].map(|it| Bytes(it).to_string());
        let _ = write!(text, "\n{name:31}{held:>12}{cap:>14}");
    }
    text
}

/// Programs rely on these keys.
pub fn json(trace: &Trace, study: &Study, verdict: &Verdict) -> Value {
    let comparison = study.comparison.as_ref();
    let spill = comparison.and_then(|it| it.spill.as_ref());
    let mut all = json!({
        "verdict": verdict.answer,
        "events": trace.event_count(),
        "streams": trace.stream_count,
        "peak_live_bytes": trace.peak_live_bytes,
        "recorded_held_bytes": peak_of(&trace.job_held),
        "failed_request_bytes": trace.last_failed_request.map(|request| request.len),
        "memory_bytes": comparison.and_then(|it| it.memory).map(|memory| memory.bytes),
        "spill_bytes": spill.map(|it| it.setting_bytes),
        "spilled_share_of_events": spill.map(|it| it.share_of_events()),
        "leak": study.leak.as_ref().map(|leak| json!({
            "from_bytes": leak.low_bytes[0],
            "to_bytes": leak.low_bytes[1],
            "line": leak.line,
        })),
        "notes": trace.notes().collect::<Vec<_>>(),
    });
    for contender in Contender::ALL {
        let need = comparison.map(|it| it.of_one(contender));
        all[contender.key()] = json!({
            "is_a_model": contender.is_a_model(),
            "peak_held_bytes": need.map(|it| it.peak_held_bytes),
            "smallest_cap_bytes": need.map(|it| it.smallest_cap_bytes),
            "needed_bytes": need.and_then(|it| it.needed_bytes),
            "fits": need.and_then(|it| it.fits),
        });
    }
    let cost = comparison.and_then(|it| it.of_one(Contender::Pageloom).cost.as_ref());
    all["pageloom"]["driver_calls"] = json!(cost.map(|cost| &cost.replay.pass_calls));
    all
}

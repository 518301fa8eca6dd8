//! How the report writes numbers, places and users' text.

use crate::trace::{Place, Trace};

/// A place in the trace, in words that nobody takes for a line of code.
pub fn within_the_file(trace: &Trace, line: u32) -> String {
    match trace.place(line) {
        Place::Line(line) => format!("row {line} of the file"),
        place => place.to_string(),
    }
}

/// A count with its thousands set off.
pub fn count(number: usize) -> String {
    indicatif::HumanCount(number as u64).to_string()
}

pub fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// Without the characters that would hide or reorder the text around them.
pub fn plain(text: &str) -> String {
    let is_unseen =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(is_unseen, "\u{fffd}")
}

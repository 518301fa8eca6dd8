//! Notices that the user must see.

use std::fmt::Display;
use std::io::Write;

/// Writes a line to standard error. A `tracing` event would be lost, as most programs have no subscriber.
pub(crate) fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("pageloom: {message}\n").as_bytes());
}

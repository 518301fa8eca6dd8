//! What the backends share in opening a driver's library.

use std::error::Error as _;

use pageloom_hal::{Error, ErrorKind};

/// The error for a library that did not open. The system's reason is in the source of `error`.
pub(crate) fn not_found(what: &str, error: &libloading::Error) -> Error {
    let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    Error::new(ErrorKind::DriverMissing, format!("no {what} was found: {cause}"))
}

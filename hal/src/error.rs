//! The one error type of every Pageloom crate.

use std::fmt::Display;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The device, or the cap, has no room for more pages.
    OutOfMemory,
    /// The driver has no more addresses to reserve.
    OutOfAddressSpace,
    /// The call breaks the contract.
    InvalidArgument,
    /// The device or its driver cannot do this.
    Unsupported,
    /// The device can no longer be used from this process.
    DeviceLost,
    /// The driver is not installed, is too old or has no device.
    DriverMissing,
    /// A signal has ended a wait for another process. Nothing has changed, so the call can be repeated.
    Interrupted,
    /// Any other failure. [`Error::code`] has the driver's own code, if there is one.
    Other,
}

/// A failure: its kind, its cause in words and, if a driver failed, the call and its code.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    driver: Option<(&'static str, i64)>,
}

impl Error {
    /// An error that Pageloom or a backend found by itself.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), driver: None }))
    }

    /// An error of kind [`ErrorKind::InvalidArgument`].
    #[cold]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// The failure of the driver's function `call`, with the vendor's `code` and its `meaning`.
    #[cold]
    pub fn driver(kind: ErrorKind, call: &'static str, code: i64, meaning: impl Display) -> Self {
        // Vendors who number errors from a high base list them in hexadecimal.
        let number = if code > 0xffff { format!("{code:#x}") } else { code.to_string() };
        let message = format!("{call} failed with code {number}: {meaning}");
        Self(Box::new(Details { kind, message, driver: Some((call, code)) }))
    }

    /// Puts `context` in front of the message, and keeps the kind, the call and the code.
    #[must_use]
    pub fn context(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the driver's function that failed.
    pub fn call(&self) -> Option<&'static str> {
        self.0.driver.map(|(call, _)| call)
    }

    /// The code that the driver returned.
    pub fn code(&self) -> Option<i64> {
        self.0.driver.map(|(_, code)| code)
    }
}

/// A `Drop` cannot report, so it logs. A closed process leaks on purpose, and logs nothing.
pub(crate) fn log_drop(what: &str, result: Result<()>) {
    match result {
        Err(error) if error.kind() != ErrorKind::DeviceLost => {
            tracing::warn!(%error, "{what} was leaked");
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_keeps_the_drivers_call_and_code() {
        let error = Error::driver(ErrorKind::OutOfMemory, "create", 2, "no room").context("page 3");
        assert_eq!(error.to_string(), "page 3: create failed with code 2: no room");
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!((error.call(), error.code()), (Some("create"), Some(2)));
    }
}

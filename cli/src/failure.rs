//! Why a command did not finish, and the exit status that says so.

use std::fmt;

use pageloom::{Error, ErrorKind};

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// Out of memory, a failed check, or a driver's error.
    Failed(String),
    /// The arguments or the file are wrong, or name what this machine does not have.
    BadInput(String),
}

impl Failure {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Failed(_) => 1,
            Self::BadInput(_) => 2,
        }
    }

    pub fn context(self, context: impl fmt::Display) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(format!("{context}: {cause}")),
            Self::BadInput(cause) => Self::BadInput(format!("{context}: {cause}")),
        }
    }

    /// An error from before the work began, when what is refused is what the user asked for.
    pub fn in_setup(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::Unsupported | ErrorKind::DriverMissing => {
                Self::BadInput(error.to_string())
            }
            _ => error.into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Failed(cause) | Self::BadInput(cause)) = self;
        f.write_str(cause)
    }
}

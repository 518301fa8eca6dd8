//! The suite that holds a backend to the traits' contract.
//!
//! It is written once, against the traits, and needs about 100 MiB of the device's memory. Run it
//! on your own backend like this:
//!
//! ```
//! use pageloom_hal::conformance::{Conforming, Outcome, cases};
//!
//! fn check<B: Conforming>(device: &pageloom_hal::Device<B>) {
//!     for case in cases() {
//!         if let Outcome::Failed(why) = case.run(device) {
//!             panic!("{}: {why}", case.name());
//!         }
//!     }
//! }
//! ```

mod memory;
mod plain;
mod streams;

use std::fmt::Debug;
use std::panic::Location;

use crate::{CopyBackend, Device, Error, ErrorKind, PlainBackend, VirtualMemoryBackend};

/// A backend that the suite can run on: one with every trait.
pub trait Conforming: VirtualMemoryBackend + CopyBackend + PlainBackend + Clone {}

impl<B: VirtualMemoryBackend + CopyBackend + PlainBackend + Clone> Conforming for B {}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The backend kept the contract.
    Passed,
    /// It did not, in this way.
    Failed(String),
    /// The device lacks what the case needs, for this reason.
    Skipped(String),
}

/// One fact about a conforming backend.
#[derive(Debug)]
pub struct Case<B: Conforming> {
    name: &'static str,
    check: fn(&Device<B>) -> Checked,
}

impl<B: Conforming> Case<B> {
    /// The fact, as an identifier.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Checks the fact on `device`.
    pub fn run(&self, device: &Device<B>) -> Outcome {
        (self.check)(device).err().unwrap_or(Outcome::Passed)
    }
}

/// Every case of the suite.
pub fn cases<B: Conforming>() -> Vec<Case<B>> {
    let mut cases = memory::cases();
    cases.extend(streams::cases());
    cases.extend(plain::cases());
    cases
}

/// A case ends early, through `?`, when it fails or is skipped.
type Checked<T = ()> = Result<T, Outcome>;

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

macro_rules! list_cases {
    ($($check:ident),* $(,)?) => {
        pub(super) fn cases<B: Conforming>() -> Vec<super::Case<B>> {
            vec![$(super::Case { name: stringify!($check), check: $check::<B> }),*]
        }
    };
}
use list_cases;

#[track_caller]
fn same<T: PartialEq + Debug>(found: T, expected: T) -> Checked {
    if found == expected {
        return Ok(());
    }
    let mut found = format!("{found:?}, not {expected:?}");
    found.truncate(found.char_indices().nth(300).map_or(found.len(), |(at, _)| at));
    Err(Outcome::Failed(format!("{}: found {found}", Location::caller())))
}

#[track_caller]
fn refused<T>(result: crate::Result<T>, kind: ErrorKind) -> Checked {
    same(result.err().map(|error| error.kind()), Some(kind))
}

fn needs(present: bool, reason_if_not: &str) -> Checked {
    if present { Ok(()) } else { Err(Outcome::Skipped(reason_if_not.into())) }
}

/// `len` bytes that differ for each `seed`, and repeat at no power of two.
fn pattern(seed: u8, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at % 251) as u8).wrapping_add(seed)).collect()
}

//! The name of an export.

use std::fmt;
use std::str::FromStr;

use pageloom_hal::{Access, Error, Result};

/// Names an exported block, for as long as the exporter runs. Its text can be parsed again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(super) backend: String,
    /// Names the exporter's socket.
    pub(super) exporter: u128,
    /// Names the block there.
    pub(super) block: u64,
    /// Names this offer of it.
    pub(super) offer: u64,
    pub(super) access: Access,
}

const PREFIX: &str = "pageloom1";

impl Ticket {
    /// The most that an importer may ask for.
    pub fn access(&self) -> Access {
        self.access
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, exporter, block, offer, access } = self;
        let access = if *access == Access::ReadWrite { "rw" } else { "r" };
        write!(f, "{PREFIX}:{backend}:{exporter:032x}:{block}:{offer}:{access}")
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let fields: Vec<_> = text.trim().split(':').collect();
            let [PREFIX, backend, exporter, block, offer, access @ ("r" | "rw")] = fields[..]
            else {
                return None;
            };
            Some(Self {
                backend: backend.into(),
                exporter: u128::from_str_radix(exporter, 16).ok()?,
                block: block.parse().ok()?,
                offer: offer.parse().ok()?,
                access: if access == "rw" { Access::ReadWrite } else { Access::Read },
            })
        };
        parse().ok_or_else(|| Error::invalid(format!("{text:?} is not a ticket of Pageloom's")))
    }
}

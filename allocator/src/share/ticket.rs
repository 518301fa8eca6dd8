//! The name of an export.

use std::fmt;
use std::str::FromStr;

use pageloom_hal::{Access, Backend, Device, Error, Result};

use super::connection::Connection;
use super::message::Message;
use super::registry::{end_ticket, registry};

/// Names an exported block, for as long as the exporter runs. `to_string` and `parse` convert it to text and
/// back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(super) backend: String,
    /// Names the exporter's socket.
    pub(super) exporter: u128,
    /// The block's number in the exporter.
    pub(super) block: u64,
    /// The ticket's own number in the exporter.
    pub(super) number: u64,
    pub(super) access: Access,
    /// The UUID of the block's device. Not every driver has one.
    pub(super) device: Option<u128>,
    /// An in-place ticket is valid while anything keeps the block. Any other needs the exporter's record of
    /// it.
    pub(super) is_in_place: bool,
}

const WHOLE: &str = "pageloom1";
const IN_PLACE: &str = "pageloom2";

impl Ticket {
    pub(super) fn new<B: Backend>(
        device: &Device<B>,
        (exporter, block, number): (u128, u64, u64),
        access: Access,
    ) -> Self {
        let (backend, device) = (device.backend().name().into(), device.uuid());
        Self { backend, exporter, block, number, access, device, is_in_place: false }
    }

    /// The most that an importer may ask for.
    pub fn access(&self) -> Access {
        self.access
    }

    /// Declares that nobody will open this ticket, so that it stops keeping its block. Any process can call
    /// this, and the call does not wait. It has no effect if the ticket keeps no block, or its exporter has
    /// exited.
    pub fn withdraw(&self) {
        if registry().is_ok_and(|registry| registry.exporter == Some(self.exporter)) {
            end_ticket(self.number, |record| record.sent.is_some());
        } else if let Ok(connection) = Connection::to(self.exporter) {
            connection.post(Message::Opened { ticket: self.number });
        }
    }

    /// The index of the block's device in `backend`, which may differ from its index in the exporter. Returns
    /// `None` if the ticket names no device.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the backend lacks that device.
    pub fn device_index(&self, backend: &impl Backend) -> Result<Option<u32>> {
        let (theirs, ours) = (&self.backend, backend.name());
        if theirs != ours {
            let message =
                format!("the block is of the {theirs} backend, not of the {ours} backend");
            return Err(Error::invalid(message));
        }
        let Some(uuid) = self.device else { return Ok(None) };
        let is_it = |&index: &u32| backend.open(index).is_ok_and(|info| info.uuid == Some(uuid));
        (0..backend.device_count()).find(is_it).map(Some).ok_or_else(|| {
            Error::invalid(format!(
                "the block is on the {ours} device with UUID {uuid:032x}, which this process cannot see"
            ))
        })
    }

    pub(super) fn check_device<B: Backend>(&self, device: &Device<B>) -> Result<()> {
        let name = device.backend().name();
        if self.backend == name && self.device == device.uuid() {
            return Ok(());
        }
        let Some(index) = self.device_index(device.backend())? else { return Ok(()) };
        Err(Error::invalid(format!("the block is on {name} device {index}, not on {device}")))
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, exporter, block, number, access, device, is_in_place } = self;
        let prefix = if *is_in_place { IN_PLACE } else { WHOLE };
        let access = if *access == Access::ReadWrite { "rw" } else { "r" };
        write!(f, "{prefix}:{backend}:{exporter:032x}:{block}:{number}:{access}")?;
        device.map_or(Ok(()), |uuid| write!(f, ":{uuid:032x}"))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let fields: Vec<_> = text.trim().split(':').collect();
            let [
                prefix @ (WHOLE | IN_PLACE),
                backend,
                exporter,
                block,
                number,
                access @ ("r" | "rw"),
                ref rest @ ..,
            ] = fields[..]
            else {
                return None;
            };
            Some(Self {
                backend: backend.into(),
                exporter: u128::from_str_radix(exporter, 16).ok()?,
                block: block.parse().ok()?,
                number: number.parse().ok()?,
                access: if access == "rw" { Access::ReadWrite } else { Access::Read },
                device: match rest {
                    [] => None,
                    [uuid] if uuid.len() == 32 => Some(u128::from_str_radix(uuid, 16).ok()?),
                    _ => return None,
                },
                is_in_place: prefix == IN_PLACE,
            })
        };
        parse().ok_or_else(|| Error::invalid(format!("{text:?} is not a ticket of Pageloom's")))
    }
}

//! Memory that other processes of the same user can map.
//!
//! The exporter makes a [`Ticket`], a short text that can be sent by any means. [`export_in_place`] makes one
//! for any block. A [`ShareableResource`] makes one for a block that has its pages to itself. The importer
//! opens an [`Import`] with the ticket.
//!
//! A Unix socket carries the pages' descriptors, and tells the exporter when the importer has dropped the
//! block or has died. After the import, the importer needs nothing more from the exporter.
//!
//! An importer keeps the pages of a block that was exported in place mapped after the drop, so that its next import
//! costs no driver call. Such pages hold no block, and the exporter recalls them when it releases them.
//!
//! # Who keeps a block
//!
//! An exported block keeps its memory and its contents for as long as one of these holds it:
//!
//! | holder | until |
//! |---|---|
//! | its owner | the free |
//! | each ticket of [`send_in_place`] or [`ShareableResource::export_once`] | an import with that ticket has succeeded, or the ticket is [withdrawn](Ticket::withdraw) |
//! | each import | its last clone is dropped, or its process has ended |
//!
//! Nothing else takes a block from a holder: not a trim, a shortage of memory or another importer's exit. A
//! failed import leaves its ticket valid.
//!
//! ```
//! use pageloom::hal::Access;
//! use pageloom::resource::Resource;
//! use pageloom::share::{Import, ShareableResource};
//!
//! let device = pageloom::open_device(0)?;
//! let allocator = pageloom::Allocator::new(&device)?;
//! let shareable = ShareableResource::under(&allocator)?;
//! let mut block = Resource::new(shareable.clone()).allocate(100, &device.create_stream()?)?;
//! block.write(0, b"weft")?;
//! let ticket = shareable.export(block.address(), Access::ReadWrite)?.to_string();
//!
//! // In another process:
//! let import = Import::open(&allocator, &ticket.parse()?, Access::Read)?;
//! assert_eq!(import.read_to_vec(0..5)?, b"weft\0");
//! # Ok::<(), pageloom::Error>(())
//! ```

mod connection;
mod export;
mod import;
mod in_place;
mod kept;
mod lent;
mod message;
mod mirror;
mod registry;
mod server;
mod ticket;
mod wait;

pub use export::ShareableResource;
pub use import::Import;
pub use in_place::{export_in_place, send_in_place};
use pageloom_hal::{Access, Device, Error, ErrorKind, Result};
pub use ticket::Ticket;

use crate::base::AllocatorBackend;

/// Checks that `device` can share memory with `access`.
fn check_capabilities<B: AllocatorBackend>(device: &Device<B>, access: Access) -> Result<()> {
    let lacks = |what| {
        Err(Error::new(ErrorKind::Unsupported, format!("{device} lacks the capability {what}")))
    };
    match access {
        Access::None => Err(Error::invalid("sharing needs `Read` or `ReadWrite` access")),
        _ if !device.capabilities().export => lacks("`export`, to share memory between processes"),
        Access::Read if !device.capabilities().enforced_read_only => {
            lacks("`enforced_read_only`, to share memory for reading alone")
        }
        _ => device.process().check(),
    }
}

//! Memory that other processes of the same user can map.
//!
//! The exporter makes a [`Ticket`], which is a short text that can travel by any means: for any block
//! with [`export_in_place`], or for one that shares its pages with no other with a
//! [`ShareableResource`]. The importer opens an [`Import`] with it. Behind the ticket, a Unix socket
//! carries the pages' descriptors, and tells the exporter when the importer has let go or has died.
//! After the import, the importer needs nothing more from the exporter.
//!
//! # Who keeps a block
//!
//! An exported block keeps its memory and its bytes for as long as one of these has it:
//!
//! | keeper | until |
//! |---|---|
//! | its owner | the free |
//! | each ticket of [`send_in_place`] or [`ShareableResource::export_once`] | an import with that ticket has succeeded, or the ticket is [withdrawn](Ticket::withdraw) |
//! | each import | its last clone is dropped, or its process has ended |
//!
//! Nothing else ends a keeper: no trim, no shortage of memory and no other importer's end. An import
//! that fails leaves its ticket as it was.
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
mod message;
mod mirror;
mod offers;
mod patience;
mod server;
mod socket;
mod ticket;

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
        Access::None => Err(Error::invalid("memory is shared for `Read` or `ReadWrite`")),
        _ if !device.capabilities().export => lacks("`export`, to share memory between processes"),
        Access::Read if !device.capabilities().enforced_read_only => {
            lacks("`enforced_read_only`, to share memory for reading alone")
        }
        _ => device.process().check(),
    }
}

//! The importer's side.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Access, Address, CopyBackend, Error, MemoryKind, Result, Stream};

use super::connection::Connection;
use super::message::Message;
use super::mirror::Mirrored;
use super::{Ticket, check_capabilities};
use crate::api::{Allocator, address_within};
use crate::base::{AllocatorBackend, Mutex, PerProcess, lock};
use crate::engine::{Freed, Memory};
use crate::owners::{self, Owner};
use crate::resource::{MemoryResource, ResourceId};

/// Another process's block, mapped in this process. It counts against the exporter's cap, not this process's.
/// The peers of the importing allocator can reach it too.
///
/// Clones share one mapping, and so do all imports of a block with the same access and allocator. A page that
/// several imported blocks lie in is mapped once.
///
/// The last drop waits for the device's work, and gives the block back to the exporter.
pub struct Import<B: AllocatorBackend = AnyBackend>(Arc<Mapped<B>>);

struct Mapped<B: AllocatorBackend> {
    allocator: Allocator<B>,
    key: Key,
    address: Address,
    len: usize,
    /// `None` only during the drop.
    pages: Option<Mirrored<B>>,
}

/// The exporter, the block, the access, and the importing allocator.
type Key = (u128, u64, Access, ResourceId);

static MAPPED: PerProcess<Mutex<HashMap<Key, Weak<dyn Any + Send + Sync>>>> = PerProcess::new();

impl<B: AllocatorBackend> Import<B> {
    /// Maps the block that `ticket` names on the device of `allocator`, which must be the physical
    /// device that the block is on: see [`Ticket::device_index`].
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the block was freed, is asleep or is on
    /// another device, if the exporter has exited or is another user's, or if the ticket does not allow
    /// `access`. [`Unsupported`](crate::ErrorKind::Unsupported) names a capability that the device lacks.
    /// [`Interrupted`](crate::ErrorKind::Interrupted) if a signal has come and the exporter has not answered
    /// for a second. No error uses up the ticket.
    pub fn open(allocator: &Allocator<B>, ticket: &Ticket, access: Access) -> Result<Self> {
        Self::open_or_share(allocator, ticket, access)
            .map_err(|error| error.context("cannot import"))
    }

    fn open_or_share(allocator: &Allocator<B>, ticket: &Ticket, access: Access) -> Result<Self> {
        let device = allocator.device();
        check_capabilities(device, access)?;
        ticket.check_device(device)?;
        if access > ticket.access {
            return Err(Error::invalid("the block was exported for reading alone"));
        }
        let key = (ticket.exporter, ticket.block, access, allocator.id());
        let same = lock(MAPPED.get())?.get(&key).and_then(|found| found.upgrade()?.downcast().ok());
        let connection = Connection::to(ticket.exporter);
        let import = match same {
            Some(same) => Self(same),
            None => Self::map(allocator, key, ticket, &connection.clone()?)?,
        };
        if let Ok(connection) = connection {
            connection.post(Message::Opened { ticket: ticket.number });
        }
        Ok(import)
    }

    fn map(
        allocator: &Allocator<B>,
        key: Key,
        ticket: &Ticket,
        connection: &Arc<Connection>,
    ) -> Result<Self> {
        let (device, mut turn) = (allocator.device(), connection.turn()?);
        let (hold, place) =
            turn.hold(ticket.number, if ticket.is_in_place { ticket.block } else { 0 })?;
        let pages = Mirrored::new(allocator, (ticket.exporter, key.2), &mut turn, (hold, place))?;
        let mut mapped = lock(MAPPED.get())?;
        // Another thread may have imported the block while this one waited for its turn.
        if let Some(same) = mapped.get(&key).and_then(|found| found.upgrade()?.downcast().ok()) {
            return Ok(Self(same));
        }
        let (address, len, allocator) =
            (pages.address_of(place.offset), place.len, allocator.clone());
        let owner = Owner::of_pool(ResourceId::unique(), device, MemoryKind::Device);
        owners::add_block(owner.at(address.0 as usize, len));
        let made = Arc::new(Mapped { allocator, key, address, len, pages: Some(pages) });
        mapped.insert(key, Arc::downgrade(&made) as Weak<_>);
        Ok(Self(made))
    }

    /// Its first address in this process.
    pub fn address(&self) -> Address {
        self.0.address
    }

    /// The bytes that the exporter asked for.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether the block has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// What this process may do with it.
    pub fn access(&self) -> Access {
        self.0.key.2
    }
}

impl<B: AllocatorBackend + CopyBackend> Import<B> {
    /// Copies `bytes` to `offset`, and returns when the copy is done.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `bytes` do not fit, or the import is
    /// read-only.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if self.access() != Access::ReadWrite {
            return Err(Error::invalid("cannot write to a block that was imported read-only"));
        }
        let address =
            address_within(self.address(), self.len(), offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the range is within the block, which is mapped and writable while this lives.
        unsafe { self.copy_stream()?.write(address, bytes) }
    }

    /// Copies the offsets `range` to the host.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` does not fit.
    pub fn read_to_vec(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let address = address_within(self.address(), self.len(), range.clone())?;
        // SAFETY: the range is within the block, which is mapped while this lives.
        unsafe { self.copy_stream()?.read_to_vec(address, range.len()) }
    }

    fn copy_stream(&self) -> Result<Stream<B>> {
        self.0.pages.as_ref().expect("only the drop takes the pages").reservation().copy_stream()
    }
}

impl<B: AllocatorBackend> Drop for Mapped<B> {
    fn drop(&mut self) {
        let (allocator, device) = (&self.allocator, self.allocator.device());
        let Some(pages) = self.pages.take() else { return };
        if device.process().check().is_err() {
            return;
        }
        // A newer import of the block may have taken this one's place, at the same address.
        if let Ok(mut mapped) = lock(MAPPED.get())
            && mapped.get(&self.key).is_some_and(|found| std::ptr::addr_eq(found.as_ptr(), self))
        {
            owners::remove_block(self.address);
            mapped.remove(&self.key);
        }
        // Any stream may have used the block, so wait for the whole device. During a capture the pages stay
        // deferred, and a later trim unmaps them.
        let Ok(points) = allocator.engine().points_of_devices() else {
            return std::mem::forget(pages);
        };
        let (own, owner) = (allocator.own_memory(), ResourceId::unique());
        own.free(Freed { memory: Memory::Value(Box::new(pages)), owner, stream: None }, points);
        if let Err(error) = own.drain(|freed| freed.owner == owner) {
            tracing::warn!(%error, "an import was not unmapped");
        }
    }
}

impl<B: AllocatorBackend> Clone for Import<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for Import<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Import({} bytes at {}, {:?})", self.len(), self.address(), self.access())
    }
}

//! Blocks that have exportable memory to themselves.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{
    Access, Address, CopyBackend, Device, MemoryKind, PhysicalMemory, Result, Stream,
};

use super::message::Refusal;
use super::registry::{Claim, Export, Exported, Place, TicketRecord, end_ticket};
use super::{Ticket, check_capabilities, in_place, server};
use crate::api::Allocator;
use crate::base::{AllocatorBackend, Mutex, MutexGuard, lock, no_such_block};
use crate::resource::{MemoryResource, ResourceId, WholeResource};

/// A resource whose blocks can be exported. Clones share it.
///
/// Each block has physical memory of its own, which starts as zeros and never serves another block. After the
/// free, that memory counts against the allocator's cap until every importer has dropped it or died.
pub struct ShareableResource<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

struct Inner<B: AllocatorBackend> {
    allocator: Allocator<B>,
    whole: WholeResource<B>,
    live: Mutex<HashMap<Address, Live<B>>>,
}

/// A block, and the stream that it was allocated on.
type Live<B> = (Arc<Block<B>>, Stream<B>);

struct Block<B: AllocatorBackend> {
    number: u64,
    len: usize,
    /// Declared before `_owner`, so that this clone is gone when `_owner` releases the unused memory.
    memory: PhysicalMemory<B>,
    _owner: Owner<B>,
}

/// On drop, releases the freed blocks that no importer maps.
struct Owner<B: AllocatorBackend>(WholeResource<B>);

impl<B: AllocatorBackend + CopyBackend> ShareableResource<B> {
    /// A resource that counts against the cap of `allocator`, whose idle pages are released to make room.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks the capability `export`.
    pub fn under(allocator: &Allocator<B>) -> Result<Self> {
        check_capabilities(allocator.device(), Access::ReadWrite)?;
        let whole = WholeResource::with_export(allocator, true);
        whole.set_max_pending_bytes(0);
        Ok(Self(Arc::new(Inner { allocator: allocator.clone(), whole, live: Mutex::default() })))
    }

    /// Waits for the work on the block's stream, and makes a ticket for the block at `address`. Any number of
    /// importers can use the ticket until the block is freed. None of them gets more than `access`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if no block of this resource starts
    /// there, and [`Unsupported`](crate::ErrorKind::Unsupported) for a read-only ticket where the
    /// device cannot enforce that.
    pub fn export(&self, address: Address, access: Access) -> Result<Ticket> {
        self.make_ticket(address, access, false)
    }

    /// As [`export`](Self::export), but the ticket is for one importer, and stays valid after the free. It
    /// keeps the memory until it is opened or [withdrawn](Ticket::withdraw). That suits a block that is sent
    /// through a queue.
    pub fn export_once(&self, address: Address, access: Access) -> Result<Ticket> {
        self.make_ticket(address, access, true)
    }

    /// Makes a ticket with the lifetime that [`export_in_place`](super::export_in_place) gives, or that of
    /// [`send_in_place`](super::send_in_place) if `is_sent` is set. Not a stable interface.
    #[doc(hidden)]
    pub fn export_in_place(
        &self,
        address: Address,
        access: Access,
        is_sent: bool,
    ) -> Result<Ticket> {
        check_capabilities(self.device(), access)?;
        let block = self.live()?.get(&address).ok_or_else(|| no_such_block(address))?.0.clone();
        in_place::make_ticket(&self.0.allocator, block, access, is_sent)
    }

    fn make_ticket(&self, address: Address, access: Access, is_sent: bool) -> Result<Ticket> {
        check_capabilities(self.device(), access)?;
        let stream = self.live()?.get(&address).ok_or_else(|| no_such_block(address))?.1.clone();
        if stream.is_transient() {
            self.0.allocator.synchronize()?;
        } else {
            stream.synchronize()?;
        }
        // Register the ticket under the lock. Otherwise a free could come first, and never end the ticket.
        let live = self.live()?;
        let (block, _) = live.get(&address).ok_or_else(|| no_such_block(address))?;
        let number = if is_sent { ResourceId::unique().number() } else { block.number };
        let sent = if is_sent { Some(Arc::clone(block).claim_for_a_ticket()) } else { None };
        let record = TicketRecord { block: block.clone(), sent };
        let exporter = server::register(|registry| _ = registry.keeping.insert(number, record))?;
        Ok(Ticket::new(self.device(), (exporter, block.number, number), access))
    }

    fn live(&self) -> Result<MutexGuard<'_, HashMap<Address, Live<B>>>> {
        self.device().process().check()?;
        lock(&self.0.live)
    }

    /// Zeroes a new block's memory, and records the block as live.
    fn enter(&self, address: Address, len: usize, stream: &Stream<B>) -> Result<()> {
        let whole = &self.0.whole;
        let memory = whole.memory_of(address).ok_or_else(|| no_such_block(address))?;
        // Fill on a separate stream, to avoid waiting for the work that is queued on the block's stream.
        let side =
            whole.reservation_of(address).ok_or_else(|| no_such_block(address))?.copy_stream()?;
        // SAFETY: the block is mapped, nobody else has its address, and the fill is waited for.
        let queued = unsafe { side.fill(address, memory.size(), 0) };
        // Wait even after a failure, since the free that follows is ordered only on the block's own stream.
        side.synchronize().or_else(|_| self.device().synchronize()).and(queued)?;
        let number = ResourceId::unique().number();
        let block = Block { number, len, memory, _owner: Owner(whole.clone()) };
        self.live()?.insert(address, (Arc::new(block), stream.clone()));
        Ok(())
    }
}

// SAFETY: the blocks are those of a whole resource.
unsafe impl<B: AllocatorBackend + CopyBackend> MemoryResource<B> for ShareableResource<B> {
    fn id(&self) -> ResourceId {
        self.0.whole.id()
    }

    fn device(&self) -> &Device<B> {
        self.0.whole.device()
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        let address = self.0.whole.allocate_raw(len, alignment, stream)?;
        self.enter(address, len, stream).map(|()| address).inspect_err(|_| {
            // SAFETY: the block was allocated just above, and the first error is the one to report.
            let _ = unsafe { self.0.whole.deallocate_raw(address, len, alignment, stream) };
        })
    }

    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        let mut live = self.live()?;
        // SAFETY: the caller's promise.
        unsafe { self.0.whole.deallocate_raw(address, len, alignment, stream) }?;
        let freed = live.remove(&address);
        drop(live);
        if let Some((block, _)) = freed {
            end_ticket(block.number, |_| true);
        }
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        self.0.whole.drain()
    }
}

impl<B: AllocatorBackend> Exported for Block<B> {
    fn number(&self) -> u64 {
        self.number
    }

    /// The segment's number is odd, so that it never equals the address of an allocator's segment.
    fn place(&self) -> Result<Place> {
        let (segment, segment_size) = (self.number << 1 | 1, self.memory.size());
        Ok(Place { segment, segment_size, offset: 0, len: self.len })
    }

    fn claim_for_a_ticket(self: Arc<Self>) -> Claim {
        Box::new(())
    }

    fn claim_for_an_import(self: Arc<Self>) -> Result<Claim, Refusal> {
        Ok(Box::new(()))
    }

    fn page(&self, _offset: usize) -> Result<(Range<usize>, Export)> {
        let memory = self.memory.clone();
        Ok((0..memory.size(), Box::new(move || memory.export())))
    }
}

impl<B: AllocatorBackend> Drop for Owner<B> {
    fn drop(&mut self) {
        if let Err(error) = self.0.release_complete()
            && self.0.device().process().check().is_ok()
        {
            tracing::warn!(%error, "a shared block was leaked");
        }
    }
}

impl<B: AllocatorBackend> Clone for ShareableResource<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for ShareableResource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ShareableResource({:?} on {})", self.0.whole.id(), self.0.whole.device())
    }
}

//! Exports of an allocator's ordinary blocks, where they lie.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Weak};

use pageloom_hal::{Access, Address, Error, ErrorKind, Result};

use super::message::Refusal;
use super::registry::{Claim, Export, Exported, Place, TicketRecord};
use super::{Ticket, check_capabilities, server};
use crate::api::Allocator;
use crate::base::{AllocatorBackend, ResourceId, no_such_block};
use crate::engine::{Engine, Imported, Lease, Sent};
use crate::owners;

/// Makes a ticket for the live block at `address`. The block keeps its address and is not copied. It must
/// belong to `allocator`, to one of its tags or fixed pools, or to a pool over one of those.
///
/// Any number of importers can use the ticket, while the block is live or an importer maps it. After the
/// free, the block is not reused until every importer has dropped it or died.
///
/// **An importer maps whole pages, so through a pointer it can reach the block's neighbours too.** A
/// [`ShareableResource`](super::ShareableResource) rules that out. The export waits for no work, so order the
/// importers after the work that is queued on the block.
///
/// ```
/// use pageloom::hal::Access;
/// use pageloom::share::{Import, export_in_place};
///
/// let device = pageloom::open_device(0)?;
/// let allocator = pageloom::Allocator::builder(&device).exportable(true).build()?;
/// let mut block = allocator.allocate(100, &device.create_stream()?)?;
/// block.write(0, b"weft")?;
/// let ticket = export_in_place(&allocator, block.address(), Access::Read)?;
///
/// // In another process:
/// assert_eq!(Import::open(&allocator, &ticket, Access::Read)?.read_to_vec(0..4)?, b"weft");
/// # Ok::<(), pageloom::Error>(())
/// ```
///
/// # Errors
///
/// [`ErrorKind::InvalidArgument`] if no block starts there. [`ErrorKind::Unsupported`] if the block is not in
/// this allocator's [exportable](crate::AllocatorBuilder::exportable) device pages, or if `access` is
/// read-only and the device cannot enforce that.
pub fn export_in_place<B: AllocatorBackend>(
    allocator: &Allocator<B>,
    address: Address,
    access: Access,
) -> Result<Ticket> {
    make_ticket(allocator, lease(allocator, address, access)?, access, false)
}

/// As [`export_in_place`], but the ticket also keeps the block until it is first opened, or is
/// [withdrawn](Ticket::withdraw). That suits a block that is sent through a queue, and freed at once.
///
/// Until then, a sleep of the block's tag saves the block, even where it drops the tag's contents.
pub fn send_in_place<B: AllocatorBackend>(
    allocator: &Allocator<B>,
    address: Address,
    access: Access,
) -> Result<Ticket> {
    make_ticket(allocator, lease(allocator, address, access)?, access, true)
}

pub(super) fn make_ticket<B: AllocatorBackend>(
    allocator: &Allocator<B>,
    block: Arc<dyn Exported>,
    access: Access,
    is_sent: bool,
) -> Result<Ticket> {
    allocator.engine().flush_importers.get_or_init(|| server::flush);
    let number = ResourceId::unique().number();
    let sent = if is_sent { Some(Arc::clone(&block).claim_for_a_ticket()) } else { None };
    let exporter = server::register(|registry| {
        registry.add_in_place(&block);
        if is_sent {
            registry.keeping.insert(number, TicketRecord { block: Arc::clone(&block), sent });
        }
    })?;
    let ticket = Ticket::new(allocator.device(), (exporter, block.number(), number), access);
    Ok(Ticket { is_in_place: true, ..ticket })
}

fn lease<B: AllocatorBackend>(
    allocator: &Allocator<B>,
    address: Address,
    access: Access,
) -> Result<Arc<Lease<B>>> {
    check_capabilities(allocator.device(), access)?;
    let (start, engine) = (address.0 as usize, allocator.engine());
    let found = owners::locate(start)
        .filter(|found| found.owner.base == address)
        .ok_or_else(|| no_such_block(address))?;
    let refusal = |why| {
        Error::new(
            ErrorKind::Unsupported,
            format!("cannot export the block at {address} in place: {why}"),
        )
    };
    let pool = found
        .holder
        .and_then(|holder| (holder as Arc<dyn Any + Send + Sync>).downcast::<Engine<B>>().ok());
    let is_in_our_pages = engine.upstream.is_none() && engine.segment_around(start).is_ok();
    let (Some(pool), true) = (pool, is_in_our_pages) else {
        return Err(refusal("it has memory of its own, or is another process's"));
    };
    if !engine.ledger.exportable {
        return Err(refusal("its pages need the setting exportable=true"));
    }
    let lease = Lease::of(&pool, start, engine).ok_or_else(|| no_such_block(address))?;
    if lease.is_on_host()? {
        return Err(refusal(
            "it is on host pages: bring it home, move its tag to the device, or send a copy",
        ));
    }
    Ok(lease)
}

impl<B: AllocatorBackend> Exported for Lease<B> {
    fn number(&self) -> u64 {
        self.number
    }

    fn place(&self) -> Result<Place> {
        let segment = self.paged.segment_around(self.address)?;
        let (offset, segment_size) = (self.address - segment.start, segment.len());
        Ok(Place { segment: segment.start as u64, segment_size, offset, len: self.len })
    }

    fn claim_for_a_ticket(self: Arc<Self>) -> Claim {
        Box::new(Sent::new(self))
    }

    fn claim_for_an_import(self: Arc<Self>) -> Result<Claim, Refusal> {
        let claim = Imported::new(Arc::clone(&self)).ok_or(Refusal::Asleep)?;
        match self.is_on_host() {
            Ok(false) => Ok(Box::new(claim)),
            _ => Err(Refusal::OnHost),
        }
    }

    fn page(&self, offset: usize) -> Result<(Range<usize>, Export)> {
        let Place { segment, offset: first, len, .. } = self.place()?;
        if !(first..first + len.max(1)).contains(&offset) {
            return Err(Error::invalid("an importer has asked for a page outside its block"));
        }
        let (address, memory) = self.paged.page_around(segment as usize + offset)?;
        let start = address - segment as usize;
        Ok((start..start + memory.size(), Box::new(move || memory.export())))
    }

    fn reusable_pages(&self) -> Result<Vec<(Range<usize>, Weak<()>)>> {
        let (segment, mut pages, mut address) =
            (self.place()?.segment as usize, Vec::new(), self.address);
        while address < self.address + self.len.max(1) {
            let (start, memory) = self.paged.page_around(address)?;
            address = start + memory.size();
            pages.push((start - segment..address - segment, memory.lifetime()));
        }
        Ok(pages)
    }
}

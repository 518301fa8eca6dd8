//! One mapping for each block, at an address of its own or of the caller's.

mod alias;
mod place;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError};

use pageloom_backends::AnyBackend;
use pageloom_hal::{
    Address, Device, Error, MemoryKind, PhysicalMemory, Reservation, Result, Stream,
};

use super::{MemoryResource, ResourceId};
use crate::api::Allocator;
use crate::api::Users;
use crate::base::{
    AllocatorBackend, Mutex, MutexGuard, Request, check_other_stream, lock, no_such_block,
};
use crate::engine::{Freed, Memory, OwnMapping};
use crate::owners::{self, Owner};
use crate::stream::is_being_dropped;

/// Gives each block physical memory of its own, in one mapping. Clones share it.
///
/// It suits runtimes whose recorded command buffers need stable addresses, and network libraries
/// that see only one mapping. Sizes are rounded up to the device's granularity.
///
/// ```text
///  allocate --> live --deallocate--> deferred --streams have finished--> released
///                ^                      |
///                +--a request reuses it-+     no driver call
/// ```
///
/// An alias has the same three states. The deferred bytes have a [limit](Self::set_max_pending_bytes).
pub struct WholeResource<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

struct Inner<B: AllocatorBackend> {
    id: ResourceId,
    /// Provides the cap, the statistics and the queue of deferred frees.
    allocator: Allocator<B>,
    /// If set, other processes may have mapped a block's memory, so no later block reuses that memory.
    exportable: bool,
    max_pending_bytes: AtomicUsize,
    table: Mutex<Table<B>>,
}

struct Table<B: AllocatorBackend> {
    records: BTreeMap<Address, Record<B>>,
    /// The address of each live alias, and that of its block.
    aliases: BTreeMap<Address, Address>,
}

/// All the state of one live block.
struct Record<B: AllocatorBackend> {
    len: usize,
    home: OwnMapping<B>,
    aliases: Vec<OwnMapping<B>>,
    users: Users<B>,
    /// The block's owner has dropped it, and only its aliases keep it live.
    is_freed: bool,
}

impl<B: AllocatorBackend> WholeResource<B> {
    /// A resource that counts against the cap of `allocator`, whose idle pages are released to make room.
    pub fn under(allocator: &Allocator<B>) -> Self {
        Self::with_export(allocator, false)
    }

    pub(crate) fn with_export(allocator: &Allocator<B>, exportable: bool) -> Self {
        Self(Arc::new(Inner {
            id: ResourceId::unique(),
            allocator: allocator.clone(),
            exportable,
            max_pending_bytes: AtomicUsize::new(allocator.device().total_bytes() / 16),
            table: Mutex::new(Table { records: BTreeMap::new(), aliases: BTreeMap::new() }),
        }))
    }

    /// Limits the deferred bytes. Above the limit, a free releases the blocks that no work uses. An
    /// allocation does so too, and then waits for the oldest blocks until the limit is met. The default is
    /// 1/16 of the device.
    pub fn set_max_pending_bytes(&self, bytes: usize) {
        self.0.max_pending_bytes.store(bytes, Ordering::Relaxed);
    }

    /// The deferred bytes: those of blocks that were freed, and not yet released.
    pub fn pending_bytes(&self) -> usize {
        self.0.allocator.own_memory().deferred_bytes(|freed| freed.owner == self.0.id)
    }

    /// The physical memory behind any address in a live block or alias. While the caller keeps the result,
    /// the memory counts against the cap and no other block gets it.
    pub fn memory_of(&self, address: Address) -> Option<PhysicalMemory<B>> {
        let table = &mut *self.table().ok()?;
        let start = table.placement(address)?.mapping.address();
        let home = &mut table.records.get_mut(table.aliases.get(&start).unwrap_or(&start))?.home;
        home.is_exposed = true;
        Some(home.mapping.memory().clone())
    }

    /// The reservation around any address in a live block or alias.
    pub fn reservation_of(&self, address: Address) -> Option<Reservation<B>> {
        Some(self.table().ok()?.placement(address)?.reservation.clone())
    }

    fn table(&self) -> Result<MutexGuard<'_, Table<B>>> {
        self.device().process().check()?;
        lock(&self.0.table)
    }

    fn add_record(&self, home: OwnMapping<B>, len: usize, stream: &Stream<B>) -> Result<Address> {
        let address = home.mapping.address();
        let users = Users::new(stream);
        let record = Record { len, home, aliases: Vec::new(), users, is_freed: false };
        self.table()?.records.insert(address, record);
        self.add_to_index(address, len);
        Ok(address)
    }

    fn add_to_index(&self, address: Address, len: usize) {
        let owner = Owner::of_pool(self.0.id, self.device(), self.kind());
        owners::add_block(owner.at(address.0 as usize, len));
    }

    /// Defers `block`, if it was freed and has no alias left.
    fn end_if_unreachable(&self, table: &mut Table<B>, block: Address) {
        if let Entry::Occupied(found) = table.records.entry(block)
            && found.get().is_freed
            && found.get().aliases.is_empty()
        {
            owners::remove_block(block);
            let Record { home, users, .. } = found.remove();
            users.free(vec![Memory::Whole(home)], self.0.id, &self.0.allocator);
        }
    }

    /// Releases the freed blocks that no work uses and no caller holds.
    pub(crate) fn release_complete(&self) -> Result<bool> {
        self.0.allocator.own_memory().release_complete(|freed| freed.owner == self.0.id)
    }

    fn defers_too_much(&self) -> bool {
        self.pending_bytes() > self.0.max_pending_bytes.load(Ordering::Relaxed)
    }
}

impl<B: AllocatorBackend> Table<B> {
    fn placement(&self, address: Address) -> Option<&OwnMapping<B>> {
        let aliased =
            self.aliases.range(..=address).next_back().map(|(_, home)| &self.records[home]);
        let home = self.records.range(..=address).next_back().map(|(_, record)| &record.home);
        let mut candidates =
            home.into_iter().chain(aliased.into_iter().flat_map(|record| &record.aliases));
        candidates.find(|placement| placement.range().contains(&address))
    }
}

// SAFETY: each block has memory and a mapping of its own. Both are kept until the block's streams have
// finished with them, or are reused by a request on the only stream that used them.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for WholeResource<B> {
    fn id(&self) -> ResourceId {
        self.0.id
    }

    fn device(&self) -> &Device<B> {
        self.0.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        let home = self.place_anywhere(Request::new(len, alignment, true)?, stream)?;
        self.add_record(home, len, stream)
    }

    /// This also refuses a block that has a live alias. If the free comes from a dropped
    /// [`Allocation`](crate::Allocation), it succeeds, and the block ends with its last alias.
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        _len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        check_other_stream(self.device(), stream)?;
        let mut table = self.table()?;
        let record = table.records.get_mut(&address).ok_or_else(|| no_such_block(address))?;
        if let Some(alias) = record.aliases.first()
            && !is_being_dropped(address)
        {
            let alias = alias.mapping.address();
            let message =
                format!("cannot free the block at {address}: it has a live alias at {alias}");
            return Err(Error::invalid(message));
        }
        record.users.add(stream);
        record.is_freed = true;
        self.end_if_unreachable(&mut table, address);
        drop(table);
        if self.defers_too_much()
            && let Err(error) = self.release_complete()
        {
            // This free has happened, and must not be reported as refused.
            tracing::warn!(%error, "a freed block was leaked");
        }
        Ok(())
    }

    /// Unmaps every freed block and removed alias, also from a caller's reservation. This fails if it would
    /// have to wait during a capture.
    fn drain(&self) -> Result<()> {
        self.0.allocator.own_memory().asked().drain_for("drain", |freed| freed.owner == self.0.id)
    }
}

impl<B: AllocatorBackend> Inner<B> {
    /// Defers a freed block and its aliases until all queued work has finished, as their streams may be gone.
    fn end_with_aliases(&self, Record { home, aliases, .. }: Record<B>) {
        // This fails only in a forked child and during exit, where everything is leaked.
        let Ok(points) = self.allocator.engine().points_of_devices() else {
            return std::mem::forget((home, aliases));
        };
        for each in aliases.iter().chain([&home]) {
            owners::remove_block(each.mapping.address());
        }
        for memory in aliases.into_iter().map(Memory::Alias).chain([Memory::Whole(home)]) {
            let freed = Freed { memory, owner: self.id, stream: None };
            self.allocator.own_memory().free(freed, points.clone());
        }
    }
}

impl<B: AllocatorBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        let table = self.table.get_mut().unwrap_or_else(PoisonError::into_inner);
        let records = std::mem::take(&mut table.records).into_values();
        let (freed, raw): (Vec<_>, Vec<_>) = records.partition(|record| record.is_freed);
        for record in freed {
            self.end_with_aliases(record);
        }
        if !raw.is_empty() {
            tracing::warn!("a resource was dropped before its raw blocks, which are leaked");
            std::mem::forget(raw);
        }
        // Blocks that cannot be released yet stay in the allocator's queue.
        let _ = self.allocator.own_memory().drain(|freed| freed.owner == self.id);
    }
}

impl<B: AllocatorBackend> Clone for WholeResource<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for WholeResource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WholeResource({:?} on {})", self.id(), self.device())
    }
}

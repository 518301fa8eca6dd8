//! Which block an address belongs to, among all pools of the process.
//!
//! The table lists whole segments and chunks, each with the allocator that knows the blocks in it. So a
//! request changes the table only when it needs a new segment or chunk.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, LazyLock, PoisonError, RwLock, RwLockWriteGuard, Weak};

use pageloom_backends::BackendKind;
use pageloom_hal::{Address, Backend, BackendId, Device, MemoryKind};
use rangemap::RangeMap;

use crate::base::{PerProcess, ResourceId};
use crate::copies;

/// A live block, and where it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Owner {
    /// The [id](crate::resource::MemoryResource::id) of the allocator or pool that has it.
    pub pool: ResourceId,
    /// The backend of its device.
    pub backend: BackendId,
    /// The device's number in that backend.
    pub device: u32,
    /// Who can use it.
    pub kind: MemoryKind,
    /// Its first address.
    pub base: Address,
    /// The bytes that were asked for.
    pub len: usize,
}

impl Owner {
    /// What all blocks of a pool have in common.
    pub(crate) fn of_pool<B: Backend>(
        pool: ResourceId,
        device: &Device<B>,
        kind: MemoryKind,
    ) -> Self {
        let (backend, device) = (device.backend().id(), device.index());
        Self { pool, backend, device, kind, base: Address(0), len: 0 }
    }

    pub(crate) fn at(self, base: usize, len: usize) -> Self {
        Self { base: Address(base as u64), len, ..self }
    }

    /// The block's addresses. An empty block has one address.
    fn range(&self) -> Range<usize> {
        self.base.0 as usize..self.base.0 as usize + self.len.max(1)
    }
}

/// The live block that contains `address`, in any pool of this process. The lookup takes time logarithmic in
/// the number of blocks.
///
/// For a pool over an upstream, this is the pool's block. Between the pool's blocks it is the upstream's
/// block, which is live. An adaptor does not count as a pool. The blocks of another copy of this crate, such as
/// `libpageloom.so`, are found if that copy has a shared allocator on their device.
///
/// ```
/// let device = pageloom::open_device(0)?;
/// let block = pageloom::Allocator::new(&device)?.allocate(1000, &device.create_stream()?)?;
/// let owner = pageloom::owner_of(block.address() + 999).unwrap();
/// assert_eq!((owner.base, owner.len), (block.address(), 1000));
/// assert_ne!(pageloom::owner_of(block.address() + 1000), Some(owner));
/// # Ok::<(), pageloom::Error>(())
/// ```
pub fn owner_of(address: Address) -> Option<Owner> {
    locate(address.0 as usize).map(|found| found.owner).or_else(|| in_another_copy(address))
}

fn in_another_copy(address: Address) -> Option<Owner> {
    /// This copy knows none of the others' pools, so one id stands for all of them.
    static POOL: LazyLock<ResourceId> = LazyLock::new(ResourceId::unique);
    let mut block = [0; 2];
    // SAFETY: a member's function takes that member's allocator.
    let member = copies::members()
        .find(|it| unsafe { (it.find_block)(it.allocator, address.0, &mut block) })?;
    let backend = member.device.backend_name().parse::<BackendKind>().ok()?.load().ok()?.id();
    let (base, len) = (Address(block[0]), block[1] as usize);
    Some(Owner { pool: *POOL, backend, device: member.index, kind: MemoryKind::Device, base, len })
}

/// An allocator that owns ranges of addresses, and knows the blocks in them.
pub(crate) trait Holder: Any + Send + Sync {
    fn block_around(&self, address: usize) -> Option<Owner>;

    /// Sets whether the block that starts at `address` can be freed by its address. Says whether
    /// that changed anything.
    fn set_raw(&self, address: usize, raw: bool) -> bool;
}

#[derive(Clone)]
enum Entry {
    Range(Weak<dyn Holder>),
    Block(Owner),
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Range(ours), Self::Range(theirs)) if ours.ptr_eq(theirs))
    }
}

/// A pool's ranges are one layer deeper than those of its upstream.
type Layers = Vec<RangeMap<usize, Entry>>;

static LAYERS: PerProcess<RwLock<Layers>> = PerProcess::new();

fn write(depth: usize) -> RwLockWriteGuard<'static, Layers> {
    let mut layers = LAYERS.get().write().unwrap_or_else(PoisonError::into_inner);
    let count = layers.len().max(depth + 1);
    layers.resize_with(count, RangeMap::new);
    layers
}

/// Calls `ask` on each entry that covers `address`, deepest layer first, until one call returns `Some`. `ask`
/// gets a range's holder as `Ok` and a single block as `Err`, and runs with no lock held.
#[inline]
fn search<T>(
    address: usize,
    mut ask: impl FnMut(usize, Result<Arc<dyn Holder>, Owner>) -> Option<T>,
) -> Option<T> {
    let mut above = usize::MAX;
    loop {
        let layers = LAYERS.get().read().unwrap_or_else(PoisonError::into_inner);
        let (depth, holder) =
            layers.iter().enumerate().take(above).rev().find_map(|(depth, layer)| {
                match layer.get(&address)? {
                    Entry::Range(holder) => Some((depth, Ok(holder.upgrade()?))),
                    Entry::Block(owner) => Some((depth, Err(*owner))),
                }
            })?;
        drop(layers);
        if let Some(found) = ask(depth, holder) {
            return Some(found);
        }
        above = depth;
    }
}

pub(crate) struct Located {
    pub owner: Owner,
    /// Its layer. A pool's blocks are one layer deeper than its chunks.
    pub depth: usize,
    /// `None` for a block that has memory of its own.
    pub holder: Option<Arc<dyn Holder>>,
}

/// The innermost block around `address`.
pub(crate) fn locate(address: usize) -> Option<Located> {
    search(address, |depth, holder| {
        let owner =
            holder.as_ref().map_or_else(|&owner| Some(owner), |h| h.block_around(address))?;
        owner.range().contains(&address).then_some(Located { owner, depth, holder: holder.ok() })
    })
}

/// The innermost holder of `address` that is a `T` and is `wanted`.
pub(crate) fn holder<T: Holder>(address: usize, wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    search(address, |_, holder| {
        let any: Arc<dyn Any + Send + Sync> = holder.ok()?;
        any.downcast().ok().filter(|found| wanted(found))
    })
}

pub(crate) fn add_range(depth: usize, range: Range<usize>, holder: Weak<dyn Holder>) {
    write(depth)[depth].insert(range, Entry::Range(holder));
}

/// Adds a block that has memory of its own.
pub(crate) fn add_block(owner: Owner) {
    write(0)[0].insert(owner.range(), Entry::Block(owner));
}

/// Call this, or `remove_block`, before releasing the addresses, since another pool may get them at once.
pub(crate) fn remove_range(depth: usize, range: Range<usize>) {
    write(depth)[depth].remove(range);
}

pub(crate) fn remove_block(base: Address) {
    let layer = &mut write(0)[0];
    if let Some((range, Entry::Block(_))) = layer.get_key_value(&(base.0 as usize)) {
        layer.remove(range.clone());
    }
}

/// Drops the ranges of holders that are gone.
pub(crate) fn sweep() {
    for layer in write(0).iter_mut() {
        let is_gone =
            |entry: &Entry| matches!(entry, Entry::Range(gone) if gone.strong_count() == 0);
        let gone = layer.iter().filter(|(_, entry)| is_gone(entry)).map(|(range, _)| range.clone());
        for range in gone.collect::<Vec<_>>() {
            layer.remove(range);
        }
    }
}

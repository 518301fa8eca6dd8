//! Which block an address belongs to, among all pools of the process.
//!
//! The index has ranges of pages, and changes only when pages change hands. The lane that has a
//! range knows the blocks in it, so a hit does not come here.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard, Weak};

use pageloom_hal::{Address, Backend, BackendId, Device, MemoryKind};

use crate::base::per_process::PerProcess;
use crate::resource::ResourceId;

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

    /// A block of no bytes has its one address.
    fn range(&self) -> Range<usize> {
        self.base.0 as usize..self.base.0 as usize + self.len.max(1)
    }
}

/// The live block that `address` lies in, in any pool of this process, or `None`. Where one pool
/// draws on another, the answer is the inner block; between those it is the upstream's block,
/// which is live. An adaptor is no pool. It takes time logarithmic in the number of blocks.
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
    locate(address.0 as usize).map(|(_, owner)| owner)
}

/// What has pages, and knows the blocks in them.
pub(crate) trait Blocks: Any + Send + Sync {
    fn around(&self, address: usize) -> Option<Owner>;
}

#[derive(Clone)]
enum Holder {
    /// It may no longer have the range, and then finds no block there.
    Pages(Weak<dyn Blocks>),
    Block(Owner),
}

/// The end and the holder of each range, by its start. A pool's ranges are one layer deeper than
/// those of its upstream.
type Layer = BTreeMap<usize, (usize, Holder)>;

static LAYERS: PerProcess<RwLock<Vec<Layer>>> = PerProcess::new();

fn write() -> RwLockWriteGuard<'static, Vec<Layer>> {
    LAYERS.get().write().unwrap_or_else(PoisonError::into_inner)
}

/// Asks each holder of `address`, the deepest first. It holds no lock meanwhile.
#[inline]
fn search<T>(
    address: usize,
    mut ask: impl FnMut(usize, Result<Arc<dyn Blocks>, Owner>) -> Option<T>,
) -> Option<T> {
    let mut above = usize::MAX;
    loop {
        let layers = LAYERS.get().read().unwrap_or_else(PoisonError::into_inner);
        let (depth, holder) =
            layers.iter().enumerate().take(above).rev().find_map(|(depth, layer)| {
                match layer.range(..=address).next_back().filter(|(_, (end, _))| address < *end)? {
                    (_, (_, Holder::Pages(pages))) => Some((depth, Ok(pages.upgrade()?))),
                    (_, (_, Holder::Block(owner))) => Some((depth, Err(*owner))),
                }
            })?;
        drop(layers);
        if let Some(found) = ask(depth, holder) {
            return Some(found);
        }
        above = depth;
    }
}

/// The block around `address`, and its layer.
pub(crate) fn locate(address: usize) -> Option<(usize, Owner)> {
    search(address, |depth, holder| {
        let owner = holder.map_or_else(Some, |pages| pages.around(address))?;
        owner.range().contains(&address).then_some((depth, owner))
    })
}

/// The holder of the pages at `address` that is a `T` and is `wanted`.
pub(crate) fn holder<T: Blocks>(address: usize, wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    search(address, |_, holder| {
        let any: Arc<dyn Any + Send + Sync> = holder.ok()?;
        any.downcast().ok().filter(|found| wanted(found))
    })
}

pub(crate) fn assign_pages(depth: usize, range: Range<usize>, holder: Weak<dyn Blocks>) {
    assign(depth, range, Holder::Pages(holder));
}

/// Enters a block that the driver gave as it is.
pub(crate) fn add_block(owner: Owner) {
    assign(0, owner.range(), Holder::Block(owner));
}

/// Call it before the addresses go back to the driver, and so perhaps to someone else.
pub(crate) fn remove_block(base: Address) {
    write().first_mut().map(|layer| layer.remove(&(base.0 as usize)));
}

/// Drops the ranges of holders that are gone.
pub(crate) fn sweep() {
    let alive =
        |holder: &Holder| !matches!(holder, Holder::Pages(gone) if gone.strong_count() == 0);
    write().iter_mut().for_each(|layer| layer.retain(|_, (_, holder)| alive(holder)));
}

fn assign(depth: usize, Range { mut start, mut end }: Range<usize>, holder: Holder) {
    let mut layers = write();
    if layers.len() <= depth {
        layers.resize_with(depth + 1, Layer::new);
    }
    let layer = &mut layers[depth];
    let is_same = |other: &Holder| match (other, &holder) {
        (Holder::Pages(a), Holder::Pages(b)) => a.ptr_eq(b),
        _ => false,
    };
    // From the top down: neighbours with this holder are joined, and others keep what sticks out.
    let mut below = end + 1;
    while let Some((&from, (to, other))) = layer.range(..below).next_back()
        && *to >= start
    {
        let (to, other) = (*to, other.clone());
        below = from;
        if is_same(&other) {
            layer.remove(&from);
            (start, end) = (start.min(from), end.max(to));
        } else if from < end && to > start {
            layer.remove(&from);
            layer.extend((to > end).then(|| (end, (to, other.clone()))));
            layer.extend((from < start).then_some((from, (start, other))));
        }
    }
    layer.insert(start, (end, holder));
}

//! What every source of memory has in common.

use std::sync::atomic::{AtomicU64, Ordering};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Device, Error, MemoryKind, Result, Stream};

use super::AllocatorBackend;

/// Identifies a resource. Resources with the same id can free each other's blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ResourceId(u64);

impl ResourceId {
    /// An id that no other resource in this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The id as a number, which is never zero.
    #[inline]
    pub fn number(self) -> u64 {
        self.0
    }
}

/// A source of memory in stream order. Wrap one in a [`Resource`](crate::resource::Resource) to get blocks that
/// free themselves.
///
/// # Safety
///
/// A block from `allocate_raw` has the length and alignment that were asked for, starts at a
/// multiple of 512, and shares no byte with another live block. Work that is queued on its stream
/// after the call and before `deallocate_raw` can read and write it, while the resource lives.
/// `id`, `device` and `kind` never change.
pub unsafe trait MemoryResource<B: AllocatorBackend = AnyBackend>:
    Send + Sync + 'static
{
    /// Its identity, which its clones share.
    fn id(&self) -> ResourceId;

    /// The device whose streams it allocates on.
    fn device(&self) -> &Device<B>;

    /// Who can use its blocks.
    fn kind(&self) -> MemoryKind;

    /// Allocates `len` bytes for work that is queued on `stream` from now on. A block of no bytes
    /// has an address of its own too.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room.
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `alignment` is not a power of two
    /// up to 1 GiB, or the stream is another device's. No block has changed then.
    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address>;

    /// Frees a block, and does not wait. The block is not reused before the work that is already queued on
    /// `stream`, and on the stream that the block was allocated on.
    ///
    /// # Errors
    ///
    /// Pageloom's resources return [`InvalidArgument`](crate::ErrorKind::InvalidArgument), and change
    /// nothing, if none of their live blocks starts at `address`.
    ///
    /// # Safety
    ///
    /// The block came from `allocate_raw` of a resource with this id, with this `len` and
    /// `alignment`, and is the caller's to free. No work on it is queued afterwards.
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()>;

    /// Waits until earlier frees have taken effect, and releases the memory that is then unused.
    fn drain(&self) -> Result<()>;
}

/// Identifies a pool: a set of an allocator's blocks that shares no page with the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolId {
    pub id: ResourceId,
    pub kind: PoolKind,
    /// The tag that the pool sleeps with. The blocks of such a pool lie in no alias.
    pub tag: Option<ResourceId>,
    /// Selects the pool's spilled blocks. They have separate arenas, so that no hit gets a host page.
    pub spills: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum PoolKind {
    #[default]
    Ordinary,
    /// The pool's pages stay where they are, idle or not, until it is closed.
    Fixed,
    /// Like an ordinary pool, but closed when its tag is dropped.
    Tag,
}

/// The pool's number with two flag bits, and the stream's id.
pub(crate) type ArenaKey = (u64, u64);

impl PoolId {
    pub(crate) fn new(kind: PoolKind) -> Self {
        let id = ResourceId::unique();
        Self { id, kind, tag: (kind == PoolKind::Tag).then_some(id), spills: false }
    }

    #[inline]
    pub(crate) fn is_fixed(self) -> bool {
        self.kind == PoolKind::Fixed
    }

    /// The key of the pool's arena for `stream`. A live block normally proves that its stream is alive. A
    /// transient handle breaks that rule, so it gets a separate arena.
    #[inline]
    pub(crate) fn arena_key<B: AllocatorBackend>(self, stream: &Stream<B>) -> ArenaKey {
        let variant = u64::from(self.spills) << 1 | u64::from(stream.is_transient());
        (self.id.number() << 2 | variant, stream.id())
    }
}

/// Checks that a block of `device` can be used on `stream`.
pub(crate) fn check_other_stream<B: AllocatorBackend>(
    device: &Device<B>,
    stream: &Stream<B>,
) -> Result<()> {
    let theirs = stream.device();
    if device.shares_backend_with(theirs) {
        return Ok(());
    }
    Err(Error::invalid(format!("a block of {device} cannot be used by another backend's {theirs}")))
}

/// Adds `stream` to the `others` that use a block, unless it is the block's `own` or is listed already.
pub(crate) fn add_other<B: AllocatorBackend>(
    others: &mut Vec<Stream<B>>,
    own: &Stream<B>,
    stream: &Stream<B>,
) {
    if stream != own && !others.contains(stream) {
        others.push(stream.clone());
    }
}

#[cold]
pub(crate) fn no_such_block(address: Address) -> Error {
    Error::invalid(format!(
        "no live block of this pool starts at {address}: it was freed before, or is another pool's"
    ))
}

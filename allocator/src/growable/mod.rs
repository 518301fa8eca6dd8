//! A buffer that grows and shrinks in place.

mod copies;
mod fork;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Address, Bytes, Device, Error, MemoryKind, Result, Stream};

use crate::api::Allocator;
use crate::api::Users;
use crate::base::ResourceId;
use crate::base::{AllocatorBackend, check_other_stream};
use crate::engine::{Freed, Memory, OwnMapping};
use crate::owners::{self, Owner};
use crate::segment::ExpandableSegment;

/// By default a full buffer has about `PAGE_COUNT` pages, each of at most `LARGEST_PAGE` bytes.
const PAGE_COUNT: usize = 512;
const LARGEST_PAGE: usize = 64 << 20;

/// The pages that a fork has shared, by offset. Each buffer that maps a page holds a clone of the page's
/// `Arc`, so a buffer can tell whether it is the last user.
type SharedPages = BTreeMap<usize, Arc<()>>;

/// A buffer that reserves its largest size, and has pages only where it is used. Its address never
/// changes, and growth copies nothing. A [fork](Self::fork) shares its pages. Ranges are offsets in bytes.
///
/// The pages come from an allocator, and count against its cap. They are freed in the order of the buffer's
/// stream, also at the drop, so work that is already queued there may go on using them.
///
/// ```
/// let device = pageloom::open_device(0)?;
/// let (allocator, stream) = (pageloom::Allocator::new(&device)?, device.create_stream()?);
/// let mut buffer = pageloom::GrowableBuffer::new(&allocator, 1 << 30, &stream)?;
/// buffer.resize(100)?;
/// buffer.write(0, b"warp")?;
///
/// buffer.resize(50 << 20)?;
/// assert_eq!(buffer.read_to_vec(0..4)?, b"warp");
/// assert_eq!(allocator.stats().held_bytes, 50 << 20);
/// # Ok::<(), pageloom::Error>(())
/// ```
pub struct GrowableBuffer<B: AllocatorBackend = AnyBackend> {
    id: ResourceId,
    allocator: Allocator<B>,
    segment: ExpandableSegment<B>,
    users: Users<B>,
    shared: SharedPages,
    capacity: usize,
    len: usize,
}

impl<B: AllocatorBackend> GrowableBuffer<B> {
    /// An empty buffer that can grow to `capacity` bytes, for work on `stream`. The page size is about 1/512
    /// of the capacity, from 2 to 64 MiB.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no virtual memory, and
    /// [`OutOfAddressSpace`](crate::ErrorKind::OutOfAddressSpace) if the driver refuses that size.
    pub fn new(allocator: &Allocator<B>, capacity: usize, stream: &Stream<B>) -> Result<Self> {
        let page_bytes = 1 << (capacity / PAGE_COUNT).clamp(2 << 20, LARGEST_PAGE).ilog2();
        let unit = allocator.device().granularity().recommended;
        Self::with_page_bytes(allocator, capacity, unit.max(page_bytes), stream)
    }

    /// As [`new`](Self::new), with a page size that is a multiple of the device's granularity. Large pages
    /// need fewer driver calls, and small pages waste less.
    pub fn with_page_bytes(
        allocator: &Allocator<B>,
        capacity: usize,
        page_bytes: usize,
        stream: &Stream<B>,
    ) -> Result<Self> {
        allocator.check_stream(stream)?;
        let device = allocator.device();
        let builder = ExpandableSegment::builder(device).pages_from(allocator);
        let segment = builder.page_bytes(page_bytes).capacity_bytes(capacity.max(1)).build()?;
        let segment = segment.with_peers(&allocator.engine().peers);
        let (id, users) = (ResourceId::unique(), Users::new(stream));
        let owner = Owner::of_pool(id, device, MemoryKind::Device);
        owners::add_block(owner.at(segment.address().0 as usize, capacity));
        let (allocator, shared) = (allocator.clone(), SharedPages::new());
        Ok(Self { id, allocator, segment, users, shared, capacity, len: 0 })
    }

    /// The address of offset 0.
    pub fn address(&self) -> Address {
        self.segment.address()
    }

    /// The stream that it was made for.
    pub fn stream(&self) -> &Stream<B> {
        self.users.own()
    }

    /// The most that it can grow to.
    pub fn capacity_bytes(&self) -> usize {
        self.capacity
    }

    /// The length that it was last [resized](Self::resize) to.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether that length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of its pages.
    pub fn page_bytes(&self) -> usize {
        self.segment.page_bytes()
    }

    /// The bytes of all pages that are committed.
    pub fn committed_bytes(&self) -> usize {
        self.segment.mapped_bytes()
    }

    /// The committed bytes that a [fork](Self::fork) has shared. They must not be written.
    pub fn shared_bytes(&self) -> usize {
        self.shared.len() * self.page_bytes()
    }

    /// Sets the length. Growing commits the bytes from the old length up to `len`. Otherwise every page
    /// beyond `len` is given back, including those that [`commit`](Self::commit) has mapped there.
    ///
    /// # Errors
    ///
    /// As for [`commit`](Self::commit). [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the buffer
    /// would end inside a shared page, since it could not grow from there. [Fork](Self::fork) the buffer at
    /// that length instead.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            self.commit(self.len..len)?;
        } else {
            let page = len / self.page_bytes() * self.page_bytes();
            if page < len && self.shared.contains_key(&page) {
                return Err(Error::invalid(format!(
                    "cannot shrink to {len} bytes, inside the shared page at offset {page}: \
                     fork the buffer at that length instead"
                )));
            }
            self.decommit(len..self.capacity)?;
        }
        self.len = len;
        Ok(())
    }

    /// Maps every page that `range` touches. Pages that were committed already keep their contents. The
    /// contents of the other pages are unspecified.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` exceeds the capacity, and
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room. Nothing has changed after an
    /// error.
    ///
    /// The call must wait for a decommitted page in `range` that was shared, or that another stream may still
    /// use. That wait fails with `InvalidArgument` during a capture, or where waits are
    /// [forbidden](crate::AllocatorBuilder::waits).
    pub fn commit(&mut self, range: Range<usize>) -> Result<()> {
        self.check(&range)?;
        let reused = self.reuse_deferred(&range)?;
        self.segment.map(range).map(drop).inspect_err(|_| self.give_back(reused))
    }

    /// Gives back every page that lies wholly within `range`. Work that is already queued may still use them.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` exceeds the capacity.
    pub fn decommit(&mut self, range: Range<usize>) -> Result<()> {
        self.check(&range)?;
        // The last page may reach beyond the capacity.
        let end = if range.end == self.capacity { usize::MAX } else { range.end };
        self.give_back(self.segment.pages_within(range.start..end));
        Ok(())
    }

    /// Records that the buffer is also used on `stream`, so that freed pages wait for that stream too.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the stream is another backend's.
    pub fn record_stream(&mut self, stream: &Stream<B>) -> Result<()> {
        check_other_stream(self.device(), stream).map(|()| self.users.add(stream))
    }

    fn device(&self) -> &Device<B> {
        self.allocator.device()
    }

    fn check(&self, range: &Range<usize>) -> Result<()> {
        if range.start > range.end || range.end > self.capacity {
            let capacity = Bytes(self.capacity);
            let message = format!("bytes {range:?} are not within a capacity of {capacity}");
            return Err(Error::invalid(message));
        }
        self.device().process().check()
    }

    /// Takes back the deferred pages in `range`, which are still mapped, and returns their offsets. A page
    /// that was shared, or that another stream may use, is waited for and unmapped instead.
    fn reuse_deferred(&mut self, range: &Range<usize>) -> Result<Vec<Range<usize>>> {
        let (id, own_memory) = (self.id, self.allocator.own_memory());
        let (start, end) = (self.address() + range.start, self.address() + range.end);
        let is_needed = |freed: &Freed<B>| {
            let overlaps =
                |page: &OwnMapping<B>| page.range().start < end && start < page.range().end;
            freed.owner == id && start < end && freed.mapping().is_some_and(overlaps)
        };
        let must_go = |freed: &Freed<B>| freed.stream.is_none() || freed.is_shared();
        own_memory.drain_for("commit", |freed| is_needed(freed) && must_go(freed))?;
        let pages = own_memory.reuse_all(|freed| is_needed(freed) && !freed.is_shared())?;
        let bytes = pages.iter().map(|page| page.mapping.size()).sum();
        let reused = pages.into_iter().map(|page| self.segment.put_back(page.mapping)).collect();
        self.allocator.own_memory().count_live(bytes).map(|()| reused)
    }

    fn give_back(&mut self, pages: Vec<Range<usize>>) {
        let reservation = self.segment.reservation().clone();
        let pages = pages.into_iter().filter_map(|page| {
            let mut own =
                OwnMapping::new(self.segment.take_out(page.start)?, reservation.clone(), false);
            let user = self.shared.remove(&page.start);
            own.is_shared = user.is_some();
            // A shared page counts as live until its last user gives it back.
            let is_last = user.is_none_or(|user| Arc::into_inner(user).is_some());
            Some(if is_last { Memory::Page(own) } else { Memory::Alias(own) })
        });
        self.users.free(pages.collect(), self.id, &self.allocator);
    }
}

impl<B: AllocatorBackend> Drop for GrowableBuffer<B> {
    fn drop(&mut self) {
        if self.device().process().check().is_ok() {
            owners::remove_block(self.address());
            self.give_back(self.segment.pages().collect());
        }
    }
}

impl<B: AllocatorBackend> fmt::Debug for GrowableBuffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (committed, capacity) = (Bytes(self.committed_bytes()), Bytes(self.capacity));
        write!(f, "GrowableBuffer({committed} of {capacity} at {})", self.address())
    }
}

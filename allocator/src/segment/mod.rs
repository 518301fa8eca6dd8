//! A range of addresses whose parts are mapped and unmapped at will.

mod builder;
mod source;
mod table;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{
    Address, Bytes, CopyBackend, Device, Error, Mapping, PeerGroup, Reservation, Result,
    VirtualMemoryBackend,
};

pub use builder::SegmentBuilder;
pub(crate) use builder::default_capacity;
pub(crate) use source::PageSource;

/// A reserved range of addresses, in which pages can be mapped and unmapped. Ranges are offsets in bytes.
///
/// ```text
/// page       0     1     2     3     4     5
///         [#####|#####|     |#####|     |     ]    runs: pages 0..2 and 3..4
/// map              |-------|                       rounds outward: adds page 2
/// unmap         |--------------|                   rounds inward: removes pages 1 and 2
/// ```
///
/// Neither an unmap nor the drop waits for queued work, so let the work on those pages finish first.
///
/// ```
/// use pageloom::ExpandableSegment;
///
/// let mut segment = ExpandableSegment::new(&pageloom::open_device(0)?)?;
/// let (address, page) = (segment.address(), segment.page_bytes());
/// segment.map(0..100)?;
/// segment.write(0, b"warp")?;
///
/// assert_eq!(segment.map(0..2 * page + 1)?, 0..3 * page); // it grows in place
/// assert_eq!((segment.address(), segment.read_to_vec(0..4)?), (address, b"warp".to_vec()));
/// assert_eq!(segment.unmap(1..3 * page)?, [page..3 * page]);
/// # Ok::<(), pageloom::Error>(())
/// ```
pub struct ExpandableSegment<B: VirtualMemoryBackend = AnyBackend> {
    /// The mapped pages, by offset. An unmapped offset takes no room here.
    table: BTreeMap<usize, Mapping<B>>,
    /// The mappings that the driver has refused to unmap. `retry_stuck` tries them again.
    stuck: Vec<Mapping<B>>,
    reservation: Reservation<B>,
    capacity: usize,
    page_bytes: usize,
    peers: PeerGroup<B>,
    source: Arc<dyn PageSource<B>>,
}

impl<B: VirtualMemoryBackend> ExpandableSegment<B> {
    /// A segment with the default settings.
    pub fn new(device: &Device<B>) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts from the default settings.
    pub fn builder(device: &Device<B>) -> SegmentBuilder<B> {
        SegmentBuilder::new(device)
    }

    fn over(
        reservation: Reservation<B>,
        capacity: usize,
        page_bytes: usize,
        source: Arc<dyn PageSource<B>>,
    ) -> Self {
        Self {
            table: BTreeMap::new(),
            stuck: Vec::new(),
            peers: PeerGroup::new(reservation.device()),
            reservation,
            capacity,
            page_bytes,
            source,
        }
    }

    /// The device that its pages are on.
    pub fn device(&self) -> &Device<B> {
        self.reservation.device()
    }

    /// The address of offset 0. It never changes.
    pub fn address(&self) -> Address {
        self.reservation.address()
    }

    /// The size of its address range.
    pub fn capacity_bytes(&self) -> usize {
        self.capacity
    }

    /// The size of its pages.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The bytes of all mapped pages.
    pub fn mapped_bytes(&self) -> usize {
        self.table.values().map(Mapping::size).sum()
    }

    /// The runs of mapped offsets, in order.
    pub fn mapped_runs(&self) -> Vec<Range<usize>> {
        runs(self.pages())
    }

    /// Maps every page that `range` touches, for reading and writing, and returns their offsets.
    /// Pages that are mapped already keep their contents.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is not within the capacity, or the
    /// driver's error. After any error the segment is unchanged.
    pub fn map(&mut self, range: Range<usize>) -> Result<Range<usize>> {
        self.check_range(&range)?;
        if range.is_empty() {
            return Ok(range);
        }
        let page = self.page_bytes;
        let rounded = range.start / page * page..range.end.next_multiple_of(page);
        let missing =
            rounded.clone().step_by(page).filter(|offset| !self.table.contains_key(offset));
        // Stop counting at one page more than the device can hold, since the map must fail then.
        let most = (self.device().total_bytes() / page).saturating_sub(self.table.len()) + 1;
        let missing: Vec<_> = missing.take(most).map(|offset| offset..offset + page).collect();
        if missing.len() == most {
            let (size, total) = (Bytes(rounded.len()), Bytes(self.device().total_bytes()));
            let (device, mapped) = (self.device(), Bytes(self.mapped_bytes()));
            let message = format!("cannot map {size} beside {mapped}: {device} has {total} in all");
            return Err(Error::new(pageloom_hal::ErrorKind::OutOfMemory, message));
        }
        if !missing.is_empty() {
            self.source.check_room(missing.len() * page)?;
        }
        self.fill(&missing)?;
        Ok(rounded)
    }

    /// Unmaps every page that lies wholly within `range`, and returns the runs that it unmapped.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `range` is not within the
    /// capacity. After a driver's error, [`mapped_runs`](Self::mapped_runs) tells what is left.
    pub fn unmap(&mut self, range: Range<usize>) -> Result<Vec<Range<usize>>> {
        self.check_range(&range)?;
        let inside = self.pages_within(range);
        for page in &inside {
            self.vacate(page.start)?;
        }
        Ok(runs(inside))
    }

    fn check_range(&self, range: &Range<usize>) -> Result<()> {
        if range.start > range.end || range.end > self.capacity {
            return Err(Error::invalid(format!(
                "bytes {range:?} are not within a segment of {}",
                Bytes(self.capacity)
            )));
        }
        Ok(())
    }
}

impl<B: VirtualMemoryBackend + CopyBackend> ExpandableSegment<B> {
    /// Copies `bytes` to `offset`, and returns when the copy is done.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the whole range is mapped.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address_of(offset..offset.saturating_add(bytes.len()))?;
        // SAFETY: the range is mapped, and `self` stays borrowed until the copy is done.
        unsafe { self.reservation.copy_stream()?.write(address, bytes) }
    }

    /// Copies the offsets `range` to the host.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the whole range is mapped.
    pub fn read_to_vec(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let address = self.address_of(range.clone())?;
        // SAFETY: the range is mapped, and `self` stays borrowed until the copy is done.
        unsafe { self.reservation.copy_stream()?.read_to_vec(address, range.len()) }
    }
}

impl<B: VirtualMemoryBackend> ExpandableSegment<B> {
    pub(crate) fn address_of(&self, range: Range<usize>) -> Result<Address> {
        self.check_range(&range)?;
        let mut offset = range.start;
        while offset < range.end {
            let page = offset / self.page_bytes * self.page_bytes;
            if !self.table.contains_key(&page) {
                return Err(Error::invalid(format!(
                    "cannot copy bytes {range:?}: offset {offset} is not mapped"
                )));
            }
            offset = page + self.page_bytes;
        }
        Ok(self.address() + range.start)
    }
}

/// Joins ordered ranges that touch.
pub(crate) fn runs(pages: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for page in pages {
        match runs.last_mut() {
            Some(run) if run.end == page.start => run.end = page.end,
            _ => runs.push(page),
        }
    }
    runs
}

impl<B: VirtualMemoryBackend> Drop for ExpandableSegment<B> {
    fn drop(&mut self) {
        for mapping in
            std::mem::take(&mut self.table).into_values().chain(std::mem::take(&mut self.stuck))
        {
            let page = mapping.memory().clone();
            if let Err(error) = mapping.unmap().and_then(|()| self.source.give_back(page))
                && self.device().process().check().is_ok()
            {
                tracing::warn!(%error, "a page of a segment was leaked");
            }
        }
    }
}

impl<B: VirtualMemoryBackend> fmt::Debug for ExpandableSegment<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mapped, capacity) = (Bytes(self.mapped_bytes()), Bytes(self.capacity));
        write!(f, "ExpandableSegment({mapped} of {capacity} at {})", self.address())
    }
}

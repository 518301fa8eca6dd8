//! An exporter's pages in this process, each mapped once.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use pageloom_hal::{Access, Address, Mapping, PhysicalMemory, Reservation, Result};

use super::connection::{Hold, Turn};
use super::kept::KeptPages;
use super::message::Stamps;
use super::registry::Place;
use crate::api::Allocator;
use crate::base::{AllocatorBackend, MemoryResource, Mutex, PerProcess, ResourceId, lock};

/// A reservation of the same size as one of the exporter's segments. Each page is mapped at the offset that
/// it has in that segment, so two blocks that share a page are both contiguous.
///
/// ```text
/// exporter   [ page | page | page | page | ... ]
/// blocks        [ a ][    b     ]
/// mirror     [  2   |  1   |  1   |            ]    how many imports use each page
/// ```
struct Mirror<B: AllocatorBackend> {
    segment: u64,
    pages: Mutex<Pages<B>>,
    reservation: Reservation<B>,
}

struct Pages<B: AllocatorBackend> {
    /// By offset.
    mapped: BTreeMap<usize, Page<B>>,
    /// The mappings that the driver has refused to unmap.
    stuck: Vec<Mapping<B>>,
}

struct Page<B: AllocatorBackend> {
    mapping: Mapping<B>,
    /// How many imports use it. Their holds keep the exporter from moving the page.
    user_count: usize,
    /// When it was last known to be the exporter's page at this offset.
    stamp: u64,
}

/// The exporter, the segment's number and size, the access, and the allocator whose peers get access.
type Key = (u128, u64, usize, Access, ResourceId);

/// The pages of one block in a mirror. All work on them must have finished before this is dropped.
pub(super) struct Mirrored<B: AllocatorBackend> {
    mirror: Arc<Mirror<B>>,
    /// The offsets of the pages that count this block as a user.
    offsets: Vec<usize>,
    /// Dropped last, since the exporter may move the pages once the hold has ended.
    hold: Hold,
}

impl<B: AllocatorBackend> Mirror<B> {
    fn of(key: Key, allocator: &Allocator<B>) -> Result<Arc<Self>> {
        static ALL: PerProcess<Mutex<HashMap<Key, Weak<dyn Any + Send + Sync>>>> =
            PerProcess::new();
        let mut all = lock(ALL.get())?;
        if let Some(found) = all.get(&key).and_then(|found| found.upgrade()?.downcast().ok()) {
            return Ok(found);
        }
        if all.len() == all.capacity() {
            all.retain(|_, mirror| mirror.strong_count() > 0);
            // Leave room for the map to double before the next sweep, so that sweeps take amortised constant
            // time.
            let count = all.len();
            all.reserve(count);
        }
        let pages = Mutex::new(Pages { mapped: BTreeMap::new(), stuck: Vec::new() });
        let made = Arc::new(Self {
            segment: key.1,
            pages,
            reservation: Reservation::new(allocator.device(), key.2)?,
        });
        all.insert(key, Arc::downgrade(&made) as Weak<_>);
        Ok(made)
    }
}

impl<B: AllocatorBackend> Pages<B> {
    /// Counts one more user of the page around `offset`, if it is mapped and up to date, and returns its offsets.
    fn use_again(
        &mut self,
        offset: usize,
        Stamps { last_change, now }: Stamps,
    ) -> Option<Range<usize>> {
        let (&start, page) = self.mapped.range_mut(..=offset).next_back()?;
        let offsets = start..start + page.mapping.size();
        if !offsets.contains(&offset) || (page.user_count == 0 && page.stamp < last_change) {
            return None;
        }
        (page.user_count, page.stamp) = (page.user_count + 1, page.stamp.max(now));
        Some(offsets)
    }

    fn unmap_unused(&mut self, offsets: Range<usize>) {
        let overlapping = self
            .mapped
            .range(..offsets.end)
            .rev()
            .take_while(|(start, page)| *start + page.mapping.size() > offsets.start);
        let unused: Vec<_> =
            overlapping.filter(|(_, page)| page.user_count == 0).map(|(&start, _)| start).collect();
        for start in unused {
            if let Some(page) = self.mapped.remove(&start) {
                self.unmap(page.mapping);
            }
        }
    }

    fn retry_stuck(&mut self) {
        for mapping in std::mem::take(&mut self.stuck) {
            self.unmap(mapping);
        }
    }

    fn unmap(&mut self, mapping: Mapping<B>) {
        if let Err((mapping, _)) = mapping.try_unmap() {
            self.stuck.push(mapping);
        }
    }
}

impl<B: AllocatorBackend> KeptPages for Mirror<B> {
    fn segment(&self) -> u64 {
        self.segment
    }

    fn unmap_unused(&self, offsets: Range<usize>) -> bool {
        let Ok(mut pages) = lock(&self.pages) else { return false };
        pages.unmap_unused(offsets);
        !pages.mapped.is_empty()
    }
}

impl<B: AllocatorBackend> Mirrored<B> {
    /// Maps the pages of the block at `place` that are not mapped yet.
    pub(super) fn new(
        allocator: &Allocator<B>,
        (exporter, access): (u128, Access),
        turn: &mut Turn,
        (hold, place): (Hold, Place),
    ) -> Result<Self> {
        let key = (exporter, place.segment, place.segment_size, access, allocator.id());
        let mirror = Mirror::of(key, allocator)?;
        let stamps = hold.stamps.unwrap_or(Stamps { last_change: u64::MAX, now: 0 });
        let mut made = Self { mirror: Arc::clone(&mirror), offsets: Vec::new(), hold };
        lock(&mirror.pages)?.retry_stuck();
        let (mut offset, end) = (place.offset, place.offset + place.len.max(1));
        // A free takes the mirror's lock, so the lock is not held across a wait for the exporter. No page is
        // mapped twice even so, since only the thread that has the turn adds pages.
        while offset < end {
            let mapped = lock(&mirror.pages)?.use_again(offset, stamps);
            let page = match mapped {
                Some(page) => page,
                None => {
                    let (page, descriptor) = turn.fetch(&made.hold, offset)?;
                    if page.end < end && !lock(&mirror.pages)?.mapped.contains_key(&page.end) {
                        turn.ask_ahead(&made.hold, page.end);
                    }
                    lock(&mirror.pages)?.unmap_unused(page.clone());
                    // SAFETY: Pageloom has exported the page, in a process of the same user, on this kind of
                    // backend and on this device. If the ticket names no device, the driver refuses a device
                    // that cannot reach the page.
                    let memory = unsafe {
                        PhysicalMemory::import(allocator.device(), descriptor.as_fd(), page.len())
                    }?;
                    let mut mapping = mirror.reservation.map(page.start, &memory, access)?;
                    mapping.join(&allocator.engine().peers)?;
                    lock(&mirror.pages)?
                        .mapped
                        .insert(page.start, Page { mapping, user_count: 1, stamp: stamps.now });
                    page
                }
            };
            made.offsets.push(page.start);
            offset = page.end;
        }
        Ok(made)
    }

    pub(super) fn address_of(&self, offset: usize) -> Address {
        self.reservation().address() + offset
    }

    pub(super) fn reservation(&self) -> &Reservation<B> {
        &self.mirror.reservation
    }
}

impl<B: AllocatorBackend> Drop for Mirrored<B> {
    fn drop(&mut self) {
        let device = self.reservation().device();
        let Ok(mut pages) = device.process().check().and_then(|()| lock(&self.mirror.pages)) else {
            return;
        };
        for offset in &self.offsets {
            if let Some(page) = pages.mapped.get_mut(offset) {
                page.user_count -= 1;
            }
        }
        drop(pages);
        // A recall must not wait for this process's work.
        let can_keep = self.hold.stamps.is_some() && !device.capabilities().unmap_waits;
        if !(can_keep && self.hold.kept().keep(self.mirror.clone()))
            && let (Some(&first), Some(&last)) = (self.offsets.first(), self.offsets.last())
        {
            self.mirror.unmap_unused(first..last + 1);
        }
    }
}

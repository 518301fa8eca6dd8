//! The count of physical memory, against the cap.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use pageloom_hal::{
    Bytes, Device, Error, ErrorKind, MemoryOptions, PhysicalMemory, Result, VirtualMemoryBackend,
};

use crate::base::sync::{Mutex, lock};
use crate::lane::peak::Tally;
use crate::segment::PageSource;

/// Every kind of pool counts its memory here. An allocator's is charged under the pool's lock, and
/// may be refunded without it.
pub(crate) struct Ledger<B: VirtualMemoryBackend> {
    pub device: Device<B>,
    pub tally: Tally,
    pub headroom_bytes: usize,
    cap_bytes: AtomicUsize,
    held_bytes: AtomicUsize,
    peak_held_bytes: AtomicUsize,
    page_count: AtomicUsize,
    /// The part of the held bytes that is live outside the lanes: in segments, plain allocations
    /// and whole mappings.
    lent_bytes: AtomicUsize,
    /// Memory that was given back, and that an alias, a caller or a stuck mapping still holds.
    held_elsewhere: Mutex<Vec<PhysicalMemory<B>>>,
    created_count: AtomicU64,
    created_bytes: AtomicU64,
}

impl<B: VirtualMemoryBackend> Ledger<B> {
    pub(crate) fn new(device: &Device<B>, cap_bytes: usize, headroom_bytes: usize) -> Self {
        let [cap_bytes, held_bytes, peak_held_bytes, page_count, lent_bytes] =
            [cap_bytes, 0, 0, 0, 0].map(AtomicUsize::new);
        let (device, created_count, created_bytes) = (device.clone(), 0.into(), 0.into());
        Self {
            device,
            tally: Tally::default(),
            held_elsewhere: Mutex::default(),
            headroom_bytes,
            cap_bytes,
            held_bytes,
            peak_held_bytes,
            page_count,
            lent_bytes,
            created_count,
            created_bytes,
        }
    }

    pub(crate) fn cap_bytes(&self) -> usize {
        self.cap_bytes.load(Relaxed)
    }

    pub(crate) fn set_cap_bytes(&self, bytes: usize) {
        self.cap_bytes.store(bytes, Relaxed);
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    pub(crate) fn peak_held_bytes(&self) -> usize {
        self.peak_held_bytes.load(Relaxed)
    }

    pub(crate) fn page_count(&self) -> usize {
        self.page_count.load(Relaxed)
    }

    #[inline]
    pub(crate) fn lent_bytes(&self) -> usize {
        self.lent_bytes.load(Relaxed)
    }

    /// How much more the cap and the headroom allow.
    pub(crate) fn room(&self) -> usize {
        let held = self.held_bytes();
        let under_cap = self.cap_bytes().saturating_sub(held);
        if self.headroom_bytes == 0 {
            return under_cap;
        }
        let not_held = self.device.total_bytes().saturating_sub(held);
        let free = self.device.free_bytes().ok().flatten().unwrap_or(not_held);
        under_cap.min(free.saturating_sub(self.headroom_bytes))
    }

    pub(crate) fn reset_peak(&self) {
        self.peak_held_bytes.store(self.held_bytes(), Relaxed);
    }

    /// How often memory was obtained, and how many bytes in all.
    pub(crate) fn created(&self) -> (u64, u64) {
        (self.created_count.load(Relaxed), self.created_bytes.load(Relaxed))
    }

    /// Notes that `size` bytes, which were charged, have been obtained.
    pub(crate) fn note_created(&self, size: usize) {
        self.created_count.fetch_add(1, Relaxed);
        self.created_bytes.fetch_add(size as u64, Relaxed);
        self.peak_held_bytes.fetch_max(self.held_bytes(), Relaxed);
    }

    pub(crate) fn charge(&self, size: usize) -> Result<()> {
        let cap = self.cap_bytes();
        let within = |held: usize| held.checked_add(size).filter(|&held| held <= cap);
        self.held_bytes.fetch_update(Relaxed, Relaxed, within).map(drop).map_err(|_| {
            let message = format!("{} more would pass the cap of {}", Bytes(size), Bytes(cap));
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    pub(crate) fn refund(&self, size: usize) {
        self.held_bytes.fetch_sub(size, Relaxed);
    }

    /// Charges `size` for what `create` makes, if it does.
    pub(crate) fn charged<T>(&self, size: usize, create: impl FnOnce() -> Result<T>) -> Result<T> {
        self.charge(size)?;
        create().inspect(|_| self.note_created(size)).inspect_err(|_| self.refund(size))
    }

    pub(crate) fn create(&self, size: usize, options: MemoryOptions) -> Result<PhysicalMemory<B>> {
        let page =
            self.charged(size, || PhysicalMemory::with_options(&self.device, size, options))?;
        self.page_count.fetch_add(1, Relaxed);
        Ok(page)
    }

    /// Releases what nothing else holds any more, and says whether there was any.
    pub(crate) fn release_held_elsewhere(&self) -> Result<bool> {
        let free: Vec<_> =
            lock(&self.held_elsewhere)?.extract_if(.., |each| each.is_last_clone()).collect();
        let any = !free.is_empty();
        free.into_iter()
            .map(|memory| self.give_back(memory))
            .fold(Ok(()), Result::and)
            .map(|()| any)
    }

    pub(crate) fn begin_loan(&self, size: usize) {
        self.lent_bytes.fetch_add(size, Relaxed);
    }

    pub(crate) fn end_loan(&self, size: usize) {
        self.lent_bytes.fetch_sub(size, Relaxed);
    }
}

impl<B: VirtualMemoryBackend> PageSource<B> for Ledger<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        self.create(size, MemoryOptions::default())
    }

    /// A page that the driver does not release still counts as held, since it is.
    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        self.device.process().check()?;
        if !page.is_last_clone() {
            return lock(&self.held_elsewhere).map(|mut all| all.push(page));
        }
        let size = page.size();
        page.release()?;
        self.refund(size);
        self.page_count.fetch_sub(1, Relaxed);
        Ok(())
    }
}

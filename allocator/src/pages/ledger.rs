//! The count of physical memory, against the cap.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use pageloom_hal::{
    Bytes, Device, Error, ErrorKind, Location, MemoryOptions, PhysicalMemory, Result,
    VirtualMemoryBackend,
};

use super::host::HostPages;
use crate::base::{Mutex, Settings, Stats, lock};
use crate::copies::{self, DeviceKey};
use crate::segment::PageSource;

/// The memory behind a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Backing {
    Device,
    /// On the host, for lack of room. It counts against the setting `spill`.
    Spill,
    /// On the host, for a tag that lives there.
    Host,
    /// On the host between two turns, to make room for a neighbour.
    Swap,
}

/// Every kind of pool counts its memory here. Memory is charged under the driver lock, and may be
/// refunded without it.
pub(crate) struct Ledger<B: VirtualMemoryBackend> {
    pub device: Device<B>,
    /// Whether the pages of heaps and segments can be exported.
    pub exportable: bool,
    /// The host pages, which do not count against the cap.
    pub host: Arc<HostPages<B>>,
    pub cap_bytes: AtomicUsize,
    /// Set for a device's shared allocator, which has one cap with those of the crate's other copies.
    pub shared_as: OnceLock<DeviceKey>,
    pub held_bytes: AtomicUsize,
    peak_held_bytes: AtomicUsize,
    page_count: AtomicUsize,
    released_page_bytes: AtomicU64,
    /// The part of the held bytes that the application has obtained by its own means.
    pub foreign_bytes: AtomicUsize,
    /// Pages that were given back, but that an alias, a caller or a mapping that failed to unmap still holds.
    held_elsewhere: Mutex<Vec<PhysicalMemory<B>>>,
    created_count: AtomicU64,
    created_bytes: AtomicU64,
}

impl<B: VirtualMemoryBackend> Ledger<B> {
    pub(crate) fn new(device: &Device<B>, settings: &Settings) -> Self {
        Self {
            device: device.clone(),
            exportable: settings.exportable,
            host: Arc::new(HostPages::new(device, settings)),
            cap_bytes: settings.cap_bytes.into(),
            shared_as: OnceLock::new(),
            held_bytes: 0.into(),
            peak_held_bytes: 0.into(),
            page_count: 0.into(),
            released_page_bytes: 0.into(),
            foreign_bytes: 0.into(),
            held_elsewhere: Mutex::default(),
            created_count: 0.into(),
            created_bytes: 0.into(),
        }
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    pub(crate) fn page_count(&self) -> usize {
        self.page_count.load(Relaxed)
    }

    /// The bytes of all device pages that were ever released.
    pub(crate) fn released_page_bytes(&self) -> u64 {
        self.released_page_bytes.load(Relaxed)
    }

    pub(super) fn backing_of(&self, page: &PhysicalMemory<B>) -> Backing {
        if page.location() == Location::Device {
            Backing::Device
        } else {
            self.host.backing_of(page)
        }
    }

    /// The most that may be held. Foreign bytes count against the cap only if it is below the device's size,
    /// since they may be asleep or on the host.
    pub(crate) fn cap(&self) -> usize {
        let cap = self.cap_bytes.load(Relaxed);
        let foreign =
            if cap < self.device.total_bytes() { 0 } else { self.foreign_bytes.load(Relaxed) };
        self.shared_as.get().map_or(cap, |&device| copies::cap_left(device, cap)) + foreign
    }

    /// The held bytes plus the device's free bytes: the most that could be held at present. If the driver
    /// reports no free bytes, the limit is the device's size plus the foreign bytes.
    pub(crate) fn ask_device_limit(&self) -> usize {
        match self.device.free_bytes() {
            Ok(Some(free)) => self.held_bytes() + free,
            _ => self.device.total_bytes() + self.foreign_bytes.load(Relaxed),
        }
    }

    /// `stats` with the ledger's figures.
    pub(crate) fn add_to(&self, stats: Stats) -> Stats {
        Stats {
            held_bytes: self.held_bytes(),
            held_host_bytes: self.host.held_bytes(),
            peak_held_bytes: self.peak_held_bytes.load(Relaxed),
            cap_bytes: self.cap_bytes.load(Relaxed),
            page_count: self.page_count.load(Relaxed),
            created_bytes: self.created_bytes.load(Relaxed),
            created_count: self.created_count.load(Relaxed),
            ..stats
        }
    }

    pub(crate) fn reset_peak(&self) {
        self.peak_held_bytes.store(self.held_bytes(), Relaxed);
    }

    /// Notes that `size` bytes, which were charged, have been obtained.
    pub(crate) fn note_created(&self, size: usize) {
        self.created_count.fetch_add(1, Relaxed);
        self.created_bytes.fetch_add(size as u64, Relaxed);
        self.peak_held_bytes.fetch_max(self.held_bytes(), Relaxed);
    }

    pub(crate) fn charge(&self, size: usize) -> Result<()> {
        let refusal = |cap| {
            let message = format!("{} more would exceed the cap of {}", Bytes(size), Bytes(cap));
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let cap = self.cap();
        let within = |held: usize| held.checked_add(size).filter(|&held| held <= cap);
        let before =
            self.held_bytes.fetch_update(SeqCst, SeqCst, within).map_err(|_| refusal(cap))?;
        // Another copy may have charged at the same time. Each writes before it reads, so one sees the other.
        if self.shared_as.get().is_some() && before + size > self.cap() {
            self.refund(size);
            return Err(refusal(self.cap()));
        }
        Ok(())
    }

    pub(crate) fn refund(&self, size: usize) {
        self.held_bytes.fetch_sub(size, Relaxed);
    }

    /// Charges `size` bytes and runs `create`. Refunds them if `create` fails.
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

    pub(crate) fn take_for(&self, backing: Backing, size: usize) -> Result<PhysicalMemory<B>> {
        if backing == Backing::Device { self.take(size) } else { self.host.take(size, backing) }
    }

    /// Whether nothing holds the memory but `page`, and the window of a swap page.
    fn is_unused(&self, page: &PhysicalMemory<B>) -> bool {
        page.holder_count() == 1 + usize::from(self.host.window_of(page).is_some())
    }

    /// Queues `pages` for the next `release_held_elsewhere`.
    pub(super) fn give_back_later(&self, pages: Vec<PhysicalMemory<B>>) -> Result<()> {
        let mut all = lock(&self.held_elsewhere)?;
        for page in pages {
            if !all.iter().any(|other| other.handle() == page.handle()) {
                all.push(page);
            }
        }
        Ok(())
    }

    /// Releases the queued pages that nothing else holds any more. Returns whether there were any.
    pub(crate) fn release_held_elsewhere(&self) -> Result<bool> {
        let free: Vec<_> =
            lock(&self.held_elsewhere)?.extract_if(.., |each| self.is_unused(each)).collect();
        let (any, mut free) = (!free.is_empty(), free.into_iter());
        while let Some(memory) = free.next() {
            if let Err(error) = self.give_back(memory) {
                return self.give_back_later(free.collect()).and(Err(error));
            }
        }
        Ok(any)
    }
}

impl<B: VirtualMemoryBackend> PageSource<B> for Ledger<B> {
    fn take(&self, size: usize) -> Result<PhysicalMemory<B>> {
        self.create(size, MemoryOptions::default().exportable(self.exportable))
    }

    /// A page that the driver fails to release still counts as held.
    fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        self.device.process().check()?;
        if !self.is_unused(&page) {
            // The other clone may be the queue's own, if the page failed to map once and was mapped again.
            let mut all = lock(&self.held_elsewhere)?;
            all.retain(|other| other.handle() != page.handle());
            if !self.is_unused(&page) {
                all.push(page);
                return Ok(());
            }
        }
        if page.location() == Location::Host {
            return self.host.give_back(page);
        }
        let size = page.size();
        page.release()?;
        self.refund(size);
        self.page_count.fetch_sub(1, Relaxed);
        self.released_page_bytes.fetch_add(size as u64, Relaxed);
        Ok(())
    }
}

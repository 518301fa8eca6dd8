//! An allocator's host pages: their count against the setting `spill`, and the stock of spare ones.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use pageloom_hal::{
    Access, Address, Bytes, Device, Error, ErrorKind, Location, Mapping, MemoryHandle,
    MemoryOptions, PhysicalMemory, Reservation, Result, VirtualMemoryBackend,
};

use super::Backing;
use crate::base::{Mutex, MutexGuard, Settings, exit, lock, say, spawn};

pub(crate) struct HostPages<B: VirtualMemoryBackend> {
    device: Device<B>,
    spill_bytes: usize,
    granule: usize,
    aliasing: bool,
    /// This and `spilled_bytes` are read without the lock, so that a reader waits for no driver call.
    held_bytes: AtomicUsize,
    /// The bytes of the spill pages that are in use, and so not in the stock.
    spilled_bytes: AtomicUsize,
    /// This lock is taken after the driver lock, and is held across the creation of one page.
    state: Mutex<State<B>>,
}

struct State<B: VirtualMemoryBackend> {
    /// Every spill page, mapped or in stock. Each is one granule.
    for_spill: HashSet<MemoryHandle>,
    /// The unused spill pages. Host pages are slow to create, so these are kept until `close`.
    stock: Vec<PhysicalMemory<B>>,
    /// Every swap page. With aliasing each has a window: a mapping that lasts as long as the page, and that the copies
    /// into the page use. Mapping a host page takes about as long as filling it, so a swap maps the page only at home.
    for_swap: HashMap<MemoryHandle, Option<Mapping<B>>>,
    /// The unused swap pages, which are kept for the next swap until a trim.
    spare_for_swap: Vec<PhysicalMemory<B>>,
    stocker: Option<JoinHandle<()>>,
    is_closed: bool,
}

impl<B: VirtualMemoryBackend> HostPages<B> {
    pub(super) fn new(device: &Device<B>, settings: &Settings) -> Self {
        let (for_spill, stock, for_swap, spare_for_swap, stocker, is_closed) = Default::default();
        Self {
            device: device.clone(),
            spill_bytes: settings.spill_bytes,
            granule: settings.granule,
            aliasing: settings.aliasing,
            held_bytes: 0.into(),
            spilled_bytes: 0.into(),
            state: Mutex::new(State {
                for_spill,
                stock,
                for_swap,
                spare_for_swap,
                stocker,
                is_closed,
            }),
        }
    }

    fn state(&self) -> Result<MutexGuard<'_, State<B>>> {
        self.device.process().check().and_then(|()| lock(&self.state))
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Relaxed)
    }

    /// How many more bytes the setting `spill` allows to be mapped.
    pub(crate) fn room_to_spill(&self) -> usize {
        self.spill_bytes - self.spilled_bytes.load(Relaxed)
    }

    pub(super) fn backing_of(&self, page: &PhysicalMemory<B>) -> Backing {
        match self.state() {
            Ok(state) if state.for_spill.contains(&page.handle()) => Backing::Spill,
            Ok(state) if state.for_swap.contains_key(&page.handle()) => Backing::Swap,
            _ => Backing::Host,
        }
    }

    /// The address of `page`'s window, if it is a swap page that has one.
    pub(super) fn window_of(&self, page: &PhysicalMemory<B>) -> Option<Address> {
        if page.location() != Location::Host {
            return None;
        }
        let state = self.state().ok()?;
        state.for_swap.get(&page.handle())?.as_ref().map(Mapping::address)
    }

    /// Checks that the host has `size` bytes free. The unused pages of that backing count towards that.
    pub(crate) fn check_free(&self, size: usize, backing: Backing) -> Result<()> {
        let unused = match backing {
            Backing::Spill => self.state()?.stock.len() * self.granule,
            Backing::Swap => self.state()?.spare_for_swap.iter().map(PhysicalMemory::size).sum(),
            _ => 0,
        };
        let new = size.saturating_sub(unused);
        if new == 0 {
            return Ok(());
        }
        match self.device.free_host_bytes()? {
            Some(free) if free < new => {
                let (new, free) = (Bytes(new), Bytes(free));
                let message = format!("the host can spare {free}, but the pages need {new}");
                Err(Error::new(ErrorKind::OutOfMemory, message))
            }
            _ => Ok(()),
        }
    }

    /// A host page for `backing`, which is not `Device`. It is an unused one if possible.
    pub(super) fn take(&self, size: usize, backing: Backing) -> Result<PhysicalMemory<B>> {
        let mut state = self.state()?;
        if backing == Backing::Swap
            && let Some(index) = state.spare_for_swap.iter().rposition(|page| page.size() == size)
        {
            return Ok(state.spare_for_swap.swap_remove(index));
        }
        if backing != Backing::Spill {
            return self.create(&mut state, size, backing);
        }
        if size > self.room_to_spill() {
            return Err(Error::new(ErrorKind::OutOfMemory, "the setting `spill` has no room left"));
        }
        let page = match state.stock.pop() {
            Some(page) => page,
            None => self.create(&mut state, size, backing)?,
        };
        self.spilled_bytes.fetch_add(size, Relaxed);
        Ok(page)
    }

    fn create(
        &self,
        state: &mut State<B>,
        size: usize,
        backing: Backing,
    ) -> Result<PhysicalMemory<B>> {
        let options = MemoryOptions::default().location(Location::Host);
        let page = PhysicalMemory::with_options(&self.device, size, options)?;
        if backing == Backing::Spill {
            state.for_spill.insert(page.handle());
        } else if backing == Backing::Swap {
            let mut window = None;
            if self.aliasing {
                let addresses = Reservation::new(&self.device, size)?;
                window = Some(addresses.map(0, &page, Access::ReadWrite)?);
            }
            state.for_swap.insert(page.handle(), window);
        }
        self.held_bytes.fetch_add(size, Relaxed);
        Ok(page)
    }

    /// Takes back an unmapped page. If the driver fails to release it, the page still counts as held.
    pub(super) fn give_back(&self, page: PhysicalMemory<B>) -> Result<()> {
        let (mut state, size) = (self.state()?, page.size());
        if state.for_spill.contains(&page.handle()) && !state.is_closed {
            state.stock.push(page);
            self.spilled_bytes.fetch_sub(size, Relaxed);
            return Ok(());
        }
        if state.for_swap.contains_key(&page.handle()) && !state.is_closed {
            state.spare_for_swap.push(page);
            return Ok(());
        }
        self.release(&mut state, page)
    }

    fn release(&self, state: &mut State<B>, page: PhysicalMemory<B>) -> Result<()> {
        let size = page.size();
        state.for_spill.remove(&page.handle());
        if let Some(Some(window)) = state.for_swap.remove(&page.handle())
            && let Err((window, error)) = window.try_unmap()
        {
            state.for_swap.insert(page.handle(), Some(window));
            state.spare_for_swap.push(page);
            return Err(error);
        }
        page.release().map(|()| _ = self.held_bytes.fetch_sub(size, Relaxed))
    }

    pub(crate) fn release_spare_swap_pages(&self) {
        let Ok(mut state) = self.state() else { return };
        for page in std::mem::take(&mut state.spare_for_swap) {
            // A page that the driver does not release stays counted.
            let _ = self.release(&mut state, page);
        }
    }

    /// Starts a thread that adds pages to the stock until the spill pages total `size` bytes.
    pub(crate) fn stock_up(self: &Arc<Self>, size: usize) -> Result<()> {
        exit::watch();
        let this = Arc::clone(self);
        let work = move || {
            let mut made = Ok(true);
            while let Ok(true) = made {
                // A request may be waiting for the lock.
                thread::yield_now();
                made = exit::unless_begun(|| this.stock_one(size)).unwrap_or(Ok(false));
            }
            if let Err(error) = made
                && this.device.process().check().is_ok()
            {
                say(format_args!("spill_ahead={} has stopped early: {error}", Bytes(size)));
            }
        };
        let stocker = spawn("pageloom-spill", work)?;
        self.state()?.stocker = Some(stocker);
        Ok(())
    }

    /// Adds a page to the stock if the spill pages then total at most `size` bytes. Returns whether it did.
    fn stock_one(&self, size: usize) -> Result<bool> {
        let mut state = self.state()?;
        if state.is_closed || (state.for_spill.len() + 1) * self.granule > size {
            return Ok(false);
        }
        self.check_free(self.granule, Backing::Host)?;
        let page = self.create(&mut state, self.granule, Backing::Spill)?;
        state.stock.push(page);
        Ok(true)
    }

    /// Releases the stock. Pages that are given back later are released at once.
    pub(crate) fn close(&self) {
        let Ok(mut state) = self.state() else { return };
        state.is_closed = true;
        let (stocker, stock) = (state.stocker.take(), std::mem::take(&mut state.stock));
        drop(state);
        self.release_spare_swap_pages();
        // This runs in a drop, which cannot report errors.
        if let Some(stocker) = stocker {
            let _ = stocker.join();
        }
        for page in stock {
            let _ = self.give_back(page);
        }
    }
}

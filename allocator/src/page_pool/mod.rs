//! The pages of one device, shared by all lanes, and all that happens on a miss.
//!
//! Each page has a *home*: one address, in one lane's arena. Homes lie side by side whichever lane
//! has them, so a page passes between streams with no driver call.
//!
//! The pool's lock comes before the lanes' locks, and only its holder takes more than one of those.

#[cfg(feature = "audit")]
mod audit;
mod chunks;
mod gather;
mod grow;
mod guard;
mod miss;
pub(crate) mod own_memory;
mod release;
mod sleep;
mod survey;
pub(crate) mod upstream_calls;
mod waits;
mod world;

use std::sync::Arc;

use pageloom_hal::{Device, Error, PhysicalMemory, Result, Stream};

use crate::allocator::builder::Settings;
use crate::base::sync::Mutex;
use crate::lane::{Domain, Lane, Placed, Request};
pub(crate) use crate::mapper::ledger::Ledger;
use crate::mapper::{Addresses, Zone};
use crate::order::point::Marker;
use crate::plan::policy::Policy;
use crate::plan::views::Views;
use crate::{Allocation, AllocatorBackend, Extent, Stats};
use chunks::Chunks;
pub(crate) use chunks::{SMALLEST_PAGE, Upstream};
use miss::Miss;
use world::World;

/// How far a call got under the pool's lock.
pub(crate) enum Attempt<T, B: AllocatorBackend> {
    Done(T),
    /// Do this without the lock, and try again.
    Needs(Errand<B>),
}

pub(crate) enum Errand<B: AllocatorBackend> {
    Wait(Vec<Marker<B>>),
    /// Get a chunk of one of these sizes from the upstream.
    Grow {
        least: usize,
        most: usize,
    },
    /// Give these chunks back to the upstream.
    Release(Vec<Allocation<B>>),
}

/// What the earlier attempts of one call came to.
#[derive(Default)]
pub(crate) struct Tries {
    pub wait_count: usize,
    /// The upstream's last word that it is out of memory.
    pub refusal: Option<Error>,
}

/// A block, and the lane that it is in.
pub(crate) type Served<B> = (Arc<Lane<B>>, Placed);

pub(crate) struct Pool<B: AllocatorBackend> {
    lanes: Vec<Arc<Lane<B>>>,
    store: Store<B>,
}

/// All of the pool but its lanes.
struct Store<B: AllocatorBackend> {
    ledger: Arc<Ledger<B>>,
    addresses: Addresses<B>,
    chunks: Chunks<B>,
    views: Views,
    policy: Policy,
    /// The peak of live bytes, and the counts of events.
    stats: Stats,
    /// The driver has run out of memory before the cap did, so it is worth asking what it has.
    device_is_tight: bool,
    /// How many captures the application has announced.
    capture_count: usize,
    /// The tags that are asleep.
    sleeping: Vec<Domain>,
    /// Where the debug mode looks for vacant addresses first.
    next_guarded: usize,
}

impl<B: AllocatorBackend> Pool<B> {
    pub(crate) fn new(ledger: &Arc<Ledger<B>>, settings: Settings) -> Self {
        let store = Store {
            ledger: Arc::clone(ledger),
            addresses: Addresses::new(ledger, settings.granule),
            chunks: Chunks::new(),
            views: Views::default(),
            policy: Policy::new(settings),
            stats: Stats::default(),
            device_is_tight: false,
            capture_count: 0,
            sleeping: Vec::new(),
            next_guarded: 0,
        };
        Self { lanes: Vec::new(), store }
    }

    /// Runs `action` with every lane locked, and then forgets the lanes that it has emptied.
    fn with_world<T>(&mut self, action: impl FnOnce(&mut World<'_, B>) -> Result<T>) -> Result<T> {
        let mut world = World::lock(&self.lanes, &mut self.store)?;
        let result = action(&mut world);
        for index in world.into_spent_lanes().into_iter().rev() {
            self.lanes.remove(index);
        }
        result
    }

    /// The number of the lane for `stream` in `domain`. `this` is the pool's own lock.
    fn lane_for(&mut self, domain: Domain, stream: &Stream<B>, this: &Arc<Mutex<Self>>) -> usize {
        let is_it = |lane: &Arc<Lane<B>>| lane.domain == domain && lane.stream.id() == stream.id();
        self.lanes.iter().position(is_it).unwrap_or_else(|| {
            self.lanes.push(Lane::new(
                stream,
                domain,
                this,
                &self.store.ledger,
                &self.store.policy.settings,
            ));
            self.lanes.len() - 1
        })
    }

    /// Serves a request that the hit path could not.
    pub(crate) fn serve(
        &mut self,
        request: Request,
        (domain, stream): (Domain, &Stream<B>),
        this: &Arc<Mutex<Self>>,
        tries: &Tries,
    ) -> Result<Attempt<Served<B>, B>> {
        if self.store.sleeping.contains(&domain) {
            return Err(Error::invalid(
                "cannot allocate under a tag that is asleep: wake it first",
            ));
        }
        let own = self.lane_for(domain, stream, this);
        let lane = Arc::clone(&self.lanes[own]);
        if let Some(placed) = lane.hit(request) {
            return Ok(Attempt::Done((lane, placed)));
        }
        Ok(match self.with_world(|world| Miss::new(world, own, request, tries).serve())? {
            Attempt::Done(placed) => Attempt::Done((lane, placed)),
            Attempt::Needs(errand) => Attempt::Needs(errand),
        })
    }

    /// Serves `request` at `address`, if that is free in the lane for `stream` in `domain`.
    pub(crate) fn serve_at(
        &mut self,
        request: Request,
        address: usize,
        (domain, stream): (Domain, &Stream<B>),
        this: &Arc<Mutex<Self>>,
    ) -> Result<bool> {
        let own = self.lane_for(domain, stream, this);
        self.with_world(|world| {
            world.lanes[own].refresh(Some(stream))?;
            Ok(world.claim(own, address, request))
        })
    }

    pub(crate) fn layout(&mut self) -> Result<Vec<Extent<B>>> {
        self.with_world(|world| Ok(world.lanes.iter().flat_map(|lane| lane.extents()).collect()))
    }

    pub(crate) fn close_domain(&mut self, domain: Domain) -> Result<()> {
        self.store.sleeping.retain(|sleeping| *sleeping != domain);
        for lane in &self.lanes {
            let mut locked = lane.lock()?;
            locked.stop_keeping(domain.id);
            if lane.domain == domain {
                locked.close();
            }
        }
        Ok(())
    }

    pub(crate) fn begin_capture(&mut self) {
        self.store.capture_count += 1;
    }

    pub(crate) fn end_capture(&mut self) -> Result<()> {
        self.store.capture_count -= 1;
        self.with_world(|world| {
            if !world.knows_of_a_capture(None) {
                world.forget_captures();
            }
            Ok(())
        })
    }

    pub(crate) fn add_chunk(&mut self, chunk: Allocation<B>) {
        self.store.chunks.add(chunk);
    }

    /// A page for a segment.
    pub(crate) fn lend_page(
        &mut self,
        size: usize,
        tries: &Tries,
    ) -> Result<Attempt<PhysicalMemory<B>, B>> {
        self.with_world(|world| world.lend_page(size, tries))
    }

    /// Makes room for `size` bytes outside the lanes, which `create` then charges to the ledger.
    pub(crate) fn lend<T>(
        &mut self,
        size: usize,
        tries: &Tries,
        create: impl Fn(&Ledger<B>) -> Result<T>,
    ) -> Result<Attempt<T, B>> {
        self.with_world(|world| world.lend(size, tries, create))
    }

    /// Counts bytes that are held already as live outside the lanes.
    pub(crate) fn count_loan(&mut self, size: usize) -> Result<()> {
        self.with_world(|world| {
            world.count_loan(size);
            Ok(())
        })
    }

    /// Whether the host may wait for the whole device, as a driver's free does.
    pub(crate) fn may_synchronize(&mut self) -> Result<bool> {
        self.with_world(|world| Ok(world.may_synchronize(None)))
    }

    /// Checks for a call that the application makes only outside its captures.
    pub(crate) fn check_no_capture(&mut self, verb: &str) -> Result<()> {
        self.with_world(|world| match world.knows_of_a_capture(None) {
            true => Err(Error::invalid(format!("cannot {verb} while a graph is being captured"))),
            false => Ok(()),
        })
    }

    /// What a trim must wait for if it is to release every page that is idle now.
    pub(crate) fn markers_behind_frees(&mut self) -> Result<Vec<Marker<B>>> {
        self.with_world(|world| world.refresh(None).map(|()| world.markers_behind_frees(None)))
    }

    /// Releases the idle pages, and returns their bytes and the idle chunks.
    pub(crate) fn trim(&mut self) -> Result<(usize, Vec<Allocation<B>>)> {
        self.with_world(|world| {
            world.store.policy.restart();
            world.refresh(None)?;
            Ok((world.release_idle_pages()?, world.take_idle_chunks()))
        })
    }

    /// Gives up the lanes, and the memory that blocks which outlive the allocator do not need.
    pub(crate) fn close(&mut self) -> (Vec<Arc<Lane<B>>>, Vec<Allocation<B>>) {
        // What is not released now is when the last lane goes.
        let chunks = self.trim().map(|(_, chunks)| chunks).unwrap_or_default();
        for lane in &self.lanes {
            if lane.lock().is_ok_and(|lane| lane.tenants().any(|tenant| tenant.raw)) {
                tracing::warn!("an allocator was dropped before its raw blocks, which are leaked");
                std::mem::forget(Arc::clone(lane));
            }
        }
        (std::mem::take(&mut self.lanes), chunks)
    }

    pub(crate) fn add_peer(&mut self, peer: &Device<B>) -> Result<()> {
        self.store.addresses.add_peer(peer)
    }

    pub(crate) fn peers(&self) -> &[Device<B>] {
        self.store.addresses.peers()
    }

    pub(crate) fn stats(&mut self) -> Result<Stats> {
        self.with_world(|world| {
            let Store { ledger, addresses, stats, .. } = &*world.store;
            Ok(Stats {
                live_bytes: world.live_bytes(),
                live_block_count: world.lanes.iter().map(|lane| lane.live_block_count).sum(),
                deferred_bytes: world.deferred_bytes(),
                sleeping_bytes: world.sleeping_bytes(),
                held_bytes: ledger.held_bytes(),
                peak_held_bytes: ledger.peak_held_bytes(),
                cap_bytes: ledger.cap_bytes(),
                page_count: ledger.page_count(),
                created_bytes: ledger.created().1,
                created_count: ledger.created().0,
                reserved_bytes: addresses.reserved_bytes(),
                spare_mapping_count: addresses.mapping_count(Zone::Views),
                ..*stats
            })
        })
    }

    pub(crate) fn reset_peaks(&mut self) -> Result<()> {
        self.with_world(|world| {
            world.store.ledger.tally.forget_clashes();
            world.store.stats.peak_live_bytes = world.live_bytes();
            world.store.ledger.reset_peak();
            Ok(())
        })
    }
}

//! The pages of one device, shared by all lanes, and all that happens on a miss.
//!
//! Each page has a *home*: one address, in one lane's arena. Homes lie side by side whichever lane
//! has them, so a page passes between streams with no driver call.
//!
//! The pool's lock comes before the lanes' locks, and only its holder takes more than one of those.

mod addresses;
mod gather;
mod grow;
mod ledger;
mod miss;
mod policy;
mod release;
mod survey;
mod views;
mod world;

use std::sync::{Arc, Mutex};

use pageloom_hal::{Device, PhysicalMemory, Result, Stream};

use crate::lane::{Lane, Marker, Placed, Request};
use crate::settings::Settings;
use crate::{AllocatorBackend, Stats};
use addresses::{Addresses, Zone};
pub(crate) use ledger::Ledger;
use miss::Miss;
use policy::Policy;
pub(crate) use views::ViewId;
use views::Views;
use world::World;

/// How far a call got under the pool's lock.
pub(crate) enum Attempt<T, B: AllocatorBackend> {
    Done(T),
    /// Wait for this without the lock, and try again.
    WaitFor(Marker<B>),
}

/// A block, and the lane that it is in.
type Served<B> = (Arc<Lane<B>>, Placed);

pub(crate) struct Pool<B: AllocatorBackend> {
    lanes: Vec<Arc<Lane<B>>>,
    store: Store<B>,
}

/// All of the pool but its lanes.
struct Store<B: AllocatorBackend> {
    ledger: Arc<Ledger<B>>,
    addresses: Addresses<B>,
    views: Views,
    policy: Policy,
    /// The peak of live bytes, and the counts of events.
    stats: Stats,
    /// The driver has run out of memory before the cap did, so it is worth asking what it has.
    device_is_tight: bool,
}

impl<B: AllocatorBackend> Pool<B> {
    pub(crate) fn new(ledger: &Arc<Ledger<B>>, settings: Settings) -> Self {
        let store = Store {
            ledger: Arc::clone(ledger),
            addresses: Addresses::new(ledger, settings.granule),
            views: Views::default(),
            policy: Policy::new(settings),
            stats: Stats::default(),
            device_is_tight: false,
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

    /// Serves a request that the hit path could not. `this` is the pool's own lock.
    pub(crate) fn serve(
        &mut self,
        request: Request,
        stream: &Stream<B>,
        this: &Arc<Mutex<Self>>,
    ) -> Result<Attempt<Served<B>, B>> {
        let own =
            self.lanes.iter().position(|lane| lane.stream.id() == stream.id()).unwrap_or_else(
                || {
                    self.lanes.push(Arc::new(Lane::new(
                        stream,
                        this,
                        self.store.policy.settings.granule,
                    )));
                    self.lanes.len() - 1
                },
            );
        let lane = Arc::clone(&self.lanes[own]);
        if let Some(placed) = lane.hit(request) {
            return Ok(Attempt::Done((lane, placed)));
        }
        Ok(match self.with_world(|world| Miss::new(world, own, request).serve())? {
            Attempt::Done(placed) => Attempt::Done((lane, placed)),
            Attempt::WaitFor(marker) => Attempt::WaitFor(marker),
        })
    }

    /// A page for a segment.
    pub(crate) fn lend(&mut self, size: usize) -> Result<Attempt<PhysicalMemory<B>, B>> {
        self.with_world(|world| world.lend(size))
    }

    /// What a trim must wait for if it is to release every page that is idle now.
    pub(crate) fn markers_behind_frees(&mut self) -> Result<Vec<Marker<B>>> {
        self.with_world(|world| {
            world.refresh(None)?;
            let lanes = if world.may_wait_on_host(None) { &world.lanes[..] } else { &[] };
            Ok(lanes.iter().flat_map(|lane| lane.markers_behind_frees()).collect())
        })
    }

    pub(crate) fn trim(&mut self) -> Result<usize> {
        self.store.policy.restart();
        self.with_world(|world| world.refresh(None).and_then(|()| world.release_idle_pages()))
    }

    /// Gives up the lanes, and the pages that blocks which outlive the allocator do not need.
    pub(crate) fn close(&mut self) -> Vec<Arc<Lane<B>>> {
        // What is not released now is when the last lane goes.
        let _ = self.trim();
        std::mem::take(&mut self.lanes)
    }

    pub(crate) fn add_peer(&mut self, peer: &Device<B>) -> Result<()> {
        self.store.addresses.add_peer(peer)
    }

    pub(crate) fn stats(&mut self) -> Result<Stats> {
        self.with_world(|world| {
            let Store { ledger, addresses, stats, .. } = &*world.store;
            Ok(Stats {
                live_bytes: world.live_bytes(),
                live_block_count: world.lanes.iter().map(|lane| lane.live_block_count).sum(),
                deferred_bytes: world.deferred_bytes(),
                held_bytes: ledger.held_bytes(),
                peak_held_bytes: ledger.peak_held_bytes(),
                cap_bytes: ledger.cap_bytes,
                page_count: ledger.page_count(),
                reserved_bytes: addresses.reserved_bytes(),
                spare_mapping_count: addresses.mapping_count(Zone::Views),
                ..*stats
            })
        })
    }

    pub(crate) fn reset_peaks(&mut self) -> Result<()> {
        self.with_world(|world| {
            world.lanes.iter_mut().for_each(|lane| lane.allowance = lane.live_bytes);
            world.store.stats.peak_live_bytes = world.live_bytes();
            world.store.ledger.reset_peak();
            Ok(())
        })
    }

    #[cfg(feature = "audit")]
    pub(crate) fn audit(&mut self) -> Result<()> {
        self.with_world(|world| {
            let arenas =
                || world.lanes.iter().flat_map(|lane| lane.arenas()).map(|(_, arena)| arena);
            arenas().for_each(crate::fit::Arena::audit);
            let mut pages: Vec<_> =
                arenas().flat_map(|arena| arena.pages()).map(|page| page.start..page.end).collect();
            pages.sort_by_key(|page| page.start);
            let Store { addresses, views, stats, .. } = &*world.store;
            assert_eq!(pages, addresses.homes(), "each page is in exactly one arena");
            let spare: Vec<_> = views.iter().flat_map(|view| &view.homes).collect();
            assert!(
                spare.iter().all(|home| pages.contains(home)),
                "a view shows a page that is gone"
            );
            assert_eq!(spare.len(), addresses.mapping_count(Zone::Views));
            assert!(world.lanes.iter().all(|lane| lane.live_bytes <= lane.allowance));
            assert!(
                world.lanes.iter().map(|lane| lane.allowance).sum::<usize>()
                    <= stats.peak_live_bytes
            );
            Ok(())
        })
    }
}

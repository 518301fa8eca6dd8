//! An allocator's lanes and its shelf: all that the shelf lock guards.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use pageloom_hal::{Result, Stream};

use super::watch::Watch;
use crate::base::{AllocatorBackend, Class, PoolId, PoolKind, ResourceId, Settings, Stats, Tier};
use crate::fit::Block;
use crate::lane::{Lane, Locked, Pause, Shared};
use crate::mapper::Ledger;
use crate::order::{Gate, StreamPoint};
use crate::owners;
use crate::plan::{Cuts, Idle, LaneId, Piece, Policy, Readiness, Shelf};

/// A miss visits each lane that is not dormant. So beyond this many, lanes with nothing new go dormant,
/// and beyond this many empty ones, those are forgotten.
const FEW_LANES: usize = 64;

/// Idle pages that a call has taken for itself. They count as used in their lane, so that nobody
/// else gets them while no lock is held.
#[must_use]
pub(super) struct Taken {
    pub lane: LaneId,
    pub class: Class,
    pub block: Block,
    pub range: Range<usize>,
    group: u32,
    /// The pages include the free end of one that had a live block.
    has_a_free_end: bool,
    /// The epoch that the pages get if they change lanes.
    next_epoch: u64,
}

impl Taken {
    /// Makes the pages free in their `lane` again.
    pub(super) fn give_back<B: AllocatorBackend>(self, lane: &mut Locked<B>) {
        let merged = lane.blocks.heap(self.class).free(self.block);
        if self.has_a_free_end {
            // The live block may have been freed meanwhile, and its page is idle only now.
            lane.note_free(merged);
        }
    }
}

/// While this lives, hits miss. Only the holder of the mapper lock makes one.
pub(super) struct Paused<'a>(&'a Shared);

impl<'a> Paused<'a> {
    pub(super) fn new(shared: &'a Shared) -> Self {
        shared.set_pause(Pause::LastLook, true);
        Self(shared)
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.set_pause(Pause::LastLook, false);
    }
}

/// No method holds two lanes' locks at once, and each leaves the shelf with its lanes' reports.
pub(super) struct Lanes<B: AllocatorBackend> {
    pub all: BTreeMap<LaneId, Arc<Lane<B>>>,
    /// By `PoolId::lane_key`.
    pub by_key: BTreeMap<(u64, u64), LaneId>,
    /// Those that were not dormant at their last report.
    awake: BTreeSet<LaneId>,
    pub shelf: Shelf,
    pub policy: Policy,
    /// The peak of live bytes, and the counts of events.
    pub stats: Stats,
    /// The tags that are asleep.
    pub sleeping: Vec<ResourceId>,
    /// The tags that live on the host.
    pub host_tags: Vec<ResourceId>,
    pub watch: Watch,
    /// The layer of the allocator's pages among the owners.
    pub depth: usize,
    pub last_id: LaneId,
    /// What the policy wanted at the last miss. Unless that is none, hits look for pages to cut.
    pub cuts: Cuts,
    /// The highest peak that a lane has reported since `take_peak`.
    lane_peak: usize,
    ledger: Arc<Ledger<B>>,
    shared: Arc<Shared>,
    gate: Gate,
}

impl<B: AllocatorBackend> Lanes<B> {
    pub(super) fn new(
        settings: Settings,
        ledger: Arc<Ledger<B>>,
        shared: Arc<Shared>,
        gate: Gate,
    ) -> Self {
        let (all, by_key, awake, shelf, stats, sleeping) = Default::default();
        let policy = Policy::new(settings);
        Self {
            all,
            by_key,
            awake,
            shelf,
            policy,
            stats,
            sleeping,
            host_tags: Vec::new(),
            watch: Watch::Off,
            depth: 0,
            last_id: 0,
            cuts: Cuts::Never,
            lane_peak: 0,
            ledger,
            shared,
            gate,
        }
    }

    /// Runs `action` on one lane, locked.
    pub(super) fn with<T>(
        &mut self,
        id: LaneId,
        action: impl FnOnce(&mut Locked<B>) -> T,
    ) -> Result<T> {
        let mut lane = self.all[&id].lock()?;
        lane.set_counted(self.all.len() > 1 || self.ledger.own_memory_bytes.load(Relaxed) > 0);
        let result = action(&mut lane);
        lane.report(&mut self.shelf);
        self.lane_peak = self.lane_peak.max(std::mem::take(&mut lane.peak_bytes));
        match lane.settle(self.all.len() > FEW_LANES) {
            true => self.awake.remove(&id),
            false => self.awake.insert(id),
        };
        Ok(result)
    }

    /// Runs `action` on each lane in turn.
    pub(super) fn each(&mut self, action: impl FnMut(&mut Locked<B>) -> Result<()>) -> Result<()> {
        self.awake.extend(self.all.keys());
        self.each_awake(action)
    }

    /// As `each`, but for the dormant lanes, whose reports are up to date.
    pub(super) fn each_awake(
        &mut self,
        mut action: impl FnMut(&mut Locked<B>) -> Result<()>,
    ) -> Result<()> {
        let woken =
            std::mem::take(&mut *self.shared.woken.lock().unwrap_or_else(PoisonError::into_inner));
        self.awake.extend(woken.into_iter().filter(|id| self.all.contains_key(id)));
        let mut next = 0;
        while let Some(&id) = self.awake.range(next..).next() {
            self.with(id, &mut action)??;
            next = id + 1;
        }
        self.take_peak();
        Ok(())
    }

    /// Takes all lanes out, at the allocator's end.
    pub(super) fn take_all(&mut self) -> (BTreeMap<LaneId, Arc<Lane<B>>>, Shelf) {
        (self.by_key, self.awake) = Default::default();
        (std::mem::take(&mut self.all), std::mem::take(&mut self.shelf))
    }

    /// Learns how far the streams have come, but for that of the lane `except`. `in_use` is a stream
    /// that the caller has passed in. With `expect_misses`, the lanes fence each free for a while.
    pub(super) fn refresh(
        &mut self,
        in_use: Option<&Stream<B>>,
        except: Option<LaneId>,
        expect_misses: bool,
    ) -> Result<()> {
        let gate = self.gate.clone();
        let is_capturing = || in_use.is_some_and(|it| it.is_capturing().unwrap_or(true));
        let (pass, except) = match gate.has_device_order() {
            true if is_capturing() => (None, None),
            true => (gate.enter_to_fence_the_device(), None),
            false => (gate.enter(), except),
        };
        self.each_awake(|lane| {
            if except != Some(lane.lane.id) {
                lane.refresh(in_use, pass.as_ref())?;
                expect_misses.then(|| lane.expect_misses());
            }
            Ok(())
        })?;
        self.forget_empty_lanes();
        Ok(())
    }

    /// Forgets the lanes that have no page and no work. While they are few, an ordinary one stays as
    /// long as its stream lives, since it knows whether to fence its frees.
    pub(super) fn forget_empty_lanes(&mut self) {
        let facts = &self.shelf.lanes;
        let are_many = facts.empty.len() > FEW_LANES;
        let can_go = |id: &&LaneId| {
            let (lane, facts) = (&self.all[id], &facts[id]);
            let is_ordinary = lane.pool.kind == PoolKind::Ordinary && !lane.pool.spills;
            (are_many || facts.is_abandoned || !is_ordinary)
                && facts.is_at_rest
                && Arc::strong_count(lane) == 1
        };
        for id in facts.empty.iter().filter(can_go).copied().collect::<Vec<_>>() {
            self.shelf.lanes.remove(id);
            self.awake.remove(&id);
            if let Some(lane) = self.all.remove(&id) {
                self.by_key.remove(&lane.pool.lane_key(&lane.stream));
            }
        }
    }

    pub(super) fn live_bytes(&self) -> usize {
        self.shelf.sum(|lane| lane.live_bytes + lane.live_host_bytes)
            + self.ledger.own_memory_bytes.load(Relaxed)
    }

    /// Takes in the peak of live bytes since the last call.
    pub(super) fn take_peak(&mut self) {
        let mut peak = self.shared.peak.take_peak().max(std::mem::take(&mut self.lane_peak));
        if !self.shared.peak.is_exact() {
            peak = peak.max(self.live_bytes());
        }
        self.stats.peak_live_bytes = self.stats.peak_live_bytes.max(peak);
        let in_use = self.shelf.bytes_in_use() + self.ledger.own_memory_bytes.load(Relaxed);
        let not_held = self.shelf.sleeping_bytes() + self.shelf.sum(|lane| lane.live_host_bytes);
        self.policy.note_in_use(in_use.max(peak.saturating_sub(not_held)));
    }

    /// If `cuts` is a change, each lane's pages to cut are listed anew, those that were left whole too.
    pub(super) fn set_cuts(&mut self, cuts: Cuts) -> Result<()> {
        if std::mem::replace(&mut self.cuts, cuts) != cuts {
            for lane in self.all.values() {
                let mut lane = lane.lock()?;
                lane.blocks.set_to_cut(0..usize::MAX, std::iter::empty());
                let runs: Vec<_> = lane.blocks.runs().filter(|_| cuts > Cuts::Never).collect();
                runs.into_iter().for_each(|run| self.list_pages_to_cut(&mut lane, run));
            }
        }
        Ok(())
    }

    /// A fixed pool pins all of its pages anyway, and a block with host pages never waits for a cut.
    fn list_pages_to_cut(&self, lane: &mut Locked<B>, run: Range<usize>) {
        let (granule, pool) = (self.policy.settings.granule, lane.lane.pool);
        let cuts = !(pool.is_fixed() || pool.spills || lane.is_of_a_host_tag());
        let large = self.shelf.pages_in(run.clone()).filter(|page| page.len() > granule && cuts);
        lane.blocks.set_to_cut(run, large);
    }

    /// The idle pages that no work uses.
    pub(super) fn passed(&self) -> Idle<'_> {
        Idle::new(&self.shelf, None, Readiness::Passed)
    }

    /// Those of them that can go to the driver, the highest first. A chunk's cannot.
    pub(super) fn releasable(&self) -> impl Iterator<Item = Piece> {
        self.passed().pages().rev().take_while(|page| page.group == 0)
    }

    /// Takes a `run` of one heap, unless a hit has used it since the shelf offered it. The asking
    /// lane, `own`, may take its own pieces after such a use too, since one stream orders both.
    pub(super) fn take(&mut self, run: &[Piece], own: Option<LaneId>) -> Result<Option<Taken>> {
        let Piece { lane: id, class, group, start, tier, .. } = run[0];
        let (range, mut lane) = (start..run[run.len() - 1].end, self.all[&id].lock()?);
        lane.report(&mut self.shelf);
        if own != Some(id) {
            let now = Idle::new(&self.shelf, None, Readiness::Unfenced).in_tier(tier);
            let now = now.pieces(range.clone());
            let is_as_ready = |(now, then): &(Piece, &Piece)| {
                now.readiness == Readiness::Passed || now.epoch <= then.epoch
            };
            if now.zip(run).take_while(is_as_ready).count() < run.len() {
                return Ok(None);
            }
        }
        let Some(free) = self.shelf.free_around(id, &range) else { return Ok(None) };
        let block = lane.blocks.heap(class).claim_in(free, range.clone());
        lane.report(&mut self.shelf);
        let has_a_free_end = run.iter().any(|piece| !piece.is_page);
        Ok(Some(Taken { lane: id, class, block, range, group, has_a_free_end, next_epoch: 0 }))
    }

    /// Takes each of `pages`, which have passed, unless a hit has used it.
    pub(super) fn take_each(&mut self, pages: Vec<Piece>) -> Result<Vec<Taken>> {
        pages.into_iter().filter_map(|page| self.take(&[page], None).transpose()).collect()
    }

    /// The homes of one lane's pages of `tier`, with whether a block lies in them.
    pub(super) fn pages_of(&mut self, id: LaneId, tier: Tier) -> Result<Vec<(Range<usize>, bool)>> {
        let runs: Vec<_> = self.with(id, |lane| lane.blocks.runs().collect())?;
        let idle = Idle::of_lane(&self.shelf, id).in_tier(tier);
        let pages = runs.into_iter().flat_map(|run| self.shelf.tiers_in(run));
        let pages = pages.filter(|page| page.1 == tier);
        Ok(pages.map(|(home, _)| (home.clone(), idle.page_at(&home).is_none())).collect())
    }

    /// Takes all idle pages of `tier` in one lane, passed or not.
    pub(super) fn take_idle_pages_of(&mut self, id: LaneId, tier: Tier) -> Result<Vec<Taken>> {
        let pages: Vec<_> = Idle::of_lane(&self.shelf, id).in_tier(tier).pages().collect();
        pages.into_iter().filter_map(|page| self.take(&[page], Some(id)).transpose()).collect()
    }

    pub(super) fn put_back(&mut self, taken: impl IntoIterator<Item = Taken>) -> Result<()> {
        taken.into_iter().try_for_each(|taken| self.with(taken.lane, |lane| taken.give_back(lane)))
    }

    /// Takes pages out of their lane and off the shelf.
    pub(super) fn remove(&mut self, taken: Taken) -> Result<()> {
        self.shelf.remove_pages(taken.range);
        self.with(taken.lane, |lane| lane.remove_pages(taken.class, taken.block))
    }

    /// Gives a run of pages, which the shelf has, to the heap `class` of the lane `own`.
    pub(super) fn add(
        &mut self,
        own: LaneId,
        class: Class,
        range: Range<usize>,
        group: u32,
    ) -> Result<Taken> {
        owners::add_pages(self.depth, range.clone(), self.all[&own].this.clone());
        if self.cuts > Cuts::Never {
            self.list_pages_to_cut(&mut self.all[&own].lock()?, range.clone());
        }
        let block = self.all[&own].lock()?.add_pages(class, (range.clone(), group), &self.shelf);
        self.with(own, |_| ())?;
        Ok(Taken { lane: own, class, block, range, group, has_a_free_end: false, next_epoch: 0 })
    }

    /// Takes `pieces` for the lane `own`, and adds them to `all`. That lane's stream first waits, on
    /// the device, for those that another stream may still use. Says whether all were still idle.
    pub(super) fn take_for(
        &mut self,
        own: LaneId,
        pieces: &[Piece],
        all: &mut Vec<Taken>,
    ) -> Result<bool> {
        let mut awaited = BTreeMap::new();
        for piece in pieces.iter().filter(|piece| piece.readiness == Readiness::Fenced) {
            awaited
                .entry(piece.lane)
                .and_modify(|epoch: &mut u64| *epoch = piece.epoch.max(*epoch))
                .or_insert(piece.epoch);
        }
        let mut points = Vec::new();
        for (lane, epoch) in awaited {
            points.extend(self.all[&lane].lock()?.point(epoch));
        }
        if points.iter().any(|point| point.fence().is_none()) {
            return Ok(false);
        }
        let mut after_waits = 0;
        if !points.is_empty() {
            after_waits = self.all[&own].lock()?.wait_on_device(&points)?;
            self.stats.device_wait_count += points.len() as u64;
        }
        let kind = |piece: &Piece| (piece.lane, piece.class, piece.tier);
        for run in pieces.chunk_by(|a, b| a.adjoins(b) && kind(a) == kind(b)) {
            let Some(taken) = self.take(run, Some(own))? else { return Ok(false) };
            let waited = run.iter().any(|piece| piece.readiness == Readiness::Fenced);
            all.push(Taken { next_epoch: if waited { after_waits } else { 0 }, ..taken });
        }
        Ok(true)
    }

    /// Moves what was taken for the lane `own` to its heap `class`.
    pub(super) fn transfer(&mut self, taken: Taken, own: LaneId, class: Class) -> Result<Taken> {
        if (taken.lane, taken.class) == (own, class) {
            return Ok(taken);
        }
        if taken.lane != own {
            self.shelf.stamp(taken.range.clone(), taken.next_epoch);
        }
        self.with(taken.lane, |lane| lane.remove_pages(taken.class, taken.block))?;
        self.add(own, class, taken.range, taken.group)
    }

    /// Gives `own` the pages of the lanes that nobody can allocate on, so that those can be
    /// forgotten. It also gets back the device's pages that its spills have taken, so that its free
    /// blocks are whole again. Says whether there were any.
    pub(super) fn adopt_abandoned_pages(&mut self, own: LaneId) -> Result<bool> {
        let mut pages = Vec::new();
        let Lane { pool, stream, .. } = &*self.all[&own];
        let of_spills = self.by_key.get(&PoolId { spills: true, ..*pool }.lane_key(stream));
        for id in self.shelf.lanes.abandoned.iter().chain(of_spills) {
            if self.shelf.lanes[id].page_bytes > 0 && *id != own {
                let lane = self.all[id].lock()?;
                pages.extend(lane.blocks.runs().flat_map(|run| self.passed().pieces(run)));
            }
        }
        for run in pages.chunk_by(|a, b| a.adjoins(b) && (a.lane, a.class) == (b.lane, b.class)) {
            if let Some(taken) = self.take(run, Some(own))? {
                let class = if run[0].small { Class::Small } else { Class::Large };
                self.transfer(taken, own, class).and_then(|taken| self.put_back([taken]))?;
            }
        }
        self.forget_empty_lanes();
        Ok(!pages.is_empty())
    }

    /// Makes one lane's stream wait, on the device, for a pending block. Says whether there was one.
    pub(super) fn wait_for_a_pending_block(&mut self, in_use: &Stream<B>) -> Result<bool> {
        let (gate, mut found) = (self.gate.clone(), false);
        let pass = gate.enter();
        self.each_awake(|lane| {
            found = found
                || (lane.can_be_fenced(Some(in_use), pass.as_ref())
                    && lane.wait_for_a_pending_block()?);
            Ok(())
        })?;
        self.stats.device_wait_count += u64::from(found);
        Ok(found)
    }

    /// The points that could each make some memory available: the oldest behind an idle page of `tier`
    /// in each lane, and then those of pending blocks.
    pub(super) fn oldest_points(&self, tier: Tier) -> Result<Vec<StreamPoint<B>>> {
        let mut oldest = BTreeMap::new();
        for page in Idle::new(&self.shelf, None, Readiness::Unfenced).in_tier(tier).pages() {
            if page.readiness != Readiness::Passed {
                let epoch = oldest.entry(page.lane).or_insert(page.epoch);
                *epoch = page.epoch.min(*epoch);
            }
        }
        let (mut of_pages, mut of_blocks) = (Vec::new(), Vec::new());
        for id in &self.awake {
            let lane = self.all[id].lock()?;
            of_pages.extend(oldest.get(id).and_then(|&epoch| lane.point(epoch)));
            of_blocks.extend(lane.points_of_pending_blocks());
        }
        Ok([of_pages, of_blocks].concat())
    }
}

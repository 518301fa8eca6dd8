//! The driver lock, and the calls under it that give pages and addresses back.

use std::ops::Range;

use pageloom_hal::{PhysicalMemory, Result};

use super::Engine;
use super::idle::{Claim, Idle};
use super::state::State;
use crate::base::{AllocatorBackend, MutexGuard};
use crate::owners;
use crate::pages::{Alias, Mapper, Zone};
use crate::policy::Readiness;
use crate::stream::Permit;

/// Its holder alone chooses addresses and calls the driver. The state lock is never held across such a call.
pub(super) struct Driver<'a, B: AllocatorBackend> {
    pub engine: &'a Engine<B>,
    pub mapper: MutexGuard<'a, Mapper<B>>,
    /// An unmap that waits for the device needs this permit. No announced capture begins while the permit is held.
    pub permit_to_unmap: Option<Permit>,
}

impl<'a, B: AllocatorBackend> Driver<'a, B> {
    pub(super) fn may_unmap(&self) -> bool {
        self.permit_to_unmap.is_some() || !self.engine.unmap_waits()
    }

    /// Takes the state lock too.
    pub(super) fn state(&self) -> Result<MutexGuard<'a, State<B>>> {
        let mut state = self.engine.state()?;
        state.space.set_stuck(self.mapper.stuck());
        Ok(state)
    }

    /// Makes calls of the driver's, and counts their time.
    pub(super) fn call<T>(&mut self, calls: impl FnOnce(&mut Mapper<B>) -> T) -> T {
        self.engine.driver_time.measure(|| calls(&mut self.mapper))
    }

    /// Asks the driver how much could be held, where its answer can be trusted or a setting needs it.
    pub(super) fn ask_device_limit(&self) -> usize {
        let Engine { settings, ledger, .. } = self.engine;
        // An integrated GPU's free memory leaves out the page cache, and an upstream may have room of its own.
        let is_reliable = !ledger.device.is_integrated() && settings.chunks.is_none();
        let is_needed = settings.headroom_bytes > 0 || settings.soft_headroom_bytes > 0;
        if is_reliable || is_needed { ledger.ask_device_limit() } else { usize::MAX }
    }

    /// Reserves a new segment for `zone`, of at least `size` bytes.
    pub(super) fn reserve(&mut self, zone: Zone, size: usize) -> Result<()> {
        let usable = self.call(|mapper| mapper.reserve(size))?;
        owners::add_range(0, usable.clone(), self.engine.this.clone());
        self.state()?.space.add_segment(zone, usable);
        Ok(())
    }

    /// Unmaps claimed pages, which no work uses, from their aliases and their homes. Adds their memory to
    /// `unmapped`. A page that the driver refuses becomes stuck, and does not keep the others.
    pub(super) fn unmap(
        &mut self,
        claims: Vec<Claim>,
        unmapped: &mut Vec<PhysicalMemory<B>>,
    ) -> Result<()> {
        if claims.is_empty() {
            return Ok(());
        }
        let (mut state, mut homes, mut aliases) = (self.state()?, Vec::new(), Vec::new());
        for claim in claims {
            let block = claim.into_block(&mut state);
            let range = state.remove_pages(block);
            aliases.extend(state.aliases.forget_pages(&range));
            homes.push(range);
        }
        drop(state);
        let of_aliases = self.vacate(aliases, &mut Vec::new());
        of_aliases.and(self.vacate(homes, unmapped))
    }

    /// Unmaps `ranges`, which the records no longer have, and makes their addresses vacant.
    pub(super) fn vacate(
        &mut self,
        ranges: Vec<Range<usize>>,
        unmapped: &mut Vec<PhysicalMemory<B>>,
    ) -> Result<()> {
        let mut result = Ok(());
        for range in &ranges {
            result = result.and(self.call(|mapper| mapper.unmap(range.clone(), unmapped)));
        }
        let mut state = self.engine.state()?;
        for range in ranges {
            state.space.vacate(range);
        }
        result
    }

    /// Gives claimed pages, which no work uses, to the driver.
    pub(super) fn release(&mut self, claims: Vec<Claim>) -> Result<()> {
        let mut unmapped = Vec::new();
        let result = self.unmap(claims, &mut unmapped);
        result.and(self.call(|mapper| mapper.release(unmapped)))
    }

    /// Releases those of the idle pages from `list` that no work uses.
    pub(super) fn release_idle(&mut self, list: impl FnOnce(&State<B>) -> Idle) -> Result<()> {
        let mut state = self.state()?;
        let mut idle = list(&state);
        idle.runs.retain(|run| run.to_unmap == Readiness::Now);
        let claims = idle.claim(&mut state, &idle.runs);
        drop(state);
        if claims.is_empty() { Ok(()) } else { self.release(claims) }
    }

    /// Releases what can serve no request: stuck pages, and the idle pages of arenas that discard them.
    pub(super) fn sweep(&mut self) -> Result<()> {
        self.mapper.retry_stuck();
        self.release_idle(Idle::to_discard)
    }

    /// Unmaps aliases that no work uses, until at most `keep` mappings are left. Returns how many
    /// mappings went.
    pub(super) fn evict_aliases(&mut self, keep: usize) -> Result<usize> {
        let mut state = self.state()?;
        let State { aliases, arenas, .. } = &mut *state;
        let is_unused = |&Alias { last_use: (id, epoch), .. }: &Alias| {
            arenas.get(id).is_none_or(|arena| arena.timeline.is_complete(epoch))
        };
        let (evicted, mut unmapped) = (aliases.evict(keep, is_unused), Vec::new());
        drop(state);
        self.vacate(evicted, &mut unmapped).map(|()| unmapped.len())
    }

    /// Gives back the addresses of the segments that have no page.
    pub(super) fn free_vacant_segments(&mut self) -> Result<()> {
        let vacant = self.state()?.space.take_vacant_segments();
        for usable in vacant {
            owners::remove_range(0, usable.clone());
            self.call(|mapper| mapper.free_segment(usable.start));
        }
        Ok(())
    }
}

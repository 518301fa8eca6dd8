//! Live blocks, found by their address.

use pageloom_hal::Stream;

use super::{Class, Lane, LaneState, Locked, Place, Placed};
use crate::AllocatorBackend;
use crate::fit::Tenant;
use crate::owners::{Blocks, Owner};
use crate::resource::ResourceId;

impl<B: AllocatorBackend> LaneState<B> {
    /// The live block around `address`.
    fn tenant(&self, address: usize) -> Option<(Place, Tenant)> {
        let at_home = |class| {
            let (block, tenant) = self.arenas[class as usize].tenant(address)?;
            Some((Place::Home(class, block), tenant))
        };
        at_home(Class::Small)
            .or_else(|| self.tenant_in_a_view(address))
            .or_else(|| at_home(Class::Large))
    }

    fn tenant_in_a_view(&self, address: usize) -> Option<(Place, Tenant)> {
        let tenant = self.stitched.range(..=address).next_back()?.1.tenant?;
        (address - tenant.start < tenant.len.max(1)).then_some((Place::View, tenant))
    }

    /// A right guess of its `size` finds it sooner.
    #[inline(always)]
    fn raw_block(&self, address: usize, size: usize) -> Option<(Placed, usize)> {
        let class = self.class_of(size);
        let (place, tenant) = match self.arenas[class as usize].guess_tenant(address, size) {
            Some((block, tenant)) => (Place::Home(class, block), tenant),
            None => self.tenant(address)?,
        };
        (tenant.raw && tenant.start == address).then_some((Placed { place, address }, tenant.len))
    }

    /// Every live block.
    pub(crate) fn tenants(&self) -> impl Iterator<Item = Tenant> {
        let at_home = self.arenas.iter().flat_map(|arena| arena.tenants());
        at_home.chain(self.stitched.values().filter_map(|stitched| stitched.tenant))
    }
}

/// What a raw block's free must wait for, besides its own stream and those that were recorded.
pub(crate) enum Behind<'a, B: AllocatorBackend> {
    Nothing,
    Stream(&'a Stream<B>),
    /// The end of a fixed domain.
    Domain(ResourceId),
}

impl<B: AllocatorBackend> Lane<B> {
    /// Frees the raw block that starts at `address`. Returns its length, or `None` if this lane has
    /// no such block.
    #[inline]
    pub(crate) fn free_raw(
        &self,
        address: usize,
        size: usize,
        behind: &Behind<'_, B>,
    ) -> Option<usize> {
        let mut lane = self.lock().ok()?;
        let (placed, len) = lane.raw_block(address, size)?;
        if lane.recorded.is_empty() && matches!(behind, Behind::Nothing) {
            lane.free(placed, len, &[]);
            lane.unlock_after_a_free();
            return Some(len);
        }
        lane.free_behind_others(placed, len, behind);
        Some(len)
    }

    /// Notes that the raw block at `address` is used on `stream` too. Says whether there is one.
    pub(crate) fn record_raw(&self, address: usize, stream: &Stream<B>) -> bool {
        let Some(mut lane) = self.lock().ok().filter(|lane| lane.raw_block(address, 0).is_some())
        else {
            return false;
        };
        if *stream != self.stream {
            add_other(lane.recorded.entry(address).or_default(), &self.stream, stream);
        }
        true
    }
}

impl<B: AllocatorBackend> Locked<'_, B> {
    #[inline(never)]
    fn free_behind_others(mut self, placed: Placed, len: usize, behind: &Behind<'_, B>) {
        let mut others = self.recorded.remove(&placed.address).unwrap_or_default();
        match *behind {
            Behind::Domain(keeper) if !self.lane.domain.is_fixed() => {
                return self.keep(keeper, placed, len);
            }
            Behind::Stream(stream) => add_other(&mut others, &self.lane.stream, stream),
            _ => {}
        }
        self.free(placed, len, &others);
        self.unlock_after_a_free();
    }
}

/// Adds `stream` to the `others` that use a block of the stream `own`, unless it is no news.
pub(crate) fn add_other<B: AllocatorBackend>(
    others: &mut Vec<Stream<B>>,
    own: &Stream<B>,
    stream: &Stream<B>,
) {
    if stream != own && !others.contains(stream) {
        others.push(stream.clone());
    }
}

impl<B: AllocatorBackend> Blocks for Lane<B> {
    fn around(&self, address: usize) -> Option<Owner> {
        let (_, tenant) = self.lock().ok()?.tenant(address)?;
        Some(self.owner.at(tenant.start, tenant.len))
    }
}

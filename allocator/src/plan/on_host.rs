//! The plan of a block that stands on host pages: wholly under a host tag, and otherwise for the part
//! that the device has no room for.

use super::idle::{bytes_of, enough};
use super::planner::Planner;
use super::{
    Ask, Idle, Piece, Placement, Policy, Readiness, Shelf, Site, Step, Zone, side_by_side,
};
use crate::base::{Class, Tier};

/// Whether a spilled block could have a page of the device's, idle or new.
pub(crate) fn device_has_a_page(ask: &Ask, shelf: &Shelf, policy: &Policy) -> bool {
    let mut idle = Idle::new(shelf, Some(ask.lane), Readiness::Ordered).pages();
    ask.counts.held <= ask.counts.cap
        && (ask.counts.room >= policy.settings.granule || idle.next().is_some())
}

/// The next step for a block whose host pages are of `tier`. Up to `host_room` bytes may be new.
///
/// The block gets, in this order, the device's idle pages, new ones, idle host pages and new ones. So
/// the unused end of its last page is the host's.
pub(crate) fn plan_on_host(
    ask: &Ask,
    shelf: &Shelf,
    policy: &Policy,
    (tier, host_room): (Tier, usize),
) -> Step {
    let planner = Planner { ask, shelf, policy, budget: policy.budget(0) };
    let granule = policy.settings.granule;
    // A lane sees the free ends of its large heap, and a small block must not take those.
    let own = (ask.class == Class::Large).then_some(ask.lane);
    let on_device = Idle::new(shelf, own, Readiness::Ordered);
    let on_host = on_device.in_tier(tier);
    let uses_the_device = tier == Tier::Spill && device_has_a_page(ask, shelf, policy);
    let in_place = match uses_the_device {
        true => planner.spill_in_a_view(on_device, host_room),
        false => planner.take_a_run(on_host),
    };
    if let Some(step) = in_place {
        return step;
    }

    let movable = |idle| Idle { readiness: Readiness::Passed, ..idle }.pages().rev();
    let device_pages = || uses_the_device.then(|| movable(on_device)).into_iter().flatten();
    // The last page that moves may be larger than what is missing.
    let largest = device_pages().chain(movable(on_host)).map(|page| page.size()).max();
    let margin = largest.unwrap_or(0).saturating_sub(granule);
    let window = planner.window(if uses_the_device { on_device } else { on_host }, margin);
    let can_go = |page: &Piece| !window.builds_on(page);

    let from_device = enough(device_pages().filter(can_go), window.need);
    let missing = window.need.saturating_sub(bytes_of(&from_device));
    let room = if uses_the_device { ask.counts.room / granule * granule } else { 0 };
    let new_on_device = missing.min(room);
    let from_host = enough(movable(on_host).filter(can_go), missing - new_on_device);
    let new_on_host = (missing - new_on_device).saturating_sub(bytes_of(&from_host));
    if new_on_host > host_room {
        return Step::Full;
    }
    let Some(hole) = window.hole else {
        return Step::Reserve { zone: Zone::Large, size: window.need + margin };
    };

    let sizes = [bytes_of(&from_device), new_on_device, bytes_of(&from_host), new_on_host];
    let start =
        if window.above.is_empty() { hole.start } else { hole.end - sizes.iter().sum::<usize>() };
    let parts = side_by_side(start, sizes);
    let moves =
        [(from_device, parts[0].start), (from_host, parts[2].start)].map(|(pages, start)| {
            let homes = side_by_side(start, pages.iter().map(Piece::size));
            pages.into_iter().zip(homes).map(|(page, home)| (page, home.start)).collect::<Vec<_>>()
        });
    let lowest = window.below.first().map_or(start, |piece| piece.start);
    Step::Place(Placement {
        take: [window.below, window.above].concat(),
        moves: moves.concat(),
        create: side_by_side(parts[1].start, vec![granule; new_on_device / granule]),
        create_on_host: (new_on_host > 0).then(|| (parts[3].clone(), tier)),
        site: Site::At(lowest.next_multiple_of(ask.request.alignment)),
        ..Placement::default()
    })
}

impl<'a> Planner<'a> {
    /// Shows all that the device has left, and host pages behind that, in one view. No page leaves its
    /// home, so the job's other steps keep their views, and the same spill later finds this one.
    fn spill_in_a_view(&self, on_device: Idle<'a>, host_room: usize) -> Option<Step> {
        let (space, granule) = (&self.shelf.space, self.policy.settings.granule);
        let size = self.size_in_a_view().filter(|_| self.ask.shortage.is_none())?;
        let (on_host, room) =
            (on_device.in_tier(Tier::Spill), self.ask.counts.room / granule * granule);
        let from_device = enough(on_device.pages(), size);
        let missing = size.checked_sub(bytes_of(&from_device) + room).filter(|&it| it > 0)?;
        let missing = missing.next_multiple_of(granule);

        let is_as_good = |placement: &Placement| {
            let of_the_host = placement.take.iter().filter(|page| page.tier == Tier::Spill);
            let last = placement.take.last();
            of_the_host.count() * granule <= missing
                && last.is_some_and(|it| it.tier == Tier::Spill)
        };
        let page_at = |home: &_| on_device.page_at(home).or_else(|| on_host.page_at(home));
        let mut old = self.shelf.views.iter().filter_map(|view| view.placement(size, page_at));
        if let Some(placement) = old.find(is_as_good) {
            return Some(Step::Place(placement));
        }

        let from_host = enough(on_host.pages(), missing);
        let new_on_host = missing - bytes_of(&from_host);
        // A view shows new pages last, and the device's must come before the host's.
        if !self.can_map_a_view() || new_on_host > host_room || (room > 0 && !from_host.is_empty())
        {
            return None;
        }
        let (created, total) = (room + new_on_host, size.next_multiple_of(granule));
        let hole = if created > 0 { space.hole_for(Zone::Large, created) } else { Some(0..0) };
        let Some(hole) = hole else {
            return Some(Step::Reserve { zone: Zone::Large, size: created });
        };
        let Some(view) = space.hole_for(Zone::Views, total) else {
            return Some(Step::Reserve { zone: Zone::Views, size: total });
        };
        let on_host = hole.start + room..hole.start + created;
        Some(Step::Place(Placement {
            take: [from_device, from_host].concat(),
            create: side_by_side(hole.start, self.page_sizes(room, room)?),
            create_on_host: (new_on_host > 0).then_some((on_host, Tier::Spill)),
            site: Site::NewView(view.start),
            ..Placement::default()
        }))
    }
}

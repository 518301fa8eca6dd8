//! Chooses the pages for a request that no free block of its arena fits.

use std::cmp::Reverse;
use std::ops::Range;

use super::table::{Heap, MEDIUM, SMALL, Table};

/// Even at the limit, an alias may be this much longer than its block. Otherwise a block whose size changes
/// at each step would never find a cached alias.
const LEAST_WASTED_SHARE: f64 = 1.0 / 128.0;

/// What must happen before an idle page can be used or unmapped. The cheapest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Readiness {
    Now,
    /// The request's stream must wait for a fence, on the device.
    AfterStreamWait,
    AfterHostWait,
    Never,
}

/// Idle pages of one heap that lie side by side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub range: Range<usize>,
    pub heap: Heap,
    pub to_use: Readiness,
    pub to_unmap: Readiness,
    /// No block can reach into it from below.
    pub starts_chunk: bool,
    /// The caller's own name for the free block that it lies in.
    pub source: usize,
}

/// A request, and what it may do.
#[derive(Clone, Debug)]
pub(crate) struct Ask<'a> {
    pub table: &'a Table,
    /// The bytes that hold the block wherever they start.
    pub size: usize,
    /// The part of `size` that is there for its alignment. A block starts where its alias does, and needs none there.
    pub padding: usize,
    pub heap: Heap,
    /// A free block of the request's arena that new pages can extend. It may be empty.
    pub tail: Range<usize>,
    pub held: usize,
    /// The most bytes of pages that have been in use, with this request.
    pub peak: usize,
    pub budget: usize,
    /// Idle pages are released to stay within this. It is the budget, unless an unmap is costly.
    pub release_above: usize,
    /// The most that can be held.
    pub limit: usize,
    pub may_alias: bool,
    pub longest_wait: Readiness,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    /// The idle pages that the block gets, in the order of its bytes.
    pub take: Vec<Run>,
    /// The idle pages that go back to the driver first.
    pub release: Vec<Run>,
    /// The bytes of new pages, by heap. They follow those that are taken.
    pub create: Vec<(Heap, usize)>,
    pub site: Site,
}

/// Where a block lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Site {
    /// At its pages' own addresses, which are side by side.
    #[default]
    Home,
    /// The same, and it begins in the tail.
    Tail,
    CachedAlias(usize),
    NewAlias,
    /// On new pages that no other block will use. `on_host` bytes at its end are spilled.
    SingleUse {
        on_host: usize,
    },
}

impl Plan {
    pub(crate) fn calls_the_driver(&self) -> bool {
        let maps = matches!(self.site, Site::NewAlias | Site::SingleUse { .. });
        maps || !self.create.is_empty() || !self.release.is_empty()
    }
}

/// Returns the first of these that works. `runs` are in order of address. `cached_alias` finds an alias
/// that is long enough, and whose pages can all be used after the wait that it is given.
pub(crate) fn plan(
    ask: &Ask,
    runs: &[Run],
    cached_alias: impl Fn(Readiness) -> Option<Plan>,
) -> Option<Plan> {
    let page = ask.table.page_bytes(ask.heap);
    // 1. Create pages, within the budget. The arena keeps them, so the next such request is a hit.
    if ask.held + ask.growth(ask.heap) <= ask.budget.min(ask.limit) {
        return grow(ask, ask.heap, &[], Readiness::Now);
    }
    for wait in ask.waits() {
        // 2. Take an idle run where it lies: of the heap's own page size, or else of a smaller one.
        let of_equal_pages = take_in_place(ask, runs, wait, |its_page| its_page == page);
        if let Some(plan) =
            of_equal_pages.or_else(|| take_in_place(ask, runs, wait, |its_page| its_page < page))
        {
            return Some(plan);
        }
        if ask.may_alias && ask.heap != SMALL {
            let wastes = [ask.most_waste(), ask.table.page_bytes(SMALL) - 1];
            // 3. Reuse a cached alias. 4. Alias idle pages, and create the remainder.
            if let Some(plan) = cached_alias(wait)
                .or_else(|| wastes.into_iter().find_map(|waste| new_alias(ask, runs, wait, waste)))
            {
                return Some(plan);
            }
        }
        // 5. Create pages in the place of idle ones. At the limit, smaller pages may still fit.
        for heap in [ask.heap, ask.smallest_pages()] {
            if let Some(plan) = grow(ask, heap, runs, wait) {
                return Some(plan);
            }
        }
    }
    None
}

/// Makes room for `ask.size` bytes that lie in no heap.
pub(crate) fn plan_release(ask: &Ask, runs: &[Run]) -> Option<Plan> {
    let release =
        ask.waits().find_map(|wait| pages_to_release(ask, ask.size, runs.iter(), wait))?;
    Some(Plan { release, ..Plan::default() })
}

/// Takes idle bytes where they lie. That is all that can be done with chunks.
pub(crate) fn plan_in_place(ask: &Ask, runs: &[Run]) -> Option<Plan> {
    ask.waits().find_map(|wait| take_in_place(ask, runs, wait, |_| true))
}

/// Gives a block new pages of its own: all that the device has left, and up to `host_room` bytes of host
/// pages for the rest.
pub(crate) fn plan_single_use(ask: &Ask, runs: &[Run], host_room: usize) -> Option<Plan> {
    let (table, size) = (ask.table, ask.table.round_up(ask.size, SMALL));
    let idle = bytes_of(runs.iter().filter(|run| run.to_unmap <= ask.longest_wait));
    let on_device =
        table.round_down(ask.limit.saturating_add(idle).saturating_sub(ask.held), SMALL).min(size);
    let release =
        pages_to_release(ask, on_device, runs.iter(), ask.longest_wait).unwrap_or_default();
    let large = table.round_down(on_device, ask.heap);
    let create = vec![(ask.heap, large), (SMALL, on_device - large)];
    let site = Site::SingleUse { on_host: size - on_device };
    (size - on_device <= host_room).then_some(Plan { take: Vec::new(), release, create, site })
}

impl<'a> Ask<'a> {
    /// A request for `size` bytes that lie in no heap. It may not wait.
    pub(crate) fn for_room(
        table: &'a Table,
        size: usize,
        held: usize,
        budget: usize,
        limit: usize,
    ) -> Self {
        let (heap, tail, longest_wait) = (SMALL, 0..0, Readiness::Now);
        Self {
            table,
            size,
            padding: 0,
            heap,
            tail,
            held,
            peak: 0,
            budget,
            release_above: budget,
            limit,
            may_alias: false,
            longest_wait,
        }
    }

    fn waits(&self) -> impl Iterator<Item = Readiness> {
        let all = [Readiness::Now, Readiness::AfterStreamWait, Readiness::AfterHostWait];
        all.into_iter().filter(|wait| *wait <= self.longest_wait)
    }

    /// The most bytes of an alias's pages that may lie behind the block, where no other block can use them.
    /// If every block wasted this share of its size, the job's peak would just fit the limit.
    pub(crate) fn most_waste(&self) -> usize {
        let spare_share = self.limit.saturating_sub(self.peak) as f64 / self.peak.max(1) as f64;
        let waste = self.size as f64 * spare_share.max(LEAST_WASTED_SHARE);
        (waste as usize).max(self.table.page_bytes(MEDIUM) - 1)
    }

    /// The heap that the block gets pages of where the limit leaves no room for its own heap's.
    fn smallest_pages(&self) -> Heap {
        self.table.heap_with_pages_of(SMALL, self.heap)
    }

    /// The bytes of new pages of `heap` that the block needs if it gets no idle page.
    fn growth(&self, heap: Heap) -> usize {
        let tail = if heap == self.heap { self.tail.len() } else { 0 };
        self.table.round_up(self.size - tail, heap)
    }
}

/// Takes the start of the shortest stretch of neighbouring runs that is long enough.
fn take_in_place(
    ask: &Ask,
    runs: &[Run],
    wait: Readiness,
    is_wanted: impl Fn(usize) -> bool,
) -> Option<Plan> {
    let page_of = |run: &Run| ask.table.page_bytes(run.heap);
    let is_usable = |run: &Run| run.to_use <= wait && is_wanted(page_of(run));
    let stretches = runs.chunk_by(|low, high| {
        let are_alike = is_usable(low) && is_usable(high) && page_of(low) == page_of(high);
        are_alike && low.range.end == high.range.start && !high.starts_chunk
    });
    let fitting = stretches.filter(|it| is_usable(&it[0]) && bytes_of(it.iter()) >= ask.size);
    let stretch = fitting.min_by_key(|it| bytes_of(it.iter()))?;
    Some(Plan { take: first_pages(ask, stretch.iter(), ask.size), ..Plan::default() })
}

/// Aliases idle pages, and creates what they lack. The largest pages and the longest runs come first,
/// since each page costs two calls. Smaller pages make up the block's end, so that at most `waste` bytes
/// lie behind it.
fn new_alias(ask: &Ask, runs: &[Run], wait: Readiness, waste: usize) -> Option<Plan> {
    let (table, mut missing) = (ask.table, ask.size - ask.padding);
    let pages_for = |missing: usize, heap| {
        let enough = table.round_up(missing, heap);
        if enough - missing <= waste { enough } else { table.round_down(missing, heap) }
    };
    let is_usable =
        |run: &Run| run.to_use <= wait && table.page_bytes(run.heap) <= table.page_bytes(ask.heap);
    let (mut take, mut rest) = (Vec::new(), runs.to_vec());
    rest.sort_by_key(|run| Reverse((table.page_bytes(run.heap), run.range.len())));
    for run in rest.iter_mut().filter(|run| is_usable(run)) {
        let bytes = pages_for(missing, run.heap).min(run.range.len());
        if bytes > 0 {
            take.push(Run { range: run.range.start..run.range.start + bytes, ..run.clone() });
            run.range.start += bytes;
            missing = missing.saturating_sub(bytes);
        }
    }
    if missing == 0 {
        return Some(Plan { take, site: Site::NewAlias, ..Plan::default() });
    }
    // An alias is no use if new pages at the tail need no more memory.
    if bytes_of(take.iter()) <= ask.tail.len() && grow(ask, ask.heap, runs, wait).is_some() {
        return None;
    }
    let mut create = Vec::new();
    for heap in (SMALL..=ask.heap).rev() {
        let bytes = pages_for(missing, heap);
        if bytes > 0 {
            create.push((heap, bytes));
            missing = missing.saturating_sub(bytes);
        }
    }
    rest.retain(|run| !run.range.is_empty());
    let release =
        pages_to_release(ask, create.iter().map(|(_, bytes)| bytes).sum(), rest.iter(), wait)?;
    Some(Plan { take, release, create, site: Site::NewAlias })
}

/// Creates pages of `heap` for all of the block that the tail does not hold.
fn grow(ask: &Ask, heap: Heap, runs: &[Run], wait: Readiness) -> Option<Plan> {
    let uses_tail = heap == ask.heap && !ask.tail.is_empty();
    let others = runs.iter().filter(|run| !(uses_tail && ask.tail.contains(&run.range.start)));
    let release = pages_to_release(ask, ask.growth(heap), others, wait)?;
    let site = if uses_tail { Site::Tail } else { Site::Home };
    Some(Plan { take: Vec::new(), release, create: vec![(heap, ask.growth(heap))], site })
}

/// The pages to release so that `size` new bytes stay within the limit, and within the budget as far as
/// that needs no wait.
///
/// Pages that are too large for the request go first, the smallest of them before the others. Large pages
/// are the ones to keep, since no page is ever traded for a larger one.
fn pages_to_release<'a>(
    ask: &Ask,
    size: usize,
    runs: impl Iterator<Item = &'a Run>,
    wait: Readiness,
) -> Option<Vec<Run>> {
    let over = |most: usize| ask.held.saturating_add(size).saturating_sub(most);
    let mut runs: Vec<_> = runs.filter(|run| run.to_unmap < Readiness::Never).collect();
    runs.sort_by_key(|run| {
        (run.heap <= ask.heap, run.heap, run.to_unmap, Reverse(run.range.start))
    });
    // Busy pages count towards the budget, since a later miss can release them. No larger page goes instead.
    let (mut above_the_budget, mut above_the_limit) = (over(ask.release_above), over(ask.limit));
    let mut release = Vec::new();
    for readiness in ask.waits().filter(|readiness| *readiness <= wait) {
        for run in &runs {
            let wanted = ask.table.round_up(above_the_budget.max(above_the_limit), run.heap);
            let bytes = wanted.min(run.range.len());
            above_the_budget = above_the_budget.saturating_sub(bytes);
            if run.to_unmap == readiness && bytes > 0 {
                release.push(Run { range: run.range.end - bytes..run.range.end, ..(*run).clone() });
                above_the_limit = above_the_limit.saturating_sub(bytes);
            }
        }
    }
    (above_the_limit == 0).then_some(release)
}

/// The first whole pages of `runs` that come to `size` bytes, or all of them.
fn first_pages<'a>(ask: &Ask, runs: impl Iterator<Item = &'a Run>, mut size: usize) -> Vec<Run> {
    let mut pages = Vec::new();
    for run in runs {
        if size == 0 {
            break;
        }
        let bytes = ask.table.round_up(size, run.heap).min(run.range.len());
        pages.push(Run { range: run.range.start..run.range.start + bytes, ..run.clone() });
        size = size.saturating_sub(bytes);
    }
    pages
}

fn bytes_of<'a>(runs: impl Iterator<Item = &'a Run>) -> usize {
    runs.map(|run| run.range.len()).sum()
}

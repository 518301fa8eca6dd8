//! The planner on a shelf that is drawn as text, with no backend.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};

use pageloom_hal::MemoryKind;

use super::*;
use crate::base::{PoolKind, Settings};
use crate::fit::{Block, Heap, UNIT};

const PAGE: usize = 2 << 20;
/// Where each zone's segment starts.
const VIEWS: usize = 1 << 44;
const SMALL: usize = 2 << 44;
const LARGE: usize = 3 << 44;
const OWN: LaneId = 1;

/// The lanes' heaps, as far as a plan needs them.
struct Model {
    shelf: Shelf,
    policy: Policy,
    heaps: HashMap<(LaneId, usize), Heap>,
    cap: usize,
}

impl Model {
    fn new(cap: usize, aliasing: bool, page_bytes: Option<usize>) -> Self {
        let settings = Settings {
            device_order: false,
            cap_bytes: cap,
            headroom_bytes: 0,
            soft_headroom_bytes: 0,
            spill_bytes: 0,
            spill_ahead_bytes: 0,
            spills_quietly: false,
            slack: 0.01,
            max_slack: 0.1,
            page_bytes,
            aliasing,
            max_spare_mappings: usize::MAX,
            waits: Some(true),
            guard: false,
            granule: PAGE,
            page_alignment: PAGE,
            chunks: None,
            exportable: false,
            kind: MemoryKind::Device,
        };
        let mut shelf = Shelf::default();
        for (zone, start) in [(Zone::Views, VIEWS), (Zone::Small, SMALL), (Zone::Large, LARGE)] {
            shelf.space.add_segment(zone, start..start + (1 << 43));
        }
        shelf.lanes.insert(OWN, LaneFacts::default());
        Self { shelf, policy: Policy::new(settings), heaps: HashMap::new(), cap }
    }

    /// One page for each letter. `#` is live, and `.` is vacant. The others are idle: `o` in the
    /// asking lane, and `w` there behind its own work; `p` in another lane, `f` there behind a
    /// fence, and `u` behind none; `x` in a fixed pool.
    fn drawn(pages: &str, room: usize, aliasing: bool) -> Self {
        let held = pages.replace('.', "").len();
        let mut model = Self::new((held + room) * PAGE, aliasing, Some(PAGE));
        let fixed = LaneFacts { kind: PoolKind::Fixed, is_pinned: true, ..LaneFacts::default() };
        model.shelf.lanes.insert(2, LaneFacts { fenced: 1, ..LaneFacts::default() });
        model.shelf.lanes.insert(3, fixed);
        for (index, letter) in pages.chars().enumerate().filter(|(_, letter)| *letter != '.') {
            let home = LARGE + index * PAGE..LARGE + (index + 1) * PAGE;
            let (lane, epoch) = match letter {
                '#' | 'o' => (OWN, 0),
                'w' => (OWN, 1),
                'x' => (3, 0),
                _ => (2, "pfu".find(letter).unwrap() as u64),
            };
            model.shelf.add_page(home.clone(), Tier::Device);
            model.shelf.stamp(home.clone(), epoch);
            let block = model.heap(lane, Class::Large).add(home, 0);
            match letter {
                '#' => model.change(OWN, |it| it.live_bytes += PAGE),
                _ => _ = model.heap(lane, Class::Large).free(block),
            }
        }
        model.report();
        model
    }

    fn heap(&mut self, lane: LaneId, class: Class) -> &mut Heap {
        self.heaps.entry((lane, class as usize)).or_insert_with(Heap::new)
    }

    fn change(&mut self, lane: LaneId, change: impl FnOnce(&mut LaneFacts)) {
        let mut facts = self.shelf.lanes[&lane];
        change(&mut facts);
        self.shelf.lanes.insert(lane, facts);
    }

    fn report(&mut self) {
        let changes = self.heaps.iter_mut().map(|(&key, heap)| (key, heap.take_changes(PAGE)));
        let changes: Vec<_> = changes.collect();
        changes
            .iter()
            .flat_map(|(_, it)| &it.gone)
            .for_each(|&start| self.shelf.remove_free(start));
        for ((lane, class), changes) in changes {
            changes.new.into_iter().for_each(|it| self.shelf.add_free(lane, Class::ALL[class], it));
            let heaps = self.heaps.iter().filter(|((of, _), _)| *of == lane);
            let bytes = heaps.map(|it| it.1.bytes()).sum();
            self.change(lane, |it| it.page_bytes = bytes);
        }
    }

    fn held(&self) -> usize {
        self.heaps.values().map(Heap::bytes).sum()
    }

    fn ask(&self, len: usize) -> Ask {
        let (held, cap) = (self.held(), self.cap);
        Ask {
            request: Request::new(len, UNIT, false).unwrap(),
            lane: OWN,
            class: if len <= PAGE / 2 { Class::Small } else { Class::Large },
            counts: Counts {
                held,
                own_memory: 0,
                cap,
                soft_cap: usize::MAX,
                is_capped: true,
                room: cap - held,
            },
            may_wait: true,
            cuts: Cuts::Never,
            shortage: None,
            first_way: 0,
        }
    }

    /// The first step that changes pages, where no lane has a block to offer.
    fn plan(&self, mut ask: Ask) -> (usize, Step) {
        loop {
            match plan(&ask, &self.shelf, &self.policy) {
                (way, Step::TryOtherHeap | Step::WaitOnDevice) => ask.first_way = way + 1,
                found => return found,
            }
        }
    }

    /// Serves a request on the one lane, and returns the blocks that its free must give back.
    fn allocate(&mut self, len: usize) -> Vec<(Class, Block)> {
        let Ask { request, class, .. } = self.ask(len);
        let search = |model: &mut Self| {
            let found =
                model.heap(OWN, class).allocate_aligned(request.size(), UNIT, request.size());
            found.map(|(block, _)| vec![(class, block)])
        };
        let blocks = search(self).or_else(|| {
            self.report();
            let (_, Step::Place(placement)) = self.plan(self.ask(len)) else { return None };
            let hand = self.carry_out(&placement, class).into_iter();
            if placement.site != Site::Heap {
                return Some(hand.map(|block| (class, block)).collect());
            }
            hand.for_each(|block| _ = self.heap(OWN, class).free(block));
            search(self)
        });
        self.change(OWN, |it| it.live_bytes += len);
        self.policy.note_in_use(self.shelf.bytes_in_use());
        blocks.expect("the request does not fit")
    }

    fn carry_out(&mut self, placement: &Placement, class: Class) -> Vec<Block> {
        let Placement { take, moves, create, site, .. } = placement;
        for piece in take.iter().chain(moves.iter().map(|(page, _)| page)) {
            let heap = self.heap(OWN, piece.class);
            let block = heap.claim(piece.range()).expect("the piece is not idle");
            heap.remove(block);
        }
        moves.iter().for_each(|(page, _)| self.shelf.remove_pages(page.range()));
        let moved = moves.iter().map(|(page, home)| *home..home + page.size());
        let new: Vec<_> = moved.chain(create.iter().cloned()).collect();
        new.iter().for_each(|home| self.shelf.add_page(home.clone(), Tier::Device));
        let homes: Vec<_> = take.iter().map(Piece::range).chain(new).collect();
        if let Site::NewView(address) = *site {
            self.shelf.add_view(address, homes.clone());
        }
        homes.into_iter().map(|home| self.heap(OWN, class).add(home, 0)).collect()
    }
}

/// A step as text, with each page as its number in the drawing.
fn told(step: &Step) -> String {
    let Step::Place(Placement { take, moves, create, site, .. }) = step else {
        return format!("{step:?}");
    };
    let number = |address: usize| {
        if address < LARGE { "small".into() } else { ((address - LARGE) / PAGE).to_string() }
    };
    let take = take.iter().map(|piece| format!("take {}", number(piece.start)));
    let moves =
        moves.iter().map(|(page, to)| format!("move {} to {}", number(page.start), number(*to)));
    let create = create.iter().map(|home| format!("create {}", number(home.start)));
    let site = match site {
        Site::NewView(_) => Some("map a view".into()),
        Site::OldView(_) => Some("reuse a view".into()),
        _ => None,
    };
    take.chain(moves).chain(create).chain(site).collect::<Vec<_>>().join(", ")
}

#[test]
fn each_shelf_gets_its_cheapest_step() {
    // The pages, the room and the request in pages, whether views can be used, and the step.
    for (pages, room, size, aliasing, expected) in [
        ("", 4, 2, true, "create 0, create 1"),
        ("#ppp#pp#", 4, 2, true, "take 5, take 6"),
        ("#op#", 0, 2, true, "take 1, take 2"),
        ("##o", 4, 2, true, "take 2, create 3"),
        ("o.o#", 1, 3, true, "take 0, take 2, create 1"),
        ("o#o#o#o#", 4, 3, true, "take 0, take 2, take 4, map a view"),
        ("o#w#", 1, 3, true, "take 0, take 2, create 4, map a view"),
        ("oo#o#o#", 0, 3, false, "move 5 to 7, move 3 to 8, move 1 to 9"),
        ("oo.ooo#", 0, 5, false, "take 0, take 1, take 3, take 4, move 5 to 2"),
        ("w#w#", 0, 2, false, "Full"),
        ("#ff#", 2, 2, true, "create 4, create 5"),
        ("#ff#", 0, 2, true, "take 1, take 2"),
        ("f#f#o#", 0, 2, true, "take 4, take 0, map a view"),
        ("#uu#", 0, 2, true, "Full"),
        ("#xx#", 0, 2, true, "Full"),
        ("#p#", 1, 0, true, "create small"),
        ("#p#", 0, 0, true, "take 1"),
    ] {
        let model = Model::drawn(pages, room, aliasing);
        let (_, step) = model.plan(model.ask(size * PAGE));
        assert_eq!(told(&step), expected, "{size} pages on {pages:?} with room for {room}");
    }
}

#[test]
fn enough_idle_pages_serve_a_request_wherever_they_lie() {
    const LEN: u32 = 7;
    for number in 0..3usize.pow(LEN) {
        let letter = |place| ['#', '.', 'p'][number / 3usize.pow(place) % 3];
        let pages: String = (0..LEN).map(letter).collect();
        let idle = pages.matches('p').count();
        for room in [0, 1] {
            let model = Model::drawn(&pages, room, false);
            for size in 1..=idle + room {
                let (_, step) = model.plan(model.ask(size * PAGE));
                assert_ne!(step, Step::Full, "{size} pages on {pages:?} with room for {room}");
            }
            // A spill of one page more needs just one of the host's.
            let ask = model.ask((idle + room + 1) * PAGE);
            let step = plan_on_host(&ask, &model.shelf, &model.policy, (Tier::Spill, PAGE));
            assert_ne!(step, Step::Full, "a spill on {pages:?} with room for {room}");
        }
    }
}

#[test]
fn a_fixed_pool_maps_its_own_pages_again_before_it_grows() {
    for (pages, size, expected) in [
        ("x#x#x#", 4, "take 0, take 2, take 4, create 6, map a view"),
        ("x#xxx", 4, "take 0, take 2, take 3, take 4, map a view"),
        ("x#xxx", 5, "take 2, take 3, take 4, create 5, create 6"),
        ("p#p#p#", 3, "move 4 to 6, move 2 to 7, move 0 to 8"),
    ] {
        let model = Model::drawn(pages, if pages.contains('p') { 0 } else { 8 }, true);
        let ask = Ask { lane: 3, may_wait: false, ..model.ask(size * PAGE) };
        assert_eq!(told(&model.plan(ask).1), expected, "{size} pages on {pages:?}");
    }
}

#[test]
fn streams_are_kept_apart_once_threads_meet_and_only_within_the_limits() {
    // Whether misses meet, the room and the other lane's peak in pages, and the step.
    for (has_met, room, other_peak, expected) in [
        (true, 20, 2, Some("create 42, create 43")),
        (false, 20, 2, None),
        (true, 1, 2, None),
        (true, 20, 9, None),
    ] {
        let mut model = Model::drawn(&format!("pp{}", "#".repeat(40)), room, true);
        (0..1000).for_each(|_| model.policy.note_miss(has_met, false));
        model.policy.settings.max_slack = 0.2;
        model.change(2, |it| it.peak_bytes = other_peak * PAGE);
        let step = plan_apart(&model.ask(2 * PAGE), &model.shelf, &model.policy);
        assert_eq!(step.as_ref().map(told).as_deref(), expected, "{has_met}, {room}, {other_peak}");
        if room > 1 {
            let small = plan_apart(&model.ask(0), &model.shelf, &model.policy);
            assert_eq!(small.as_ref().map(told).as_deref(), expected.and(Some("create small")));
        }
    }
}

#[test]
fn a_stream_that_may_not_wait_gets_no_fenced_page() {
    let model = Model::drawn("#ff#", 0, true);
    assert_eq!(model.plan(Ask { may_wait: false, ..model.ask(2 * PAGE) }).1, Step::Full);
}

#[test]
fn a_view_is_reused_only_while_its_first_pages_are_idle() {
    for (pages, expected) in
        [("o#o###", "take 2, take 0, reuse a view"), ("o###o#", "take 0, take 4, map a view")]
    {
        let mut model = Model::drawn(pages, 0, true);
        model
            .shelf
            .views
            .add(VIEWS, [2, 0, 4].map(|at| LARGE + at * PAGE..LARGE + (at + 1) * PAGE).into());
        assert_eq!(told(&model.plan(model.ask(2 * PAGE)).1), expected);
    }
}

#[test]
fn after_a_refusal_the_next_way_is_tried() {
    let model = Model::drawn("o#o#", 2, true);
    let (mut ask, mut steps) = (model.ask(2 * PAGE), Vec::new());
    for _ in 0..3 {
        let (way, step) = model.plan(ask);
        ask = Ask { first_way: way + 1, shortage: Some(Shortage::Memory), ..ask };
        steps.push(told(&step));
    }
    assert_eq!(
        steps,
        ["create 4, create 5", "take 0, take 2, map a view", "move 2 to 4, move 0 to 5"]
    );
}

#[test]
fn a_zone_with_no_segment_asks_for_one() {
    let mut model = Model::drawn("o#o#", 0, true);
    model.shelf.space.remove_segment(VIEWS);
    assert_eq!(
        model.plan(model.ask(2 * PAGE)).1,
        Step::Reserve { zone: Zone::Views, size: 2 * PAGE }
    );
}

#[test]
fn a_recorded_job_is_planned_tightly_with_no_driver() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../traces/resnet_fixed.csv.gz");
    for aliasing in [true, false] {
        let file = flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap());
        let (mut model, mut live, mut peak) =
            (Model::new(1 << 40, aliasing, None), HashMap::new(), 0);
        for row in BufReader::new(file).lines().skip(1).map(Result::unwrap) {
            let [_, _, action, pointer, len, _] = row.split(',').collect::<Vec<_>>()[..] else {
                panic!("{row}");
            };
            let len: usize = len.parse().unwrap();
            if action == "allocate" {
                live.insert(pointer.to_owned(), model.allocate(len));
                peak = peak.max(model.shelf.lanes[&OWN].live_bytes);
            } else if let Some(blocks) = live.remove(pointer) {
                blocks
                    .into_iter()
                    .for_each(|(class, block)| _ = model.heap(OWN, class).free(block));
                model.change(OWN, |it| it.live_bytes -= len);
            }
        }
        assert!((peak..peak + peak / 50).contains(&model.held()), "{} for {peak}", model.held());
    }
}

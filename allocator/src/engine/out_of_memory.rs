//! The out-of-memory error: where every held byte is, and what would help.

use pageloom_hal::{Bytes, Error, ErrorKind};

use super::arena::Phase;
use super::idle::Idle;
use super::state::State;
use super::{Engine, stats};
use crate::base::{AllocatorBackend, Chunking};
use crate::policy::{MEDIUM, Readiness};

/// The held bytes, by what keeps them from a request.
#[derive(Default)]
struct Account {
    live: usize,
    /// Free, in pages that a live or deferred block lies in.
    fragmented: usize,
    /// The part of `fragmented` that lies in pages above the smallest size.
    fragmented_in_large_pages: usize,
    /// Free, in pools that keep their pages.
    in_fixed_pools: usize,
    /// Freed, but a stream, a graph or an importer may still use it.
    waiting: usize,
    idle: usize,
    /// Mapped by another process or a caller, on its way from an upstream, or leaked.
    elsewhere: usize,
}

impl Account {
    fn of<B: AllocatorBackend>(engine: &Engine<B>, state: &State<B>, own_deferred: usize) -> Self {
        let mut account =
            Self { live: stats::live_on_device(state), waiting: own_deferred, ..Self::default() };
        let on_device = |range: std::ops::Range<usize>| range.len() - state.bytes_on_host(range);
        for (id, arena) in state.arenas.iter().filter(|(_, arena)| arena.phase != Phase::Asleep) {
            let not_live =
                stats::device_page_bytes(state, arena) - (arena.live_bytes - arena.live_host_bytes);
            if arena.is_open_and_fixed() {
                account.in_fixed_pools += not_live;
                continue;
            }
            account.fragmented += not_live;
            let is_large = |heap| engine.table.page_bytes(heap) > engine.settings.granule;
            for heap in (MEDIUM..arena.page_bytes.len()).filter(|&heap| is_large(heap)) {
                let free = state.blocks.free_blocks(super::arena::group(id, heap), 0);
                account.fragmented_in_large_pages +=
                    free.map(|free| free.range.len()).sum::<usize>();
            }
            for run in Idle::of(state, [id].into_iter()).runs {
                let bytes = on_device(run.range);
                account.fragmented -= bytes;
                account.fragmented_in_large_pages -= if is_large(run.heap) { bytes } else { 0 };
                *(if run.to_unmap == Readiness::Now {
                    &mut account.idle
                } else {
                    &mut account.waiting
                }) += bytes;
            }
        }
        for freed in state.deferred.iter().map(|entry| &entry.item) {
            let (arena, start) =
                (state.arena_of(freed.block), state.blocks.range_of(freed.block).start);
            if arena.phase != Phase::Asleep && !arena.is_open_and_fixed() {
                account.fragmented -= on_device(start..start + freed.len);
                account.waiting += on_device(start..start + freed.len);
            }
        }
        let Self { live, fragmented, in_fixed_pools, waiting, idle, .. } = account;
        let known = live + fragmented + in_fixed_pools + waiting + idle;
        Self { elsewhere: engine.ledger.held_bytes().saturating_sub(known), ..account }
    }

    /// The cure for the largest part that is not live, where `room` bytes could be held in all.
    fn advice(&self, len: usize, room: usize, is_capped: bool) -> &'static str {
        if self.live.saturating_add(len) > room {
            return if is_capped {
                "The live blocks leave too little of the cap: raise it, or use less memory"
            } else {
                "The live blocks leave too little of the device, whatever the allocator: use less memory"
            };
        }
        let for_fragments = if self.fragmented_in_large_pages > self.fragmented / 2 {
            "Live blocks leave parts of large pages unused: smaller pages would help, with page_size=2MiB"
        } else {
            "Live blocks are scattered over many pages: allocate those that live long together, or under a tag"
        };
        let cures = [
            (self.fragmented, for_fragments),
            (
                self.in_fixed_pools,
                "Fixed pools keep their idle pages: drop the graphs and pools that are no longer needed",
            ),
            (
                self.waiting,
                "Queued work, a graph or an importer may still use freed memory: synchronise the device outside any \
                 capture, drop the graph, or have the importer let go",
            ),
            (
                if self.idle < len { 0 } else { self.idle },
                "The idle pages could not be brought together: trim, and try again",
            ),
            (
                self.elsewhere,
                "Freed memory is still mapped elsewhere: let its importers and other holders go",
            ),
        ];
        cures.into_iter().max_by_key(|(bytes, _)| *bytes).map_or(for_fragments, |(_, cure)| cure)
    }

    fn describe(&self) -> String {
        let parts = [
            (self.live, "is live", true),
            (self.fragmented, "is free in pages with live blocks", false),
            (self.in_fixed_pools, "is free in fixed pools", false),
            (self.waiting, "waits on a fence", true),
            (self.idle, "is idle", true),
            (self.elsewhere, "is held elsewhere", false),
        ];
        let shown =
            parts.iter().filter(|(bytes, _, is_always_shown)| *bytes > 0 || *is_always_shown);
        shown
            .map(|(bytes, what, _)| format!("{} {what}", Bytes(*bytes)))
            .collect::<Vec<_>>()
            .join(", ")
    }
}

/// The error for a request of `len` bytes. `refusal` is the driver's or the upstream's last, if there was one.
/// `of_the_neighbours` says why the neighbours could not help.
pub(super) fn out_of_memory<B: AllocatorBackend>(
    engine: &Engine<B>,
    len: usize,
    refusal: Option<Error>,
    of_the_neighbours: Option<String>,
) -> Error {
    let Engine { settings, ledger, .. } = engine;
    // Such a pool has no cap of its own, so only its upstream can tell what is short.
    if let (Some(refusal), Some(Chunking::ByRequest | Chunking::Unsplit)) =
        (&refusal, settings.chunks)
    {
        return refusal.clone();
    }
    let (stats, own_deferred) =
        (stats::stats(engine).unwrap_or_default(), engine.own_memory().deferred_bytes(|_| true));
    let (account, growth) = engine
        .state()
        .map(|state| (Account::of(engine, &state, own_deferred), state.trend.growth()))
        .unwrap_or_default();

    let (device, headroom) = (&ledger.device, settings.headroom_bytes);
    let (free, total) = (device.free_bytes().ok().flatten(), Bytes(device.total_bytes()));
    let mut has =
        free.map_or(format!("{total} in all"), |free| format!("{} of {total} free", Bytes(free)));
    if headroom > 0 {
        has += &format!(", with a headroom of {}", Bytes(headroom));
    }
    if ledger.cap() < stats.cap_bytes {
        has += &format!(
            ". Other copies of Pageloom in this process leave {} of the cap",
            Bytes(ledger.cap())
        );
    }
    if let Some(cause) = of_the_neighbours {
        has += &format!(". Of its neighbours, {cause}");
    }
    if stats.sleeping_bytes > 0 {
        has += &format!(". Another {} is asleep, and holds nothing", Bytes(stats.sleeping_bytes));
    }
    if settings.spill_bytes > 0 {
        let (spilled, limit) = (Bytes(stats.spilled_bytes), Bytes(settings.spill_bytes));
        has += &format!(". Another {spilled} is spilled to the host, under spill={limit}");
    }
    let on_the_device =
        free.map_or(device.total_bytes(), |free| free + stats.held_bytes).saturating_sub(headroom);
    let (what, advice) = match refusal.as_ref().map(Error::kind) {
        Some(ErrorKind::OutOfAddressSpace) => ("addresses", "The driver has no more to reserve"),
        Some(_) if engine.upstream.is_some() => ("memory", "The pool's upstream has no room"),
        _ if engine.upstream.is_some() => ("memory", "The pool may take no more from its upstream"),
        _ => (
            "memory",
            account.advice(len, ledger.cap().min(on_the_device), ledger.cap() < on_the_device),
        ),
    };
    let mut message = format!(
        "out of {what}: cannot allocate {} on {device}: {} is held under a cap of {}, of which {}. \
         The device has {has}. {advice}",
        Bytes(len),
        Bytes(stats.held_bytes),
        Bytes(stats.cap_bytes),
        account.describe(),
    );
    if settings.spill_bytes > 0 && stats.spilled_bytes.saturating_add(len) > settings.spill_bytes {
        message += ". An ordinary block may also fit with a larger spill";
    }
    if let Some([first, last]) = growth {
        message += &format!(
            ". Live bytes grow from step to step, which may be a leak: their low points rose from {} to {}. \
             `pageloom report` on a memory snapshot names the line that allocates them",
            Bytes(first.live_bytes),
            Bytes(last.live_bytes),
        );
    }
    match refusal {
        Some(refusal) => refusal.context(&message),
        None => Error::new(ErrorKind::OutOfMemory, message),
    }
}

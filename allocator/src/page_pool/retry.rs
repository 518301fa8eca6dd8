//! What a request does, with no lock held, after it has found no room.

use std::sync::atomic::Ordering::Relaxed;

use pageloom_hal::{Error, ErrorKind, Result, Stream};

use super::lanes::Lanes;
use super::refusal::out_of_memory;
use super::upstream_calls::UpstreamCall;
use super::{Freed, OwnMemory, PagePool};
use crate::base::{AllocatorBackend, Class, Tier};
use crate::lane::Lane;
use crate::order::{Gate, StreamPoint};
use crate::plan::{Counts, LaneId};

/// A request waits this often for the oldest fence alone, which is the least that may do.
const SHORT_WAITS: usize = 32;
/// Then it waits this often for every free so far. Other threads may go on freeing for ever.
const LONG_WAITS: usize = 8;
/// A cut only saves waste, so a request does without it after so many waits for one.
const WAITS_TO_CUT: usize = 4;

pub(super) enum Attempt<'a, T, B: AllocatorBackend> {
    Done(T),
    /// A hit has taken pages that the plan counted on.
    Overtaken,
    /// A page is to be cut, and work may use it until this fence, if it has one.
    WaitToCut(Option<StreamPoint<B>>),
    /// A chunk of the first size would do for this heap. The ledger was charged the second, which is
    /// better.
    Grow(Class, usize, usize, UpstreamCall<'a>),
    /// `could_fit` says whether waits can help. Each of `oldest` may make some memory available.
    Full {
        could_fit: bool,
        oldest: Vec<StreamPoint<B>>,
        refusal: Option<Error>,
    },
}

impl<T, B: AllocatorBackend> Attempt<'_, T, B> {
    pub(super) fn full(
        lanes: &Lanes<B>,
        size: usize,
        lane: Option<LaneId>,
        counts: &Counts,
        refusal: Option<Error>,
    ) -> Result<Self> {
        let could_fit = lanes.shelf.could_fit(size, lane, counts);
        let oldest = if could_fit { lanes.oldest_points(Tier::Device)? } else { Vec::new() };
        Ok(Self::Full { could_fit, oldest, refusal })
    }
}

/// What the earlier attempts of one request came to.
pub(super) struct Tries<'a> {
    pub gate: &'a Gate,
    /// The upstream's last word that it is out of memory.
    pub refusal: Option<Error>,
    /// The request fails after this attempt, unless it finds something to wait for.
    pub is_last_look: bool,
    /// How many more times it may wait in order to cut a page.
    pub waits_to_cut: usize,
}

/// Repeats `attempt`, which needs `len` bytes, while something can make room in between. A request
/// for a block passes its lane, and its own handle of that lane's stream.
pub(super) fn retry<'a, T, B: AllocatorBackend>(
    pool: &'a PagePool<B>,
    len: usize,
    asker: Option<(&Lane<B>, &Stream<B>)>,
    mut attempt: impl FnMut(&Tries) -> Result<Attempt<'a, T, B>>,
) -> Result<T> {
    // The gate cannot ask a stream that has no live block whether it is capturing.
    let can_wait = asker.is_none_or(|(_, stream)| stream.is_capturing().is_ok_and(|is| !is));
    let gate = if can_wait { pool.gate.clone() } else { pool.gate.with_waits(Some(false)) };
    let own = OwnMemory { pool, gate };
    if pool.has_prompt_frees.load(Relaxed) {
        own.release_prompt_frees(can_wait)?;
    }
    // Memory outside the lanes needs the mapper lock anyway, so its first look is as good as any.
    let mut tries = Tries {
        gate: &own.gate,
        refusal: None,
        is_last_look: asker.is_none(),
        waits_to_cut: WAITS_TO_CUT,
    };
    let (mut wait_count, mut seen, mut has_heard) = (0, pool.calls.ended(), false);
    // A spill goes on where a request has failed, which was counted.
    let mut is_counted = asker.is_some_and(|(lane, _)| lane.pool.spills);
    loop {
        let (could_fit, oldest, refusal) = match attempt(&tries)? {
            Attempt::Done(value) => {
                pool.after_a_miss();
                return Ok(value);
            }
            Attempt::Full { could_fit, oldest, refusal } => (could_fit, oldest, refusal),
            Attempt::Overtaken => {
                tries.is_last_look = true;
                continue;
            }
            Attempt::WaitToCut(fence) => {
                let waited = fence.map_or(Ok(false), |fence| fence.wait(&own.gate))?;
                tries.waits_to_cut = if waited { tries.waits_to_cut - 1 } else { 0 };
                pool.lanes()?.stats.host_wait_count += u64::from(waited);
                continue;
            }
            Attempt::Grow(class, least, most, call) => {
                match asker.map_or(Ok(()), |(lane, _)| pool.grow((lane, class), least, most)) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        tries.refusal = Some(error)
                    }
                    result => result?,
                }
                drop(call);
                seen.growths += 1;
                continue;
            }
        };
        if !std::mem::replace(&mut is_counted, true) {
            pool.lanes()?.stats.retry_count += 1;
        }
        // A value counts as live, so it can make room where nothing else could.
        let can_help = |freed: &Freed<B>| if freed.is_a_value() { can_wait } else { could_fit };
        let has_made_room = (could_fit && pool.release_chunks(&own.gate, true)? > 0)
            || own.release_passed(can_help)?
            || wait_for_pages(pool, &own.gate, &oldest, &mut wait_count)?
            || own.release_oldest(can_help)?
            || (could_fit && pool.calls.wait_past(seen))
            || (!std::mem::replace(&mut has_heard, true) && pool.hear_importers());
        if !has_made_room && std::mem::replace(&mut tries.is_last_look, true) {
            return Err(out_of_memory(pool, len, refusal));
        }
        if std::mem::replace(&mut seen, pool.calls.ended()).releases != seen.releases {
            // The upstream has more room than when it refused.
            tries.refusal = None;
        }
    }
}

/// Waits for the first of `oldest` that the gate lets pass or, after many such waits, for every free
/// so far. Says whether it did.
fn wait_for_pages<B: AllocatorBackend>(
    pool: &PagePool<B>,
    gate: &Gate,
    oldest: &[StreamPoint<B>],
    count: &mut usize,
) -> Result<bool> {
    let waited = match *count {
        ..SHORT_WAITS => oldest.iter().try_fold(false, |done, it| Ok(done || it.wait(gate)?)),
        _ if oldest.is_empty() || *count >= SHORT_WAITS + LONG_WAITS => Ok(false),
        _ => pool.wait_for_frees(gate),
    }?;
    *count += usize::from(waited);
    pool.lanes()?.stats.host_wait_count += u64::from(waited);
    Ok(waited)
}

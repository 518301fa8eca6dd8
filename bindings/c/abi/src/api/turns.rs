//! Turns, between which a process's live pages can go to the host for its neighbours.

use std::ffi::c_int;

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, place};

/// A flag of `pageloom_begin_turn`: no page is brought back from the host, and no other process's turn is waited for.
/// Work on the pages that are on the host gives the same results, but is many times slower.
pub const PAGELOOM_AT_ONCE: u32 = 0x4000000;

/// Waits until the process's pages fit on their devices, brings them back from the host, and begins a turn.
///
/// Between its turns, the process's live pages go to the host if another Pageloom process of the same user needs the
/// room. They keep their addresses and bytes. A process that takes no turns never loses a live page.
///
/// Turns nest, and several threads can be in one at a time. `task` is 0 for the calling thread. A turn that ends on
/// another thread needs a number of the caller's choice, below 2^63.
///
/// If `has_begun` is not null, the call does not wait for another turn's end, and writes 1 or 0 there. The process
/// keeps its place in the queue if it tries again within half a second.
///
/// The status is `PAGELOOM_OUT_OF_MEMORY` if no turn's end would make room. No byte is lost.
///
/// # Safety
///
/// From the first turn on, the process queues work on Pageloom's blocks only within turns. `has_begun` is null or can
/// be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_begin_turn(
    task: u64,
    flags: u32,
    has_begun: *mut c_int,
) -> pageloom_status {
    forward!(pageloom_begin_turn(task, flags, has_begun));
    guard(|| {
        let at_once = known_flags(flags, PAGELOOM_AT_ONCE)? != 0;
        // SAFETY: the caller's promise.
        let answer = unsafe { place(has_begun, "has_begun") }.ok();
        let has_begun = pageloom::neighbours::begin_turn(task, at_once, answer.is_none())?;
        if let Some(answer) = answer {
            answer.write(has_begun.into());
        }
        Ok(())
    })
}

/// Ends a turn of `task`. It waits for no work.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_end_turn(task: u64) -> pageloom_status {
    forward!(pageloom_end_turn(task));
    guard(|| pageloom::neighbours::end_turn(task))
}

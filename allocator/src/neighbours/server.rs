//! Answers the neighbours. Each question gets a thread, so that a long swap keeps no `Look` waiting.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use pageloom_hal::{ErrorKind, Result};
use rustix::event::PollFlags;

use super::asking::PATIENCE;
use super::message::{Ending, Message, Socket, Status};
use super::{Neighbours, turns};
use crate::base::{exit, spawn};
use crate::socket::{is_ready_within, random_number};

/// Pages are swapped out in batches of this size. The asker can bring its own back while the next batch goes.
pub(super) const BATCH_BYTES: usize = 512 << 20;
const THREAD_NAME: &str = "pageloom-neighbours";

pub(super) fn start(device: String) -> Result<Arc<Neighbours>> {
    let own_name = format!("{device}{:016x}", random_number()? as u64);
    let listener = Socket::listen_at_a_file(&own_name)?;
    let neighbours = Arc::new(Neighbours { device, own_name, members: Mutex::default() });
    let this = Arc::clone(&neighbours);
    exit::watch();
    spawn(THREAD_NAME, move || serve(&this, &listener))?;
    Ok(neighbours)
}

fn serve(neighbours: &Arc<Neighbours>, listener: &Socket) {
    loop {
        is_ready_within(listener, PollFlags::IN, None);
        let neighbours = Arc::clone(neighbours);
        if listener
            .accept()
            .and_then(|asker| spawn(THREAD_NAME, move || _ = answer(&neighbours, &asker)))
            .is_err()
        {
            // Without a descriptor to spare, the listener stays ready.
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Returns `None` if the asker has gone, or this process is exiting.
fn answer(neighbours: &Neighbours, asker: &Socket) -> Option<()> {
    is_ready_within(asker, PollFlags::IN, Some(PATIENCE));
    let (question, _) = asker.receive().ok()?;
    // An asker sends nothing more. It closes the connection if it gives up, as when this process was stopped.
    let has_gone = || asker.is_ready();
    let give = |give: &dyn Fn() -> Result<usize>| {
        let given = if has_gone() { None } else { exit::unless_begun(give) }?;
        Some(given.inspect(|&bytes| _ = asker.send(Message::Gave(bytes), None)))
    };
    let result = match question {
        Message::Look(purpose) => {
            let figures = exit::unless_begun(|| neighbours.figures())?;
            return asker
                .send(Message::Status(Status { figures, ..turns::show(purpose) }), None)
                .ok()
                .map(drop);
        }
        Message::ReleaseIdle(bytes) => {
            give(&|| neighbours.gather(bytes, |member, bytes| member.release_idle(bytes)))?
                .map(drop)
        }
        Message::SwapOut(mut bytes) => {
            let between_turns = turns::stay_between_turns();
            loop {
                if bytes == 0 || between_turns.is_none() {
                    break Ok(());
                }
                match give(&|| {
                    neighbours
                        .gather(bytes.min(BATCH_BYTES), |member, bytes| member.swap_out(bytes))
                })? {
                    Ok(given @ 1..) => bytes = bytes.saturating_sub(given),
                    ended => break ended.map(drop),
                }
            }
        }
        _ => return None,
    };
    let ending = match result.inspect_err(
        |error| tracing::warn!(%error, "a neighbour did not get the memory that it asked for"),
    ) {
        Ok(()) => Ending::Done,
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ending::HostIsFull,
        Err(_) => Ending::Failed,
    };
    asker.send(Message::End(ending), None).ok().map(drop)
}

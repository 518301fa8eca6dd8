//! Finds the neighbours, and asks them for memory.

use std::thread;
use std::time::{Duration, Instant};

use pageloom_hal::{Bytes, Error, ErrorKind, Result};
use rustix::event::PollFlags;

use super::message::{Ending, Message, Purpose, Socket, Status, Time};
use super::server::BATCH_BYTES;
use super::{Member, Neighbours, turns};
use crate::socket::{is_ready_within, names_of_listeners, would_block};

/// A process that has not answered a `Look` after this long counts as stopped.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
/// The longest wait for a running neighbour: for its queued work, or for its turn's end during a request.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How long a process that waits for a turn's end sleeps before it looks again.
pub(super) const POLL: Duration = Duration::from_millis(5);

/// A neighbour, as it was at a `Look`.
pub(super) struct Other {
    pub name: String,
    pub id: u32,
    /// `None` if it has not answered.
    pub status: Option<Status>,
}

pub(super) fn look_at(names: Vec<String>, purpose: Purpose) -> Vec<Other> {
    let (mut others, mut asked) = (Vec::new(), Vec::new());
    for name in names {
        match Socket::connect_to_a_file(&name) {
            Ok(Some(socket)) if socket.send(Message::Look(purpose), None).is_ok() => {
                asked.push((name, socket))
            }
            Err(error) if would_block(&error) => others.push(Other { name, id: 0, status: None }),
            _ => {}
        }
    }
    let deadline = Instant::now() + PATIENCE;
    for (name, socket) in asked {
        if !is_ready_within(
            &socket,
            PollFlags::IN,
            Some(deadline.saturating_duration_since(Instant::now())),
        ) {
            others.push(Other { name, id: socket.peer_id(), status: None });
        } else if let Ok((Message::Status(status), _)) = socket.receive() {
            others.push(Other { name, id: socket.peer_id(), status: Some(status) });
        }
    }
    others
}

impl Other {
    fn status(&self) -> Status {
        self.status.unwrap_or_default()
    }

    fn idle(&self) -> usize {
        self.status().figures.idle
    }

    /// The bytes of its live pages that it would swap out now.
    fn movable_now(&self) -> usize {
        let status = self.status();
        if status.idle_since.is_some() && !status.is_in_a_turn { status.figures.movable } else { 0 }
    }

    fn has_waited_longer_than(&self, since: Time) -> bool {
        self.status().waiting_since.is_some_and(|theirs| theirs < since)
    }

    /// Sends `question`, and calls `on_progress` with the bytes of each batch. The error says why the neighbour gave no more.
    fn ask(&self, question: Message, mut on_progress: impl FnMut(usize)) -> Result<(), String> {
        let Ok(Some(socket)) = Socket::connect_to_a_file(&self.name) else { return Ok(()) };
        let (id, mut last_progress) = (self.id, Instant::now());
        if socket.send(question, None).is_err() {
            return Ok(());
        }
        loop {
            while !is_ready_within(&socket, PollFlags::IN, Some(PATIENCE)) {
                if look_at(vec![self.name.clone()], Purpose::Show)
                    .iter()
                    .any(|it| it.status.is_none())
                {
                    return Err(silence_of(id));
                } else if last_progress.elapsed() > LONGEST_WAIT {
                    return Err(format!("process {id} is still waiting for its queued work"));
                }
            }
            match socket.receive() {
                Ok((Message::Gave(bytes), _)) => on_progress(bytes),
                Ok((Message::End(Ending::HostIsFull), _)) => {
                    return Err(format!(
                        "process {id} cannot move its pages, since the host is short of memory"
                    ));
                }
                Ok((Message::End(Ending::Failed), _)) => {
                    return Err(format!("process {id} has failed to give up its pages"));
                }
                _ => return Ok(()),
            }
            last_progress = Instant::now();
        }
    }
}

fn silence_of(id: u32) -> String {
    format!("process {id} does not answer, and may be stopped")
}

/// The neighbours of one moment.
pub(super) struct Survey(Vec<Other>);

impl Survey {
    fn sum(&self, bytes: impl Fn(&Other) -> usize) -> usize {
        self.0.iter().map(bytes).sum()
    }

    fn takeable(&self) -> usize {
        self.sum(|other| other.idle() + other.movable_now())
    }

    /// Whether the neighbours could give `shortfall` bytes once the turns that `will_end` have ended.
    fn covers_after_turns(&self, shortfall: usize, will_end: impl Fn(&Other) -> bool) -> bool {
        let mut later = 0;
        for other in &self.0 {
            let Status { figures, is_in_a_turn, .. } = other.status();
            if is_in_a_turn && will_end(other) {
                // Swapped pages count too, since a turn that is beginning may hold their new memory already.
                later += figures.movable + figures.swapped;
            }
        }
        later > 0 && self.takeable() + later >= shortfall
    }

    /// Takes `shortfall` bytes, and up to `spare` more. Idle pages come first. Live pages follow only if the idle ones
    /// do not cover the shortfall, from the process that has been between turns for longest. Returns the bytes that
    /// it got. If a refusal has left the shortfall uncovered, the error is the cause of the first refusal.
    fn take(
        &self,
        shortfall: usize,
        spare: usize,
        mut on_progress: impl FnMut(),
    ) -> Result<usize, String> {
        let mut givers: Vec<_> = self.0.iter().collect();
        givers.sort_by_key(|other| (other.status().is_in_a_turn, other.status().idle_since));
        let (mut got, mut first_refusal) = (0, None);
        for takes_live_pages in [false, true] {
            if got >= shortfall {
                break;
            }
            for other in &givers {
                let wanted = (shortfall + spare).saturating_sub(got);
                let (offered, question) = if takes_live_pages {
                    (other.movable_now(), Message::SwapOut(wanted))
                } else {
                    (other.idle(), Message::ReleaseIdle(wanted))
                };
                // A turn gives its idle pages for the shortfall, and not for the spare bytes.
                let keeps_its_pages = got >= shortfall && other.status().is_in_a_turn;
                if offered == 0 || wanted == 0 || keeps_its_pages {
                    continue;
                }
                let answer = other.ask(question, |bytes| {
                    got += bytes;
                    on_progress();
                });
                first_refusal = first_refusal.or(answer.err());
            }
        }
        match first_refusal {
            Some(cause) if got < shortfall => Err(cause),
            _ => Ok(got),
        }
    }

    /// Says what the neighbours have that cannot be taken.
    fn obstacles(&self) -> Option<String> {
        let describe = |other: &Other| {
            let Some(Status { figures, is_in_a_turn, idle_since, waiting_since }) = other.status
            else {
                return Some(silence_of(other.id));
            };
            let kept = (figures.live - figures.host).saturating_sub(other.movable_now());
            let reason = match (is_in_a_turn, waiting_since, idle_since) {
                (true, Some(_), _) => "in a turn that waits for memory too",
                (true, None, _) => "in a turn",
                (false, _, Some(_)) => "that cannot move",
                (false, _, None) => "and takes no turns",
            };
            (kept > 0).then(|| format!("process {} has {} live {reason}", other.id, Bytes(kept)))
        };
        self.0.iter().filter_map(describe).reduce(|all, one| format!("{all}; {one}"))
    }

    pub(super) fn has_a_turn(&self) -> bool {
        self.0.iter().any(|other| other.status().is_in_a_turn)
    }

    /// Whether a turn that has waited `since`, and that needs `claimed` more bytes, must wait longer.
    pub(super) fn holds_back(&self, since: Time, claimed: usize, free: usize) -> bool {
        let of_turns = |bytes: fn(Status) -> usize| {
            self.sum(|other| if other.status().is_in_a_turn { bytes(other.status()) } else { 0 })
        };
        let needed = claimed + of_turns(|status| status.figures.claimed);
        let available = free + self.takeable() - of_turns(|status| status.figures.idle);
        (self.has_a_turn() && needed > available)
            || self.0.iter().any(|other| other.has_waited_longer_than(since))
    }
}

impl Neighbours {
    pub(super) fn survey(&self, purpose: Purpose) -> Survey {
        let mut names = names_of_listeners(&self.device);
        names.retain(|name| *name != self.own_name);
        Survey(look_at(names, purpose))
    }

    /// Asks until the device has `needed` bytes free for `member`, whose request has failed. Within a turn, and if it
    /// `may_wait`, it also waits for other turns to end. The error says what stands in the way, if any neighbour does.
    pub(crate) fn make_room(
        &self,
        member: &dyn Member,
        needed: usize,
        may_wait: bool,
    ) -> Result<(), Option<String>> {
        let place = if may_wait { turns::Blocked::begin() } else { None };
        let survey = self.survey(Purpose::Plan);
        // The request has failed, so it asks for at least 1 byte, even if the device reports enough free.
        let shortfall = needed.saturating_sub(member.free_bytes()).max(1);
        if survey.takeable() >= shortfall {
            let got = survey.take(shortfall, member.spare_bytes(), || {})?;
            if got > 0 || place.is_none() {
                return Ok(());
            }
        } else if !survey.covers_after_turns(shortfall, |_| true) {
            return Err(survey.obstacles());
        }
        match place {
            Some(place) => self.wait_for_room(member, needed, place.since()),
            None => Err(survey.obstacles()),
        }
    }

    /// Waits for other turns to end, and then takes their pages. The request has been waiting `since`.
    fn wait_for_room(
        &self,
        member: &dyn Member,
        needed: usize,
        since: Time,
    ) -> Result<(), Option<String>> {
        let start = Instant::now();
        let mut last_hope = start;
        loop {
            thread::sleep(POLL);
            let survey = self.survey(Purpose::Wait);
            let shortfall = needed.saturating_sub(member.free_bytes());
            if shortfall == 0 {
                return Ok(());
            }
            if survey.takeable() >= shortfall
                && survey.take(shortfall, member.spare_bytes(), || {})? > 0
            {
                return Ok(());
            }
            // Of two turns that each need the other's pages, the one that began to wait later fails.
            if survey.covers_after_turns(shortfall, |other| !other.has_waited_longer_than(since)) {
                last_hope = Instant::now();
            }
            if last_hope.elapsed() > PATIENCE || start.elapsed() > LONGEST_WAIT {
                return Err(survey.obstacles());
            }
        }
    }

    /// Brings all swapped pages back, while the neighbours' pages go out.
    pub(super) fn bring_back(&self, survey: &Survey) -> Result<()> {
        let Some(member) = self.members().pop() else { return Ok(()) };
        let swap_in = |bytes| self.gather(bytes, |member, bytes| member.swap_in(bytes));
        let shortfall = || {
            let figures = self.figures();
            figures.swapped.saturating_sub(figures.idle + member.free_bytes())
        };
        // A neighbour that is exiting has closed its socket before the driver frees its memory.
        let start = Instant::now();
        while shortfall() > survey.takeable() && start.elapsed() < PATIENCE {
            thread::sleep(POLL);
        }
        let (shortfall, mut cause) = (shortfall(), None);
        if shortfall > survey.takeable() {
            cause = survey.obstacles();
        } else if shortfall > 0 {
            // An error is ignored here, since the last `swap_in` below reports any that persists.
            let on_progress = || {
                _ = swap_in(
                    member.free_bytes().saturating_sub(member.spare_bytes()).min(2 * BATCH_BYTES),
                )
            };
            cause = survey.take(shortfall, member.spare_bytes(), on_progress).err();
        }
        if let Some(cause) = cause {
            let swapped = Bytes(self.figures().swapped);
            let message = format!(
                "out of memory: cannot begin a turn, since {swapped} must come back from the host. Of the neighbours, {cause}"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        while swap_in(usize::MAX).map_err(|error| error.context("cannot begin a turn"))? > 0 {}
        Ok(())
    }
}

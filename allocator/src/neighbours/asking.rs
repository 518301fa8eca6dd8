//! Finds the neighbours, and asks them for memory.

use std::thread;
use std::time::{Duration, Instant};

use pageloom_hal::{Bytes, Error, ErrorKind, Result};
use rustix::event::PollFlags;

use super::message::{Ending, Message, NAME, Purpose, Socket, Status, Time};
use super::server::BATCH_BYTES;
use super::{Member, Neighbours, turns};
use crate::socket::{is_ready_within, names_of_listeners, would_block};

/// A process that has not answered a `Look` after this long counts as stopped.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
/// The longest wait for a running neighbour: for its queued work, or for its turn's end during a request.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How long a process that waits for a turn's end sleeps before it looks again.
pub(super) const POLL: Duration = Duration::from_millis(5);

/// A process on a device, as [`processes`] has found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Process {
    /// Its id, or 0 if it is in another namespace.
    pub id: u32,
    /// The name of its backend.
    pub backend: String,
    /// The device's UUID.
    pub device: u128,
    /// What it is doing. If it does not answer, its bytes are given as 0.
    pub role: Role,
    /// The bytes of its blocks, wherever they are.
    pub live_bytes: usize,
    /// The bytes of its idle pages on the device.
    pub idle_bytes: usize,
    /// The part of `live_bytes` that is on the host.
    pub host_bytes: usize,
}

/// What a [`Process`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It has not taken a turn, so it keeps all of its live pages.
    TakesNoTurns,
    /// It is in a turn, or is bringing its pages back for one.
    InATurn,
    /// It waits for a turn, or for memory within one.
    Waiting,
    /// Its live pages can go to the host.
    BetweenTurns,
    /// It does not answer, and may be stopped.
    Silent,
}

/// This user's processes that are neighbours on any device, in order of device and id. It opens no device.
pub fn processes() -> Vec<Process> {
    let describe = |Other { name, id, status }| {
        let [_, device, backend] = name.strip_prefix(NAME)?.rsplitn(3, '-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let role = match status {
            None => Role::Silent,
            Some(Status { waiting_since: Some(_), .. }) => Role::Waiting,
            Some(Status { is_in_a_turn: true, .. }) => Role::InATurn,
            Some(Status { idle_since: Some(_), .. }) => Role::BetweenTurns,
            Some(_) => Role::TakesNoTurns,
        };
        let (figures, device) =
            (status.unwrap_or_default().figures, u128::from_str_radix(device, 16).ok()?);
        Some(Process {
            id,
            backend: backend.into(),
            device,
            role,
            live_bytes: figures.live,
            idle_bytes: figures.idle,
            host_bytes: figures.host,
        })
    };
    let mut all: Vec<_> =
        look_at(names_of_listeners(NAME), Purpose::Show).into_iter().filter_map(describe).collect();
    all.sort_by_key(|process| (process.backend.clone(), process.device, process.id));
    all
}

/// A neighbour, as it was at a `Look`.
pub(super) struct Other {
    name: String,
    id: u32,
    /// `None` if it has not answered.
    status: Option<Status>,
}

fn look_at(names: Vec<String>, purpose: Purpose) -> Vec<Other> {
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
        self.sum(|other| other.status().figures.idle + other.movable_now())
    }

    /// Takes `shortfall` bytes, and up to `spare` more. Idle pages come first. Live pages follow only if the idle ones
    /// do not cover the shortfall, from the process that has been between turns for longest. Returns the bytes that
    /// it got, and the first cause of a refusal.
    fn take(
        &self,
        shortfall: usize,
        spare: usize,
        mut on_progress: impl FnMut(),
    ) -> (usize, Option<String>) {
        let (mut got, mut cause, mut givers) = (0, None, self.0.iter().collect::<Vec<_>>());
        givers.sort_by_key(|other| (other.status().is_in_a_turn, other.status().idle_since));
        for takes_live_pages in [false, true] {
            let is_needed = got < shortfall;
            for other in &givers {
                let left = (shortfall + spare).saturating_sub(got);
                let (has, question) = match takes_live_pages {
                    false => (other.status().figures.idle, Message::ReleaseIdle(left)),
                    true => (other.movable_now(), Message::SwapOut(left)),
                };
                // A turn keeps its idle pages unless the shortfall itself needs them.
                if is_needed
                    && has > 0
                    && left > 0
                    && (got < shortfall || !other.status().is_in_a_turn)
                {
                    let note = |bytes| {
                        got += bytes;
                        on_progress();
                    };
                    cause = cause.or(other.ask(question, note).err());
                }
            }
        }
        (got, cause)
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
        let (start, place) =
            (Instant::now(), if may_wait { turns::Blocked::begin() } else { None });
        let (mut purpose, mut last_hope) = (Purpose::Plan, start);
        loop {
            let (survey, is_first_try) = (self.survey(purpose), purpose == Purpose::Plan);
            // The request has failed, so the first try asks for at least 1 byte, even if the device reports enough free.
            let shortfall = needed.saturating_sub(member.free_bytes()).max(is_first_try.into());
            if survey.takeable() >= shortfall {
                match survey.take(shortfall, member.spare_bytes(), || {}) {
                    (got, Some(cause)) if got < shortfall => return Err(Some(cause)),
                    (0, _) if shortfall > 0 && place.is_some() => {}
                    _ => return Ok(()),
                }
            }
            // Swapped pages count too, since a turn that is beginning may hold their new memory already.
            let fits_after = |ends: &dyn Fn(&Other) -> bool| {
                let later = survey.sum(|other| {
                    if other.status().is_in_a_turn && ends(other) {
                        other.status().figures.movable + other.status().figures.swapped
                    } else {
                        0
                    }
                });
                later > 0 && survey.takeable() + later >= shortfall
            };
            let is_hopeless =
                is_first_try && survey.takeable() < shortfall && !fits_after(&|_| true);
            let Some(place) = place.as_ref().filter(|_| !is_hopeless) else {
                return Err(survey.obstacles());
            };
            // Of two turns that each need the other's pages, the one that began to wait later fails.
            if fits_after(&|other| !other.has_waited_longer_than(place.since())) {
                last_hope = Instant::now();
            }
            if last_hope.elapsed() > PATIENCE || start.elapsed() > LONGEST_WAIT {
                return Err(survey.obstacles());
            }
            purpose = Purpose::Wait;
            thread::sleep(POLL);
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
            let (got, refusal) = survey.take(shortfall, member.spare_bytes(), on_progress);
            cause = refusal.filter(|_| got < shortfall);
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

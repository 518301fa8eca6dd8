//! The exporter's thread, which hands out descriptors and keeps each block while an importer has it.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pageloom_hal::{Descriptor, Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::lent::Lent;
use super::message::{Message, Refusal, Socket};
use super::registry::{Claim, Exported, Registry, end_ticket, registry};
use crate::socket::{is_ready_within, random_number, would_block};

/// The thread wakes every 10 ms while it cannot listen, or while it waits for an importer to exit.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// While importers keep pages mapped, the thread looks for released ones every 100 ms.
const SLOW_TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
/// A flush waits this long for importers to unmap released pages. They may be stopped.
const MAX_RECALL_WAIT: Duration = Duration::from_secs(1);
/// If an importer disconnects without exiting, as at an `exec`, its blocks are kept for this long.
const MAX_EXIT_WAIT: Duration = Duration::from_secs(2);

/// Starts the thread if needed, lets `add` register a ticket, and returns the name of this process's socket.
pub(super) fn register(add: impl FnOnce(&mut Registry)) -> Result<u128> {
    let mut registry = registry()?;
    let exporter = match registry.exporter {
        Some(exporter) => exporter,
        None => start()?,
    };
    registry.exporter = Some(exporter);
    add(&mut registry);
    Ok(exporter)
}

/// Returns when the thread has read every message that importers have sent so far. Without this, a process
/// could learn of a release by other means before its own thread has handled the release.
///
/// The thread also recalls the pages that this process has released, so that the driver can free them.
pub(super) fn flush() {
    let Some(exporter) = registry().ok().and_then(|registry| registry.exporter) else { return };
    let ask = |socket: Socket| {
        socket.send(Message::Flush, None)?;
        is_ready_within(&socket, PollFlags::IN, None);
        socket.receive()
    };
    if let Err(error) = connect(exporter).and_then(ask) {
        tracing::warn!(%error, "blocks that importers have released may still count as theirs");
    }
}

fn name_of(exporter: u128) -> String {
    format!("{exporter:032x}")
}

pub(super) fn connect(exporter: u128) -> Result<Socket> {
    let name = name_of(exporter);
    let found = match Socket::connect_in_the_network_namespace(&name) {
        Ok(None) => Socket::connect_to_a_file(&name),
        found => found,
    };
    match found {
        Ok(None) => Err(Error::invalid(
            "the exporter has ended, has too many open files, or shares neither /dev/shm nor a network namespace with \
             this process",
        )),
        Err(error) if would_block(&error) => Err(Error::invalid(
            "the exporter accepts no connection, and may be stopped. The ticket is still good",
        )),
        Ok(Some(socket)) => Ok(socket),
        Err(error) => Err(error),
    }
}

/// Without `/dev/shm`, only the importers in this network namespace can connect.
fn listen(exporter: u128) -> Result<Vec<Socket>> {
    let name = name_of(exporter);
    Ok([Socket::listen_in_the_network_namespace(&name)?]
        .into_iter()
        .chain(Socket::listen_at_a_file(&name))
        .collect())
}

fn start() -> Result<u128> {
    let exporter = random_number()?;
    let listeners = listen(exporter)?;
    crate::base::spawn("pageloom-share", move || serve(exporter, listeners))?;
    Ok(exporter)
}

struct Importer {
    socket: Socket,
    /// The last descriptor that was sent, with its hold. It stays open since NVIDIA's driver exports ten
    /// times more slowly while no export is open. It keeps a page's memory, so it is closed before the hold
    /// ends.
    last_sent: Option<(u64, Descriptor)>,
    holds: HashMap<u64, (Arc<dyn Exported>, Claim)>,
    lent: Option<Lent>,
}

/// An importer whose connection has ended. A dying process closes its files in no fixed order, so its kernels
/// can outlast the connection. Its blocks are therefore kept until the process has exited.
struct Disconnected {
    _importer: Importer,
    process: Descriptor,
    since: Instant,
}

impl Disconnected {
    fn of(importer: Importer) -> Option<Self> {
        if importer.holds.is_empty() {
            return None;
        }
        let process = importer.socket.other_process()?;
        Some(Self { _importer: importer, process, since: Instant::now() })
    }

    fn is_over(&self) -> bool {
        is_ready_within(&self.process, PollFlags::IN, Some(Duration::ZERO))
            || self.since.elapsed() >= MAX_EXIT_WAIT
    }
}

fn serve(exporter: u128, mut listeners: Vec<Socket>) {
    let (mut importers, mut disconnected) = (Vec::<Importer>::new(), Vec::<Disconnected>::new());
    let mut last_recall = Instant::now();
    loop {
        if listeners.is_empty() {
            listeners = listen(exporter).unwrap_or_default();
        }
        let lent = importers
            .iter_mut()
            .filter_map(|importer| importer.lent.as_mut().filter(|lent| !lent.is_empty()));
        let (is_due, mut has_lent) =
            (last_recall.elapsed().as_nanos() >= SLOW_TICK.tv_nsec as u128, false);
        for lent in lent {
            has_lent = true;
            if is_due {
                lent.recall_the_released();
                last_recall = Instant::now();
            }
        }
        let sockets = importers.iter().map(|importer| &importer.socket).chain(&listeners);
        let mut polled: Vec<_> = sockets.map(|each| PollFd::new(each, PollFlags::IN)).collect();
        let timeout = if listeners.is_empty() || !disconnected.is_empty() {
            Some(&TICK)
        } else {
            has_lent.then_some(&SLOW_TICK)
        };
        // If a signal interrupts the poll, no socket counts as ready.
        let _ = poll(&mut polled, timeout);
        let ready: Vec<_> = polled.iter().map(|each| !each.revents().is_empty()).collect();

        let (mut ready, mut flushes) = (ready.into_iter(), Vec::new());
        for mut importer in std::mem::take(&mut importers) {
            if ready.next() != Some(true) {
                importers.push(importer);
                continue;
            }
            match importer.answer_all() {
                Ok(false) => importers.push(importer),
                Ok(true) => flushes.push(importer.socket),
                Err(_) => disconnected.extend(Disconnected::of(importer)),
            }
        }
        disconnected.retain(|each| !each.is_over());
        for socket in flushes {
            let deadline = Instant::now() + MAX_RECALL_WAIT;
            for lent in importers.iter_mut().filter_map(|importer| importer.lent.as_mut()) {
                lent.flush(deadline);
            }
            let _ = socket.send(Message::Flush, None);
        }
        let Some((listening, _)) = listeners.iter().zip(ready).find(|(_, is_ready)| *is_ready)
        else {
            continue;
        };
        match listening.accept() {
            Ok(socket) => {
                importers.push(Importer {
                    socket,
                    last_sent: None,
                    holds: HashMap::new(),
                    lent: None,
                });
            }
            Err(error) => {
                tracing::warn!(%error, "an importer was turned away");
                // An importer whose connection cannot be accepted would wait for ever. Closing the listener
                // needs no descriptor, and ends every connection that was not accepted.
                let lacks = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM];
                if lacks.iter().any(|errno| error.code() == Some(errno.raw_os_error().into())) {
                    listeners.clear();
                }
            }
        }
    }
}

impl Importer {
    /// Handles messages until none is left or one is a flush request. Returns whether it read a flush
    /// request. An error ends the connection.
    fn answer_all(&mut self) -> Result<bool> {
        while self.socket.is_ready() {
            let (message, descriptor) = self.socket.receive()?;
            let (hold, answered) = match message {
                Message::Watch => {
                    self.lent = descriptor.map(|recalls| Lent::new(Socket::over(recalls)));
                    continue;
                }
                Message::Hold { hold, ticket, block } => (hold, self.hold(hold, ticket, block)),
                Message::Fetch { hold, offset } => (hold, self.send_page(hold, offset)),
                Message::Opened { ticket } => {
                    end_ticket(ticket, |record| record.sent.is_some());
                    continue;
                }
                Message::Release { hold } => {
                    self.last_sent.take_if(|(of, _)| *of == hold);
                    self.holds.remove(&hold);
                    continue;
                }
                Message::Flush => return Ok(true),
                other => return Err(Error::invalid(format!("an importer has sent {other:?}"))),
            };
            // A failed send keeps the connection and its holds, since the importer may map other blocks.
            if let Err(refusal) = answered {
                let _ = self.socket.send(Message::Refused { hold, refusal }, None);
            }
        }
        Ok(false)
    }

    fn hold(&mut self, hold: u64, ticket: u64, block: u64) -> Result<(), Refusal> {
        let block = registry().map_err(logged)?.find(ticket, block).ok_or(Refusal::Gone)?;
        let claim = Arc::clone(&block).claim_for_an_import()?;
        let place = block.place().map_err(logged)?;
        let stamps = match &mut self.lent {
            Some(lent) => lent.add(place.segment, block.reusable_pages().map_err(logged)?),
            None => None,
        };
        self.holds.insert(hold, (block, claim));
        self.socket.send(Message::Held { hold, place, stamps }, None).map(drop).map_err(logged)
    }

    fn send_page(&mut self, hold: u64, offset: usize) -> Result<(), Refusal> {
        let (block, _) = self.holds.get(&hold).ok_or(Refusal::Gone)?;
        let (page, export) = block.page(offset).map_err(logged)?;
        let descriptor = Descriptor::open(export).map_err(logged)?;
        let message = Message::Page { hold, offset: page.start, size: page.len() };
        self.socket.send(message, Some(descriptor.as_fd())).map_err(logged)?;
        self.last_sent = Some((hold, descriptor));
        Ok(())
    }
}

fn logged(error: Error) -> Refusal {
    tracing::warn!(%error, "a block could not be exported");
    Refusal::Failed
}

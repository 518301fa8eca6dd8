//! The exporter's thread, which hands out descriptors and keeps each block while an importer has it.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pageloom_hal::{Descriptor, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::message::{Message, Refusal};
use super::registry::{Claim, Exported, Registry, end_ticket, registry};
use super::socket::{Socket, failed, is_ready_within};

/// The thread wakes every 10 ms while it cannot listen, or while it waits for an importer to exit.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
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
pub(super) fn flush() {
    let Some(exporter) = registry().ok().and_then(|registry| registry.exporter) else { return };
    let ask = |socket: Socket| {
        socket.send(Message::Flush, None)?;
        is_ready_within(&socket, PollFlags::IN, None);
        socket.receive()
    };
    if let Err(error) = Socket::connect(exporter).and_then(ask) {
        tracing::warn!(%error, "blocks that importers have released may still count as theirs");
    }
}

fn start() -> Result<u128> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty()).map_err(failed("getrandom"))?;
    let exporter = u128::from_le_bytes(random);
    let listener = Socket::listen(exporter)?;
    let thread = std::thread::Builder::new().name("pageloom-share".into());
    match thread.spawn(move || serve(exporter, listener)) {
        Ok(_) => Ok(exporter),
        Err(error) => Err(Error::new(ErrorKind::Other, format!("cannot start a thread: {error}"))),
    }
}

struct Importer {
    socket: Socket,
    /// The last descriptor that was sent, with its hold. It stays open since NVIDIA's driver exports ten
    /// times more slowly while no export is open. It keeps a page's memory, so it is closed before the hold
    /// ends.
    last_sent: Option<(u64, Descriptor)>,
    holds: HashMap<u64, (Arc<dyn Exported>, Claim)>,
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

fn serve(exporter: u128, listener: Socket) {
    let (mut listener, mut importers) = (Some(listener), Vec::<Importer>::new());
    let mut disconnected = Vec::<Disconnected>::new();
    loop {
        listener = listener.or_else(|| Socket::listen(exporter).ok());
        let sockets = importers.iter().map(|importer| &importer.socket).chain(&listener);
        let mut polled: Vec<_> = sockets.map(|each| PollFd::new(each, PollFlags::IN)).collect();
        let timeout =
            if listener.is_none() || !disconnected.is_empty() { Some(&TICK) } else { None };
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
            let _ = socket.send(Message::Flush, None);
        }
        let (Some(listening), Some(true)) = (&listener, ready.next()) else { continue };
        match listening.accept() {
            Ok(socket) => {
                importers.push(Importer { socket, last_sent: None, holds: HashMap::new() });
            }
            Err(error) => {
                tracing::warn!(%error, "an importer was turned away");
                // An importer whose connection cannot be accepted would wait for ever. Closing the listener
                // needs no descriptor, and ends every connection that was not accepted.
                let lacks = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM];
                if lacks.iter().any(|errno| error.code() == Some(errno.raw_os_error().into())) {
                    listener = None;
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
            let (hold, answered) = match self.socket.receive()?.0 {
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
        self.holds.insert(hold, (block, claim));
        self.socket.send(Message::Held { hold, place }, None).map(drop).map_err(logged)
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

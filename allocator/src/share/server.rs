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
use super::offers::{Claim, Exported, Offers, end_offer, offers};
use super::socket::{Socket, failed, is_ready_within};

/// How often the thread wakes while it cannot listen, or while an importer is ending.
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// An importer that closes its connection and lives on, as after `exec`, keeps its blocks this long.
const LONGEST_END: Duration = Duration::from_secs(2);

/// Makes an offer with `add`, and returns the name of this process's socket.
pub(super) fn offer(add: impl FnOnce(&mut Offers)) -> Result<u128> {
    let mut offers = offers()?;
    let exporter = offers.exporter.map_or_else(start, Ok)?;
    offers.exporter = Some(exporter);
    add(&mut offers);
    Ok(exporter)
}

/// Returns when the thread has read all that importers have sent so far. Without this, a process
/// that learns of a release by other means could be faster than its own thread.
pub(super) fn flush() {
    let Some(exporter) = offers().ok().and_then(|offers| offers.exporter) else { return };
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
    /// The descriptor that was sent last, with its hold. NVIDIA's driver takes ten times as long for an
    /// export while no other is open. It keeps a page's memory, so it closes before that hold ends.
    last_sent: Option<(u64, Descriptor)>,
    holds: HashMap<u64, (Arc<dyn Exported>, Claim)>,
}

/// An importer whose connection has ended. A dying process closes its files in no fixed order, so its
/// kernels can outlast the connection. Its blocks are kept until the process is gone.
struct Ending {
    _importer: Importer,
    process: Descriptor,
    since: Instant,
}

impl Ending {
    fn of(importer: Importer) -> Option<Self> {
        if importer.holds.is_empty() {
            return None;
        }
        let process = importer.socket.other_process()?;
        Some(Self { _importer: importer, process, since: Instant::now() })
    }

    fn is_over(&self) -> bool {
        is_ready_within(&self.process, PollFlags::IN, Some(Duration::ZERO))
            || self.since.elapsed() >= LONGEST_END
    }
}

fn serve(exporter: u128, listener: Socket) {
    let (mut listener, mut importers) = (Some(listener), Vec::<Importer>::new());
    let mut ending = Vec::<Ending>::new();
    loop {
        listener = listener.or_else(|| Socket::listen(exporter).ok());
        let sockets = importers.iter().map(|importer| &importer.socket).chain(&listener);
        let mut polled: Vec<_> = sockets.map(|each| PollFd::new(each, PollFlags::IN)).collect();
        // After a signal, no socket is ready.
        let _ = poll(&mut polled, (listener.is_none() || !ending.is_empty()).then_some(&TICK));
        let ready: Vec<_> = polled.iter().map(|each| !each.revents().is_empty()).collect();

        let (mut ready, mut flushes) = (ready.into_iter(), Vec::new());
        for mut importer in std::mem::take(&mut importers) {
            match if ready.next() == Some(true) { importer.answer_all() } else { Ok(false) } {
                Ok(false) => importers.push(importer),
                Ok(true) => flushes.push(importer.socket),
                Err(_) => ending.extend(Ending::of(importer)),
            }
        }
        ending.retain(|ending| !ending.is_over());
        for socket in flushes {
            let _ = socket.send(Message::Flush, None);
        }
        match listener.as_ref().filter(|_| ready.next() == Some(true)).map(Socket::accept) {
            Some(Ok(socket)) => {
                importers.push(Importer { socket, last_sent: None, holds: HashMap::new() });
            }
            Some(Err(error)) => {
                tracing::warn!(%error, "an importer was turned away");
                // With no descriptor for its connection, the importer would wait for ever. To close
                // the listener takes none, and ends every connection that was not accepted.
                let lacks = [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::NOMEM];
                if lacks.iter().any(|errno| error.code() == Some(errno.raw_os_error().into())) {
                    listener = None;
                }
            }
            None => {}
        }
    }
}

impl Importer {
    /// Handles messages until none is left or one asks for a flush, and says whether one did. An
    /// error ends the connection.
    fn answer_all(&mut self) -> Result<bool> {
        while self.socket.is_ready() {
            let (hold, answered) = match self.socket.receive()?.0 {
                Message::Hold { hold, offer, block } => (hold, self.hold(hold, offer, block)),
                Message::Fetch { hold, offset } => (hold, self.send_page(hold, offset)),
                Message::Opened { offer } => {
                    end_offer(offer, |offer| offer.sent.is_some());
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
            // A failed send ends no hold: the importer may still map its other blocks.
            if let Err(refusal) = answered {
                let _ = self.socket.send(Message::Refused { hold, refusal }, None);
            }
        }
        Ok(false)
    }

    fn hold(&mut self, hold: u64, offer: u64, block: u64) -> Result<(), Refusal> {
        let block = offers().map_err(logged)?.find(offer, block).ok_or(Refusal::Gone)?;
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

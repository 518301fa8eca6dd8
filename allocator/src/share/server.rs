//! The thread that hands out descriptors, and holds each block while an importer has it.

use std::collections::HashMap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use pageloom_hal::{Descriptor, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::offers::{Exported, Offers, Place, offers};
use super::socket::{Message, Socket, failed};
use crate::base::ResourceId;
use crate::page_pool::Need;

/// Makes an offer with `add`, and returns the name of the socket with what `add` returns.
pub(super) fn offer<T>(add: impl FnOnce(&mut Offers) -> T) -> Result<(u128, T)> {
    let mut offers = offers()?;
    let exporter = offers.exporter.map_or_else(start, Ok)?;
    offers.exporter = Some(exporter);
    Ok((exporter, add(&mut offers)))
}

pub(super) fn withdraw(number: u64) {
    let block = offers().map(|mut offers| offers.whole.remove(&number));
    // Its drop can call the driver, so the lock is released by now.
    drop(block);
}

/// Returns when the thread has read all that importers have sent so far. Without this, a process
/// that hears of a release by other means could be faster than its own thread.
pub(super) fn hear_importers(need: Need) {
    let Some(exporter) = offers().ok().and_then(|offers| offers.exporter) else { return };
    let ask =
        |socket: Socket| socket.send(Message::Hear(need), None).and_then(|()| socket.receive());
    if let Err(error) = Socket::connect(exporter).and_then(ask) {
        tracing::warn!(%error, "what importers have let go of may still count as theirs");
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
    /// The descriptor that was sent last, with its block. NVIDIA's driver takes ten times as long for an
    /// export while no other is open. It keeps a page's memory, so it closes before the block's hold ends.
    last_sent: Option<(u64, Descriptor)>,
    /// Each block, with a use for every hold that was not released.
    held: HashMap<u64, Held>,
    /// It has opened a block in place, so its connection lasts as long as its process.
    is_a_receiver: bool,
}

/// The sends that were on their way to a receiver when it ended. Nothing says whom a send is for, so
/// they are given up only once no receiver is left.
#[derive(Default)]
struct Orphans {
    /// The sends below this number were made before a receiver died with blocks in hand.
    of_the_killed: u64,
    /// The same for any receiver's end, which may have been a planned one.
    of_the_ended: u64,
}

impl Orphans {
    fn give_up(&mut self, need: Need) {
        let end = match need {
            Need::Sleep => return,
            Need::Trim => std::mem::take(&mut self.of_the_killed),
            Need::Memory => std::mem::take(self).of_the_ended,
        };
        let orphans = offers().map(|mut offers| offers.take_unopened_before(end));
        drop(orphans);
    }
}

type Held = (Arc<dyn Exported>, Vec<Box<dyn Send>>);

/// How often the thread tries to listen again while it cannot.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

fn serve(exporter: u128, listener: Socket) {
    let (mut listener, mut importers) = (Some(listener), Vec::<Importer>::new());
    let mut orphans = Orphans::default();
    loop {
        listener = listener.or_else(|| Socket::listen(exporter).ok());
        let sockets = importers.iter().map(|importer| &importer.socket).chain(&listener);
        let mut polled: Vec<_> = sockets.map(|each| PollFd::new(each, PollFlags::IN)).collect();
        // After a signal, none is ready.
        let _ = poll(&mut polled, listener.is_none().then_some(&RETRY));
        let ready: Vec<_> = polled.iter().map(|each| !each.revents().is_empty()).collect();
        let (mut ready, mut hearings) = (ready.into_iter(), Vec::new());
        for mut importer in std::mem::take(&mut importers) {
            match if ready.next() == Some(true) { importer.answer_all() } else { Ok(None) } {
                Ok(None) => importers.push(importer),
                Ok(Some(need)) => hearings.push((importer.socket, need)),
                Err(_) => importer.end(&mut orphans),
            }
        }
        for (socket, need) in hearings {
            if !importers.iter().any(|importer| importer.is_a_receiver) {
                orphans.give_up(need);
            }
            let _ = socket.send(Message::Hear(need), None);
        }
        match listener.as_ref().filter(|_| ready.next() == Some(true)).map(Socket::accept) {
            Some(Ok(socket)) => {
                let held = HashMap::new();
                importers.push(Importer { socket, last_sent: None, held, is_a_receiver: false })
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
    fn end(self, orphans: &mut Orphans) {
        let (now, has_blocks) = (ResourceId::unique().number(), !self.held.is_empty());
        if self.is_a_receiver {
            orphans.of_the_ended = now;
            orphans.of_the_killed = if has_blocks { now } else { orphans.of_the_killed };
        }
        if has_blocks {
            self.socket.wait_for_the_other_end();
        }
    }

    /// Answers each message that has come, up to one that asks for a hearing. An error ends the
    /// connection, and with it every hold.
    fn answer_all(&mut self) -> Result<Option<Need>> {
        while self.socket.is_ready() {
            match self.socket.receive()?.0 {
                Message::Take { offer } => self.grant(offer)?,
                Message::Hold { offer, block } => self.hold(offer, block)?,
                Message::Fetch { block, offset } => self.send_page(block, offset as usize)?,
                Message::Release { block } => self.release(block),
                Message::Hear(need) => return Ok(Some(need)),
                other => return Err(Error::invalid(format!("an importer has sent {other:?}"))),
            }
        }
        Ok(None)
    }

    /// Says whether the block is awake.
    fn begin_use(&mut self, block: Arc<dyn Exported>) -> bool {
        let Some(in_use) = Arc::clone(&block).begin_use() else { return false };
        self.held.entry(block.number()).or_insert((block, Vec::new())).1.push(in_use);
        true
    }

    fn release(&mut self, block: u64) {
        let Some((_, uses)) = self.held.get_mut(&block) else { return };
        if uses.len() > 1 {
            uses.pop();
        } else {
            self.last_sent.take_if(|(of, _)| *of == block);
            self.held.remove(&block);
        }
    }

    fn grant(&mut self, offer: u64) -> Result<()> {
        let Some(block) = offers()?.whole.get(&offer).cloned() else {
            return self.socket.send(Message::Gone, None);
        };
        let Some((page, descriptor)) = page_of(&*block, 0) else {
            return self.socket.send(Message::Failed, None);
        };
        if offer != block.number() {
            withdraw(offer);
        }
        let granted = Message::Granted { len: block.place()?.len as u64, size: page.len() as u64 };
        let number = block.number();
        self.begin_use(block);
        self.send_descriptor(granted, number, descriptor)
    }

    fn hold(&mut self, offer: u64, block: u64) -> Result<()> {
        self.is_a_receiver = true;
        let Some(block) = offers()?.find_in_place(block) else {
            return self.socket.send(Message::Gone, None);
        };
        let Ok(Place { segment, segment_size, offset, len }) = block.place() else {
            return self.socket.send(Message::Failed, None);
        };
        if !self.begin_use(block) {
            return self.socket.send(Message::Asleep, None);
        }
        let send = offers()?.take_unopened(offer);
        drop(send);
        self.socket.send(Message::Held { offset: offset as u64, len: len as u64 }, None)?;
        self.socket.send(Message::Segment { name: segment, size: segment_size as u64 }, None)
    }

    fn send_page(&mut self, block: u64, offset: usize) -> Result<()> {
        match self.held.get(&block).and_then(|(block, _)| page_of(&**block, offset)) {
            Some((page, descriptor)) => {
                let page = Message::Page { offset: page.start as u64, size: page.len() as u64 };
                self.send_descriptor(page, block, descriptor)
            }
            None => self.socket.send(Message::Failed, None),
        }
    }

    fn send_descriptor(&mut self, with: Message, block: u64, descriptor: Descriptor) -> Result<()> {
        let sent = self.socket.send(with, Some(descriptor.as_fd()));
        self.last_sent = self.held.contains_key(&block).then_some((block, descriptor));
        sent
    }
}

fn page_of(block: &dyn Exported, offset: usize) -> Option<(Range<usize>, Descriptor)> {
    let opened =
        block.page(offset).and_then(|(page, export)| Ok((page, Descriptor::open(export)?)));
    opened.inspect_err(|error| tracing::warn!(%error, "a block could not be exported")).ok()
}

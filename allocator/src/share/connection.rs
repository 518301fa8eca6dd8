//! An importer's side of the protocol.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use pageloom_hal::{Descriptor, Error, ErrorKind, ProcessGuard, Result};
use rustix::event::{PollFd, PollFlags};

use super::kept::Kept;
use super::message::{Message, Refusal, Socket, Stamps};
use super::registry::Place;
use super::server;
use super::wait::InterruptibleWait;
use crate::base::{PerProcess, ResourceId, lock_anyway};
use crate::socket::is_ready_within;

/// How long a wait sleeps before it checks for a signal again.
const STEP: Duration = Duration::from_millis(100);

/// All imports from one exporter share a connection, so that an import takes no descriptor of its own.
pub(super) struct Connection {
    socket: Socket,
    /// Only the thread that holds this lock sends requests and reads answers.
    turn: Mutex<()>,
    /// The messages that the socket's buffer had no room for, as when the exporter is stopped.
    unsent: Mutex<Unsent>,
    process: ProcessGuard,
    kept: Arc<Kept>,
}

#[derive(Default)]
struct Unsent {
    messages: VecDeque<Message>,
    has_a_thread: bool,
}

/// While this lives, the exporter keeps the block where it is.
pub(super) struct Hold {
    connection: Arc<Connection>,
    number: u64,
    /// `None` if the block's pages cannot be kept after the import.
    pub stamps: Option<Stamps>,
}

impl Hold {
    pub(super) fn kept(&self) -> &Kept {
        &self.connection.kept
    }
}

/// One import's use of a connection, during which no other thread reads from it.
pub(super) struct Turn<'a> {
    connection: &'a Arc<Connection>,
    _lock: MutexGuard<'a, ()>,
    /// The offset of a page that was requested and has not been received yet.
    asked: Option<usize>,
}

/// A page's offsets in its segment, and its descriptor.
pub(super) type Page = (Range<usize>, Descriptor);

impl Connection {
    pub(super) fn to(exporter: u128) -> Result<Arc<Self>> {
        static ALL: PerProcess<Mutex<HashMap<u128, Arc<Connection>>>> = PerProcess::new();
        let mut all = lock_anyway(ALL.get());
        all.retain(|_, connection| Arc::strong_count(connection) > 1 || !connection.has_ended());
        if let Some(connection) = all.get(&exporter) {
            return Ok(Arc::clone(connection));
        }
        let (socket, process) = (server::connect(exporter)?, ProcessGuard::current());
        let (turn, unsent, kept) = Default::default();
        let connection = Arc::new(Self { socket, turn, unsent, process, kept });
        if let Some(theirs) = connection.kept.start() {
            // After a failure, the drop of that end stops the thread.
            let _ = connection.socket.send(Message::Watch, Some(theirs.as_fd()));
        }
        all.insert(exporter, Arc::clone(&connection));
        Ok(connection)
    }

    /// Whether the exporter has closed this unused connection. To find out, this discards all late answers.
    fn has_ended(&self) -> bool {
        while self.socket.is_ready() {
            if self.socket.receive().is_err() {
                return true;
            }
        }
        false
    }

    /// Sends `message` without blocking. If the buffer is full, a new thread sends the message later.
    pub(super) fn post(self: &Arc<Self>, message: Message) {
        if self.process.check().is_err() {
            return;
        }
        let mut unsent = self.unsent();
        unsent.messages.push_back(message);
        if !self.send_what_fits(&mut unsent) && !unsent.has_a_thread {
            let (this, thread) = (Arc::clone(self), std::thread::Builder::new());
            // If no thread can be started, the next `post` tries the messages again.
            unsent.has_a_thread =
                thread.name("pageloom-post".into()).spawn(move || this.send_the_rest()).is_ok();
        }
    }

    fn send_the_rest(&self) {
        loop {
            is_ready_within(&self.socket, PollFlags::OUT, None);
            let mut unsent = self.unsent();
            if self.send_what_fits(&mut unsent) {
                unsent.has_a_thread = false;
                return;
            }
        }
    }

    /// Sends messages until the buffer is full, and returns whether none is left. A message is dropped if its
    /// send fails, since an exporter that has exited does not need it.
    fn send_what_fits(&self, unsent: &mut Unsent) -> bool {
        while let Some(&message) = unsent.messages.front() {
            if let Ok(false) = self.socket.send(message, None) {
                return false;
            }
            unsent.messages.pop_front();
        }
        true
    }

    fn unsent(&self) -> MutexGuard<'_, Unsent> {
        lock_anyway(&self.unsent)
    }

    /// Waits for this thread's turn. A stopped exporter can block the current turn, so a signal ends the
    /// wait.
    pub(super) fn turn(self: &Arc<Self>) -> Result<Turn<'_>> {
        let mut wait = InterruptibleWait::new();
        let lock = loop {
            match self.turn.try_lock() {
                Ok(lock) => break lock,
                Err(TryLockError::Poisoned(poisoned)) => break poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => {
                    wait.sleep(&mut [], Duration::from_micros(100))?;
                }
            }
        };
        Ok(Turn { connection: self, _lock: lock, asked: None })
    }
}

impl Turn<'_> {
    /// Asks the exporter to keep the block that a ticket names, and returns the block's place.
    pub(super) fn hold(&mut self, ticket: u64, block: u64) -> Result<(Hold, Place)> {
        let number = ResourceId::unique().number();
        let mut hold = Hold { connection: Arc::clone(self.connection), number, stamps: None };
        self.connection.post(Message::Hold { hold: number, ticket, block });
        match self.answer(&hold)?.0 {
            Message::Held { place, stamps, .. }
                if place
                    .offset
                    .checked_add(place.len)
                    .is_some_and(|end| end <= place.segment_size) =>
            {
                hold.stamps = stamps;
                Ok((hold, place))
            }
            other => Err(error_of(other)),
        }
    }

    /// Requests the page around `offset` early, so that its export overlaps the mapping of the previous page.
    pub(super) fn ask_ahead(&mut self, hold: &Hold, offset: usize) {
        if self.asked.replace(offset) != Some(offset) {
            self.connection.post(Message::Fetch { hold: hold.number, offset });
        }
    }

    /// The page around `offset`, which lies in the held block.
    pub(super) fn fetch(&mut self, hold: &Hold, offset: usize) -> Result<Page> {
        self.ask_ahead(hold, offset);
        self.asked = None;
        match self.answer(hold)? {
            (Message::Page { offset: start, size, .. }, descriptor)
                if offset.checked_sub(start).is_some_and(|into| into < size) =>
            {
                let lost = || Error::new(ErrorKind::Other, "this process has too many open files");
                Ok((start..start.saturating_add(size), descriptor.ok_or_else(lost)?))
            }
            (other, _) => Err(error_of(other)),
        }
    }

    fn answer(&self, hold: &Hold) -> Result<(Message, Option<Descriptor>)> {
        let (socket, mut wait) = (&self.connection.socket, InterruptibleWait::new());
        loop {
            while !socket.is_ready() {
                wait.sleep(&mut [PollFd::new(socket, PollFlags::IN)], STEP)?;
            }
            let ended = "the exporter has ended, has too many open files, or runs another release \
                         of Pageloom";
            let (message, descriptor) = socket.receive().map_err(|_| Error::invalid(ended))?;
            if message.answers() == Some(hold.number) {
                return Ok((message, descriptor));
            }
        }
    }
}

impl Drop for Turn<'_> {
    /// Discards a page that was requested early. Its unread descriptor would keep the page's memory until the
    /// next import.
    fn drop(&mut self) {
        let socket = &self.connection.socket;
        if self.asked.is_some() && is_ready_within(socket, PollFlags::IN, Some(STEP)) {
            let _ = socket.receive();
        }
    }
}

fn error_of(answer: Message) -> Error {
    match answer {
        Message::Refused { refusal: Refusal::Gone, .. } => {
            Error::invalid("the block was freed, or its ticket is used up")
        }
        Message::Refused { refusal: Refusal::Asleep, .. } => {
            Error::invalid("the block's tag is asleep: the exporter must wake it")
        }
        Message::Refused { refusal: Refusal::OnHost, .. } => Error::invalid(
            "the block's tag lives on the host: the exporter must move it to the device",
        ),
        _ => {
            let message = "the exporter has too many open files, or its driver has failed";
            Error::new(ErrorKind::Other, message)
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.connection.post(Message::Release { hold: self.number });
    }
}

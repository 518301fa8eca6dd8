//! An importer's questions to an exporter.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use pageloom_hal::{Descriptor, Error, ErrorKind, ProcessGuard, Result};

use super::Ticket;
use super::offers::Place;
use super::socket::{Message, Socket};
use crate::base::{Mutex, MutexGuard, PerProcess, lock};

/// While this lives, the exporter keeps the block where it is.
pub(super) struct Hold {
    connection: Arc<Connection>,
    block: u64,
}

/// One serves all imports from an exporter, so that they cost no descriptor each. It stays open
/// between them, so that the exporter sees this process end.
struct Connection {
    socket: Mutex<Socket>,
    process: ProcessGuard,
}

/// Gets the pages of one held block. It has the connection to itself, so that it can ask ahead.
pub(super) struct Fetcher<'a> {
    socket: MutexGuard<'a, Socket>,
    block: u64,
    /// The offset of the question whose answer has not been read.
    asked: Option<usize>,
}

/// A page's offsets in its segment, and its descriptor.
pub(super) type Page = (Range<usize>, Descriptor);

impl Connection {
    fn to(exporter: u128, process: ProcessGuard) -> Result<Arc<Self>> {
        static ALL: PerProcess<Mutex<HashMap<u128, Arc<Connection>>>> = PerProcess::new();
        let mut all = lock(ALL.get())?;
        all.retain(|_, connection| Arc::strong_count(connection) > 1 || !connection.has_ended());
        if let Some(connection) = all.get(&exporter) {
            return Ok(Arc::clone(connection));
        }
        let socket = Mutex::new(Socket::connect(exporter)?);
        let connection = Arc::new(Self { socket, process });
        all.insert(exporter, Arc::clone(&connection));
        Ok(connection)
    }

    /// No question is under way, so all that can have come is the end.
    fn has_ended(&self) -> bool {
        lock(&self.socket).is_ok_and(|socket| socket.is_ready())
    }
}

impl Hold {
    /// Also returns where the block lies and, unless it is in place, its one page.
    pub(super) fn take(
        ticket: &Ticket,
        process: ProcessGuard,
    ) -> Result<(Self, Place, Option<Page>)> {
        let (connection, &Ticket { offer, block, .. }) =
            (Connection::to(ticket.exporter, process)?, ticket);
        let socket = lock(&connection.socket)?;
        let question = if ticket.is_in_place {
            Message::Hold { offer, block }
        } else {
            Message::Take { offer }
        };
        let answer = socket.send(question, None).and_then(|()| socket.receive()).map_err(ended)?;
        let (offset, len, segment, size, descriptor) = match answer {
            (Message::Granted { len, size }, descriptor) => {
                (0, len, block << 1 | 1, size, Some(descriptor))
            }
            (Message::Held { offset, len }, _) => match socket.receive().map_err(ended)?.0 {
                Message::Segment { name, size } => (offset, len, name, size, None),
                other => return Err(refusal(other)),
            },
            (other, _) => return Err(refusal(other)),
        };
        drop(socket);
        let (offset, len, segment_size) = (offset as usize, len as usize, size as usize);
        let hold = Self { connection, block };
        if offset.checked_add(len).is_none_or(|end| end > segment_size) {
            return Err(refusal(Message::Failed));
        }
        let page = descriptor.map(|it| it.ok_or_else(lost)).transpose()?;
        let place = Place { segment, segment_size, offset, len };
        Ok((hold, place, page.map(|descriptor| (0..segment_size, descriptor))))
    }

    pub(super) fn fetcher(&self) -> Result<Fetcher<'_>> {
        Ok(Fetcher { socket: lock(&self.connection.socket)?, block: self.block, asked: None })
    }
}

impl Fetcher<'_> {
    /// Lets the exporter export the page around `offset` while this process maps the one before.
    pub(super) fn ask_ahead(&mut self, offset: usize) -> Result<()> {
        if self.asked != Some(offset) {
            self.discard_the_answer();
            let question = Message::Fetch { block: self.block, offset: offset as u64 };
            self.socket.send(question, None).map_err(ended)?;
            self.asked = Some(offset);
        }
        Ok(())
    }

    /// The page around `offset`, which lies in the block.
    pub(super) fn fetch(&mut self, offset: usize) -> Result<Page> {
        self.ask_ahead(offset)?;
        self.asked = None;
        match self.socket.receive().map_err(ended)? {
            (Message::Page { offset: start, size }, descriptor)
                if (offset as u64).checked_sub(start).is_some_and(|into| into < size) =>
            {
                let end = start.saturating_add(size);
                Ok((start as usize..end as usize, descriptor.ok_or_else(lost)?))
            }
            (other, _) => Err(refusal(other)),
        }
    }

    /// An answer that nobody reads would be taken for that of the connection's next question.
    fn discard_the_answer(&mut self) {
        if self.asked.take().is_some() {
            let _ = self.socket.receive();
        }
    }
}

impl Drop for Fetcher<'_> {
    fn drop(&mut self) {
        self.discard_the_answer();
    }
}

fn ended(_: Error) -> Error {
    Error::invalid("the exporter has ended, or has too many open files")
}

fn lost() -> Error {
    Error::new(ErrorKind::Other, "this process has too many open files")
}

fn refusal(answer: Message) -> Error {
    match answer {
        Message::Gone => Error::invalid("the block was freed, or its ticket is used up"),
        Message::Asleep => Error::invalid("the block's tag is asleep: the exporter must wake it"),
        _ => {
            let message = "the exporter has too many open files, or its driver has failed";
            Error::new(ErrorKind::Other, message)
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Connection { socket, process } = &*self.connection;
        // It fails only if the exporter is gone, or is not this process's to talk to.
        let socket = process.check().and_then(|()| lock(socket));
        let _ = socket.and_then(|socket| socket.send(Message::Release { block: self.block }, None));
    }
}

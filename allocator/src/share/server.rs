//! The thread that hands out descriptors, and holds each block while an importer has it.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use pageloom_hal::{Descriptor, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::socket::{Message, Socket, failed};
use crate::base::{Mutex, PerProcess, lock};

/// The memory of a block, of any backend.
pub(super) trait Exported: Send + Sync {
    /// The block's number, which is also that of its standing offer.
    fn number(&self) -> u64;
    /// The block's length, and the size of its memory.
    fn sizes(&self) -> (usize, usize);
    fn descriptor(&self) -> Result<OwnedFd>;
}

#[derive(Default)]
struct Offers {
    /// Names the socket, once the thread runs.
    exporter: Option<u128>,
    /// One whose number is not its block's ends when it is taken.
    open: HashMap<u64, Arc<dyn Exported>>,
}

static OFFERS: PerProcess<Mutex<Offers>> = PerProcess::new();

/// Lets importers take `block` under `number`, and returns the name of the socket.
pub(super) fn offer(number: u64, block: Arc<dyn Exported>) -> Result<u128> {
    let mut offers = lock(OFFERS.get())?;
    let exporter = offers.exporter.map_or_else(start, Ok)?;
    offers.exporter = Some(exporter);
    offers.open.entry(number).or_insert(block);
    Ok(exporter)
}

pub(super) fn withdraw(number: u64) {
    let block = lock(OFFERS.get()).map(|mut offers| offers.open.remove(&number));
    // Its drop can call the driver, so the lock is released by now.
    drop(block);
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
    /// Each block, once for every `Take` that was not released.
    held: HashMap<u64, Vec<Arc<dyn Exported>>>,
}

/// How often the thread tries to listen again while it cannot.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

fn serve(exporter: u128, listener: Socket) {
    let (mut listener, mut importers) = (Some(listener), Vec::<Importer>::new());
    loop {
        listener = listener.or_else(|| Socket::listen(exporter).ok());
        let sockets = importers.iter().map(|importer| &importer.socket).chain(&listener);
        let mut polled: Vec<_> = sockets.map(|each| PollFd::new(each, PollFlags::IN)).collect();
        // After a signal, none is ready.
        let _ = poll(&mut polled, listener.is_none().then_some(&RETRY));
        let ready: Vec<_> = polled.iter().map(|each| !each.revents().is_empty()).collect();
        let mut ready = ready.into_iter();
        importers.retain_mut(|importer| ready.next() != Some(true) || importer.answer().is_ok());
        match listener.as_ref().filter(|_| ready.next() == Some(true)).map(Socket::accept) {
            Some(Ok(socket)) => importers.push(Importer { socket, held: HashMap::new() }),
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
    /// An error ends the connection, and with it every hold.
    fn answer(&mut self) -> Result<()> {
        match self.socket.receive()?.0 {
            Message::Take { offer } => self.grant(offer),
            Message::Release { block } => {
                if self
                    .held
                    .get_mut(&block)
                    .is_some_and(|held| held.pop().is_some() && held.is_empty())
                {
                    self.held.remove(&block);
                }
                Ok(())
            }
            other => Err(Error::invalid(format!("an importer has sent {other:?}"))),
        }
    }

    fn grant(&mut self, offer: u64) -> Result<()> {
        let Some(block) = lock(OFFERS.get())?.open.get(&offer).cloned() else {
            return self.socket.send(Message::Gone, None);
        };
        let descriptor = match Descriptor::open(|| block.descriptor()) {
            Ok(descriptor) => descriptor,
            Err(error) => {
                tracing::warn!(%error, "a block could not be exported");
                return self.socket.send(Message::Failed, None);
            }
        };
        if offer != block.number() {
            withdraw(offer);
        }
        let (len, size) = block.sizes();
        self.held.entry(block.number()).or_default().push(block);
        let granted = Message::Granted { len: len as u64, size: size as u64 };
        self.socket.send(granted, Some(descriptor.as_fd()))
    }
}

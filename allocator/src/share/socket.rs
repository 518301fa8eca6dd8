//! The connection between an importer and an exporter, and its messages.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use pageloom_hal::{Descriptor, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// To the exporter: hold the block of this offer for me, and send its descriptor.
    Take { offer: u64 },
    /// To the exporter: undo one `Take` of this block.
    Release { block: u64 },
    /// To the importer, with the descriptor: the block's length, and the size of its memory.
    Granted { len: u64, size: u64 },
    /// To the importer: there is no such offer.
    Gone,
    /// To the importer: the driver did not export the memory.
    Failed,
}

impl Message {
    fn encode(self) -> [[u8; 8]; 3] {
        let words = match self {
            Self::Take { offer } => [1, offer, 0],
            Self::Release { block } => [2, block, 0],
            Self::Granted { len, size } => [3, len, size],
            Self::Gone => [4, 0, 0],
            Self::Failed => [5, 0, 0],
        };
        words.map(u64::to_le_bytes)
    }

    fn decode(words: [[u8; 8]; 3]) -> Option<Self> {
        Some(match words.map(u64::from_le_bytes) {
            [1, offer, _] => Self::Take { offer },
            [2, block, _] => Self::Release { block },
            [3, len, size] => Self::Granted { len, size },
            [4, ..] => Self::Gone,
            [5, ..] => Self::Failed,
            _ => return None,
        })
    }
}

pub(super) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::driver(ErrorKind::Other, call, errno.raw_os_error().into(), errno)
}

/// One end of a connection whose other end is the same user's, or a listener.
pub(super) struct Socket(Descriptor);

impl Socket {
    fn new(flags: SocketFlags) -> Result<Self> {
        let flags = flags | SocketFlags::CLOEXEC;
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
        Descriptor::open(|| open().map_err(failed("socket"))).map(Self)
    }

    /// An abstract name goes with its socket, so a killed exporter leaves no file behind.
    fn address(exporter: u128) -> Result<SocketAddrUnix> {
        let name = format!("pageloom-{exporter:032x}");
        SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed("bind"))
    }

    pub(super) fn listen(exporter: u128) -> Result<Self> {
        let socket = Self::new(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &Self::address(exporter)?).map_err(failed("bind"))?;
        net::listen(&socket, 128).map_err(failed("listen"))?;
        Ok(socket)
    }

    /// The connection never blocks, so that no importer can stall the others.
    pub(super) fn accept(&self) -> Result<Self> {
        let accept = || net::accept_with(self, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        Self(Descriptor::open(|| accept().map_err(failed("accept")))?).of_the_same_user()
    }

    pub(super) fn connect(exporter: u128) -> Result<Self> {
        let (socket, address) = (Self::new(SocketFlags::empty())?, Self::address(exporter)?);
        match retry_on_intr(|| net::connect(&socket, &address)) {
            Err(Errno::CONNREFUSED) => Err(Error::invalid(
                "the exporter has ended, has too many open files, or runs on another machine or in \
                 another network namespace",
            )),
            result => result.map_err(failed("connect")).and_then(|()| socket.of_the_same_user()),
        }
    }

    fn of_the_same_user(self) -> Result<Self> {
        let theirs = net::sockopt::socket_peercred(&self).map_err(failed("getsockopt"))?.uid;
        if theirs != rustix::process::geteuid() {
            let user = theirs.as_raw();
            return Err(Error::invalid(format!("the other process is of another user, {user}")));
        }
        Ok(self)
    }

    pub(super) fn send(&self, message: Message, descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, words) = (SendAncillaryBuffer::new(&mut space), message.encode());
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let bytes = [IoSlice::new(words.as_flattened())];
        let sent = retry_on_intr(|| net::sendmsg(self, &bytes, &mut control, SendFlags::NOSIGNAL));
        sent.map(drop).map_err(failed("sendmsg"))
    }

    /// Blocks until a message has come, or the connection has ended, which is an error.
    pub(super) fn receive(&self) -> Result<(Message, Option<Descriptor>)> {
        // A fork waits while a descriptor is being opened, so the long wait comes before that.
        retry_on_intr(|| poll(&mut [PollFd::new(self, PollFlags::IN)], None))
            .map_err(failed("poll"))?;
        let mut message = None;
        let descriptor = Descriptor::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut words) = (RecvAncillaryBuffer::new(&mut space), [[0; 8]; 3]);
            let bytes = &mut [IoSliceMut::new(words.as_flattened_mut())];
            let got = net::recvmsg(self, bytes, &mut control, RecvFlags::CMSG_CLOEXEC);
            if got.is_ok_and(|got| got.bytes == 24 && !got.flags.contains(ReturnFlags::TRUNC)) {
                message = Message::decode(words);
            }
            let first = control.drain().find_map(|each| match each {
                RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                _ => None,
            });
            first.ok_or_else(|| Error::invalid("the message has no descriptor"))
        });
        let message = message.ok_or_else(|| Error::invalid("the other process has ended"))?;
        Ok((message, descriptor.ok()))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

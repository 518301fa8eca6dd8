//! The socket between an importer and an exporter. No call on it blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use pageloom_hal::{Descriptor, Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::message::{Message, Words};

pub(super) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::driver(ErrorKind::Other, call, errno.raw_os_error().into(), errno)
}

/// A listener, or one end of a connection between two processes of the same user.
pub(super) struct Socket(Descriptor);

impl Socket {
    fn new() -> Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
        Descriptor::open(|| open().map_err(failed("socket"))).map(Self)
    }

    /// An abstract name disappears with its socket, so a killed exporter leaves no file behind.
    fn address(exporter: u128) -> Result<SocketAddrUnix> {
        let name = format!("pageloom-{exporter:032x}");
        SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(failed("bind"))
    }

    pub(super) fn listen(exporter: u128) -> Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &Self::address(exporter)?).map_err(failed("bind"))?;
        net::listen(&socket, 128).map_err(failed("listen"))?;
        Ok(socket)
    }

    pub(super) fn accept(&self) -> Result<Self> {
        let accept = || net::accept_with(self, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        Self(Descriptor::open(|| accept().map_err(failed("accept")))?).of_the_same_user()
    }

    pub(super) fn connect(exporter: u128) -> Result<Self> {
        let (socket, address) = (Self::new()?, Self::address(exporter)?);
        match retry_on_intr(|| net::connect(&socket, &address)) {
            Err(Errno::CONNREFUSED) => Err(Error::invalid(
                "the exporter has ended, has too many open files, or runs on another machine or in \
                 another network namespace",
            )),
            Err(Errno::AGAIN) => Err(Error::invalid(
                "the exporter accepts no connection, and may be stopped. The ticket is still good",
            )),
            result => result.map_err(failed("connect")).and_then(|()| socket.of_the_same_user()),
        }
    }

    /// The process id of the other end, if it is visible here, and its user id. This calls libc since rustix
    /// cannot return the process id 0, which a process in another namespace has.
    fn peer(&self) -> Result<(Option<Pid>, u32)> {
        let (mut peer, mut len) =
            (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as _);
        let (socket, place) = (self.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the socket is open, and the kernel writes at most `len` bytes at `place`.
        match unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
        } {
            0 => Ok((Pid::from_raw(peer.pid), peer.uid)),
            _ => Err(failed("getsockopt")(
                Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO),
            )),
        }
    }

    fn of_the_same_user(self) -> Result<Self> {
        let (_, user) = self.peer()?;
        if user != rustix::process::geteuid().as_raw() {
            return Err(Error::invalid(format!(
                "the other process belongs to another user, {user}"
            )));
        }
        Ok(self)
    }

    /// Whether a message has come, or the connection has ended.
    pub(super) fn is_ready(&self) -> bool {
        is_ready_within(self, PollFlags::IN, Some(Duration::ZERO))
    }

    /// A descriptor that becomes readable when the process at the other end has exited. Returns `None` if the
    /// other end is this process, has exited already, or is in another namespace.
    pub(super) fn other_process(&self) -> Option<Descriptor> {
        let pid = self.peer().ok()?.0.filter(|&pid| pid != rustix::process::getpid())?;
        Descriptor::open(|| pidfd_open(pid, PidfdFlags::empty()).map_err(failed("pidfd_open"))).ok()
    }

    /// Sends `message`, or returns `false` if the socket's buffer is full.
    pub(super) fn send(&self, message: Message, descriptor: Option<BorrowedFd>) -> Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, words) = (SendAncillaryBuffer::new(&mut space), message.encode());
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let bytes = [IoSlice::new(words.as_flattened())];
        match net::sendmsg(self, &bytes, &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(failed("sendmsg")(errno)),
        }
    }

    /// Reads the next message of a socket that [is ready](Self::is_ready). Fails if the connection has ended.
    pub(super) fn receive(&self) -> Result<(Message, Option<Descriptor>)> {
        let mut message = None;
        let descriptor = Descriptor::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut words) = (RecvAncillaryBuffer::new(&mut space), Words::default());
            let bytes = &mut [IoSliceMut::new(words.as_flattened_mut())];
            let got = net::recvmsg(self, bytes, &mut control, RecvFlags::CMSG_CLOEXEC);
            if got.is_ok_and(|got| {
                got.bytes == size_of::<Words>() && !got.flags.contains(ReturnFlags::TRUNC)
            }) {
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

/// Waits until `file` is ready for `events`. Without a `time`, there is no limit.
pub(super) fn is_ready_within(file: &impl AsFd, events: PollFlags, time: Option<Duration>) -> bool {
    let time = time.and_then(|time| Timespec::try_from(time).ok());
    retry_on_intr(|| poll(&mut [PollFd::new(file, events)], time.as_ref())) == Ok(1)
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

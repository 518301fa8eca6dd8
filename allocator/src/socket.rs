//! Sockets between processes of one user. No call on them blocks.
//!
//! A listener has a file in `/dev/shm`, which containers with one IPC namespace share. It has an abstract name too,
//! which containers with one network namespace share. The next process removes the file of one that was killed.

use std::fs;
use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use pageloom_hal::{Descriptor, Error, ErrorKind, PerProcess, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::base::lock_anyway;

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "pageloom-";

pub(crate) type Words = [u64; 10];

/// The messages of one protocol.
pub(crate) trait Message: Copy {
    fn encode(self) -> Words;
    fn decode(words: Words) -> Option<Self>;
}

/// `words`, followed by zeros.
pub(crate) fn padded(words: &[u64]) -> Words {
    std::array::from_fn(|index| words.get(index).copied().unwrap_or(0))
}

/// The files of this process's listeners, which go at its exit.
static OWN_FILES: PerProcess<Mutex<Vec<PathBuf>>> = PerProcess::new();

pub(crate) fn random_number() -> Result<u128> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty()).map_err(failed("getrandom"))?;
    Ok(u128::from_le_bytes(random))
}

/// The names that start with `start`, among those of this user's listeners. Some may have ended.
pub(crate) fn names_of_listeners(start: &str) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_prefix(PREFIX))
            && name.starts_with(start)
            && entry
                .metadata()
                .is_ok_and(|file| file.file_type().is_socket() && file.uid() == geteuid().as_raw())
        {
            names.push(name.to_string());
        }
    }
    names
}

fn file_of(name: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("{PREFIX}{name}"))
}

fn remove_at_exit(file: PathBuf) {
    extern "C" fn at_exit() {
        for file in OWN_FILES.get().try_lock().iter().flat_map(|files| files.iter()) {
            let _ = fs::remove_file(file);
        }
    }
    let mut files = lock_anyway(OWN_FILES.get());
    if files.is_empty() {
        // SAFETY: the handler only removes files, and waits for no lock.
        unsafe { libc::atexit(at_exit) };
    }
    if !files.contains(&file) {
        files.push(file);
    }
}

pub(crate) fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::driver(ErrorKind::Other, call, errno.raw_os_error().into(), errno)
}

/// A listener, or one end of a connection between two processes of the same user.
pub(crate) struct Socket<M>(Descriptor, PhantomData<fn(M)>);

impl<M: Message> Socket<M> {
    const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

    fn new() -> Result<Self> {
        let open =
            || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, Self::FLAGS, None);
        Descriptor::open(|| open().map_err(failed("socket"))).map(Self::over)
    }

    pub(crate) fn over(descriptor: Descriptor) -> Self {
        Self(descriptor, PhantomData)
    }

    /// The two ends of a new connection.
    pub(crate) fn pair() -> Result<(Self, Self)> {
        let mut second = None;
        let first = Descriptor::open(|| {
            let ends =
                net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, Self::FLAGS, None)
                    .map_err(failed("socketpair"))?;
            second = Some(Descriptor::open(|| Ok(ends.1))?);
            Ok(ends.0)
        })?;
        Ok((Self::over(first), Self::over(second.expect("both ends were opened"))))
    }

    fn abstract_address(name: &str) -> Result<SocketAddrUnix, Errno> {
        SocketAddrUnix::new_abstract_name(format!("{PREFIX}{name}").as_bytes())
    }

    fn listen(address: Result<SocketAddrUnix, Errno>) -> Result<Self> {
        let socket = Self::new()?;
        address.and_then(|address| net::bind(&socket, &address)).map_err(failed("bind"))?;
        net::listen(&socket, 128).map_err(failed("listen"))?;
        Ok(socket)
    }

    pub(crate) fn listen_in_the_network_namespace(name: &str) -> Result<Self> {
        Self::listen(Self::abstract_address(name))
    }

    pub(crate) fn listen_at_a_file(name: &str) -> Result<Self> {
        for other in names_of_listeners("") {
            let _ = Self::connect_to_a_file(&other);
        }
        // The file gets its name only once it accepts connections. Otherwise another process would remove it.
        let (file, unfinished) =
            (file_of(name), Path::new(FOLDER).join(format!(".{PREFIX}{name}")));
        let socket = Self::listen(SocketAddrUnix::new(&unfinished))?;
        rustix::fs::rename(&unfinished, &file).map_err(failed("rename"))?;
        remove_at_exit(file);
        Ok(socket)
    }

    pub(crate) fn accept(&self) -> Result<Self> {
        let accept = || net::accept_with(self, Self::FLAGS);
        Self::over(Descriptor::open(|| accept().map_err(failed("accept")))?).of_the_same_user()
    }

    /// Returns `None` if nothing listens there.
    fn connect(address: Result<SocketAddrUnix, Errno>) -> Result<Option<Self>> {
        let socket = Self::new()?;
        match address.and_then(|address| retry_on_intr(|| net::connect(&socket, &address))) {
            Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(None),
            result => {
                result.map_err(failed("connect")).and_then(|()| socket.of_the_same_user()).map(Some)
            }
        }
    }

    pub(crate) fn connect_in_the_network_namespace(name: &str) -> Result<Option<Self>> {
        Self::connect(Self::abstract_address(name))
    }

    /// If the listener has ended, this removes its file.
    pub(crate) fn connect_to_a_file(name: &str) -> Result<Option<Self>> {
        let socket = Self::connect(SocketAddrUnix::new(file_of(name)))?;
        if socket.is_none() {
            let _ = fs::remove_file(file_of(name));
        }
        Ok(socket)
    }

    /// The process id of the other end, or 0 if that is in another namespace.
    pub(crate) fn peer_id(&self) -> u32 {
        self.peer().map_or(0, |(pid, _)| Pid::as_raw(pid) as u32)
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
        if user != geteuid().as_raw() {
            return Err(Error::invalid(format!(
                "the other process belongs to another user, {user}"
            )));
        }
        Ok(self)
    }

    /// Whether a message has come, or the connection has ended.
    pub(crate) fn is_ready(&self) -> bool {
        is_ready_within(self, PollFlags::IN, Some(Duration::ZERO))
    }

    /// A descriptor that becomes readable when the process at the other end has exited. Returns `None` if the
    /// other end is this process, has exited already, or is in another namespace.
    pub(crate) fn other_process(&self) -> Option<Descriptor> {
        let pid = self.peer().ok()?.0.filter(|&pid| pid != rustix::process::getpid())?;
        Descriptor::open(|| pidfd_open(pid, PidfdFlags::empty()).map_err(failed("pidfd_open"))).ok()
    }

    /// Sends `message`, or returns `false` if the socket's buffer is full.
    pub(crate) fn send(&self, message: M, descriptor: Option<BorrowedFd>) -> Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, words) =
            (SendAncillaryBuffer::new(&mut space), message.encode().map(u64::to_le_bytes));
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
    pub(crate) fn receive(&self) -> Result<(M, Option<Descriptor>)> {
        let mut message = None;
        let descriptor = Descriptor::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut words) =
                (RecvAncillaryBuffer::new(&mut space), Words::default().map(u64::to_le_bytes));
            let bytes = &mut [IoSliceMut::new(words.as_flattened_mut())];
            let got = net::recvmsg(self, bytes, &mut control, RecvFlags::CMSG_CLOEXEC);
            if got.is_ok_and(|got| {
                got.bytes == size_of::<Words>() && !got.flags.contains(ReturnFlags::TRUNC)
            }) {
                message = M::decode(words.map(u64::from_le_bytes));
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
pub(crate) fn is_ready_within(file: &impl AsFd, events: PollFlags, time: Option<Duration>) -> bool {
    let time = time.and_then(|time| Timespec::try_from(time).ok());
    retry_on_intr(|| poll(&mut [PollFd::new(file, events)], time.as_ref())) == Ok(1)
}

impl<M> AsFd for Socket<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether the call that has failed with `error` could succeed later, as a connection to a stopped process can.
pub(crate) fn would_block(error: &Error) -> bool {
    error.code() == Some(Errno::AGAIN.raw_os_error().into())
}

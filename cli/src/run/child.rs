//! Runs the program as a child, which gets each signal once, as if it had been started directly.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use nix::sys::signal::Signal::{
    self, SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,
};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, raise, signal};
use nix::sys::{prctl, wait::waitpid};
use nix::unistd::{ForkResult, Pid, fork};

const PASSED_ON: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

/// The process has no other thread.
pub(super) fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let watched = SigSet::from_iter(PASSED_ON) | SIGCHLD;
    // If this process had inherited an ignored SIGCHLD, the program's exit status would be lost.
    // SAFETY: the default action runs no code.
    unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
    let before = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: both calls are single system calls, which a forked child may make.
    unsafe {
        // A kill cannot be passed on, so the kernel does that.
        command.pre_exec(move || {
            Ok(prctl::set_pdeathsig(SIGKILL).and_then(|()| before.thread_set_mask())?)
        });
    }
    let status = wait_for(command, &watched);
    before.thread_set_mask()?;
    status
}

fn wait_for(command: &mut Command, watched: &SigSet) -> io::Result<ExitStatus> {
    let (mut detector, mut child) = (GroupSignalDetector::start()?, command.spawn()?);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let received = watched.wait()?;
        if received != SIGCHLD && !detector.has_got(received) {
            kill(Pid::from_raw(child.id() as i32), received)?;
        }
    }
}

/// If a signal has ended the program, it ends this process too.
pub(super) fn end_as(status: ExitStatus) {
    let Some(Ok(fatal)) = status.signal().map(Signal::try_from) else { return };
    // The program has written its own core file. If a step fails, the caller exits with the shell's code.
    let _ = prctl::set_dumpable(false);
    // SAFETY: the default action runs no code.
    let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
    let _ = raise(fatal);
}

/// A further process in the program's process group, which detects signals that are sent to the whole group.
///
/// A terminal, `timeout` and batch schedulers signal a whole group, and a receiver cannot tell that from the
/// signal. If this process gets a signal too, the program has it already.
struct GroupSignalDetector {
    socket: UnixStream,
    process: Pid,
}

impl GroupSignalDetector {
    /// How long to wait for a signal. A scheduler may signal the processes one after another.
    const PATIENCE: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 100_000_000 };

    /// The signals are blocked.
    fn start() -> io::Result<Self> {
        let (socket, mut theirs) = UnixStream::pair()?;
        // SAFETY: the child makes only system calls, and then exits.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { socket, process: child });
        }
        drop(socket);
        let mut asked = [0];
        while let (Ok(()), Ok(wanted)) =
            (theirs.read_exact(&mut asked), Signal::try_from(i32::from(asked[0])))
        {
            // SAFETY: the call reads the set and the time.
            let got = unsafe {
                libc::sigtimedwait(
                    SigSet::from(wanted).as_ref(),
                    std::ptr::null_mut(),
                    &Self::PATIENCE,
                )
            };
            let _ = theirs.write_all(&[u8::from(got > 0)]);
        }
        // SAFETY: it ends the process, and runs none of the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }

    fn has_got(&mut self, signal: Signal) -> bool {
        let mut answer = [0];
        self.socket
            .write_all(&[signal as u8])
            .and_then(|()| self.socket.read_exact(&mut answer))
            .is_ok()
            && answer == [1]
    }
}

impl Drop for GroupSignalDetector {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let _ = waitpid(self.process, None);
    }
}

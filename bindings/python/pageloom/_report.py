"""`pageloom run --report`: runs a job as a child process, so that even a crash gets a report."""

import os
import re
import signal
import socket
import sys
import tempfile
from pathlib import Path

from . import Error, _native

PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


def check(page: str, arguments: list[str]) -> None:
    """Fails before the job starts if its report could not be written. A job may run for a day."""
    if os.environ.get("PAGELOOM_TRACE"):
        raise Error(
            "--report records a trace of its own: unset PAGELOOM_TRACE, or run `pageloom report` "
            "on that trace"
        )
    path = Path(page)
    # A user who forgets the report's name passes the script's name in its place.
    is_given = path.is_file() and any(map(path.samefile, filter(os.path.exists, arguments)))
    if path.suffix == ".py" or is_given:
        raise Error(f"--report would overwrite {page}: give it the page's name, such as job.html")
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise Error(f"--report cannot write {page!r}")


def run(page: str, name: str, words: list[str], variables: dict[str, str]) -> int:
    """Runs the job, writes its report to `page`, and returns its status as a shell would."""
    with tempfile.TemporaryDirectory(prefix="pageloom-") as folder:
        trace = Path(folder, re.sub(r"\W", "_", Path(name).stem)[:100] + ".csv")
        status = _wait_for(
            words, variables | {"PAGELOOM_TRACE": str(trace), "_PAGELOOM_REPORT": "1"}
        )
        has_page = _write(page, Path(folder), has_failed=status != 0)
    return 128 - status if status < 0 else status or (0 if has_page else 2)


class _GroupSignalDetector:
    """An extra process in the job's process group, which detects signals sent to the whole group.

    A terminal, `timeout` and batch schedulers signal a whole group, and a receiver cannot tell that
    from the signal. If this process gets a signal too, the job already has it, so the signal must
    not be forwarded. Create this process while the signals are blocked.
    """

    # How long to wait for the signal. A scheduler may signal the processes one after another.
    _SECONDS = 0.1

    def __enter__(self) -> "_GroupSignalDetector":
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = os.fork()
            if self._process == 0:
                try:
                    self._socket.close()
                    while asked := theirs.recv(1):
                        has_got = signal.sigtimedwait(asked, self._SECONDS) is not None
                        theirs.send(bytes([has_got]))
                finally:
                    os._exit(0)
        return self

    def has_got(self, number: int) -> bool:
        try:
            self._socket.send(bytes([number]))
            return self._socket.recv(1) == b"\1"
        except OSError:
            return False

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        os.waitpid(self._process, 0)


def _wait_for(words: list[str], variables: dict[str, str]) -> int:
    watched = PASSED_ON | {signal.SIGCHLD}
    # If this process inherited an ignored SIGCHLD, the job's exit status would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    try:
        with _GroupSignalDetector() as detector:
            job = os.posix_spawn(words[0], words, variables, setsigmask=before)
            while not (ending := os.waitpid(job, os.WNOHANG))[0]:
                number = signal.sigwait(watched)
                if number != signal.SIGCHLD and not detector.has_got(number):
                    os.kill(job, number)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return os.waitstatus_to_exitcode(ending[1])


def _write(page: str, folder: Path, has_failed: bool) -> bool:
    def rank(trace: Path) -> tuple[bool, int]:
        return has_failed and trace.with_suffix(".room").exists(), trace.stat().st_size

    traces = sorted(folder.glob("*.csv"), key=rank)
    if not traces:
        print("pageloom: no report, since the job allocated nothing on a device", file=sys.stderr)
        return False
    trace, room = traces[-1], traces[-1].with_suffix(".room")
    if len(traces) > 1:
        which = "one that ran out of memory" if rank(trace)[0] else "the busiest"
        print(f"pageloom: of {len(traces)} devices or processes, this is {which}", file=sys.stderr)
    memory = [f"--memory={room.read_text()}"] if room.exists() and room.stat().st_size else []
    if memory and not has_failed:
        _drop_failures(trace)
    # Standard output belongs to the job, so the report command prints to standard error.
    os.dup2(2, 1)
    # Python's own handler would not act on Ctrl-C until the native command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["pageloom", "report", str(trace), f"--output={page}", *memory]) == 0


def _drop_failures(trace: Path) -> None:
    """Removes the failed requests from the trace of a job that succeeded.

    Such a job did not need that memory, as in a search for the largest batch size.
    """
    whole = trace.rename(trace.with_suffix(".whole"))
    with whole.open("rb") as rows, trace.open("wb") as kept:
        kept.writelines(row for row in rows if b"allocate failure" not in row)

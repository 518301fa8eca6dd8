"""`pageloom run --report`: records a job from outside it, so that a crash has a report too."""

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
    """A job may run for a day, so what would stop its report stops it at once."""
    if os.environ.get("PAGELOOM_TRACE"):
        raise Error("--report records a trace of its own: unset PAGELOOM_TRACE, or report on that")
    path = Path(page)
    # Who forgets the page's name gives the script's in its place.
    is_given = path.is_file() and any(map(path.samefile, filter(os.path.exists, arguments)))
    if path.suffix == ".py" or is_given:
        raise Error(f"--report would overwrite {page}: give it the page's name, such as job.html")
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise Error(f"--report cannot write {page!r}")


def run(page: str, name: str, words: list[str], variables: dict[str, str]) -> int:
    """Runs the job, writes its page, and returns its status as a shell would."""
    with tempfile.TemporaryDirectory(prefix="pageloom-") as folder:
        trace = Path(folder, re.sub(r"\W", "_", Path(name).stem)[:100] + ".csv")
        status = _wait_for(
            words, variables | {"PAGELOOM_TRACE": str(trace), "_PAGELOOM_REPORT": "1"}
        )
        has_page = _write(page, Path(folder), has_failed=status != 0)
    return 128 - status if status < 0 else status or (0 if has_page else 2)


class _Bystander:
    """A third process in the job's group. A signal that it gets too has reached the job by itself.

    A terminal, `timeout` and batch schedulers signal a whole group, and the signal does not say so.
    Make it while the signals are blocked.
    """

    # A scheduler that signals one process after another needs a moment for all.
    _SECONDS = 0.1

    def __enter__(self) -> "_Bystander":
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
    # A parent that ignores its children's ends passes that on, and their status would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    try:
        with _Bystander() as bystander:
            job = os.posix_spawn(words[0], words, variables, setsigmask=before)
            while not (ending := os.waitpid(job, os.WNOHANG))[0]:
                number = signal.sigwait(watched)
                if number != signal.SIGCHLD and not bystander.has_got(number):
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
    # Standard output is the job's.
    os.dup2(2, 1)
    # Python's own handler would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["pageloom", "report", str(trace), f"--output={page}", *memory]) == 0


def _drop_failures(trace: Path) -> None:
    """A job that has ended well did not need what it was refused, as in a batch size search."""
    whole = trace.rename(trace.with_suffix(".whole"))
    with whole.open("rb") as rows, trace.open("wb") as kept:
        kept.writelines(row for row in rows if b"allocate failure" not in row)

"""The `pageloom` command, with `run` added."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import Error, _native, configure

RUN_USAGE = """\
Usage: pageloom run SCRIPT [ARGUMENTS...]
       pageloom run -m MODULE [ARGUMENTS...]

Runs Python with Pageloom as the allocator of PyTorch and CuPy, in its child processes too.
Settings come from PAGELOOM_CONF, and PAGELOOM_TRACE names a file to record in."""


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        _run(arguments[1:])
    if arguments in ([], ["-h"], ["--help"], ["help"]):
        print(RUN_USAGE, end="\n\n", flush=True)
    # Python's own handlers would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["pageloom", *arguments])


def _run(arguments: list[str]) -> NoReturn:
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(RUN_USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    try:
        if arguments[0].startswith("-") and arguments[0] not in ("-", "-m", "-c"):
            # Some of Python's own flags would skip the hook.
            raise Error(f"unknown option {arguments[0]}: expected a script, -m or -c")
        configure()
    except Error as error:
        print(f"pageloom: {error}", file=sys.stderr)
        sys.exit(2)
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "_PAGELOOM_RUN": str(os.getpid()),
    }
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, **variables})


if __name__ == "__main__":
    sys.exit(main())

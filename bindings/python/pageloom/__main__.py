"""The `pageloom` command, with `run` added."""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from . import Error, _native, _report, _startup, configure

RUN_USAGE = """\
Usage: pageloom run [OPTIONS] SCRIPT [ARGUMENTS...]
       pageloom run [OPTIONS] -m MODULE [ARGUMENTS...]
       pageloom run [OPTIONS] COMMAND [ARGUMENTS...]

Runs Python with Pageloom as the allocator of PyTorch, CuPy, RMM and Numba, in its child processes
too.
  --without LIBRARIES  let some of torch,cupy,rmm,numba keep their own allocator
  --report HTML        write the job's report to HTML when it ends, even if it runs out of memory
A COMMAND, such as vllm or torchrun, is looked for in this Python's environment, then on the PATH.
Settings come from PAGELOOM_CONF, and PAGELOOM_TRACE names a file to record in."""


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        _run(arguments[1:])
    if arguments in ([], ["-h"], ["--help"], ["help"]):
        print(RUN_USAGE, end="\n\n", flush=True)
    # Python's own handler would not act on Ctrl-C until the native command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["pageloom", *arguments])


def _run(arguments: list[str]) -> NoReturn:
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(RUN_USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    try:
        without, page, arguments = _options(arguments)
        if arguments[0].startswith("-") and arguments[0] not in ("-", "-m", "-c"):
            # Some of Python's own flags, such as -I, would skip Pageloom's `sitecustomize`.
            raise Error(f"unknown option {arguments[0]}: expected a script, a command, -m or -c")
        if page is not None:
            _report.check(page, arguments)
        configure()
    except Error as error:
        print(f"pageloom: {error}", file=sys.stderr)
        sys.exit(2)
    command = _command(arguments[0])
    words = [command, *arguments[1:]] if command else [sys.executable, *arguments]
    # Python ignores SIGPIPE, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    variables = {**os.environ, **_startup.variables(), _startup.WITHOUT: without}
    try:
        if page is not None:
            name = arguments[1] if arguments[0] == "-m" and arguments[1:] else arguments[0]
            sys.exit(_report.run(page, name, words, variables))
        os.execve(words[0], words, variables)
    except OSError as error:
        print(f"pageloom: cannot run {words[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(2)


def _options(arguments: list[str]) -> tuple[str, str | None, list[str]]:
    """Returns the libraries named by --without, the path given to --report, and the rest."""
    given: dict[str, list[str]] = {"--without": [], "--report": []}
    while arguments and arguments[0].partition("=")[0] in given:
        option, *rest = [*arguments[0].split("=", 1), *arguments[1:]]
        given[option].append(rest[0] if rest else "")
        arguments = rest[1:]
    names = [name for value in given["--without"] for name in value.split(",")]
    page = next(iter(given["--report"]), None)
    if given["--report"][1:]:
        raise Error("--report is given twice")
    if unknown := [name for name in names if name not in _startup.LIBRARIES]:
        raise Error(f"--without takes some of {','.join(_startup.LIBRARIES)}, not {unknown[0]!r}")
    if not arguments:
        raise Error("expected a script, a command, -m or -c")
    return ",".join(names), page, arguments


def _command(name: str) -> str | None:
    """The path of the command `name`, or None if there is none or Python should run `name`.

    A script or a folder with `__main__.py` wins over a command. Any other folder, such as `vllm` in
    a checkout, does not.
    """
    if name.startswith("-") or os.sep in name:
        return None
    if Path(name).is_file() or Path(name, "__main__.py").is_file():
        return None
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


if __name__ == "__main__":
    sys.exit(main())

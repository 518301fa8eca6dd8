"""The `pageloom` command."""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

from . import Error, _native, _startup

RUN_USAGE = """\
Usage: pageloom run [OPTIONS] SCRIPT [ARGUMENTS...]
       pageloom run [OPTIONS] -m MODULE [ARGUMENTS...]
       pageloom run [OPTIONS] PROGRAM [ARGUMENTS...]

Runs Python with Pageloom as the allocator of PyTorch, CuPy, RMM and Numba, in its child processes
too. In any program it serves the calls of cuMemAllocAsync, as those of JAX and candle.
  --without LIBRARIES  let some of torch,cupy,rmm,numba keep their own allocator; with cuda, the
                       driver serves cuMemAllocAsync
  --report HTML        write the job's report to HTML when it ends, even if it runs out of memory
A PROGRAM, such as vllm or torchrun, is looked for in this Python's environment, then on the PATH.
Settings come from PAGELOOM_CONF, and PAGELOOM_TRACE names a file to record in."""


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] == ["run"]:
        arguments = ["run", *_prepare_to_run(arguments[1:])]
    elif arguments in ([], ["-h"], ["--help"], ["help"]):
        print(RUN_USAGE, end="\n\n", flush=True)
    # Python's own handler would not act on Ctrl-C until the native command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(["pageloom", *arguments])


def _prepare_to_run(arguments: list[str]) -> list[str]:
    """Puts the import hook into the environment, and returns the native command's arguments."""
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(RUN_USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    try:
        without, page, arguments = _options(arguments)
        if arguments[0].startswith("-") and arguments[0] not in ("-", "-m", "-c"):
            # Some of Python's own flags, such as -I, would skip Pageloom's `sitecustomize`.
            raise Error(f"unknown option {arguments[0]}: expected a script, a command, -m or -c")
        if page == "":
            raise Error("--report cannot write a page that has no name")
    except Error as error:
        print(f"pageloom: {error}", file=sys.stderr)
        sys.exit(2)
    command = _command(arguments[0])
    words = [command, *arguments[1:]] if command else [sys.executable, *arguments]
    os.environ.update({**_startup.variables(), _startup.WITHOUT: without})
    flags = [] if page is None else [f"--report={page}"]
    if "cuda" in without.split(","):
        flags.append("--without-cuda")
    if command is None or _is_python(command):
        name = arguments[1] if arguments[0] == "-m" and arguments[1:] else arguments[0]
        flags.append(f"--python={name}")
    return [*flags, "--", *words]


def _is_python(program: str) -> bool:
    """Whether an executable file is Python itself, or a script for Python."""
    try:
        with open(program, "rb") as file:
            start = file.readline(200)
    except OSError:
        return False
    if start.startswith(b"#!"):
        return b"python" in start or program.endswith(".py")
    return Path(program).name.startswith("python") or not start.startswith(b"\x7fELF")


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
    """The path of the program `name`, or None if there is none or Python should run `name`.

    A script or a folder with `__main__.py` wins over a command. Any other folder, such as `vllm` in
    a checkout, does not.
    """
    if name.startswith("-") or Path(name, "__main__.py").is_file():
        return None
    if os.sep in name or Path(name).is_file():
        is_python_itself = Path(name).name.startswith("python") and Path(name).suffix != ".py"
        is_a_program = shutil.which(os.path.abspath(name)) and (
            is_python_itself or not _is_python(name)
        )
        return os.path.abspath(name) if is_a_program else None
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


if __name__ == "__main__":
    sys.exit(main())

"""Loads the C++ adapter for the installed PyTorch: a prebuilt one, or one compiled at first use.

PyTorch's C++ interface changes with each minor release, so each release needs its own binary.
"""

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._errors import Error
from ._process import library_path

SOURCES = Path(__file__).with_name("adapters")
INCLUDE = Path(__file__).with_name("include")
# Only a wheel from ci/wheel has this folder.
PREBUILT = Path(__file__).with_name("prebuilt")
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
KNOWN_RELEASES = "PyTorch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
# Takes a source and an empty folder, and returns the source that is to be compiled.
Convert = Callable[[Path, Path], Path]


@contextmanager
def naming_the_known_releases(torch: Any) -> Iterator[None]:
    """If PyTorch is newer than any known release, adds the known releases to an error's message."""
    try:
        yield
    except Error as error:
        if _minor_release(torch) <= NEWEST_TORCH:
            raise
        raise Error(
            f"Pageloom is known to work with {KNOWN_RELEASES}, and this is {torch.__version__}. "
            f"Install one of those, or a newer Pageloom. {error}"
        ) from error


def load_cuda_adapter(torch: Any) -> ctypes.CDLL:
    if prebuilt := _prebuilt_cuda_adapter(torch):
        try:
            return ctypes.CDLL(str(prebuilt))
        except OSError as error:
            # A distribution's own build of a release can export other symbols.
            cause = f"Pageloom compiles an adapter, since the wheel's does not load: {error}"
            warnings.warn(cause, RuntimeWarning, stacklevel=4)
    home = Path(torch.__file__).parent
    flags = [*torch_flags(torch), *(f"-isystem{each}" for each in _cuda_headers(torch))]
    libraries = [f"-L{home / 'lib'}", "-lc10", "-lc10_cuda"]
    return load("cuda.cpp", flags, libraries, torch)


def _prebuilt_cuda_adapter(torch: Any) -> Path | None:
    """The wheel's adapter for this PyTorch, if there is one.

    An adapter built for another C++ interface may load without an error, and PyTorch would then
    call the wrong methods. So only a final release gets a prebuilt adapter: a nightly or a build
    from source can have any interface.
    """
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+cu\d+)?", str(torch.__version__))
    if release is None or not torch.compiled_with_cxx11_abi():
        return None
    adapter = PREBUILT / f"cuda-{release[1]}.so"
    return adapter if adapter.is_file() else None


def _minor_release(torch: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])


def torch_flags(torch: Any) -> list[str]:
    if _minor_release(torch) < OLDEST_TORCH:
        raise Error(f"Pageloom works with {KNOWN_RELEASES}, and this is {torch.__version__}")
    return [
        f"-isystem{Path(torch.__file__).with_name('include')}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]


def _cuda_headers(torch: Any) -> list[Path]:
    """The folders with CUDA's headers. Those that came with PyTorch are tried first."""
    major = torch.version.cuda.split(".")[0]
    packages = [f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc"]
    sites = [Path(torch.__file__).parents[1], *map(Path, sys.path)]
    homes = [site / package for site in sites for package in packages]
    homes += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    homes += [Path(nvcc).resolve().parents[1] for nvcc in [shutil.which("nvcc")] if nvcc]
    homes += [Path("/usr/local/cuda"), Path(sys.prefix) / "targets/x86_64-linux"]
    homes += [site / "triton/backends/nvidia" for site in sites]
    folders = []
    for header in ["cuda_runtime_api.h", "crt/host_defines.h"]:
        found = [home / "include" for home in homes if (home / "include" / header).is_file()]
        if not found:
            raise Error(
                f"Pageloom cannot build its PyTorch adapter: CUDA's header {header} was not found. "
                "Set CUDA_HOME, or run `pip install nvidia-cuda-runtime nvidia-cuda-crt`"
            )
        folders.append(found[0])
    return folders


def load(
    source: str, flags: list[str], libraries: list[str], torch: Any, convert: Convert | None = None
) -> ctypes.CDLL:
    framework = f"PyTorch {torch.__version__}"
    arguments = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-I{INCLUDE}", *flags]
    arguments += [str(library_path()), *libraries]
    digest = hashlib.sha256(repr([framework, arguments]).encode())
    for each in sorted([*SOURCES.iterdir(), *INCLUDE.iterdir()]):
        digest.update(each.read_bytes())
    adapter = _cache() / f"{Path(source).stem}-{digest.hexdigest()[:16]}.so"
    try:
        if not adapter.exists():
            _build(SOURCES / source, convert, arguments, adapter, framework)
        return ctypes.CDLL(str(adapter))
    except OSError as error:
        raise Error(
            f"Pageloom cannot build or load its adapter for {framework}: {error}. Empty "
            f"{adapter.parent}, or set PAGELOOM_CACHE to a folder where programs can be written "
            "and run"
        ) from error


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("PAGELOOM_CACHE") or Path(caches) / "pageloom").absolute()


def _build(
    source: Path, convert: Convert | None, arguments: list[str], adapter: Path, framework: str
) -> None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "c++", "clang++"]
    compilers = [words for words in map(shlex.split, names) if shutil.which(words[0])]
    if not compilers:
        raise Error(
            f"Pageloom builds a small adapter for {framework}, and found no C++ compiler (tried "
            f"{', '.join(names)}). Install g++, or set CXX"
        )
    adapter.parent.mkdir(parents=True, exist_ok=True)
    # Several ranks may build at once, so each builds in its own folder and renames the result.
    with tempfile.TemporaryDirectory(dir=adapter.parent) as folder:
        if convert is not None:
            source = convert(source, Path(folder))
        command = [*compilers[0], str(source), *arguments, "-o", os.path.join(folder, adapter.name)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise Error(
                f"Pageloom's adapter does not compile against {framework}. Set CXX to a compiler "
                f"that has C++20, or report this:\n{shlex.join(command)}\n{done.stderr[:4000]}"
            )
        os.replace(command[-1], adapter)

"""The adapter for a build of PyTorch for Intel's GPUs."""

import ctypes
import os
from pathlib import Path
from typing import Any

from . import _compile
from ._errors import Error
from ._process import say_once

_COLLECTIVES = "ALLREDUCE", "REDUCE_SCATTER", "ALLGATHERV", "BROADCAST", "ALLTOALL"


def protect_collectives() -> None:
    """Makes oneCCL copy through buffers of its own.

    Otherwise it shows a peer only the first page of a tensor, and the peer reads past that page.
    """
    for collective in _COLLECTIVES:
        variable = f"CCL_SYCL_{collective}_TMP_BUF"
        if os.environ.setdefault(variable, "1") != "1":
            say_once(f"{variable} is not 1, so that collective can give wrong sums on XPU")
    world_size = os.environ.get("WORLD_SIZE", "")
    if world_size.isdecimal() and int(world_size) > 1:
        say_once(
            "on XPU, only all-reduce, reduce-scatter, all-gather, broadcast and all-to-all are "
            "safe under Pageloom. Other calls of oneCCL, such as send and receive, can lose the "
            "device or give wrong bytes"
        )


def load_adapter(torch: Any) -> ctypes.CDLL:
    flags = _compile.torch_flags(torch)
    runtime = _loaded_runtime()
    flags += [f"-isystem{_headers_of(runtime)}", "-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING"]
    libraries = [str(runtime), f"-L{Path(torch.__file__).with_name('lib')}"]
    # The adapter's base class is in one of the last two, depending on the release.
    libraries += ["-lc10", "-lc10_xpu", "-ltorch_xpu", "-ltorch_python"]
    return _compile.load("xpu.cpp", flags, libraries, torch)


def _loaded_runtime() -> Path:
    """The libsycl that PyTorch has loaded. PyTorch's queues work with no other version."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith("libsycl.so"):
            return path
    raise Error("Pageloom cannot build its PyTorch adapter: PyTorch has not loaded libsycl")


def _headers_of(runtime: Path) -> Path:
    """The SYCL headers. pip, conda and oneAPI all put `include` beside the library's folder."""
    folder = runtime.parents[1] / "include"
    if not (folder / "sycl/sycl.hpp").is_file():
        raise Error(
            f"Pageloom cannot build its PyTorch adapter: the headers of {runtime} are not in "
            f"{folder}. They come with the package intel-sycl-rt"
        )
    return folder

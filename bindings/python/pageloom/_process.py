"""Process-wide settings and queries."""

import contextlib
import ctypes
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from . import _native
from ._errors import DriverMissingError, InvalidArgumentError, UnsupportedError

Kind = Literal["device", "host", "shared"]
Setting = str | int | float | bool | None

# Indexed by the C header's `pageloom_memory_kind`.
KINDS: tuple[Kind, ...] = ("device", "host", "shared")
# PyTorch for ROCm has loaded its own runtime, so HIP has no library to look for.
_DRIVERS = {"cuda": ("NVIDIA", "libcuda.so.1"), "sycl": ("Intel", "libze_loader.so.1")}


def configure(**settings: Setting) -> None:
    """Adds settings, such as `cap="20GiB", slack="2%"`, to those in `PAGELOOM_CONF`.

    Call it before the first allocation. An unknown key is an error that lists the known ones.
    """
    pairs = [f"{key}={value}" for key, value in settings.items() if value is not None]
    for pair in pairs:
        if "," in pair:
            raise InvalidArgumentError(f"bad setting {pair!r}: a value cannot have a comma")
    _native.configure(",".join(pairs))


def backend() -> str:
    """The backend in use: the one that `PAGELOOM_BACKEND` names, or the first that loads."""
    return _native.backend()[0]


def device_count() -> int:
    """How many devices the backend has."""
    return _native.backend()[1]


def library_path() -> Path:
    """The shared object that has the functions of `pageloom.h`."""
    return Path(_native.__file__)


@dataclass(frozen=True, kw_only=True)
class Owner:
    """A live block, and where it came from. `pool` is the `id` of its resource."""

    base: int
    size: int
    pool: int
    device: int
    kind: Kind


def owner_of(address: int) -> Owner | None:
    """The live block that `address` lies in, whichever framework or pool has it."""
    base, size, pool, device, kind = _native.owner_of(address)
    return Owner(base=base, size=size, pool=pool, device=device, kind=KINDS[kind]) if base else None


@functools.cache
def add_all_peers(device: int) -> None:
    """Grants access to `device` to every device that can reach it.

    This is for frameworks that enable peer access without telling Pageloom. Their call to
    `cudaDeviceEnablePeerAccess` does not cover virtual memory mappings.
    """
    for peer in range(device_count()):
        with contextlib.suppress(UnsupportedError):
            _native.add_peer(device, peer)


@functools.cache
def say_once(text: str) -> None:
    print(f"pageloom: {text}", file=sys.stderr)


def backend_for(torch: Any) -> str | None:
    """The backend that serves this build of PyTorch. A build for ROCm still says `torch.cuda`."""
    for attribute, name in [("xpu", "sycl"), ("hip", "hip"), ("cuda", "cuda")]:
        if getattr(torch.version, attribute, None):
            return name
    return None


def is_for_xpu(torch: Any) -> bool:
    return backend_for(torch) == "sycl"


def prepare(framework: str, name: str, settings: dict[str, Setting]) -> None:
    """Makes Pageloom ready to serve a framework on the backend `name`.

    It starts no driver, so the process can still fork.
    """
    if name in _DRIVERS:
        vendor, library = _DRIVERS[name]
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise DriverMissingError(
                f"Pageloom cannot serve {framework}: there is no {vendor} GPU driver ({error})"
            ) from None
    _native.require_backend(name)
    configure(**settings)
    _native.require_device_order()
    # By default NCCL registers the pages of each captured collective, and caches them by address.
    # That cache is stale once a sleep or a move has mapped other pages at the address.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")

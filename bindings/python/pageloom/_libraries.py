"""Code that the adapters for CuPy, RMM, Numba and cuda.core share."""

import functools
import gc
import importlib
import time
from collections.abc import Callable
from typing import Any

from . import _native
from ._errors import Error, OutOfMemoryError
from ._native import Account, Block
from ._process import add_all_peers
from ._resources import Stats
from ._streams import LEGACY, PER_THREAD

# By the library's name, and the device.
TENANTS: dict[tuple[str, int], "Tenant"] = {}


def import_library(module: str, name: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = f"it does not import ({error}). It comes with the package {package}"
        raise Error(f"Pageloom cannot serve {name}: {cause}") from error


def live_on_device(stats: Stats) -> int:
    """The live bytes that are in device memory: neither asleep nor on the host."""
    return stats.live_bytes - stats.sleeping_bytes - stats.live_host_bytes


class Tenant:
    """One library's blocks on one device."""

    def __init__(self, device: int) -> None:
        self.device, self.account = device, Account()
        # These libraries enable peer access without telling Pageloom, even for a device that they
        # have never allocated on.
        add_all_peers(device)

    @staticmethod
    def of(library: str, device: int) -> "Tenant":
        key = library, device
        return TENANTS.get(key) or TENANTS.setdefault(key, Tenant(device))

    def again(self, allocate: Callable[[], Block]) -> Block:
        """Collects garbage first, since arrays in reference cycles may be holding the memory."""
        gc.collect()
        return allocate()

    def twice(self, allocate: Callable[[], Block]) -> Block:
        try:
            return allocate()
        except OutOfMemoryError:
            pass
        return self.again(allocate)


class Addresses:
    """Blocks for a library that refers to them by address, and names a stream at each free.

    A library that `fails_often`, as cuDF does when it spills, must not pay a garbage collection
    for each failure. Collections that do not help then take at most a twentieth of the time.
    """

    def __init__(self, library: str, device: int, *, fails_often: bool = False) -> None:
        self._library, self._device, self._fails_often = library, device, fails_often
        self._live: dict[int, tuple[Block, int]] = {}
        self._no_collection_until = 0.0

    def allocate(self, size: int, stream: int) -> int:
        """The stream may be destroyed before the free."""
        tenant = Tenant.of(self._library, self._device)
        pool = _native.pool_for_stream(self._device, stream) if stream > LEGACY else 0
        flags = _native.TRANSIENT_STREAM if stream > PER_THREAD else 0
        request = pool, size, self._device, stream, flags, None
        allocate = functools.partial(tenant.account.allocate, *request)
        if (start := time.monotonic()) < self._no_collection_until:
            block = allocate()
        else:
            try:
                block = tenant.twice(allocate)
            except OutOfMemoryError:
                if self._fails_often:
                    self._no_collection_until = start + 20 * (time.monotonic() - start)
                raise
        self._live[block.address] = block, stream
        return block.address

    def free(self, address: int, stream: int) -> None:
        """Frees a block. Its reuse waits for the work on `stream` and on its own stream."""
        if address not in self._live:
            raise Error(f"no live block of {self._library} starts at {address:#x}")
        block, own_stream = self._live.pop(address)
        # Each thread's per-thread default stream has the same handle, so it may be another stream.
        if stream != own_stream or stream == PER_THREAD:
            block.record_stream(self._device, stream, 0, None)

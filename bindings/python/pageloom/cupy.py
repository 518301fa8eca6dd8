"""Pageloom as CuPy's allocator."""

import gc
import threading
from typing import Any

from . import _native
from ._errors import Error, OutOfMemoryError
from ._process import Setting, prepare
from ._resources import Allocator, FixedPool

__all__ = ["install"]


def install(**settings: Setting) -> None:
    """Makes CuPy allocate from Pageloom from now on. The settings are `pageloom.configure`'s."""
    prepare("CuPy", "cuda", settings)
    try:
        import cupy
    except ImportError as error:
        raise Error(f"Pageloom cannot serve CuPy: it does not import ({error})") from error
    if not isinstance(cupy.cuda.get_allocator(), _CupyAllocator):
        cupy.cuda.set_allocator(_CupyAllocator(cupy.cuda))


class _CupyAllocator:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        # CuPy does not tell when a graph is gone, so each device has one pool for all, for good.
        self._graph_pools: dict[int, FixedPool] = {}
        self._lock = threading.Lock()

    def __call__(self, size: int) -> Any:
        cuda = self._cuda
        device, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
        if device not in self._graph_pools:
            self._add_device(device)
        pool = self._graph_pools[device].id if stream.ptr and stream.is_capturing() else 0
        # The block holds the stream, which is so alive at the free.
        request = pool, size, 0, device, stream.ptr, stream
        try:
            block = _native.Block(*request)
        except OutOfMemoryError:
            block = self._retry(request)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, size, block, device), 0)

    def _retry(self, request: tuple[int, int, int, int, int, object]) -> _native.Block:
        """Arrays that only a reference cycle holds may make the room."""
        gc.collect()
        try:
            return _native.Block(*request)
        except OutOfMemoryError as error:
            _, size, _, device, *_ = request
            stats = Allocator(device).stats()
            failure = self._cuda.memory.OutOfMemoryError(size, stats.held_bytes, stats.cap_bytes)
            raise failure from error

    def _add_device(self, device: int) -> None:
        """CuPy's kernels reach other devices' arrays wherever the hardware allows."""
        with self._lock:
            for other in self._graph_pools.keys() - {device}:
                for owner, peer in [(device, other), (other, device)]:
                    if self._cuda.runtime.deviceCanAccessPeer(peer, owner):
                        _native.add_peer(owner, peer)
            self._graph_pools.setdefault(device, FixedPool(device))

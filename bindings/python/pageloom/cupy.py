"""Pageloom as CuPy's allocator."""

import gc
import itertools
from typing import Any

from . import _native
from ._errors import Error, OutOfMemoryError
from ._graphs import GraphPools
from ._process import Setting, add_all_peers, device_count, prepare
from ._resources import Allocator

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


class _Device:
    """What CuPy's arrays on one device need."""

    def __init__(self, cuda: Any, number: int) -> None:
        self.graph_pools = GraphPools(number)
        # CuPy enables a peer at each use, even one that it has never allocated on.
        add_all_peers(number)
        pairs = itertools.permutations(range(device_count()), 2)
        self.pointer_type = cuda.MemoryPointer
        if not all(cuda.runtime.deviceCanAccessPeer(*pair) for pair in pairs if number in pair):
            self.pointer_type = _pointer_without_peers(cuda)


def _pointer_without_peers(cuda: Any) -> type:
    """CuPy copies with `cudaMemcpyAsync`, which fails for mappings of GPUs that are no peers."""

    class MemoryPointer(cuda.MemoryPointer):  # type: ignore[misc]
        def __add__(self, offset: int) -> "MemoryPointer":
            return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

        def copy_from_device(self, src: Any, size: int) -> None:
            # During a capture CuPy raises an error.
            if src.device_id == self.device_id or cuda.get_current_stream().is_capturing():
                super().copy_from_device(src, size)
            elif size:
                cuda.runtime.memcpyPeer(self.ptr, self.device_id, src.ptr, src.device_id, size)

        def copy_from_device_async(self, src: Any, size: int, stream: Any = None) -> None:
            if src.device_id == self.device_id:
                super().copy_from_device_async(src, size, stream)
            elif size:
                handle = (cuda.get_current_stream() if stream is None else stream).ptr
                ends = self.ptr, self.device_id, src.ptr, src.device_id
                cuda.runtime.memcpyPeerAsync(*ends, size, handle)

    return MemoryPointer


class _CupyAllocator:
    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._devices: dict[int, _Device] = {}

    def __call__(self, size: int) -> Any:
        cuda = self._cuda
        device, stream = cuda.runtime.getDevice(), cuda.get_current_stream()
        state = self._devices.get(device) or self._devices.setdefault(device, _Device(cuda, device))
        is_capturing = stream.ptr and stream.is_capturing()
        pool = state.graph_pools.of_capture(stream.ptr).id if is_capturing else 0
        # The block holds the stream, which is so alive at the free.
        request = pool, size, 0, device, stream.ptr, stream
        try:
            block = _native.Block(*request)
        except OutOfMemoryError:
            block = self._retry(request)
        return state.pointer_type(cuda.UnownedMemory(block.address, size, block, device), 0)

    def _retry(self, request: tuple[int, int, int, int, int, object]) -> _native.Block:
        """Arrays that only a reference cycle holds, and graphs that are gone, may make the room."""
        _, size, _, device, *_ = request
        gc.collect()
        self._devices[device].graph_pools.release_spare()
        try:
            return _native.Block(*request)
        except OutOfMemoryError as error:
            stats = Allocator(device).stats()
            failure = self._cuda.memory.OutOfMemoryError(size, stats.held_bytes, stats.cap_bytes)
            raise failure from error

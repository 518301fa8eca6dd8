"""Pageloom as CuPy's allocator."""

import functools
import itertools
from typing import Any

from . import _native
from ._errors import OutOfMemoryError
from ._libraries import Tenant, import_library, live_on_device
from ._native import Block
from ._process import Setting, device_count, prepare
from ._resources import Allocator
from ._streams import PER_THREAD, is_kept_alive

__all__ = ["install"]

_GRANULE = 2 << 20


def install(**settings: Setting) -> None:
    """Makes CuPy allocate from Pageloom from now on. The settings are `pageloom.configure`'s.

    `cupy.get_default_memory_pool()` then represents Pageloom, and the pool's limit still applies.
    """
    prepare("CuPy", "cuda", settings)
    cupy = import_library("cupy", "CuPy", "cupy-cuda13x, or cupy-cuda12x")
    pool = cupy.get_default_memory_pool()
    if not hasattr(pool, "_own"):
        pool = cupy._default_memory_pool = _default_pool(cupy.cuda, pool)
        _announce_captures(cupy.cuda)
    cupy.cuda.set_allocator(pool.malloc)


def _announce_captures(cuda: Any) -> None:
    """Tells Pageloom of each capture as it starts, even if the capture allocates nothing."""
    base = cuda.stream._BaseStream
    usual = base.begin_capture

    @functools.wraps(usual)
    def begin_capture(stream: Any, *arguments: Any, **options: Any) -> None:
        device = cuda.runtime.getDevice()
        _native.begin_capture(device)
        try:
            usual(stream, *arguments, **options)
            # After this call, Pageloom itself detects the end of the capture.
            _native.pool_for_stream(device, stream.ptr)
        finally:
            _native.end_capture(device)

    base.begin_capture = begin_capture


def _uninstall(cupy: Any) -> None:
    pool = cupy.get_default_memory_pool()
    cupy._default_memory_pool = getattr(pool, "_own", pool)
    cupy.cuda.set_allocator(cupy._default_memory_pool.malloc)


def _default_pool(cuda: Any, own: Any) -> Any:
    """Builds the pool that replaces `own`, CuPy's original default pool.

    Earlier arrays stay in `own`. The limit stays there too: `own` reads CUPY_GPU_MEMORY_LIMIT, and
    a program may still use a reference to `own` from before the installation.
    """

    def tenant() -> Tenant:
        return Tenant.of("CuPy", cuda.runtime.getDevice())

    def idle_bytes() -> int:
        now = Allocator(tenant().device).stats()
        return max(0, now.held_bytes - live_on_device(now)) // _GRANULE * _GRANULE

    class MemoryPool(cuda.MemoryPool):  # type: ignore[misc]
        """Pageloom, as CuPy's pool. Its free bytes are the idle bytes of all libraries."""

        _own = own
        malloc = staticmethod(_CupyAllocator(cuda, own).malloc)
        set_limit, get_limit = staticmethod(own.set_limit), staticmethod(own.get_limit)

        def used_bytes(self) -> int:
            return int(tenant().account.block_bytes + own.used_bytes())

        def free_bytes(self) -> int:
            return int(idle_bytes() + own.free_bytes())

        def total_bytes(self) -> int:
            return self.used_bytes() + self.free_bytes()

        def n_free_blocks(self) -> int:
            return int(idle_bytes() // _GRANULE + own.n_free_blocks())

        def free_all_blocks(self, stream: Any = None) -> None:
            own.free_all_blocks(stream)
            Allocator(tenant().device).trim()

    return MemoryPool()


class _Device:
    """What CuPy's arrays on one device need."""

    def __init__(self, cuda: Any, number: int) -> None:
        self.number, self.tenant = number, Tenant.of("CuPy", number)
        self.allocate = self.tenant.account.allocate
        pairs = itertools.permutations(range(device_count()), 2)
        self.pointer_type = cuda.MemoryPointer
        if not all(cuda.runtime.deviceCanAccessPeer(*pair) for pair in pairs if number in pair):
            self.pointer_type = _pointer_without_peers(cuda)


def _pointer_without_peers(cuda: Any) -> type:
    """A pointer type that copies between GPUs with `cudaMemcpyPeer`.

    CuPy uses `cudaMemcpyAsync`, which fails for virtual memory on GPUs that are not peers.
    """

    class MemoryPointer(cuda.MemoryPointer):  # type: ignore[misc]
        def __add__(self, offset: int) -> "MemoryPointer":
            return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

        def copy_from_device(self, src: Any, size: int) -> None:
            # During a capture, let CuPy's own method raise its error.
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
    def __init__(self, cuda: Any, own_pool: Any) -> None:
        self._cuda, self._own_pool, self._limit = cuda, own_pool, own_pool.get_limit
        self._devices: dict[int, _Device] = {}
        # `malloc` runs for every array, and even a look-up in a module slows it measurably.
        self._current_stream, self._memory = cuda.get_current_stream, cuda.UnownedMemory
        self._current_device = cuda.runtime.getDevice
        self._only_device: _Device | None = None

    def malloc(self, size: int) -> Any:
        device, stream = self._only_device or self._device(), self._current_stream()
        handle, number = stream.ptr, device.number
        is_capturing = handle and stream.is_capturing()
        pool = _native.pool_for_stream(number, handle) if is_capturing else 0
        # The block holds the stream's object, which keeps a stream of CuPy's own alive.
        is_lasting = handle <= PER_THREAD or is_kept_alive(stream)
        flags = 0 if is_lasting else _native.TRANSIENT_STREAM
        try:
            if limit := self._limit():
                self._check(device.tenant, size, limit)
            block = device.allocate(pool, size, number, handle, flags, stream)
        except OutOfMemoryError:
            block = self._retry(device, (pool, size, number, handle, flags, stream))
        return device.pointer_type(self._memory(block.address, size, block, number), 0)

    def _device(self) -> _Device:
        number = self._current_device()
        if number not in self._devices:
            device = self._devices.setdefault(number, _Device(self._cuda, number))
            self._only_device = device if device_count() == 1 else None
        return self._devices[number]

    def _used_bytes(self, tenant: Tenant) -> int:
        return int(tenant.account.block_bytes + self._own_pool.used_bytes())

    def _check(self, tenant: Tenant, size: int, limit: int) -> None:
        if 0 < limit < self._used_bytes(tenant) + size:
            raise OutOfMemoryError(f"CuPy's arrays would exceed its limit of {limit:,} bytes")

    def _retry(self, device: _Device, request: tuple[int, int, int, int, int, object]) -> Block:
        size, limit = request[1], self._limit()

        def allocate() -> Block:
            self._own_pool.free_all_blocks()
            self._check(device.tenant, size, limit)
            return device.allocate(*request)

        try:
            return device.tenant.again(allocate)
        except OutOfMemoryError as error:
            used, now = self._used_bytes(device.tenant), Allocator(device.number).stats()
            figures = (used, limit) if 0 < limit < used + size else (now.held_bytes, now.cap_bytes)
            raise self._cuda.memory.OutOfMemoryError(size, *figures) from error

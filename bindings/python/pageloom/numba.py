"""Pageloom as the memory manager of Numba's CUDA target.

`NUMBA_CUDA_MEMORY_MANAGER=pageloom.numba` does the same as `install()`.
"""

import contextlib
import ctypes
import functools
import weakref
from typing import Any

from . import _native
from ._errors import Error, OutOfMemoryError, UnsupportedError
from ._libraries import Tenant, import_library, live_on_device
from ._process import Setting, prepare
from ._resources import Allocator

__all__ = ["install"]

# `CUDA_ERROR_OUT_OF_MEMORY`.
_OUT_OF_MEMORY = 2


def install(**settings: Setting) -> None:
    """Makes Numba allocate from Pageloom. The settings are `pageloom.configure`'s.

    Call it before Numba first uses the GPU.
    """
    prepare("Numba", "cuda", settings)
    cuda = _import_cuda()
    contexts = (each.primary_context for each in cuda.cudadrv.driver.driver.devices.values())
    if not all(isinstance(each.memory_manager, _manager()) for each in contexts if each):
        raise Error(
            "pageloom.numba.install() came too late: Numba has already used the GPU. Call it first "
            "in the script, or start the script with `python -m pageloom run`"
        )
    cuda.set_memory_manager(_manager())


def __getattr__(name: str) -> type:
    if name != "_numba_memory_manager":
        raise AttributeError(name)
    prepare("Numba", "cuda", {})
    return _manager()


def _import_cuda() -> Any:
    return import_library("numba.cuda", "Numba", "numba-cuda")


@functools.cache
def _manager() -> type:
    cuda = _import_cuda()
    driver = cuda.cudadrv.driver

    class PageloomMemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc, name-defined]
        """Numba names no stream, so a freed block waits for all work on the device."""

        interface_version = 1

        def initialize(self) -> None:
            self.deallocations.memory_capacity = driver.driver.cuMemGetInfo()[1]

        def memalloc(self, size: int) -> Any:
            device = int(self.context.device.id)
            tenant = Tenant.of("Numba", device)
            allocate = functools.partial(tenant.account.allocate_for_any_stream, size, device)
            try:
                owner = [tenant.twice(allocate)]
            except OutOfMemoryError as error:
                raise driver.CudaAPIError(_OUT_OF_MEMORY, f"Pageloom: {error}") from error
            address, allocations, queue = owner[0].address, self.allocations, self.deallocations

            def free() -> None:
                allocations.pop(address, None)
                owner.clear()
                # Numba flushes this queue as often as for its own frees, but not in
                # `defer_cleanup`.
                queue.add_item(_make_freed_blocks_available, device, size)

            context, pointer = weakref.proxy(self.context), ctypes.c_void_p(address)
            memory = driver.AutoFreePointer(context, pointer, size, finalizer=free)
            allocations[address] = memory
            return memory.own()

        def get_memory_info(self) -> Any:
            free, total = driver.driver.cuMemGetInfo()
            now = Allocator(int(self.context.device.id)).stats()
            live = live_on_device(now)
            return cuda.MemoryInfo(max(0, min(now.cap_bytes, now.held_bytes + free) - live), total)

        def get_ipc_handle(self, memory: Any) -> Any:
            raise UnsupportedError(
                "CUDA's old IPC refuses virtual memory: leave Numba out, with `pageloom run "
                "--without numba`, or share an array on a pageloom.Buffer"
            )

    return PageloomMemoryManager


def _make_freed_blocks_available(device: int) -> None:
    # The wait is refused during a capture and at exit. A later wait then frees the blocks.
    with contextlib.suppress(Error):
        _native.synchronize(device)

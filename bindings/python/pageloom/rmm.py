"""Pageloom as RMM's memory resource, and so as that of cuDF and cuML."""

import functools
from typing import Any

from ._libraries import Addresses, import_library
from ._process import Setting, prepare, say_once

__all__ = ["install", "memory_resource"]

# The C library's limit. Counting the devices would start the driver, and a forked child could then
# not use it.
_MOST_DEVICES = 64


def install(**settings: Setting) -> None:
    """Makes RMM allocate from Pageloom from now on, on every device.

    The settings are `pageloom.configure`'s. Earlier buffers stay with their own resource.
    """
    prepare("RMM", "cuda", settings)
    rmm = _import_rmm()
    for device in range(_MOST_DEVICES):
        rmm.mr.set_per_device_resource(device, memory_resource(device))
    rmm.unregister_reinitialize_hook(_say_that_it_ends)
    rmm.register_reinitialize_hook(_say_that_it_ends)


def memory_resource(device: int = 0) -> Any:
    """The resource of one device, for RMM's adaptors or for a call that takes one."""
    return _resource(device)


# RMM keeps raw pointers to the two callbacks, so the cache keeps each resource alive for ever.
@functools.cache
def _resource(device: int) -> Any:
    blocks = Addresses("RMM", device, fails_often=True)

    def allocate(size: int, stream: Any) -> int:
        return blocks.allocate(size, stream.__cuda_stream__()[1])

    def deallocate(address: int, _size: int, stream: Any) -> None:
        blocks.free(address, stream.__cuda_stream__()[1])

    return _import_rmm().mr.CallbackMemoryResource(allocate, deallocate)


def _import_rmm() -> Any:
    return import_library("rmm", "RMM", "rmm-cu13, or rmm-cu12")


def _say_that_it_ends() -> None:
    say_once("rmm.reinitialize() takes RMM off Pageloom: call pageloom.rmm.install() after it")

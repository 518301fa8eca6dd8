"""Pageloom as a memory resource of `cuda.core`."""

import functools
from typing import Any

from ._errors import OutOfMemoryError
from ._libraries import Addresses, import_library
from ._process import prepare
from ._streams import classify, classify_on

__all__ = ["memory_resource"]


def memory_resource(device: int = 0) -> Any:
    """A `cuda.core.MemoryResource` for one device.

    Assign it to `Device.memory_resource`, and `Device.allocate` uses it.
    """
    prepare("cuda.core", "cuda", {})
    return _resource(device)


@functools.cache
def _resource(device: int) -> Any:
    core = import_library("cuda.core", "cuda.core", "cuda-core")
    errors = import_library("cuda.core._utils.cuda_utils", "cuda.core", "cuda-core")
    blocks = Addresses("cuda.core", device)

    def stream_of(stream: Any) -> Any:
        """A `GraphBuilder` stands for the stream that it captures."""
        return getattr(stream, "stream", stream)

    class PageloomMemoryResource(core.MemoryResource):  # type: ignore[misc, name-defined]
        is_device_accessible, is_host_accessible, is_managed = True, False, False
        device_id = device

        def allocate(self, size: int, *, stream: Any) -> Any:
            owner = stream_of(stream)
            try:
                address = blocks.allocate(size, classify_on(device, owner).handle)
            except OutOfMemoryError as error:
                raise errors.CUDAError(f"CUDA_ERROR_OUT_OF_MEMORY: Pageloom: {error}") from error
            try:
                return core.Buffer.from_handle(address, size, self, stream=stream)
            except BaseException:
                blocks.free(address, classify(owner).handle)
                raise

        def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
            blocks.free(int(ptr), classify(stream_of(stream)).handle)

    return PageloomMemoryResource()

"""The streams of PyTorch, CuPy and cuda.core, as handles and devices."""

import sys
import threading
from typing import NamedTuple

from . import _native
from ._errors import InvalidArgumentError

LEGACY = 1
# This handle names a different stream on each thread. Any higher handle is a created stream.
PER_THREAD = 2
# CuPy's `device_id` of a stream whose device it does not know.
_UNKNOWN = -1


class Stream(NamedTuple):
    """What Pageloom knows of a caller's stream."""

    handle: int
    # True if the stream can be destroyed even while Pageloom holds the caller's object.
    is_transient: bool = False
    # For a per-thread default stream, the thread that it belongs to.
    thread: threading.Thread | None = None

    @property
    def flags(self) -> int:
        return _native.TRANSIENT_STREAM if self.is_transient else 0

    @property
    def is_usable(self) -> bool:
        """Whether this thread can pass the handle to the driver, at any later time."""
        return not self.is_transient and self.thread in (None, threading.current_thread())


def classify(stream: object) -> Stream:
    """Takes `None`, a handle, or a stream of PyTorch, CuPy or cuda.core."""
    handle = 0 if stream is None else getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) and (describe := getattr(stream, "__cuda_stream__", None)):
        handle = describe()[1]
    if not isinstance(handle, int) or not 0 <= handle < 1 << 64:
        raise InvalidArgumentError(f"{stream!r} is not a stream")
    if handle == PER_THREAD:
        return Stream(handle, thread=threading.current_thread())
    return Stream(handle, handle > PER_THREAD and not is_kept_alive(stream))


def is_kept_alive(stream: object) -> bool:
    """Whether a created stream lives for as long as Pageloom holds this object."""
    if isinstance(stream, int):
        # The caller must keep the stream of a bare handle alive.
        return True
    if (number := getattr(stream, "stream_id", None)) is not None:
        # PyTorch never destroys its own streams, and gives them odd numbers.
        return bool(number % 2)
    cupy = sys.modules.get("cupy")
    is_cupys_own = cupy is not None and type(stream) is cupy.cuda.Stream
    return is_cupys_own and getattr(stream, "_foreign_stream_ref", None) is None


def _stated_device(stream: object) -> int | None:
    """PyTorch has `device_index`, CuPy `device_id`, and cuda.core `device.device_id`."""
    for name in ["device_index", "device_id"]:
        if isinstance(device := getattr(stream, name, None), int):
            return device
    return getattr(getattr(stream, "device", None), "device_id", None)


def classify_on(device: int, stream: object) -> Stream:
    """As `classify`, for a stream that must be one of `device`."""
    known, stated = classify(stream), _stated_device(stream)
    if stated not in (None, _UNKNOWN, device):
        raise InvalidArgumentError(
            f"{stream!r} is a stream of device {stated}, not of device {device}"
        )
    return known


def devices_of(stream: object, usual: int) -> set[int]:
    """The devices that `stream` may belong to. If it names none, `usual` is assumed."""
    stated = _stated_device(stream)
    if stated == _UNKNOWN and classify(stream).handle <= PER_THREAD and "cupy" in sys.modules:
        return {usual, sys.modules["cupy"].cuda.runtime.getDevice()}
    return {usual if stated is None or stated == _UNKNOWN else stated}

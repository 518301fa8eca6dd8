"""Blocks that have spilled to the host, under the setting `spill`."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._process import device_count


def bring_home(device: int | None = None, *, other_threads_idle: bool = False) -> int:
    """Waits for the device, and moves live spilled tensors to it, as far as there is room.

    They keep their addresses and their contents. It returns the bytes that are still spilled, at
    once if none were. By default it does so for every device. Call it between two steps.

    No other thread may use the device during the move. So it moves nothing while another thread
    that has allocated there is running, unless you promise that with `other_threads_idle`.
    """
    flags = _native.OTHER_THREADS_IDLE if other_threads_idle else 0
    devices = range(device_count()) if device is None else [device]
    return sum(_native.bring_home(each, flags) for each in devices)


@contextmanager
def no_spill() -> Iterator[None]:
    """Within it, the requests of all threads run out of memory rather than spill.

    Put a batch-size finder in it, or that will choose a batch that spills at every step.
    """
    _native.begin_no_spill()
    try:
        yield
    finally:
        _native.end_no_spill()

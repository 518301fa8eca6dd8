"""Blocks that have spilled to the host, under the setting `spill`."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._process import device_count


def bring_home(device: int | None = None, *, other_threads_idle: bool = False) -> int:
    """Waits for the device, and moves live spilled tensors back to it, as far as there is room.

    The tensors keep their addresses and contents. Returns the bytes that are still spilled. If
    nothing is spilled, it returns at once. By default it covers every device. Call it between two
    steps.

    No other thread may use the device during the move. So nothing moves while another thread that
    has allocated on the device is running. Pass `other_threads_idle` to promise that all such
    threads are idle.
    """
    flags = _native.OTHER_THREADS_IDLE if other_threads_idle else 0
    devices = range(device_count()) if device is None else [device]
    return sum(_native.bring_home(each, flags) for each in devices)


@contextmanager
def no_spill() -> Iterator[None]:
    """Turns spilling off for all threads. A request that would spill runs out of memory instead.

    Use it around a batch-size finder, which would otherwise choose a batch that always spills.
    """
    _native.begin_no_spill()
    try:
        yield
    finally:
        _native.end_no_spill()

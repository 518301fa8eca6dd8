"""Sleep and wake."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import _native

# The C header's flags.
_DROP_CONTENTS = _FREE_SAVED = 1
_this_thread = threading.local()


@contextmanager
def tag(name: str) -> Iterator[None]:
    """What this thread allocates within it, in any framework, sleeps and wakes as `name`."""
    outer = getattr(_this_thread, "tag", None)
    _native.set_tag(name)
    _this_thread.tag = name
    try:
        yield
    finally:
        _native.set_tag(outer)
        _this_thread.tag = outer


def sleep(name: str, *, save: bool = True) -> None:
    """Waits for the device, and gives the pages of a tag back to the driver.

    Its tensors keep their addresses and can be deleted, but must not be used until the wake. Their
    contents are saved to pinned host memory or, without `save`, dropped.
    """
    _native.sleep(name, 0 if save else _DROP_CONTENTS)


def wake(name: str, *, free_saved: bool = False) -> None:
    """Puts pages behind a tag's tensors again, and restores what was saved.

    If it raises, the tag is still asleep and has what it saved. The host memory is kept, which
    makes the next sleep faster, unless `free_saved` is set.
    """
    _native.wake(name, _FREE_SAVED if free_saved else 0)

"""Tags, which sleep and wake, or live on the host."""

import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Literal

from . import _native
from ._errors import InvalidArgumentError

# The scopes that the running task has opened, or has inherited from the task that made it.
_of_the_task: ContextVar[tuple[_native.TagScope, ...]] = ContextVar("pageloom.tag", default=())
_lock = threading.Lock()
# The process's tags, the innermost last. Threads can leave them in any order.
_of_the_process: dict[object, tuple[str | None, int]] = {}


@contextmanager
def tag(
    name: str | None, *, all_threads: bool = False, graphs: bool = False, on_host: bool = False
) -> Iterator[None]:
    """Puts what this thread allocates in the `with` block, in any framework, under the tag `name`.

    A tag's tensors sleep, wake and move together. The name `None` means no tag. In an `asyncio`
    task, the tag applies only to that task and to the tasks that it starts.

    With `all_threads`, the tag also applies to every thread that has no tag of its own, such as a
    loader's or autograd's threads.

    With `graphs`, pools that are created in the block sleep with the tag too: a graph's pool, a
    `MemPool()` or a `FixedPool`.

    With `on_host`, a new tag lives on the host until it is moved. Its tensors stay usable, but work
    on them is many times slower. That suits data that each step touches once, such as an
    optimizer's state.
    """
    flags = _native.WITH_FIXED_POOLS if graphs else 0
    with ExitStack() as scopes:
        scopes.enter_context(_for_this_thread(name, flags, on_host))
        if all_threads:
            scopes.enter_context(_for_the_process(name, flags))
        yield


@contextmanager
def _for_this_thread(name: str | None, flags: int, on_host: bool) -> Iterator[None]:
    asyncio = sys.modules.get("asyncio")
    is_in_a_task = asyncio is not None and asyncio._get_running_loop() is not None
    flags |= _native.ON_HOST if on_host else 0
    scope = _native.TagScope(name, flags, _of_the_task if is_in_a_task else None)
    _of_the_task.set((*_of_the_task.get(), scope))
    try:
        scope.open()
        yield
    finally:
        _of_the_task.set(tuple(other for other in _of_the_task.get() if other is not scope))
        scope.close()


@contextmanager
def _for_the_process(name: str | None, flags: int) -> Iterator[None]:
    key = object()
    with _lock:
        _native.choose_tag(name, flags | _native.ALL_THREADS)
        _of_the_process[key] = name, flags
    try:
        yield
    finally:
        with _lock:
            del _of_the_process[key]
            name, flags = next(reversed(_of_the_process.values()), (None, 0))
            _native.choose_tag(name, flags | _native.ALL_THREADS)


def tag_bytes(name: str) -> int:
    """A tag's bytes on the device: what a sleep releases, or the most that a wake allocates."""
    return _native.tag_bytes(name)


def sleep(name: str, *, save: bool = True, discard: Iterable[int] = ()) -> None:
    """Waits for the device, and releases the pages of a tag to the driver.

    The tag's tensors keep their addresses and can be deleted, but must not be used until the wake.
    Their contents are saved to pinned host memory, or dropped if `save` is false. The contents of
    the blocks that start at the addresses in `discard` are always dropped.
    """
    is_empty = tag_bytes(name) == 0
    _native.sleep(
        name, _native.MAY_BE_EMPTY | (0 if save else _native.DROP_CONTENTS), list(discard)
    )
    if is_empty:
        warnings.warn(
            f"the sleep of {name!r} frees nothing: the tag holds no memory. If other threads "
            "allocate for it, as a model's loader may, use tag(name, all_threads=True)",
            RuntimeWarning,
            stacklevel=2,
        )


def wake(name: str, *, free_saved: bool = False) -> None:
    """Maps pages for a tag's tensors again, and restores their saved contents.

    If it raises, the tag is still asleep and keeps its saved contents. By default the host memory
    is kept, which makes the next sleep faster. `free_saved` frees that memory.
    """
    _native.wake(name, _native.FREE_SAVED if free_saved else 0)


def move_tag(name: str, to: Literal["device", "host"], *, other_threads_idle: bool = False) -> None:
    """Waits for the device, and moves a tag to the host or back.

    The tag's tensors keep their addresses and contents, and stay usable. If they do not all fit,
    the call raises and moves none.

    No other thread may use the tensors during the move. So the call raises while another thread
    that has allocated under the tag is running. Pass `other_threads_idle` to promise that all such
    threads are idle.
    """
    if to not in ("device", "host"):
        raise InvalidArgumentError(f"a tag moves to 'device' or 'host', not {to!r}")
    flags = _native.OTHER_THREADS_IDLE if other_threads_idle else 0
    _native.move_tag(name, flags | (_native.ON_HOST if to == "host" else 0))

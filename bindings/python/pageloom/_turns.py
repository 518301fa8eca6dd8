"""Turns, between which a program's live pages can go to the host for its neighbours."""

import contextlib
import itertools
import os
import time
from contextvars import ContextVar
from typing import Any

from . import _native
from ._errors import InvalidArgumentError

_POLL_SECONDS = 0.005
_numbers = itertools.count(1)
# The number of the running task's outermost turn. The tasks that it starts inherit the number.
_task: ContextVar[int] = ContextVar("pageloom.turn", default=0)


class Turn:
    """One turn, for one `with` or `async with` block."""

    def __init__(self, flags: int) -> None:
        self._flags, self._outer, self._number, self._process = flags, 0, 0, 0

    def _prepare(self) -> None:
        if self._process:
            raise RuntimeError("this turn has begun already: call pageloom.turn() for each block")
        self._outer = _task.get()
        self._number = self._outer or next(_numbers)

    def _try(self) -> bool:
        if _native.try_turn(self._number, self._flags):
            self._process = os.getpid()
        return self._process != 0

    def _end(self, _attempt: object = None) -> None:
        # A forked child is in none of its parent's turns.
        process, self._process = self._process, 0
        if process == os.getpid():
            _native.end_turn(self._number)

    def __enter__(self) -> None:
        self._prepare()
        try:
            while not self._try():
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            # Ctrl-C during a long try is raised after that try, which may have begun the turn.
            if not self._outer:
                with contextlib.suppress(InvalidArgumentError):
                    _native.end_turn(self._number)
            raise
        _task.set(self._number)

    def __exit__(self, *_: Any) -> None:
        _task.set(self._outer)
        self._end()

    async def __aenter__(self) -> None:
        import asyncio

        self._prepare()
        while True:
            # A try can copy for seconds, and cannot be cancelled.
            attempt = asyncio.get_running_loop().run_in_executor(None, self._try)
            try:
                if await asyncio.shield(attempt):
                    break
            except asyncio.CancelledError:
                attempt.add_done_callback(self._end)
                raise
            await asyncio.sleep(_POLL_SECONDS)
        _task.set(self._number)

    async def __aexit__(self, *_: Any) -> None:
        self.__exit__()


def turn(*, at_once: bool = False) -> Turn:
    """Marks a `with` or `async with` block in which this program uses the GPU.

    Between its turns, the program's live pages go to the host if a neighbour needs the room.
    Tensors and graphs stay valid. The next turn waits until the pages fit, and brings them back.
    From the first turn on, use the GPU only within turns.

    Turns nest, and several threads or tasks can be in one at a time. If no turn's end would make
    room, entering raises `OutOfMemoryError`. With `at_once`, a turn brings nothing back and waits
    for no neighbour. Work on the pages that are on the host is then many times slower.
    """
    return Turn(_native.AT_ONCE if at_once else 0)

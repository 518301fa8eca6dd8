"""With PAGELOOM_VLLM_TURNS=1, vLLM's engine is in a turn while it has work."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from .._errors import InvalidArgumentError, OutOfMemoryError, UnsupportedError
from .._process import say_once
from .._turns import turn

VARIABLE = "PAGELOOM_VLLM_TURNS"
# An engine that always has work ends its turn this often, so that a waiting neighbour gets one.
_LONGEST_TURN_SECONDS = 10


def are_wanted() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise InvalidArgumentError(f"{VARIABLE} is 0 or 1, not {value!r}")
    return value == "1"


class _EngineTurn:
    """The one turn of the engine's thread."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._since: float | None = None

    def begin(self) -> None:
        if self._since is not None:
            return
        try:
            self._stack.enter_context(turn())
        except OutOfMemoryError as error:
            # vLLM ends the whole server if an error leaves the engine's loop.
            say_once(f"{error}. The engine runs with pages on the host until its next turn")
            self._stack.enter_context(turn(at_once=True))
        self._since = time.monotonic()

    def end(self, *, only_if_long: bool = False) -> None:
        if self._since is None:
            return
        if not only_if_long or time.monotonic() - self._since > _LONGEST_TURN_SECONDS:
            self._since = None
            self._stack.close()


def plug_in() -> None:
    from vllm.v1.engine import EngineCoreRequestType
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.executor.abstract import Executor

    current = _EngineTurn()

    # The engine loads its plugins within its constructor, and makes its executor next.
    def start(usual: Callable[..., None], executor: Any, config: Any, *rest: Any) -> None:
        _check(config)
        current.begin()
        _make_room(config)
        usual(executor, config, *rest)

    def handle(usual: Callable[..., None], engine: Any, kind: Any, request: Any) -> None:
        # vLLM sends WAKEUP at shutdown. A turn for it would copy the pages back for nothing.
        if kind != EngineCoreRequestType.WAKEUP:
            current.begin()
        usual(engine, kind, request)

    def step(usual: Callable[..., Any], engine: Any) -> Any:
        current.end(only_if_long=True)
        # At shutdown, vLLM runs one last step that may have no work.
        if engine.has_work():
            current.begin()
        return usual(engine)

    # An engine with no work makes this call before each wait for a request, so the turn ends here.
    def become_idle(usual: Callable[..., None], engine: Any) -> None:
        if engine._idle_state_callbacks:
            current.begin()
        usual(engine)
        current.end()

    def shut_down(usual: Callable[..., None], engine: Any) -> None:
        with turn(at_once=True):
            usual(engine)

    _wrap(Executor, "__init__", start)
    _wrap(EngineCoreProc, "_handle_client_request", handle)
    _wrap(EngineCoreProc, "_process_engine_step", step)
    _wrap(EngineCoreProc, "_notify_idle_state_callbacks", become_idle)
    _wrap(EngineCore, "shutdown", shut_down)
    InprocClient.__init__ = _refuse_an_engine_without_a_loop


def _refuse_an_engine_without_a_loop(*_arguments: Any, **_options: Any) -> None:
    raise UnsupportedError(
        f"{VARIABLE} needs the engine in a process of its own: unset VLLM_ENABLE_V1_MULTIPROCESSING"
    )


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, functools.partialmethod(_call, wrapper, getattr(owner, name)))


def _call(this: Any, wrapper: Callable[..., Any], usual: Any, *arguments: Any) -> Any:
    return wrapper(usual, this, *arguments)


def _check(config: Any) -> None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend != "uni" or parallel.data_parallel_size > 1:
        raise UnsupportedError(f"{VARIABLE} needs one GPU, with the worker in the engine's process")
    if config.kv_transfer_config is not None:
        raise UnsupportedError(f"{VARIABLE} cannot move a KV cache that a connector uses")
    if getattr(config.cache_config, "enable_extensible_kv_cache", False):
        say_once(f"{VARIABLE} turns the extensible KV cache off, since Pageloom cannot move it")
        config.cache_config.enable_extensible_kv_cache = False


def _make_room(config: Any) -> None:
    """vLLM sizes itself by the device's free memory, so the neighbours must make way first."""
    cache = config.cache_config
    share = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    torch.empty(int(share * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()

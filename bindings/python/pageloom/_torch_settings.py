"""Adapts PyTorch's allocator settings, and its `empty_cache` functions, to Pageloom."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from . import _native
from ._errors import Error
from ._process import is_for_xpu, say_once

_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_FRACTION = "per_process_memory_fraction"
_THRESHOLD = "garbage_collection_threshold"
_REUSE = "graph_capture_record_stream_reuse"
# Keys that get no notice: they are served at any time, or a server sets them by itself.
QUIET_KEYS: set[str] = set()
_BACKEND = re.compile(r"\s*backend\s*:")


def install(torch: Any, adapter: ctypes.CDLL) -> None:
    # PyTorch for XPU has no `per_process_memory_fraction`.
    gpu, served = (torch.xpu, set()) if is_for_xpu(torch) else (torch.cuda, {_FRACTION, _THRESHOLD})
    if not is_for_xpu(torch):
        QUIET_KEYS.add(_REUSE)
    for variable in _VARIABLES:
        _name_keys_without_effect(os.environ.get(variable, ""), served)
    usual = torch._C._accelerator_setAllocatorSettings

    def set_settings(settings: str) -> None:
        usual(_without_backend(settings))
        _name_keys_without_effect(settings, set() if gpu.is_initialized() else served)

    torch._C._accelerator_setAllocatorSettings = set_settings
    if not is_for_xpu(torch):
        _hide_the_backend_key(torch, adapter)
    for package in [gpu, torch.accelerator]:
        empty_cache = _for_all(package.empty_cache, gpu.is_initialized)
        package.empty_cache = package.memory.empty_cache = empty_cache
    for name in ["_host_emptyCache", "_accelerator_emptyHostCache"]:
        if hasattr(torch._C, name):
            setattr(torch._C, name, _with_saved_copies(getattr(torch._C, name)))


def _with_saved_copies(usual: Callable[[], None]) -> Callable[[], None]:
    """Makes emptying PyTorch's cache of pinned memory free the awake tags' saved copies too."""

    @functools.wraps(usual)
    def empty_host_cache() -> None:
        usual()
        # This fails in a forked child, where PyTorch's own call silently does nothing.
        with contextlib.suppress(Error):
            _native.free_saved()

    return empty_host_cache


def _without_backend(settings: str) -> str:
    return ",".join(part for part in settings.split(",") if not _BACKEND.match(part))


def _hide_the_backend_key(torch: Any, adapter: ctypes.CDLL) -> None:
    """Hides the key `backend` while PyTorch reads its environment variables, which it does once.

    PyTorch fails unless that key names the allocator in use.
    """

    def read_the_variables() -> None:
        given = {name: os.environ.get(name, "") for name in _VARIABLES}
        given = {name: text for name, text in given.items() if text != _without_backend(text)}
        if not given:
            return
        _name_keys_without_effect("backend:", set())
        os.environ.update({name: _without_backend(text) for name, text in given.items()})
        try:
            adapter.pageloom_torch_read_settings()
        finally:
            os.environ.update(given)

    usual = torch._C._cuda_init

    def start_cuda() -> None:
        # A script can set the variables after it has imported PyTorch.
        read_the_variables()
        usual()

    read_the_variables()
    torch._C._cuda_init = start_cuda


def _name_keys_without_effect(settings: str, served: set[str]) -> None:
    # A list in brackets has colons of its own.
    for key in re.findall(r"(\w+)\s*:\s*(?:\[[^\]]*\]?|[^,]*)", settings):
        if key == _FRACTION and key not in served:
            say_once(f"PyTorch's {key} has no effect here: call set_{key}()")
        elif key not in served | QUIET_KEYS and not key.startswith("pinned_"):
            say_once(f"PyTorch's allocator setting {key} has no effect under Pageloom")


def _for_all(usual: Callable[[], None], has_started: Callable[[], bool]) -> Callable[[], None]:
    """Makes `empty_cache` trim even before PyTorch has started on the GPU.

    PyTorch's own function does nothing until then, but other libraries may have left idle pages.
    """

    @functools.wraps(usual)
    def empty_cache() -> None:
        usual()
        if not has_started():
            # The trim fails in a forked child, where PyTorch's own call silently does nothing.
            with contextlib.suppress(Error):
                _native.trim(_native.OPEN_DEVICES)

    return empty_cache

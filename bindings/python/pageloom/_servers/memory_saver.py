"""The interface of `torch_memory_saver`, implemented with tags.

That package replaces `cudaMalloc`, which Pageloom never calls, so its `pause` would free nothing.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import torch

from .. import _tags
from .._errors import Error, InvalidArgumentError, UnsupportedError
from ..torch import is_installed

_DEFAULT = "default"
_NO_DISK = "a backup on disk", "pass enable_cpu_backup=True"
_NO_MMAP = "a backup in pageable memory", "leave the choice of a backend out"
_REFUSED_VARIABLES = {
    "TMS_INIT_ENABLE": ("a region around the whole process", "call region()"),
    "TMS_INIT_ENABLE_CPU_BACKUP": ("a region around the whole process", "call region()"),
    "TMS_INIT_ENABLE_DISK_BACKUP": _NO_DISK,
}

# Regions with the same name can differ in whether they are saved, so each pair gets its own tag.
_names: dict[tuple[str, bool], str] = {}


def take_over(package: Any) -> None:
    """Puts a `MemorySaver` in place of the one that `torch_memory_saver` exports."""
    if not isinstance(package.torch_memory_saver, MemorySaver):
        package.TorchMemorySaver, package.torch_memory_saver = MemorySaver, MemorySaver()
        # A child process needs no library preloaded.
        package.configure_subprocess = nullcontext


def _refuse(setting: str, feature: str, cure: str) -> NoReturn:
    raise UnsupportedError(f"{setting}: Pageloom's memory saver cannot give {feature}; {cure}")


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable, "0")
    if value.lower() not in ("0", "1", "false", "true", "no", "yes"):
        raise InvalidArgumentError(f"bad value {variable}={value!r}: expected 0 or 1")
    return value.lower() in ("1", "true", "yes")


class MemorySaver:
    enabled = True
    # In that package, this selects how it hooks into PyTorch. Tags cover both of its modes.
    hook_mode = "preload"

    def __init__(self) -> None:
        for variable, reason in _REFUSED_VARIABLES.items():
            if _is_on(variable):
                _refuse(variable, *reason)
        if os.environ.get("TMS_INIT_CPU_BACKUP_BACKEND", "pinned") != "pinned":
            _refuse("TMS_INIT_CPU_BACKUP_BACKEND", *_NO_MMAP)
        self.retain_cpu_backup = _is_on("TMS_RETAIN_CPU_BACKUP")

    def region(
        self,
        tag: str = _DEFAULT,
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> AbstractContextManager[None]:
        if not is_installed():
            raise Error("Pageloom is not PyTorch's allocator here, so a pause would free nothing")
        if enable_disk_backup:
            _refuse("enable_disk_backup", *_NO_DISK)
        if cpu_backup_backend not in (None, "pinned"):
            _refuse(f"cpu_backup_backend={cpu_backup_backend!r}", *_NO_MMAP)
        return self._tag(tag, is_saved=bool(enable_cpu_backup))

    @contextmanager
    def _tag(self, tag: str, *, is_saved: bool) -> Iterator[None]:
        name = f"memory_saver/{'saved' if is_saved else 'dropped'}/{tag}"
        with _tags.tag(name, graphs=True):
            _names[tag, is_saved] = name
            yield

    @contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = _DEFAULT,
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        region = self.region(tag, enable_cpu_backup, cpu_backup_backend=cpu_backup_backend)
        if torch.__version__ < "2.12":
            # The first registration allocates two tensors that all graphs share, and that must not
            # sleep.
            with self.disable():
                device = torch.cuda.current_device() if stream is None else stream.device_index
                cuda_graph.register_generator_state(torch.cuda.default_generators[device])
        with region, torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode):
            yield

    def disable(self) -> AbstractContextManager[None]:
        return _tags.tag(None)

    def pause(self, tag: str | None = None) -> None:
        held = [(name, save) for name, save in self._parts(tag) if _tags.tag_bytes(name)]
        if not held:
            cause = f"pause({tag!r}) frees nothing: no such region holds memory"
            warnings.warn(cause, RuntimeWarning, stacklevel=2)
        for name, save in held:
            _tags.sleep(name, save=save)

    def resume(self, tag: str | None = None) -> None:
        for name, _ in self._parts(tag):
            _tags.wake(name, free_saved=not self.retain_cpu_backup)

    def _parts(self, tag: str | None) -> list[tuple[str, bool]]:
        """The matching tags, saved ones first: a save can fail, and a drop cannot be undone."""
        parts = [(name, save) for (own, save), name in _names.items() if not tag or own == tag]
        return sorted(parts, key=lambda part: not part[1])

    def get_cpu_backup(self, x: Any, zero_copy: bool = False) -> NoReturn:
        _refuse("get_cpu_backup", "a view of what it saved", "copy the tensor before the pause")

    def set_disk_backup_dir(self, path: str) -> NoReturn:
        _refuse("set_disk_backup_dir", *_NO_DISK)

    @property
    def memory_margin_bytes(self) -> int:
        return 0

    @memory_margin_bytes.setter
    def memory_margin_bytes(self, margin_bytes: int) -> None:
        if margin_bytes:
            _refuse("memory_margin_bytes", "a margin of free memory", "set a cap in PAGELOOM_CONF")

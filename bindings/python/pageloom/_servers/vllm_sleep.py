"""vLLM's sleep-mode allocator, implemented with tags. vLLM dictates the method names."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .. import _tags

_DEFAULT = "default"
_GRAPHS = "cudagraph"
_WEIGHTS = "weights"
# A wake that names some tags can leave only these asleep. All other tags always wake.
_CAN_WAIT = (_WEIGHTS, "kv_cache")

Tags = tuple[str, ...] | str


class SleepAllocator:
    def __init__(self) -> None:
        # From vLLM's tag names to Pageloom's, whose prefix avoids a clash with a trainer's tags.
        self._names: dict[str, str] = {}
        self._graph_pool: Any = None

    def _name(self, tag: str) -> str:
        return self._names.setdefault(tag, f"vllm/{tag}")

    @contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        # Only the weights' tag covers all threads, since a loader may use several. Other tags lose
        # their contents in a sleep, so they must not take in the tensors of unrelated threads.
        with _tags.tag(self._name(tag or _DEFAULT), all_threads=tag == _WEIGHTS):
            yield

    @contextmanager
    def cudagraph_pool(self) -> Iterator[tuple[int, int]]:
        if self._graph_pool is None:
            with _tags.tag(self._name(_GRAPHS), graphs=True):
                self._graph_pool = torch.cuda.MemPool()
        yield self._graph_pool.id

    def sleep(self, offload_tags: Tags | None = None, discardable: Collection[int] = ()) -> None:
        saved = _as_tuple(_DEFAULT if offload_tags is None else offload_tags)
        # Saved tags come first: a save can fail, and should do so before any contents are dropped.
        for tag in sorted(self._names, key=lambda tag: tag not in saved):
            self._sleep(tag, save=tag in saved, discard=discardable if tag == _WEIGHTS else ())
        gc.collect()
        torch.cuda.empty_cache()

    def discard(self, tags: Tags) -> None:
        for tag in self._names.keys() & _as_tuple(tags):
            self._sleep(tag, save=False, discard=())

    def _sleep(self, tag: str, *, save: bool, discard: Collection[int]) -> None:
        # An empty tag is no mistake here: by default the KV cache is in vLLM's own reservation.
        if _tags.tag_bytes(self._names[tag]):
            _tags.sleep(self._names[tag], save=save, discard=discard)

    def wake_up(self, tags: list[str] | None = None) -> None:
        gc.collect()
        # vLLM may wake a KV cache in its own reservation next, which needs the idle pages' memory.
        torch.cuda.empty_cache()
        for tag, name in self._names.items():
            if tags is None or tag in tags or tag not in _CAN_WAIT:
                _tags.wake(name)

    def get_current_usage(self) -> int:
        return sum(map(_tags.tag_bytes, self._names.values()))

    def release_pools(self) -> None:
        self._graph_pool = None


def _as_tuple(tags: Tags) -> tuple[str, ...]:
    return (tags,) if isinstance(tags, str) else tags

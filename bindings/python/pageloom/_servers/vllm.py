"""The plugin for vLLM."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._resources import PlainResource
from .._torch_settings import QUIET_KEYS
from ..torch import mem_pool
from . import start_worker, vllm_turns
from .vllm_sleep import SleepAllocator


def plug_in() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    QUIET_KEYS.add("max_split_size_mb")
    if vllm_turns.are_wanted():
        vllm_turns.plug_in()
    # Every executor calls this, and it is the first call that follows the loading of plugins.
    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def prepare_and_init_device(wrapper: Any) -> Any:
        _prepare(wrapper.worker, wrapper.vllm_config)
        return init_device(wrapper)

    WorkerWrapperBase.init_device = prepare_and_init_device


def _prepare(worker: Any, config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    registers_graphs = parallel.tensor_parallel_size > 1 and not parallel.disable_custom_all_reduce
    start_worker("vLLM", plain_graph_pools=registers_graphs)
    if _connector_needs_whole_tensors(config):
        # With vLLM's own allocator, each tensor of the cache already lies in one allocation.
        if not model.enable_cumem_allocator:
            _make_the_cache_plain(worker)
    # Leave the user's other choices alone: another backend, or vLLM's allocator without sleep mode.
    elif model.enable_sleep_mode and getattr(model, "sleep_mode_backend", "cumem") == "cumem":
        _sleep_on_tags()


def _connector_needs_whole_tensors(config: Any) -> bool:
    """Whether a connector registers or exports a KV cache that PyTorch allocates."""
    transfer = config.kv_transfer_config
    if transfer is None or getattr(config.cache_config, "enable_extensible_kv_cache", False):
        return False
    # In older releases a connector does not say how it reaches the cache.
    return not hasattr(transfer, "kv_cache_access") or bool(transfer.kv_cache_access())


def _make_the_cache_plain(worker: Any) -> None:
    usual = worker._maybe_get_memory_pool_context

    # The pool is created at first use, since the worker has not chosen its device yet.
    @functools.cache
    def pool() -> Any:
        return mem_pool(PlainResource(device=torch.cuda.current_device()))

    def pool_context(tag: str) -> AbstractContextManager[None]:
        context: AbstractContextManager[None]
        context = torch.cuda.use_mem_pool(pool()) if tag == "kv_cache" else usual(tag)
        return context

    worker._maybe_get_memory_pool_context = pool_context


def _sleep_on_tags() -> None:
    """Replaces the allocator to which vLLM's default sleep backend passes each call.

    Registering a new backend would not work: graphs sleep only under the default one.
    """
    from vllm.device_allocator.cumem import CuMemAllocator

    if CuMemAllocator.instance is None:
        CuMemAllocator.instance = SleepAllocator()

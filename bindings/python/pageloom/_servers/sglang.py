"""The plugin for SGLang."""

import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

from .. import _torch_sharing
from .._errors import UnsupportedError
from . import memory_saver, start_worker


def plug_in() -> None:
    if importlib.util.find_spec("sglang.srt.runtime_context"):
        _hook("sglang.srt.runtime_context", "publish", _after_publish)
        _guard_dynamic_guests()
        _allow_our_tensors()
    else:
        # As in release 0.5.12, which verl pins.
        for role in ("scheduler", "tokenizer"):
            publish = f"set_global_server_args_for_{role}"
            _hook("sglang.srt.server_args", publish, _after_old_publish)
    _take_over_the_memory_saver()


def _hook(module: str, function: str, after: Callable[..., None]) -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    # If a hook's target is missing, SGLang only logs that and goes on.
    if not hasattr(importlib.import_module(module), function):
        raise UnsupportedError(f"the plugin does not know this release: it lacks {function}")
    HookRegistry.register(f"{module}.{function}", after, HookType.AFTER)


def _guard_dynamic_guests() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    setup = "sglang.srt.layers.muse_spark.muse_spark_dynamic_guests._Setup.__init__"
    HookRegistry.register(setup, _refuse_dynamic_guests, HookType.BEFORE)


def _allow_our_tensors() -> None:
    """Allows `rebuild_tensor`, which pickled tensors name until SGLang registers its reducer."""
    from sglang.srt.utils.serialization import SafeUnpickler

    rebuild = _torch_sharing.rebuild_tensor
    SafeUnpickler.ALLOWED_GLOBALS.add((rebuild.__module__, rebuild.__name__))


def _take_over_the_memory_saver() -> None:
    from sglang.srt.utils import torch_memory_saver_adapter as adapter

    # Without that package, SGLang itself refuses --enable-memory-saver.
    if adapter.import_error is None:
        memory_saver.take_over(adapter.torch_memory_saver)
        adapter._memory_saver = adapter.torch_memory_saver.torch_memory_saver


def _after_publish(_context: Any, *_arguments: Any, role: str, **_options: Any) -> None:
    """Runs as each process starts. The launcher runs it before it starts the other processes."""
    from sglang.srt import runtime_context as settings

    if role in ("tokenizer", "scheduler"):
        _refuse_what_cannot_work(settings)
    if role == "scheduler":
        is_custom = not settings.get_exec().comm.disable_custom_all_reduce
        start_worker("SGLang", plain_graph_pools=is_custom and settings.get_parallel().tp_size > 1)


def _after_old_publish(_result: None, server_args: Any) -> None:
    _refuse_ray(server_args.use_ray)
    is_custom = not server_args.disable_custom_all_reduce
    start_worker("SGLang", plain_graph_pools=is_custom and server_args.tp_size > 1)


def _refuse_ray(use_ray: bool) -> None:
    if use_ray:
        _refuse("--use-ray", "its schedulers load no plugins", "Leave the flag out")


def _refuse_what_cannot_work(settings: Any) -> None:
    from sglang.srt.environ import envs

    memory, disaggregation = settings.get_memory(), settings.get_disagg()
    _refuse_ray(settings.get_device().use_ray)
    if (
        memory.enable_unified_cache_external_linker
        and memory.unified_cache_external_linker_backend == "supernode"
    ):
        _refuse(
            "--unified-cache-external-linker-backend supernode",
            "it exports each buffer of the KV cache as one allocation of the driver",
            "Choose another backend",
        )
    if (
        disaggregation.disaggregation_mode != "null"
        and disaggregation.disaggregation_transfer_backend == "mooncake"
        and envs.MOONCAKE_PROTOCOL.get().lower() == "efa"
    ):
        _refuse(
            "MOONCAKE_PROTOCOL=efa",
            "it cannot send virtual memory",
            "Choose another protocol, or another --disaggregation-transfer-backend",
        )


def _refuse_dynamic_guests(*_arguments: Any, **_options: Any) -> NoReturn:
    _refuse(
        "this model's dynamic guest experts",
        "they pass weights through CUDA's old IPC",
        "With --enable-p2p-check or --enable-memory-saver, SGLang does without them",
    )


def _refuse(feature: str, reason: str, cure: str) -> NoReturn:
    raise UnsupportedError(f"Pageloom cannot serve {feature}: {reason}. {cure}")

"""Pageloom as PyTorch's allocator."""

import ctypes
import functools
import threading
from typing import Any

from . import _compile, _rocm, _torch_settings, _torch_sharing, _torch_stats, _xpu
from ._errors import Error, InvalidArgumentError, UnsupportedError
from ._process import Setting, backend_for, configure, is_for_xpu, prepare
from ._resources import Allocator, Resource
from ._tags import tag

__all__ = ["install", "is_installed", "mem_pool"]

_LOADERS = {
    "cuda": _compile.load_cuda_adapter,
    "hip": _rocm.load_adapter,
    "sycl": _xpu.load_adapter,
}
_lock = threading.Lock()
_adapter: ctypes.CDLL | None = None


def install(*, plain_graph_pools: bool | None = None, **settings: Setting) -> None:
    """Makes PyTorch allocate from Pageloom. The settings are those of `pageloom.configure`.

    Call it before PyTorch first uses the GPU. Unless the wheel has an adapter for this release of
    PyTorch, the first call compiles one. If the call raises, PyTorch keeps its own allocator.

    With `plain_graph_pools`, later pools for graphs and for `MemPool()` take their memory from
    `cudaMalloc`, so that `cudaIpcGetMemHandle` accepts their tensors.
    """
    global _adapter
    if plain_graph_pools is not None and not isinstance(plain_graph_pools, bool):
        raise InvalidArgumentError(f"plain_graph_pools is True or False, not {plain_graph_pools!r}")
    if plain_graph_pools and is_for_xpu(_import_torch()):
        raise UnsupportedError("plain_graph_pools is for CUDA, and this PyTorch is for XPU")
    with _lock:
        if _adapter is None:
            _adapter = _install(settings)
        else:
            configure(**settings)
        if plain_graph_pools is not None and not is_for_xpu(_import_torch()):
            _adapter.pageloom_torch_set_plain_graph_pools(ctypes.c_bool(plain_graph_pools))


def is_installed() -> bool:
    """Whether PyTorch allocates from Pageloom."""
    return _adapter is not None


def mem_pool(resource: Resource) -> Any:
    """A `torch.cuda.MemPool` whose tensors are blocks of `resource`, for `torch.cuda.use_mem_pool`.

    - A `WholeResource` suits NCCL and network cards.
    - A `PlainResource` suits CUDA's old IPC, so a process without Pageloom can receive the tensors.
    - A `ShareableResource` lets a receiver reach no bytes but the tensor's own.
    """
    bind = getattr(_adapter, "pageloom_torch_bind_pool", None)
    if bind is None:
        raise Error(
            "this needs Pageloom as PyTorch's CUDA allocator: call pageloom.torch.install()"
        )
    if resource.kind == "host" or isinstance(resource, Allocator):
        raise InvalidArgumentError(f"{resource!r} is not a pool of a device's memory")
    import torch

    torch.cuda.init()
    with torch.cuda.device(resource.device):
        pool = torch.cuda.MemPool()
    bind.argtypes, bind.restype = [ctypes.c_int, *[ctypes.c_uint64] * 3], ctypes.c_char_p
    if failure := bind(resource.device, *pool.id, resource.id):
        raise Error(failure.decode())
    pool.resource = resource
    return pool


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise Error(f"Pageloom cannot serve PyTorch: it does not import ({error})") from error
    return torch


def _install(settings: dict[str, Setting]) -> ctypes.CDLL:
    torch = _import_torch()
    backend, is_xpu = backend_for(torch), is_for_xpu(torch)
    if backend is None:
        raise UnsupportedError(
            f"Pageloom cannot serve PyTorch {torch.__version__}: it was built without GPU support "
            "for CUDA, ROCm or XPU"
        )
    if (torch.xpu if is_xpu else torch.cuda).is_initialized():
        raise Error(
            "pageloom.torch.install() came too late: PyTorch has already started "
            f"{'XPU' if is_xpu else 'CUDA'}. Call it first in the script, or start the script with "
            "`python -m pageloom run`"
        )
    prepare("PyTorch", backend, settings)
    with _compile.naming_the_known_releases(torch):
        adapter = _LOADERS[backend](torch)
    adapter.pageloom_torch_install.restype = ctypes.c_char_p
    if failure := adapter.pageloom_torch_install():
        raise Error(f"Pageloom cannot serve PyTorch: {failure.decode()}")
    _torch_settings.install(torch, adapter)
    _torch_stats.install(torch, adapter)
    if is_xpu:
        _xpu.protect_collectives()
    else:
        _torch_sharing.install(torch, adapter)
        if torch.__version__ < "2.12":
            _keep_the_generator_awake(torch)
    return adapter


def _keep_the_generator_awake(torch: Any) -> None:
    """Keeps the random generator's graph state out of every tag, so that it never sleeps.

    PyTorch 2.11 allocates that state at the first capture, and all later graphs share it.
    """
    usual = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(usual)
    def capture_begin(graph: Any, *arguments: Any, **options: Any) -> None:
        with tag(None):
            graph.register_generator_state(
                torch.cuda.default_generators[torch.cuda.current_device()]
            )
        usual(graph, *arguments, **options)

    torch.cuda.CUDAGraph.capture_begin = capture_begin

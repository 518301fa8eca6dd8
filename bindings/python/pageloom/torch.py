"""Pageloom as PyTorch's allocator."""

import ctypes
import threading

from . import _compile
from ._errors import Error, UnsupportedError
from ._process import Setting, configure, prepare_for_cuda

__all__ = ["install", "is_installed"]

_lock = threading.Lock()
_adapter: ctypes.CDLL | None = None


def install(**settings: Setting) -> None:
    """Makes PyTorch allocate from Pageloom. The settings are those of `pageloom.configure`.

    Call it before PyTorch first uses the GPU. The first call with a version of PyTorch compiles a
    small adapter, which needs a C++ compiler. If it raises, PyTorch keeps its own allocator.
    """
    global _adapter
    with _lock:
        if _adapter is None:
            _adapter = _install(settings)
        else:
            configure(**settings)


def is_installed() -> bool:
    """Whether PyTorch allocates from Pageloom."""
    return _adapter is not None


def _install(settings: dict[str, Setting]) -> ctypes.CDLL:
    try:
        import torch
    except ImportError as error:
        raise Error(f"Pageloom cannot serve PyTorch: it does not import ({error})") from error
    if not torch.version.cuda:
        raise UnsupportedError(
            f"Pageloom cannot serve PyTorch {torch.__version__}: it was built without GPU support "
            "for CUDA or XPU"
        )
    if torch.cuda.is_initialized():
        raise Error(
            "pageloom.torch.install() came too late: PyTorch has already started CUDA. Call it "
            "first in the script, or start the script with `python -m pageloom run`"
        )
    prepare_for_cuda("PyTorch", settings)
    adapter = _compile.load_cuda_adapter(torch)
    adapter.pageloom_torch_install.restype = ctypes.c_char_p
    if failure := adapter.pageloom_torch_install():
        raise Error(f"Pageloom cannot serve PyTorch: {failure.decode()}")
    return adapter

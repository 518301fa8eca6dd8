"""Sends CUDA tensors through torch.multiprocessing as Pageloom's tickets."""

import ctypes
import threading
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

from . import _native
from ._buffer import import_buffer
from ._errors import Error, InvalidArgumentError

# The C header's flag.
_EXPORT_ONCE = 2
_lock = threading.Lock()


def install(torch: Any, adapter: ctypes.CDLL) -> None:
    reductions = torch.multiprocessing.reductions
    usual = reductions.reduce_tensor
    make_shareable = adapter.pageloom_torch_make_shareable
    make_shareable.argtypes, make_shareable.restype = [ctypes.c_void_p], ctypes.c_char_p

    def export(storage: Any) -> str:
        _native.synchronize(storage.device.index)
        with suppress(InvalidArgumentError):
            return _native.export(storage.data_ptr(), _EXPORT_ONCE)
        if failure := make_shareable(storage._cdata):
            raise Error(f"cannot send this tensor to another process: {failure.decode()}")
        return _native.export(storage.data_ptr(), _EXPORT_ONCE)

    def reduce_tensor(tensor: Any) -> Any:
        is_dense = tensor.is_cuda and tensor.layout == torch.strided and not tensor.is_nested
        # PyTorch refuses a tensor that autograd has computed, and sends others in dense parts.
        if not is_dense or (tensor.requires_grad and not tensor.is_leaf):
            return usual(tensor)
        storage = tensor.untyped_storage()
        # Each queue pickles on a thread of its own, and a storage must move only once.
        with _lock:
            ticket = export(storage) if storage.nbytes() else None
        layout = tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad
        return rebuild_tensor, (type(tensor), ticket, tensor.device, tensor.dtype, layout)

    reductions.reduce_tensor = reduce_tensor
    for kind in [*torch._tensor_classes, torch.Tensor, torch.nn.Parameter]:
        ForkingPickler.register(kind, reduce_tensor)


def rebuild_tensor(kind: type, ticket: str | None, device: Any, dtype: Any, layout: Any) -> Any:
    """Runs in the receiver, whose own allocator need not be Pageloom."""
    import torch

    if ticket is None:
        memory = torch.empty(0, device=device)
    else:
        _native.require_backend("cuda")
        # The end of an import waits for the device, so it needs no stream.
        memory = torch.from_dlpack(import_buffer(ticket, device.index).__dlpack__(stream=-1))
    storage = torch.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)
    return torch.multiprocessing.reductions.rebuild_tensor(kind, storage, layout)

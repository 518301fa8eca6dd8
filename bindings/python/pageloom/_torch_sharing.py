"""Sends CUDA tensors through torch.multiprocessing as Pageloom's tickets."""

import ctypes
import functools
import threading
import time
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any

from . import _native
from ._buffer import import_buffer
from ._errors import Error, InvalidArgumentError
from ._process import add_all_peers

# The C header's flag.
_EXPORT_ONCE = 2


class _Sender:
    def __init__(self, torch: Any, adapter: ctypes.CDLL) -> None:
        self._torch, self._usual = torch, torch.multiprocessing.reductions.reduce_tensor
        self._make_shareable = adapter.pageloom_torch_make_shareable
        self._make_shareable.argtypes = [ctypes.c_void_p]
        self._make_shareable.restype = ctypes.c_char_p
        # A storage must move only once.
        self._lock = threading.Lock()

    def _is_ours(self, tensor: Any) -> bool:
        """PyTorch refuses a tensor that autograd has computed, and sends others in dense parts."""
        is_dense = tensor.is_cuda and tensor.layout == self._torch.strided and not tensor.is_nested
        return bool(is_dense and (tensor.is_leaf or not tensor.requires_grad))

    def _move(self, storage: Any) -> None:
        with self._lock:
            if storage.nbytes() and (failure := self._make_shareable(storage._cdata)):
                raise Error(f"cannot send this tensor to another process: {failure.decode()}")

    def move_all(self, item: object) -> None:
        """A queue pickles later, on its own thread, where a move would race with the sender."""
        if not self._torch.cuda.is_initialized():
            return
        for leaf in self._torch.utils._pytree.tree_leaves(item):
            is_module = isinstance(leaf, self._torch.nn.Module)
            for each in [*leaf.parameters(), *leaf.buffers()] if is_module else [leaf]:
                if type(each) in (self._torch.Tensor, self._torch.nn.Parameter) and self._is_ours(
                    each
                ):
                    self._move(each.untyped_storage())

    def reduce_tensor(self, tensor: Any) -> Any:
        if not self._is_ours(tensor):
            return self._usual(tensor)
        storage, ticket = tensor.untyped_storage(), None
        if storage.nbytes():
            _wait_for(tensor.device.index)
            self._move(storage)
            ticket = _native.export(storage.data_ptr(), _EXPORT_ONCE)
        layout = tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad
        return rebuild_tensor, (type(tensor), ticket, tensor.device, tensor.dtype, layout)


def _wait_for(device: int) -> None:
    """A queue's thread would drop its item on an error, so it outwaits a graph's capture."""
    while True:
        try:
            return _native.synchronize(device)
        except InvalidArgumentError:
            if threading.current_thread().name != "QueueFeederThread":
                raise
            time.sleep(0.01)


def install(torch: Any, adapter: ctypes.CDLL) -> None:
    sender = _Sender(torch, adapter)
    torch.multiprocessing.reductions.reduce_tensor = sender.reduce_tensor
    for kind in [*torch._tensor_classes, torch.Tensor, torch.nn.Parameter]:
        ForkingPickler.register(kind, sender.reduce_tensor)

    def moving_first(put: Any) -> Any:
        @functools.wraps(put)
        def move_and_put(self: Any, obj: object, *others: Any, **options: Any) -> Any:
            sender.move_all(obj)
            return put(self, obj, *others, **options)

        return move_and_put

    queue: Any
    for queue in [queues.Queue, queues.JoinableQueue]:
        queue.put = moving_first(queue.put)


def rebuild_tensor(kind: type, ticket: str | None, device: Any, dtype: Any, layout: Any) -> Any:
    """Runs in the receiver, whose own allocator need not be Pageloom."""
    import torch

    if ticket is None:
        memory = torch.empty(0, device=device)
    else:
        _native.require_backend("cuda")
        # The sender's number is another GPU's here if CUDA_VISIBLE_DEVICES differs.
        named = _native.ticket_device(ticket)
        index = device.index if named is None else named
        # Only Pageloom's adapter tells when PyTorch enables a peer.
        if torch.multiprocessing.reductions.reduce_tensor.__module__ != __name__:
            add_all_peers(index)
        # The end of an import waits for the device by itself, so the default stream will do.
        memory = torch.from_dlpack(import_buffer(ticket, index).__dlpack__())
    storage = torch.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)
    return torch.multiprocessing.reductions.rebuild_tensor(kind, storage, layout)

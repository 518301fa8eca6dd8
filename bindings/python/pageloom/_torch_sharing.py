"""What Pageloom adds to PyTorch's protocol for CUDA tensors between processes.

The adapter serves that protocol. This lets a dead receiver's memory come back, and lets
`torch.multiprocessing` reach a receiver that has another allocator.
"""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from . import _native
from ._buffer import IN_PLACE, import_buffer
from ._errors import Error, InvalidArgumentError
from ._process import add_all_peers

# The C header's flag.
_EXPORT_ONCE = 2

_is_installed = False


def install(torch: Any, adapter: ctypes.CDLL) -> None:
    global _is_installed
    _is_installed = True
    ask = adapter.pageloom_torch_is_kept_by_a_ticket
    ask.argtypes, ask.restype = [ctypes.c_void_p], ctypes.c_bool

    def is_kept_by_a_ticket(storage: Any) -> bool:
        return bool(ask(storage._cdata))

    _keep_by_tickets_alone(torch, is_kept_by_a_ticket)
    _reach_any_receiver(torch, is_kept_by_a_ticket)


def _keep_by_tickets_alone(torch: Any, is_kept_by_a_ticket: Callable[[Any], bool]) -> None:
    """PyTorch holds a sent storage until a counter is zero, which a killed receiver never lowers.

    So PyTorch is given an alias of the storage, which owns no memory. The alias lives as long as
    the storage, since PyTorch searches all sent storages that have ended whenever another ends.
    """
    usual = torch.UntypedStorage._share_cuda_

    @functools.wraps(usual)
    def share(storage: Any) -> Any:
        if not is_kept_by_a_ticket(storage):
            return usual(storage)
        address, size = storage.data_ptr(), storage.nbytes()
        alias = getattr(storage, "_pageloom_alias", None)
        if alias is None or (alias.data_ptr(), alias.nbytes()) != (address, size):
            alias = torch._C._construct_storage_from_data_pointer(address, storage.device, size)
            storage._pageloom_alias = alias
        return usual(alias)

    torch.UntypedStorage._share_cuda_ = share


def _reach_any_receiver(torch: Any, is_kept_by_a_ticket: Callable[[Any], bool]) -> None:
    """PyTorch's own allocator cannot open a ticket, so the pickle names `rebuild_tensor`."""
    reductions = torch.multiprocessing.reductions
    usual = reductions.reduce_tensor
    if usual.__module__ != reductions.__name__:
        # A server has registered its own function, and its receivers expect that one's pickles.
        return

    def in_parts(reduce: Any) -> Any:
        """A copy of PyTorch's function that gives the dense parts to our `reduce_tensor`."""
        return FunctionType(reduce.__code__, {**reduce.__globals__, "reduce_tensor": reduce_tensor})

    def reduce_tensor(tensor: Any) -> Any:
        # PyTorch refuses a tensor that autograd has computed.
        is_computed = tensor.requires_grad and not tensor.is_leaf
        if is_computed or not tensor.is_cuda or tensor.layout == torch.jagged:
            return usual(tensor)
        if tensor.is_nested:
            return in_parts(reductions.reduce_nested_tensor)(tensor)
        if tensor.layout != torch.strided:
            return in_parts(reductions.reduce_sparse_tensor)(tensor)
        storage = tensor.untyped_storage()
        if not is_kept_by_a_ticket(storage):
            try:
                return usual(tensor)
            except RuntimeError as error:
                raise Error(f"cannot send this tensor to another process: {error}") from None
        _wait_for(tensor.device.index)
        ticket = _native.export(storage.data_ptr(), IN_PLACE | _EXPORT_ONCE)
        layout = tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad
        return rebuild_tensor, (type(tensor), ticket, tensor.device, tensor.dtype, layout)

    for kind in [*torch._tensor_classes, torch.Tensor, torch.nn.Parameter]:
        ForkingPickler.register(kind, reduce_tensor)


def _wait_for(device: int) -> None:
    """A queue's thread would drop its item on an error, so it outwaits a graph's capture."""
    while True:
        try:
            return _native.synchronize(device)
        except InvalidArgumentError:
            if threading.current_thread().name != "QueueFeederThread":
                raise
            time.sleep(0.01)


def rebuild_tensor(kind: type, ticket: str | None, device: Any, dtype: Any, layout: Any) -> Any:
    """Runs in the receiver, whose own allocator need not be Pageloom."""
    import torch

    # The first release sends no ticket for an empty storage.
    if ticket is None:
        memory = torch.empty(0, device=device)
    else:
        _native.require_backend("cuda")
        # The sender's number is another GPU's here if CUDA_VISIBLE_DEVICES differs.
        named = _native.ticket_device(ticket)
        index = device.index if named is None else named
        # Only Pageloom's adapter tells when PyTorch enables a peer.
        if not _is_installed:
            add_all_peers(index)
        # The end of an import waits for the device by itself, so the default stream will do.
        memory = torch.from_dlpack(import_buffer(ticket, index).__dlpack__())
    storage = torch.TypedStorage(wrap_storage=memory.untyped_storage(), dtype=dtype, _internal=True)
    return torch.multiprocessing.reductions.rebuild_tensor(kind, storage, layout)

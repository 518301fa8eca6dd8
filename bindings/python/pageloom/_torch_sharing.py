"""What Pageloom adds to PyTorch's protocol for sending CUDA tensors between processes.

The C++ adapter implements the protocol itself. This module reclaims memory that was sent to a
receiver that died, and lets `torch.multiprocessing` send to a receiver with another allocator.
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
from ._buffer import import_buffer
from ._errors import Error, InvalidArgumentError
from ._process import add_all_peers

_is_installed = False


def install(torch: Any, adapter: ctypes.CDLL) -> None:
    global _is_installed
    _is_installed = True
    ask = adapter.pageloom_torch_is_kept_by_a_ticket
    ask.argtypes, ask.restype = [ctypes.c_void_p], ctypes.c_bool

    def is_kept_by_a_ticket(storage: Any) -> bool:
        return bool(ask(storage._cdata))

    _keep_by_tickets_alone(torch, adapter, is_kept_by_a_ticket)
    _give_views_one_storage(torch)
    _reach_any_receiver(torch, is_kept_by_a_ticket)


def _keep_by_tickets_alone(
    torch: Any, adapter: ctypes.CDLL, is_kept_by_a_ticket: Callable[[Any], bool]
) -> None:
    """Lets the ticket, and not PyTorch, keep a sent storage's memory alive.

    PyTorch holds a sent storage until its receivers have lowered a counter to zero, which a killed
    receiver never does. So PyTorch is given an alias: a second storage with the same address, which
    owns no memory.

    The alias lives as long as the real storage, because PyTorch searches all dropped sent storages
    whenever another one is dropped. PyTorch frees the alias once its counters are zero. That
    withdraws the tickets of receivers that have declined the tensor.
    """
    adapter.pageloom_torch_make_alias.argtypes = [ctypes.c_void_p]
    adapter.pageloom_torch_make_alias.restype = ctypes.c_void_p
    adapter.pageloom_torch_add_ticket.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
    usual = torch.UntypedStorage._share_cuda_

    @functools.wraps(usual)
    def share(storage: Any) -> Any:
        if not is_kept_by_a_ticket(storage):
            return usual(storage)
        address, size = storage.data_ptr(), storage.nbytes()
        alias = getattr(storage, "_pageloom_alias", None)
        if alias is None or (alias.data_ptr(), alias.nbytes()) != (address, size):
            alias = torch._C._construct_storage_from_data_pointer(address, storage.device, size)
            alias.tickets = adapter.pageloom_torch_make_alias(alias._cdata)
            storage._pageloom_alias = alias
        shared = usual(alias)
        if ticket := shared[1]:
            adapter.pageloom_torch_add_ticket(alias.tickets, ticket)
        return shared

    torch.UntypedStorage._share_cuda_ = share


def _give_views_one_storage(torch: Any) -> None:
    """Makes received views of one tensor share one storage.

    PyTorch recognises a storage by its handle, but each send has a different ticket as its handle.
    """
    usual = torch.UntypedStorage._new_shared_cuda

    @functools.wraps(usual)
    def open_shared(*arguments: Any, **options: Any) -> Any:
        return _deduplicate(torch, usual(*arguments, **options))

    torch.UntypedStorage._new_shared_cuda = staticmethod(open_shared)


def _deduplicate(torch: Any, storage: Any) -> Any:
    """The storage that this process already has for the same received bytes, or else `storage`."""
    reductions = torch.multiprocessing.reductions
    key = "pageloom", storage.data_ptr(), storage.nbytes()
    first = reductions.storage_from_cache(torch.UntypedStorage, key)
    if first is not None and (first.data_ptr(), first.nbytes()) == key[1:]:
        return first
    reductions.shared_cache[key] = reductions.StorageWeakRef(storage)
    return storage


def _reach_any_receiver(torch: Any, is_kept_by_a_ticket: Callable[[Any], bool]) -> None:
    """PyTorch's own allocator cannot open a ticket, so the pickle names `rebuild_tensor`."""
    reductions = torch.multiprocessing.reductions
    usual = reductions.reduce_tensor
    if usual.__module__ != reductions.__name__:
        # A server has registered its own function, and its receivers expect that one's pickles.
        return

    def in_parts(reduce: Any) -> Any:
        """A copy of PyTorch's function `reduce` that calls our `reduce_tensor` for each part."""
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
        ticket = _native.export(storage.data_ptr(), _native.EXPORT_IN_PLACE | _native.EXPORT_ONCE)
        layout = tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.requires_grad
        return rebuild_tensor, (type(tensor), ticket, tensor.device, tensor.dtype, layout)

    def reduce_or_send_the_error(tensor: Any) -> Any:
        try:
            return reduce_tensor(tensor)
        except Error as error:
            if not _is_a_queues_thread():
                raise
            return raise_error, (str(error),)

    for kind in [*torch._tensor_classes, torch.Tensor, torch.nn.Parameter]:
        ForkingPickler.register(kind, reduce_or_send_the_error)


def _is_a_queues_thread() -> bool:
    """A queue's feeder thread drops its item on an error, so the receiver would wait for ever."""
    return threading.current_thread().name == "QueueFeederThread"


def raise_error(cause: str) -> None:
    """Runs in the receiver, in place of `rebuild_tensor`."""
    raise Error(f"the sender could not share a tensor: {cause}")


def _wait_for(device: int) -> None:
    """Waits for the device. That fails during a graph capture, so a queue's thread retries."""
    while True:
        try:
            return _native.synchronize(device)
        except InvalidArgumentError:
            if not _is_a_queues_thread():
                raise
            time.sleep(0.01)


def rebuild_tensor(kind: type, ticket: str, device: Any, dtype: Any, layout: Any) -> Any:
    """Runs in the receiver, whose own allocator need not be Pageloom."""
    import torch

    _native.require_backend("cuda")
    # If CUDA_VISIBLE_DEVICES differs, the sender's device number names another GPU here.
    named = _native.ticket_device(ticket)
    index = device.index if named is None else named
    # Without the adapter, Pageloom is not told when PyTorch enables peer access.
    if not _is_installed:
        add_all_peers(index)
    # Freeing an import waits for the whole device anyway, so the default stream is enough.
    memory = torch.from_dlpack(import_buffer(ticket, index).__dlpack__()).untyped_storage()
    storage = torch.TypedStorage(
        wrap_storage=_deduplicate(torch, memory), dtype=dtype, _internal=True
    )
    return torch.multiprocessing.reductions.rebuild_tensor(kind, storage, layout)

"""A block of memory that frameworks can use through DLPack."""

import math
import operator
from collections.abc import Sequence

from . import _native
from ._errors import InvalidArgumentError
from ._process import Kind, backend
from ._streams import LEGACY, Stream, classify, devices_of

# For each dtype, DLPack's type code and the size in bits.
_DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
}
_CPU = 1
_CUDA_DEVICE_TYPES = {"device": 2, "host": 3, "shared": 13}
_NO_ORDERING = -1
SIZE_MAX = (1 << 64) - 1


def byte_count(name: str, value: int) -> int:
    if not 0 <= operator.index(value) <= SIZE_MAX:
        raise InvalidArgumentError(f"{name} must be from 0 to 2**64 - 1, not {value}")
    return operator.index(value)


class Buffer:
    """A contiguous array in a block, from `Resource.allocate`. Its first contents are unspecified.

    Pass it to `from_dlpack` of PyTorch, CuPy or NumPy. The block is freed, in the order of its
    stream, once the buffer, its views and all arrays made from them are gone.
    """

    __slots__ = (
        "__weakref__",
        "_block",
        "_device",
        "_dtype",
        "_kind",
        "_read_only",
        "_shape",
        "_size",
        "_stream",
    )

    def __init__(
        self,
        block: _native.Block,
        size: int,
        device: int,
        kind: Kind,
        stream: Stream,
        read_only: bool = False,
    ) -> None:
        self._block, self._size, self._device, self._kind = block, size, device, kind
        self._stream, self._dtype, self._read_only = stream, "uint8", read_only
        self._shape: tuple[int, ...] = (size,)

    @property
    def address(self) -> int:
        """Its first address, a multiple of 512."""
        return self._block.address

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return self._size

    @property
    def device(self) -> int:
        """The number of its device."""
        return self._device

    @property
    def kind(self) -> Kind:
        """Its kind of memory: "device", "host" (pinned) or "shared" (managed)."""
        return self._kind

    @property
    def dtype(self) -> str:
        """The name of its elements' type."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """How many elements it has along each axis."""
        return self._shape

    def view(self, dtype: object, shape: Sequence[int] | None = None) -> "Buffer":
        """Views the start of the buffer as an array of `dtype`, without a copy.

        `dtype` is a name such as `"float32"`, or a framework's dtype.
        """
        name = getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]
        if name not in _DTYPES:
            raise InvalidArgumentError(f"unknown dtype {name!r}: choose {', '.join(_DTYPES)}")
        element = _DTYPES[name][1] // 8
        lengths = (self._size // element,) if shape is None else tuple(map(operator.index, shape))
        size = math.prod(lengths) * element
        if min(lengths, default=0) < 0 or size > self._size:
            raise InvalidArgumentError(f"{name} of shape {lengths} does not fit {self._size} bytes")
        view = Buffer(self._block, size, self._device, self._kind, self._stream, self._read_only)
        view._dtype, view._shape = name, lengths
        return view

    def record_stream(self, stream: object) -> None:
        """Records that the block is also used on `stream`, so its reuse waits for that stream too.

        A framework's stream may belong to another device. `None` and a bare handle count as streams
        of the buffer's device.
        """
        known = classify(stream)
        for device in devices_of(stream, self._device):
            self._block.record_stream(device, known.handle, known.flags, stream)

    def export(self, *, read_only: bool = False, in_place: bool = False) -> str:
        """Returns a ticket for `import_buffer` in another process, valid until the block is freed.

        By default the block must come from a `ShareableResource`, and the call waits for the work
        on the block's stream.

        With `in_place`, the block may also come from an allocator, a tag or a `FixedPool`, and the
        call waits for the device. An importer then maps whole pages, so it can reach the block's
        neighbours.
        """
        if in_place:
            _native.synchronize(self._device)
        flags = _native.READ_ONLY if read_only else 0
        flags |= _native.EXPORT_IN_PLACE if in_place else 0
        return _native.export(self.address, flags)

    def __dlpack_device__(self) -> tuple[int, int]:
        name = backend()
        if name == "cuda":
            return _CUDA_DEVICE_TYPES[self._kind], 0 if self._kind == "host" else self._device
        if name == "host":
            return _CPU, 0
        raise BufferError(f"DLPack cannot name a context of the {name} backend")

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device == (_CPU, 0) and self._kind != "device":
            device = dl_device
        if copy or dl_device not in (None, device):
            raise BufferError("a Pageloom buffer can only be shared where it is, not copied")
        versioned = max_version is not None and max_version[0] >= 1
        if self._read_only and not versioned:
            raise BufferError("a read-only buffer needs DLPack 1.0: older capsules are writable")
        if backend() == "cuda":
            self._hand_to(stream)
        dtype, shape = _DTYPES[self._dtype], list(self._shape)
        return _native.dlpack_capsule(self._block, device, dtype, shape, versioned, self._read_only)

    def _hand_to(self, stream: int | None) -> None:
        """Orders the consumer after the buffer's stream, and the free after the consumer."""
        own = self._stream
        if stream is None and self._kind != "device":
            _native.synchronize(self._device)
            return
        if stream != _NO_ORDERING:
            theirs = classify(0 if stream == LEGACY else stream)
            if (theirs.handle, theirs.thread) == (own.handle, own.thread):
                return
            if own.is_usable:
                _native.order_streams(self._device, own.handle, theirs.handle)
            else:
                _native.synchronize(self._device)
            if theirs.handle == 0:
                self._block.record_stream(self._device, 0, 0, None)
                return
        # The consumer may destroy its stream, or end its thread, before it releases the block.
        self._block.wait_for_device_at_free()

    def __repr__(self) -> str:
        return f"Buffer({self._dtype}{list(self._shape)} at {self.address:#x})"


def import_buffer(ticket: str, device: int | None = None, *, read_only: bool = False) -> Buffer:
    """Maps a block that another process of the same user has exported.

    The buffer stays valid after the exporter exits. The ticket identifies the block's device, even
    if this process numbers its devices differently. Passing any other `device` is an error. A
    read-only ticket needs `read_only`.
    """
    if device is None:
        device = _native.ticket_device(ticket) or 0
    block, size = _native.Block.imported(ticket, device, _native.READ_ONLY if read_only else 0)
    return Buffer(block, size, device, "device", Stream(0), read_only)

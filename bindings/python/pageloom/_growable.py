"""A buffer that grows in place."""

from collections.abc import Sequence
from typing import Any

from . import _native
from ._buffer import Buffer, byte_count
from ._streams import Stream, classify_on


def _lasting(stream: Stream) -> int:
    """The handle to use: the default stream replaces a transient stream.

    Such a buffer waits for the whole device before it gives up pages.
    """
    return 0 if stream.is_transient else stream.handle


class GrowableBuffer:
    """Reserves `capacity` bytes of addresses, and has pages only where it is committed.

    Its address never changes. Decommitted pages are freed in the order of `stream`. Work that
    touches an uncommitted byte faults, so use only the committed part of an array. By default a
    page is about 1/512 of the capacity, from 2 to 64 MiB.
    """

    def __init__(
        self, capacity: int, stream: object = None, *, device: int = 0, page_size: int | None = None
    ) -> None:
        capacity, known = byte_count("capacity", capacity), classify_on(device, stream)
        page_size = byte_count("page_size", page_size or 0)
        block = _native.Block.growable(capacity, page_size, device, _lasting(known), stream)
        self._set_block(block, capacity, device, known)

    def _set_block(self, block: _native.Block, capacity: int, device: int, stream: Stream) -> None:
        self._block, self._all = block, Buffer(block, capacity, device, "device", stream)
        if stream.is_transient:
            block.wait_for_device_at_free()

    @property
    def address(self) -> int:
        """The address of offset 0."""
        return self._all.address

    @property
    def capacity(self) -> int:
        """The most bytes that it can grow to."""
        return self._all.size

    @property
    def size(self) -> int:
        """The size in bytes that it was last resized to."""
        return _native.growable_info(self.address)[0]

    @property
    def page_size(self) -> int:
        """The size of its pages."""
        return _native.growable_info(self.address)[1]

    @property
    def committed_bytes(self) -> int:
        """The bytes of all pages that are committed."""
        return _native.growable_info(self.address)[2]

    @property
    def shared_bytes(self) -> int:
        """The committed bytes that a fork has shared. They must not be written."""
        return _native.growable_info(self.address)[3]

    def fork(self, size: int | None = None, stream: object = None) -> "GrowableBuffer":
        """A new buffer for work on `stream`, which starts with the first `size` bytes of this one.

        `size` defaults to this buffer's size. The pages that lie wholly within `size` are shared,
        and the rest is copied. On a device that cannot share pages all bytes are copied, and
        `shared_bytes` stays 0.

        A write to a shared page faults, in either buffer. So the first fork that shares a page
        waits for this buffer's queued work. Neither buffer can be resized to end inside a shared
        page.
        """
        size = self.size if size is None else byte_count("size", size)
        device, fork = self._all.device, GrowableBuffer.__new__(GrowableBuffer)
        known = classify_on(device, stream)
        # No fence covers an unrecorded stream, so the host waits before and after the copy.
        self._block.wait_for_unknown_streams()
        block = self._block.fork(size, _lasting(known), stream)
        fork._set_block(block, self.capacity, device, known)
        self._block.wait_for_unknown_streams()
        block.wait_for_unknown_streams()
        return fork

    def resize(self, size: int) -> None:
        """Grows by committing the bytes up to `size`, or decommits every page beyond `size`."""
        if byte_count("size", size) <= self.size:
            self._block.wait_for_unknown_streams()
        _native.growable_resize(self.address, size)

    def commit(self, offset: int, size: int) -> None:
        """Commits the pages that cover `size` bytes at `offset`. Committed pages are kept."""
        _native.growable_commit(
            self.address, byte_count("offset", offset), byte_count("size", size)
        )

    def decommit(self, offset: int, size: int) -> None:
        """Decommits each page that lies wholly within `size` bytes at `offset`."""
        offset, size = byte_count("offset", offset), byte_count("size", size)
        self._block.wait_for_unknown_streams()
        _native.growable_decommit(self.address, offset, size)

    def view(self, dtype: object, shape: Sequence[int] | None = None) -> Buffer:
        """Views the buffer as an array of its current size. A `shape` may span its capacity."""
        return (self._all.view("uint8", [self.size]) if shape is None else self._all).view(
            dtype, shape
        )

    def record_stream(self, stream: object) -> None:
        """Records that the buffer is also used on `stream`, so its freed pages wait for it too."""
        self._all.record_stream(stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._all.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> object:
        return self.view("uint8").__dlpack__(**options)

    def __repr__(self) -> str:
        return f"GrowableBuffer({self.size} of {self.capacity} bytes at {self.address:#x})"

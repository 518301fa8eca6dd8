"""The allocator, and the pools."""

import weakref
from dataclasses import dataclass

from . import _native
from ._buffer import SIZE_MAX, Buffer, byte_count
from ._errors import InvalidArgumentError
from ._process import KINDS, Kind
from ._streams import classify_on


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Statistics at one moment.

    *Live* bytes were requested and not freed. *Held* bytes are physically allocated.
    """

    live_bytes: int
    peak_live_bytes: int
    live_block_count: int
    deferred_bytes: int
    sleeping_bytes: int
    held_bytes: int
    peak_held_bytes: int
    cap_bytes: int
    device_bytes: int
    page_count: int
    created_count: int
    created_bytes: int
    reserved_bytes: int
    spare_mapping_count: int
    miss_count: int
    moved_page_count: int
    device_wait_count: int
    host_wait_count: int
    live_host_bytes: int
    spilled_bytes: int
    peak_spilled_bytes: int
    spill_count: int
    held_host_bytes: int
    held_small_bytes: int
    retry_count: int
    driver_nanoseconds: int


class Resource:
    """A source of buffers. Its blocks stay valid after it is gone."""

    def __init__(self, pool: int, device: int, kind: Kind = "device") -> None:
        self._pool, self._device, self._kind = pool, device, kind
        if pool != _native.ALLOCATOR:
            weakref.finalize(self, _native.pool_destroy, pool).atexit = False

    @property
    def id(self) -> int:
        """Its number in the C functions, and in `Owner.pool`."""
        return self._pool

    @property
    def device(self) -> int:
        """The number of its device."""
        return self._device

    @property
    def kind(self) -> Kind:
        """The kind of its memory: "device", "host" (pinned) or "shared" (managed)."""
        return self._kind

    def allocate(self, size: int, stream: object = None, *, alignment: int = 512) -> Buffer:
        """Allocates `size` bytes for work that is queued on `stream` from now on.

        `stream` is `None` for the default stream, a framework's stream, or a driver's handle. It
        must belong to this resource's device. If you pass a bare handle, keep its stream alive
        until the block is freed.
        """
        size, alignment = byte_count("size", size), byte_count("alignment", alignment)
        device, known = self._device, classify_on(self._device, stream)
        block = _native.Block(
            self._pool, size, alignment, device, known.handle, known.flags, stream
        )
        return Buffer(block, size, device, self._kind, known)

    def drain(self) -> None:
        """Waits for the work on freed blocks, and releases the memory that it need not hold."""
        if self._pool == _native.ALLOCATOR:
            _native.trim(self._device)
        else:
            _native.pool_drain(self._pool)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resource) and (self.id, self.device) == (other.id, other.device)

    def __hash__(self) -> int:
        return hash((self.id, self.device))

    def __copy__(self) -> "Resource":
        return self

    def __reduce__(self) -> str:
        raise TypeError("a Pageloom resource belongs to its process, and cannot be pickled")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id}, device={self.device}, kind={self.kind!r})"


class Allocator(Resource):
    """A device's allocator. The process has one for each device, shared by PyTorch, CuPy and C."""

    def __init__(self, device: int = 0) -> None:
        super().__init__(_native.ALLOCATOR, device)

    def trim(self) -> None:
        """Waits for the work on freed blocks, and releases the idle pages to the driver."""
        self.drain()

    def stats(self) -> Stats:
        """Its current statistics, which include all pools under its cap."""
        return Stats(**_native.stats(self.id, self.device))

    def reset_peaks(self) -> None:
        """Resets the peak statistics to the current values."""
        _native.reset_peaks(self.device)

    def set_cap(self, size: int) -> None:
        """Sets the most bytes that it may hold. Live blocks stay valid even above the cap."""
        _native.set_cap(self.device, byte_count("size", size))

    def add_peer(self, peer: int) -> None:
        """Lets the device `peer` read and write its existing and future blocks."""
        _native.add_peer(self.device, peer)


class FixedPool(Resource):
    """A pool whose pages stay at their addresses, even when idle, as a captured graph needs."""

    def __init__(self, device: int = 0) -> None:
        super().__init__(_native.pool_create(_native.POOL_FIXED, device), device)


class WholeResource(Resource):
    """Each block has physical memory of its own, in one mapping, as network libraries need."""

    def __init__(self, device: int = 0) -> None:
        super().__init__(_native.pool_create(_native.POOL_WHOLE, device), device)


class ShareableResource(Resource):
    """Each block starts as zeros, and `Buffer.export` can share it with another process."""

    def __init__(self, device: int = 0) -> None:
        super().__init__(_native.pool_create(_native.POOL_SHAREABLE, device), device)


class PlainResource(Resource):
    """Each block is the driver's own allocation of device, pinned host or shared memory."""

    def __init__(self, device: int = 0, kind: Kind = "device") -> None:
        if kind not in KINDS:
            raise InvalidArgumentError(f"unknown kind {kind!r}: choose {', '.join(KINDS)}")
        super().__init__(
            _native.pool_create(_native.POOL_PLAIN + KINDS.index(kind), device), device, kind
        )


class PoolResource(Resource):
    """A pool over another resource. It divides large chunks from `upstream` into blocks."""

    def __init__(
        self, upstream: Resource, initial_bytes: int = 0, max_bytes: int | None = None
    ) -> None:
        initial = byte_count("initial_bytes", initial_bytes)
        most = SIZE_MAX if max_bytes is None else byte_count("max_bytes", max_bytes)
        pool = _native.pool_create_over(upstream.id, initial, most, upstream.device)
        super().__init__(pool, upstream.device, upstream.kind)
        self._upstream = upstream

    @property
    def upstream(self) -> Resource:
        """The resource that its chunks come from."""
        return self._upstream

    @property
    def pool_size(self) -> int:
        """The bytes that it has from the upstream."""
        return self.stats().held_bytes

    def stats(self) -> Stats:
        """Its current statistics."""
        return Stats(**_native.stats(self.id, self.device))

"""Streams and captures that Pageloom is not told about, as those of RMM and cuda.core."""

import contextlib
import ctypes
import threading
from ctypes import byref, c_void_p

import pageloom
import pytest
from pageloom import _native
from pageloom._libraries import Addresses

SIZE = 4 << 20
PER_THREAD, NON_BLOCKING, RELAXED = 2, 1, 2


class Runtime:
    def __init__(self, torch):
        is_a_stand_in = hasattr(ctypes.CDLL(None), "stand_in_pause")
        major = torch.version.cuda.partition(".")[0]
        self._library = ctypes.CDLL(None if is_a_stand_in else f"libcudart.so.{major}")

    def __call__(self, name, *arguments):
        assert getattr(self._library, name)(*arguments) == 0, name

    def stream(self):
        self("cudaStreamCreateWithFlags", byref(stream := c_void_p()), NON_BLOCKING)
        return stream

    @contextlib.contextmanager
    def capturing(self, stream):
        self("cudaStreamBeginCapture", stream, RELAXED)
        yield (graph := c_void_p())
        self("cudaStreamEndCapture", stream, byref(graph))


@pytest.fixture
def runtime(torch):
    torch.empty(1, device="cuda")
    return Runtime(torch)


@pytest.fixture(params=["RMM", "CuPy"])
def temporary(request):
    """Allocates and frees a block as that library does, and returns its address."""
    blocks = Addresses("RMM", 0)

    def of_rmm(stream, size=SIZE):
        address = blocks.allocate(size, stream.value)
        blocks.free(address, stream.value)
        return address

    def of_cupy(stream, size=SIZE):
        pool = _native.pool_for_stream(0, stream.value)
        return _native.Account().allocate(pool, size, 0, stream.value, 0, None).address

    return of_rmm if request.param == "RMM" else of_cupy


def test_a_graphs_temporary_is_reused_in_its_own_capture_alone(runtime, temporary):
    stream = runtime.stream()
    with runtime.capturing(stream) as first:
        address = temporary(stream)
        assert temporary(stream) == address
    with runtime.capturing(stream) as second:
        assert temporary(stream) != address
    pageloom.Allocator().trim()
    assert temporary(stream) != address
    for graph in first, second:
        runtime("cudaGraphDestroy", graph)


def test_the_memory_of_graphs_that_are_gone_serves_later_ones(torch, runtime, temporary):
    stream, before = runtime.stream(), torch.cuda.memory_reserved()
    for _ in range(40):
        with runtime.capturing(stream) as graph:
            temporary(stream)
        runtime("cudaGraphDestroy", graph)
    # A real driver reports a graph's end a moment later.
    assert torch.cuda.memory_reserved() - before <= 10 * SIZE


def test_the_memory_of_a_graph_that_is_gone_serves_a_block_at_the_cap(runtime, temporary, allow):
    with runtime.capturing(stream := runtime.stream()) as graph:
        temporary(stream, 64 * SIZE)
    runtime("cudaGraphDestroy", graph)
    allow(0)
    threading.Event().wait(0.2)
    assert temporary(stream, 64 * SIZE)


def test_a_spare_pool_of_a_tag_serves_no_graph_outside_it(runtime, temporary):
    stream = runtime.stream()
    with pageloom.tag("foreign graph", graphs=True), runtime.capturing(stream) as graph:
        address = temporary(stream)
    runtime("cudaGraphDestroy", graph)
    with runtime.capturing(stream) as graph:
        assert temporary(stream) != address
    runtime("cudaGraphDestroy", graph)


def test_another_threads_trim_breaks_no_capture(torch, runtime, temporary, block):
    stream = runtime.stream()
    with runtime.capturing(stream) as graph:
        temporary(stream)
        block(64)
        trim = threading.Thread(target=pageloom.Allocator().trim)
        trim.start()
        trim.join()
    runtime("cudaGraphDestroy", graph)
    assert pageloom.Allocator().stats().held_bytes >= 64 << 20


def test_a_buffer_outlives_an_external_stream(torch, runtime, values):
    handle = runtime.stream()
    stream = torch.cuda.ExternalStream(handle.value)
    buffers = [
        pageloom.WholeResource().allocate(SIZE, stream),
        pageloom.GrowableBuffer(SIZE, stream),
    ]
    buffers[1].resize(SIZE)
    recorded = pageloom.Allocator().allocate(SIZE)
    recorded.record_stream(stream)
    runtime("cudaStreamDestroy", handle)

    for buffer in buffers:
        assert values(torch.from_dlpack(buffer).fill_(7)) == {7}
    del buffer, buffers, recorded
    pageloom.Allocator().trim()


def test_a_consumer_on_another_threads_per_thread_stream_is_waited_for(
    torch, runtime, stall, block
):
    allocator, old, new = pageloom.Allocator(), block(1, 1), block(1, 2)
    kept, shared = (allocator.allocate(1 << 20, PER_THREAD) for _ in range(2))
    torch.cuda.synchronize()

    def copy(buffer, source):
        ends = c_void_p(buffer.address), c_void_p(source.data_ptr())
        runtime("cudaMemcpyAsync", *ends, ctypes.c_size_t(1 << 20), 3, c_void_p(PER_THREAD))

    def consume(buffer):
        torch.cuda.set_device(0)
        buffer.__dlpack__(stream=PER_THREAD, max_version=(1, 0))
        with torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD)):
            stall()
        copy(buffer, old)

    consumer = threading.Thread(target=consume, args=[shared])
    consumer.start()
    consumer.join()
    del shared
    copy(later := allocator.allocate(1 << 20, PER_THREAD), new)
    runtime("cudaStreamSynchronize", c_void_p(PER_THREAD))
    torch.cuda.synchronize()
    assert torch.from_dlpack(later)[0].item() == 2 and kept.size

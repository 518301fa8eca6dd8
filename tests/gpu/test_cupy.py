import gc
import time

import pageloom
import pytest

MIB = 1 << 20


def test_arrays_are_pageloom_blocks(cupy):
    array = cupy.arange(1000, dtype="int64")
    address = array.data.ptr
    assert pageloom.owner_of(address).size == 8000 and array.sum() == 499500
    del array
    assert pageloom.owner_of(address) is None


def test_streams_are_destroyed_while_their_blocks_are_cached(cupy, allow):
    totals = cupy.zeros(40, dtype="uint8")
    cupy.cuda.Device().synchronize()
    allow(400 * MIB)
    for turn in range(40):
        with cupy.cuda.Stream(non_blocking=True):
            array = cupy.full((200 + turn) * MIB, turn, dtype="uint8")
            totals[turn] = array[:: MIB // 2].min()
            del array
    cupy.cuda.Device().synchronize()
    assert totals.tolist() == list(range(40))


def test_cupy_gets_the_pages_that_pytorch_has_freed(torch, cupy, block, stall, allow):
    torch.aminmax(block(1, 0))
    allow(1000 * MIB)
    tensor = block(800, 1)
    stall()
    extremes = torch.aminmax(tensor)
    del tensor
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.full(800 * MIB, 2, dtype="uint8")
        assert array[::4096].min() == 2
    assert [each.item() for each in extremes] == [1, 1]


def test_a_reference_cycle_is_collected_before_running_out(cupy, allow):
    allow(1000 * MIB)
    gc.disable()
    try:
        cycle = [cupy.empty(600 * MIB, dtype="uint8")]
        cycle.append(cycle)
        del cycle
        kept = cupy.empty(600 * MIB, dtype="uint8")
    finally:
        gc.enable()
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty_like(kept)


def test_a_captured_graph_keeps_its_temporaries(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(4 * MIB, dtype="float32")
        result = source * 2 + 1
        stream.begin_capture()
        result = source * 2 + 1
        graph = stream.end_capture()
        other = cupy.full(16 * MIB, 9, dtype="float32")
        graph.launch()
        assert (result == 3).all() and (other == 9).all()


def test_a_graphs_temporary_is_no_array_of_a_later_graph(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(4 * MIB, dtype="float32")
        cupy.add(source * 2, 1)  # Compiles the kernels.
        stream.begin_capture()
        first_result = source * 2 + 1
        first = stream.end_capture()
        stream.begin_capture()
        second_result = source * 7
        second = stream.end_capture()
        second.launch()
        first.launch()
        assert (first_result == 3).all() and (second_result == 7).all()


def test_the_memory_of_graphs_that_are_gone_is_used_again(cupy):
    addresses = set()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(4 * MIB, dtype="float32")
        cupy.multiply(source, 2)  # Compiles the kernel.
        for _ in range(30):
            stream.begin_capture()
            result = source * 2
            graph = stream.end_capture()
            graph.launch()
            assert (result == 2).all()
            addresses.add(result.data.ptr)
            del graph, result
            # A thread of the driver's tells that the graph is gone.
            time.sleep(0.02)
    assert len(addresses) < 15


def test_arrays_pass_between_devices(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("it needs two GPUs")
    here = cupy.arange(1000)
    with cupy.cuda.Device(1):
        there = cupy.zeros(2000, dtype=here.dtype)
        cupy.copyto(there[1000:], here)
        assert there.sum() == here.copy().sum() == 499500


def test_a_buffer_is_one_array_in_both_frameworks(torch, cupy):
    buffer = pageloom.Allocator().allocate(4000).view("float32", (10, 100))
    tensor, array = torch.from_dlpack(buffer), cupy.from_dlpack(buffer)
    assert tensor.data_ptr() == array.data.ptr == buffer.address
    del buffer
    tensor.fill_(2)
    assert (array.shape, array.sum()) == ((10, 100), 2000)


def test_the_default_pool_tells_and_does_the_truth(cupy):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before, array = pool.used_bytes(), cupy.empty(100 * MIB, dtype="uint8")
    assert pool.used_bytes() - before == array.nbytes
    del array
    assert pool.used_bytes() == before and pool.total_bytes() >= before + 100 * MIB
    pool.free_all_blocks()
    assert pageloom.Allocator().stats().held_bytes < before + 100 * MIB


@pytest.mark.parametrize(
    ("line", "variables"),
    [("early.set_limit(100 << 20)", {}), ("", {"CUPY_GPU_MEMORY_LIMIT": 100 * MIB})],
)
def test_cupys_limit_holds(cupy, python, line, variables):
    source = f"""
        import cupy, pageloom, pytest

        early = cupy.get_default_memory_pool()
        pageloom.cupy.install()
        {line}
        kept = cupy.empty(60 << 20, dtype="uint8")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 104,857,600"):
            cupy.empty_like(kept)
    """
    python(source, **variables)


def test_a_trim_breaks_no_capture_that_allocates_nothing(cupy, block):
    array, stream = cupy.zeros(4), cupy.cuda.Stream(non_blocking=True)
    array += 0
    cupy.cuda.runtime.deviceSynchronize()
    with stream:
        stream.begin_capture()
        block(64)
        array += 1
        pageloom.Allocator().trim()
        graph = stream.end_capture()
        graph.launch()
    stream.synchronize()
    assert array.tolist() == [1] * 4

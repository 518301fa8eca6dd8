"""A MemPool with its own allocator, as a server's sleep mode has, and plain graph pools."""

import ctypes
import gc
import threading
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import ClassVar

import pageloom
import pytest

MIB = 1 << 20


class OwnAllocator:
    """Takes the driver's plain memory, and knows what it has given out."""

    # The pool of a test that has failed can call its functions at any later time.
    all: ClassVar = []

    def __init__(self, torch):
        self.all.append(self)
        # Then its segments are addresses with no memory, as a sleeping server's are.
        self.is_asleep = False
        self.given, self.driver = {}, ctypes.CDLL("libcuda.so.1")
        self._functions = [
            ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)(self._allocate),
            ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(self._free),
        ]
        addresses = [ctypes.cast(each, c_void_p).value for each in self._functions]
        self.for_pytorch = torch._C._cuda_customAllocator(*addresses)

    def _allocate(self, size, device, stream):
        address = c_uint64()
        if self.is_asleep:
            nothing = c_uint64(0)
            status = self.driver.cuMemAddressReserve(byref(address), c_size_t(size), *[nothing] * 3)
        else:
            status = self.driver.cuMemAlloc_v2(byref(address), c_size_t(size))
        if status == 0:
            self.given[address.value] = size
        return address.value if status == 0 else None

    def _free(self, address, size, device, stream):
        self.driver.cuCtxSynchronize()
        if self.is_asleep:
            self.driver.cuMemAddressFree(c_uint64(address), c_size_t(size))
        else:
            self.driver.cuMemFree_v2(c_uint64(address))
        del self.given[address]


@pytest.fixture
def own(torch):
    torch.cuda.synchronize()
    own = OwnAllocator(torch)
    yield own
    gc.collect()
    torch.cuda.empty_cache()
    assert own.given == {}


@pytest.fixture
def plain_graph_pools(allocator_name):
    if allocator_name == "pageloom":
        pageloom.torch.install(plain_graph_pools=True)
    yield
    if allocator_name == "pageloom":
        pageloom.torch.install(plain_graph_pools=False)


def segments(pool):
    """The size of each in MiB, and how many are allocated in it."""
    return sorted((it["total_size"] / MIB, it["allocated_size"] / MIB) for it in pool.snapshot())


@pytest.mark.any_allocator
def test_each_segment_is_a_block_of_the_pools_allocator(torch, block, own, values):
    pool, before = torch.cuda.MemPool(own.for_pytorch), torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(mib, 1 + at) for at, mib in enumerate([3, 0.5, 100, 5, 0.25, 32.5, 64])]
        del tensors[2]
    assert segments(pool) == [(2, 0.75), (20, 8), (34, 32.5), (64, 64), (100, 0)]
    assert {it["address"]: it["total_size"] for it in pool.snapshot()} == own.given
    assert not any(it["is_expandable"] for it in pool.snapshot())
    assert torch.cuda.memory_reserved() == before + 220 * MIB
    assert list(map(values, tensors)) == [{1}, {2}, {4}, {5}, {6}, {7}]

    torch.cuda.empty_cache()
    with torch.cuda.use_mem_pool(pool):
        block(90)
    assert len(own.given) == 5


@pytest.mark.any_allocator
def test_an_ended_pool_gives_back_each_segment_that_is_empty(torch, block, own, values):
    pool, before = torch.cuda.MemPool(own.for_pytorch), torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        first, second, _ = block(40, 1), block(50, 2), block(60)
    del _, pool
    assert sorted(own.given.values()) == [40 * MIB, 50 * MIB]
    del first
    torch.cuda.empty_cache()
    assert own.given == {second.data_ptr(): 50 * MIB} and values(second) == {2}
    assert torch.cuda.memory_reserved() == before + 50 * MIB
    assert second.data_ptr() in [it["address"] for it in torch.cuda.memory_snapshot()]


@pytest.mark.any_allocator
def test_the_last_block_of_an_ended_pool_can_go_during_a_capture(torch, block, own):
    pool, tensor, before = (
        torch.cuda.MemPool(own.for_pytorch),
        block(1),
        torch.cuda.memory_reserved(),
    )
    with torch.cuda.use_mem_pool(pool):
        kept = [block(40, 1)]
    del pool
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.fill_(2)
        (other := threading.Thread(target=kept.clear)).start()
        other.join()
    del graph
    torch.cuda.empty_cache()
    assert own.given == {} and torch.cuda.memory_reserved() == before


@pytest.mark.any_allocator
def test_a_pool_counts_against_the_cap(torch, block, allow, own):
    pool = torch.cuda.MemPool(own.for_pytorch)
    allow(256 * MIB)
    with torch.cuda.use_mem_pool(pool):
        kept = block(200)
        with pytest.raises(torch.OutOfMemoryError):
            block(100)
    with pytest.raises(torch.OutOfMemoryError):
        block(100)
    assert own.given == {kept.data_ptr(): 200 * MIB}
    with torch.cuda.use_mem_pool(pool):
        other = block(50)
    del pool, other
    block(50)


def test_idle_memory_makes_way_for_a_pool_and_for_what_follows_it(torch, block, allow, own):
    pool = torch.cuda.MemPool(own.for_pytorch)
    allow(256 * MIB)
    block(250)
    with torch.cuda.use_mem_pool(pool):
        kept, freed = block(20), block(200)
    del pool, freed
    block(200)
    assert own.given == {kept.data_ptr(): 20 * MIB}


@pytest.mark.alone
@pytest.mark.any_allocator
def test_memory_that_a_pools_allocator_has_put_to_sleep_serves_others(torch, block, own):
    most, pool = torch.cuda.mem_get_info()[0] * 0.6 // MIB, torch.cuda.MemPool(own.for_pytorch)
    own.is_asleep = True
    with torch.cuda.use_mem_pool(pool):
        _asleep = [block(most), block(most)]
    _awake = block(most)
    assert torch.cuda.memory_reserved() >= 3 * most * MIB


@pytest.mark.alone
def test_idle_pages_go_when_a_pools_allocator_finds_the_device_full(torch, block, own):
    most, pool = torch.cuda.mem_get_info()[0] * 0.6 // MIB, torch.cuda.MemPool(own.for_pytorch)
    block(most)
    with torch.cuda.use_mem_pool(pool):
        kept = block(most)
        with pytest.raises(torch.OutOfMemoryError, match="own function could not allocate"):
            block(most)
    assert list(own.given) == [kept.data_ptr()]


@pytest.mark.any_allocator
@pytest.mark.parametrize("has_an_allocator", [True, False])
def test_no_split_gives_each_block_a_segment(torch, block, own, values, has_an_allocator):
    pool = torch.cuda.MemPool(own.for_pytorch if has_an_allocator else None, no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(4, 1), block(4, 2), block(0.5, 3), block(0.5, 4)]
        large = block(64).data_ptr()
        tensors += [block(30, 5), block(30, 6)]
    assert [size for size, _ in segments(pool)] == [2, 2, 20, 20, 30, 64]
    assert {it["address"] for it in pool.snapshot()} == {it.data_ptr() for it in tensors}
    assert tensors[4].data_ptr() == large and len(own.given) == 6 * has_an_allocator
    assert list(map(values, tensors)) == [{1}, {2}, {3}, {4}, {5}, {6}]


@pytest.mark.any_allocator
@pytest.mark.parametrize("has_an_allocator", [True, False])
def test_use_on_oom_lends_what_the_pool_has_free(
    torch, block, allow, own, has_an_allocator, allocator_name
):
    allocator = own.for_pytorch if has_an_allocator else None
    lending, other = (torch.cuda.MemPool(allocator, use_on_oom=flag) for flag in (True, False))
    with torch.cuda.use_mem_pool(lending):
        address = block(64).data_ptr()
    with torch.cuda.use_mem_pool(other):
        block(64)
    allow(0)
    borrowed = block(60)
    assert borrowed.data_ptr() == address
    if allocator_name == "native":
        with pytest.raises(torch.OutOfMemoryError):
            block(60)
    else:
        # The other pool lends nothing, but gives its memory up.
        block(60)
        assert segments(other) == []
    del borrowed
    with torch.cuda.use_mem_pool(other), pytest.raises(torch.OutOfMemoryError):
        assert [block(60), block(60)]


@pytest.mark.any_allocator
def test_a_capture_can_leave_its_pool_for_one_with_an_allocator(torch, block, own, values):
    pool, graph, source = torch.cuda.MemPool(own.for_pytorch), torch.cuda.CUDAGraph(), block(12, 1)
    with torch.cuda.graph(graph):
        first = source.clone()
        with torch.cuda.use_mem_pool(pool):
            registered = first.clone()
        last = registered.clone()
    source.fill_(2)
    graph.replay()
    assert own.given == {registered.data_ptr(): 12 * MIB} and values(last) == {2}


def ipc_handle_status(tensor):
    """What cudaIpcGetMemHandle returns for it, as a custom all-reduce asks after a capture."""
    with open("/proc/self/maps") as maps:
        path = next(line.split()[-1] for line in maps if "libcudart.so" in line)
    # The stand-in runtime is preloaded, and hides the real one.
    runtime = ctypes.CDLL(None if hasattr(ctypes.CDLL(None), "stand_in_pause") else path)
    status = runtime.cudaIpcGetMemHandle(
        ctypes.create_string_buffer(64), c_void_p(tensor.data_ptr())
    )
    runtime.cudaGetLastError()
    return status


@pytest.mark.any_allocator
def test_a_plain_graph_pool_can_be_registered(torch, block, values, plain_graph_pools):
    source, graphs, before = block(12, 1), [], torch.cuda.memory_reserved()
    for _ in range(3):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=graphs[0].pool() if graphs[1:] else None):
            output = None
            output = source.clone().clone()
    assert ipc_handle_status(output) == 0
    assert torch.cuda.memory_reserved() <= before + 26 * MIB
    source.fill_(2)
    graphs[-1].replay()
    assert values(output) == {2}
    del graphs, output
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + 2 * MIB


@pytest.mark.any_allocator
def test_a_plain_graph_pool_goes_back_to_a_checkpoint(torch, block, plain_graph_pools):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensors = [block(0.5, 1), block(3, 2)]
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    addresses, before = {it.data_ptr() for it in tensors}, torch.cuda.memory_allocated()
    del tensors
    storages = [
        torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), 1)
        for address in addresses
    ]
    torch._C._cuda_setCheckpointPoolState(0, state, [], [it._cdata for it in storages])
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), addresses)
    assert torch.cuda.memory_allocated() == before


def test_a_plain_graph_pool_that_ends_during_a_capture_goes_back_later(
    torch, block, plain_graph_pools
):
    source, first, second = block(64, 1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        source.clone()
    # CUDA forbids the end of a graph during a capture, so another reference keeps the pool.
    pool = first.pool()
    torch._C._cuda_beginAllocateToPool(0, pool)
    torch._C._cuda_endAllocateToPool(0, pool)
    del first
    with torch.cuda.graph(second):
        source.fill_(2)
        before = torch.cuda.memory_reserved()
        torch._C._cuda_releasePool(0, pool)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 62 * MIB


def test_a_graph_pool_is_plain_only_by_the_setting_and_outside_a_tag(
    torch, block, plain_graph_pools
):
    def captured():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, block(8, 1)

    with pageloom.tag("graphs of pages", graphs=True):
        _graph, tagged = captured()
    with pageloom.tag("plain graphs"):
        _other, plain = captured()
        _weight = block(2)
    pageloom.sleep("plain graphs")
    pageloom.torch.install(plain_graph_pools=False)
    statuses = [ipc_handle_status(each) for each in (plain, tagged, captured()[1])]
    assert statuses[0] == 0 and 0 not in statuses[1:]
    assert pageloom.tag_bytes("graphs of pages") >= 8 * MIB
    with pytest.raises(pageloom.InvalidArgumentError, match="True or False, not 'no'"):
        pageloom.torch.install(plain_graph_pools="no")


@pytest.mark.parametrize("has_an_allocator", [False, True])
@pytest.mark.parametrize("has_a_graph", [False, True])
def test_a_pool_that_no_graph_uses_gives_up_its_idle_memory(
    torch, block, allow, own, values, has_an_allocator, has_a_graph
):
    pool = torch.cuda.MemPool(own.for_pytorch) if has_an_allocator else torch.cuda.MemPool()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id) if has_a_graph else torch.cuda.use_mem_pool(pool):
        kept = block(20, 5)
        block(100, 1)
    allow(30 * MIB)
    if has_a_graph:
        with pytest.raises(torch.OutOfMemoryError):
            block(100)
        graph.replay()
    else:
        assert values(block(100, 2)) == {2}
    assert values(kept) == {5}

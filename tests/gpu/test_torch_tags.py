"""Tags that cover all of a model: a loader's threads, autograd's, and graphs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pageloom
import pytest

MIB = 1 << 20


def freed_by_a_sleep(torch, name):
    before = torch.cuda.memory_reserved()
    pageloom.sleep(name)
    return before - torch.cuda.memory_reserved()


def test_a_tag_covers_a_loaders_threads(torch, block, values):
    with ThreadPoolExecutor(4) as loader:
        with pageloom.tag("one thread"):
            missed = loader.submit(block, 16).result()
        with pageloom.tag("loaded", all_threads=True):
            weights = list(loader.map(lambda number: block(16, number), range(8)))
        later = loader.submit(block, 16, 9).result()
    with pytest.warns(RuntimeWarning, match="frees nothing.*all_threads=True"):
        assert freed_by_a_sleep(torch, "one thread") == 0
    assert 128 * MIB <= freed_by_a_sleep(torch, "loaded") < 144 * MIB
    assert values(later) == {9} and values(missed.fill_(1)) == {1}
    pageloom.wake("loaded")
    assert list(map(values, weights)) == [{number} for number in range(8)]


def test_a_tag_covers_autograds_thread(torch, values):
    class Fill(torch.autograd.Function):
        forward = staticmethod(lambda context, weight: weight.clone())
        backward = staticmethod(lambda context, gradient: torch.full_like(gradient, 3))

    weight = torch.ones(8 * MIB, device="cuda", requires_grad=True)
    output, gradient = Fill.apply(weight), torch.ones_like(weight)
    with pageloom.tag("gradients", all_threads=True):
        output.backward(gradient)
    assert freed_by_a_sleep(torch, "gradients") >= 32 * MIB
    pageloom.wake("gradients")
    assert values(weight.grad) == {3}


def test_a_graphs_pool_sleeps(torch, block, values):
    source, graph = block(32, 1), torch.cuda.CUDAGraph()
    # The first capture allocates the state of the random numbers.
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        source.fill_(1)
    with pageloom.tag("graph", graphs=True), torch.cuda.graph(graph):
        output = source.clone().clone()
    assert freed_by_a_sleep(torch, "graph") >= 64 * MIB
    other = block(64, 5)
    pageloom.wake("graph")
    source.fill_(2)
    graph.replay()
    assert (values(output), values(other)) == ({2}, {5})


def test_no_tensor_borrows_from_a_pool_that_sleeps(torch, block, allow, capfd):
    with pageloom.tag("lender", graphs=True):
        pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        block(200)
    allow(50 * MIB)
    outside = block(100, 7)
    assert pageloom.tag_bytes("lender") == 0 and outside[-1].item() == 7
    assert "use_on_oom has no effect" in capfd.readouterr().err


@pytest.mark.real_gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_products_work_while_the_tag_of_the_first_one_sleeps(python, graphs):
    python(
        f"""
        import pageloom, torch
        pageloom.torch.install()
        x = torch.ones(512, 4096, device="cuda", dtype=torch.half)

        def products():
            linear = torch.nn.functional.linear(x, x, x[:, 0].contiguous())
            return (x @ x.T).float().mean().item(), linear.float().mean().item()

        with pageloom.tag("first", graphs={graphs}):
            pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(pool) if {graphs} else torch.no_grad():
                right, kept = products(), torch.ones(1, device="cuda")
        assert pageloom.tag_bytes("first") < 32 << 20
        pageloom.sleep("first", save=False)
        assert products() == right
        """
    )


def test_a_cublas_workspace_is_in_no_tag(torch, since):
    since("2.16")
    make = ctypes.CDLL("libtorch_cuda.so")._ZN2at4cuda25allocateCUDABlasWorkspaceEm
    # A c10::DataPtr, which starts with its address.
    made = (ctypes.c_uint64 * 8)()
    with pageloom.tag("first product"):
        make(made, ctypes.c_size_t(MIB))
    assert pageloom.owner_of(made[0]).size == MIB and pageloom.tag_bytes("first product") == 0
    torch.cuda.caching_allocator_delete(made[0])


def test_a_graph_replays_while_the_tag_of_the_first_graph_sleeps(python):
    python(
        """
        import pageloom, torch
        pageloom.torch.install()
        result = torch.zeros(4, device="cuda")
        first = torch.cuda.CUDAGraph()
        with pageloom.tag("first graph", graphs=True), torch.cuda.graph(first):
            result.fill_(1)
        pageloom.sleep("first graph")
        with torch.cuda.graph(second := torch.cuda.CUDAGraph()):
            result.fill_(2)
        second.replay()
        assert result[0].item() == 2
        """
    )


def test_emptying_the_host_cache_frees_the_saved_copy_of_a_tag_that_is_awake(python, launcher):
    source = """
        import pageloom, torch

        def anonymous_mib():
            lines = open("/proc/self/smaps").read().splitlines()
            sizes = [int(line.split()[1]) for line in lines if line.startswith("Anonymous:")]
            return sum(sizes) >> 10

        with pageloom.tag("weights"):
            weights = torch.empty(200 << 20, dtype=torch.uint8, device="cuda").fill_(3)
        pageloom.sleep("weights")
        torch._C._host_emptyCache()
        pageloom.wake("weights")
        before = anonymous_mib()
        torch._C._host_emptyCache()
        print(before - anonymous_mib(), weights[-1].item())
    """
    freed, byte = map(int, python(source, *launcher).stdout.split())
    assert freed >= 190 and byte == 3

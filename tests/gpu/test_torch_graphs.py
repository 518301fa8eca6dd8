import gc
import importlib
import random

import pageloom
import pytest

MIB = 1 << 20


def capture(torch, work, **options):
    graph = torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def test_a_graph_is_untouched_by_moving_pages(torch, block, values):
    source = block(32, 0)
    graph, result = capture(torch, lambda: source.clone().clone().clone())
    dice, others, moves = random.Random(0), {}, pageloom.Allocator().stats().moved_page_count
    for turn in range(200):
        others[dice.randrange(24)] = block(dice.uniform(1, 10 + turn / 4), 7)
    assert pageloom.Allocator().stats().moved_page_count > moves

    held = torch.cuda.memory_reserved()
    for value in range(20):
        source.fill_(value)
        graph.replay()
    assert (values(result), torch.cuda.memory_reserved()) == ({19}, held)
    assert all(values(each) == {7} for each in others.values())


@pytest.mark.any_allocator
def test_graphs_share_a_pool_which_goes_with_the_last(torch, block, values):
    # PyTorch allocates its generator's state at the first capture.
    capture(torch, lambda: block(1, 0))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    first, one = capture(torch, lambda: block(128, 2)[-1024:].clone())
    second, two = capture(torch, lambda: block(128, 3)[-1024:].clone(), pool=first.pool())
    torch.cuda.empty_cache()
    assert 128 * MIB <= torch.cuda.memory_reserved() - before < 200 * MIB
    first.replay()
    del first
    second.replay()
    assert (values(one), values(two)) == ({2}, {3})
    del second, one, two
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_graphs_of_growing_size_share_their_scratch_pages(torch, block, values):
    source, pool, graphs = block(160, 0), torch.cuda.graph_pool_handle(), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for mib in range(16, 161, 16):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            graphs.append((graph, source[: mib * MIB].clone()[-MIB:].clone()))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 240 * MIB

    other = block(160, 255)
    for byte, (graph, result) in enumerate(graphs, 1):
        source.fill_(byte)
        graph.replay()
        assert values(result) == {byte}
    assert values(other) == {255}


@pytest.mark.any_allocator
def test_a_capture_can_end_after_it_has_met_the_cap(torch, block, allow, values):
    result, graph = block(1, 0), torch.cuda.CUDAGraph()
    allow(64 * MIB)
    with torch.cuda.graph(graph):
        result.fill_(1)
        with pytest.raises(torch.OutOfMemoryError):
            block(128)
    assert values(result) == {0}
    graph.replay()
    assert values(result) == {1}


@pytest.mark.any_allocator
def test_a_capture_spans_streams(torch, block, values):
    source, side = block(16, 1), torch.cuda.Stream()

    def work():
        first = source.clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            second = first.clone()
        first.record_stream(side)
        address = first.data_ptr()
        del first
        other = block(16, 100)
        assert other.data_ptr() != address or not torch.cuda.is_current_stream_capturing()
        torch.cuda.current_stream().wait_stream(side)
        return second, other

    graph, results = capture(torch, work)
    source.fill_(2)
    graph.replay()
    assert [values(each) for each in results] == [{2}, {100}]


def test_a_block_that_is_freed_during_a_capture_is_kept_for_the_graph(torch, block, values):
    source, graph = block(16, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone()
        del source
    torch.cuda.empty_cache()
    other = block(16, 2)
    graph.replay()
    assert (values(result), values(other)) == ({1}, {2})


@pytest.mark.any_allocator
def test_a_lazy_clone_is_captured(torch, block, values, since, allocator_name):
    if allocator_name == "native":
        since("2.16")
    source = block(4, 1)

    def work():
        original = source.clone()
        clone = original._lazy_clone()
        clone[:1024].fill_(9)
        return original, clone

    graph, (_, clone) = capture(torch, work)
    source.fill_(2)
    graph.replay()
    assert (values(clone[:1024]), values(clone[1024:])) == ({9}, {2})


@pytest.mark.any_allocator
def test_a_conditional_node_has_its_temporaries_in_the_graphs_pool(torch, block, values, since):
    since("2.12")
    source, result, graph = block(8, 1), block(8, 0), torch.cuda.CUDAGraph()
    condition = torch.ones((), dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph):
        graph.begin_capture_to_if_node(condition)
        result.copy_(source.clone())
        graph.end_capture_to_conditional_node()
        after = result.clone()
    torch.cuda.empty_cache()
    other = block(8, 7)
    for is_true, byte, expected in [(True, 2, 2), (False, 3, 2), (True, 4, 4)]:
        condition.fill_(is_true)
        source.fill_(byte)
        graph.replay()
        assert (values(after), values(other)) == ({expected}, {7})


def test_a_pool_that_gives_memory_back_is_refused_before_the_capture_begins(torch, block, values):
    pool = pageloom.torch.mem_pool(pageloom.WholeResource())
    with torch.cuda.stream(torch.cuda.Stream()):
        with pytest.raises(RuntimeError, match="a graph cannot use this pool"):
            torch.cuda.CUDAGraph().capture_begin(pool=pool.id)
        assert not torch.cuda.is_current_stream_capturing()
        assert values(block(1, 3)) == {3}
    # PyTorch 2.11 has marked its generator as capturing by now, until another capture ends.
    graph, result = capture(torch, lambda: block(1, 4))
    graph.replay()
    assert values(result) == {4}


@pytest.mark.real_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_matches_eager(torch, mode, monkeypatch):
    def loss_of(weights, inputs):
        hidden = (inputs @ weights).tanh()
        torch._dynamo.graph_break()
        # Each branch is a child of the first graph, which restores a checkpoint of the pool.
        return hidden.sin().mean() if inputs[0, 0].item() > 0 else hidden.square().mean()

    # Inductor needs a compiler for itself, and has read CXX by now.
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(importlib.import_module("torch._inductor.config").cpp, "cxx", (None, "g++"))
    torch._dynamo.reset()
    compiled = torch.compile(loss_of, mode=mode)
    weights = torch.randn(256, 256, device="cuda", dtype=torch.double, requires_grad=True)
    for step in range(12):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = torch.rand(64, 256, device="cuda", dtype=torch.double) * (1 if step % 3 else -1)
        gradients = [torch.autograd.grad(f(weights, inputs), weights) for f in [compiled, loss_of]]
        torch.testing.assert_close(*gradients)
        del gradients
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    assert (manager is not None and len(manager.roots) > 0) == (mode == "reduce-overhead")
    torch._dynamo.reset()


def test_a_failed_capture_holds_nothing_up(python):
    source = """
        import pageloom; pageloom.torch.install()
        import torch
        with pageloom.tag("weights"):
            ones = torch.ones(8, device="cuda")
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                ones[0].item()
        except RuntimeError:
            print(torch.empty(8, device="cuda").shape[0])
        pageloom.sleep("weights")
        pageloom.wake("weights")
        print(sum(ones.tolist()))
    """
    assert python(source).stdout.split() == ["8", "8.0"]


def test_a_buffer_that_is_dropped_during_a_capture_is_freed_after_it(torch, block, values):
    with torch.cuda.stream(torch.cuda.Stream()):
        foreign = torch.from_dlpack(pageloom.Allocator().allocate(MIB))
    address, result, graph = foreign.data_ptr(), block(1, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result.fill_(1)
        del foreign
    graph.replay()
    pageloom.Allocator().trim()
    assert values(result) == {1} and pageloom.owner_of(address) is None


@pytest.mark.any_allocator
@pytest.mark.parametrize("joins", [True, False])
def test_a_recorded_block_is_reused_in_a_capture_once_its_streams_have_joined(
    python, launcher, joins
):
    source = f"""
        import torch

        side, graph, places = torch.cuda.Stream(), torch.cuda.CUDAGraph(), set()
        results = torch.zeros(8, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph):
            for layer in range(8):
                scratch = torch.empty(4 << 20, dtype=torch.uint8, device="cuda").fill_(layer)
                places.add(scratch.data_ptr())
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    results[layer : layer + 1].copy_(scratch[:1])
                scratch.record_stream(side)
                del scratch
                if {joins} or layer == 7:
                    torch.cuda.current_stream().wait_stream(side)
        graph.replay()
        assert results.tolist() == list(range(8))
        print(len(places))
    """
    done = python(source, *launcher, PYTORCH_ALLOC_CONF="graph_capture_record_stream_reuse:True")
    assert int(done.stdout) <= 2 if joins else int(done.stdout) == 8
    assert "no effect" not in done.stderr

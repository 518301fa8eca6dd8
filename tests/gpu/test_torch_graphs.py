import gc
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


def test_a_graph_is_untouched_by_moving_pages(torch, block):
    source = torch.ones(8 * MIB, device="cuda")
    graph, result = capture(torch, lambda: ((source * 2).repeat(3) + 1).amax())
    dice, others, moves = random.Random(0), {}, pageloom.Allocator().stats().moved_page_count
    for turn in range(1000):
        others[dice.randrange(24)] = block(dice.uniform(1, 20 + turn / 10), 7)
    assert pageloom.Allocator().stats().moved_page_count > moves

    held = torch.cuda.memory_reserved()
    for value in range(100):
        source.fill_(value)
        graph.replay()
    assert (result.item(), torch.cuda.memory_reserved()) == (199, held)
    assert all(each.eq(7).all() for each in others.values())


def test_graphs_share_a_pool_which_goes_with_the_last(torch):
    source = torch.ones(32 * MIB, device="cuda")
    source.sum()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    first, one = capture(torch, lambda: (source + 1).amax())
    second, two = capture(torch, lambda: (source + 2).amax(), pool=first.pool())
    torch.cuda.empty_cache()
    assert 128 * MIB <= torch.cuda.memory_reserved() - before < 200 * MIB
    first.replay()
    del first
    second.replay()
    assert (one.item(), two.item()) == (2, 3)
    del second, one, two
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_a_capture_can_end_after_it_has_met_the_cap(torch, block, allow):
    counter, graph = block(1, 0), torch.cuda.CUDAGraph()
    allow(64 * MIB)
    with torch.cuda.graph(graph):
        counter += 1
        with pytest.raises(torch.OutOfMemoryError):
            block(128)
    graph.replay()
    assert counter.eq(1).all()


def test_a_capture_spans_streams(torch):
    source, side = torch.ones(4 * MIB, device="cuda"), torch.cuda.Stream()

    def work():
        doubled = source * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tripled = doubled * 3
        doubled.record_stream(side)
        del doubled
        other = source * 100
        torch.cuda.current_stream().wait_stream(side)
        return tripled + other

    graph, result = capture(torch, work)
    source.fill_(2)
    graph.replay()
    assert result.eq(212).all()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_matches_eager(torch, mode):
    def loss_of(weights, inputs):
        hidden = (inputs @ weights).tanh()
        torch._dynamo.graph_break()
        # Each branch is a child of the first graph, which restores a checkpoint of the pool.
        return hidden.sin().mean() if inputs[0, 0].item() > 0 else hidden.square().mean()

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
                ones.sum().item()
        except RuntimeError:
            print(torch.empty(8, device="cuda").shape[0])
        pageloom.sleep("weights")
        pageloom.wake("weights")
        print(sum(ones.tolist()))
    """
    assert python(source).stdout.split() == ["8", "8.0"]


def test_a_buffer_that_is_dropped_during_a_capture_is_freed_after_it(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        foreign = torch.from_dlpack(pageloom.Allocator().allocate(MIB))
    address, counter, graph = (
        foreign.data_ptr(),
        torch.zeros(1, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        counter += 1
        del foreign
    graph.replay()
    pageloom.Allocator().trim()
    assert counter == 1 and pageloom.owner_of(address) is None

"""Tensors on host pages: those that spill, and those of a host tag."""

import pageloom
import pytest

MIB = 1 << 20
START = """
    import pageloom, torch
    pageloom.torch.install(cap="256MiB", spill="512MiB", spill_ahead="64MiB")

    def block(mib, byte=0):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda").fill_(byte)

    def values(tensor):
        return {each.item() for each in tensor.cpu().aminmax()}

    def figures(module=torch.cuda):
        stats = module.memory_stats()
        spilled = [stats[f"spilled_bytes.all.{name}"] >> 20 for name in ("current", "peak")]
        return *spilled, stats["num_spills"]

    def runs_out(action):
        try:
            action()
        except torch.OutOfMemoryError as error:
            return str(error)
"""


def test_a_tensor_spills_is_reported_and_comes_home(python):
    said = python(
        START
        + """
    batch, cache = block(208, 1), block(100, 2)
    assert figures() == figures(torch.accelerator) == (52, 52, 1)
    assert (values(batch), values(cache), cache[-1].item()) == ({1}, {2}, 2)
    assert values(batch[: 100 << 20].copy_(cache)) == {2}
    assert torch.cuda.memory_reserved() == 256 << 20 and torch.cuda.memory_stats()["num_ooms"] == 0
    error = runs_out(lambda: block(500))
    assert "under spill=512 MiB" in error and "a larger spill" in error
    del batch
    for _ in range(40):
        block(100)
    address = cache.data_ptr()
    assert pageloom.bring_home() == 0 and figures() == (0, 52, 1)
    assert (cache.data_ptr(), values(cache)) == (address, {2})
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert figures() == (0, 0, 0)
    """
    ).stderr
    assert said.count("does not fit") == said.count("52 MiB of them") == 1


def test_a_finder_and_a_pool_never_spill_and_a_pool_that_lends_comes_first(python):
    python(
        START
        + """
    from concurrent.futures import ThreadPoolExecutor

    with pageloom.no_spill(), ThreadPoolExecutor() as other_thread:
        assert runs_out(lambda: other_thread.submit(block, 300).result())
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        assert runs_out(lambda: block(300))
    lender = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(lender):
        block(200)
    borrowed = block(150)
    assert figures() == (0, 0, 0)
    """
    )


def test_a_process_exits_while_pages_are_being_made_ahead(python):
    python(START.replace("64MiB", "512MiB") + "    block(1)")


def test_a_host_tag_stays_usable_and_moves(torch, block, values):
    before = torch.cuda.memory_reserved()
    with pageloom.tag("cold", on_host=True):
        state = [block(64, 1), block(0.25, 2)]
    assert torch.cuda.memory_reserved() == before
    assert values(state[0].clone()) == {1}
    for place, on_host in [("device", 0), ("host", 64.25 * MIB)]:
        pageloom.move_tag("cold", place)
        assert pageloom.Allocator().stats().live_host_bytes == on_host
        assert list(map(values, state)) == [{1}, {2}]
    with pytest.raises(pageloom.InvalidArgumentError, match="'device' or 'host'"):
        pageloom.move_tag("cold", "cpu")


@pytest.mark.real_gpu
def test_fused_adamw_gives_the_same_bytes_with_its_state_on_the_host(torch):
    def train(name):
        torch.manual_seed(0)
        model = torch.nn.Linear(2048, 2048, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(torch.randn(64, 2048, device="cuda")).square().mean().backward()
            with pageloom.tag(name, on_host=name is not None):
                optimizer.step()
        return model.weight.cpu(), pageloom.Allocator().stats().live_host_bytes

    (usual, before), (weight, on_host) = train(None), train("moments")
    assert torch.equal(usual, weight) and on_host - before >= 32 * MIB

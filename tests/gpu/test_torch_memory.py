"""PyTorch's figures, limits and streams."""

import pickle
import sys

import pageloom
import pytest

MIB = 1 << 20


def test_the_figures_are_true(torch, block):
    cuda, allocator = torch.cuda, pageloom.Allocator()
    assert cuda.get_allocator_backend() == "pageloom"
    cuda.reset_peak_memory_stats()
    allocated, reserved = cuda.memory_allocated(), cuda.memory_reserved()
    count = cuda.memory_stats()["allocation.all.current"]

    large, small = block(300), torch.empty(1, device="cuda")
    assert pageloom.owner_of(large.data_ptr()).size == 300 * MIB
    assert cuda.memory_allocated() == allocated + 300 * MIB + 512
    assert cuda.memory_stats()["allocation.all.current"] == count + 2
    assert cuda.memory_reserved() == allocator.stats().held_bytes >= cuda.memory_allocated()
    assert torch.accelerator.memory_allocated() == cuda.memory_allocated()
    assert "Allocated memory" in cuda.memory_summary()

    del large, small
    assert cuda.max_memory_allocated() == allocated + 300 * MIB + 512
    cuda.empty_cache()
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (allocated, reserved)
    assert cuda.max_memory_reserved() >= 300 * MIB
    cuda.reset_peak_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == (allocated, reserved)


def test_a_job_goes_on_with_a_smaller_batch(torch, allow):
    model, failures = torch.nn.Linear(4096, 4096).cuda(), torch.cuda.memory_stats()["num_ooms"]
    model(torch.ones(8, 4096, device="cuda")).sum().backward()
    allow(512 * MIB)
    batch = 1 << 17
    while True:
        try:
            model.zero_grad()
            model(torch.ones(batch, 4096, device="cuda")).sum().backward()
            break
        except torch.OutOfMemoryError as error:
            assert "CUDA out of memory" in str(error) and "is live" in str(error)
            batch //= 2
    assert 1 << 12 <= batch <= 1 << 14 and model.bias.grad.eq(batch).all()
    assert torch.cuda.memory_stats()["num_ooms"] >= failures + 3
    assert torch.cuda.get_per_process_memory_fraction() < 0.5


def test_scattered_gaps_serve_one_tensor(torch, block, allow):
    allow(1040 * MIB)
    kept = [block(64, number) for number in range(16)][::2]
    large = block(480, 99)
    assert [each.min().item() for each in [*kept, large]] == [*range(0, 16, 2), 99]
    assert [each.max().item() for each in [*kept, large]] == [*range(0, 16, 2), 99]


@pytest.mark.parametrize("is_capped", [False, True])
def test_record_stream_keeps_a_slow_copy_intact(torch, block, stall, allow, is_capped):
    source, copy, side = block(256, 1), block(256, 0), torch.cuda.Stream()
    if is_capped:
        allow(0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
        copy.copy_(source)
    source.record_stream(side)
    del source
    block(256, 2)
    torch.cuda.synchronize()
    assert copy.max().item() == copy.min().item() == 1


def test_streams_hand_pages_round_at_the_cap_with_no_wait_on_the_host(torch, block, allow):
    streams, extremes = [torch.cuda.Stream() for _ in range(2)], []
    for stream in streams:
        with torch.cuda.stream(stream):
            extremes.append(torch.aminmax(block(200, 0)))
    torch.cuda.empty_cache()
    allow(300 * MIB)
    waits = pageloom.Allocator().stats().host_wait_count
    for step in range(1, 51):
        with torch.cuda.stream(streams[step % 2]):
            tensor = block(200 + step, step)
            torch.cuda._sleep(2_000_000)
            extremes.append(torch.aminmax(tensor))
            del tensor
    assert pageloom.Allocator().stats().host_wait_count == waits
    torch.cuda.synchronize()
    assert [(low.item(), high.item()) for low, high in extremes[2:]] == [
        (n, n) for n in range(1, 51)
    ]


def test_cudnn_benchmarks_under_a_cap(torch, allow):
    layer, images = torch.nn.Conv2d(32, 64, 3).double(), torch.randn(8, 32, 56, 56).double()
    expected = layer(images)
    allow(256 * MIB)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        torch.testing.assert_close(layer.cuda()(images.cuda()).cpu(), expected)


def test_data_loader_workers_leave_the_parents_tensors_alone(torch, block):
    kept, rows = block(8, 5), torch.arange(4096.0).reshape(256, 16)
    loader = torch.utils.data.DataLoader(
        rows, batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for _ in range(2):
        assert sum(batch.cuda(non_blocking=True).double().sum() for batch in loader) == 8386560
    assert kept.eq(5).all()


def test_a_snapshot_opens_in_pytorchs_viewer_and_in_a_report(torch, block, run, tmp_path):
    from torch.cuda import _memory_viz

    earlier, file = block(3), tmp_path / "job.pickle"
    torch.cuda.memory._record_memory_history()
    kept = block(40)
    block(20)
    del earlier
    torch.cuda.memory._dump_snapshot(str(file))
    torch.cuda.memory._record_memory_history(None)

    snapshot = pickle.loads(file.read_bytes())
    allocations = [each for each in snapshot["device_traces"][0] if each["action"] == "alloc"]
    assert [each["size"] for each in allocations] == [40 * MIB, 20 * MIB]
    blocks = [each for segment in snapshot["segments"] for each in segment["blocks"]]
    (found,) = [each for each in blocks if each["address"] == kept.data_ptr()]
    assert __file__ in [frame["filename"] for frame in found["frames"]]
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "<html" in _memory_viz.trace_plot(snapshot)
    run(sys.executable, "-m", "pageloom", "report", file, "-o", tmp_path / "report.html")
    assert "test_torch_memory" in (tmp_path / "report.html").read_text()

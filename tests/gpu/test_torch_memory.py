"""PyTorch's figures, limits and streams."""

import ctypes
import pickle
import sys

import pageloom
import pytest

MIB = 1 << 20


@pytest.mark.any_allocator
@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_the_figures_are_true(torch, block, allocator_name, module):
    gpu = getattr(torch, module)
    assert torch.cuda.get_allocator_backend() == allocator_name
    gpu.reset_peak_memory_stats()
    allocated, reserved = gpu.memory_allocated(), gpu.memory_reserved()
    count = gpu.memory_stats()["allocation.all.current"]

    large, small = block(300), torch.empty(1, device="cuda")
    assert gpu.memory_reserved() >= gpu.memory_allocated() == allocated + 300 * MIB + 512
    assert gpu.memory_stats()["allocation.all.current"] == count + 2
    assert "Allocated memory" in torch.cuda.memory_summary()

    del large, small
    assert gpu.max_memory_allocated() == allocated + 300 * MIB + 512
    gpu.empty_cache()
    assert (gpu.memory_allocated(), gpu.memory_reserved()) == (allocated, reserved)
    assert gpu.max_memory_reserved() >= 300 * MIB
    gpu.reset_peak_memory_stats()
    assert (gpu.max_memory_allocated(), gpu.max_memory_reserved()) == (allocated, reserved)


def test_tensors_are_pageloom_blocks(torch, block):
    large = block(300)
    assert pageloom.owner_of(large.data_ptr()).size == 300 * MIB
    assert torch.cuda.memory_reserved() == pageloom.Allocator().stats().held_bytes


@pytest.mark.any_allocator
def test_out_of_memory_is_counted_and_changes_nothing(torch, block, allow, values):
    kept, failures = block(20, 1), torch.cuda.memory_stats()["num_ooms"]
    allocated = torch.cuda.memory_allocated()
    allow(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        block(128)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 1
    assert torch.cuda.memory_allocated() == allocated
    assert (values(block(32, 2)), values(kept)) == ({2}, {1})


@pytest.mark.any_allocator
def test_a_request_of_exabytes_is_named_so(torch):
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate more than 1EB memory"):
        torch.empty(1 << 62, dtype=torch.int8, device="cuda")


@pytest.mark.any_allocator
def test_the_end_of_a_pool_leaves_the_cache_alone(torch, block):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(20)
    block(200)
    del pool
    assert torch.cuda.memory_reserved() >= 200 * MIB


@pytest.mark.any_allocator
def test_a_pool_for_each_step_holds_no_more_than_a_few(torch, block, values):
    before = torch.cuda.memory_reserved()
    for step in range(12):
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            assert values(block(32, step)) == {step}
        del pool
    assert torch.cuda.memory_reserved() - before <= 3 * 32 * MIB


@pytest.mark.any_allocator
def test_a_lazy_clone_is_copied_in_the_order_of_the_current_stream(
    torch, block, stall, values, since, allocator_name
):
    if allocator_name == "native":
        since("2.16")
    with torch.cuda.stream(torch.cuda.Stream()):
        source = block(8, 1)
        torch.cuda.synchronize()
        stall()
        clone = source.fill_(2)._lazy_clone()
        clone[:1024].fill_(3)
        torch.cuda.default_stream().synchronize()
        assert (values(clone[:1024]), values(clone[1024:]), values(source)) == ({3}, {2}, {2})


@pytest.mark.real_gpu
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


def test_scattered_gaps_serve_one_tensor(torch, block, allow, values):
    allow(1040 * MIB)
    kept = [block(64, number) for number in range(16)][::2]
    large = block(480, 99)
    assert [values(each) for each in [*kept, large]] == [{n} for n in [*range(0, 16, 2), 99]]


@pytest.mark.any_allocator
@pytest.mark.parametrize("is_capped", [False, True])
def test_record_stream_keeps_a_slow_copy_intact(torch, block, stall, allow, values, is_capped):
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
    torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert values(copy) == {1}


@pytest.mark.real_gpu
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


@pytest.mark.real_gpu
def test_cudnn_benchmarks_under_a_cap(torch, allow):
    layer, images = torch.nn.Conv2d(32, 64, 3).double(), torch.randn(8, 32, 56, 56).double()
    expected = layer(images)
    allow(256 * MIB)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        torch.testing.assert_close(layer.cuda()(images.cuda()).cpu(), expected)


@pytest.mark.any_allocator
def test_data_loader_workers_leave_the_parents_tensors_alone(torch, block, values):
    kept, rows = block(8, 5), torch.arange(4096.0).reshape(256, 16)
    loader = torch.utils.data.DataLoader(
        rows, batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for _ in range(2):
        assert sum(batch.cuda(non_blocking=True).cpu().sum() for batch in loader) == 8386560
    assert values(kept) == {5}


@pytest.mark.any_allocator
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


@pytest.fixture
def history(torch):
    """Records, and gives the action and the metadata of each entry for an address."""

    def history(address):
        entries = torch.cuda.memory._snapshot()["device_traces"][0]
        own = [each for each in entries if each.get("addr") == address]
        return [(it["action"], it["user_metadata"]) for it in own if "segment" not in it["action"]]

    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    yield history
    torch.cuda.memory._set_memory_metadata("")
    torch.cuda.memory._record_memory_history(None)


@pytest.mark.any_allocator
def test_entries_carry_the_users_metadata(torch, block, history):
    torch.cuda.memory._set_memory_metadata("forward")
    tensor = block(3)
    torch.cuda.memory._set_memory_metadata("backward")
    assert torch.cuda.memory._get_memory_metadata() == "backward"
    address = tensor.data_ptr()
    del tensor
    assert history(address)[:2] == [("alloc", "forward"), ("free_requested", "backward")]


@pytest.mark.any_allocator
def test_a_tensor_tells_where_it_was_allocated(torch, block, history, since):
    since("2.12")
    tensor = block(3)
    frames = torch.cuda.memory._allocation_traceback(tensor.data_ptr())
    assert __file__ in [frame["filename"] for frame in frames]
    assert torch.cuda.memory._allocation_traceback(512) is None


@pytest.mark.any_allocator
def test_an_annotation_is_recorded_and_the_command_knows_it(
    torch, block, history, since, run, tmp_path
):
    since("2.14")
    tensor, file = block(3), tmp_path / "job.pickle"
    torch.cuda.memory._annotate_tensor(tensor[5:], "saved")
    assert history(tensor.data_ptr()) == [("alloc", ""), ("annotate", "saved")]
    torch.cuda.memory._dump_snapshot(str(file))
    done = run(sys.executable, "-m", "pageloom", "report", file, "-o", tmp_path / "report.html")
    assert "unknown" not in done.stderr


@pytest.mark.any_allocator
def test_a_tensor_may_outlive_an_external_stream(torch, block, values):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    block(1)
    held = torch.cuda.memory_reserved()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    stream = torch.cuda.ExternalStream(handle.value)
    with torch.cuda.stream(stream):
        kept, freed = block(20, 1), block(20, 2)
    stream.synchronize()
    assert driver.cuStreamDestroy_v2(handle) == 0

    del freed
    torch.cuda.empty_cache()
    assert (values(block(40, 3)), values(kept)) == ({3}, {1})
    del kept
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= held


def test_the_out_of_memory_error_of_a_job_that_leaks_says_so(python, launcher):
    source = """
        import torch
        torch.cuda.set_per_process_memory_fraction((256 << 20) / torch.cuda.mem_get_info()[1])
        losses = []
        while True:
            torch.empty(16 << 20, device="cuda")
            losses.append(torch.empty(1 << 18, device="cuda"))
    """
    error = python(source, *launcher, status=1).stderr
    assert "OutOfMemoryError" in error and "Live bytes grow from step to step" in error

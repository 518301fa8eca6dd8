"""The user's settings and tools, which must work as they do under PyTorch's own allocator."""

import pytest

MIB = 1 << 20


@pytest.mark.any_allocator
@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_fraction_in_pytorchs_variable_holds(python, launcher, variable):
    source = """
        import pytest, torch

        total = torch.cuda.mem_get_info()[1]
        torch.empty(total // 200, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(total // 50, dtype=torch.uint8, device="cuda")
    """
    said = python(source, *launcher, **{variable: "per_process_memory_fraction:0.01"}).stderr
    assert "pageloom" not in said


def test_a_lower_cap_holds_too_and_each_key_without_effect_is_named_once(python, launcher):
    source = """
        import torch

        total = torch.cuda.mem_get_info()[1]
        assert torch.cuda.get_per_process_memory_fraction() * total < 65 << 20
        for settings in ["expandable_segments:False", "garbage_collection_threshold:0.5"]:
            torch._C._accelerator_setAllocatorSettings(settings)
    """
    settings = (
        "roundup_power2_divisions:[256:1,>:4],expandable_segments:True,"
        "pinned_num_register_threads:2,per_process_memory_fraction:0.5"
    )
    said = python(source, *launcher, PYTORCH_ALLOC_CONF=settings, PAGELOOM_CONF="cap=64MiB").stderr
    named = [line.split()[4] for line in said.splitlines() if line.startswith("pageloom:")]
    assert named == [
        "roundup_power2_divisions",
        "expandable_segments",
        "garbage_collection_threshold",
    ]


@pytest.mark.any_allocator
def test_tensors_that_are_made_with_caching_off_are_the_drivers_own(torch, block, values):
    cached = block(1, 3)
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    torch.cuda.caching_allocator_enable(False)
    try:
        uncached = block(40, 7)
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before
        del cached
        with pytest.raises((torch.OutOfMemoryError, torch.AcceleratorError), match="out of memory"):
            block(1 << 24)
    finally:
        torch.cuda.caching_allocator_enable(True)
    uncached.record_stream(torch.cuda.Stream())
    assert values(uncached) == {7}
    del uncached
    assert torch.cuda.memory_allocated() == before[0] - MIB


@pytest.mark.any_allocator
def test_pytorchs_variable_switches_caching_off(python, launcher):
    source = """
        import torch

        tensor = torch.empty(1 << 20, dtype=torch.uint8, device="cuda").fill_(5)
        assert tensor.cpu().max() == 5 and torch.cuda.memory_reserved() == 0
        del tensor
    """
    assert "pageloom" not in python(source, *launcher, PYTORCH_NO_CUDA_MEMORY_CACHING=1).stderr


@pytest.mark.parametrize("module", ["cuda", "accelerator"])
@pytest.mark.parametrize("start", ["", "torch.cuda.init()"])
def test_empty_cache_frees_what_another_library_has_left(python, launcher, module, start):
    source = f"""
        import pageloom, torch

        {start}
        allocator = pageloom.Allocator()
        allocator.allocate(64 << 20)
        torch.{module}.empty_cache()
        assert allocator.stats().held_bytes == 0
    """
    python(source, *launcher)


@pytest.mark.any_allocator
def test_the_statistics_have_both_pools_and_the_retries(torch, block, allow):
    torch.cuda.reset_accumulated_memory_stats()
    before = torch.cuda.memory_stats()
    kept = [block(1), block(1), block(1), block(40)]
    allow(MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(64)
    after = torch.cuda.memory_stats()
    gain = {key: after[key] - before[key] for key in before}
    assert 2 * MIB <= gain["reserved_bytes.small_pool.current"] <= 4 * MIB
    assert 20 * MIB <= gain["reserved_bytes.large_pool.current"] <= 42 * MIB
    assert gain["num_alloc_retries"] >= 1 and gain["num_sync_all_streams"] >= 1
    del kept
    torch.cuda.empty_cache()
    after = torch.cuda.memory_stats()
    assert after["reserved_bytes.large_pool.peak"] >= 40 * MIB
    for name in ["reserved_bytes", "segment"]:
        for figure in ["current", "allocated", "freed"]:
            parts = [after[f"{name}.{pool}_pool.{figure}"] for pool in ["small", "large"]]
            assert min(parts) >= 0 and sum(parts) == after[f"{name}.all.{figure}"]


@pytest.mark.any_allocator
def test_the_statistics_have_each_private_pool(torch, block, since):
    since("2.13")
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = block(40)
    pools = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
    assert pools[pool.id]["all"]["current"] == tensor.nbytes


@pytest.mark.any_allocator
def test_the_history_has_a_segment_around_each_block(torch, block):
    def pages(entry, start="addr", size="size"):
        return set(range(entry[start] // MIB, -(-(entry[start] + entry[size]) // MIB)))

    kept = [block(24) for _ in range(8)][::2]
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    for size in [90, 0.5, 70, 20, 90]:
        block(size)
    with torch.cuda.stream(torch.cuda.Stream()):
        block(60)
    torch.cuda.empty_cache()
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)

    mapped = set().union(*(pages(it, "address", "total_size") for it in snapshot["segments"]))
    for entry in reversed(snapshot["device_traces"][0]):
        if entry["action"] == "alloc":
            assert pages(entry) <= mapped
        elif entry["action"] in ("segment_map", "segment_alloc"):
            assert pages(entry) <= mapped
            mapped -= pages(entry)
        elif entry["action"] in ("segment_unmap", "segment_free"):
            assert not pages(entry) & mapped
            mapped |= pages(entry)
    assert len(mapped) >= 2 * 24 * len(kept)
    names = [frame["name"] for frame in snapshot["device_traces"][0][-2].get("frames", [])]
    assert "empty_cache" in names


@pytest.mark.any_allocator
def test_a_snapshot_has_the_marks_of_record_function(torch, block):
    torch.cuda.memory._record_memory_history(clear_history=True, global_record_annotations=True)
    with torch.profiler.record_function("forward"):
        block(1)
    marks = torch.cuda.memory._snapshot()["external_annotations"]
    torch.cuda.memory._record_memory_history(None)
    assert [(each["name"], each["stage"]) for each in marks] == [
        ("forward", "START"),
        ("forward", "END"),
    ]


def test_a_pools_tensor_is_placed_at_its_old_address_and_the_rest_is_refused(torch, block, since):
    since("2.13")
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        storage = block(8).untyped_storage()
        address = storage.data_ptr()
        storage.resize_(0)
        storage._resize_with_addr_(8 * MIB, address)
        assert storage.data_ptr() == address
        storage.resize_(0)
    with pytest.raises(RuntimeError, match="allocate in a MemPool"):
        storage._resize_with_addr_(8 * MIB, address)
    since("2.16")
    with pytest.raises(RuntimeError, match="choice of addresses to the driver"):
        torch.cuda.memory._restore_expandable_segments(pool.snapshot(), pool.id)


FILL_AND_FREE_HALF = """
    import contextlib, torch

    tensors = []
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            tensors.append(torch.empty(32 << 20, dtype=torch.uint8, device="cuda"))
    assert torch.cuda.mem_get_info()[0] < 64 << 20
    del tensors[::2]
"""


@pytest.mark.alone
def test_a_job_that_has_filled_the_device_leaves_room_once_it_frees(python, launcher):
    source = """
    torch.cuda.synchronize()
    torch.empty(1, device="cuda")
    free, total = torch.cuda.mem_get_info()
    assert free >= 0.95 * min(total // 16, 2 << 30)
    """
    python(FILL_AND_FREE_HALF + source, *launcher)


@pytest.mark.alone
@pytest.mark.real_gpu
def test_cublas_cudnn_and_nccl_start_after_that(python, launcher):
    source = """
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    torch.distributed.all_reduce(tensors[0])
    ones = torch.ones(1, 1, 64, 64, device="cuda")
    assert (ones @ ones).min() == 64 and torch.conv2d(ones, ones).item() == 4096
    torch.distributed.destroy_process_group()
    """
    python(FILL_AND_FREE_HALF + source, *launcher)


@pytest.mark.parametrize(
    ("variable", "settings", "is_late"),
    [
        (
            "PYTORCH_CUDA_ALLOC_CONF",
            "backend:cudaMallocAsync,per_process_memory_fraction:0.5",
            False,
        ),
        ("PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.5, backend : native", False),
        (
            "PYTORCH_CUDA_ALLOC_CONF",
            "per_process_memory_fraction:0.5,backend:cudaMallocAsync",
            True,
        ),
    ],
)
def test_the_key_backend_leaves_the_job_to_pageloom(python, variable, settings, is_late):
    said = python(
        f"""
        import os, torch
        os.environ["{variable}"] = "{settings}"
        assert torch.full([4], 7, device="cuda")[0].item() == 7
        assert torch.cuda.get_allocator_backend() == "pageloom"
        assert abs(torch.cuda.get_per_process_memory_fraction() - 0.5) < 0.01
        assert os.environ["{variable}"] == "{settings}"
        torch._C._accelerator_setAllocatorSettings("backend:native")
        """,
        *["-m", "pageloom", "run"],
        **({} if is_late else {variable: settings}),
    )
    assert said.stderr.count("backend has no effect") == 1


@pytest.mark.parametrize(("given", "right"), [({}, "0"), ({"NCCL_GRAPH_REGISTER": "1"}, "1")])
def test_nccl_registers_no_graphs_pages_unless_the_user_asks(python, monkeypatch, given, right):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER")
    source = "import os, torch; print(os.environ['NCCL_GRAPH_REGISTER'])"
    assert python(source, "-m", "pageloom", "run", **given).stdout.strip() == right


def test_the_garbage_collection_threshold_holds_after_a_burst(python, launcher):
    source = """
        import torch

        def block(mib):
            return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

        burst = [block(200) for _ in range(19)]
        del burst
        for step in range(50):
            block(2 + step)
            torch.cuda.synchronize()
        print(torch.cuda.memory_reserved() >> 20)
    """
    variables = {"PAGELOOM_CONF": "cap=4GiB,soft_headroom=256MiB"}
    assert int(python(source, *launcher, **variables).stdout) >= 3800
    done = python(
        source, *launcher, PYTORCH_ALLOC_CONF="garbage_collection_threshold:0.25", **variables
    )
    assert int(done.stdout) <= 1100 and "no effect" not in done.stderr

"""A program that is right under PyTorch's own allocator is right under Pageloom."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SEEDS = range(int(os.environ.get("PAGELOOM_TEST_PROGRAMS", "40")))


def reads_under(allocator, seeds):
    """By seed. A program that loses the device has the error, and no later one runs."""
    command = [sys.executable, Path(__file__).with_name("programs.py"), allocator, *map(str, seeds)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.fixture(scope="module")
def right_reads():
    """Those of the programs that PyTorch gets right, however late each stream runs."""
    if not hasattr(ctypes.CDLL(None), "stand_in_pause"):
        pytest.skip("this needs the stand-in runtime, whose streams run as late as a test wants")
    reads = reads_under("native", SEEDS)
    assert list(reads) == list(SEEDS)
    right = {
        seed: each
        for seed, each in reads.items()
        if each[0] != "out of memory" and each == [each[0]] * len(each)
    }
    assert len(SEEDS) / 2 < len(right) < len(SEEDS), "some programs must be wrong, and most right"
    return right


def test_seeded_programs_read_what_they_read_under_pytorch(right_reads):
    assert reads_under("pageloom", right_reads) == right_reads


def test_those_programs_go_wrong_without_device_order(right_reads):
    reads = reads_under("stream-order", right_reads)
    assert any(each != right_reads[seed] for seed, each in reads.items())


@pytest.mark.any_allocator
@pytest.mark.parametrize(
    "then", ["third stream", "empty_cache", "small requests", "larger request"]
)
def test_a_freed_tensor_stays_for_another_streams_read(torch, block, values, stall, allow, then):
    main, side, third = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    result = block(400)
    allow(1200 << 20)
    with torch.cuda.stream(side):
        gradient = block(400, 7)
    torch.cuda.synchronize()

    stall()
    result.copy_(gradient)
    del gradient
    others = [block(3)]
    side.synchronize()
    if then == "third stream":
        with torch.cuda.stream(third):
            others.append(block(392, 9))
        third.synchronize()
    elif then == "empty_cache":
        torch.cuda.empty_cache()
    else:
        others += [block(3) for _ in range(16)] if then == "small requests" else [block(432)]
    main.synchronize()
    assert values(result) == {7}


@pytest.mark.any_allocator
def test_a_pools_tensor_stays_for_another_streams_read(torch, block, values, stall, allocator_name):
    import pageloom

    is_ours = allocator_name == "pageloom"
    pool = pageloom.torch.mem_pool(pageloom.WholeResource()) if is_ours else torch.cuda.MemPool()
    result, side, third = block(64), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool), torch.cuda.stream(side):
        gradient = block(64, 7)
    torch.cuda.synchronize()

    stall()
    result.copy_(gradient)
    del gradient
    side.synchronize()
    with torch.cuda.use_mem_pool(pool), torch.cuda.stream(third):
        other = block(64, 9)
    third.synchronize()
    assert (values(result), values(other)) == ({7}, {9})


FSDP = """
import hashlib, os, tempfile

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
import torch
from torch.distributed.fsdp import fully_shard

if os.environ["ALLOCATOR"] != "native":
    import pageloom

    if os.environ["ALLOCATOR"] == "stream-order":
        pageloom._native.require_device_order = lambda: None
    pageloom.torch.install()
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
store = torch.distributed.FileStore(tempfile.mktemp(), 1)
torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))).cuda()
for layer in model:
    fully_shard(layer)
fully_shard(model)
optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.01), torch.cuda.Stream()


def next_batch(step):
    with torch.cuda.stream(loader):
        return torch.full((4096 + 2048 * step, 2048), 0.01 * (step + 1), device="cuda")


batch = next_batch(0)
for step in range(1, 12):
    torch.cuda.current_stream().wait_stream(loader)
    batch.record_stream(torch.cuda.current_stream())
    model(batch).square().mean().backward()
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    optimizer.step()
    optimizer.zero_grad()
    # Each request that misses lets Pageloom look for idle pages again.
    batch = [next_batch(step) for _ in range(3)][-1]
weights = torch.cat([each.full_tensor().flatten() for each in model.parameters()])
assert weights.isfinite().all() or os.environ["ALLOCATOR"] == "stream-order"
print(hashlib.sha256(weights.detach().cpu().numpy()).hexdigest())
torch.distributed.destroy_process_group()
"""


@pytest.mark.real_gpu
def test_fsdp2_with_a_prefetching_stream_gives_pytorchs_weights(python):
    native, ours, without_the_rule = (
        python(FSDP, ALLOCATOR=name).stdout.splitlines()[-1]
        for name in ["native", "pageloom", "stream-order"]
    )
    assert ours == native
    assert without_the_rule != native, "the job no longer shows the fault that it guards against"

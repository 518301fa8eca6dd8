"""What needs a process of its own."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

TRAINING = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Linear(2048, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for rows in [100, 9000, 300, 20000]:
        loss = model(torch.randn(rows, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    print(torch.cuda.get_allocator_backend(), loss.item().hex())
"""


def test_an_unchanged_script_gives_the_same_result_and_a_trace(python, run, tmp_path):
    trace = tmp_path / "job.csv.gz"
    name, loss = python(TRAINING, "-m", "pageloom", "run", PAGELOOM_TRACE=trace).stdout.split()
    assert (name, python(TRAINING).stdout.split()) == ("pageloom", ["native", loss])
    report = json.loads(run(sys.executable, "-m", "pageloom", "replay", trace, "--json").stdout)
    assert report["peak_live_bytes"] > 20000 * 2048 * 4


@pytest.mark.parametrize(
    ("before", "variables", "words"),
    [
        ("torch.ones(1, device='cuda')", {}, "came too late"),
        ("", {"PAGELOOM_BACKEND": "host"}, "needs the cuda backend"),
        ("", {"CXX": "no-such-compiler", "PAGELOOM_CACHE": "/dev/null/cache"}, "Install g++"),
    ],
)
def test_a_failed_install_says_why_and_leaves_pytorch_whole(python, before, variables, words):
    source = f"""
        import pageloom, torch
        {before}
        try:
            pageloom.torch.install()
        except pageloom.Error as error:
            print(error)
        print(torch.ones(3, device="cuda").sum().item(), torch.cuda.get_allocator_backend())
    """
    output = python(source, **variables).stdout
    assert words in output and output.endswith("3.0 native\n")


def test_a_guard_passes_a_sound_job_and_catches_an_overrun(python):
    source = f"""{TRAINING}
    import cupy
    array = cupy.zeros(1024, "uint8")
    poke = cupy.RawKernel('extern "C" __global__ void poke(char *a) {{ a[1024] = 1; }}', "poke")
    poke((1,), (1,), (array,))
    cupy.cuda.Device().synchronize()
    """
    done = python(source, "-m", "pageloom", "run", status=1, PAGELOOM_CONF="guard=true")
    assert done.stdout.startswith("pageloom 0x") and "illegal memory access" in done.stderr


def test_nccl_collectives_on_one_rank(python, tmp_path):
    source = f"""
        import pageloom; pageloom.torch.install()
        import torch, torch.distributed as dist
        store, device = "file://{tmp_path}/store", torch.device("cuda", 0)
        dist.init_process_group("nccl", store, rank=0, world_size=1, device_id=device)
        for size in [10, 30_000_000, 1000]:
            ones, gathered = torch.ones(size, device=device), torch.empty(size, device=device)
            dist.all_reduce(ones, async_op=True).wait()
            dist.all_gather_into_tensor(gathered, ones * 2)
            assert gathered.eq(2).all()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
        model(torch.ones(5, 8, device=device)).sum().backward()

        pool, backend = pageloom.torch.mem_pool(pageloom.WholeResource()), dist.group.WORLD
        backend._get_backend(device).register_mem_pool(pool)
        with torch.cuda.use_mem_pool(pool):
            registered = torch.ones(1 << 20, device=device)
        dist.all_reduce(registered)
        backend._get_backend(device).deregister_mem_pool(pool)
        print(model.module.bias.grad[0].item(), registered.sum().item())
        dist.destroy_process_group()
    """
    assert python(source, NCCL_SOCKET_IFNAME="lo").stdout.split()[-2:] == ["5.0", "1048576.0"]


def test_exits_are_clean_with_a_graph_a_pool_and_pending_work_in_globals(python):
    # The children are forked before CUDA starts, which spares each the imports.
    source = """
        import os, pageloom, torch, cupy
        pageloom.torch.install(), pageloom.cupy.install()
        for _ in range(4):
            if os.fork() == 0:
                break
            print(os.wait()[1], flush=True)
        else:
            raise SystemExit
        tensor, array = torch.ones(1 << 22, device="cuda"), cupy.empty(1 << 20)
        graph, pool, side = torch.cuda.CUDAGraph(), torch.cuda.MemPool(), torch.cuda.Stream()
        with torch.cuda.graph(graph):
            result = tensor * 2
        with torch.cuda.use_mem_pool(pool):
            pooled = tensor + 1
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
        (tensor + 2).record_stream(side)
    """
    done = python(source)
    assert done.stdout.split() == ["0"] * 4 and "pageloom" not in done.stderr.lower()


def test_a_hundred_exits_from_c_are_clean(run, compile_c):
    cases = compile_c("tests/bindings/c/cases.c")
    with ThreadPoolExecutor(4) as threads:
        runs = threads.map(lambda _: run(cases, "exit_with_live_blocks"), range(100))
        assert [each.stderr for each in runs] == [""] * 100

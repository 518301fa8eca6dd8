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


@pytest.mark.real_gpu
def test_an_unchanged_script_gives_the_same_result_and_a_trace(python, run, tmp_path):
    trace = tmp_path / "job.csv.gz"
    name, loss = python(TRAINING, "-m", "pageloom", "run", PAGELOOM_TRACE=trace).stdout.split()
    assert (name, python(TRAINING).stdout.split()) == ("pageloom", ["native", loss])
    report = json.loads(run(sys.executable, "-m", "pageloom", "replay", trace, "--json").stdout)
    assert report["peak_live_bytes"] > 20000 * 2048 * 4


NO_COMPILER = {"CXX": "no-such-compiler", "PAGELOOM_CACHE": "/dev/null/cache"}
# The wheel's adapters are for final releases alone.
AS_NIGHTLY = "torch.__version__ = torch.__version__.replace('+', '.dev1+')"


@pytest.mark.parametrize(
    ("before", "variables", "words"),
    [
        ("torch.ones(1, device='cuda')", {}, "came too late"),
        ("", {"PAGELOOM_BACKEND": "host"}, "needs the cuda backend"),
        (AS_NIGHTLY, NO_COMPILER, "Install g++"),
        ("torch.__version__ = '2.10.0'", {}, "works with PyTorch 2.11 to 2.16"),
        ("torch.__version__ = '2.110.0'", {"CXX": "false"}, "work with PyTorch 2.11 to 2.16"),
    ],
    ids=["late", "host", "nightly", "older", "newer"],
)
def test_a_failed_install_says_why_and_leaves_pytorch_whole(python, before, variables, words):
    source = f"""
        import pageloom, torch
        {before}
        try:
            pageloom.torch.install()
        except pageloom.Error as error:
            print(error)
        print(torch.ones(3, device="cuda").cpu().sum().item(), torch.cuda.get_allocator_backend())
    """
    output = python(source, **variables).stdout
    assert words in output and output.endswith("3.0 native\n")


def test_a_newer_release_gets_an_adapter_that_is_compiled_once(python, tmp_path):
    source = """
        import pageloom, torch
        torch.__version__ = "3.0.0"
        pageloom.torch.install()
        print(torch.ones(2, device="cuda").tolist(), torch.cuda.get_allocator_backend())
    """
    for compiler in ["", "no-such-compiler"]:
        done = python(source, CXX=compiler, PAGELOOM_CACHE=tmp_path / "cache")
        assert done.stdout == "[1.0, 1.0] pageloom\n"


def test_an_adapter_of_the_wheel_that_does_not_load_is_named(python, tmp_path):
    source = f"""
        import pathlib, pageloom, torch
        folder = pageloom._compile.PREBUILT = pathlib.Path("{tmp_path}")
        (folder / f"cuda-{{torch.__version__.rsplit('.', 1)[0]}}.so").touch()
        pageloom.torch.install()
    """
    said = python(source, status=1, **NO_COMPILER).stderr
    assert "the wheel's does not load" in said and "Install g++" in said


@pytest.mark.any_allocator
def test_a_tensor_arrives_from_a_process_without_pageloom(python, allocator_name):
    source = f"""
        import pageloom, torch, torch.multiprocessing as mp

        def receive(queue):
            if "{allocator_name}" == "pageloom":
                pageloom.torch.install()
            tensor = queue.get(timeout=120)
            print(torch.cuda.get_allocator_backend(), tensor.cpu().unique().item(), flush=True)
            tensor.fill_(6)
            torch.cuda.synchronize()

        if __name__ == "__main__":
            context = mp.get_context("spawn")
            queue, tensor = context.Queue(), torch.full([1 << 20], 5, device="cuda")
            receiver = context.Process(target=receive, args=[queue])
            receiver.start()
            queue.put(tensor)
            receiver.join()
            print(receiver.exitcode, tensor.cpu().unique().item())
    """
    assert python(source).stdout.split() == [allocator_name, "5", "0", "6"]


@pytest.mark.usefixtures("cupy")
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


@pytest.mark.real_gpu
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


@pytest.mark.parametrize("frameworks", ["torch", "torch, cupy"])
def test_exits_are_clean_with_a_graph_a_pool_and_pending_work_in_globals(
    python, request, frameworks
):
    if "cupy" in frameworks:
        request.getfixturevalue("cupy")
    # The children are forked before CUDA starts, which spares each the imports.
    source = f"""
        import os, {frameworks}
        for _ in range(4):
            if os.fork() == 0:
                break
            print(os.wait()[1], flush=True)
        else:
            raise SystemExit
        tensor = torch.ones(1 << 22, device="cuda")
        array = cupy.empty(1 << 20) if "cupy" in dir() else None
        graph, pool, side = torch.cuda.CUDAGraph(), torch.cuda.MemPool(), torch.cuda.Stream()
        with torch.cuda.graph(graph):
            result = tensor.clone()
        with torch.cuda.use_mem_pool(pool):
            pooled = tensor.clone()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
        tensor.clone().record_stream(side)
    """
    done = python(source, "-m", "pageloom", "run")
    assert done.stdout.split() == ["0"] * 4 and "pageloom" not in done.stderr.lower()


def test_a_hundred_exits_from_c_are_clean(run, compile_c):
    cases = compile_c("tests/bindings/c/cases.c")
    with ThreadPoolExecutor(4) as threads:
        runs = threads.map(lambda _: run(cases, "exit_with_live_blocks"), range(100))
        assert [each.stderr for each in runs] == [""] * 100

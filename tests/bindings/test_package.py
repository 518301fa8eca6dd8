"""The package, on the host backend."""

import gc
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pageloom
import pytest

MIB = 1 << 20
POOLS = {
    "allocator": pageloom.Allocator,
    "fixed": pageloom.FixedPool,
    "whole": pageloom.WholeResource,
    "plain": pageloom.PlainResource,
    "pinned": lambda: pageloom.PlainResource(kind="host"),
    "pool": lambda: pageloom.PoolResource(pageloom.PlainResource(), 4 * MIB),
}


def live_bytes():
    gc.collect()
    return pageloom.Allocator().stats().live_bytes


def test_it_is_installed_outside_the_checkout_with_its_types_and_sources():
    home = Path(pageloom.__file__).parent
    assert "site-packages" in home.parts and "abi3" in pageloom.library_path().name
    for name in ["py.typed", "_native.pyi", "adapters/cuda.cpp", "include/pageloom.h"]:
        assert (home / name).is_file()


def test_the_command_is_in_the_wheel(run):
    command = Path(sys.executable).with_name("pageloom")
    trace = Path(__file__).parents[2] / "traces/resnet_fixed.csv.gz"
    assert json.loads(run(command, "replay", trace, "--json").stdout)["backend"] == "host"
    assert "no-such-file" in run(command, "replay", "no-such-file", status=2).stderr


@pytest.mark.parametrize("make", POOLS.values(), ids=POOLS)
def test_an_array_keeps_its_block_and_then_frees_it(make):
    before, pool = live_bytes(), make()
    buffer = pool.allocate(3 * MIB)
    address, array = buffer.address, np.from_dlpack(buffer.view(np.float32, (3, 1000)))
    assert (array.ctypes.data, array.shape, array.dtype) == (address, (3, 1000), np.float32)
    array[:] = 1.5
    owner = pageloom.owner_of(address + 17)
    assert (owner.base, owner.size, owner.pool) == (address, 3 * MIB, pool.id)
    assert owner.kind == pool.kind

    del buffer, pool
    assert pageloom.owner_of(address) == owner and array.sum() == 4500
    del array
    assert pageloom.owner_of(address) is None and live_bytes() == before


def test_a_capsule_that_nobody_takes_frees_its_block():
    before = live_bytes()
    capsules = [
        pageloom.Allocator().allocate(MIB).__dlpack__(max_version=v) for v in [None, (1, 0)]
    ]
    assert live_bytes() == before + 2 * MIB
    del capsules
    assert live_bytes() == before


def test_a_pool_has_its_sizes_and_its_upstream():
    upstream = pageloom.WholeResource()
    pool = pageloom.PoolResource(upstream, initial_bytes=4 * MIB, max_bytes=8 * MIB)
    assert (pool.pool_size, pool.upstream) == (4 * MIB, upstream)
    block = pool.allocate(3 * MIB)
    with pytest.raises(pageloom.OutOfMemoryError):
        pool.allocate(6 * MIB)
    assert pool.stats().live_bytes == block.size
    del block
    pool.drain()
    assert pool.pool_size == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pageloom.Allocator().allocate(-1), "size"),
        (lambda: pageloom.Allocator().allocate(1, alignment=3), "alignment"),
        (lambda: pageloom.Allocator().allocate(1, "fast"), "not a stream"),
        (lambda: pageloom.Allocator(9).allocate(1), "device 9"),
        (lambda: pageloom.Allocator().allocate(8).view("int64", [2]), "does not fit"),
        (lambda: pageloom.Allocator().allocate(8).view("text"), "unknown dtype"),
        (lambda: pageloom.PlainResource(kind="disk"), "unknown kind"),
        (lambda: pageloom.configure(colour="red"), "the known keys are cap, .*slack"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, words):
    before = live_bytes()
    with pytest.raises(pageloom.InvalidArgumentError, match=words):
        call()
    assert live_bytes() == before


def test_arguments_override_the_variable(python):
    source = """
        import pageloom
        pageloom.configure(cap="64MiB", slack="2%", waits=False)
        print(pageloom.Allocator().stats().cap_bytes)
    """
    assert int(python(source, PAGELOOM_CONF="cap=1GiB").stdout) == 64 * MIB


@pytest.mark.parametrize("first", ["import pageloom", "ctypes.CDLL(path)"])
def test_c_and_python_share_one_allocator(python, libraries, first):
    source = f"""
        import ctypes
        path = "{libraries}/libpageloom.so"
        {first}
        import pageloom
        c = ctypes.CDLL(path)
        c.pageloom_malloc.restype = ctypes.c_void_p
        address = c.pageloom_malloc(ctypes.c_size_t(1000), 0, None)
        buffer = pageloom.Allocator().allocate(24)
        print(pageloom.Allocator().stats().live_bytes, pageloom.owner_of(address).size)
    """
    assert python(source).stdout.split() == ["1024", "1000"]


def test_a_forked_child_frees_nothing_and_cannot_allocate(python):
    source = """
        import os, sys, numpy, pageloom
        pool = pageloom.FixedPool()
        array = numpy.from_dlpack(pool.allocate(4 << 20))
        array[:] = 7
        if os.fork() == 0:
            del array, pool
            try:
                pageloom.Allocator().allocate(1)
            except pageloom.Error as error:
                print(error)
            sys.exit(0)
        print(os.wait()[1], array.min(), array.max())
    """
    child, parent = python(source).stdout.splitlines()
    assert "forked" in child and parent == "0 7 7"


def test_a_hundred_exits_with_live_blocks_are_clean(python):
    source = """
        import pageloom, threading
        pools = [pageloom.FixedPool(), pageloom.PoolResource(pageloom.WholeResource())]
        blocks = [pool.allocate(1 << 20, stream=8) for pool in [*pools, pageloom.Allocator()]]
        blocks.append(blocks)
        capsule = blocks[0].__dlpack__()
        def churn():
            while True:
                pageloom.Allocator().allocate(3 << 20, stream=16).record_stream(8)
        threading.Thread(target=churn, daemon=True).start()
    """
    assert [python(source).stderr for _ in range(100)] == [""] * 100


def test_run_passes_on_arguments_and_the_exit_status(run, tmp_path):
    script = tmp_path / "job.py"
    script.write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    done = run(sys.executable, "-m", "pageloom", "run", script, "--lr", "1", status=7)
    assert done.stdout == "__main__ ['--lr', '1']\n"


def test_run_checks_the_settings_before_the_script_starts(python):
    done = python("print('started')", "-m", "pageloom", "run", status=2, PAGELOOM_CONF="cup=1")
    assert done.stdout == "" and "the known keys" in done.stderr


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_an_adapter_never_takes_the_host_backend():
    with pytest.raises(pageloom.DriverMissingError, match="no NVIDIA GPU driver"):
        pageloom.cupy.install()
    words = "driver|without GPU" if importlib.util.find_spec("torch") else "does not import"
    with pytest.raises(pageloom.Error, match=words):
        pageloom.torch.install()
    assert not pageloom.torch.is_installed()

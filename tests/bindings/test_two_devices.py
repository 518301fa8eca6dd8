"""The package on the CUDA stand-in, which has two devices. Each script runs in its own process."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cargo"), reason="the stand-in driver needs cargo")

PRELUDE = """
import ctypes, sys, pageloom
from ctypes import byref, c_uint64, c_void_p
from types import SimpleNamespace

driver = ctypes.CDLL("libcuda.so.1")
driver.cuInit(0)

def made(name, *arguments):
    result = c_uint64()
    assert getattr(driver, name)(byref(result), *arguments) == 0, name
    return result.value

def use(device):
    assert driver.cuCtxSetCurrent(c_void_p(made("cuDevicePrimaryCtxRetain", device))) == 0

def new_stream(device):
    use(device)
    return made("cuStreamCreate", 1)
"""


@pytest.fixture
def on_stand_in(run, tmp_path):
    def on_stand_in(source, **variables):
        script, row = tmp_path / "script.py", Path(__file__).parents[2] / "ci/row"
        script.write_text(PRELUDE + textwrap.dedent(source))
        return run(row, "cuda", sys.executable, script, timeout=900, **variables).stdout

    return on_stand_in


# Each is a stream of device 1, with the attributes that its framework has.
STREAMS = {
    "pytorch": "SimpleNamespace(cuda_stream=handle, device_index=1)",
    "cupy": "SimpleNamespace(ptr=handle, device_id=1)",
    "cuda.core": "SimpleNamespace(__cuda_stream__=lambda: (0, handle), "
    "device=SimpleNamespace(device_id=1))",
}
CUPYS_NULL = """SimpleNamespace(ptr=0, device_id=-1)
        runtime = SimpleNamespace(getDevice=lambda: 1)
        sys.modules["cupy"] = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))"""
USES = {
    **{name: ("new_stream(1)", stream) for name, stream in STREAMS.items()},
    "pytorch's default": ("0", STREAMS["pytorch"]),
    "cupy's default": ("0", CUPYS_NULL),
}


@pytest.mark.parametrize(("handle", "stream"), USES.values(), ids=USES)
def test_a_buffer_waits_for_a_stream_of_another_device(on_stand_in, handle, stream):
    source = f"""
        allocator, handle = pageloom.Allocator(0), {handle}
        stream = {stream}
        allocator.add_peer(1)
        buffer, theirs = allocator.allocate(8 << 20), pageloom.Allocator(1).allocate(8)
        use(1)
        done, addresses = made("cuEventCreate", 2), (theirs.address, buffer.address, 8)
        driver.stand_in_pause(True)
        assert driver.cuMemcpyDtoDAsync_v2(*map(c_uint64, addresses), c_void_p(handle)) == 0
        assert driver.cuEventRecord(c_void_p(done), c_void_p(handle)) == 0
        buffer.record_stream(stream)
        del buffer
        allocator.trim()
        print(driver.cuEventQuery(c_void_p(done)), allocator.stats().held_bytes)
    """
    assert on_stand_in(source).split() == ["0", "0"]


@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_nothing_is_allocated_on_a_stream_of_another_device(on_stand_in, stream):
    source = f"""
        for handle in [0, new_stream(1)]:
            stream = {stream}
            for make in [pageloom.Allocator(0).allocate, pageloom.GrowableBuffer]:
                try:
                    make(8, stream)
                except pageloom.InvalidArgumentError as error:
                    print(error)
            assert pageloom.Allocator(1).allocate(8, stream).device == 1
    """
    assert on_stand_in(source).count("is a stream of device 1, not of device 0") == 4


def test_an_import_finds_its_device_under_another_number(on_stand_in):
    source = """
        import os, subprocess
        if len(sys.argv) == 1:
            buffers = [pageloom.ShareableResource(device).allocate(8) for device in (0, 1)]
            tickets = [buffer.export() for buffer in buffers]
            # There, device 0 is this process's device 1, and this one's device 0 is out of sight.
            second = str(int(os.environ["STAND_IN_FIRST_UUID"]) + 1)
            variables = {**os.environ, "STAND_IN_FIRST_UUID": second}
            subprocess.run([sys.executable, __file__, *tickets], env=variables, check=True)
        else:
            print(pageloom.import_buffer(sys.argv[2]).device)
            for ticket, device in [(sys.argv[2], 1), (sys.argv[1], None), (sys.argv[1], 0)]:
                try:
                    pageloom.import_buffer(ticket, device)
                except pageloom.InvalidArgumentError as error:
                    print(error)
    """
    found, misplaced, *unseen = on_stand_in(source).splitlines()
    assert found == "0" and "on cuda device 0, not on cuda device 1" in misplaced
    assert ["this process cannot see" in each for each in unseen] == [True, True]


# The parts of `cupy.cuda` that the allocator uses. CuPy itself does not run on the stand-in.
CUPY = """
        class MemoryPointer:
            def __init__(self, mem, offset):
                self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

            def copy_from_device(self, src, size):
                print("memcpy")

            def copy_from_device_async(self, src, size, stream=None):
                print("memcpyAsync")

        current = SimpleNamespace(device=0, ptr=0, is_capturing=lambda: False)
        runtime = SimpleNamespace(
            getDevice=lambda: current.device,
            getDeviceCount=lambda: 2,
            deviceCanAccessPeer=lambda *pair: are_peers,
            memcpyPeer=lambda *arguments: print("memcpyPeer", *arguments),
            memcpyPeerAsync=lambda *arguments: print("memcpyPeerAsync", *arguments),
        )
        cuda = SimpleNamespace(
            runtime=runtime,
            get_current_stream=lambda: current,
            MemoryPointer=MemoryPointer,
            UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(**locals()),
        )
"""


def test_cupys_kernels_reach_an_array_from_a_device_that_has_none(on_stand_in):
    source = """
        are_peers = True
        array = pageloom.cupy._CupyAllocator(cuda, SimpleNamespace(get_limit=int)).malloc(8)
        use(1)
        print(made("cuMemGetAccess", (ctypes.c_int * 2)(1, 1), c_uint64(array.ptr)))
    """
    assert on_stand_in(CUPY + source) == "3\n"


def test_cupy_copies_between_devices_that_are_no_peers(on_stand_in):
    source = """
        are_peers = False
        allocate = pageloom.cupy._CupyAllocator(cuda, SimpleNamespace(get_limit=int)).malloc
        here, beside = allocate(16), allocate(16)
        current.device = 1
        there = allocate(16)
        print(there.ptr, here.ptr)
        there.copy_from_device(here, 16)
        there.copy_from_device_async(here, 16, SimpleNamespace(ptr=77))
        (there + 8).copy_from_device_async(here, 8)
        beside.copy_from_device(here, 16)
        beside.copy_from_device_async(here, 16)
    """
    addresses, *calls = on_stand_in(CUPY + source).splitlines()
    there, here = map(int, addresses.split())
    assert calls == [
        f"memcpyPeer {there} 1 {here} 0 16",
        f"memcpyPeerAsync {there} 1 {here} 0 16 77",
        f"memcpyPeerAsync {there + 8} 1 {here} 0 8 0",
        "memcpy",
        "memcpyAsync",
    ]

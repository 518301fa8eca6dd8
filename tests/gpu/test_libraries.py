"""RMM, Numba and cuda.core on the one allocator. Each test has a process of its own.

RMM has CUDA's real runtime linked in, so on the stand-in only its memory resources can be called.
"""

import importlib.util
import sys
from pathlib import Path

import pytest

RUN = "-m", "pageloom", "run"
PACKAGES = {"rmm": "rmm", "numba": "numba_cuda", "cupy": "cupy", "torch": "torch"}


def needs(*modules):
    for module in modules:
        if not all(map(importlib.util.find_spec, [module.partition(".")[0], module])):
            pytest.skip(f"this needs {module}")


@pytest.mark.alone
@pytest.mark.parametrize(
    "names",
    ["torch rmm numba", pytest.param("torch cupy rmm numba", marks=pytest.mark.real_gpu)],
)
def test_libraries_take_most_of_one_cap_in_turn(run, names):
    needs(*map(PACKAGES.get, names.split()))
    script = Path(__file__).with_name("in_turns.py")
    run(sys.executable, script, "pageloom", *names.split())
    others = [name for name in names.split() if name != "rmm"]
    failure = run(sys.executable, script, "own", *others, status=1).stderr
    assert "OUT_OF_MEMORY" in failure or "OutOfMemoryError" in failure


def test_rmm_frees_behind_the_stream_of_the_free_and_raises_its_own_error(python):
    needs("rmm")
    source = """
        import pageloom, pytest, rmm, torch
        from rmm.pylibrmm.stream import Stream

        resource, size = rmm.mr.get_per_device_resource(0), 200 << 20
        first, second = torch.cuda.Stream(), torch.cuda.Stream()
        copy = torch.empty(8, dtype=torch.uint8, device="cuda")

        def tensor_at(address):
            storage = torch._C._construct_storage_from_data_pointer(address, copy.device, 8)
            return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)

        address = resource.allocate(size, Stream(first))
        assert pageloom.owner_of(address).size == size
        with pytest.raises(MemoryError, match="out_of_memory.*under a cap of 256 MiB"):
            resource.allocate(size, Stream(first))
        with torch.cuda.stream(second):
            tensor_at(address).fill_(1)
            torch.cuda._sleep(400_000_000)
            copy.copy_(tensor_at(address))
        resource.deallocate(address, size, Stream(second))
        with torch.cuda.stream(first):
            tensor_at(resource.allocate(size, Stream(first))).fill_(2)
        first.synchronize()
        torch.cuda.synchronize()
        assert copy.tolist() == [1] * 8
    """
    python(source, *RUN, PAGELOOM_CONF="cap=256MiB")


@pytest.mark.real_gpu
def test_rmms_buffers_are_blocks_until_it_is_reinitialized(python):
    needs("rmm")
    source = """
        import pageloom, rmm

        buffer = rmm.DeviceBuffer.to_device(b"weft")
        assert pageloom.owner_of(buffer.ptr) and buffer.tobytes() == b"weft"
        rmm.reinitialize()
        assert not pageloom.owner_of(rmm.DeviceBuffer(size=4).ptr)
    """
    assert "takes RMM off Pageloom" in python(source, *RUN).stderr


@pytest.mark.parametrize(
    ("before", "variables"), [(RUN, {}), ((), {"NUMBA_CUDA_MEMORY_MANAGER": "pageloom.numba"})]
)
def test_numbas_arrays_are_blocks_that_are_used_again(python, before, variables):
    needs("numba_cuda")
    source = """
        import numpy, pageloom, pytest
        from numba import cuda

        array = cuda.to_device(numpy.arange(1000))
        address, tail = array.__cuda_array_interface__["data"][0], array[900:]
        del array
        assert pageloom.owner_of(address).size == 8000 and tail.copy_to_host()[0] == 900
        assert cuda.current_context().get_memory_info().free == (256 << 20) - 8000
        with pytest.raises(pageloom.UnsupportedError, match="--without numba"):
            tail.get_ipc_handle()
        del tail
        for _ in range(100):
            cuda.device_array(4 << 20, dtype="uint8")
        stats = pageloom.Allocator().stats()
        assert stats.live_bytes <= 8000 and stats.peak_held_bytes <= 50 << 20
        with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="under a cap of 256 MiB"):
            cuda.device_array(300 << 20, dtype="uint8")
    """
    python(source, *before, PAGELOOM_CONF="cap=256MiB", **variables)


def test_numba_keeps_its_own_memory_if_it_has_started_or_is_left_out(python):
    needs("numba_cuda")
    source = """
        import pageloom, pytest
        from numba import cuda

        array = cuda.device_array(8)
        assert not pageloom.owner_of(array.__cuda_array_interface__["data"][0])
        with pytest.raises(pageloom.Error, match="came too late"):
            pageloom.numba.install()
    """
    python(source, *RUN, "--without", "numba")


def test_cuda_cores_buffers_are_blocks_in_stream_order(python):
    needs("cuda.core")
    source = """
        import ctypes, pageloom, pytest
        from cuda.core import Device

        device, size = Device(), 200 << 20
        device.set_current()
        device.memory_resource = pageloom.cuda_core.memory_resource()
        first, second = device.create_stream(), device.create_stream()
        buffer, copy = device.allocate(size, stream=first), device.allocate(size=8, stream=second)
        assert pageloom.owner_of(int(buffer.handle)).size == size and buffer.device_id == 0
        with pytest.raises(Exception, match="CUDA_ERROR_OUT_OF_MEMORY") as error:
            device.allocate(size, stream=first)
        assert error.typename == "CUDAError"

        driver, read = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(8)
        buffer.fill(1, stream=second)
        ends = int(copy.handle), int(buffer.handle), 8, int(second.handle)
        driver.cuMemcpyDtoDAsync_v2(*map(ctypes.c_uint64, ends))
        buffer.close(second)
        device.allocate(size, stream=first).fill(2, stream=first)
        first.sync()
        second.sync()
        driver.cuMemcpyDtoH_v2(read, ctypes.c_uint64(int(copy.handle)), ctypes.c_size_t(8))
        assert read.raw == bytes([1]) * 8
        assert [row.live_bytes for row in pageloom.summary().rows if row.name == "cuda.core"] == [8]
    """
    python(source, PAGELOOM_CONF="cap=256MiB")


@pytest.mark.parametrize(
    ("module", "call", "package"),
    [
        ("rmm", "rmm.install", "rmm-cu13"),
        ("numba", "numba.install", "numba-cuda"),
        ("cupy", "cupy.install", "cupy-cuda13x"),
        ("cuda", "cuda_core.memory_resource", "cuda-core"),
    ],
)
def test_a_missing_library_is_named_by_its_package(python, module, call, package):
    source = f"import sys; sys.modules['{module}'] = None; import pageloom; pageloom.{call}()"
    assert f"comes with the package {package}" in python(source, status=1).stderr


def test_rmm_does_not_collect_garbage_at_each_of_many_failures(python):
    needs("rmm")
    source = """
        import contextlib, gc, rmm, torch
        from rmm.pylibrmm.stream import Stream

        resource, stream = rmm.mr.get_per_device_resource(0), Stream(torch.cuda.Stream())
        before = gc.get_stats()[2]["collections"]
        for _ in range(40):
            with contextlib.suppress(MemoryError):
                resource.allocate(100 << 20, stream)
        print(gc.get_stats()[2]["collections"] - before)
    """
    assert 1 <= int(python(source, *RUN, PAGELOOM_CONF="cap=64MiB").stdout) <= 8

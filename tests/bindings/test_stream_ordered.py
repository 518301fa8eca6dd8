"""`pageloom run` under programs that call cuMemAllocAsync: on a GPU, or else on the stand-in."""

import sys
from pathlib import Path

import pytest

PROGRAM = sys.executable, Path(__file__).with_name("stream_ordered.py")
HAS_GPU = Path("/dev/nvidiactl").exists()

# The driver passes these without Pageloom too.
CONTRACT = [
    "a_free_on_another_stream_is_in_that_streams_order",
    "a_stream_can_die_before_its_blocks",
    "each_thread_has_its_own_per_thread_stream",
    "bad_calls_get_the_drivers_codes",
    "either_free_finds_the_owner",
    "a_capture_and_an_exportable_pool_are_the_drivers",
]
SERVED = [
    "the_default_pool_counts_and_trims",
    "the_cap_and_a_pools_size_hold",
    "another_context_is_the_drivers",
]
ON_THE_STAND_IN = [
    "idle_pages_make_way_for_a_plain_allocation",
    "a_block_is_on_its_streams_device_and_a_peer_gets_access",
]


@pytest.fixture(autouse=True)
def driver(tmp_path, libraries, monkeypatch):
    monkeypatch.setenv("PAGELOOM_BACKEND", "cuda")
    monkeypatch.setenv("PAGELOOM_CONF", "cap=64MiB")
    monkeypatch.setenv("PAGELOOM_CACHE", str(tmp_path / "cache"))
    if not HAS_GPU:
        (tmp_path / "libcuda.so.1").symlink_to(libraries / "libstand_in_cuda.so")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        monkeypatch.setenv("STAND_IN_DEVICE_MIB", "1024")


@pytest.fixture(params=["command", "wheel"])
def launcher(request, libraries):
    if request.param == "command":
        return libraries / "pageloom", "run"
    return sys.executable, "-m", "pageloom", "run"


@pytest.mark.parametrize("case", CONTRACT)
def test_the_driver_passes_the_case_alone(run, case):
    run(*PROGRAM, case)


@pytest.mark.parametrize("case", CONTRACT + SERVED + ON_THE_STAND_IN)
def test_a_case_is_served(run, launcher, case):
    if case in ON_THE_STAND_IN and HAS_GPU:
        pytest.skip("this needs two small devices")
    size = {"STAND_IN_DEVICE_MIB": 128} if case in ON_THE_STAND_IN else {}
    errors = run(*launcher, *PROGRAM, case, PAGELOOM_TEST_SERVED=1, **size).stderr
    assert "misuse" not in errors and "served nothing" not in errors


def test_python_has_the_same_allocator(run, launcher):
    run(*launcher, *PROGRAM, "python_has_the_same_allocator")


def test_a_program_that_made_no_such_call_is_told(run, launcher):
    assert "no call of cuMemAllocAsync" in run(*launcher, "sh", "-c", "exit 3", status=3).stderr


def test_a_program_gets_a_report(run, launcher, tmp_path):
    page, words = tmp_path / "job.html", " ".join(map(str, PROGRAM))
    run(*launcher, "--report", page, "sh", "-c", f"{words} {CONTRACT[0]}")
    assert "48 MiB" in page.read_text()


def test_jax_and_tensorflow_allocate_in_stream_order_unless_the_user_has_chosen(run, launcher):
    show = "bash", "-c", "echo $XLA_PYTHON_CLIENT_{ALLOCATOR,PREALLOCATE} $TF_GPU_ALLOCATOR"
    assert run(*launcher, *show).stdout == "cuda_async false cuda_malloc_async\n"
    assert (
        run(*launcher, *show, XLA_PYTHON_CLIENT_ALLOCATOR="bfc").stdout == "bfc cuda_malloc_async\n"
    )


def test_one_line_serves_a_rust_program(run, libraries):
    run(libraries / "examples/one_line")


def test_rust_and_the_c_library_have_one_cap(run, libraries):
    run(libraries / "examples/two_copies", libraries / "libpageloom.so")

"""What CUDA does not promise, and reuse through an alias relies on."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.real_gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_a_dependent_kernel_can_reuse_a_page_through_an_alias(torch, run, tmp_path):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launches need compute capability 9.0")
    program = tmp_path / "program"
    run(
        "nvcc",
        "-arch=native",
        Path(__file__).with_name("dependent_launch.cu"),
        "-lcuda",
        "-o",
        program,
    )
    assert int(run(program).stdout) == 0
    assert int(run(program, "without its wait").stdout) > 0, "the kernels do not overlap"

"""The adapter for PyTorch for ROCm, as far as a build for CUDA can show it.

That build has the same hipify, and the headers that a build for ROCm gets by converting them. So
`install()` runs here up to the link, which would need libc10_hip.
"""

import contextlib
import io
import shutil
from pathlib import Path

import pageloom.torch
import pytest

torch = pytest.importorskip("torch")
HIP = Path(__file__).parents[2] / ".cache/hip-headers"


def convert_the_headers(folder):
    """Makes c10/hip in `folder`, as PyTorch's own build does."""
    from torch.utils.hipify.hipify_python import hipify

    shutil.copytree(Path(torch.__file__).with_name("include") / "c10/cuda", folder / "c10/cuda")
    with contextlib.redirect_stdout(io.StringIO()):
        hipify(project_directory=str(folder), output_directory=str(folder), show_progress=False)
    shutil.rmtree(folder / "c10/cuda")
    # CMake writes this one, and it is only for Windows.
    (folder / "c10/hip/impl/hip_cmake_macros.h").write_text("")


@pytest.mark.skipif(not HIP.exists(), reason="not fetched: run ci/fetch hip-headers")
def test_install_converts_the_adapter_and_it_compiles(tmp_path, monkeypatch):
    convert_the_headers(tmp_path / "include")
    # It compiles, and then puts an empty file where the library would be.
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/bash\necho "$@" > {tmp_path}/arguments\n'
        f'g++ -fsyntax-only -Wall -Wextra -Werror -isystem {tmp_path}/include "$@" '
        f'&& touch "${{@: -1}}"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    monkeypatch.setattr(torch.version, "cuda", None)
    for name, value in {"CXX": compiler, "ROCM_HOME": HIP, "PAGELOOM_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("PAGELOOM_BACKEND", raising=False)

    with pytest.raises(pageloom.Error, match=r"cannot build or load .*file too short"):
        pageloom.torch.install()
    arguments = (tmp_path / "arguments").read_text().split()
    assert arguments[0].endswith("/hip.cpp") and "-lc10_hip" in arguments

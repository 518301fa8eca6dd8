"""The adapter for a build of PyTorch for AMD's GPUs: CUDA's adapter, through PyTorch's hipify."""

import contextlib
import ctypes
import importlib
import io
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from . import _compile
from ._errors import Error

DEFINES = ["-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1"]


def load_adapter(torch: Any) -> ctypes.CDLL:
    flags = [*_compile.torch_flags(torch), *DEFINES, f"-isystem{_hip_headers(torch)}"]
    libraries = [f"-L{Path(torch.__file__).with_name('lib')}", "-lc10", "-lc10_hip"]
    return _compile.load("cuda.cpp", flags, libraries, torch, convert=hipify)


def hipify(source: Path, folder: Path) -> Path:
    """Converts a copy of `source` and its headers in `folder`, and returns the converted source."""
    copy = shutil.copytree(source.parent, folder.resolve() / "sources") / source.name
    converter = importlib.import_module("torch.utils.hipify.hipify_python")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        results = converter.hipify(
            project_directory=str(copy.parent),
            output_directory=str(copy.parent),
            extra_files=[str(copy)],
            is_pytorch_extension=True,
            hipify_extra_files_only=True,
        )
    return Path(results[str(copy)].hipified_path)


def _hip_headers(torch: Any) -> Path:
    """The folder with HIP's headers. Those that came with PyTorch are tried first."""
    sites = [Path(torch.__file__).parents[1], *map(Path, sys.path)]
    homes = [site / package for site in sites for package in ["_rocm_sdk_devel", "_rocm_sdk_core"]]
    homes += [Path(os.environ[name]) for name in ("ROCM_HOME", "ROCM_PATH") if name in os.environ]
    homes += [Path("/opt/rocm"), *(site / "triton/backends/amd" for site in sites)]
    for home in homes:
        if (home / "include/hip/hip_runtime_api.h").is_file():
            return home / "include"
    raise Error(
        "Pageloom cannot build its PyTorch adapter: HIP's header hip_runtime_api.h was not found. "
        "Set ROCM_HOME, or install Triton, which brings the headers"
    )

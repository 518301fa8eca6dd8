"""Runs the patterns of pattern_runner.py under Pageloom and PyTorch's two modes, on one GPU.

It needs the wheel, PyTorch, CuPy, g++ and CUDA's headers.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from runners import MODES, print_figures, start_runners

PATTERNS = ["graphs", "capture", "decoders", "pairs", "cupy"]


def build_pairs(library: Path) -> None:
    spec, nvcc = importlib.util.find_spec("torch"), shutil.which("nvcc")
    if spec is None or spec.origin is None or nvcc is None:
        raise SystemExit("the patterns need PyTorch, and the CUDA toolkit's nvcc on PATH")
    torch, cuda = Path(spec.origin).parent, Path(nvcc).resolve().parents[1]
    command = ["g++", "-O2", "-std=c++20", "-shared", "-fPIC", "-o", str(library)]
    command += [str(Path(__file__).with_name("pairs.cpp")), f"-I{torch}/include"]
    command += [f"-I{cuda}/include", f"-L{torch}/lib", "-lc10", "-lc10_cuda"]
    subprocess.run(command, check=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=PATTERNS, help=f"of {', '.join(PATTERNS)}")
    patterns = parser.parse_args().patterns
    with tempfile.TemporaryDirectory() as folder:
        build_pairs(library := Path(folder) / "pairs.so")
        runners = start_runners("pattern_runner.py", patterns, MODES, seconds=15)
        return print_figures(runners, library=str(library))


if __name__ == "__main__":
    sys.exit(main())

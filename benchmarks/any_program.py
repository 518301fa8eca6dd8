"""Runs unchanged programs with their defaults, with the driver's pool kept, and under Pageloom.

It needs the wheel, JAX, PyTorch, nvcc, and the builds of benchmarks/candle in gpu-kit/.
"""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from replays import print_header, print_row

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "pageloom", "run"]
# Each program is started with these words, and these variables.
Variants = dict[str, tuple[list[str], dict[str, str]]]


def candle(_: Path) -> Variants:
    program = "gpu-kit/candle-decoder"
    return {
        "default": ([program], {}),
        "driver's pool, kept": ([program, "--keep"], {}),
        "pageloom run": ([*RUN, program], {}),
        "one line": ([f"{program}-with-pageloom"], {}),
    }


def jax_variants(case: str) -> Variants:
    words = [str(HERE / "programs/with_jax.py"), case]
    # Without tuning by the clock, each process gets the same kernels.
    flags = {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_deterministic_ops=true"}
    pool = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return {
        "default": ([sys.executable, *words], flags),
        "driver's pool, kept": ([sys.executable, *words, "--keep"], flags | pool),
        "pageloom run": ([*RUN, *words], flags),
    }


def cpp(folder: Path) -> Variants:
    program = str(folder / "graphs")
    flags = ["-O2", "-std=c++17", "-arch=native", "--default-stream=per-thread", "-cudart=static"]
    subprocess.run(["nvcc", *flags, HERE / "programs/graphs.cu", "-o", program], check=True)
    return {
        "default": ([program], {}),
        "driver's pool, kept": ([program, "--keep"], {}),
        "pageloom run": ([*RUN, program], {}),
    }


PROGRAMS = {
    "candle": candle,
    "jax": lambda _: jax_variants("train"),
    "jax-and-torch": lambda _: jax_variants("beside_torch"),
    "c++": cpp,
}


class Gpu:
    """The first GPU, through NVML."""

    def __init__(self) -> None:
        self.nvml, self.handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self.nvml.nvmlInit_v2()
        self.nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self.handle))

    def used_mib(self) -> int:
        total_free_used = (ctypes.c_uint64 * 3)()
        self.nvml.nvmlDeviceGetMemoryInfo(self.handle, total_free_used)
        return int(total_free_used[2]) >> 20


def measure(gpu: Gpu, words: list[str], variables: dict[str, str]) -> dict[str, object]:
    """The program's own figures, and the device's use, which is sampled every 20 ms."""
    before, samples = gpu.used_mib(), [0]
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            words, env=os.environ | variables, stdout=subprocess.PIPE, stderr=errors, text=True
        )
        while process.poll() is None:
            samples.append(gpu.used_mib() - before)
            time.sleep(0.02)
        if process.returncode != 0:
            errors.seek(0)
            return {"result": "failed: " + errors.read().strip().rpartition("\n")[2][:90]}
    figures: dict[str, object] = json.loads(process.communicate()[0].splitlines()[-1])
    return figures | {"most MiB": max(samples), "median MiB": statistics.median_low(samples)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=PROGRAMS, help=f"of {', '.join(PROGRAMS)}")
    gpu, has_failed = Gpu(), False
    for program in parser.parse_args().programs:
        with tempfile.TemporaryDirectory() as folder:
            answers = {
                name: measure(gpu, *how) for name, how in PROGRAMS[program](Path(folder)).items()
            }
        print_header([program, *answers])
        for figure in dict.fromkeys(figure for answer in answers.values() for figure in answer):
            print_row([figure, *(str(answer.get(figure, "")) for answer in answers.values())])
        results = {answer["result"] for answer in answers.values() if "seconds" in answer}
        has_failed |= len(results) != 1 or "seconds" not in answers["pageloom run"]
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

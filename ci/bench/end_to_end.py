"""Runs six PyTorch jobs under Pageloom and under PyTorch's three allocators, on one GPU.

It needs the wheel, transformers, peft, torchvision and torch_geometric. It fails if a job's results
under Pageloom differ from those under PyTorch's default.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from replays import GIB, print_header, print_row

JOBS = [
    "gnn_sampled",
    "gpt2_varlen",
    "llama_decode",
    "llama_lora_ckpt",
    "resnet_fixed",
    "streams_serving",
]
# The setting of each. Pageloom is installed by `pageloom run`.
ALLOCATORS = {
    "PyTorch default": "",
    "Pageloom": "",
    "PyTorch expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
SERVING_CAP = 1.25
BATCH_CAP = 24 * GIB


class Runner:
    """A fresh process. All are started at once, since their imports take longer than the jobs."""

    def __init__(self, allocator: str) -> None:
        launcher = ["-m", "pageloom", "run"] if allocator == "Pageloom" else []
        variables = {
            "PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator],
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "TRANSFORMERS_VERBOSITY": "error",
            "PYTHONWARNINGS": "ignore",
        }
        self.process = subprocess.Popen(
            [sys.executable, *launcher, Path(__file__).with_name("job_runner.py")],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self) -> None:
        if not (self.process.stdout and self.process.stdout.readline()):
            raise SystemExit("a job's process did not start")

    def run(self, **order: object) -> dict[str, Any]:
        answer, _ = self.process.communicate(json.dumps(order) + "\n")
        return json.loads(answer) if answer else {"error": "crashed"}


def describe(figures: dict[str, Any]) -> list[str]:
    if "reserved" not in figures:
        return [figures["error"], "", "", ""]
    ratio = f"{figures['reserved'] / figures['allocated']:.3f}"
    return [
        f"{figures['allocated'] / GIB:.1f}",
        f"{ratio}, {figures['error']}" if "error" in figures else ratio,
        f"{figures['seconds']:.3f}",
        figures["checksum"],
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"of {', '.join(JOBS)}")
    jobs = parser.parse_args().jobs
    cases = [
        *jobs,
        *(["capped"] * ("streams_serving" in jobs)),
        *(["batch"] * ("gpt2_varlen" in jobs)),
    ]
    runners = {case: {name: Runner(name) for name in ALLOCATORS} for case in cases}
    for each in runners.values():
        for runner in each.values():
            runner.wait_until_ready()

    expected: dict[str, dict[str, Any]] = {}
    differing = []

    def compare(case: str, label: str, job: str, **order: object) -> None:
        for name, runner in runners[case].items():
            figures = runner.run(job=job, **order)
            checksum = expected.setdefault(job, figures).get("checksum", "none")
            print_row([label, name, *describe(figures)])
            if name == "Pageloom" and figures.get("checksum") != checksum:
                differing.append(case)
            label = ""

    print_header(
        ["job", "allocator", "allocated, GiB", "reserved / allocated", "seconds", "checksum"]
    )
    for job in jobs:
        compare(job, job, job)
    if "capped" in cases:
        cap = int(SERVING_CAP * expected["streams_serving"]["allocated"])
        compare("capped", f"streams_serving, cap {SERVING_CAP}x", "streams_serving", cap=cap)
    if "batch" in cases:
        print()
        print_header(["allocator", f"largest batch of gpt2_varlen in {BATCH_CAP // GIB} GiB"])
        for name, runner in runners["batch"].items():
            print_row([name, str(runner.run(cap=BATCH_CAP).get("batch", "crashed"))])
    if differing:
        print(f"results differ under Pageloom: {', '.join(differing)}", file=sys.stderr)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())

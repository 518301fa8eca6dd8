"""Runs six PyTorch jobs under Pageloom and under PyTorch's two modes, on one GPU.

It needs the wheel, transformers, peft, torchvision and torch_geometric. It fails if a job's results
under Pageloom differ from those under the first allocator.
"""

import argparse
import sys
from typing import Any

from replays import GIB, print_header, print_row
from runners import ALLOCATORS, MODES, start_runners

JOBS = [
    "gnn_sampled",
    "gpt2_varlen",
    "llama_decode",
    "llama_lora_ckpt",
    "resnet_fixed",
    "streams_serving",
]
SERVING_CAP = 1.25
BATCH_CAP = 24 * GIB


def describe(figures: dict[str, Any]) -> list[str]:
    if "reserved" not in figures:
        return [figures["error"], "", "", ""]
    ratio = f"{figures['reserved'] / figures['allocated']:.3f}"
    return [
        f"{figures['allocated'] / GIB:.1f}",
        f"{ratio}, {figures['error']}" if "error" in figures else ratio,
        figures["times"],
        figures["checksum"],
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=MODES)
    options = parser.parse_args()
    jobs = options.jobs
    cases = [
        *jobs,
        *(["capped"] * ("streams_serving" in jobs)),
        *(["batch"] * ("gpt2_varlen" in jobs)),
    ]
    runners = start_runners("job_runner.py", cases, options.allocators, seconds=60)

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

    columns = [
        "allocated, GiB",
        "reserved / allocated",
        "ms: first ten steps; median, p99",
        "checksum",
    ]
    print_header(["job", "allocator", *columns])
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

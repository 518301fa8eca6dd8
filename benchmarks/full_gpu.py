"""Runs jobs that fill the GPU, or stall on it, under Pageloom and PyTorch's two modes.

It needs the wheel, PyTorch and transformers, and a GPU of at least 40 GiB with nothing else on it.
"""

import argparse
import sys

from runners import MODES, print_figures, start_runners

JOBS = [
    "token_budget",
    "half_empty",
    "ragged",
    "decode",
    "chat",
    "lifetimes",
    "trims",
    "batch_search",
    "loading",
    "queued_work",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"of {', '.join(JOBS)}")
    parser.add_argument("--allocators", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()
    runners = start_runners("full_gpu_runner.py", options.jobs, options.allocators, seconds=45)
    return print_figures(runners)


if __name__ == "__main__":
    sys.exit(main())

"""One process of end_to_end.py. It gets ready, reads one order as JSON, and answers in JSON."""

import gc
import hashlib
import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jobs import JOBS, Steps

FIRST_STEPS = 3


def measure(job: Callable[[random.Random], Steps]) -> dict[str, Any]:
    torch.manual_seed(0)
    steps = job(random.Random(1))
    results = [next(steps) for _ in range(FIRST_STEPS)]
    torch.cuda.synchronize()
    start = time.perf_counter()
    results += steps
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    digest = hashlib.sha256()
    for each in results:
        digest.update(each.cpu().numpy().tobytes())
    return {
        "seconds": seconds,
        "checksum": digest.hexdigest()[:12],
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }


def under_cap(job: Callable[[random.Random], Steps], cap: int) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        figures = measure(job)
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    return figures if figures["reserved"] <= cap else {**figures, "error": "passes the cap"}


def largest_batch(cap: int, fits: int = 0, fails: int = 32) -> int:
    while fails - fits > 1:
        batch = (fits + fails) // 2
        figures = under_cap(partial(JOBS["gpt2_varlen"], batch=batch, steps=8), cap)
        fits, fails = (fits, batch) if "error" in figures else (batch, fails)
    return fits


def main() -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    answers, sys.stdout = sys.stdout, sys.stderr
    torch.cuda.synchronize()
    print("{}", file=answers, flush=True)
    order = json.loads(input())
    if "job" not in order:
        answer = {"batch": largest_batch(order["cap"])}
    elif "cap" in order:
        answer = under_cap(JOBS[order["job"]], order["cap"])
    else:
        answer = measure(JOBS[order["job"]])
    print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()

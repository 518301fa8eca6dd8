"""One process of end_to_end.py."""

import gc
import hashlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jobs import JOBS, STEPS, Steps
from runners import serve
from timing import time_steps


def checksum(results: list[Any]) -> str:
    digest = hashlib.sha256()
    for each in results:
        digest.update(each.cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def measure(job: Callable[[random.Random], Steps]) -> dict[str, Any]:
    torch.manual_seed(0)
    steps = job(random.Random(1))
    results: list[Any] = []
    times = time_steps(map(results.append, steps))
    return {
        "times": str(times) if len(results) == STEPS else "",
        "checksum": checksum(results),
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


def answer(order: dict[str, Any]) -> dict[str, Any]:
    if "job" not in order:
        return {"batch": largest_batch(order["cap"])}
    job = JOBS[order["job"]]
    return under_cap(job, order["cap"]) if "cap" in order else measure(job)


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.cuda.synchronize()
    serve(answer)

"""The times of a job's steps, as the device sees them."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import torch

# The median and the 99th percentile leave this many steps out.
WARM_UP_STEPS = 10


@dataclass(frozen=True)
class StepTimes:
    milliseconds: list[float]

    def __str__(self) -> str:
        """The sum of the first steps, and the median and the 99th percentile of the others."""
        first, later = self.milliseconds[:WARM_UP_STEPS], self.milliseconds[WARM_UP_STEPS:]
        slowest = statistics.quantiles(later, n=100, method="inclusive")[-1]
        return f"{sum(first):.0f}; {statistics.median(later):#.4g}, {slowest:#.4g}"


def time_steps(steps: Iterable[object]) -> StepTimes:
    """Runs `steps` with an event behind each. Nothing waits, so the host may run ahead."""

    def event() -> torch.cuda.Event:
        recorded = torch.cuda.Event(enable_timing=True)
        recorded.record()
        return recorded

    torch.cuda.synchronize()
    events = [event(), *(event() for _ in steps)]
    torch.cuda.synchronize()
    return StepTimes([start.elapsed_time(end) for start, end in pairwise(events)])


def milliseconds(action: Callable[[], object]) -> float:
    """The time of `action`, with all work that it queues."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def held_per_live() -> float:
    return float(torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated())

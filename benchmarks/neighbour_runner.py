"""One process of neighbours.py. Each line of its input names a function and its arguments."""

import json
import sys
import time
from typing import Any

import pageloom
import torch

MIB = 1 << 20
# A decoder layer's matrices, for a model of about 8 billion parameters.
LAYER = [48 * MIB, 32 * MIB, 192 * MIB, 96 * MIB]
model: dict[str, Any] = {}


def sizes_for(share: float) -> list[int]:
    return LAYER * int(share * torch.cuda.mem_get_info()[1] / sum(LAYER))


def burst() -> str:
    sizes, start = sizes_for(0.7), time.perf_counter()
    try:
        tensors = [torch.ones(size, dtype=torch.uint8, device="cuda") for size in sizes]
    except torch.OutOfMemoryError:
        return "out of memory"
    assert all(tensor[-1] == 1 for tensor in tensors[::16])
    return f"{(time.perf_counter() - start) * 1e3:.0f}"


def update() -> None:
    """Changes every word, and sums all of them."""
    for weight in model["weights"]:
        weight.mul_(5).add_(3)
        model["sum"].mul_(31).add_(weight.sum())


def load(seed: int) -> None:
    with pageloom.turn():
        torch.manual_seed(seed)
        with pageloom.tag("weights"):
            weights = [torch.randint(1 << 62, [size // 8], device=0) for size in sizes_for(0.6)]
        model.update(weights=weights, sum=torch.zeros((), dtype=torch.int64, device=0))
        update()
        model["graph"] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(model["graph"]):
            update()


def unload() -> None:
    with pageloom.turn(at_once=True):
        model.clear()
        torch.cuda.empty_cache()


def step() -> dict[str, float]:
    moved, start = pageloom.Allocator().stats().live_host_bytes, time.perf_counter()
    with pageloom.turn():
        seconds = time.perf_counter() - start
        model["graph"].replay()
        return {"result": int(model["sum"]), "seconds": seconds, "moved": moved}


def empty_turns(count: int = 20_000) -> float:
    start = time.perf_counter()
    for _ in range(count):
        with pageloom.turn():
            pass
    return (time.perf_counter() - start) / count * 1e6


def sleep_and_wake() -> float:
    with pageloom.turn():
        for _ in range(2):
            start = time.perf_counter()
            pageloom.sleep("weights")
            pageloom.wake("weights")
        return time.perf_counter() - start


def bare_copy(size: int, piece: int = 512 * MIB) -> float:
    with pageloom.turn():
        on_host = [torch.empty(piece, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        on_device = [each.cuda() for each in on_host]
        copies = [(on_host[0], on_device[0]), (on_device[1], on_host[1])]
        streams, count = [torch.cuda.Stream() for _ in copies], max(1, size // piece)
        start = time.perf_counter()
        for stream, (target, source) in zip(streams, copies, strict=True):
            with torch.cuda.stream(stream):
                for _ in range(count):
                    target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * size / (count * piece)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)

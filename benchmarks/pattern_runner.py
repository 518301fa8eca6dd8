"""One process of patterns.py: short uses of PyTorch and CuPy that are hard on an allocator."""

import ctypes
import random
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from runners import serve
from timing import held_per_live, milliseconds

MIB = 1 << 20
Figures = dict[str, str]


def perceptron(width: int, depth: int) -> Any:
    def block() -> list[Any]:
        up, down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        return [up, torch.nn.GELU(), down]

    with torch.device("cuda"):
        return torch.nn.Sequential(*(layer for _ in range(depth) for layer in block())).half()


def graphs() -> Figures:
    model, pool = perceptron(2048, 2).requires_grad_(False), torch.cuda.graph_pool_handle()
    inputs, kept = torch.zeros(30 * 1024, 2048, dtype=torch.half, device="cuda"), []
    model(inputs[:1024])
    for batch in range(1024, len(inputs) + 1, 1024):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
            kept.append((graph, model(inputs[:batch]).sum(1)))
    reserved = torch.cuda.memory_reserved() // MIB
    return {"30 graphs in one pool, the smallest batch first: MiB held": str(reserved)}


def capture() -> Figures:
    live, graphs = [torch.empty(256, device="cuda") for _ in range(20_000)], []

    def one() -> None:
        graphs.append(graph := torch.cuda.CUDAGraph())
        graph.capture_begin()
        live[0].add(1)
        graph.capture_end()

    live[0].add(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        taken = statistics.median(milliseconds(one) for _ in range(50))
    return {"a small capture beside 20,000 live tensors: ms": f"{taken:.2f}"}


def decoders() -> Figures:
    # cuDNN's attention would compile a kernel for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 4).half().eval().requires_grad_(False)
    servers = [(random.Random(seed), torch.cuda.Stream()) for seed in range(8)]

    def answer_requests(server: tuple[random.Random, Any]) -> None:
        dice, stream = server
        with torch.cuda.stream(stream):
            for _ in range(50):
                shape = 2, dice.randint(256, 2048), 2048
                model(torch.randn(shape, dtype=torch.half, device="cuda"))
                stream.synchronize()

    with ThreadPoolExecutor(8) as threads:
        taken = [milliseconds(lambda: [*threads.map(answer_requests, servers)]) for _ in range(3)]
    label = "8 threads run a transformer on changing lengths: requests a second in rounds 1 and 3"
    rates = f"{400e3 / taken[0]:.0f}, {400e3 / taken[2]:.0f}"
    return {label: rates, "their held / live": f"{held_per_live():.2f}"}


def pairs(library: str) -> Figures:
    nanoseconds = ctypes.CDLL(library).nanoseconds_a_pair
    nanoseconds.restype = ctypes.c_double
    torch.empty(1, device="cuda")
    return {
        "an allocation and its free through PyTorch's C++ interface: ns": (
            f"{nanoseconds(1, 4096, 4096):.0f}"
        ),
        "on each of 8 threads, 4 KiB": f"{nanoseconds(8, 4096, 4096):.0f}",
        "on each of 8 threads, 1 to 60 MiB": f"{nanoseconds(8, MIB, 60 * MIB):.0f}",
        "their held / live": f"{held_per_live():.2f}",
    }


def cupy_arrays() -> Figures:
    import cupy

    def microseconds() -> str:
        return f"{min(timeit.repeat(lambda: cupy.empty(1024), number=20_000)) * 50:.2f}"

    on_the_default_stream = microseconds()
    with cupy.cuda.Stream():
        on_another = microseconds()
    label = "`cupy.empty` on the default stream and on another, beside CuPy's own pool: µs"
    return {label: f"{on_the_default_stream}, {on_another}"}


def answer(order: dict[str, Any]) -> Figures:
    patterns: dict[str, Callable[[], Figures]] = {
        "graphs": graphs,
        "capture": capture,
        "decoders": decoders,
        "pairs": lambda: pairs(order["library"]),
        "cupy": cupy_arrays,
    }
    return patterns[order["case"]]()


if __name__ == "__main__":
    torch.cuda.synchronize()
    serve(answer)

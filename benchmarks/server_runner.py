"""One process of servers.py: what a model's server asks of its allocator, with no server."""

import ctypes
import statistics
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import pageloom
import torch
from runners import serve
from torch.multiprocessing.reductions import reduce_tensor

MIB, GIB = 1 << 20, 1 << 30
# A Llama of 32 layers: an embedding, a head and a norm, and seven matrices and two norms a layer.
LAYER = [8 * MIB, 2 * MIB, 2 * MIB, 8 * MIB, 18 * MIB, 18 * MIB, 18 * MIB, 4096, 4096]
MODEL = [96 * MIB, *LAYER * 32, 4096, 96 * MIB]
Figures = dict[str, str]


def block(size: float) -> Any:
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def used_bytes() -> int:
    """By all processes, as the driver counts."""
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


@contextmanager
def other_process(work: Callable[[Connection], None]) -> Iterator[Connection]:
    """It has this process's allocator, and has started CUDA."""
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=start_and, args=(work, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()


def start_and(work: Callable[[Connection], None], pipe: Connection) -> None:
    block(1).fill_(0).cpu()
    pipe.send(None)
    work(pipe)


def open_all(pipe: Connection) -> list[Any]:
    return [rebuild(*arguments) for rebuild, arguments in pipe.recv()]


def receive(pipe: Connection) -> None:
    while True:
        tensors = open_all(pipe)
        pipe.send(None)
        pipe.recv()
        pipe.send([int(each[-1].cpu()) for each in tensors])
        del tensors
        pipe.send(None)


def send(sizes: list[int], name: str) -> Figures:
    with other_process(receive) as pipe:
        tensors = [block(size).fill_(number % 251) for number, size in enumerate(sizes)]
        torch.cuda.synchronize()
        sent, opened, before, added = [], [], used_bytes(), 0
        for _ in range(5):
            start = time.perf_counter()
            pipe.send([reduce_tensor(each) for each in tensors])
            sent.append((time.perf_counter() - start) * 1e3)
            pipe.recv()
            opened.append((time.perf_counter() - start) * 1e3)
            added = max(added, used_bytes() - before)
            pipe.send(None)
            if pipe.recv() != [number % 251 for number in range(len(sizes))]:
                raise SystemExit("the receiver has read other bytes")
            pipe.recv()
    times = [f"{each[0]:.0f}, {statistics.median(each[1:]):.0f}" for each in (sent, opened)]
    return {
        f"send {name}: ms, the first time and later": times[0],
        f"the same, until the receiver has opened all {len(sizes):,}": times[1],
        "the sender's peak reserved, and what the device loses to a send: MiB": (
            f"{torch.cuda.max_memory_reserved() // MIB}, {added // MIB}"
        ),
    }


def send_buckets() -> Figures:
    """Each bucket is a new tensor. The first lies in pages that the receiver has never mapped."""
    with other_process(receive) as pipe:
        times = []
        for number in range(6):
            bucket = block(512 * MIB).fill_(number)
            torch.cuda.synchronize()
            start = time.perf_counter()
            pipe.send([reduce_tensor(bucket)])
            pipe.recv()
            pipe.send(None)
            if pipe.recv() != [number]:
                raise SystemExit("the receiver has read other bytes")
            pipe.recv()
            times.append((time.perf_counter() - start) * 1e3)
            del bucket
    label = "send, read and drop a new bucket of 512 MiB: ms, the first time and later"
    return {label: f"{times[0]:.1f}, {statistics.median(times[1:]):.1f}"}


def pluggable_pool() -> Any:
    """A pool whose allocator is the application's, as vLLM's sleep mode has."""
    driver, pointer, size_t = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p, ctypes.c_size_t

    def allocate(size: int, device: int, stream: int) -> int | None:
        address = pointer()
        return None if driver.cuMemAlloc_v2(ctypes.byref(address), size_t(size)) else address.value

    def free(address: int, size: int, device: int, stream: int) -> None:
        driver.cuMemFree_v2(pointer(address))

    functions = [
        ctypes.CFUNCTYPE(pointer, size_t, ctypes.c_int, pointer)(allocate),
        ctypes.CFUNCTYPE(None, pointer, size_t, ctypes.c_int, pointer)(free),
    ]
    allocator = torch._C._cuda_customAllocator(
        *(ctypes.cast(it, pointer).value for it in functions)
    )
    pool = torch.cuda.MemPool(allocator)
    KEPT.append((functions, allocator, pool))
    return pool


KEPT: list[object] = []


def cache() -> Figures:
    """vLLM's sum: its share of the device, less the weights, a step's peak and all other memory."""
    total = torch.cuda.mem_get_info()[1]

    def outside_pytorch() -> int:
        torch.cuda.empty_cache()
        return used_bytes() - int(torch.cuda.memory_reserved())

    def step() -> None:
        hidden = block(total / 400).fill_(1)
        for _ in range(8):
            hidden = [block(share * total / 400).fill_(1) for share in (3, 7, 3.5, 1)][-1]
        del hidden

    before, scale = outside_pytorch(), total / 5 / sum(MODEL)
    with torch.cuda.use_mem_pool(pluggable_pool()):
        weights = [block(size * scale) for size in MODEL]
    torch.cuda.reset_peak_memory_stats()
    step()
    room = 0.92 * total - torch.cuda.max_memory_allocated() - (outside_pytorch() - before)
    with torch.cuda.use_mem_pool(pluggable_pool()):
        layers = [block(room // 32).fill_(0) for _ in range(32)]
    step()
    del weights, layers
    return {
        "the KV cache that profiling finds, beside its own sleep mode: GiB": f"{room / GIB:.2f}"
    }


class Turn:
    """70% of the device, held in turns. Under PyTorch's allocator the tensors are made anew."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []

    def __enter__(self) -> None:
        if self.tensors:
            pageloom.wake("turn")
        else:
            with pageloom.tag("turn"):
                self.tensors = [block(torch.cuda.mem_get_info()[1] / 100) for _ in range(70)]
        for each in self.tensors:
            each.fill_(1)

    def __exit__(self, *_: object) -> None:
        if pageloom.torch.is_installed():
            pageloom.sleep("turn", save=False)
        else:
            self.tensors = []
            torch.cuda.empty_cache()


def checksums(weights: list[Any]) -> list[int]:
    return [zlib.crc32(each.cpu().numpy()) for each in weights]


def generate(pipe: Connection) -> None:
    turn, weights = Turn(), [block(size) for size in LAYER]
    while True:
        for weight, new in zip(weights, open_all(pipe), strict=True):
            weight.copy_(new)
        del new
        with turn:
            sums = checksums(weights)
        pipe.send(sums)


def turns() -> Figures:
    with other_process(generate) as pipe:
        turn, weights, rounds = Turn(), [block(size) for size in LAYER], []
        for _ in range(20):
            news = [torch.randint(256, [size], dtype=torch.uint8) for size in LAYER]
            sums, start = checksums(news), time.perf_counter()
            with turn:
                for weight, new in zip(weights, news, strict=True):
                    weight.copy_(new)
            pipe.send([reduce_tensor(each) for each in weights])
            if pipe.recv() != sums:
                raise SystemExit("the generator's weights differ from the trainer's")
            rounds.append((time.perf_counter() - start) * 1e3)
    label = (
        "a trainer and a generator take 70% in turns, with equal weights in 20 rounds: ms a round"
    )
    return {label: f"{statistics.median(rounds):.0f}"}


def answer(order: dict[str, Any]) -> Figures:
    uses: dict[str, Callable[[], Figures]] = {
        "weights": lambda: send(MODEL, f"{len(MODEL)} weights of {sum(MODEL) / GIB:.1f} GiB"),
        "buckets": send_buckets,
        "small_tensors": lambda: send([64 << 10] * 1200, "1,200 tensors of 64 KiB"),
        "cache": cache,
        "turns": turns,
    }
    return uses[order["case"]]()


if __name__ == "__main__":
    serve(answer)

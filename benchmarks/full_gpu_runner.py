"""One process of full_gpu.py. Each job takes its size from the device's free memory."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from runners import serve
from timing import StepTimes, held_per_live, milliseconds, time_steps
from torch import nn
from torch.nn import functional
from transformers import DynamicCache

MIB, GIB = 1 << 20, 1 << 30
WIDTH, LAYER_COUNT, HEAD_COUNT, VOCABULARY = 1024, 24, 8, 128_256
ROWS = 32
# The jobs that train use at most this much. Frozen weights fill the rest of a larger device.
LARGEST_TRAINING_BYTES = 75 * GIB
Figures = dict[str, str]


def free_bytes() -> int:
    return int(torch.cuda.mem_get_info()[0])


def empty(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def of_steps(label: str, times: StepTimes) -> Figures:
    return {label: f"{times}; {held_per_live():.3f}"}


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.attend, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: Any) -> Any:
        parts = self.attend(self.norms[0](hidden)).unflatten(-1, (3, HEAD_COUNT, -1))
        heads = functional.scaled_dot_product_attention(
            *parts.permute(2, 0, 3, 1, 4), is_causal=True
        )
        hidden = hidden + self.mix(heads.transpose(1, 2).flatten(2))
        return hidden + self.down(functional.gelu(self.up(self.norms[1](hidden))))


class Trainer:
    """A decoder with a large vocabulary, whose logits are its largest blocks."""

    def __init__(self) -> None:
        # cuDNN's attention would compile a kernel for each new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        with torch.device("cuda"):
            layers = (Layer() for _ in range(LAYER_COUNT))
            ends = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
            self.model = nn.Sequential(ends[0], *layers, ends[1]).bfloat16()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.frozen: list[Any] = []
        self.step(8)
        peaks = []
        for length in (128, 256):
            torch.cuda.reset_peak_memory_stats()
            self.step(length)
            peaks.append(torch.cuda.max_memory_allocated())
        self.bytes_a_column = (peaks[1] - peaks[0]) / 128
        self.other_bytes = peaks[0] - 128 * self.bytes_a_column
        torch.cuda.empty_cache()

    def loss(self, length: int, rows: int = ROWS) -> Any:
        tokens = torch.randint(VOCABULARY, (rows, length), device="cuda")
        return functional.cross_entropy(self.model(tokens).float().flatten(0, 1), tokens.flatten())

    def step(self, length: int, rows: int = ROWS) -> None:
        self.loss(length, rows).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def longest(self, fills_the_device: bool) -> int:
        """The length at which a step needs 97% of what the job may use."""
        room = free_bytes() + torch.cuda.memory_reserved()
        own = min(LARGEST_TRAINING_BYTES, room if fills_the_device else room // 2)
        if fills_the_device:
            self.frozen = [empty(GIB) for _ in range((room - own) // GIB)]
            own = room - len(self.frozen) * GIB
        return int((0.97 * own - self.other_bytes) / self.bytes_a_column)

    def train(self, lengths: list[int]) -> StepTimes:
        return time_steps(map(self.step, lengths))


def token_budget(label: str, fills_the_device: bool) -> Figures:
    trainer, dice = Trainer(), random.Random(0)
    longest = trainer.longest(fills_the_device)
    return of_steps(label, trainer.train([int(longest * dice.uniform(0.88, 1)) for _ in range(50)]))


def ragged() -> Figures:
    trainer, dice = Trainer(), random.Random(0)
    longest = trainer.longest(fills_the_device=True)
    lengths = [min(longest, 8 + int(longest * dice.lognormvariate(-1.6, 0.85))) for _ in range(110)]
    return of_steps(
        "training on ragged batches, a few of which fill the GPU", trainer.train(lengths)
    )


def decode() -> Figures:
    """Each token replaces the 64 tensors of the cache by longer ones."""
    step_count, rows = 60, 128
    length = int(0.96 * free_bytes() / 65 / (rows * WIDTH * 2)) - step_count
    cache = DynamicCache()

    def extend(by: int) -> None:
        for layer in range(32):
            new = torch.empty(
                rows, HEAD_COUNT, by, WIDTH // HEAD_COUNT, dtype=torch.half, device="cuda"
            )
            cache.update(new, new, layer)

    extend(length)
    times = time_steps(map(extend, [1] * step_count))
    return of_steps("decoding with the KV cache of transformers, which fills the GPU", times)


def chat() -> Figures:
    """A step is 50 requests. Each makes one of 96 caches longer by a copy, or starts it again."""
    dice, width = random.Random(0), int(0.8 * free_bytes() / (96 * 2100) / 2) // 1024 * 1024
    weights = torch.zeros(1024, width, dtype=torch.half, device="cuda")
    caches = [weights.new_empty(dice.randint(64, 3600), width) for _ in range(96)]

    def steps() -> Iterator[None]:
        for _ in range(110):
            for _ in range(50):
                index = dice.randrange(len(caches))
                new = weights.new_zeros(dice.randint(16, 512), 1024) @ weights
                goes_on = len(caches[index]) <= dice.randint(2000, 6000)
                caches[index] = torch.cat([caches[index], new]) if goes_on else new
                # A server reads each answer before it goes on.
                new[0, 0].item()
            yield

    return of_steps("a chat server whose 96 caches grow by copying", time_steps(steps()))


def lifetimes() -> Figures:
    dice, streams = random.Random(0), [torch.cuda.Stream() for _ in range(4)]
    requests = [
        (dice.randrange(128), dice.choice(streams), dice.randint(MIB, 60 * MIB))
        for _ in range(5000)
    ]

    def one_pass() -> None:
        live = {}
        for slot, stream, size in requests:
            torch.cuda.set_stream(stream)
            live[slot] = empty(size)

    times = StepTimes([milliseconds(one_pass) for _ in range(50)])
    return of_steps("four streams that keep 1 to 60 MiB for random times", times)


def trims() -> Figures:
    trainer = Trainer()
    length = int(0.8 * trainer.longest(fills_the_device=True))

    def one_round() -> None:
        for _ in range(3):
            trainer.step(length)
        torch.cuda.empty_cache()
        with torch.no_grad():
            trainer.loss(length)
        torch.cuda.empty_cache()

    taken = statistics.median(milliseconds(one_round) for _ in range(3))
    return {"three steps and an evaluation, with `empty_cache()` after each: ms": f"{taken:.0f}"}


def batch_search() -> Figures:
    trainer = Trainer()
    trainer.longest(fills_the_device=True)
    bounds = [0, 512]

    def search() -> None:
        while bounds[1] - bounds[0] > 1:
            rows = sum(bounds) // 2
            try:
                trainer.step(128, rows)
                bounds[0] = rows
            except torch.OutOfMemoryError:
                bounds[1] = rows
            trainer.optimizer.zero_grad()
            torch.cuda.empty_cache()

    taken = milliseconds(search)
    return {"a search for the largest batch: ms, and that batch": f"{taken:.0f}, {bounds[0]}"}


def loading() -> Figures:
    layer = [32 * MIB, 8 * MIB, 8 * MIB, 32 * MIB, 112 * MIB, 112 * MIB, 112 * MIB, 8192, 8192]
    sizes = layer * int(min(60e9, 0.8 * free_bytes()) / sum(layer))
    weights: list[Any] = []

    def delete() -> None:
        weights.clear()
        torch.cuda.empty_cache()

    taken = (
        milliseconds(lambda: weights.extend(empty(size).zero_() for size in sizes)),
        milliseconds(delete),
    )
    label = f"loading {sum(sizes) / 1e9:.0f} GB in the shapes of an 8B model, and deleting it: ms"
    return {label: f"{taken[0]:.0f}, {taken[1]:.0f}"}


def queued_work() -> Figures:
    def on_the_host(action: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1e3

    def replace() -> None:
        blocks.clear()
        blocks.append(empty(3 * MIB))

    torch.cuda._sleep(1)
    blocks = [empty(int(0.7 * free_bytes()))]
    replacing = on_the_host(replace)
    blocks.clear()
    torch.cuda.empty_cache()
    blocks.append(empty(free_bytes() - 512 * MIB))
    label = "behind 0.5 s of work, a free and a request; a free at the GPU's end: ms on the host"
    return {label: f"{replacing:.2f}; {on_the_host(blocks.clear):.2f}"}


def answer(order: dict[str, Any]) -> Figures:
    jobs: dict[str, Callable[[], Figures]] = {
        "token_budget": lambda: token_budget(
            "training on 88% to 100% of the tokens that fit", True
        ),
        "half_empty": lambda: token_budget("the same, with the GPU half empty", False),
        "ragged": ragged,
        "decode": decode,
        "chat": chat,
        "lifetimes": lifetimes,
        "trims": trims,
        "batch_search": batch_search,
        "loading": loading,
        "queued_work": queued_work,
    }
    try:
        return jobs[order["case"]]()
    except torch.OutOfMemoryError:
        return {f"`{order['case']}`": "out of memory"}


if __name__ == "__main__":
    # The device is opened only after the order, so processes that wait take none of its memory.
    serve(answer)

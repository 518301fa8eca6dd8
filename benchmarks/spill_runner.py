"""One process of spill.py."""

import contextlib
import statistics
import time
from collections.abc import Iterable
from typing import Any

import pageloom
import torch
import transformers
from job_runner import checksum
from jobs import GPU, Steps, fit_language, llama, tokens
from runners import serve

STEPS, ONE_IN, BATCH, USUAL, LONG = 200, 50, 16, 640, 1024


def timed(steps: Iterable[Any]) -> tuple[list[float], str]:
    seconds, losses, start = [], [], time.perf_counter()
    for loss in steps:
        losses.append(loss.cpu())
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return seconds, checksum(losses)


def batches(order: dict[str, Any]) -> dict[str, Any]:
    cap = int(order["peak"] / order["need"]) if "need" in order else None
    if "spill" in order:
        ahead = int(1.1 * (order["peak"] - cap)) if cap and order.get("ahead") else 0
        pageloom.configure(spill=order["spill"], spill_ahead=ahead)
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    with GPU:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    lengths = [LONG if step % ONE_IN == ONE_IN // 2 else USUAL for step in range(STEPS)]
    try:
        seconds, digest = timed(fit_language(model, BATCH, lengths, mixed=True))
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    if cap and torch.cuda.max_memory_reserved() > cap:
        return {"error": "passes the cap"}
    # The first steps load kernels. The others all come after a long one.
    after = list(zip(seconds, lengths, strict=True))[ONE_IN // 2 :]
    others = [each for each, length in after if length == USUAL]
    return {
        "other": statistics.mean(others),
        "median": statistics.median(others),
        "long": statistics.mean(each for each, length in after if length == LONG),
        "whole": sum(seconds[2:]),
        "checksum": digest,
        "allocated": torch.cuda.max_memory_allocated(),
        "spilled": torch.cuda.memory_stats().get("spilled_bytes.all.peak", 0),
    }


def offload(model: Any) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    for part in [*model.model.layers, model]:
        fully_shard(part, offload_policy=CPUOffloadPolicy())


def optimizer_state(order: dict[str, Any]) -> dict[str, Any]:
    model = llama(19).float()
    if order.get("place") == "offload":
        offload(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def steps() -> Steps:
        for _ in range(8):
            ids = tokens(4, 1024)
            with torch.autocast("cuda", dtype=torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            is_tagged = order.get("place") == "tag"
            with pageloom.tag("state", on_host=True) if is_tagged else contextlib.nullcontext():
                optimizer.step()
            optimizer.zero_grad()
            yield loss.detach()

    seconds, digest = timed(steps())
    return {
        "seconds": seconds[2:],
        "checksum": digest,
        "state": 2 * sum(each.numel() * each.element_size() for each in model.parameters()),
        "reserved": torch.cuda.max_memory_reserved(),
    }


def answer(order: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    return batches(order) if order["case"] == "batches" else optimizer_state(order)


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    serve(answer)

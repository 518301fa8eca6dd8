"""Makes memory snapshots of made-up jobs, in the shape that PyTorch writes.

Run as a program, it writes tiny.pickle beside itself, which the fuzzer starts from.
"""

import pickle
from pathlib import Path
from typing import Any

MIB = 1 << 20
Dict = dict[str, Any]


class Job:
    """A job under a small caching allocator: best fit, with splits and merges, by stream."""

    def __init__(self, device_bytes: int = 1 << 40, device: int = 0) -> None:
        self.device, self.device_bytes = device, device_bytes
        self.segments: list[Dict] = []
        self.history: list[Dict] = []
        self.live_bytes = self.peak_live_bytes = self.held_bytes = self.peak_held_bytes = 0
        self._time_us = 1_700_000_000_000_000
        self._next_address = 0x7F00_0000_0000
        self._owners: dict[int, tuple[Dict, Dict]] = {}
        self._frames: dict[str, Dict] = {}

    def allocate(self, size: int, *stack: str, stream: int = 0) -> int:
        """Returns the address. A frame is "file:line:name", and the innermost comes first."""
        frames = [self._frame(frame) for frame in stack]
        rounded = -(-size // 512) * 512
        kind = "small" if size <= MIB else "large"
        fits = [
            (segment, block)
            for segment in self.segments
            if (segment["stream"], segment["segment_type"]) == (stream, kind)
            for block in segment["blocks"]
            if block["state"] == "inactive" and block["size"] >= rounded
        ]
        segment, block = min(
            fits or [self._grow(size, kind, stream, frames)], key=lambda fit: int(fit[1]["size"])
        )
        if block["size"] > rounded:
            rest = _idle(block["address"] + rounded, block["size"] - rounded)
            segment["blocks"].insert(segment["blocks"].index(block) + 1, rest)
        block.update(size=rounded, requested_size=size, state="active_allocated", frames=frames)
        self._owners[block["address"]] = segment, block
        self._record("alloc", block["address"], size, stream, frames)
        self.live_bytes += size
        self.peak_live_bytes = max(self.peak_live_bytes, self.live_bytes)
        return int(block["address"])

    def free(self, address: int) -> None:
        segment, block = self._owners.pop(address)
        size = block["requested_size"]
        for action in "free_requested", "free_completed":
            self._record(action, address, size, segment["stream"], block["frames"])
        self.live_bytes -= size
        block.update(_idle(address, block["size"]))
        merged: list[Dict] = []
        for each in segment["blocks"]:
            if merged and merged[-1]["state"] == each["state"] == "inactive":
                merged[-1]["size"] += each["size"]
            else:
                merged.append(each)
        segment["blocks"] = merged

    def snapshot(self, last_entries: int | None = None) -> Dict:
        history = self.history if last_entries is None else self.history[-last_entries:]
        return {
            "segments": self.segments,
            "device_traces": [*([] for _ in range(self.device)), history],
            "allocator_settings": {"max_split_size": -1, "garbage_collection_threshold": 0.0},
            "external_annotations": [{"name": "step", "stage": "START", "device": self.device}],
        }

    def _grow(self, size: int, kind: str, stream: int, frames: list[Dict]) -> tuple[Dict, Dict]:
        total = 20 * MIB if MIB < size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
        if self.held_bytes + total > self.device_bytes:
            self._release_idle_segments()
        if self.held_bytes + total > self.device_bytes:
            self._record("oom", self.device_bytes - self.held_bytes, size, stream, frames)
            raise MemoryError
        address, self._next_address = self._next_address, self._next_address + total
        block = _idle(address, total)
        segment = {
            "device": self.device,
            "address": address,
            "total_size": total,
            "stream": stream,
            "segment_type": kind,
            "segment_pool_id": (0, 0),
            "is_expandable": False,
            "frames": frames,
            "blocks": [block],
        }
        self.segments.append(segment)
        self._record("segment_alloc", address, total, stream, frames)
        self.held_bytes += total
        self.peak_held_bytes = max(self.peak_held_bytes, self.held_bytes)
        return segment, block

    def _release_idle_segments(self) -> None:
        for segment in list(self.segments):
            if all(block["state"] == "inactive" for block in segment["blocks"]):
                self.segments.remove(segment)
                self.held_bytes -= segment["total_size"]
                self._record(
                    "segment_free", segment["address"], segment["total_size"], segment["stream"], []
                )

    def _frame(self, text: str) -> Dict:
        filename, line, name = text.split(":", 2)
        return self._frames.setdefault(
            text, {"name": name, "filename": filename, "line": int(line)}
        )

    def _record(self, action: str, place: int, size: int, stream: int, frames: list[Dict]) -> None:
        self._time_us += 100 + size // 100_000
        self.history.append(
            {
                "action": action,
                "device_free" if action == "oom" else "addr": place,
                "size": size,
                "stream": stream,
                "time_us": self._time_us,
                "frames": frames,
            }
        )


def _idle(address: int, size: int) -> Dict:
    return {
        "address": address,
        "size": size,
        "requested_size": 0,
        "state": "inactive",
        "frames": [],
    }


def training(device_bytes: int, lengths: list[int], layers: int = 24) -> Job:
    """A transformer's training steps on sequences of those lengths, until memory runs out."""
    job, width = Job(device_bytes), 2048
    module = "site-packages/torch/nn/modules/module.py:1790:_call_impl"

    def step(length: int) -> None:
        tokens, kept = 8 * length, []
        forward = (module, "model.py:118:forward", module, "train.py:52:train_step")
        for _ in range(layers):
            scores = job.allocate(tokens * length * 32, "model.py:41:attention", *forward)
            kept.append(job.allocate(tokens * width * 6, "model.py:47:attention", *forward))
            kept.append(job.allocate(tokens * 8, "model.py:22:layer_norm", *forward))
            job.free(scores)
            kept.append(job.allocate(tokens * width * 8, "model.py:73:mlp", *forward))
        kept.append(job.allocate(tokens * 32000 * 2, "model.py:124:lm_head", *forward[2:]))
        kept.append(job.allocate(tokens * 32000 * 4, "train.py:31:cross_entropy", forward[3]))
        for address in reversed(kept):
            gradient = job.allocate(tokens * width * 4, "train.py:55:backward")
            job.free(address)
            job.free(gradient)

    for _ in range(layers):
        for size in 6 * width**2, 2 * width**2, 8 * width**2, 8 * width**2, 4 * width:
            job.allocate(size, "model.py:96:build", "train.py:80:main")
            job.allocate(
                2 * size, "site-packages/torch/optim/adam.py:178:_init", "train.py:84:main"
            )
    try:
        for length in lengths:
            step(length)
    except MemoryError:
        pass
    return job


if __name__ == "__main__":
    tiny = Job(6 * MIB)
    first = tiny.allocate(3 * MIB // 4, "a.py:1:f", "a.py:1:f")
    tiny.allocate(100, "a.py:2:g", "a.py:1:f", stream=7)
    tiny.free(first)
    tiny.allocate(9, "a.py:2:g")
    Path(__file__).with_name("tiny.pickle").write_bytes(pickle.dumps(tiny.snapshot(5), 4))

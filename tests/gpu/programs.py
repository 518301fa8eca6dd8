"""Seeded programs on several streams, and their runs with each stream late in turn.

Usage: programs.py native|pageloom|stream-order SEED...

It needs the stand-in runtime. For each seed it prints a line of JSON: the seed, and what the
program has read in each schedule. `stream-order` is Pageloom without the setting `device_order`.
"""

import ctypes
import json
import os
import random
import sys

MIB = 1 << 20
SIZES = [4096, MIB // 2, 2 * MIB, 3 * MIB, 6 * MIB, 11 * MIB]
# The last stream never allocates.
STREAMS = range(4)
# In each schedule, the streams whose work runs only when something waits for it.
SCHEDULES = [[], *([stream] for stream in STREAMS), list(STREAMS)]
STEPS, SAMPLES = 24, 8


class Generator:
    """Writes a program as a careful user of PyTorch would, who now and then forgets a wait."""

    def __init__(self, seed):
        self.random, self.steps = random.Random(seed), []
        # Each live tensor's size, own stream, and the streams that have used it.
        self.live, self.count = {}, 0
        # For each stream, those that may still use a block that it has freed.
        self.users_of_freed = {stream: set() for stream in STREAMS}
        choices = [self.allocate] * 5 + [self.read, self.free, self.read_and_free] * 2
        choices += [self.copy, self.read_and_free, self.empty_cache, self.cap]
        for _ in range(STEPS):
            self.random.choice(choices if self.live else [self.allocate])()

    def wait(self, stream, others, may_forget=False):
        for other in sorted(set(others) - {stream}):
            if not (may_forget and self.random.random() < 0.03):
                self.steps.append(("wait", stream, other))

    def allocate(self):
        name, size = self.count, self.random.choice(SIZES)
        stream = self.random.choice(STREAMS[:-1])
        self.count += 1
        # PyTorch may give a stream any block that it has freed. Which one is no promise.
        self.wait(stream, self.users_of_freed[stream])
        self.users_of_freed[stream].clear()
        self.steps += [("allocate", name, size, stream), ("fill", name, 1 + name, stream)]
        self.live[name] = size, stream, {stream}

    def use(self, name, stream):
        self.wait(stream, self.live[name][2], may_forget=True)
        self.live[name][2].add(stream)

    def read(self):
        name, stream = self.random.choice(list(self.live)), self.random.choice(STREAMS)
        self.use(name, stream)
        self.steps.append(("read", name, stream))
        return name

    def copy(self):
        target, source = (self.random.choice(list(self.live)) for _ in range(2))
        if target != source:
            stream = self.random.choice(STREAMS)
            self.use(target, stream)
            self.use(source, stream)
            self.steps.append(("copy", target, source, stream))

    def free(self, name=None):
        name = self.random.choice(list(self.live)) if name is None else name
        _, own, users = self.live.pop(name)
        for user in sorted(users - {own}):
            if self.random.random() < 0.25:
                self.steps.append(("record_stream", name, user))
            else:
                self.users_of_freed[own].add(user)
        self.steps.append(("free", name))

    def read_and_free(self):
        self.free(self.read())

    def empty_cache(self):
        self.steps.append(("empty_cache",))

    def cap(self):
        live = sum(size for size, _, _ in self.live.values())
        self.steps.append(("cap", live + self.random.randrange(48, 96) * MIB))


class Runner:
    def __init__(self, torch):
        self.torch = torch
        self.streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in STREAMS[1:])]
        self.total = torch.cuda.mem_get_info()[1]
        self.results = torch.empty((STEPS, SAMPLES), dtype=torch.uint8, device="cuda")

    def run(self, steps, late):
        cuda, self.tensors, self.read_count = self.torch.cuda, {}, 0
        self.results.fill_(0)
        cuda.synchronize()
        try:
            for name, *arguments in steps:
                ctypes.CDLL(None).stand_in_pause(True)
                getattr(self, name)(*arguments)
                for stream in set(STREAMS) - set(late):
                    self.streams[stream].synchronize()
        except self.torch.OutOfMemoryError:
            return "out of memory"
        finally:
            cuda.synchronize()
            self.tensors.clear()
            cuda.set_per_process_memory_fraction(1.0)
            cuda.empty_cache()
        return self.results[: self.read_count].cpu().tolist()

    def on(self, stream):
        return self.torch.cuda.stream(self.streams[stream])

    def allocate(self, name, size, stream):
        with self.on(stream):
            self.tensors[name] = self.torch.empty(size, dtype=self.torch.uint8, device="cuda")

    def fill(self, name, byte, stream):
        with self.on(stream):
            self.tensors[name].fill_(byte)

    def read(self, name, stream):
        tensor, row = self.tensors[name], self.results[self.read_count]
        self.read_count += 1
        with self.on(stream):
            for sample in range(SAMPLES):
                at = (len(tensor) - 1) * sample // (SAMPLES - 1)
                row[sample : sample + 1].copy_(tensor[at : at + 1])

    def copy(self, target, source, stream):
        size = min(len(self.tensors[target]), len(self.tensors[source]))
        with self.on(stream):
            self.tensors[target][:size].copy_(self.tensors[source][:size])

    def wait(self, stream, other):
        self.streams[stream].wait_stream(self.streams[other])

    def record_stream(self, name, stream):
        self.tensors[name].record_stream(self.streams[stream])

    def free(self, name):
        del self.tensors[name]

    def empty_cache(self):
        self.torch.cuda.empty_cache()

    def cap(self, size):
        self.torch.cuda.set_per_process_memory_fraction(size / self.total)


def main(allocator, *seeds):
    import torch

    if allocator != "native":
        import pageloom

        if allocator == "stream-order":
            pageloom._native.require_device_order = lambda: None
        pageloom.torch.install()
    runner = Runner(torch)
    for seed in map(int, seeds):
        steps = Generator(seed).steps
        try:
            print(json.dumps([seed, [runner.run(steps, late) for late in SCHEDULES]]), flush=True)
        except torch.AcceleratorError as error:
            print(json.dumps([seed, str(error).partition("\n")[0]]), flush=True)
            # The device is lost, so no later program can run.
            os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

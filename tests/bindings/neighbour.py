"""One process on a shared device. It runs each line of its input, and prints the value as JSON."""

import contextlib
import ctypes
import json
import os
import random
import sys
import threading
import time

import pageloom

MIB = 1 << 20
allocator = pageloom.Allocator()
# Each buffer, with the byte that it is filled with.
blocks = {}
turns = []


def write(name, byte):
    buffer, _ = blocks[name]
    ctypes.memset(buffer.address, byte, buffer.size)
    blocks[name] = buffer, byte


def allocate(name, mib, byte=1):
    blocks[name] = allocator.allocate(int(mib * MIB)), None
    write(name, byte)


def free(name):
    del blocks[name]


def check():
    """The stand-in's device addresses are the host's too."""
    for buffer, byte in blocks.values():
        for offset in [*range(0, buffer.size - 64, MIB // 2), buffer.size - 64]:
            assert ctypes.string_at(buffer.address + offset, 64) == bytes([byte]) * 64
    return True


def begin(**options):
    turn = pageloom.turn(**options)
    turn.__enter__()
    turns.append(turn)


def end():
    turns.pop().__exit__()


def mib(figure):
    return getattr(allocator.stats(), f"{figure}_bytes") // MIB


def fork():
    """The child is in no turn, and leaves without harm to its parent."""
    if (child := os.fork()) == 0:
        with pageloom.turn():
            sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def overlap():
    """Starts threads of which at least one would always be in a turn."""

    def loop(seconds):
        while True:
            with pageloom.turn():
                time.sleep(seconds)

    for seconds in [0.031, 0.047, 0.071]:
        threading.Thread(target=loop, args=[seconds], daemon=True).start()
    time.sleep(0.3)


def at_random(seed, rounds, most_mib):
    """Changes its blocks in each turn. Says whether any of its pages has been on the host."""
    choose, is_open = random.Random(seed), False
    # Opening the device needs a free page, and the others can fill the device for a moment.
    while not is_open:
        with contextlib.suppress(pageloom.OutOfMemoryError):
            is_open = mib("live") == 0
    for _ in range(rounds):
        time.sleep(choose.random() / 50)
        try:
            with pageloom.turn():
                assert mib("live_host") == 0 and check()
                for name in choose.sample(sorted(blocks), len(blocks) // 3):
                    free(name)
                while mib("live") + (size := choose.choice([0.1, 3, 5, 9, 22, 70])) < most_mib:
                    allocate(choose.random(), size, choose.randrange(256))
                if choose.random() < 0.1:
                    fork()
        except pageloom.OutOfMemoryError as error:
            # A neighbour is stopped, or two turns have each needed the other's pages.
            assert "process" in str(error), error
    with pageloom.turn(at_once=True):
        check()
    return mib("held_host") > 0


for line in sys.stdin:
    try:
        print(json.dumps(eval(line)), flush=True)
    except pageloom.Error as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), flush=True)

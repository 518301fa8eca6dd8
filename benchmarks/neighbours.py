"""Pairs of PyTorch programs on one GPU that cannot hold both. It needs the wheel and PyTorch."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from replays import print_header, print_row

GIB = 1 << 30


class Program:
    """A process of neighbour_runner.py, whose functions are called by name."""

    def __init__(self, has_pageloom: bool) -> None:
        launcher = ["-m", "pageloom", "run"] if has_pageloom else []
        words = [sys.executable, *launcher, str(Path(__file__).with_name("neighbour_runner.py"))]
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __call__(self, *call: object) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps(call).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def end(self) -> None:
        self.process.communicate()


def bursts(pair: list[Program], name: str) -> bool:
    outcomes = [program("burst") for program in pair * 2]
    print_row([f"two programs whose bursts need 70% each, {name}: ms", ", ".join(outcomes)])
    for program in pair:
        program.end()
    return "out of memory" not in outcomes


def turns(pair: list[Program], rounds: int) -> bool:
    alone = []
    for seed, program in enumerate(pair):
        program("load", seed)
        alone.append([program("step")["result"] for _ in range(rounds)])
        if seed == 0:
            print_row(["a turn when nothing has moved: µs", f"{program('empty_turns'):.1f}"])
            whole = program("sleep_and_wake")
        program("unload")

    for seed, program in enumerate(pair):
        program("load", seed)
    steps = [[program("step") for program in pair] for _ in range(rounds)]
    is_right = [[step[number]["result"] for step in steps] for number in range(2)] == alone
    later = [step for both in steps[1:] for step in both]
    moved = statistics.median_low(step["moved"] for step in later)
    pair[0]("unload")
    pair[1]("unload")
    figures = {
        f"two programs keep 60% each, for {rounds} rounds: the results of each alone": is_right,
        "a switch moves, each way: GiB": f"{moved / GIB:.1f}",
        "the first switch, which creates host pages: s": f"{steps[0][0]['seconds']:.2f}",
        "a later switch: s": f"{statistics.median(step['seconds'] for step in later):.2f}",
        "a bare copy of those bytes, both ways at once: s": f"{pair[0]('bare_copy', moved):.2f}",
        "a whole sleep and wake of one program, the second time: s": f"{whole:.2f}",
    }
    for label, figure in figures.items():
        print_row([label, str(figure)])
    for program in pair:
        program.end()
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    rounds = parser.parse_args().rounds
    # All start at once, since their imports take long. None uses the GPU before its first call.
    pairs = [[Program(has_pageloom) for _ in range(2)] for has_pageloom in (False, True, True)]
    print_header(["", ""])
    bursts(pairs[0], "PyTorch default")
    return int(not all([bursts(pairs[1], "Pageloom"), turns(pairs[2], rounds)]))


if __name__ == "__main__":
    sys.exit(main())

"""Fresh processes, one for each of PyTorch's allocators and each thing that is measured."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replays import print_header, print_row

# The setting of each. Pageloom is installed by `pageloom run`.
ALLOCATORS = {
    "PyTorch default": "",
    "Pageloom": "",
    "PyTorch expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}
MODES = ["PyTorch default", "PyTorch expandable", "Pageloom"]


class Runner:
    """A process of `script`. Start all at once, since their imports take longer than their work."""

    def __init__(self, script: str, allocator: str, seconds: int) -> None:
        self.seconds = seconds
        launcher = ["-m", "pageloom", "run"] if allocator == "Pageloom" else []
        variables = {
            "PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator],
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "TRANSFORMERS_VERBOSITY": "error",
            "PYTHONWARNINGS": "ignore",
        }
        self.process = subprocess.Popen(
            [sys.executable, *launcher, Path(__file__).with_name(script)],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self) -> None:
        if not (self.process.stdout and self.process.stdout.readline()):
            raise SystemExit("a benchmark's process did not start")

    def run(self, **order: object) -> dict[str, Any]:
        try:
            answer, _ = self.process.communicate(json.dumps(order) + "\n", self.seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return {"error": "too slow"}
        return json.loads(answer) if answer else {"error": "crashed"}


def start_runners(
    script: str, cases: list[str], allocators: list[str], seconds: int
) -> dict[str, dict[str, Runner]]:
    """Each process may take `seconds` for its answer."""
    runners = {case: {name: Runner(script, name, seconds) for name in allocators} for case in cases}
    for each in runners.values():
        for runner in each.values():
            runner.wait_until_ready()
    return runners


def print_figures(runners: dict[str, dict[str, Runner]], **order: object) -> int:
    """Runs each in turn, with a row for each figure of theirs. Returns 1 if one has failed."""
    print_header(["", *next(iter(runners.values()))])
    has_failed = False
    for case, each in runners.items():
        answers = [runner.run(case=case, **order) for runner in each.values()]
        has_failed |= any("error" in answer for answer in answers)
        for figure in dict.fromkeys(figure for answer in answers for figure in answer):
            print_row([figure, *(answer.get(figure, "") for answer in answers)])
    return int(has_failed)


def serve(answer: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """A runner's own side: it says that it is ready, reads one order as JSON, and answers it."""
    answers, sys.stdout = sys.stdout, sys.stderr
    print("{}", file=answers, flush=True)
    print(json.dumps(answer(json.loads(input()))), file=answers, flush=True)

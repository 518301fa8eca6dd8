#!/usr/bin/env python3
"""Runs the device tests and verified replays on every row that this machine has, and prints a
table. With CI set in the environment, a missing row that needs no hardware is a failure."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COLUMNS = ["conformance", "segment", "allocator", "resources", "driver", "other", "replay"]
EXAMPLES = ["pool_manager", "reservation_alias", "shared_pool"]
OUTCOMES = {"ok": "passed", "FAILED": "failed", "ignored": "skipped"}
MISSING = 77
TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class Row:
    name: str
    # The rows of ci/row that it runs in, outermost first.
    setups: tuple[str, ...]
    # The start of its tests' names.
    tests: str
    replay_flags: tuple[str, ...] = ()
    stand_in: bool = False
    optional: bool = False
    quirk: str = ""


ROWS = [
    Row("host", ("host",), "host::"),
    Row("host-no-aliasing", ("host",), "host_without_aliasing::", ("--no-aliasing",)),
    Row("cuda", ("cuda",), "cuda::", stand_in=True),
    Row("hip", ("hip",), "hip::", stand_in=True),
    # Its unmap does not wait for every stream, so only this row can show a missing fence.
    Row("hip-7.1", ("hip",), "hip::", stand_in=True, quirk="null-stream-paging"),
    Row("amd-runtime", ("amd-runtime",), ""),
    # With CUDA's stand-in too, for the test of two vendors in one process.
    Row("level-zero", ("cuda", "level-zero"), "level_zero::", stand_in=True),
    Row("sycl-v1", ("cuda", "sycl-v1"), "sycl::", stand_in=True),
    Row("sycl-v2", ("cuda", "sycl-v2"), "sycl::", stand_in=True),
    Row("oldest-sycl", ("cuda", "oldest-sycl"), "sycl::", stand_in=True),
    Row("sycl-cuda", ("cuda", "sycl-cuda"), "sycl::", stand_in=True),
    Row("intel-driver", ("intel-driver",), "level_zero::driver::", optional=True),
    Row("cuda-gpu", ("cuda-gpu",), "cuda::", optional=True),
    Row("hip-on-nvidia-gpu", ("hip-on-nvidia-gpu",), "hip::", optional=True),
    Row("sycl-gpu", ("sycl-gpu",), "sycl::", optional=True),
]

# For each row, what `pageloom devices` must find out about a driver with each quirk.
QUIRKS = {
    "cuda": {
        "false-rdma": "known fault: it claims GPUDirect RDMA",
        "full-node": "host pages yes",
        "forbidden-node": "host pages yes",
    },
    "hip": {
        "summed-access": "uses plain allocations",
        "late-release": "uses plain allocations",
        "lost-writes": "uses plain allocations",
        "rdna": "aliasing no",
        "hip-6": "not available: the HIP runtime is too old",
    },
    "level-zero": {"wide-addresses": "driver: Intel's", "overcommit": "64 GiB free"},
    "sycl-v2": {"wide-addresses": "driver: Intel's"},
    "sycl-cuda": {
        "no-aliasing": "aliasing no, enforced read-only yes",
        "no-set-access": "aliasing yes, enforced read-only no",
        "wide-access": "aliasing yes, enforced read-only no",
        "integrated": "64 GiB shared with the host",
        "no-gpu": "not available: the SYCL runtime finds no GPU with virtual memory "
        "(OpenCL adapter: none; HIP adapter: urPlatformGet failed",
    },
}


@dataclass
class Run:
    """One row, and what has come of it so far."""

    row: Row
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    held_per_live: dict[str, str] = field(default_factory=dict)

    def add(self, column: str, outcome: str, reason: str = "") -> None:
        self.counts[column, outcome] += 1
        if outcome != "passed":
            self.reasons[f"{outcome}: {reason.strip()}"] += 1

    def judge(self, column: str, name: str, problem: str | None) -> None:
        self.add(column, "failed" if problem else "passed", f"{name}: {problem}")

    def lack(self, column: str, reason: str) -> None:
        required = bool(os.environ.get("CI")) and not self.row.optional
        self.add(column, "failed" if required else "skipped", reason)

    def execute(self, *command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
        wrappers = [word for setup in self.row.setups for word in (ROOT / "ci/row", setup)]
        words = [str(word) for word in (*wrappers, *command)]
        try:
            return subprocess.run(
                words,
                env=os.environ
                | {"STAND_IN_REPORT": "1", "STAND_IN_QUIRK": self.row.quirk}
                | variables,
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            return subprocess.CompletedProcess(words, -1, "", str(error))

    def problem_of(self, done: subprocess.CompletedProcess[str], keeps: bool = False) -> str | None:
        """What went wrong in a program: its failure, or a leak or a misuse on a stand-in. A
        program that `keeps` memory until it exits does not leak it."""
        if done.returncode:
            return f"status {done.returncode}: {done.stderr[-2000:]}"
        if self.row.stand_in and "stand-in: at exit:" not in done.stderr:
            return "the stand-in gave no report"
        counted = "misuses" if keeps else "reservations|memories|mappings|misuses"
        left = re.findall(rf"\b(?:{counted})=[1-9]\d*", done.stderr)
        return f"the stand-in counted {' '.join(left)}" if left else None

    def cell(self, column: str) -> str:
        counts = [(self.counts[column, outcome], outcome) for outcome in OUTCOMES.values()]
        return ", ".join(f"{count} {outcome}" for count, outcome in counts if count) or "-"


def build() -> dict[tuple[str, str], Path]:
    """Builds the workspace, and returns its programs by their kind and name."""
    output = subprocess.run(ROOT / "ci/build", stdout=subprocess.PIPE, text=True, check=True).stdout
    programs = {}
    for message in map(json.loads, output.splitlines()):
        if program := message.get("executable"):
            programs[message["target"]["kind"][0], message["target"]["name"]] = Path(program)
    return programs


def run_tests(run: Run, tests: Path) -> None:
    done = run.execute(tests, "--color=never", run.row.tests)
    pattern = r"^test \w+::(\w+)::(\S+) +\.\.\. (ok|FAILED|ignored)(?: \((.*)\))?$"
    results = re.findall(pattern, done.stdout, re.MULTILINE)
    for suite, name, word, reason in results:
        column = suite if suite in COLUMNS else "other"
        run.add(column, OUTCOMES[word], reason or f"{suite}::{name}")
    if done.returncode or not results:
        print(done.stdout.partition("\nfailures:")[2], done.stderr, file=sys.stderr)
        if all(word != "FAILED" for _, _, word, _ in results):
            run.add("other", "failed", f"status {done.returncode} after {len(results)} tests")


def run_replays(run: Run, pageloom: Path, trace: Path) -> None:
    """With prompt work, a trace must stay within its target. With late work, under its cap."""
    name = trace.name.removesuffix(".csv.gz")
    command = [str(pageloom), "replay", str(trace), "--verify", "--json", "--passes=3"]
    command += run.row.replay_flags
    # By default, the slack of a trace whose remapping goes on would grow past any target.
    prompt = run.execute(*command, "--conf=max_slack=2%", STAND_IN_LAG="0")
    if problem := run.problem_of(prompt):
        run.judge("replay", name, problem)
        return
    report = json.loads(prompt.stdout)
    ratio = report["peak_held_bytes"] / report["peak_live_bytes"]
    target, cap = (1.03, "1.02x") if report["peak_live_bytes"] > 8 << 30 else (1.10, "1.10x")
    run.held_per_live[name] = f"{ratio:.3f}"
    # A real GPU's work cannot be made prompt.
    over = ratio > target and not run.row.name.endswith("-gpu")
    run.judge("replay", name, f"held {ratio:.3f} times live, over {target}" if over else None)

    lag = ["--lag=200"] if run.row.setups == ("host",) else []
    late = run.execute(*command, f"--cap={cap}", *lag)
    run.judge("replay", f"{name} under {cap}", run.problem_of(late))


def run_example(run: Run, example: Path) -> None:
    done = run.execute(example)
    if done.stdout.startswith("skipped: "):
        run.add("resources", "skipped", done.stdout.removeprefix("skipped: "))
    else:
        # Its default pool is the process's shared allocator, which is never dropped.
        keeps = example.name.startswith("pool_manager")
        run.judge("resources", example.name, run.problem_of(done, keeps))


def run_quirks(run: Run, pageloom: Path) -> None:
    for quirk, expected in QUIRKS.get(run.row.name, {}).items():
        listing = run.execute(pageloom, "devices", STAND_IN_QUIRK=quirk).stdout
        backend = run.row.tests.removesuffix("::").replace("_", "-")
        found = re.findall(rf"^{backend}:.*(?:\n .*)*", listing, re.MULTILINE)[0]
        run.judge("other", f"devices with {quirk}", None if expected in found else listing)
        if "not available" not in expected:
            check = run.execute(pageloom, "check", STAND_IN_QUIRK=quirk)
            run.judge("other", f"check with {quirk}", run.problem_of(check))


def run_under_valgrind(run: Run, tests: Path) -> None:
    """Intel's first adapter reads freed memory in a wait for an event of a released queue."""
    if shutil.which("valgrind") is None:
        run.lack("other", "the check for a use after free needs valgrind")
        return
    flags = ["--quiet", "--error-exitcode=1", "--undef-value-errors=no"]
    flags.append(f"--suppressions={ROOT}/tests/loader.supp")
    done = run.execute("valgrind", *flags, tests, "sycl::conformance::work_outlives_its_stream")
    has_run = "1 passed" in done.stdout
    run.judge("other", "valgrind", run.problem_of(done) or (None if has_run else done.stdout))


def run_row(row: Row, tests: Path, pageloom: Path, examples: list[Path], traces: list[Path]) -> Run:
    print(f"row {row.name}", file=sys.stderr)
    run = Run(row)
    setup = run.execute(pageloom, "--version")
    if setup.returncode == MISSING:
        run.lack("other", setup.stderr)
        return run
    if row.name == "amd-runtime":
        said = run.execute(pageloom, "check").stderr
        run.judge("other", "check", None if "HIP 6.3 finds no AMD GPU" in said else said)
        return run
    run_tests(run, tests)
    if row.name == "intel-driver":
        # With no GPU it can map no device memory.
        return run
    check = run.execute(pageloom, "check", "--full", f"--output={os.devnull}")
    run.judge("other", "check --full", run.problem_of(check))
    # No variable takes aliasing from the host backend, so they would repeat the row before.
    if row.name != "host-no-aliasing":
        for example in examples:
            run_example(run, example)
    if row.name == "level-zero":
        broken = run.execute(pageloom, "check", STAND_IN_FAIL="zeMemAllocHost:0:0x70000002")
        noticed = broken.returncode == 1 and " 1 failed" in broken.stdout
        run.judge("other", "check on a failing driver", None if noticed else broken.stdout)
    if row.name == "sycl-v1":
        run_under_valgrind(run, tests)
    run_quirks(run, pageloom)
    adopts_queues = row.name in ("sycl-v1", "sycl-v2", "oldest-sycl")
    if adopts_queues and shutil.which("g++") is None:
        run.lack("other", "the SYCL programs need g++")
    elif adopts_queues:
        for name in ("main", "hooks"):
            program = run.execute(ROOT / "tests/sycl-program/run", name)
            run.judge("other", f"the SYCL program {name}.cpp", run.problem_of(program))
    for trace in traces:
        run_replays(run, pageloom, trace)
    return run


def print_table(header: list[str], lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    print()
    for line in [header, ["-" * width for width in widths], *lines]:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def print_results(runs: list[Run]) -> None:
    print_table(["row", *COLUMNS], [[run.row.name, *map(run.cell, COLUMNS)] for run in runs])
    print()
    for run in runs:
        for reason, count in run.reasons.items():
            print(f"{run.row.name}: {count} {reason}")
    replayed = [run for run in runs if run.held_per_live]
    traces = sorted({trace for run in replayed for trace in run.held_per_live})
    if traces:
        print_table(
            ["peak held / peak live", *(run.row.name for run in replayed)],
            [[trace, *(run.held_per_live.get(trace, "-") for run in replayed)] for trace in traces],
        )


def main() -> int:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--traces", type=Path, default=ROOT / "traces", help="a folder of .csv.gz")
    arguments = parser.parse_args()
    traces = sorted(arguments.traces.resolve().glob("*.csv.gz"))
    if not traces:
        parser.error(f"{arguments.traces} has no .csv.gz file")
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"unknown row: {', '.join(sorted(unknown))}")

    programs = build()
    tests, pageloom = programs["test", "device"], programs["bin", "pageloom"]
    examples = [programs["example", name] for name in EXAMPLES]
    rows = [row for row in ROWS if row.name in (arguments.rows or names)]
    # A real GPU's tests read its free memory, so its rows run one at a time.
    with ThreadPoolExecutor(1 if shutil.which("nvidia-smi") else os.cpu_count()) as threads:
        runs = list(threads.map(lambda row: run_row(row, tests, pageloom, examples, traces), rows))
    print_results(runs)
    return int(any(run.counts[column, "failed"] for run in runs for column in COLUMNS))


if __name__ == "__main__":
    sys.exit(main())

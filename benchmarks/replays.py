"""What the benchmark scripts share: running `pageloom replay`, and printing tables."""

import argparse
import json
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

GIB = 1 << 30


@dataclass(frozen=True)
class Replay:
    """One run of `pageloom replay`."""

    peak_live_bytes: int
    peak_held_bytes: int
    pass_calls: list[int]
    error: str | None = None
    pass_seconds: tuple[float, ...] = ()

    @property
    def held_per_live(self) -> float:
        return self.peak_held_bytes / self.peak_live_bytes

    @property
    def target_cap(self) -> str:
        """The cap that a trace of this size must complete under."""
        return "1.01x" if self.peak_live_bytes > 8 * GIB else "1.05x"


def parse_arguments(description: str | None) -> tuple[Path, list[Path]]:
    """The `pageloom` command, and the traces."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pageloom", type=Path, help="the pageloom command")
    parser.add_argument("traces", type=Path, help="a folder of .csv.gz traces")
    arguments = parser.parse_args()
    traces = sorted(arguments.traces.glob("*.csv.gz"))
    if not traces:
        parser.error(f"{arguments.traces} has no .csv.gz file")
    return arguments.pageloom.resolve(), traces


def replay(pageloom: Path, trace: Path, *flags: str) -> Replay:
    command = [str(pageloom), "replay", str(trace), "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(f"{' '.join(command)} ended with {done.returncode}: {done.stderr}")
    report = json.loads(done.stdout)
    calls = [each["driver_calls"] for each in report["passes"]]
    seconds = tuple(each["seconds"] for each in report["passes"])
    live, held = report["peak_live_bytes"], report["peak_held_bytes"]
    return Replay(live, held, calls, report["error"], seconds)


def name_of(trace: Path) -> str:
    return trace.name.removesuffix(".csv.gz")


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(cells: list[str]) -> None:
    print_row(cells)
    print("|" + "---|" * len(cells))

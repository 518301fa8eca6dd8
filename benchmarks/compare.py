"""Replays each trace through Pageloom's C functions and through its peers, on one NVIDIA GPU.

It prints a table and, if CHART names a file, draws an SVG chart there. RMM's pool takes part if the
librmm wheel is installed. libpageloom.so must lie beside the command.
"""

import csv
import gzip
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chart import Figures, draw
from replays import GIB, name_of, parse_arguments, print_header, print_row, replay

# The name of each for the replayer, and PyTorch's setting.
ALLOCATORS = {
    "Pageloom": ("pageloom", ""),
    "PyTorch default": ("torch", ""),
    "PyTorch expandable": ("torch", "expandable_segments:True"),
    "cudaMallocAsync": ("async", ""),
    "RMM pool": ("rmm", ""),
}
PAGE_SIZES = ["4MiB", "32MiB", "128MiB"]
# The driver's own tables may take this much besides what an allocator says that it holds.
UNREPORTED = 0.005


def package_home(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def installed_allocators() -> list[str]:
    return [name for name in ALLOCATORS if name != "RMM pool" or package_home("librmm")]


def build_replayer(program: Path, library: Path) -> None:
    torch, nvcc = package_home("torch"), shutil.which("nvcc")
    if torch is None or nvcc is None:
        raise SystemExit("the peers need PyTorch, and the CUDA toolkit's nvcc on PATH")
    here, cuda = Path(__file__).resolve().parent, Path(nvcc).resolve().parents[1]
    command = ["g++", "-O2", "-std=c++20", str(here / "replayer.cpp"), "-o", str(program)]
    # A library that only another needs is linked too, so that it is found along the program's path.
    command += [f"-I{here.parent}/bindings/c/include", "-Wl,--no-as-needed"]
    command += ["-lpageloom", "-lc10", "-lc10_cuda"]
    folders = [library, torch / "lib", cuda / "lib64"]
    if (rmm := package_home("librmm")) and (logger := package_home("rapids_logger")):
        command += ["-DWITH_RMM", f"-I{rmm}/include/rapids", "-lrmm", "-lrapids_logger"]
        folders += [rmm / "lib64", logger / "lib64"]
    for folder in folders:
        command += [f"-I{folder.parent}/include", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, "-lcudart", "-pthread"], check=True)


@dataclass(frozen=True)
class Trace:
    """As the replayer reads it, with a closing free for each block that is left live."""

    events: list[str]
    peak_live_bytes: int
    stream_count: int


def read(rows: Iterable[str]) -> Trace:
    events: list[str] = []
    live: dict[str, tuple[int, int, int]] = {}
    vacant: list[int] = []
    streams: dict[str, int] = {}
    now = peak = 0
    for row in csv.DictReader(rows):
        if is_allocation := row["Action"] == "allocate":
            stream = streams.setdefault(row["Stream"], len(streams))
            live[row["Pointer"]] = (
                vacant.pop() if vacant else len(live),
                stream,
                int(row["Size"]),
            )
            slot, stream, size = live[row["Pointer"]]
        else:
            slot, stream, size = live.pop(row["Pointer"])
            vacant.append(slot)
        now += size if is_allocation else -size
        peak = max(peak, now)
        events.append(f"{slot} {stream} {size} {is_allocation:d}")
    events += [f"{slot} {stream} {size} 0" for slot, stream, size in live.values()]
    return Trace(events, peak, len(streams))


def run(program: Path, allocator: str, trace: Trace, task: str, settings: str = "") -> Any:
    """The replayer's answer, or None if the allocator has failed."""
    kind, torch_settings = ALLOCATORS[allocator]
    try:
        done = subprocess.run(
            [program, kind, str(trace.peak_live_bytes), task],
            input="\n".join(trace.events),
            env={
                **os.environ,
                "PYTORCH_CUDA_ALLOC_CONF": torch_settings,
                "PAGELOOM_CONF": settings,
            },
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        print(f"{allocator}, {task}: {(error.stderr or 'too slow')[:300]!r}", file=sys.stderr)
        return None
    return json.loads(done.stdout)


def print_page_sizes(program: Path, traces: dict[str, Trace]) -> None:
    print_header(["trace", *(f"{size}: held / live, first pass in ms" for size in PAGE_SIZES)])
    for name, trace in traces.items():
        runs = [
            run(program, "Pageloom", trace, "passes", f"page_size={size}") for size in PAGE_SIZES
        ]
        cells = [
            f"{each['held'] / trace.peak_live_bytes:.3f}, {each['seconds'][0] * 1e3:.0f}"
            if each
            else "failed"
            for each in runs
        ]
        print_row([name, *cells])


def measure(program: Path, allocator: str, trace: Trace) -> tuple[Figures | None, list[str]]:
    free = run(program, allocator, trace, "passes")
    capped = run(program, allocator, trace, "target" if allocator == "Pageloom" else "cap")
    cap = (
        f"{capped['cap']} ({statistics.median(capped['seconds']) * 1e3:.1f})" if capped else "none"
    )
    if free is None:
        return None, ["failed", "", "", "", cap]
    first, *later = free["seconds"]
    warm = statistics.median(later) * 1e9 / len(trace.events)
    held, taken = (free[key] / trace.peak_live_bytes for key in ["held", "taken"])
    cells = [f"{held:.3f}", f"{taken:.3f}", f"{first * 1e3:.0f}", f"{warm:.0f}", cap]
    is_true = allocator != "Pageloom" or taken - held <= UNREPORTED
    return Figures(held, warm) if is_true else None, cells


def main() -> int:
    pageloom, paths = parse_arguments(__doc__)
    traces = {
        name_of(path): read(gzip.decompress(path.read_bytes()).decode().splitlines())
        for path in paths
    }
    allocators = installed_allocators()
    results: dict[str, dict[str, Figures]] = {name: {} for name in traces}
    with tempfile.TemporaryDirectory() as folder:
        build_replayer(program := Path(folder) / "replayer", pageloom.parent)
        columns = [
            "held / live",
            "by the driver",
            "first pass, ms",
            "warm, ns",
            "cap (later pass, ms)",
        ]
        print_header(["trace", "allocator", *columns])
        for name, trace in traces.items():
            label = f"{name}, {trace.peak_live_bytes / GIB:.1f} GiB"
            for allocator in allocators:
                figures, cells = measure(program, allocator, trace)
                print_row([label, allocator, *cells])
                results[name].update({allocator: figures} if figures else {})
                label = ""
        if chart := os.environ.get("CHART"):
            Path(chart).write_text(draw(results, allocators))

        print()
        print_header(["trace", "driver calls, first pass", "fifth pass"])
        for path in paths:
            calls = replay(pageloom, path, "--passes", "5").pass_calls
            print_row([name_of(path), str(calls[0]), str(calls[4])])

        print()
        print_page_sizes(program, traces)
    return 0 if all("Pageloom" in each for each in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

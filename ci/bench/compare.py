"""Replays each trace through Pageloom and its peers, on one NVIDIA GPU, and prints a table."""

import csv
import gzip
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from replays import Replay, name_of, parse_arguments, print_header, print_row, replay

PASSES = 8

# A peer's name, its name for the peer program, and PyTorch's setting.
PEERS = [
    ("PyTorch default", "torch", ""),
    ("PyTorch expandable", "torch", "expandable_segments:True"),
    ("cudaMallocAsync", "async", ""),
]


def build_peer(folder: Path) -> Path:
    torch, nvcc = importlib.util.find_spec("torch"), shutil.which("nvcc")
    if torch is None or torch.origin is None or nvcc is None:
        raise SystemExit("the peers need PyTorch, and the CUDA toolkit's nvcc on PATH")
    libraries = Path(torch.origin).parent / "lib", Path(nvcc).resolve().parents[1] / "lib64"
    program = folder / "peer"
    command = ["g++", "-O2", "-std=c++20", str(Path(__file__).with_name("peer.cpp"))]
    for library in libraries:
        command += [f"-I{library.parent / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}"]
    subprocess.run([*command, "-lc10", "-lc10_cuda", "-lcudart", "-o", program], check=True)
    return program


def peer_events(trace: Path) -> list[str]:
    """The trace as the peer program reads it, with the closing frees that Pageloom adds too."""
    events: list[str] = []
    live: dict[str, tuple[int, int]] = {}
    vacant: list[int] = []
    streams: dict[str, int] = {}
    with gzip.open(trace, "rt") as rows:
        for row in csv.DictReader(rows):
            if row["Action"] == "allocate":
                slot = vacant.pop() if vacant else len(live)
                stream = streams.setdefault(row["Stream"], len(streams))
                live[row["Pointer"]] = slot, stream
                events.append(f"{slot} {stream} {row['Size']}")
            else:
                slot, stream = live.pop(row["Pointer"])
                vacant.append(slot)
                events.append(f"{slot} {stream} -1")
    return events + [f"{slot} {stream} -1" for slot, stream in live.values()]


def run_peer(program: Path, kind: str, setting: str, events: list[str], live: int) -> Replay:
    output = subprocess.check_output(
        [program, kind, str(PASSES)],
        input="\n".join(events),
        env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": setting},
        text=True,
    )
    *seconds, held = output.split()
    return Replay(live, int(held), [float(each) for each in seconds])


def main() -> int:
    pageloom, traces = parse_arguments(__doc__)
    status = 0
    print_header(["trace", "allocator", "held / live", "first pass, ms", "warm, ns an event"])
    with tempfile.TemporaryDirectory() as folder:
        program = build_peer(Path(folder))
        for trace in traces:
            flags = ["--backend", "cuda", "--passes", str(PASSES)]
            runs = {
                "Pageloom": replay(pageloom, trace, *flags),
                "Pageloom, no aliasing": replay(pageloom, trace, *flags, "--no-aliasing"),
            }
            events, live = peer_events(trace), runs["Pageloom"].peak_live_bytes
            for name, kind, setting in PEERS:
                runs[name] = run_peer(program, kind, setting, events, live)

            label = f"{name_of(trace)}, {live / (1 << 30):.1f} GiB"
            for name, run in runs.items():
                if run.error:
                    print_row([label, name, run.error, "", ""])
                    status = 1
                else:
                    warm = statistics.median(run.pass_seconds[1:]) * 1e9 / len(events)
                    first = run.pass_seconds[0] * 1e3
                    figures = [f"{run.held_per_live:.3f}", f"{first:.0f}", f"{warm:.0f}"]
                    print_row([label, name, *figures])
                label = ""
    return status


if __name__ == "__main__":
    sys.exit(main())

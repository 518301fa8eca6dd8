"""Replays the hard kinds of `pageloom generate` through Pageloom and its peers, on one NVIDIA GPU.

It needs what compare.py needs.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import build_replayer, installed_allocators, read, run
from replays import print_header, print_row

# Each has enough events to fill the memory, and to use it again.
KINDS = {
    "eviction": 8000,
    "offload": 2000,
    "kept-outputs": 2000,
    "serving": 8000,
    "kv-cache": 8000,
    "dataframe": 8000,
    "task-streams": 2000,
    "short-streams": 4000,
    "tiny-streams": 4000,
}
PEAK = "8GiB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pageloom", type=Path, help="the pageloom command")
    pageloom, allocators = parser.parse_args().pageloom.resolve(), installed_allocators()
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        build_replayer(program := Path(folder) / "replayer", pageloom.parent)
        print_header(["kind", *allocators])
        for kind, events in KINDS.items():
            command = [str(pageloom), "generate", kind, f"--events={events}", f"--peak={PEAK}"]
            rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            trace, cells = read(rows.splitlines()), [f"`{kind}`"]
            for allocator in allocators:
                answer = run(program, allocator, trace, "hard")
                has_failed |= allocator == "Pageloom" and answer is None
                cells.append(
                    f"{answer.get('cap', 'none')}; {answer['held'] / trace.peak_live_bytes:.2f}; "
                    f"{answer['seconds'][0] * 1e3:.0f}, {answer['seconds'][-1] * 1e3:.1f}"
                    if answer
                    else "failed"
                )
            print_row(cells)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

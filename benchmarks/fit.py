"""Replays the kinds of `pageloom generate` on the host backend, which needs no GPU.

The first table has the tightest cap of each kind that scatters its live blocks. The second has the
driver calls of each kind that fills the device.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from replays import GIB, print_header, print_row, replay

# Each kind has enough events to fill the memory, and to use it again.
SCATTERED = {
    "eviction": 20_000,
    "offload": 2000,
    "kept-outputs": 2000,
    "serving": 10_000,
    "kv-cache": 10_000,
    "dataframe": 10_000,
    "task-streams": 2000,
    "tiny-streams": 4000,
}
# Each kind's live bytes are this share of its device.
FULL = {"token-budget": 0.97, "ragged": 0.97, "decode": 0.97, "chat": 0.9}
VARIANTS = {
    "in pages of 2 MiB": ["--conf=page_size=2MiB"],
    "default": [],
    "`--no-aliasing`": ["--no-aliasing"],
    "as on Intel's GPUs": ["--no-aliasing", "--conf=page_size=16MiB"],
    "`--lag 200`": ["--lag=200"],
}


def generate(pageloom: Path, trace: Path, kind: str, events: int, peak: str) -> None:
    command = [str(pageloom), "generate", kind, f"--events={events}", f"--peak={peak}"]
    trace.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)


def tightest_cap(pageloom: Path, trace: Path, flags: list[str]) -> float:
    fails, fits = 1.0, 2.024
    while fits - fails > 0.003:
        cap = (fails + fits) / 2
        if replay(pageloom, trace, "--backend=host", "--passes=3", f"--cap={cap}x", *flags).error:
            fails = cap
        else:
            fits = cap
    return fits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pageloom", type=Path, help="the pageloom command")
    pageloom = parser.parse_args().pageloom.resolve()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.csv"
        print_header(["kind", *VARIANTS])
        for kind, events in SCATTERED.items():
            generate(pageloom, trace, kind, events, "16GiB")
            caps = (tightest_cap(pageloom, trace, flags) for flags in VARIANTS.values())
            print_row([f"`{kind}`", *(f"{cap:.3f}" for cap in caps)])

        print()
        print_header(["kind", "held / live", "driver calls in passes 1 to 3", "two passes, a GiB"])
        for kind, share in FULL.items():
            generate(pageloom, trace, kind, 20_000, "76GiB")
            live = replay(pageloom, trace, "--backend=host", "--cap=1").peak_live_bytes
            device = f"--device-size={2 * int(live / share / (2 << 20))}MiB"
            run = replay(pageloom, trace, "--backend=host", "--passes=3", device)
            calls = ", ".join(map(str, run.pass_calls))
            per_gib = sum(run.pass_calls[:2]) * GIB / live
            print_row([f"`{kind}`", f"{run.held_per_live:.3f}", calls, f"{per_gib:.0f}"])


if __name__ == "__main__":
    main()

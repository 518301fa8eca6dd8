"""Replays each trace 1,000 times on the host backend, and shows what has levelled off by then.

It needs GNU time.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from replays import name_of, parse_arguments, print_header, print_row

COUNTS = [100, 500, 1000]
MIB = 1 << 20


def after(pageloom: Path, trace: Path, passes: int) -> dict[str, Any]:
    command = [pageloom, "replay", trace, "--backend", "host", "--passes", str(passes), "--json"]
    # A child of this process would start with Python's resident size as its peak.
    timed = ["time", "--format=%M", *map(str, command)]
    done = subprocess.run(timed, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise SystemExit(done.stderr)
    report, resident = json.loads(done.stdout), int(done.stderr.split()[-1]) << 10
    if report["error"]:
        raise SystemExit(report["error"])
    last = report["passes"][-1]
    return {
        "held, MiB": last["held_bytes"] // MIB,
        "spare mappings": last["spare_mappings"],
        "addresses, GiB": last["reserved_bytes"] >> 30,
        "host memory, MiB": resident // MIB,
    }


def main() -> None:
    pageloom, traces = parse_arguments(__doc__)
    print(f"After {', '.join(map(str, COUNTS))} passes:\n")
    for number, trace in enumerate(traces):
        runs = [after(pageloom, trace, passes) for passes in COUNTS]
        if number == 0:
            print_header(["trace", *runs[0]])
        print_row([name_of(trace), *(", ".join(str(run[key]) for run in runs) for key in runs[0])])


if __name__ == "__main__":
    main()

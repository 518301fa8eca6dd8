"""Trains with a rare batch that does not fit, and with an optimizer's state on the host.

It needs one GPU, the wheel, and the packages of end_to_end.py. It fails if a checksum differs.
"""

import argparse
import statistics
import sys
from typing import Any

from replays import GIB, print_header, print_row
from runners import ALLOCATORS, Runner

NEEDS = [1.1, 1.25]
SPILL = "16GiB"
PEERS = [name for name in ALLOCATORS if name != "Pageloom"]
Run = tuple[str, str, dict[str, Any]]


def start(runs: list[Run]) -> list[Runner]:
    runners = [Runner("spill_runner.py", allocator, seconds=120) for _, allocator, _ in runs]
    for runner in runners:
        runner.wait_until_ready()
    return runners


def rare_batches() -> bool:
    runs: list[Run] = [
        ("enough memory", "Pageloom", {}),
        ("enough memory, `spill` set", "Pageloom", {"spill": SPILL}),
    ]
    for need in NEEDS:
        label = f"{need} times the cap"
        runs += [(label, "Pageloom", {"need": need, "spill": SPILL})]
        runs += [
            (f"{label}, made ahead", "Pageloom", {"need": need, "spill": SPILL, "ahead": True})
        ]
        runs += [(label, peer, {"need": need}) for peer in PEERS]
    columns = ["spilled, GiB", "other steps", "their median", "long steps", "whole run", "checksum"]
    print_header(["one step in fifty needs", "allocator", *columns])
    usual: dict[str, Any] = {}
    are_equal = True
    for (label, allocator, order), runner in zip(runs, start(runs), strict=True):
        figures = runner.run(case="batches", peak=usual.get("allocated"), **order)
        usual = usual or figures
        are_equal &= allocator != "Pageloom" or figures.get("checksum", "") == usual.get("checksum")
        if "error" in figures:
            print_row([label, allocator, *[""] * (len(columns) - 1), figures["error"]])
            continue
        parts = ("other", "median", "long", "whole")
        times = [f"{figures[part] / usual[part]:.3f}" for part in parts]
        print_row(
            [label, allocator, f"{figures['spilled'] / GIB:.2f}", *times, figures["checksum"]]
        )
    return are_equal


def cold_state() -> bool:
    runs: list[Run] = [
        ("on the device", "Pageloom", {}),
        ("under a host tag", "Pageloom", {"place": "tag"}),
        ("FSDP2's CPU offload", "PyTorch expandable", {"place": "offload"}),
    ]
    print_header(["fused AdamW's state", "its GiB", "held, GiB", "seconds a step", "checksum"])
    checksums = []
    for (label, _, order), runner in zip(runs, start(runs), strict=True):
        figures = runner.run(case="optimizer", **order)
        checksums.append(figures.get("checksum"))
        if "error" in figures:
            print_row([label, "", "", "", figures["error"]])
            continue
        sizes = [f"{figures[key] / GIB:.2f}" for key in ("state", "reserved")]
        print_row(
            [label, *sizes, f"{statistics.median(figures['seconds']):.3f}", f"{checksums[-1]}"]
        )
    return checksums[0] is not None and checksums[0] == checksums[1]


def main() -> int:
    parts = {"batches": rare_batches, "optimizer": cold_state}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {', '.join(parts)}")
    differing = [part for part in parser.parse_args().parts if not parts[part]()]
    if differing:
        print(f"results differ under Pageloom: {', '.join(differing)}", file=sys.stderr)
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())

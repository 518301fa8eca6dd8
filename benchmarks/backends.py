"""Replays each trace under its cap on the CUDA and the SYCL backend, and prints them side by side.

Held / live is of two passes with --verify. The times are of the first and the last of three more
passes without it.
"""

import sys

from replays import name_of, parse_arguments, print_header, print_row, replay

BACKENDS = ["cuda", "sycl"]
FIGURES = ["held / live", "first pass, ms", "third pass, ms"]


def main() -> int:
    pageloom, traces = parse_arguments(__doc__)
    errors = []
    print_header(["trace", "cap", *(f"{it}: `{name}`" for it in FIGURES for name in BACKENDS)])
    for trace in traces:
        cap = replay(pageloom, trace, "--backend=host").target_cap
        columns = []
        for backend in BACKENDS:
            flags = [f"--backend={backend}", f"--cap={cap}"]
            verified = replay(pageloom, trace, *flags, "--passes=2", "--verify")
            timed = replay(pageloom, trace, *flags, "--passes=3")
            if error := verified.error or timed.error:
                errors.append(f"{name_of(trace)} on {backend}: {error}")
                columns.append(["FAILED"] * len(FIGURES))
                continue
            times = [f"{timed.pass_seconds[index] * 1e3:.1f}" for index in (0, -1)]
            columns.append([f"{verified.held_per_live:.3f}", *times])
        cells = [cell for figure in zip(*columns, strict=True) for cell in figure]
        print_row([name_of(trace), cap, *cells])
    print(*errors, sep="\n", file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())

"""Replays each trace three times with --verify, in each mode, and prints peak held / peak live.

It uses the backend that PAGELOOM_BACKEND names. On the host backend it adds lagging streams.
"""

import os
import sys

from replays import name_of, parse_arguments, print_header, print_row, replay


def main() -> int:
    pageloom, traces = parse_arguments(__doc__)
    modes = ["", "--cap"]
    if os.environ.get("PAGELOOM_BACKEND") == "host":
        modes += ["--lag 200", "--lag 200 --cap"]
    modes += [f"--no-aliasing {mode}".strip() for mode in modes]

    errors = []
    print_header(["trace", "cap", *(f"`{mode}`" if mode else "default" for mode in modes)])
    for trace in traces:
        cap = replay(pageloom, trace).target_cap
        cells = [name_of(trace), cap]
        for mode in modes:
            flags = mode.replace("--cap", f"--cap {cap}").split()
            run = replay(pageloom, trace, "--passes", "3", "--verify", *flags)
            cells.append("FAILED" if run.error else f"{run.held_per_live:.3f}")
            if run.error:
                errors.append(f"{name_of(trace)} {mode}: {run.error}")
        print_row(cells)
    print(*errors, sep="\n", file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())

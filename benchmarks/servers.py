"""Runs the uses of server_runner.py under Pageloom and PyTorch's default allocator, on one GPU.

It needs the wheel, PyTorch and NumPy.
"""

import argparse
import sys

from runners import print_figures, start_runners

USES = ["weights", "buckets", "small_tensors", "cache", "turns"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uses", nargs="*", default=USES, help=f"of {', '.join(USES)}")
    uses, allocators = parser.parse_args().uses, ["PyTorch default", "Pageloom"]
    return print_figures(start_runners("server_runner.py", uses, allocators, seconds=120))


if __name__ == "__main__":
    sys.exit(main())

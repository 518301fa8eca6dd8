"""Times growth in place, sleep and wake on an NVIDIA GPU. It needs the wheel and PyTorch."""

import time
from collections.abc import Callable

import pageloom
import torch
from replays import GIB, print_header, print_row

SIZE, STEP = 16 * GIB, GIB // 16


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def grow_in_place() -> None:
    buffer = pageloom.GrowableBuffer(SIZE)
    steps = torch.from_dlpack(buffer.view("uint8", (SIZE // STEP, STEP)))
    for number, step in enumerate(steps):
        buffer.resize((number + 1) * STEP)
        step.fill_(number)
    if steps[:, -1].tolist() != list(range(len(steps))):
        raise SystemExit("the buffer has lost its contents")


def grow_by_copying() -> None:
    tensor = torch.empty(0, dtype=torch.uint8, device="cuda")
    for number in range(SIZE // STEP):
        larger = tensor.new_empty(len(tensor) + STEP)
        larger[:-STEP], larger[-STEP:] = tensor, number
        tensor = larger


def growth() -> None:
    torch.zeros(1, dtype=torch.uint8, device="cuda").fill_(1)
    for name, grow in [("in place", grow_in_place), ("by allocating and copying", grow_by_copying)]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        taken, peak = seconds(grow), torch.cuda.max_memory_reserved() / GIB
        print_row([f"growing {name}", f"{taken * 1e3:.0f} ms, peak held {peak:.3f} GiB"])


def sleep() -> None:
    torch.cuda.empty_cache()
    with pageloom.tag("model"):
        # The sizes of a transformer's matrices, each with a small vector beside it.
        sizes = [mib << 20 for mib in [32, 8, 8, 32, 112, 112, 112, 96]] * 32
        model = [torch.full([size], 7, dtype=torch.uint8, device="cuda") for size in sizes]
        model += [torch.full([8192], 7, dtype=torch.uint8, device="cuda") for _ in sizes]
    free = torch.cuda.mem_get_info()[0]
    first = seconds(lambda: pageloom.sleep("model"))
    freed = (torch.cuda.mem_get_info()[0] - free) / sum(each.nbytes for each in model)
    print_row(["the driver has free again", f"{freed:.1%}"])
    print_row(["the first sleep, which pins host memory", f"{first:.2f} s"])
    pageloom.wake("model")

    host = torch.empty(2 * GIB, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    steps = [
        ("sleep with saving", lambda: pageloom.sleep("model"), lambda: host.copy_(device)),
        ("wake", lambda: pageloom.wake("model"), lambda: device.copy_(host)),
    ]
    for name, step, copy in steps:
        plain, rate = 2 / min(seconds(copy) for _ in range(3)), SIZE / GIB / seconds(step)
        print_row([name, f"{rate:.1f} GiB/s, {rate / plain:.0%} of a pinned copy's {plain:.1f}"])
    if not all(each.min() == each.max() == 7 for each in model):
        raise SystemExit("the model has lost its contents")
    pageloom.sleep("model", save=False)
    taken = seconds(lambda: pageloom.wake("model"))
    print_row(["wake with contents dropped", f"{taken * 1e3 / (SIZE / GIB):.2f} ms a GiB"])


if __name__ == "__main__":
    pageloom.torch.install()
    print_header([f"{SIZE // GIB} GiB", ""])
    growth()
    sleep()

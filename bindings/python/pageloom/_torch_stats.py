"""Adds the spill statistics to PyTorch's `memory_stats`, whose C++ struct has no field for them."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from ._process import is_for_xpu


def install(torch: Any, adapter: ctypes.CDLL) -> None:
    def with_spill(usual: Callable[[int], dict[str, Any]]) -> Callable[[int], dict[str, Any]]:
        @functools.wraps(usual)
        def stats(device: int) -> dict[str, Any]:
            figures, spill = usual(device), (ctypes.c_uint64 * 3)()
            adapter.pageloom_torch_last_spill_figures(device, spill)
            current, peak, count = spill
            spilled = {"all": {"current": current, "peak": peak}}
            return {**figures, "spilled_bytes": spilled, "num_spills": count}

        return stats

    own = "_xpu_memoryStats" if is_for_xpu(torch) else "_cuda_memoryStats"
    for name in (own, "_accelerator_getDeviceStats"):
        setattr(torch._C, name, with_spill(getattr(torch._C, name)))

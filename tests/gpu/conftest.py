import gc
import importlib.util
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def gpu():
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("there is no NVIDIA GPU")
    for framework in ["torch", "cupy"]:
        if not importlib.util.find_spec(framework):
            pytest.skip(f"{framework} is not installed")
    import pageloom

    pageloom.torch.install()
    pageloom.cupy.install()


@pytest.fixture
def torch():
    """PyTorch, with nothing cached and no cap."""
    import torch

    gc.collect()
    torch.cuda.init()
    torch.cuda.empty_cache()
    yield torch
    torch.cuda.synchronize()
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def cupy(torch):
    import cupy

    return cupy


@pytest.fixture
def allow(torch):
    """Sets the cap to what is held now, and so many bytes more."""

    def allow(size):
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)

    return allow


@pytest.fixture
def block(torch):
    """Makes a tensor of so many MiB, of one byte if that is given."""

    def block(mib, byte=None):
        tensor = torch.empty(int(mib * (1 << 20)), dtype=torch.uint8, device="cuda")
        return tensor if byte is None else tensor.fill_(byte)

    return block


@pytest.fixture
def stall(torch):
    """Keeps the current stream busy for about a fifth of a second."""
    return lambda: torch.cuda._sleep(400_000_000)

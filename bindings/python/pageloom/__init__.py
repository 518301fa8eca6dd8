"""A GPU allocator that moves idle pages to where they are needed.

Call `pageloom.torch.install()` before the first allocation, or the same in `pageloom.cupy`,
`pageloom.rmm` or `pageloom.numba`. Or start a script with `python -m pageloom run script.py`.
"""

from . import _native
from . import cuda_core as cuda_core
from . import cupy as cupy
from . import numba as numba
from . import rmm as rmm
from . import torch as torch
from ._buffer import Buffer, import_buffer
from ._errors import (
    DriverMissingError,
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._growable import GrowableBuffer
from ._notebook import load_ipython_extension as load_ipython_extension
from ._notebook import unload_ipython_extension as unload_ipython_extension
from ._process import Owner, backend, configure, device_count, library_path, owner_of
from ._resources import (
    Allocator,
    FixedPool,
    PlainResource,
    PoolResource,
    Resource,
    ShareableResource,
    Stats,
    WholeResource,
)
from ._spill import bring_home, no_spill
from ._summary import Summary, SummaryRow, summary
from ._tags import move_tag, sleep, tag, tag_bytes, wake
from ._turns import turn

__version__ = _native.version()

# `torch`, `cupy` and the like are left out: a star import would shadow the real packages.
__all__ = [
    "Allocator",
    "Buffer",
    "DriverMissingError",
    "Error",
    "FixedPool",
    "GrowableBuffer",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "Owner",
    "PlainResource",
    "PoolResource",
    "Resource",
    "ShareableResource",
    "Stats",
    "Summary",
    "SummaryRow",
    "UnsupportedError",
    "WholeResource",
    "backend",
    "bring_home",
    "configure",
    "device_count",
    "import_buffer",
    "library_path",
    "move_tag",
    "no_spill",
    "owner_of",
    "sleep",
    "summary",
    "tag",
    "tag_bytes",
    "turn",
    "wake",
]

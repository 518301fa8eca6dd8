"""The entry points of the plugins for vLLM and SGLang.

A server calls every installed plugin, so these do nothing unless the user opts in: with
`pageloom run`, or by naming Pageloom in the server's own list of plugins. Pageloom has no variable
of its own for this, since it would be silently ignored if that list left the plugin out.
"""

import importlib
import os
import sys

from .. import _startup
from .. import torch as _torch
from .._errors import Error, UnsupportedError

NAME = "pageloom"


def load_vllm() -> None:
    _load("vllm", "vLLM")


def load_sglang() -> None:
    _load("sglang", "SGLang")


def _load(module: str, server: str) -> None:
    if _startup.RUN not in os.environ and NAME not in (_listed(module) or ()):
        return
    try:
        _install()
        importlib.import_module(f"{__name__}.{module}").plug_in()
    except Exception as error:
        # SGLang would only log an ordinary exception, and go on without the plugin.
        raise SystemExit(f"pageloom: cannot serve {server}: {error}") from error


def _listed(module: str) -> list[str] | None:
    """The plugins that a server may load, or None for all. The two servers parse differently."""
    if module == "vllm":
        names = os.environ.get("VLLM_PLUGINS")
        return None if names is None else names.split(",")
    names = os.environ.get("SGLANG_PLUGINS")
    return [name.strip() for name in names.split(",")] if names else None


def require_allowed(module: str) -> None:
    """Under `pageloom run`, a server without its plugin would fail later, and less clearly."""
    names = _listed(module)
    if names is not None and NAME not in names:
        raise Error(f"{module.upper()}_PLUGINS leaves out Pageloom's plugin: add {NAME} to it")


def _install() -> None:
    """Installs Pageloom in this process, and in the workers that it starts.

    A worker can start CUDA during its imports, before it loads plugins. So workers inherit the
    import hook of `pageloom run`. This process may have started CUDA already too, which matters
    only if it runs a model.
    """
    torch = importlib.import_module("torch")
    if not torch.version.cuda:
        raise UnsupportedError(f"PyTorch {torch.__version__} was not built for CUDA")
    if _startup.RUN not in os.environ:
        os.environ.update(_startup.variables())
    if not torch.cuda.is_initialized():
        _torch.install()


def start_worker(server: str, *, plain_graph_pools: bool) -> None:
    """Called in a process that is about to load a model."""
    if not _torch.is_installed():
        raise Error(
            f"Pageloom cannot serve this worker: it started CUDA before {server} loaded its "
            "plugins. Start the program, or Ray on each node, with `pageloom run`"
        )
    if plain_graph_pools:
        _torch.install(plain_graph_pools=True)
    print(f"pageloom: serving {server} in process {os.getpid()}", file=sys.stderr)

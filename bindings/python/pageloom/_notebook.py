"""`%load_ext pageloom`, which installs Pageloom and makes each cell a turn."""

import importlib
import sys
from contextlib import ExitStack
from typing import Any

from ._errors import Error
from ._turns import turn

# A cell can run another, so there may be several.
_open_turns: list[ExitStack] = []


def load_ipython_extension(shell: Any) -> None:
    _install()
    shell.events.register("pre_run_cell", _begin)
    shell.events.register("post_run_cell", _end)
    # The rest of this cell may use the GPU too.
    _begin()


def unload_ipython_extension(shell: Any) -> None:
    """Later cells take no turns, so a last turn begins that never ends."""
    shell.events.unregister("pre_run_cell", _begin)
    shell.events.unregister("post_run_cell", _end)
    if not _open_turns:
        _begin()


def _install() -> None:
    """Serves the frameworks that are imported already, and the others at their import."""
    if any(getattr(finder, "is_pagelooms", False) for finder in sys.meta_path):
        return
    hook = importlib.import_module("pageloom._startup.sitecustomize")
    for name in hook.FRAMEWORKS:
        if name in sys.modules:
            hook.STEPS[name](sys.modules[name])
    sys.meta_path.insert(0, hook.Finder())


def _begin(_info: object = None) -> None:
    _open_turns.append(stack := ExitStack())
    try:
        stack.enter_context(turn())
    except (Error, KeyboardInterrupt) as error:
        # IPython runs the cell whatever this raises, and the cell may be the one that frees memory.
        cause = str(error) or "the wait for a turn was interrupted"
        print(f"pageloom: {cause}. This cell runs with pages on the host", file=sys.stderr)
        stack.enter_context(turn(at_once=True))


def _end(_result: object = None) -> None:
    if _open_turns:
        _open_turns.pop().close()

"""The folder that `pageloom run` puts on Python's path, for its `sitecustomize`."""

import os

RUN = "_PAGELOOM_RUN"
WITHOUT = "_PAGELOOM_WITHOUT"
LIBRARIES = ("torch", "cupy", "rmm", "numba", "cuda")


def variables() -> dict[str, str]:
    """The environment variables that make Python install Pageloom when it imports a framework."""
    paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), RUN: str(os.getpid())}

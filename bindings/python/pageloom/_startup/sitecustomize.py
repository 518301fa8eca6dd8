"""Python runs this first under `pageloom run`. It installs Pageloom when a framework is imported.

Waiting for the import lets a script set environment variables first. `STEPS` also has hooks for a
few modules of vLLM, SGLang and verl.
"""

import atexit
import contextlib
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

FRAMEWORKS = ("torch", "cupy", "rmm", "numba.cuda")
LEFT_OUT = os.environ.get("_PAGELOOM_WITHOUT", "").split(",")


def say(text: str) -> None:
    print(f"pageloom: {text}", file=sys.stderr)


def install(framework: ModuleType) -> None:
    version = getattr(framework, "version", None)
    if framework.__name__ == "torch" and not any(
        getattr(version, gpu, None) for gpu in ("cuda", "xpu", "hip")
    ):
        say("this PyTorch was built without GPU support, so Pageloom does not serve it")
        return
    importlib.import_module(f"pageloom.{framework.__name__}").install()


def install_in_cupy(cupy: ModuleType) -> None:
    if "verl" in sys.modules:
        leave_cupy_alone(sys.modules["verl"])
    else:
        install(cupy)


def leave_cupy_alone(_verl: ModuleType) -> None:
    """verl registers buffers that it gets from CuPy, and needs them not to be virtual memory."""
    if cupy := sys.modules.get("cupy"):
        importlib.import_module("pageloom.cupy")._uninstall(cupy)
        say("CuPy keeps its own allocator under verl, which needs plain memory from it")


def install_if_there_is_a_gpu(library: ModuleType) -> None:
    """A missing driver is no error: programs import RMM and `numba.cuda` to look for a GPU."""
    name, pageloom = library.__name__.partition(".")[0], importlib.import_module("pageloom")
    if name == "numba" and (chosen := os.environ.get("NUMBA_CUDA_MEMORY_MANAGER")):
        if chosen != "pageloom.numba":
            say(f"Numba keeps the memory manager that NUMBA_CUDA_MEMORY_MANAGER names, {chosen}")
        return
    if name == "numba" and sys.modules["numba"].config.ENABLE_CUDASIM:
        return
    try:
        getattr(pageloom, name).install()
    except pageloom.DriverMissingError as error:
        say(str(error))


def take_over_the_memory_saver(package: ModuleType) -> None:
    importlib.import_module("pageloom._servers.memory_saver").take_over(package)


def require_the_plugin(module: ModuleType) -> None:
    importlib.import_module("pageloom._servers").require_allowed(module.__name__.partition(".")[0])


STEPS = {
    "torch": install,
    "cupy": install_in_cupy,
    "rmm": install_if_there_is_a_gpu,
    "numba.cuda": install_if_there_is_a_gpu,
    "verl": leave_cupy_alone,
    "torch_memory_saver": take_over_the_memory_saver,
    "sglang.srt.plugins": require_the_plugin,
    # Not `vllm.plugins`: vLLM turns plugins off in a helper process. That process imports no
    # worker.
    "vllm.v1.worker.worker_base": require_the_plugin,
}


def after_import(module: ModuleType) -> None:
    # The job may have started a Python from another environment, which lacks Pageloom.
    if importlib.util.find_spec("pageloom") is None:
        if module.__name__ in FRAMEWORKS:
            say(f"{module.__name__} keeps its own allocator, since {sys.executable} lacks Pageloom")
        return
    try:
        STEPS[module.__name__](module)
    except Exception as error:
        # Libraries catch ImportError and RuntimeError, and conclude that the framework is absent.
        raise SystemExit(f"pageloom: {error}") from error


class Finder:
    """An import hook that runs a module's entry in `STEPS` right after the module has loaded."""

    is_pagelooms = True

    def __init__(self) -> None:
        self.finding: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in STEPS or name in self.finding or name.partition(".")[0] in LEFT_OUT:
            return None
        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.remove(name)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_install(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    after_import(module)

            spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def say_if_unused() -> None:
    is_the_script = os.environ.get("_PAGELOOM_RUN") == str(os.getpid())
    if not is_the_script or any(name in sys.modules for name in (*FRAMEWORKS, "pageloom")):
        return
    ctypes = importlib.import_module("ctypes")
    with contextlib.suppress(OSError, AttributeError):
        if ctypes.CDLL("libpageloom.so", os.RTLD_NOLOAD).pageloom_has_been_used():
            return
    say(
        "the script imported neither PyTorch nor CuPy, RMM or Numba's CUDA target, and made no "
        "call of cuMemAllocAsync"
    )


def run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


# The notebook extension imports this file as a module of the package.
if __name__ != "pageloom._startup.sitecustomize":
    sys.meta_path.insert(0, Finder())
    atexit.register(say_if_unused)
    run_the_hidden_sitecustomize()

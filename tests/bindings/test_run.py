"""`pageloom run COMMAND`, and what it does about servers, with empty packages in their place."""

import os
import signal
import sys
import textwrap

import pytest

RUN = "-m", "pageloom", "run"

LOAD_PLUGINS = """
    import importlib.metadata, os, sys
    before = dict(os.environ)
    for group in ["vllm.general_plugins", "sglang.srt.plugins"]:
        [plugin] = importlib.metadata.entry_points(group=group, name="pageloom")
        try:
            plugin.load()()
        except Exception:
            pass
    assert os.environ == before and "torch" not in sys.modules
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Makes a module that child processes find."""
    folder = tmp_path / "modules"
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def module(name, source=""):
        package = folder
        for part in name.split("."):
            package /= part
            package.mkdir(parents=True, exist_ok=True)
            (package / "__init__.py").touch()
        (package / "__init__.py").write_text(textwrap.dedent(source))

    return module


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Puts a command `serve` on the path, and moves to an empty folder."""
    for name in ["bin", "here"]:
        (tmp_path / name).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path / "here")

    def command(text):
        (tmp_path / "bin/serve").write_text(text)
        (tmp_path / "bin/serve").chmod(0o755)

    return command


def test_a_command_gets_its_arguments_and_its_python_gets_the_hook(run, command, module):
    module("torch")
    command(f'#!/bin/sh\necho "$@"; {sys.executable} -c "import torch"; exit 7')
    done = run(sys.executable, *RUN, "serve", "--port", "1", status=7)
    assert done.stdout == "--port 1\n" and "built without GPU support" in done.stderr


def test_a_script_comes_before_a_command_but_a_mere_folder_does_not(run, command, tmp_path):
    command("#!/bin/sh\necho command")
    (tmp_path / "here/serve").mkdir()
    assert run(sys.executable, *RUN, "serve").stdout == "command\n"
    (tmp_path / "here/serve/__main__.py").write_text("print('package')")
    assert run(sys.executable, *RUN, "serve").stdout == "package\n"
    (tmp_path / "here/sh").write_text("print('script')")
    assert run(sys.executable, *RUN, "sh").stdout == "script\n"


def test_a_command_dies_of_a_broken_pipe_as_usual(run, command):
    command("#!/bin/sh\nkill -PIPE $$")
    run(sys.executable, *RUN, "serve", status=-signal.SIGPIPE)


def test_what_cannot_run_is_named(run, command):
    command("#!/no/such/shell")
    assert "cannot run" in run(sys.executable, *RUN, "serve", status=2).stderr
    assert "no-such-thing" in run(sys.executable, *RUN, "no-such-thing", status=2).stderr


@pytest.mark.parametrize("variables", [{}, {"VLLM_PLUGINS": "other", "SGLANG_PLUGINS": "other"}])
def test_the_plugins_do_nothing_unless_asked(python, module, variables):
    module("torch")
    assert python(LOAD_PLUGINS, **variables).stderr == ""


@pytest.mark.parametrize(
    ("before", "variables", "server"),
    [
        (RUN, {}, "vLLM"),
        ((), {"VLLM_PLUGINS": "other,pageloom"}, "vLLM"),
        ((), {"SGLANG_PLUGINS": "other, pageloom"}, "SGLang"),
    ],
)
def test_a_plugin_that_fails_stops_a_server_that_would_go_on(
    python, module, before, variables, server
):
    module("torch", "raise RuntimeError('it is broken')")
    done = python(LOAD_PLUGINS, *before, status=1, **variables)
    assert done.stderr == f"pageloom: cannot serve {server}: it is broken\n"


@pytest.mark.parametrize(
    ("name", "variable"),
    [("vllm.v1.worker.worker_base", "VLLM_PLUGINS"), ("sglang.srt.plugins", "SGLANG_PLUGINS")],
)
def test_run_stops_a_server_whose_list_leaves_the_plugin_out(python, module, name, variable):
    module(name)
    done = python(f"import {name}", *RUN, status=1, **{variable: "other"})
    assert f"{variable} leaves out Pageloom's plugin" in done.stderr
    python(f"import {name}", *RUN, **{variable: "other,pageloom"})
    python(f"import {name}", *RUN)


@pytest.mark.parametrize("imports", ["verl, cupy", "cupy, verl"])
def test_cupy_keeps_its_own_allocator_under_verl(python, module, imports):
    module("verl")
    source = """
        from types import SimpleNamespace
        allocators = ["own"]
        cuda = SimpleNamespace(set_allocator=allocators.append)
        get_default_memory_pool = lambda: SimpleNamespace(malloc="own")
    """
    module("cupy", source)
    source = f"""
        import sys, pageloom
        pageloom.cupy.install = lambda: sys.modules["cupy"].cuda.set_allocator("pageloom")
        import {imports}
        print(cupy.allocators[-1])
    """
    done = python(source, *RUN)
    assert done.stdout == "own\n" and "CuPy keeps its own allocator" in done.stderr


LIBRARY = """
    import sys, types
    config = types.SimpleNamespace(ENABLE_CUDASIM=False)
    version = types.SimpleNamespace(cuda="13")
"""
IMPORT_ALL = """
    import pageloom
    for name in ["torch", "cupy", "rmm", "numba"]:
        getattr(pageloom, name).install = lambda name=name: print(name)
    # An installed numba-cuda would put itself in the place of the empty package.
    import sys
    sys.meta_path[:] = [it for it in sys.meta_path if "numba" not in type(it).__module__]
    import torch, cupy, rmm, numba
    print("and then")
    import numba.cuda
"""


@pytest.fixture
def libraries(module):
    for name in ["torch", "cupy", "rmm", "numba", "numba.cuda"]:
        module(name, LIBRARY)


@pytest.mark.parametrize(
    ("flags", "installed"),
    [
        ("", "torch cupy rmm and then numba"),
        ("--without cupy", "torch rmm and then numba"),
        ("--without=numba,torch --without rmm", "cupy and then"),
    ],
)
def test_run_installs_each_library_that_is_imported_and_not_left_out(
    python, libraries, flags, installed
):
    assert python(IMPORT_ALL, *RUN, *flags.split()).stdout.split() == installed.split()
    source = textwrap.dedent(IMPORT_ALL)
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {source!r}])"
    assert python(child, *RUN, *flags.split()).stdout.split() == installed.split()


@pytest.mark.parametrize("flags", [["--without", "jax"], ["--without="], ["--without"]])
def test_run_refuses_a_library_that_it_does_not_know(python, flags):
    assert "takes some of torch,cupy,rmm,numba" in python("", *RUN, *flags, status=2).stderr


def test_run_keeps_the_memory_manager_that_the_user_has_named(python, libraries):
    done = python(IMPORT_ALL, *RUN, NUMBA_CUDA_MEMORY_MANAGER="theirs")
    assert "numba" not in done.stdout and "Numba keeps the memory manager" in done.stderr

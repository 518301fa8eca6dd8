"""Tests of the C library and of the installed wheel.

`ci/test-bindings` runs those in bindings/ on the host backend. Those in gpu/ run on a GPU with
`ci/gpu-run`, and on the stand-in runtime with `ci/test-torch`, which also runs those in wheel/.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
# The stand-ins of each worker are separate devices, so their processes must not be neighbours.
os.environ["STAND_IN_FIRST_UUID"] = str(64 * os.getpid())


class Sample(NamedTuple):
    """A piece of code in README.md or docs/."""

    page: str
    line: int
    language: str
    text: str


def samples():
    """Each fenced block, but a shell's by the command. Inline commands count as "inline"."""
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        page, markdown = str(path.relative_to(ROOT)), path.read_text(encoding="utf-8")
        pattern = r"(?ms)^ *```(\w*)[^\n]*\n(.*?)^ *```|`((?:\w+=\S+ )*(?:cargo |ci/)[^`]+)`"
        for match in re.finditer(pattern, markdown):
            language, text = ("inline", match[3]) if match[3] else match.group(1, 2)
            line = markdown.count("\n", 0, match.start()) + 1
            if language != "sh":
                yield Sample(page, line, language, textwrap.dedent(text))
                continue
            for command in re.finditer(r"(?m)^ *([^#\s](?:\\\n|.)*)", text):
                below = text.count("\n", 0, command.start()) + 1
                yield Sample(page, line + below, language, command[1])


def pytest_generate_tests(metafunc):
    """A test that takes `python_sample`, say, runs for each sample in that language."""
    for name in metafunc.fixturenames:
        if name.endswith("_sample"):
            found = [each for each in samples() if name == f"{each.language}_sample"]
            metafunc.parametrize(name, found, ids=lambda each: f"{each.page}:{each.line}")


@pytest.fixture
def all_samples():
    return list(samples())


def pytest_addoption(parser):
    parser.addoption(
        "--native",
        action="store_true",
        help="run the tests that are marked any_allocator, under PyTorch's own allocator",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("native"):
        items[:] = [item for item in items if item.get_closest_marker("any_allocator")]


@pytest.fixture(scope="session")
def run():
    def run(*command, status=0, timeout=240, **variables):
        done = subprocess.run(
            [str(word) for word in command],
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def python(run, tmp_path):
    """Runs a script in a process of its own, for what can be done only once in one."""

    def python(source, *before, **options):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return run(sys.executable, *before, script, **options)

    return python


@pytest.fixture(scope="session")
def libraries():
    """The folder with libpageloom.so and libpageloom.a."""
    return Path(os.environ.get("PAGELOOM_TEST_LIBRARIES", ROOT / "target/debug")).absolute()


@pytest.fixture(scope="session")
def compile_c(run, libraries, tmp_path_factory):
    def compile_c(source, static=False):
        program = tmp_path_factory.mktemp("c") / Path(source).stem
        shared = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lpageloom"]
        flags = ["-std=c11", "-g", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/bindings/c/include"]
        library = [libraries / "libpageloom.a", "-ldl", "-lm"] if static else shared
        run("cc", *flags, ROOT / source, *library, "-pthread", "-o", program)
        return program

    return compile_c

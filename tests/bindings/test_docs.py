"""The samples of README.md and docs/, but for Python's, which are in gpu/test_docs.py."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VARIABLES = r"(?:\w+=\S+ +)*"
# The wheel has the same command, and needs no build.
BUILT_COMMAND = r"cargo run (--release )?-p pageloom-cli --|target/\w+/pageloom(?= )"
MISSING_ROW = 77


@pytest.fixture(scope="module")
def packages(run):
    flags = "--no-deps", "--offline", "--format-version=1", f"--manifest-path={ROOT}/Cargo.toml"
    found = json.loads(run("cargo", "metadata", *flags).stdout)["packages"]
    return {package["name"]: package for package in found}


@pytest.fixture
def shell(tmp_path, libraries):
    """Runs a command in a folder that has the files which the samples name."""
    for name in "bindings", "ci", "traces":
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "target").mkdir()
    (tmp_path / "target/release").symlink_to(libraries)
    shutil.copy(ROOT / "cli/tests/python/tiny.pickle", tmp_path / "snapshot.pickle")
    for name in "script.py", "train.py":
        (tmp_path / name).write_text("import pageloom\npageloom.Allocator().allocate(1 << 20)\n")
    (tmp_path / "bin").mkdir()
    for name, words in ("python", ""), ("pageloom", "-m pageloom"):
        program = tmp_path / "bin" / name
        program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {words} "$@"\n')
        program.chmod(0o755)

    def shell(command):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=tmp_path,
            env={**os.environ, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode == MISSING_ROW:
            pytest.skip(done.stderr)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return shell


def assert_names_exist(command, packages):
    """For a command that builds, installs or tests, which would take minutes to run."""
    words = shlex.split(re.sub(f"^{VARIABLES}", "", command), comments=True)
    after = dict(zip(words, [*words[1:], None], strict=True))
    if words[0] == "cargo":
        chosen = [packages[after["-p"]]] if "-p" in after else packages.values()
        targets = {(it["kind"][0], it["name"]) for each in chosen for it in each["targets"]}
        for kind in "test", "example", "bench", "bin":
            name = after.get(f"--{kind}", "NAME")
            assert name == "NAME" or (kind, name) in targets
        if "--path" in after:
            assert (ROOT / after["--path"] / "Cargo.toml").is_file()
    elif words[:2] == ["pip", "install"]:
        assert (ROOT / words[2] / "pyproject.toml").is_file()
    elif words[0] == "python3" or Path(words[0]).suffix:
        assert (ROOT / words[words[0] == "python3"]).is_file()
    else:
        assert os.access(ROOT / words[0], os.X_OK), f"no test knows the program {words[0]}"


def test_each_language_has_a_test(all_samples):
    tested = {"c", "console", "cpp", "csv", "inline", "python", "rust", "sh", "toml"}
    assert {each.language for each in all_samples} - {"text"} == tested


def test_a_rust_sample_is_a_doctest(rust_sample):
    crate = "allocator" if rust_sample.page == "README.md" else "tests"
    assert f'/{rust_sample.page}")]' in (ROOT / crate / "src/lib.rs").read_text()


def test_a_command_works(sh_sample, shell, packages):
    command = re.sub(BUILT_COMMAND, "pageloom", sh_sample.text)
    if server := re.search(r"pageloom .*\b(vllm|sglang|verl)\b", command):
        pytest.skip(f"this needs {server[1]}, a model and a GPU")
    if re.match(rf"{VARIABLES}(ci/row \S+ )?(python -m )?pageloom |cc ", command):
        shell(command)
    else:
        assert_names_exist(command, packages)


def test_an_inline_command_names_what_exists(inline_sample, packages):
    assert_names_exist(inline_sample.text, packages)


def test_a_command_prints_what_is_shown(console_sample, shell):
    command, *shown = console_sample.text.removeprefix("$ ").splitlines()
    row = re.search(r"--backend (\S+)", command)
    output = shell(f"ci/row {row[1] if row else 'host'} {command}")
    assert [line for line in shown if line not in ["...", *output.splitlines()]] == [], output


def test_a_trace_replays(csv_sample, shell, tmp_path):
    (tmp_path / "sample.csv").write_text(csv_sample.text)
    report = json.loads(shell("pageloom replay sample.csv --json"))
    header, *rows = csv_sample.text.splitlines()
    # An interval is an allocation and a free.
    assert report["events"] == len(rows) * (2 if "lower" in header else 1)


def test_a_dependency_is_the_workspaces(toml_sample, packages):
    ours = r'([\w-]+) = { version = "(.*?)", path = "\.\./pageloom/(.*?)"(?:, features = (.*))? }'
    if match := re.search(ours, toml_sample.text):
        package = packages[match[1]]
        assert package["version"].startswith(match[2])
        assert (ROOT / match[3] / "Cargo.toml").samefile(package["manifest_path"])
        assert set(json.loads(match[4] or "[]")) <= set(package["features"])
    else:
        assert toml_sample.text in (ROOT / "Cargo.toml").read_text()


def test_a_c_sample_runs(c_sample, run, compile_c, tmp_path):
    (tmp_path / "sample.c").write_text(f"""
        #include <pageloom.h>
        #include <stdio.h>
        int main(void) {{
            size_t size = 1 << 20;
            int device = 0;
            void *stream = NULL;
            {c_sample.text}
        }}
    """)
    assert run(compile_c(tmp_path / "sample.c")).stderr == ""


def test_a_sycl_sample_compiles(cpp_sample, run, tmp_path):
    sycl = ROOT / ".cache/sycl/include"
    if not sycl.exists():
        pytest.skip("this needs SYCL's headers: run ci/fetch sycl")
    includes, _, body = cpp_sample.text.partition("\n\n")
    source = tmp_path / "sample.cpp"
    source.write_text(f"#include <pageloom.h>\n{includes}\nvoid sample(void *stream) {{\n{body}}}")
    folders = f"-isystem{sycl}", f"-I{ROOT}/backends/include", f"-I{ROOT}/bindings/c/include"
    flags = "-std=c++17", "-fsyntax-only", "-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING"
    assert run("g++", *flags, *folders, source).stderr == ""

"""What a wheel from ci/wheel has, and what it needs of a system."""

import importlib.metadata
import re
from pathlib import Path

import pageloom
import pytest
from pageloom import _compile

RELEASES = [
    tuple(map(int, line.split(".")[:2]))
    for line in (Path(__file__).parents[2] / "ci/torch-releases.txt").read_text().split()
]
LIBRARIES = sorted(Path(pageloom.__file__).parent.rglob("*.so"))
# The newest symbol versions that manylinux_2_28 allows, from auditwheel's policy.
ALLOWED = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def test_it_has_an_adapter_for_each_release_that_it_calls_known():
    assert sorted(each.name for each in _compile.PREBUILT.iterdir()) == [
        f"cuda-{major}.{minor}.so" for major, minor in RELEASES
    ]
    assert [RELEASES[0], RELEASES[-1]] == [_compile.OLDEST_TORCH, _compile.NEWEST_TORCH]
    assert "manylinux_2_28" in importlib.metadata.distribution("pageloom").read_text("WHEEL")


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda path: path.name)
def test_a_library_needs_only_what_manylinux_has(run, library):
    dynamic = run("readelf", "--dynamic", "--version-info", library).stdout
    needs = re.findall(r"Name: ([A-Z]+)_([\d.]+)", dynamic)
    assert "GLIBC" in dict(needs) and "PATH)" not in dynamic
    for name, version in needs:
        assert tuple(map(int, version.split("."))) <= ALLOWED[name], (name, version)
    # A symbol that the link has left open has no version. Those of the C++ library must have one.
    symbols = run("nm", "--dynamic", "--undefined-only", "--demangle", library).stdout
    assert re.findall(r" U std::[^@\n]*\n", symbols) == []

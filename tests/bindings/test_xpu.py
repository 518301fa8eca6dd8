"""What `install()` says on a build of PyTorch for Intel's GPUs. A mock stands for that build."""

import pytest

SCRIPT = """
    import os, sys
    from types import SimpleNamespace as Names

    sys.modules["torch"] = Names(
        __version__="2.11.0+xpu",
        __file__=__file__,
        version=Names(cuda=None, xpu="20250302"),
        xpu=Names(is_initialized=lambda: "STARTED" in os.environ),
        compiled_with_cxx11_abi=lambda: True,
    )
    import pageloom.torch

    try:
        pageloom.torch.install()
    except pageloom.Error as error:
        print(pageloom.torch.is_installed(), error)
"""


@pytest.mark.parametrize(
    ("has_loader", "variables", "words"),
    [
        (False, {}, "there is no Intel GPU driver"),
        (True, {"STARTED": 1}, "has already started XPU"),
        (True, {"PAGELOOM_BACKEND": "host"}, "needs the sycl backend"),
        (True, {}, "has not loaded libsycl"),
    ],
)
def test_install_says_what_is_wrong(run, python, tmp_path, has_loader, variables, words):
    # Either file hides a real loader, and an empty one does not load.
    loader = tmp_path / "libze_loader.so.1"
    loader.touch()
    if has_loader:
        run("cc", "-shared", "-x", "c", "/dev/null", "-o", loader)
    said = python(SCRIPT, **{"PAGELOOM_BACKEND": "", "LD_LIBRARY_PATH": tmp_path, **variables})
    assert said.stdout.startswith("False") and words in said.stdout


COLLECTIVES = """
    import os
    from pageloom import _xpu

    _xpu.protect_collectives()
    print(*sorted(f"{name[9:-8]}={os.environ[name]}" for name in os.environ if "CCL_SYCL" in name))
"""


def test_collectives_copy_through_their_own_buffers(python):
    alone = python(COLLECTIVES)
    assert alone.stdout == "ALLGATHERV=1 ALLREDUCE=1 ALLTOALL=1 BROADCAST=1 REDUCE_SCATTER=1\n"
    assert not alone.stderr
    among_others = python(COLLECTIVES, WORLD_SIZE=2, CCL_SYCL_ALLREDUCE_TMP_BUF=0)
    assert "ALLREDUCE=0" in among_others.stdout and "wrong sums" in among_others.stderr
    assert "send and receive" in among_others.stderr

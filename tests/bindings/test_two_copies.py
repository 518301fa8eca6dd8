"""The package beside an older libpageloom.so, which was loaded first and gets its calls."""

import pageloom
import pytest

MALLOC = """
    const char *pageloom_version(void) { return "0.0.7"; }
    void *pageloom_malloc(unsigned long size, int device, void *stream) { return (void *)512; }
"""
ERRORS = """
    int pageloom_trim(int device) { return 3; }
    int pageloom_last_status(void) { return 3; }
    const char *pageloom_last_error(void) { return "the older copy has failed"; }
"""


@pytest.fixture
def beside(run, python, tmp_path):
    def beside(c_source, script):
        source, library = tmp_path / "older.c", tmp_path / "libpageloom.so"
        source.write_text(c_source)
        run("cc", "-shared", "-fPIC", "-Wl,-soname,libpageloom.so", source, "-o", library)
        load = f"import ctypes; ctypes.CDLL('{library}'); import pageloom"
        return python(f"\n        {load}{script}")

    return beside


@pytest.mark.parametrize("older", [MALLOC, MALLOC + ERRORS], ids=["alone", "with its own errors"])
def test_a_missing_function_is_an_error_that_names_both_versions(beside, older):
    script = """
        c = ctypes.CDLL(pageloom.library_path())
        c.pageloom_last_error.restype = ctypes.c_char_p
        block = c.pageloom_malloc(8, 0, None)
        print(block, c.pageloom_deallocate(block, 0, None, None), c.pageloom_last_status())
        print(c.pageloom_last_error().decode())
        c.pageloom_free(block, 8, 0, None)
    """
    done = beside(older, script)
    statuses, error = done.stdout.splitlines()
    assert statuses == "512 4 4"
    for words in ["pageloom_deallocate", "0.0.7", pageloom.__version__]:
        assert words in error
    assert "pageloom_free" in done.stderr and "0.0.7" in done.stderr


def test_the_latest_error_is_reported_whichever_copy_has_it(beside):
    script = """
        for call in ["trim", "reset_peaks", "trim"]:
            try:
                getattr(pageloom._native, call)(0)
            except pageloom.Error as error:
                print(type(error).__name__, "older copy" in str(error))
    """
    assert beside(MALLOC + ERRORS, script).stdout.splitlines() == [
        "InvalidArgumentError True",
        "UnsupportedError False",
        "InvalidArgumentError True",
    ]


def test_no_free_holds_the_gil(beside):
    """Any free can wait, if only for the lock of another thread's request."""
    telling = """
        #include <stdio.h>
        int PyGILState_Check(void);
        int pageloom_backend(const char **name) { *name = "host"; return 0; }
        int pageloom_allocate(long pool, long size, long alignment, int device, void *stream,
                              int flags, void **block) { *block = (void *)512; return 0; }
        int pageloom_deallocate(void) { puts(PyGILState_Check() ? "held" : "released"); return 0; }
    """
    script = """
        pageloom.Allocator().allocate(8)
        pageloom.Allocator().allocate(8).__dlpack__()
    """
    assert beside(MALLOC + telling, script).stdout.split() == ["released"] * 2

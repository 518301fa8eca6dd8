"""What another task, thread or process must not lose or wait for, on the host backend."""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pageloom
import pytest

MIB = 1 << 20


def test_each_task_allocates_under_its_own_tag():
    async def load(name, size):
        with pageloom.tag(name) if name else contextlib.nullcontext():
            await asyncio.sleep(0)
            return pageloom.Allocator().allocate(size)

    async def load_all():
        loads = load("task one", 2 * MIB), load("task two", 4 * MIB), load(None, 8 * MIB)
        return await asyncio.gather(*loads)

    buffers = [*asyncio.run(load_all()), pageloom.Allocator().allocate(16 * MIB)]
    assert [pageloom.tag_bytes(name) for name in ["task one", "task two"]] == [2 * MIB, 4 * MIB]
    assert {pageloom.owner_of(each.address).pool for each in buffers[2:]} == {0}


def test_tags_of_one_thread_can_end_in_any_order():
    first, second = pageloom.tag("ends first"), pageloom.tag("ends second")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    tagged = pageloom.Allocator().allocate(2 * MIB)
    second.__exit__(None, None, None)
    untagged = pageloom.Allocator().allocate(2 * MIB)
    assert pageloom.tag_bytes("ends second") == tagged.size
    assert pageloom.owner_of(untagged.address).pool == 0


def test_a_tag_does_not_move_under_another_thread():
    def allocate():
        with pageloom.tag("of a worker"):
            return pageloom.Allocator().allocate(2 * MIB)

    with ThreadPoolExecutor(1) as worker:
        buffer = worker.submit(allocate).result()
        with pytest.raises(pageloom.InvalidArgumentError, match="another thread"):
            pageloom.move_tag("of a worker", "host")
        assert pageloom.tag_bytes("of a worker") == buffer.size
        pageloom.move_tag("of a worker", "host", other_threads_idle=True)
        assert pageloom.tag_bytes("of a worker") == 0
    pageloom.move_tag("of a worker", "device")
    assert pageloom.tag_bytes("of a worker") == buffer.size


def test_spilled_blocks_stay_while_another_thread_may_use_them(python):
    said = python(
        """
        from concurrent.futures import ThreadPoolExecutor
        import pageloom

        pageloom.configure(cap="8MiB", spill="8MiB")
        filler = pageloom.Allocator().allocate(8 << 20)
        with ThreadPoolExecutor(1) as worker:
            spilled = worker.submit(pageloom.Allocator().allocate, 4 << 20).result()
            del filler
            assert pageloom.bring_home() == pageloom.bring_home() == 4 << 20
            assert pageloom.bring_home(other_threads_idle=True) == 0
        """
    )
    assert said.stderr.count("spilled blocks stay on the host: another thread") == 1


def test_a_host_tag_can_be_entered_after_it_has_moved():
    for place in "device", "host":
        with pageloom.tag("comes and goes", on_host=True):
            buffer = pageloom.Allocator().allocate(2 * MIB)
        assert (pageloom.tag_bytes("comes and goes") >= buffer.size) == (place == "host")
        pageloom.move_tag("comes and goes", place)


def test_a_function_refuses_each_flag_of_another():
    header = Path(pageloom.__file__).with_name("include").joinpath("pageloom.h").read_text()
    defined = re.findall(r"// A (?:flag|result)[^#]*#define PAGELOOM_(\w+) (\w+)", header)
    flags = {name: int(value, 0) for name, value in defined if name != "EXPORTABLE"}
    assert len({value >> 8 for value in flags.values()} - {0}) == len(flags) > 15
    library = ctypes.CDLL(pageloom.library_path())
    with pageloom.tag("keeps its bytes"):
        buffer = pageloom.Allocator().allocate(2 * MIB)
    for name in flags.keys() - {"DROP_CONTENTS", "MAY_BE_EMPTY"}:
        assert library.pageloom_sleep(b"keeps its bytes", flags[name]) == 3, name
    ctypes.memset(buffer.address, 1, buffer.size)


@contextlib.contextmanager
def running(source, *arguments):
    source = "import os, sys, pageloom\n" + textwrap.dedent(source)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", "-c", source, *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


EXPORTER = """
    pageloom.configure(exportable=True)
    buffers = [pageloom.Allocator().allocate(4096) for _ in range(int(sys.argv[1]))]
    print(*(buffer.export(in_place=True) for buffer in buffers))
    input()
    del buffers
    while sys.stdin.readline():
        pageloom.Allocator().trim()
        print(pageloom.Allocator().stats().deferred_bytes)
"""


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def deferred_bytes(exporter):
    print(file=exporter.stdin, flush=True)
    return int(exporter.stdout.readline())


def test_frees_return_while_their_exporter_is_stopped_and_reach_it_later():
    with running(EXPORTER, "1000") as exporter:
        last, *tickets = exporter.stdout.readline().split()
        buffers = list(map(pageloom.import_buffer, tickets))
        print(file=exporter.stdin, flush=True)
        assert deferred_bytes(exporter) == 999 * 4096
        stop(exporter)

        def import_the_last():
            with contextlib.suppress(pageloom.Error):
                pageloom.import_buffer(last)

        # No free waits for a thread that waits for the exporter, either.
        threading.Thread(target=import_the_last, daemon=True).start()
        time.sleep(0.2)
        del buffers
        exporter.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + 60
        while deferred_bytes(exporter) > 0:
            assert time.monotonic() < deadline


def test_ctrl_c_ends_an_import_and_another_signal_does_not():
    importer = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        try:
            print("importing")
            pageloom.import_buffer(sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted")
        print(pageloom.import_buffer(sys.argv[1]).size)
    """
    with running(EXPORTER, "1") as exporter:
        ticket = exporter.stdout.readline().strip()
        stop(exporter)
        with running(importer, ticket) as process:
            assert process.stdout.readline() == "importing\n"
            for number, answer in (signal.SIGUSR1, "handled\n"), (signal.SIGINT, "interrupted\n"):
                wait_until_it_polls(process)
                process.send_signal(number)
                assert process.stdout.readline() == answer
            exporter.send_signal(signal.SIGCONT)
            assert process.stdout.readline() == "4096\n"


def wait_until_it_polls(process):
    while Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] != "S":
        time.sleep(0.01)


def test_an_importer_that_starts_another_program_holds_no_trim_up():
    importer = """
        kept = pageloom.import_buffer(sys.argv[1])
        print()
        input()
        os.execvp("sh", ["sh", "-c", "echo; read line"])
    """
    with (
        running(EXPORTER, "1") as exporter,
        running(importer, exporter.stdout.readline().strip()) as process,
    ):
        process.stdout.readline()
        for each in exporter, process:
            print(file=each.stdin, flush=True)
        process.stdout.readline()
        # The trim has answered before the wait for the importer's end is over.
        assert deferred_bytes(exporter) == 4096
        while deferred_bytes(exporter) > 0:
            time.sleep(0.1)


def test_a_later_process_leaves_the_first_ones_trace(python, tmp_path):
    for size in 1000, 3000:
        source = f"import pageloom; pageloom.Allocator().allocate({size})"
        python(source, PAGELOOM_TRACE=tmp_path / "job.csv")
    (beside,) = tmp_path.glob("job-*.csv")
    assert ",1000," in (tmp_path / "job.csv").read_text() and ",3000," in beside.read_text()


def test_a_python_without_pageloom_runs_under_pageloom_run(run, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "other")
    (tmp_path / "torch.py").write_text("class version:\n    cuda = '13.0'\n")
    words = [tmp_path / "other/bin/python", "-c", "import torch"]
    job = (
        f"import subprocess; subprocess.run({list(map(str, words))}, check=True, cwd='{tmp_path}')"
    )
    assert (
        "keeps its own allocator" in run(sys.executable, "-m", "pageloom", "run", "-c", job).stderr
    )


def test_a_signal_to_the_group_reaches_a_reported_job_once(tmp_path):
    job = """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print(flush=True)
        signal.sigwait([signal.SIGTERM])
        print(flush=True)
        print(signal.sigtimedwait([signal.SIGTERM], 2), flush=True)
    """
    words = ["-m", "pageloom", "run", "--report", tmp_path / "job.html", "-c", textwrap.dedent(job)]
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, *words], **options) as launcher:
        launcher.stdout.readline()
        # The job comes first, since two signals that are pending together count as one.
        launcher.send_signal(signal.SIGSTOP)
        os.killpg(launcher.pid, signal.SIGTERM)
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGCONT)
        assert launcher.stdout.read() == b"None\n"

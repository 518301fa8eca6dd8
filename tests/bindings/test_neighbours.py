"""Processes on one stand-in device of 256 MiB."""

import asyncio
import json
import os
import random
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pageloom
import pytest


class Neighbour:
    def __init__(self, **variables):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("neighbour.py")],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.pid = self.process.pid

    def send(self, code):
        self.process.stdin.write(f"{code}\n".encode())

    def has_answered(self, seconds=0):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self):
        assert self.has_answered(90), "the process waits for ever"
        return json.loads(self.process.stdout.readline())

    def __call__(self, code):
        self.send(code)
        return self.answer()

    def keep(self, mib):
        """Allocates in a turn of its own, in blocks that have small pages."""
        blocks = f"*[allocate(n, 10, n) for n in range({mib // 10})]"
        assert not any(self(f"[begin(), {blocks}, end()]"))
        return self


@pytest.fixture
def start(tmp_path, libraries, monkeypatch):
    (tmp_path / "libcuda.so.1").symlink_to(libraries / "libstand_in_cuda.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PAGELOOM_BACKEND", "cuda")
    monkeypatch.setenv("STAND_IN_DEVICE_MIB", "256")
    monkeypatch.setenv("STAND_IN_SHARED", str(tmp_path / "device"))
    started = []

    def start(**variables):
        started.append(Neighbour(**variables))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()


@pytest.fixture
def top(run):
    def top():
        everyone = json.loads(run(sys.executable, "-m", "pageloom", "top", "--json").stdout)
        return {each["process"]: each for each in everyone}

    return top


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline


@pytest.mark.parametrize("off", [None, 0, 1])
def test_idle_pages_go_to_a_neighbour_unless_either_has_that_off(start, off):
    settings = [f"neighbours={number != off}" for number in range(2)]
    first, second = (start(PAGELOOM_CONF=each) for each in settings)
    assert first("allocate(0, 20, 7), allocate(1, 170), free(1), mib('held')")[-1] >= 190
    answer = second("allocate(0, 170)")
    assert answer is None if off is None else "out of memory" in answer
    assert first("check()")


def test_a_program_without_turns_keeps_its_live_pages_and_is_named(start):
    first, second = start(), start()
    first("allocate(0, 150), allocate(1, 20), free(1)")
    held = first("mib('held')")
    error = second("begin(), allocate(0, 150)")
    assert f"process {first.pid} has 150 MiB live and takes no turns" in error
    assert first("mib('live_host'), mib('held')") == [0, held], "a hopeless request took pages"


def test_only_the_shortfall_moves_and_from_the_longest_idle(start, top):
    first, second = start().keep(100), start().keep(100)
    third = start().keep(100)
    # The soft headroom of 16 MiB moves too.
    assert 44 <= first("mib('live_host')") <= 64 and second("mib('live_host')") == 0
    shown = top()[first.pid]
    assert shown["state"] == "between turns" and shown["live_bytes"] == 100 << 20
    assert shown["host_bytes"] >= 44 << 20
    assert first("check()"), "a stray read between turns is right"
    assert first("begin(), mib('live_host'), check(), end()") == [None, 0, True, None]
    assert second("mib('live_host')") > 0 == third("mib('live_host')")


def test_programs_that_fit_run_together_and_copy_nothing(start):
    both = start().keep(100), start().keep(100)
    assert [each("begin(), mib('held_host')") for each in both] == [[None, 0]] * 2


def test_a_block_in_an_alias_keeps_its_bytes(start):
    first = start()
    first("begin(), [allocate(n, 10, n) for n in range(20)], [free(n) for n in range(0, 20, 2)]")
    first("allocate('scattered', 60, 77), end()")
    assert first("allocator.stats().spare_mapping_count") > 0
    second = start().keep(230)
    assert first("mib('live_host')") > 130 and first("check()")
    first("begin(), write('scattered', 78), end()")
    assert second("begin(), check(), end()")[1] and first("begin(), check()")[1]


def test_waiting_programs_get_their_turns_in_order(start, top):
    holder, early, late = start().keep(150), start().keep(150), start().keep(150)
    holder("begin()")
    for each in [early, late]:
        each.send("begin()")
        wait_until(lambda each=each: top()[each.pid]["state"] == "waiting")
    assert top()[holder.pid]["state"] == "in a turn"
    holder.send("end(), begin()")
    for now, others in [(early, [late, holder]), (late, [holder])]:
        assert now.answer() is None and not any(each.has_answered(0.2) for each in others)
        assert now("check(), end()")[0]
    assert holder.answer() == [None, None] and holder("check()")


def test_a_request_in_a_turn_waits_for_another_turns_end(start):
    first, second = start().keep(150), start()
    first("begin()")
    second.send("begin(), allocate(0, 150)")
    assert not second.has_answered(1)
    first("end()")
    assert second.answer() == [None, None]


def test_of_two_that_each_need_the_others_pages_the_later_fails(start, top):
    first, second = start().keep(110), start().keep(110)
    first("begin()"), second("begin()")
    first.send("allocate('more', 60)")
    wait_until(lambda: top()[first.pid]["state"] == "waiting")
    assert "in a turn that waits for memory too" in second("allocate('more', 60)")
    second("end()")
    assert first.answer() is None


def test_a_stopped_neighbour_is_named_and_a_killed_one_leaves_its_memory(start, top):
    first, second = start().keep(150), start().keep(150)
    second.process.send_signal(signal.SIGSTOP)
    assert f"process {second.pid} does not answer, and may be stopped" in first("begin()")
    assert top()[second.pid]["state"] == "does not answer"
    assert first("begin(at_once=True), check(), mib('live_host') > 0, end()")[1:3] == [True, True]
    second.process.kill()
    assert first("begin(), check(), mib('live_host')") == [None, True, 0]
    assert second.pid not in top()


def test_a_host_that_is_short_of_memory_is_named(start):
    first = start(STAND_IN_HOST_MIB="20").keep(150)
    error = start()("allocate(0, 150)")
    assert f"process {first.pid} cannot move its pages, since the host is short of memory" in error
    assert first("begin(), check()")[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_users_process_can_ask_for_nothing(start):
    before = set(Path("/dev/shm").glob("pageloom-neighbour*"))
    first = start().keep(100)
    uuid = f"{int(os.environ['STAND_IN_FIRST_UUID']):032x}"
    [file] = set(Path("/dev/shm").glob(f"pageloom-neighbour*-{uuid}-*")) - before
    file.chmod(0o777)

    def swap_out_as(user):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            os.seteuid(user)
            try:
                connection.connect(str(file))
            finally:
                os.seteuid(0)
            try:
                connection.send(b"".join(n.to_bytes(8, "little") for n in [4, 1 << 30, *[0] * 8]))
                connection.recv(80)
            except ConnectionError:
                pass
        return first("mib('live_host')")

    assert (swap_out_as(65534), swap_out_as(0)) == (0, 100)


@pytest.mark.parametrize("seed", range(2))
def test_seeded_processes_keep_their_bytes_while_others_are_killed_stopped_or_forked(start, seed):
    choose, rounds = random.Random(seed), 16

    def start_one():
        each = start()
        each.send(f"at_random({choose.random()}, {rounds}, 130)")
        return each

    everyone = [start_one() for _ in range(4)]
    for _ in range(6):
        time.sleep(choose.random() / 2)
        victim = choose.choice(everyone[2:] if choose.random() < 0.7 else everyone)
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(choose.choice([0, 0.1, 0.1, 2.5]))
        if victim in everyone[2:] and choose.random() < 0.6:
            victim.process.kill()
            everyone[everyone.index(victim)] = start_one()
        else:
            victim.process.send_signal(signal.SIGCONT)
    have_swapped = [each.answer() for each in everyone]
    assert True in have_swapped and set(have_swapped) <= {True, False}
    for each in everyone:
        each.process.kill()
        each.process.wait()
    assert start()("allocate(0, 240)") is None


def test_turns_nest_and_work_from_threads_and_tasks():
    async def task(entered, everyone):
        async with pageloom.turn():
            with pageloom.turn():
                entered.append(None)
                while len(entered) < everyone:
                    await asyncio.sleep(0.001)

    async def tasks(entered):
        await asyncio.wait_for(asyncio.gather(task(entered, 4), task(entered, 4)), 30)

    entered = []
    threads = [threading.Thread(target=asyncio.run, args=[tasks(entered)]) for _ in range(2)]
    for step in [threading.Thread.start, threading.Thread.join]:
        for thread in threads:
            step(thread)
    assert len(entered) == 4
    with (turn := pageloom.turn()), pytest.raises(RuntimeError, match="begun already"), turn:
        pass


def test_threads_whose_turns_overlap_let_a_neighbour_in(start):
    busy, other = start().keep(150), start().keep(150)
    busy("overlap()")
    assert other("begin(), check()")[1]


def test_each_cell_of_a_notebook_is_a_turn(start, python):
    pytest.importorskip("IPython")
    script = """
        import json, os, subprocess, sys
        from IPython.core.interactiveshell import InteractiveShell

        def state():
            top = subprocess.check_output([sys.executable, "-m", "pageloom", "top", "--json"])
            print(*[each["state"] for each in json.loads(top) if each["process"] == os.getpid()])

        shell = InteractiveShell.instance(user_ns={"state": state})
        shell.run_cell("%load_ext pageloom\\nimport pageloom\\n_ = pageloom.Allocator().stats()")
        state()
        shell.run_cell("state()")
        shell.run_cell("%unload_ext pageloom")
        state()
    """
    assert python(script).stdout.splitlines() == ["between turns", "in a turn", "in a turn"]


def test_ctrl_c_at_the_end_of_a_switch_leaves_no_turn_open(monkeypatch):
    usual, numbers = pageloom._native.try_turn, []

    def interrupted(number, flags):
        numbers.append(number)
        assert usual(number, flags)
        raise KeyboardInterrupt

    monkeypatch.setattr(pageloom._native, "try_turn", interrupted)
    with pytest.raises(KeyboardInterrupt), pageloom.turn():
        pass
    with pytest.raises(pageloom.InvalidArgumentError, match="no turn was begun"):
        pageloom._native.end_turn(numbers[0])

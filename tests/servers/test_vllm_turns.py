"""Two of vLLM's engines, each with 600 MiB of weights, on one stand-in device of 1 GiB."""

import textwrap

import pytest


@pytest.fixture
def two_engines(serve, tmp_path):
    def two_engines(source):
        start = "import os, signal\nfrom vllm_engine import started\n"
        start += "with started(1) as first, started(2) as second:\n"
        return serve(
            start + textwrap.indent(textwrap.dedent(source), "    "),
            PAGELOOM_VLLM_TURNS=1,
            STAND_IN_DEVICE_MIB=1024,
            STAND_IN_SHARED=tmp_path / "device",
        )

    return two_engines


def test_engines_answer_in_turn_and_a_busy_one_lets_the_other_in(two_engines):
    two_engines("""
        for engine, byte in [(first, 1), (second, 2)] * 2:
            assert engine.ask() == ({byte}, False)
        assert first.ask("until the next request") == ({1}, False)
        assert second.ask() == ({2}, False)
        assert first.ask() == ({1}, False)
        first.stop(), second.stop()
    """)


def test_an_engine_stops_without_taking_its_neighbours_room(two_engines):
    two_engines("""
        assert first.stop() is True
        assert second.stop() is False
    """)


def test_an_engine_outlives_a_stopped_neighbour(two_engines):
    done = two_engines("""
        os.kill(second.pid, signal.SIGSTOP)
        try:
            assert first.ask() == ({1}, True)
        finally:
            os.kill(second.pid, signal.SIGCONT)
        # The second engine runs again, so the first engine's next turn brings its pages back.
        assert second.ask() == ({2}, False) and first.ask() == ({1}, False)
        first.stop(), second.stop()
    """)
    assert "does not answer, and may be stopped" in done.stderr


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("Executor(configure('-tp=2'))", "needs one GPU"),
        ("InprocClient(configure(), Executor, False)", "unset VLLM_ENABLE_V1_MULTIPROCESSING"),
    ],
)
def test_an_engine_that_cannot_take_turns_is_refused(serve, start, cause):
    source = f"""
        from vllm.v1.engine.core_client import InprocClient
        from vllm_engine import Executor
        from vllm_worker import configure
        {start}
    """
    assert cause in serve(source, status=1, PAGELOOM_VLLM_TURNS=1).stderr

import json
import shutil
import signal
import sys

import pytest

CASES = [
    "a_chooser_runs_before_any_tag_was_set",
    "any_value_names_a_stream",
    "a_wrong_free_changes_nothing",
    "bad_arguments_are_named",
    "each_pool_owns_its_blocks",
    "an_older_struct_is_not_overrun",
    "threads_get_their_own_bytes",
    "a_buffer_grows_a_tag_sleeps_and_a_block_is_shared",
    "blocks_spill_and_come_home_and_a_tag_moves",
    "a_block_for_any_stream_is_reused_only_after_a_wait_for_the_device",
    "a_fork_shares_whole_pages",
    "only_its_pool_frees_a_chunk",
    "a_custom_pool_lists_its_chunks_and_gives_empty_ones_back",
    "a_chunk_from_the_allocator_is_counted_once",
    "every_keeper_keeps_every_kind_of_block",
    "a_block_of_an_unknown_stream_waits_for_the_device",
]
NOT_FOR_VALGRIND = [
    "a_forked_child_leaves_the_parent_alone",
    "an_empty_tag_costs_little_more_than_its_name",
]


@pytest.fixture(scope="module")
def cases(compile_c):
    return compile_c("tests/bindings/c/cases.c")


@pytest.mark.parametrize("static", [False, True])
def test_the_example_runs(run, compile_c, static):
    output = run(compile_c("bindings/c/examples/blocks.c", static)).stdout
    assert "out of memory" in output and "200 MiB live" in output


@pytest.mark.parametrize("name", [*CASES, *NOT_FOR_VALGRIND])
def test_case(run, cases, name):
    complaints = run(cases, name).stderr.splitlines()
    expected = {"a_wrong_free_changes_nothing": 4, "blocks_spill_and_come_home_and_a_tag_moves": 1}
    assert len(complaints) == expected.get(name, 0)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
@pytest.mark.parametrize("name", [*CASES, "exit_with_live_blocks"])
def test_valgrind_finds_nothing(run, cases, name):
    flags = ["--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite"]
    report = run("valgrind", *flags, cases, name).stderr
    assert "ERROR SUMMARY: 0 errors" in report


@pytest.mark.parametrize("name", ["exit_with_live_blocks", "exit_while_a_thread_allocates"])
def test_a_hundred_exits_are_clean(run, cases, name):
    assert [run(cases, name).stderr for _ in range(100)] == [""] * 100


@pytest.mark.parametrize("name", ["overrun", "use_after_free"])
def test_a_guard_turns_a_silent_mistake_into_a_fault(run, cases, name):
    assert run(cases, name).returncode == 0
    run(cases, name, status=-signal.SIGSEGV, PAGELOOM_CONF="guard=true")


@pytest.mark.parametrize("file", ["job.csv", "job.csv.gz"])
def test_a_trace_is_whole_after_a_crash(run, cases, tmp_path, file):
    run(cases, "crash_after_five_events", status=-signal.SIGKILL, PAGELOOM_TRACE=tmp_path / file)
    done = run(sys.executable, "-m", "pageloom", "replay", tmp_path / file, "--json")
    report = json.loads(done.stdout)
    assert (report["events"], report["peak_live_bytes"]) == (5, (4 << 20) + 1000)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("PAGELOOM_CONF", "cup=1GiB", "the known keys are cap"),
        ("PAGELOOM_BACKEND", "abacus", "abacus"),
        ("PAGELOOM_TRACE", "/no/such/folder/job.csv", "PAGELOOM_TRACE"),
    ],
)
def test_a_bad_variable_is_named(run, cases, variable, value, words):
    assert words in run(cases, "any_value_names_a_stream", status=1, **{variable: value}).stderr

"""torchrun as a subprocess: forked where nothing changes, and followed in any case."""

import signal

import pytest
from support.project import Project

HANGS = [
    *(f"test_hang[{how}]" for how in ("run", "asyncio", "system", "lines")),
    *("test_hang_of_ranks_that_a_rank_forks", "test_hang_with_this_process_as_a_rank"),
]


@pytest.fixture(scope="module")
def run(project):
    # As under `nohup`. torchrun handles it, so its ranks do not ignore it, though the fork server does.
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        return project.pytest("--ranks-fast-spawn", "test_launchers.py")
    finally:
        signal.signal(signal.SIGHUP, before)


def test_all_that_passes_without_the_flag_passes(run):
    failed = {name for name, case in run.cases.items() if case.outcome != "passed"}
    assert len(run.cases) == 33 and failed == {*HANGS, "test_one_rank_raises"}, run.output
    assert "checking is off" not in run.output and "FindingWarning" not in run.output


@pytest.mark.parametrize("name", HANGS)
def test_a_certain_hang_is_ended_and_explained(run, name):
    run.expect(name, "failed", "[deadlock]", "would have hung", "dist.recv(torch.zeros(1), 1 - rank)")


def test_a_failure_shows_where_the_launcher_stopped_the_others(run):
    run.expect("test_one_rank_raises", "failed", "Rank 0: killed by SIGTERM", "time.sleep(600)")


def test_the_summary_says_what_was_not_forked_and_why(run):
    assert "28 tests forked their processes, 4 really spawned:" in run.output, run.output
    for reason in ("the interpreter's flags", "it inherits other open", "TORCH_LOGS changed", "the umask"):
        assert f"1 test: train.py: {reason}" in run.output


def test_a_command_that_is_run_on_import_does_not_prevent_forking(tmp_path):
    source = """
        import os, subprocess, pytest
        subprocess.run(["true"])

        @pytest.mark.ranks(2)
        def test_it(world):
            assert os.environ.copy()["RANK"] == str(world.rank)
    """
    run = Project(tmp_path, test_it=source).pytest("--ranks-fast-spawn")
    run.expect_all_passed(1)
    assert "slower spawn engine" not in run.output, run.output

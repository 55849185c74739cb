"""The harness keeps the verdict; we explain failures, end hangs, and point at ranks that it overlooked."""

import pytest
import torch

HANGS = ["test_hangs_in_spawn", "test_hangs_in_join", "test_hangs_on_a_queue", "test_swallows_the_hang"]
CORRECT = [
    *("test_two_worlds_at_once", "test_expects_the_failure", "test_looks_at_a_plain_process", "test_may_die"),
    *("test_sum_length_1", "test_sum_length_5", "test_device_cpu", "test_dtensor"),
]
OVERLOOKED = {
    "test_rank_1_is_killed": "Rank 1 was killed by SIGKILL, and the test passed because torch's test class",
    "test_never_looks": "Rank 1 exited with code 1, and the test passed because nothing looked",
}
if torch.__version__ < "2.7":
    # Its test class still looks at every rank's exit code.
    del OVERLOOKED["test_rank_1_is_killed"]


@pytest.fixture(scope="module")
def run(project):
    # Our warnings must not become errors that change a verdict.
    return project.pytest("--ranks-fast-spawn", "test_trouble.py", "-W", "error::everyrank.FindingWarning")


@pytest.fixture(scope="module")
def strict(project):
    project.write(
        "test_marked.py",
        """
        import pytest

        @pytest.mark.ranks(2)
        def test_marked(world):
            assert world.size == 2
        """,
    )
    chosen = " or ".join([*CORRECT, *OVERLOOKED, "test_wrong_operation", "test_marked"])
    arguments = ("--ranks-fast-spawn", "--ranks-check=strict", "-n1", "-k", chosen)
    return project.pytest(*arguments, "test_trouble.py", "test_marked.py", plugins=["xdist"])


@pytest.mark.parametrize("name", [*HANGS, "test_deadlock"])
def test_a_certain_hang_is_ended_and_explained(run, name):
    run.expect(name, "failed", "[deadlock]", "would have hung", "dist.recv(torch.zeros(1), 1 - rank)")


def test_xfail_covers_a_hang(run):
    run.expect("test_known_to_hang", "xfailed")


def test_a_test_may_expect_a_hang(run):
    run.expect("test_expects_the_hang", "passed")


def test_a_finding_only_explains(run):
    run.expect("test_wrong_operation[True]", "failed", "ProcessRaisedException", "[argument-mismatch]")
    run.expect("test_wrong_operation[False]", "passed")


def test_stacks_of_a_crash_and_of_a_process_that_was_given_up_on(run):
    run.expect("test_crashes", "failed", "killed by SIGSEGV", "ctypes.string_at(0)")
    run.expect("test_gives_up", "failed", "stopped here", "time.sleep(600)")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it hangs, with or without everyrank")
def test_work_that_nobody_joins_does_not_hold_back_a_failure(run):
    run.expect("test_raises_with_work_in_flight", "failed", "ValueError: the cause", "Rank 0: stopped here")
    assert "stopped here" not in run["test_crashes"].text


def test_torchs_class_skips_and_fails_as_ever(run):
    run.expect("test_skips", "skipped")
    run.expect("test_raises", "failed", "Process 1 exited with error code 10")


@pytest.mark.parametrize("name", OVERLOOKED)
def test_an_overlooked_rank_warns_and_fails_under_strict(run, strict, name):
    run.expect(name, "passed")
    assert f"FindingWarning: {OVERLOOKED[name]}" in run.output
    strict.expect(name, "failed", OVERLOOKED[name])


def test_correct_tests_are_left_alone(run, strict):
    assert run.output.count("FindingWarning: ") == len(OVERLOOKED)
    for name in CORRECT:
        run.expect(name, "passed")
        strict.expect(name, "passed")


def test_strict_fails_a_finding(strict):
    strict.expect("test_wrong_operation[False]", "failed", "[argument-mismatch]", "--ranks-check strict")


def test_beside_marked_tests_and_under_xdist(strict):
    strict.expect("test_marked[ranks2]", "passed")
    assert f"{10 + len(OVERLOOKED)} tests forked their processes, 0 really spawned." in strict.output

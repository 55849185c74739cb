"""Snapshots of each kind of report. EXPECTTEST_ACCEPT=1 rewrites them."""

import json
import os

from expecttest import assert_expected_inline
from support.records import ERROR, WARNING, died, event, judged, lost, raised, skipped, stopped, timed_out

from everyrank._core.model.outcomes import Stage, Status
from everyrank._launch.supervisor import stack_dumps
from everyrank._rules.report.verdict import render, skip_reason


def test_one_failure_and_its_bystanders():
    verdict = judged(
        raised(2, details="\nthe traceback\n"), stopped(0), stopped(3), lost(1), skipped(4), size=6
    )
    assert_expected_inline(
        render(verdict, "pytest it.py"),
        """\
Rank 2 of 6 failed: ValueError: planted

the traceback

Ranks 0, 3 were stopped; rank 1 lost the connection; rank 4 skipped; rank 5 finished.
Repeat with: pytest it.py""",
    )
    assert_expected_inline(
        render(verdict, bystanders=False),
        """\
Rank 2 of 6 failed: ValueError: planted

the traceback""",
    )


def test_each_stage_and_more_failures_than_fit():
    failures = [raised(rank, stage=stage, details=f"traceback {rank}") for rank, stage in enumerate(Stage)]
    assert_expected_inline(
        render(judged(*failures, size=6)),
        """\
Rank 0 of 6 failed while importing: ValueError: planted

traceback 0

Rank 1 of 6 failed while joining the group: ValueError: planted

traceback 1

Rank 2 of 6 failed in set-up: ValueError: planted

traceback 2

Rank 3 of 6 failed: ValueError: planted

traceback 3

Rank 4 of 6 failed in teardown: ValueError: planted
Rank 5 of 6 failed while destroying the group: ValueError: planted""",
    )


def test_failures_at_one_place_with_different_messages():
    def report(size):
        failures = (
            raised(rank, KeyError(rank), origin="a.py:1", details=f"traceback {rank}") for rank in range(size)
        )
        return render(judged(*failures, size=size))

    assert_expected_inline(
        report(6),
        """\
Ranks 0-5 of 6 failed: KeyError: 0  (on rank 0)
  rank 1: KeyError: 1
  rank 2: KeyError: 2
  rank 3: KeyError: 3
  rank 4: KeyError: 4
  rank 5: KeyError: 5

traceback 0""",
    )
    assert_expected_inline(
        report(7),
        """\
Ranks 0-6 of 7 failed: KeyError: 0  (on rank 0)
  rank 1: KeyError: 1
  rank 2: KeyError: 2
  rank 3: KeyError: 3
  rank 4: KeyError: 4
  ... and 2 more

traceback 0""",
    )


def test_deaths_and_timeouts():
    verdict = judged(
        *(died(0), died(1), died(2, stage=Stage.TEARDOWN)),
        *(timed_out(3, details="stack of 3"), timed_out(4, details="stack of 4")),
        size=5,
    )
    assert_expected_inline(
        render(verdict),
        """\
Ranks 0-1 of 5 were killed by signal 9 before the test had finished.

Rank 2 of 5 was killed by signal 9 in teardown.

Rank 3 of 5 timed out after 5 s.

stack of 3

Rank 4 of 5 timed out after 5 s.

stack of 4""",
    )


def test_an_error_of_the_checkers_leads():
    verdict = judged(raised(0), stopped(1), findings=[WARNING, ERROR])
    assert_expected_inline(
        render(verdict),
        """\
Ranks 0-1 wait for each other.  [deadlock]
  at a.py:3

The shapes differ.  [shape-differs]

Rank 0 of 2 failed: ValueError: planted

Rank 1 was stopped.""",
    )


def test_a_warning_leads_only_if_it_failed_the_test():
    assert_expected_inline(
        render(judged(raised(0), died(1), findings=[WARNING])),
        """\
Rank 0 of 2 failed: ValueError: planted

Rank 1 of 2 was killed by signal 9 before the test had finished.

The shapes differ.  [shape-differs]""",
    )
    assert_expected_inline(
        render(judged(died(0), findings=[WARNING], spec={"check": "strict"})),
        """\
The shapes differ.  [shape-differs]

Rank 0 of 2 was killed by signal 9 before the test had finished.

Rank 1 finished.""",
    )
    assert_expected_inline(
        render(judged(findings=[WARNING], spec={"check": "strict"})),
        """\
The shapes differ.  [shape-differs]

Ranks 0-1 finished.""",
    )


def test_a_failure_of_no_ranks_making():
    assert_expected_inline(
        render(judged(unchecked="no tap", spec={"check": "strict"})),
        """\
Checking was off, which strict checking forbids: no tap.
Ranks 0-1 finished.""",
    )


def test_the_hint_for_a_second_group():
    twice = event(0, Status.FAILED, "ValueError: trying to initialize the default process group twice!")
    assert_expected_inline(
        render(judged(twice, size=1)),
        """\
Rank 0 of 1 failed: ValueError: trying to initialize the default process group twice!
The group is ready when a test starts. To make it yourself, give the marker init=False.""",
    )


def test_skips():
    verdict = judged(
        skipped(0), skipped(1, "nor here"), skipped(2), stopped(3), stopped(4, stage=Stage.SETUP), size=6
    )
    assert_expected_inline(
        skip_reason(verdict), """not here (ranks 0, 2); nor here (rank 1); rank 3 did not finish"""
    )
    assert_expected_inline(skip_reason(judged(skipped(0), skipped(1))), """not here (ranks 0-1)""")


def test_stacks_leave_out_the_harness_and_libraries_own_threads():
    identifiers = iter(range(1, 100))

    def thread(*paths):
        frames = "".join(f'  File "{path}", line 1 in f\n' for path in paths)
        return f"Thread {next(identifiers):#x} (most recent call first):\n{frames}\n"

    installed = os.path.join(os.sep, "venv", "site-packages")
    users = [thread(f"/{name}/a.py") for name in ("lib", "my-packages", "xdist", "d", "e")]
    libraries = [thread(json.__file__), thread(f"{installed}/torch/a.py")]
    main = thread("/my/contextlib.py", stack_dumps.__file__, f"{installed}/pluggy/a.py", "/my/test.py")
    assert_expected_inline(
        stack_dumps.tidy("".join([*reversed(users), *libraries, main])),
        """\
Stack (most recent call last):
  File "/my/test.py", line 1, in f
  File "/my/contextlib.py", line 1, in f
Another thread:
  File "/lib/a.py", line 1, in f
Another thread:
  File "/my-packages/a.py", line 1, in f
Another thread:
  File "/xdist/a.py", line 1, in f
[... 2 more threads ...]""",
    )

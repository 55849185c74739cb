"""What fast-spawn says of its evidence, without processes. EXPECTTEST_ACCEPT=1 rewrites the snapshots."""

import signal
from unittest.mock import Mock

import pytest
from expecttest import assert_expected_inline
from support.records import ERROR, WARNING

from everyrank._core.model.spec import WorldSpec
from everyrank._launch.fast_spawn import diagnosis
from everyrank._launch.fast_spawn.interceptor import Tally
from everyrank._launch.fast_spawn.messages import GroupJoined
from everyrank._launch.fast_spawn.monitor import Monitor, SpawnEvidence
from everyrank._launch.fast_spawn.monitored import MonitoredProcess
from everyrank._launch.fast_spawn.spawned_world import SpawnedWorld


def child(rank, exit_code=None, **state):
    pid = 100 + (rank or 0)
    return MonitoredProcess(
        Mock(pid=pid), "Helper-1", rank=rank, exit_code=exit_code, lineage=[pid, 7], **state
    )


def test_the_explanation_of_a_failure():
    troubled = [
        *(child(rank, -9, stopped=True, stack="in barrier") for rank in (0, 2)),
        child(1, -signal.SIGSEGV, stack="in kernel"),
        child(3, 1, ended=1.0),
        child(None, stack="in sleep"),
    ]
    evidence = SpawnEvidence(troubled=troubled, last_calls=["Last calls:", "  rank 0  barrier()"])
    assert_expected_inline(
        diagnosis.explanation(evidence),
        """\
Process 'Helper-1': still running.
in sleep

Rank 1: killed by SIGSEGV.
in kernel

Ranks 0, 2: stopped here.
in barrier

Last calls:
  rank 0  barrier()""",
    )
    evidence.add(WARNING)
    evidence.add(ERROR)
    evidence.troubled = troubled[:2]
    assert_expected_inline(
        diagnosis.explanation(evidence),
        """\
Ranks 0-1 wait for each other.  [deadlock]
  at a.py:3

The shapes differ.  [shape-differs]

Ranks 0, 2: stopped here.
in barrier""",
    )
    assert diagnosis.explanation(SpawnEvidence(troubled=[troubled[3]], last_calls=["Last calls:"])) == ""


def test_ranks_that_a_passing_test_overlooked():
    fine = [
        child(None, 1),
        child(2, 0),
        child(3, -signal.SIGKILL, signals=[(7, signal.SIGKILL, 1.0)]),
        child(7, -signal.SIGTERM),
        child(4, 1, stopped=True),
        child(5, 1, judged=True),
    ]
    evidence = SpawnEvidence(troubled=[child(1, -signal.SIGSEGV, stack="in kernel"), *fine])
    assert_expected_inline(
        "\n".join(diagnosis.overlooked(evidence, Tally(overlooked=[(6, 10, None)]))),
        """\
Rank 6 exited with code 10, and the test passed because torch's test class looks at rank 0 alone.
Rank 1 was killed by SIGSEGV, and the test passed because nothing looked at its exit code.
in kernel""",
    )


@pytest.mark.parametrize(
    ("store", "later", "members", "fake", "told"),
    [
        (29500, 29501, 2, False, False),
        (29500, None, 2, False, True),
        (None, 29501, 2, False, True),
        (None, None, 1, False, False),
        (None, None, 2, True, False),
    ],
)
def test_a_world_whose_members_cannot_be_told_is_unchecked(store, later, members, fake, told):
    world = SpawnedWorld(WorldSpec(), GroupJoined(0, 2, 0, store, fake))
    world.members = {rank: child(rank) for rank in range(members)}
    world.rejoined(GroupJoined(0, 2, 1, later, fake))
    assert ("store does not tell" in world.unchecked) is told


def test_a_fault_of_the_monitors_leaves_every_test_of_those_ranks_unchecked():
    rank = Mock(ended=None, stopped=False, stack="")
    rank.poll.return_value, rank.connection.receive.return_value = None, ([], True)
    monitor = Monitor(WorldSpec(), Mock())
    monitor._live = [rank]
    monitor._worlds = [Mock(closed=False, **{"poll.side_effect": KeyError("planted")})]
    evidence = monitor.take_evidence(failed=False)
    assert "planted" in evidence.own_fault and "monitor failed" in evidence.unchecked
    monitor.next_test()
    rank.stopped = True
    assert monitor.take_evidence(failed=False).unchecked
    assert not monitor.take_evidence(failed=False).unchecked


def test_ranks_that_never_reported_are_named():
    world = SpawnedWorld(WorldSpec(size=4), GroupJoined(0, 4, 0, 29500))
    world.members = {rank: child(rank) for rank in range(2)}
    assert world.absent == "ranks 2-3 of a world of 4 could not be followed"
    world.members = {rank: child(rank) for rank in range(4)}
    assert world.absent == ""


def test_an_attached_rank_is_only_known_to_have_died():
    evidence = SpawnEvidence(troubled=[child(1, -signal.SIGKILL, guessed=True, stack="in kernel")])
    assert diagnosis.explanation(evidence) == "Rank 1: died.\nin kernel"

"""Gates, deadlines and the stop sequence, on a clock of the test's own."""

import pytest
from support.records import raised, skipped, stopped, timed_out

from everyrank._core.model.messages import Entered
from everyrank._core.model.outcomes import Stage
from everyrank._launch.supervisor import clock
from everyrank._launch.supervisor.progress import Progress


def start(size=2, *, timeout=50, pooled=False, checked=True):
    return Progress(size, timeout, 1000, pooled=pooled, checked=checked)


def arrive(progress, stage, now, *ranks, waits=True, condition=None):
    """Returns the ranks whose gate opens."""
    for rank in ranks or range(len(progress.records)):
        progress.entered(progress.records[rank], Entered(stage, waits, condition), now)
    return numbers(progress.passing(now))


def numbers(records):
    return [record.rank for record in records]


def in_body(size=2, **more):
    progress = start(size, **more)
    arrive(progress, Stage.RENDEZVOUS, 1001)
    arrive(progress, Stage.SETUP, 1001.5, waits=False)
    arrive(progress, Stage.CALL, 1002)
    return progress


def hear(progress, incident, now):
    progress.trouble(progress.records[incident.outcome.rank], object(), incident.outcome, now)


def test_a_gate_opens_once_and_for_all():
    progress = start()
    assert numbers(progress.passing(1000)) == []
    assert arrive(progress, Stage.RENDEZVOUS, 1001, 0) == []
    assert arrive(progress, Stage.RENDEZVOUS, 1002, 1) == [0, 1]
    assert numbers(progress.passing(1003)) == [] and not any(record.ran for record in progress.records)
    assert arrive(progress, Stage.CALL, 1004, 1) == [] and numbers(progress.passing(1040)) == []
    assert arrive(progress, Stage.CALL, 1041, 0) == [0, 1] and all(record.ran for record in progress.records)
    arrive(progress, Stage.TEARDOWN, 1043, waits=False)
    arrive(progress, Stage.DESTROY, 1044)
    assert (progress.body.began, progress.body.left) == (1041, 1043)
    assert not any(record.tidy for record in progress.records)


def test_nobody_waits_for_a_rank_that_is_out():
    progress = start(3)
    progress.records[1].gone = progress.records[2].excused = True
    assert arrive(progress, Stage.CALL, 1001, 0) == [0]


def test_after_trouble_no_body_starts():
    progress = start()
    arrive(progress, Stage.CALL, 1001, 0)
    hear(progress, raised(1), 1002)
    assert numbers(progress.passing(1002)) == [0] and not progress.healthy and not progress.records[0].ran
    arrive(progress, Stage.TEARDOWN, 1003, 0)
    assert progress.body is None


def test_imports_do_not_count_against_the_timeout():
    progress = start()
    assert not any(record.waiting for record in progress.records)
    arrive(progress, Stage.IMPORT, 1005, waits=False)
    assert progress.next_alarm == 1170
    arrive(progress, Stage.RENDEZVOUS, 1010, 0)
    assert progress.next_alarm == 1060
    arrive(progress, Stage.RENDEZVOUS, 1020, 1)
    arrive(progress, Stage.SETUP, 1030, waits=False)
    arrive(progress, Stage.CALL, 1040)
    assert not progress.out_of_time(1069.9) and progress.out_of_time(1070)


def test_peers_get_as_long_for_their_imports_as_the_first_rank_took():
    progress = start(timeout=1)
    arrive(progress, Stage.RENDEZVOUS, 1010, 0)
    assert progress.next_alarm == 1020


def test_a_gate_that_opens_after_the_stop_gives_no_new_time():
    progress = start()
    arrive(progress, Stage.RENDEZVOUS, 1001, 0)
    progress.stop(1002)
    assert numbers(progress.passing(1005)) == [0] and progress.out_of_time(1012)


def test_a_pools_time_counts_from_its_first_set_up():
    progress = start()
    arrive(progress, Stage.SETUP, 1001, 0, waits=False)
    arrive(progress, Stage.SETUP, 1002, 1, waits=False)
    assert progress.next_alarm == 1051


def test_a_restarted_rank_leaves_the_deadline_alone():
    progress = in_body()
    progress.extend(459)
    arrive(progress, Stage.RENDEZVOUS, 1011, 0)
    arrive(progress, Stage.CALL, 1012, 0)
    assert progress.next_alarm == 1510 and progress.body.began == 1002


def test_the_deadline_moves_until_the_stop():
    progress = in_body()
    progress.extend(2)
    assert progress.next_alarm == 1053
    progress.allow(7, 1010)
    assert (progress.next_alarm, progress.timeout) == (1017, 7)
    progress.stop(1011)
    progress.allow(500, 1011)
    assert progress.out_of_time(1021)


@pytest.mark.parametrize(("trouble", "grace"), [(raised, 0.4), (skipped, 1.0)])
def test_the_stop_sequence(trouble, grace):
    progress = in_body(4)
    hear(progress, trouble(0), 1010)
    hear(progress, trouble(0), 1010.2)
    assert arrive(progress, Stage.TEARDOWN, 1010.2, 0) == [] and numbers(progress.passing(1010.3)) == []
    at = progress.next_alarm
    assert at == pytest.approx(1010 + grace) and progress.must_stop(at) and not progress.must_stop(at - 0.01)
    assert not progress.out_of_time(2000) and progress.blocked(2000) == []
    assert numbers(progress.stop(at)) == [1, 2, 3] and numbers(progress.passing(at)) == [0]
    hear(progress, stopped(1), at)
    assert [one.late for record in progress.records for one in record.incidents.values()] == [
        False,
        False,
        True,
    ]
    assert not any(one.lost_peer for record in progress.records for one in record.incidents.values())
    arrive(progress, Stage.TEARDOWN, at, 2, waits=False)
    kill = progress.next_alarm
    assert kill == pytest.approx(at + 0.3) and progress.blocked(kill - 0.01) == []
    assert numbers(progress.blocked(kill)) == [3] and progress.blocked(kill + 5) == []
    assert not progress.healthy and not progress.must_stop(2000)
    assert progress.next_alarm == pytest.approx(at + 10)


@pytest.mark.parametrize(("trouble", "deadline"), [(skipped, 1051), (raised, 1021)])
def test_teardown_keeps_the_whole_timeout_if_all_ranks_skip(trouble, deadline):
    progress = in_body()
    hear(progress, skipped(0), 1010)
    hear(progress, trouble(1), 1010)
    arrive(progress, Stage.TEARDOWN, 1010)
    assert progress.stop(1011) == [] and progress.blocked(1012) == [] and progress.next_alarm == deadline


def test_a_rank_that_timed_out_is_killed_unless_it_has_moved_on():
    progress = in_body(4)
    progress.records[3].stage = None
    for incident in (timed_out(0), timed_out(1), timed_out(2), timed_out(3, stage=Stage.IMPORT)):
        hear(progress, incident, 1051)
    progress.stop(1051)
    hear(progress, stopped(1), 1051)
    arrive(progress, Stage.TEARDOWN, 1051, 2, waits=False)
    assert numbers(progress.blocked(1052)) == [0, 3]


def test_the_rank_to_debug_outlives_its_peers():
    progress = in_body(3)
    arrive(progress, Stage.TEARDOWN, 1005, 0, waits=False)
    progress.stop(1010, debug=[0, 2, 1])
    assert progress.to_debug.rank == 2 and numbers(progress.blocked(1011)) == [1]
    progress.records[1].gone = True
    assert progress.blocked(1013.9) == [] and numbers(progress.blocked(1014)) == [2]


@pytest.mark.parametrize(
    ("pooled", "checked", "condition", "leaves"),
    [(False, True, 1, True), (True, False, 1, True), (True, True, None, True), (True, True, 1, False)],
)
def test_a_finished_rank_lingers_for_a_second(pooled, checked, condition, leaves):
    progress = in_body(pooled=pooled, checked=checked)
    assert arrive(progress, Stage.DESTROY, 1010, 0, condition=condition) == []
    assert numbers(progress.passing(1011)) == [] and numbers(progress.passing(1011.1)) == [0] * leaves


def test_only_the_last_gate_of_a_sound_world_gives_way_in_time():
    progress = in_body(3)
    assert arrive(progress, Stage.TEARDOWN, 1010, 0) == [] and numbers(progress.passing(1020)) == []
    arrive(progress, Stage.DESTROY, 1020, 1)
    hear(progress, raised(2), 1021)
    assert numbers(progress.passing(1021.2)) == []


@pytest.mark.parametrize(
    ("pooled", "conditions", "trouble", "fit"),
    [
        (True, (1, 1), False, True),
        (False, (1, 1), False, False),
        (True, (1, 2), False, False),
        (True, (None, None), False, False),
        (True, (1, 1), True, False),
    ],
)
def test_a_world_is_kept_only_if_all_agree(pooled, conditions, trouble, fit):
    progress = in_body(pooled=pooled)
    for rank, condition in enumerate(conditions):
        arrive(progress, Stage.DESTROY, 1010, rank, condition=condition)
    if trouble:
        hear(progress, raised(0), 1010)
    assert progress.fit_for_another() is fit


def test_the_clock_leaves_out_gaps_and_pauses(monkeypatch):
    times = iter([100, 100.125, 900, 900.125, 900.25])
    with monkeypatch.context() as patch:
        patch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: next(times)}))
        ours = clock.Clock()
        read = [ours.now(), ours.now(), ours.now()]
        ours.running = False
        assert [*read, ours.now()] == [0.125, 0.375, 0.5, 0.5]

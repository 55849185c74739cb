"""What each event means at each level of checking, and that every engine hears a rank's own findings."""

import pytest
from support.records import ERROR, WARNING

import everyrank
from everyrank._core.model.messages import CheckingOff
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.supervisor.policy import Evidence


def heard(*events, **spec):
    evidence = Evidence(WorldSpec(**spec))
    for event in events:
        evidence.add(event)
    return evidence


@pytest.mark.parametrize(
    ("check", "fatal"), [("off", [False, False]), ("default", [False, True]), ("strict", [True, True])]
)
def test_which_grades_are_fatal(check, fatal):
    assert [heard(finding, check=check).fatal for finding in (WARNING, ERROR)] == fatal


def test_findings_are_kept_once_with_errors_first_unless_ignored():
    assert heard(WARNING, ERROR, WARNING).findings == [ERROR, WARNING]
    assert heard(WARNING, ERROR, ignore=(ERROR.code,)).findings == [WARNING]
    assert heard(WARNING, ERROR, check="off").findings == []


def test_the_first_reason_for_not_checking_stands():
    assert heard(CheckingOff("first"), CheckingOff("second")).unchecked == "first"


@pytest.mark.parametrize("engine", ["fork", "thread"])
def test_a_finding_that_a_rank_sends_stops_its_world(engine):
    def body(world, finding):
        import time

        from everyrank._rank.worker import link

        if world.rank == 1:
            link.current.send(finding)
        time.sleep(600)

    with pytest.raises(everyrank.RankFailedError) as caught:
        everyrank.run(body, 2, args=[ERROR], engine=engine, timeout=60)
    assert caught.value.findings == (ERROR,)
